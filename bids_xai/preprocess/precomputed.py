"""Read the brain mask and affine that another pipeline has computed for a scan."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nitransforms.io.base import TransformIOError
from nitransforms.io.itk import ITKLinearTransform
from scipy.io.matlab import MatReadError

from bids_xai.errors import BadDataError
from bids_xai.files import require_content
from bids_xai.space.grid import Grid
from bids_xai.space.images import read_image
from bids_xai.space.resample import resample_image

READ_ERRORS = (
    TransformIOError,
    MatReadError,
    OSError,
    LookupError,
    ValueError,
    NotImplementedError,
)


@dataclass(frozen=True, eq=False)
class PrecomputedAlignment:
    """Replaces the registration step and, if `mask` is set, the skull-stripping step."""

    template_to_reference: np.ndarray
    reference_to_scan: np.ndarray
    """The reference is the image that the other pipeline registered, e.g. a mean of scans."""
    mask: Path | None
    """Path of the brain mask in reference space."""

    @classmethod
    def from_files(
        cls, to_template: Path | None, to_reference: Path | None, mask: Path | None
    ) -> "PrecomputedAlignment":
        """Read the ITK transforms `to_template` and `to_reference`; None means the identity."""
        return cls(read_affine(to_template), read_affine(to_reference), mask)

    @property
    def template_to_scan(self) -> np.ndarray:
        return self.reference_to_scan @ self.template_to_reference

    def resample_mask(self, grid: Grid) -> np.ndarray | None:
        """Return the boolean mask on the scan's `grid`, or None if there is no mask file."""
        if self.mask is None:
            return None
        scan_to_reference = np.linalg.inv(self.reference_to_scan)
        return resample_image(read_image(self.mask), grid, scan_to_reference, order=1) > 0.5


def read_affine(path: Path | None) -> np.ndarray:
    """Read the 4 x 4 RAS affine of the ITK file at `path`; return the identity for None.

    A transform that resamples an image from A to B maps points from B to A. The warp of a composite
    transform is ignored: ANTs applies it to the template points first, so the affine alone is the
    linear stage of the registration.
    """
    if path is None:
        return np.eye(4)
    require_content(path)
    try:
        matrix = ITKLinearTransform.from_filename(path).to_ras()
        if not (np.isfinite(matrix).all() and np.linalg.det(matrix) > 0):
            raise ValueError("it is singular, or mirrors the head")
    except READ_ERRORS as error:
        raise BadDataError(
            f"{path}: holds no single ITK affine ({error}). Copy it again, or remove it so that "
            "bids_xai registers this scan itself."
        ) from error
    return matrix
