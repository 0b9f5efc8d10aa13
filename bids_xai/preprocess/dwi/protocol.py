"""Match the diffusion channels of a scan to those that a model was trained on.

Tables are compared as acquired, before any rotation for motion, and regardless of a direction's
sign. A shell that matches is kept as measured. Any other is resampled with the highest order of
spherical harmonics, up to 8, that its directions determine. For a new model's protocol, each
session votes once, with its longest series.
"""

from collections import Counter
from typing import Literal

import numpy as np
from scipy.optimize import linear_sum_assignment

from bids_xai.core.input_spec import GradientTable
from bids_xai.errors import BadDataError, UsageError

ANGLE_TOLERANCE_DEGREES = 10
B_TOLERANCE = 0.05
Frame = Literal["bvecs", "scanner_bvecs"]
FRAMES: tuple[Frame, ...] = ("bvecs", "scanner_bvecs")
HIGH_B = 1500
"""Above this b-value, spherical harmonics of order 2 do not fit the signal."""
MAX_CONDITION_NUMBER = 10
SMOOTHING = 0.001
"""The Laplace-Beltrami weight on orders above 2. On order 2 it would lower the anisotropy."""


def match_protocol(
    image: np.ndarray, acquired: GradientTable, expected: GradientTable, *, name: str
) -> tuple[np.ndarray, str]:
    """Select or interpolate the channels that a model expects.

    Args:
        image: The scan's channels, with shape (C, X, Y, Z).
        acquired: The gradient table of `image`.
        expected: The gradient table of the model.
        name: The scan name, for error messages.

    Returns:
        The channels of `expected`, and the match type: "identical" (measured channels in their
        original order), "reordered" or "resampled".
    """
    if len(image) != len(acquired["bvals"]):
        raise BadDataError(
            f"{name} has {len(image)} channels, but its sidecar lists {len(acquired['bvals'])}. "
            "Delete both to have them made again."
        )
    match_type = check_protocol(acquired, expected, name=name)
    if match_type != "resampled":
        return image[_find_channels(acquired, expected)], match_type
    weights = _compute_resampling_weights(acquired, expected, name).astype(image.dtype)
    return np.tensordot(weights, image, 1).clip(0), match_type


def check_protocol(acquired: GradientTable, expected: GradientTable, *, name: str) -> str:
    """Return the match type of `match_protocol` from the tables `acquired` and `expected` alone.

    Raises BadDataError, naming the scan `name`, if the protocols are incompatible.
    """
    channels = _find_channels(acquired, expected)
    if channels is None:
        _compute_resampling_weights(acquired, expected, name)
        return "resampled"
    return "identical" if (np.diff(channels) > 0).all() else "reordered"


def choose_channels(gradients: GradientTable, count: int, *, seed: int) -> GradientTable:
    """Return the b=0 row and `count` - 1 random rows of `gradients`.

    For a fixed `seed`, a smaller subset is contained in every larger one.
    """
    total = len(gradients["bvals"])
    if not 1 <= count <= total:
        raise UsageError(
            f"The number of channels is from 1 to {total} for this protocol "
            f"({describe_protocol(gradients)}); got {count}."
        )
    if count == total:
        return gradients
    sampled_rows = 1 + np.random.default_rng(seed).permutation(total - 1)[: count - 1]
    rows: list[int] = [0, *sorted(sampled_rows.tolist())]
    subset = GradientTable(bvals=[gradients["bvals"][row] for row in rows], bvecs=[], subset=True)
    for frame in FRAMES:
        if frame in gradients:
            subset[frame] = [gradients[frame][row] for row in rows]
    return subset


def find_most_common_protocol(tables: list[GradientTable]) -> GradientTable:
    """Return the table that matches most of `tables` within tolerance; on a tie, the longest."""
    distinct_tables: list[GradientTable] = []
    votes: Counter[int] = Counter()
    for table in sorted(tables, key=lambda table: (-len(table["bvals"]), str(table))):
        matches = [
            index
            for index, candidate in enumerate(distinct_tables)
            if _are_equivalent(table, candidate)
        ]
        if not matches:
            matches = [len(distinct_tables)]
            distinct_tables.append(table)
        votes.update(matches)
    members = [
        table
        for table in tables
        if _are_equivalent(table, distinct_tables[votes.most_common(1)[0][0]])
    ]
    # The table nearest the median leaves the largest tolerance for the deviations of new scans.
    vectors = abs(np.array([table["bvecs"] for table in members]))
    distances = abs(vectors - np.median(vectors, axis=0)).sum(axis=(1, 2))
    return min(
        zip(distances, map(str, members), members, strict=True), key=lambda entry: entry[:2]
    )[2]


