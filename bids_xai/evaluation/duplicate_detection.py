"""Detection of scans of the same brain, regardless of their participant IDs.

After affine registration, the cortical folding pattern correlates between scans of one participant,
but not between participants. A signature samples that pattern.
"""

from collections.abc import Iterator

import numpy as np

BLOCK_VOXELS = 2
"""4 mm on the 2 mm anatomy: coarse enough to tolerate small registration errors."""
CENTRAL_BOX = ((0.2, 0.8), (0.2, 0.8), (0.25, 0.75))
"""Fractions of each axis. It excludes the brain's outline, which is common to all scans."""
SAME_IMAGE_DISTANCE = 1e-5
"""Distances are one minus the correlation of two signatures."""
SAME_PARTICIPANT_FRACTION = 0.5
"""The match threshold, as a fraction of a scan's median distance to other participants."""
MIN_MEDIAN_DISTANCE = 0.15
"""Scans with a smaller median distance derive from one template, and are indistinguishable."""
MIN_COMPARISON_COUNT = 5
ROWS_PER_BATCH = 256
COMPARISON_SAMPLE_SIZE = 200
"""The number of scans from which the median distance is estimated."""
SKETCH_SIZE = 256
MIN_SKETCH_SIMILARITY = 0.25
"""After centring, scans of one brain correlate above 0.5 and those of different brains near 0. A
sketch has a standard error of 1/16, so the threshold is four standard errors from both.
"""


def compute_signature(anatomy: np.ndarray) -> np.ndarray:
    """Return the local contrast of `anatomy` (template space, 2 mm) as a unit vector."""
    block_counts = [axis_length // BLOCK_VOXELS for axis_length in anatomy.shape]
    cropped = anatomy[tuple(slice(count * BLOCK_VOXELS) for count in block_counts)].astype(
        np.float32
    )
    corners = np.ndindex(*[BLOCK_VOXELS] * 3)
    coarse = sum(cropped[x::BLOCK_VOXELS, y::BLOCK_VOXELS, z::BLOCK_VOXELS] for x, y, z in corners)
    neighbour_sum = sum(np.roll(coarse, step, axis) for step in (-1, 1) for axis in range(3))
    box = tuple(
        slice(round(a * n), round(b * n))
        for (a, b), n in zip(CENTRAL_BOX, block_counts, strict=True)
    )
    # Keep every third value, since adjacent values are highly correlated.
    detail = (coarse - np.divide(neighbour_sum, 6))[box].ravel()[::3]
    detail -= detail.mean()
    return detail / max(float(np.linalg.norm(detail)), 1e-12)


def _compute_match_threshold(distances: np.ndarray) -> float:
    """Return the distance below which scans match, from one scan's `distances` to other brains."""
    median_distance = float(np.median(distances)) if len(distances) >= MIN_COMPARISON_COUNT else 0.0
    return (
        SAME_PARTICIPANT_FRACTION * median_distance
        if median_distance >= MIN_MEDIAN_DISTANCE
        else SAME_IMAGE_DISTANCE
    )


def find_closest_match(query_signature: np.ndarray, signatures: np.ndarray) -> int | None:
    """Return the row of `signatures` that shows the brain of `query_signature`, or None."""
    distances = 1 - signatures @ query_signature
    return (
        int(distances.argmin()) if distances.min() < _compute_match_threshold(distances) else None
    )


def find_duplicate_scans(signatures: np.ndarray, participants: np.ndarray) -> dict[int, int]:
    """Map each row of `signatures` that matches a scan of another participant to a matching row.

    `participants` has the participant ID of each row.
    """
    duplicates: dict[int, int] = {}
    sample_rows = np.random.default_rng(0).permutation(len(signatures))[:COMPARISON_SAMPLE_SIZE]
    sample_signatures = signatures[sample_rows]
    for row, candidates in _find_candidates(signatures):
        if len(candidates := candidates[participants[candidates] != participants[row]]):
            threshold = _compute_match_threshold(
                (1 - sample_signatures @ signatures[row])[
                    participants[sample_rows] != participants[row]
                ]
            )
            for duplicate_row in candidates[
                1 - signatures[candidates] @ signatures[row] < threshold
            ].tolist():
                duplicates.setdefault(row, duplicate_row)
                duplicates.setdefault(duplicate_row, row)
    return duplicates


def _find_candidates(signatures: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each row with its candidate matches, found by low-dimensional random projection."""
    if (count := len(signatures)) <= COMPARISON_SAMPLE_SIZE:
        yield from ((row, np.arange(count)) for row in range(count))
        return
    projection = np.random.default_rng(0).standard_normal(
        (signatures.shape[1], SKETCH_SIZE), np.float32
    )
    sketches = signatures @ projection
    sketches -= sketches.mean(axis=0)
    sketches /= np.linalg.norm(sketches, axis=1, keepdims=True).clip(1e-12)
    for start in range(0, count, ROWS_PER_BATCH):
        similarity_matrix = sketches[start : start + ROWS_PER_BATCH] @ sketches.T
        for row, similarities in enumerate(similarity_matrix, start):
            similar_rows = np.flatnonzero(similarities > MIN_SKETCH_SIMILARITY)
            yield (
                row,
                similar_rows[
                    np.argsort(-similarities[similar_rows], kind="stable")[:COMPARISON_SAMPLE_SIZE]
                ],
            )
