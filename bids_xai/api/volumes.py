"""Convert images, files and tensors to the explainers' inputs."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel import Nifti1Image, as_closest_canonical, squeeze_image
from nibabel.orientations import io_orientation, ornt_transform
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike
from torch import Tensor

from bids_xai.api.orientation import GRID_TOLERANCE_MM, RAS, get_network_grid
from bids_xai.errors import NoInputError, UsageError
from bids_xai.explain.input_validation import validate_image
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.nifti import to_channels_first
from bids_xai.space.resample import resample_image

ImageLike = SpatialImage | str | PathLike[str]
Volume = ImageLike | Tensor | ArrayLike


class Voxels(NamedTuple):
    tensor: Tensor
    """(C, X, Y, Z)"""
    affine: np.ndarray | None

    @property
    def grid(self) -> Grid | None:
        return None if self.affine is None else Grid(tuple(self.tensor.shape[1:]), self.affine)


def is_image(volume: object) -> bool:
    return isinstance(volume, SpatialImage | str | PathLike)


def has_affine(volume: object) -> bool:
    """Whether `volume` is an image, a path, or a tensor that `load_input` returned."""
    return is_image(volume) or get_network_grid(volume) is not None


def reorient_image(image: Nifti1Image, orientation: np.ndarray) -> Nifti1Image:
    """Return `image` with its voxel axes in nibabel's `orientation`, at the same coordinates."""
    return image.as_reoriented(ornt_transform(io_orientation(image.affine), orientation))


def load_image(image: ImageLike) -> Nifti1Image:
    """Return `image`, an image or a path, as a NIfTI image. A fourth axis holds any channels."""
    if isinstance(image, SpatialImage):
        return Nifti1Image(image.get_fdata(dtype=np.float32, caching="unchanged"), image.affine)
    if not Path(image).is_file():
        raise NoInputError(f"{image}: no such file. Give a NIfTI image, or its path.")
    return read_image(Path(image), series=True)


def read_voxels(volume: Volume, *, ras: bool) -> Voxels:
    """Return the voxels and affine of `volume`. An image is reoriented to RAS only if `ras`."""
    if not isinstance(volume, SpatialImage | str | PathLike):
        network_grid = get_network_grid(volume)
        return Voxels(
            validate_image(volume), None if network_grid is None else network_grid.grid.affine
        )
    image = as_closest_canonical(load_image(volume)) if ras else load_image(volume)
    return Voxels(validate_image(to_channels_first(image)), image.affine)


def read_references(
    references: Any, affine: np.ndarray | None, *, ras: bool
) -> Tensor | ArrayLike | list[Tensor]:
    """Return `references` in the axis order of `affine`. Images must lie on its grid."""
    volumes = [references] if is_image(references) else references
    if not isinstance(volumes, list | tuple):
        return volumes
    return [
        _read_reference(reference, affine, ras) if has_affine(reference) else reference
        for reference in volumes
    ]


def read_labels(labels: Volume, shape: tuple[int, ...], affine: np.ndarray | None) -> np.ndarray:
    """Return `labels` as an array (X, Y, Z) on the grid with `shape` and `affine`."""
    if isinstance(labels, SpatialImage | str | PathLike):
        image = squeeze_image(load_image(labels))
        labels = get_voxels(image)
        if affine is not None:
            labels = resample_image(image, Grid(shape, affine), np.eye(4), order=0)
    voxels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if voxels.shape not in (shape, (1, *shape)):
        raise UsageError(f"regions must have the image's shape, {shape}; got {voxels.shape}.")
    return voxels.reshape(shape)


def _read_reference(reference: Any, affine: np.ndarray | None, ras: bool) -> Tensor:
    if network_grid := get_network_grid(reference):
        voxels = np.moveaxis(validate_image(reference).cpu().numpy(), 0, -1)
        orientation = RAS if ras or network_grid.orientation is None else network_grid.orientation
        reference = reorient_image(Nifti1Image(voxels, network_grid.grid.affine), orientation)
    if affine is None:
        return read_voxels(reference, ras=ras).tensor
    image = reorient_image(load_image(reference), io_orientation(affine))
    if not np.allclose(image.affine, affine, atol=GRID_TOLERANCE_MM):
        name = "A reference" if isinstance(reference, SpatialImage) else reference
        raise UsageError(
            f"{name} is not on the image's grid: their affines differ. Register both to one "
            "grid, for instance with preprocess_scan."
        )
    return validate_image(to_channels_first(image), "Each reference")