def average_protocol(tables: list[GradientTable], protocol: GradientTable) -> GradientTable:
    """Replace `protocol`, which is one scan's table, by a rounded mean that identifies no scan.

    Args:
        tables: One acquired table for each participant.
        protocol: Defines the channels and their order.

    Returns:
        For each channel, the mean over `tables` of the b-value and direction nearest to
        `protocol`'s. The b-values are rounded to 10 and the directions to 0.01.
    """
    channel_indices = []
    for table in tables:
        indices = _find_channels(table, protocol)
        if indices is None:
            angles = _compute_angles(table, protocol, "bvecs")
            indices = np.where(_match_bvals(table, protocol), angles, np.inf).argmin(axis=1)
        channel_indices.append(indices)
    matches = list(zip(tables, channel_indices, strict=True))
    bvals = np.mean([np.take(table["bvals"], indices) for table, indices in matches], axis=0)
    average = GradientTable(bvals=bvals.round(-1).tolist(), bvecs=[])
    for frame in FRAMES:
        if frame not in protocol or any(frame not in table for table in tables):
            continue
        vectors = np.array([np.array(table[frame])[indices] for table, indices in matches])
        signs = np.where((vectors * protocol[frame]).sum(axis=-1, keepdims=True) < 0, -1, 1)
        mean = (signs * vectors).mean(axis=0).round(2)
        lengths = np.linalg.norm(mean, axis=-1, keepdims=True)
        average[frame] = (mean / np.where(lengths > 0, lengths, 1)).tolist()
    if protocol.get("subset"):
        average["subset"] = True
    return average


def describe_protocol(table: GradientTable) -> str:
    """Summarise the shells of `table` for a message.

    >>> describe_protocol({"bvals": [0, 995, 1005, 2000]})
    'b=0, 2 directions at b=1000, 1 direction at b=2000'
    """
    bvals = np.array(table["bvals"])
    parts = [
        f"{len(shell)} direction{'s' * (len(shell) > 1)} at b={np.median(bvals[shell]):.0f}"
        for shell in find_shells(bvals)
    ]
    return ", ".join(["b=0", *parts])


def find_shells(bvals: np.ndarray) -> list[np.ndarray]:
    """Group the indices of the positive `bvals` into shells at most 2 * B_TOLERANCE wide."""
    shells = []
    remaining = bvals > 0
    while remaining.any():
        shell = remaining & (bvals <= bvals[remaining].min() * (1 + 2 * B_TOLERANCE))
        shells.append(np.flatnonzero(shell))
        remaining &= ~shell
    return shells


def _are_equivalent(first: GradientTable, second: GradientTable) -> bool:
    return len(first["bvals"]) == len(second["bvals"]) and _find_channels(first, second) is not None


def _match_bvals(acquired: GradientTable, expected: GradientTable) -> np.ndarray:
    """Return a boolean matrix (expected, acquired) of b-values equal within B_TOLERANCE."""
    acquired_bvals = np.array(acquired["bvals"])
    expected_bvals = np.array(expected["bvals"])[:, None]
    return abs(acquired_bvals - expected_bvals) <= B_TOLERANCE * expected_bvals


def _compute_angles(acquired: GradientTable, expected: GradientTable, frame: Frame) -> np.ndarray:
    """Return the angles (expected, acquired) in degrees. Opposite vectors are equivalent."""
    cosines = abs(np.array(expected[frame]) @ np.array(acquired[frame]).T)
    cosines[0, 0] = 1
    return np.degrees(np.arccos(cosines.clip(max=1)))


