"""A nonlinear transform between a scan and the template, and its files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch
from isal import isal_zlib
from nibabel import Nifti1Image
from nitransforms.io.itk import LPS
from torch import Tensor

from bids_xai.files import write_atomically
from bids_xai.space.fields import regrid_volume, sample_at_points
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import (
    POINTS_PER_BATCH,
    as_tensor,
    compute_unit_transform,
    is_inside,
    sample_volume,
)
from bids_xai.space.transforms import Affine, Order

STORED_STEP_MM = 1 / 64
"""Rounding the displacements to this step reduces the file size to a quarter."""


@dataclass(frozen=True, eq=False)
class Warp:
    """A `Transform`: a displacement within the template's space, and then the affine."""

    affine: Affine
    grid: Grid
    """The grid of `forward` and `inverse`."""
    forward: Tensor
    """(3, X, Y, Z): from a point of the template to its match in the affinely registered scan."""
    inverse: Tensor

    def to_template(self, image: Nifti1Image, grid: Grid, *, order: Order) -> Nifti1Image:
        after = self.affine.template_to_scan
        return self._resample_image(image, grid, (np.eye(4), self.forward, after), order, None)

    def to_scan(
        self, image: Nifti1Image, grid: Grid, *, order: Order, within: np.ndarray | None = None
    ) -> Nifti1Image:
        """Resample `image` onto `grid` in the scan's space; zero outside the mask `within`."""
        before = np.linalg.inv(self.affine.template_to_scan)
        return self._resample_image(image, grid, (before, self.inverse, np.eye(4)), order, within)

    def deform_labels(self, labels: np.ndarray, grid: Grid, mask: np.ndarray) -> np.ndarray:
        """Move the template's labels onto the affinely registered scan, by nearest neighbour.

        Args:
            labels: A C-contiguous array on `grid`.
            grid: An RAS grid of 1 mm voxels in template space.
            mask: On `grid`; the result is zero outside it.
        """
        shifts = regrid_volume(self.inverse, self.grid, grid).round_().to(torch.int32).numpy()
        strides = np.array(labels.strides, np.int32) // labels.itemsize
        targets = np.flatnonzero(mask)
        sources = targets + strides @ shifts.reshape(3, -1).take(targets, axis=1)
        deformed = np.zeros_like(labels)
        deformed.ravel()[targets] = labels.take(sources, mode="clip")
        return deformed

    def _resample_image(
        self,
        image: Nifti1Image,
        grid: Grid,
        transform_chain: tuple[np.ndarray, Tensor, np.ndarray],
        order: Order,
        within: np.ndarray | None,
    ) -> Nifti1Image:
        (before, field, after) = transform_chain
        voxels = get_voxels(image)
        apply_before = _make_point_transform(before @ grid.affine)
        apply_after = _make_point_transform(compute_unit_transform(Grid.from_image(image)) @ after)
        volume = as_tensor(voxels)[None]
        result = np.zeros(grid.shape, np.float32 if order else voxels.dtype, "F")
        voxel_indices = np.arange(result.size) if within is None else np.flatnonzero(within.T)
        for batch_indices in np.array_split(
            voxel_indices, len(voxel_indices) // POINTS_PER_BATCH + 1
        ):
            points = apply_before(
                torch.from_numpy(
                    np.array(np.unravel_index(batch_indices, grid.shape, "F"), np.float32)
                )
            )
            points = apply_after(
                points + sample_at_points(field, compute_unit_transform(self.grid), points)
            ).T
            result.T.ravel()[batch_indices] = (
                sample_volume(volume, points, order=order)[0] * is_inside(points)
            ).numpy()
        return grid.make_image(result)

    def write(self, to_template: Path, to_scan: Path) -> list[Path]:
        """Write ITK composite transforms to `to_template` and `to_scan`, and return both paths.

        fMRIPrep uses the same format. ITK applies the last component first.
        """
        matrix = self.affine.template_to_scan
        _write_composite(
            to_template, [_to_itk_affine(matrix), _to_itk_field(self.forward, self.grid)]
        )
        inverse_components = [
            _to_itk_field(self.inverse, self.grid),
            _to_itk_affine(np.linalg.inv(matrix)),
        ]
        _write_composite(to_scan, inverse_components)
        return [to_template, to_scan]


def _make_point_transform(matrix: np.ndarray) -> Callable[[Tensor], Tensor]:
    rows = torch.from_numpy(matrix[:3]).float()
    return lambda points: torch.addmm(rows[:, 3:], rows[:, :3], points)


ItkTransform = tuple[str, np.ndarray, np.ndarray]
"""An ITK class name, its fixed parameters and its parameters, in LPS coordinates."""


def _to_itk_affine(matrix: np.ndarray) -> ItkTransform:
    lps = LPS @ matrix @ LPS
    return "AffineTransform", np.zeros(3), np.r_[lps[:3, :3].ravel(), lps[:3, 3]]


def _to_itk_field(field: Tensor, grid: Grid) -> ItkTransform:
    fixed_parameters = np.r_[
        grid.shape, (LPS @ grid.affine)[:3, 3], grid.spacing_mm, LPS[:3, :3].ravel()
    ]
    displacements = (field / STORED_STEP_MM).round_() * (
        torch.tensor([-1, -1, 1]) * STORED_STEP_MM
    ).view(3, 1, 1, 1)
    return "DisplacementFieldTransform", fixed_parameters, displacements.numpy().ravel("F")


def _write_composite(path: Path, transforms: list[ItkTransform]) -> None:
    with write_atomically(path) as temporary_path, h5py.File(temporary_path, "w") as file:
        string_dtype = h5py.string_dtype("ascii")
        for index, name in enumerate(
            ["CompositeTransform", *(transform[0] for transform in transforms)]
        ):
            transform_type = [f"{name}_float_3_3"]
            file.create_dataset(
                f"TransformGroup/{index}/TransformType", data=transform_type, dtype=string_dtype
            )
        for index, (_, fixed_parameters, values) in enumerate(transforms, 1):
            group = file[f"TransformGroup/{index}"]
            group["TransformFixedParameters"] = fixed_parameters
            dataset = group.create_dataset(
                "TransformParameters",
                values.shape,
                "<f4",
                chunks=values.shape,
                shuffle=True,
                compression="gzip",
            )
            # Apply HDF5's shuffle and deflate filters here, because ISA-L is faster than its zlib.
            shuffled = values.astype("<f4").view(np.uint8).reshape(-1, 4).T.tobytes()
            dataset.id.write_direct_chunk((0,), isal_zlib.compress(shuffled, 1))
