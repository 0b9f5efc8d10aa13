"""The template image, and the grids of the networks' inputs."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import from_matvec
from numpy.typing import ArrayLike

from bids_xai.core.input_spec import FIELDS_OF_VIEW_MM, InputSpec
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.template_source import find_template_files

EMBEDDED_MASK_LEVEL = 0.2  # nilearn's own threshold


@dataclass(frozen=True)
class Template:
    brain: Nifti1Image
    """T1w at 1 mm in [0, 1], zero outside the mask."""
    mask: Nifti1Image


@cache
def load_template(space: str) -> Template:
    """Return the skull-stripped template of `space` and its mask, from the local files."""
    head, *masks = map(read_image, find_template_files(space))
    voxels = get_voxels(head)
    mask = get_voxels(masks[0]) > 0.5 if masks else voxels > EMBEDDED_MASK_LEVEL * voxels.max()
    voxels *= mask
    voxels /= voxels.max()
    grid = Grid.from_image(head)
    return Template(grid.make_image(voxels), grid.make_image(mask))


def make_input_grid(spec: InputSpec) -> Grid:
    """Return the grid of `spec`: its `box_mm` if set, otherwise its named field of view."""
    if spec.box_mm:
        return _make_centred_grid(spec.box_mm[:3], spec.box_mm[3:], spec.resolution_mm)
    return make_network_grid(spec.field_of_view, spec.resolution_mm)


def make_network_grid(field_of_view: str, resolution_mm: float) -> Grid:
    """Return the RAS grid of `field_of_view` at `resolution_mm`, which is the same in all spaces.

    At 1 mm, its voxels coincide with the template's.
    """
    return _make_centred_grid(*FIELDS_OF_VIEW_MM[field_of_view], resolution_mm)


def _make_centred_grid(centre_mm: ArrayLike, size_mm: ArrayLike, resolution_mm: float) -> Grid:
    shape = np.rint(np.divide(size_mm, resolution_mm)).astype(int)
    origin_mm = np.subtract(centre_mm, shape // 2 * float(resolution_mm))
    return Grid(tuple(shape.tolist()), from_matvec(np.eye(3) * resolution_mm, origin_mm))
