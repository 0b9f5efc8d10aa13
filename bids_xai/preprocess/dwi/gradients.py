"""Read BIDS gradient tables as directions that are independent of the stored axis order."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.orientations import io_orientation

from bids_xai.core.input_spec import B0_THRESHOLD, GradientTable
from bids_xai.errors import BadDataError, SkippedScanError
from bids_xai.files import require_content

MIN_VECTOR_LENGTH = 0.1
LENGTH_TOLERANCE = 0.05


class OnlyB0Error(SkippedScanError):
    """A series without diffusion weighting, such as one acquired for a field map."""


@dataclass(frozen=True)
class Gradients:
    bvals: np.ndarray
    """One b-value per volume, as stored in the file."""
    directions: np.ndarray
    """(volumes, 3): unit vectors in the scanner's RAS axes; zero where there is no weighting."""

    @property
    def weighted(self) -> np.ndarray:
        return np.linalg.norm(self.directions, axis=1) > 0

    @property
    def ambiguous(self) -> np.ndarray:
        """Volumes with a b-value but no direction: either b=0 or a scanner-derived map."""
        return ~self.weighted & (self.bvals > B0_THRESHOLD)


def read_gradients(bval: Path, bvec: Path, *, volume_count: int, affine: np.ndarray) -> Gradients:
    """Read the gradient table of a diffusion image.

    Args:
        bval: Path of the .bval file.
        bvec: Path of the .bvec file.
        volume_count: The number of volumes in the image.
        affine: The voxel-to-world matrix of the image.

    Returns:
        The b-values, and unit directions in the scanner's RAS axes.
    """
    bvals = read_bvals(bval, volume_count=volume_count)
    if (bvals <= B0_THRESHOLD).all():
        raise OnlyB0Error(
            f"{bval} has no b-value above {B0_THRESHOLD} s/mm²: the series holds only b=0 volumes."
        )
    vectors = np.nan_to_num(_read_table(bvec, is_bvec=True), posinf=0, neginf=0)
    _check_count(bvec, len(vectors), "vectors", volume_count)
    if volume_count == 3 and _compute_unit_length_error(
        vectors.T, bvals
    ) <= _compute_unit_length_error(vectors, bvals):
        # DIPY does not transpose a square table, but BIDS stores one column per volume.
        vectors = vectors.T
    return Gradients(bvals, _normalise_vectors(vectors, bvals, bvec) @ get_bvec_axes(affine).T)


def read_bvals(bval: Path, *, volume_count: int) -> np.ndarray:
    """Read and validate the `volume_count` b-values in the file `bval`."""
    bvals = np.atleast_1d(_read_table(bval, is_bvec=False))
    if bvals.ndim != 1 or not np.isfinite(bvals).all() or (bvals < 0).any():
        raise BadDataError(
            f"{bval} must hold one row of b-values, none of them negative or NaN; "
            f"got shape {bvals.shape} with values {np.unique(bvals).tolist()}."
        )
    _check_count(bval, len(bvals), "b-values", volume_count)
    return bvals


def build_acquired_table(gradients: Gradients, affine: np.ndarray) -> GradientTable:
    """Return the protocol: a b=0 row, then one row per weighted volume, not rotated for motion.

    Only some scanners rotate the directions with the slices, so both frames are stored: "bvecs" in
    the image axes of `affine` in RAS order, and "scanner_bvecs" in the scanner axes.
    """
    order, signs = io_orientation(affine).T
    image_axes = (extract_rotation(affine) * signs)[:, np.argsort(order)]
    bvals, directions = (
        array[gradients.weighted] for array in (gradients.bvals, gradients.directions)
    )
    scanner_bvecs = build_channel_table(bvals, directions)["bvecs"]
    return {**build_channel_table(bvals, directions @ image_axes), "scanner_bvecs": scanner_bvecs}


def build_channel_table(bvals: np.ndarray, directions: np.ndarray) -> GradientTable:
    """Return `bvals` and `directions` as a JSON-serialisable table, after a mean b=0 row."""
    return {"bvals": [0.0, *bvals.tolist()], "bvecs": [[0.0] * 3, *directions.round(6).tolist()]}


def extract_rotation(affine: np.ndarray) -> np.ndarray:
    """Return the 3 x 3 orthogonal factor of `affine`, which includes any reflection."""
    left, _, right = np.linalg.svd(affine[:3, :3])
    return left @ right


def get_bvec_axes(affine: np.ndarray) -> np.ndarray:
    """Return FSL's bvec frame: the axes of `affine`, the first negated if they are right-handed."""
    axes = extract_rotation(affine)
    return axes * [-1, 1, 1] if np.linalg.det(axes) > 0 else axes


def _read_table(path: Path, *, is_bvec: bool) -> np.ndarray:
    from dipy.io.gradients import read_bvals_bvecs  # noqa: PLC0415 (T1w runs need no DIPY)

    require_content(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # an empty file is reported separately
            return read_bvals_bvecs(None, path)[1] if is_bvec else read_bvals_bvecs(path, None)[0]
    except (OSError, ValueError, TypeError) as error:
        rows = "three rows" if is_bvec else "one row"
        raise BadDataError(
            f"{path} must hold {rows} of numbers, with a column for each volume ({error})."
        ) from error


def _check_count(path: Path, count: int, item_name: str, volume_count: int) -> None:
    if count != volume_count:
        raise BadDataError(
            f"{path} has {count} {item_name}, but the image has {volume_count} volumes. "
            "Convert the series again, or give it its own table."
        )


def _compute_unit_length_error(vectors: np.ndarray, bvals: np.ndarray) -> float:
    return abs(np.linalg.norm(vectors, axis=1) - 1)[bvals > B0_THRESHOLD].sum()


def _normalise_vectors(vectors: np.ndarray, bvals: np.ndarray, path: Path) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1)
    weighted = (bvals > B0_THRESHOLD) & (lengths > MIN_VECTOR_LENGTH)
    if not weighted.any():
        raise OnlyB0Error(f"{path} has only zero vectors: no volume has a diffusion direction.")
    min_length = lengths[weighted].min()
    max_length = lengths[weighted].max()
    if min_length < (1 - LENGTH_TOLERANCE) * max_length:
        raise BadDataError(
            f"The vectors in {path} have lengths from {min_length:.2f} to {max_length:.2f}, so "
            "the true b-values are unclear. Write unit vectors, and each volume's b-value in the "
            "bval file."
        )
    return vectors * (weighted / lengths.clip(MIN_VECTOR_LENGTH))[:, None]