def _assign_channels(angles: np.ndarray, allowed: np.ndarray) -> np.ndarray | None:
    """Return a distinct `allowed` column per row with the minimum total angle, or None."""
    rows, columns = np.indices(angles.shape)
    # The small penalty preserves the order of repeated directions.
    cost = np.where(allowed, angles + 1e-6 * (rows - columns) ** 2, 1e6)
    row, column = linear_sum_assignment(cost)
    return column if allowed[row, column].sum() == len(angles) else None


def _find_channels(acquired: GradientTable, expected: GradientTable) -> np.ndarray | None:
    """Return the index in `acquired` of each expected channel, or None if any is missing.

    If several frames match, the one with the smallest total angle is used.
    """
    candidates = []
    for frame in FRAMES:
        if frame in acquired and frame in expected:
            angles = _compute_angles(acquired, expected, frame)
            allowed = _match_bvals(acquired, expected) & (angles <= ANGLE_TOLERANCE_DEGREES)
            if (channels := _assign_channels(angles, allowed)) is not None:
                candidates.append((angles[np.arange(len(channels)), channels].sum(), channels))
    return min(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _compute_resampling_weights(
    acquired: GradientTable, expected: GradientTable, name: str
) -> np.ndarray:
    """Return weights (expected, acquired) that interpolate each channel from its own shell."""

    def build_error(cause: str) -> BadDataError:
        return BadDataError(
            f"{name} was acquired with {describe_protocol(acquired)}, but the model takes "
            f"{describe_protocol(expected)}: {cause}. Use a model trained on this scan's protocol."
        )

    bval_matches = _match_bvals(acquired, expected)
    angles = _compute_angles(acquired, expected, "bvecs")
    acquired_bvecs = np.array(acquired["bvecs"])
    expected_bvecs = np.array(expected["bvecs"])
    weights = np.zeros(bval_matches.shape)
    weights[0, 0] = 1
    for shell in find_shells(np.array(expected["bvals"])):
        bval = np.median(np.take(expected["bvals"], shell))
        if not bval_matches[shell].any(axis=1).all():
            raise build_error(f"the scan has no b-value within {B_TOLERANCE:.0%} of {bval:.0f}")
        within_tolerance = bval_matches[shell] & (angles[shell] <= ANGLE_TOLERANCE_DEGREES)
        if (channels := _assign_channels(angles[shell], within_tolerance)) is not None:
            weights[shell, channels] = 1
            continue
        sources = np.flatnonzero(bval_matches[shell].any(axis=0))
        # A model trained on a channel subset must not use information from the other volumes.
        if (
            expected.get("subset")
            and (nearest := _assign_channels(angles[shell], bval_matches[shell])) is not None
        ):
            sources = nearest
        order = 4 if bval > HIGH_B and len(shell) >= _count_harmonics(4) else 2
        harmonics = _compute_harmonic_weights(
            acquired_bvecs[sources], expected_bvecs[shell], min_order=order
        )
        if harmonics is None:
            raise build_error(
                f"the directions at b={bval:.0f} differ by more than {ANGLE_TOLERANCE_DEGREES} "
                f"degrees, and resampling needs {_count_harmonics(order)} well-spread ones "
                f"({len(sources)} can be used)"
            )
        weights[np.ix_(shell, sources)] = harmonics
    return weights


def _count_harmonics(order: int) -> int:
    return (order + 1) * (order + 2) // 2


def _compute_harmonic_weights(
    sources: np.ndarray, targets: np.ndarray, *, min_order: int
) -> np.ndarray | None:
    """Return interpolation weights of the highest well-conditioned harmonic order, or None."""
    from dipy.core.geometry import cart2sphere  # noqa: PLC0415 (T1w runs need no DIPY)
    from dipy.reconst.shm import real_sh_descoteaux, smooth_pinv  # noqa: PLC0415

    _, polar, azimuth = cart2sphere(*np.vstack([sources, targets]).T)
    for order in range(8, min_order - 1, -2):
        basis, _, degrees = real_sh_descoteaux(order, polar, azimuth, legacy=False)
        measured, unmeasured = np.split(basis, [len(sources)])
        if (
            len(sources) >= _count_harmonics(order)
            and np.linalg.cond(measured) <= MAX_CONDITION_NUMBER
        ):
            roughness = degrees * (degrees + 1) * (degrees > 2)
            return unmeasured @ smooth_pinv(measured, np.sqrt(SMOOTHING) * roughness)
    return None
