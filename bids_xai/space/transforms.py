"""Transforms between a scan and the template, and the ITK file format of an affine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, Self

import numpy as np
from nibabel import Nifti1Image
from nitransforms.io.base import TransformFileError
from nitransforms.io.itk import ITKLinearTransform

from bids_xai.errors import BadDataError
from bids_xai.files import write_text
from bids_xai.space.grid import Grid
from bids_xai.space.resample import resample_image

Order = Literal[0, 1]
"""The interpolation order: 0 for nearest neighbour, 1 for trilinear."""


class Transform(Protocol):
    """Resamples images between one scan's space and template space."""

    def to_template(self, image: Nifti1Image, grid: Grid, *, order: Order) -> Nifti1Image:
        """Resample `image` from the scan's space onto `grid` in template space."""

    def to_scan(self, image: Nifti1Image, grid: Grid, *, order: Order) -> Nifti1Image:
        """Resample `image` from template space onto `grid` in the scan's space."""


@dataclass(frozen=True, eq=False)
class Affine:
    """A `Transform` of twelve parameters.

    >>> grid = Grid((3, 1, 1), np.eye(4))
    >>> scan = grid.make_image(np.float32([1, 2, 3]).reshape(grid.shape))
    >>> shifted = Affine(np.eye(4) + np.eye(4, k=3))
    >>> shifted.to_template(scan, grid, order=0).get_fdata().ravel()
    array([2., 3., 0.])
    """

    template_to_scan: np.ndarray
    """The 4 x 4 matrix from the template's RAS millimetres to the scan's."""

    def to_template(self, image: Nifti1Image, grid: Grid, *, order: Order) -> Nifti1Image:
        return grid.make_image(resample_image(image, grid, self.template_to_scan, order=order))

    def to_scan(self, image: Nifti1Image, grid: Grid, *, order: Order) -> Nifti1Image:
        return grid.make_image(
            resample_image(image, grid, np.linalg.inv(self.template_to_scan), order=order)
        )

    def write(self, path: Path) -> Path:
        """Write the ITK text file `path`, which ANTs reads as the scan-to-template transform."""
        write_text(path, ITKLinearTransform.from_ras(self.template_to_scan).to_string())
        return path

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the ITK text file at `path`, or raise `BadDataError`."""
        try:
            return cls(ITKLinearTransform.from_filename(path).to_ras())
        except (TransformFileError, IndexError, ValueError) as error:
            raise BadDataError(f"{path} is not an ITK affine. Delete it and run again.") from error


IDENTITY = Affine(np.eye(4))
