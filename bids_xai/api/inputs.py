"""The input of an imported network, specified by a pipeline's name or by a training image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from nibabel.orientations import inv_ornt_aff, io_orientation
from nibabel.spatialimages import SpatialImage

from bids_xai.api.volumes import ImageLike, load_image
from bids_xai.core.input_spec import InputSpec
from bids_xai.errors import UsageError
from bids_xai.files import compute_digest
from bids_xai.models.limits import MAX_VOXEL_COUNT
from bids_xai.space.grid import Grid
from bids_xai.space.templates import make_network_grid

INTENSITIES = {
    "min-max": ("minmax", 1),
    "mean": ("mean", 1),
    "z-score": ("zscore", 1),
    "z-score-nonzero": ("zscorenonzero", 1),
    "percentiles": ("standard", 1),
    "even": ("even", 1),
    "even-2": ("even", 2),
}
"""Maps each value of `intensity=` to the name and revision of its normalisation rule."""
BRAIN_ONLY_INTENSITIES = ("percentiles", "even", "even-2")
MNI_CENTRE_MM = (0, -18, 10)
MAX_CENTRE_OFFSET_MM = 70


@dataclass(frozen=True)
class InputPreset:
    grid: Grid
    skull_stripped: bool
    intensity: str | None = None
    """The pipeline's default intensity normalisation, if it has one."""


def _make_grid(
    shape: tuple[int, ...], spacings_mm: tuple[int, ...], origin_mm: tuple[int, ...]
) -> Grid:
    return Grid(shape, from_matvec(np.diag(spacings_mm).astype(float), origin_mm))


INPUT_PRESETS = {
    "t1-linear": InputPreset(
        _make_grid((169, 208, 179), (1, 1, 1), (-84, -119, -78)), False, "min-max"
    ),
    "t1-linear-uncropped": InputPreset(
        _make_grid((193, 229, 193), (1, 1, 1), (-96, -132, -78)), False, "min-max"
    ),
    "fsl-1mm": InputPreset(_make_grid((182, 218, 182), (-1, 1, 1), (90, -126, -72)), True),
    "fsl-2mm": InputPreset(_make_grid((91, 109, 91), (-2, 2, 2), (90, -126, -72)), True),
    "cube": InputPreset(make_network_grid("cube", 1), True, "even"),
    "mtl": InputPreset(make_network_grid("mtl", 1), True, "even"),
    "brain": InputPreset(make_network_grid("brain", 1), True, "even"),
}


@dataclass(frozen=True, eq=False)
class ImportedInput:
    spec: InputSpec
    """The input specification, on the network's grid reoriented to RAS."""
    orientation: np.ndarray
    """For each of the network's axes: the RAS axis, and 1 or -1 for its direction."""

    @property
    def axes(self) -> tuple[int, int, int]:
        x, y, z = self.orientation[:, 0].astype(int).tolist()
        return x, y, z

    @property
    def flipped(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.orientation[:, 1] < 0).tolist())


def describe_input(
    grid: ImageLike, intensity: str | None, skull_stripped: bool | None
) -> ImportedInput:
    """Return the input specification and axis order for the arguments of `import_model`.

    `grid` is its `input`; `intensity` and `skull_stripped` are as documented there.
    """
    preset = INPUT_PRESETS.get(grid) if isinstance(grid, str) else None
    resolved_grid = preset.grid if preset else _read_grid(grid)
    if preset:
        intensity = intensity or preset.intensity
        skull_stripped = preset.skull_stripped if skull_stripped is None else skull_stripped
    if intensity not in INTENSITIES:
        raise UsageError(
            "intensity= must give the scaling of the network's training images: one of "
            f"{', '.join(INTENSITIES)}; got {intensity!r}."
        )
    if skull_stripped is None or (intensity in BRAIN_ONLY_INTENSITIES and not skull_stripped):
        raise UsageError(
            "skull_stripped= must be True or False, and True for the intensities "
            f"{', '.join(BRAIN_ONLY_INTENSITIES)}; got {skull_stripped!r} with {intensity!r}."
        )
    orientation = io_orientation(resolved_grid.affine)
    resolution_mm, box_mm = _compute_bounding_box(resolved_grid, orientation)
    name = str(grid).replace("-", "") if preset else f"grid{compute_digest(box_mm)[:6]}"
    rule, revision = INTENSITIES[intensity]
    rule = "head" * (not skull_stripped) + rule
    return ImportedInput(InputSpec(name, resolution_mm, rule, revision, box_mm), orientation)


def _read_grid(image: ImageLike) -> Grid:
    if not isinstance(image, SpatialImage) and not Path(image).is_file():
        raise UsageError(
            f"input must be one of {', '.join(INPUT_PRESETS)}, or one of the network's training "
            f"images; got {image!r}."
        )
    return Grid.from_image(load_image(image))


def _compute_bounding_box(grid: Grid, orientation: np.ndarray) -> tuple[float, tuple[float, ...]]:
    """Return the voxel size of `grid`, and its bounding box as centre and size, all in mm."""
    affine = grid.affine @ inv_ornt_aff(orientation, grid.shape)
    shape = np.array(grid.shape)[np.argsort(orientation[:, 0])]
    spacing_mm = round(affine[0, 0], 4)
    centre_mm = affine[:3, 3] + shape // 2 * spacing_mm
    is_axis_aligned = np.allclose(affine[:3, :3], spacing_mm * np.eye(3), atol=1e-3)
    if not is_axis_aligned or np.linalg.norm(centre_mm - MNI_CENTRE_MM) > MAX_CENTRE_OFFSET_MM:
        raise UsageError(
            "The network's grid must be in MNI space: around the brain, with cubic voxels along "
            "MNI's axes. Give one of its registered training images."
        )
    if shape.prod() > MAX_VOXEL_COUNT:
        raise UsageError(
            f"The network's grid may have up to {MAX_VOXEL_COUNT:,} voxels; got {shape.prod():,}."
        )
    return float(spacing_mm), tuple(np.r_[centre_mm, shape * spacing_mm].round(4).tolist())
