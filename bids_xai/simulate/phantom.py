"""A head phantom: nilearn's ICBM152 2009a brain in a synthetic skull, face and neck."""

from dataclasses import dataclass

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import from_matvec
from scipy import ndimage

Point = tuple[float, float, float]

# Template voxels added on each side, for the scalp, the face and the neck.
PADDING = ((7, 8), (6, 17), (72, 15))


@dataclass(frozen=True)
class Phantom:
    """Volumes on one RAS grid in template space. All except `brain` are tissue fractions."""

    affine: np.ndarray
    brain: np.ndarray
    """The template's T1-weighted intensity, in [0, 1]."""
    grey: np.ndarray
    white: np.ndarray
    fluid: np.ndarray
    fat: np.ndarray
    muscle: np.ndarray

    def create_ellipsoid(self, centre_mm: Point, radii_mm: Point) -> np.ndarray:
        """Return the ellipsoid with `centre_mm` and `radii_mm`, on the phantom's grid."""
        return create_ellipsoid(self.brain.shape, self.affine, centre_mm, radii_mm)

    def to_mask(self, fractions: np.ndarray) -> Nifti1Image:
        """Return a binary image of the voxels where `fractions` exceeds 0.5."""
        return Nifti1Image((fractions > 0.5).astype(np.uint8), self.affine)


def build_phantom(voxel_mm: int) -> Phantom:
    """Return the phantom on an isotropic grid with a spacing of `voxel_mm`."""
    from nilearn import datasets  # noqa: PLC0415 (not needed for an existing simulation)

    template = datasets.load_mni152_template(resolution=1)
    origin = template.affine[:3, 3] - np.array(PADDING)[:, 0] + (voxel_mm - 1) / 2
    affine = from_matvec(voxel_mm * np.eye(3), origin)
    brain = np.asarray(template.dataobj, np.float32)
    grey = np.asarray(datasets.load_mni152_gm_template(resolution=1).dataobj, np.float32)
    white = np.asarray(datasets.load_mni152_wm_template(resolution=1).dataobj, np.float32)
    brain, grey, white, brain_fraction = (
        _pad_and_downsample(volume, voxel_mm)
        for volume in (brain, grey, white, (brain > 0).astype("f4"))
    )
    fluid, fat, muscle = _build_extracerebral_tissues(brain_fraction, affine)
    return Phantom(
        affine, brain, grey, white, (brain_fraction - grey - white).clip(0) + fluid, fat, muscle
    )


def create_ellipsoid(
    shape: tuple[int, ...], affine: np.ndarray, centre_mm: Point, radii_mm: Point
) -> np.ndarray:
    """Return an array that is 1 inside the ellipsoid and 0 outside, with a one-voxel ramp."""
    return _apply_soft_step(
        -_compute_signed_distance_mm(shape, affine, centre_mm, radii_mm), affine[0, 0]
    )


def _compute_signed_distance_mm(
    shape: tuple[int, ...], affine: np.ndarray, centre_mm: Point, radii_mm: Point
) -> np.ndarray:
    """Return each voxel's approximate distance to an ellipsoid's surface, negative inside it."""
    squared_radius = np.zeros(shape, np.float32)
    for axis, index in enumerate(np.indices(shape, sparse=True)):
        position = index * affine[axis, axis] + affine[axis, 3]
        squared_radius += ((position - centre_mm[axis]) / radii_mm[axis]) ** 2
    return (np.sqrt(squared_radius) - 1) * min(radii_mm)


def _apply_soft_step(distance_mm: np.ndarray, voxel_mm: float) -> np.ndarray:
    """Return 0 for negative and 1 for positive `distance_mm`, with a ramp of width `voxel_mm`."""
    return (distance_mm / voxel_mm + 0.5).clip(0, 1).astype(np.float32)


def _pad_and_downsample(volume: np.ndarray, factor: int) -> np.ndarray:
    """Pad `volume` by `PADDING` and average it over blocks of `factor` voxels per axis."""
    volume = np.pad(volume, PADDING)
    for _ in range(3):
        blocks = volume[: len(volume) // factor * factor].reshape(-1, factor, *volume.shape[1:])
        volume = np.moveaxis(blocks.mean(axis=1), 0, -1)
    return np.ascontiguousarray(volume)


def _build_extracerebral_tissues(
    brain_fraction: np.ndarray, affine: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the fluid, fat and muscle fractions outside the brain.

    The remainder is bone or air, which has no signal.
    """
    voxel_mm = affine[0, 0]

    def get_distance(centre_mm: Point, radii_mm: Point) -> np.ndarray:
        return _compute_signed_distance_mm(brain_fraction.shape, affine, centre_mm, radii_mm)

    def create_shell(distance_mm: np.ndarray, start_mm: float, end_mm: float) -> np.ndarray:
        return _apply_soft_step(distance_mm - start_mm, voxel_mm) - _apply_soft_step(
            distance_mm - end_mm, voxel_mm
        )

    brain_distance = (
        ndimage.distance_transform_edt(brain_fraction < 0.5, sampling=voxel_mm) - voxel_mm / 2
    )
    brain_distance = ndimage.gaussian_filter(brain_distance, 2 / voxel_mm)
    face = get_distance((0, 32, -70), (64, 60, 72))
    neck = get_distance((0, -38, -115), (60, 62, 105))
    nose = get_distance((0, 88, -62), (13, 20, 26))
    skin_distance = np.minimum.reduce([brain_distance - 15, face, neck, nose])
    skin_distance = ndimage.gaussian_filter(skin_distance, 3 / voxel_mm)
    eye = np.minimum(*(get_distance((x, 60, -40), (12, 12, 12)) for x in (-33, 33)))
    airway = np.minimum(
        get_distance((0, 45, -58), (13, 34, 18)), get_distance((0, 2, -100), (12, 9, 45))
    )
    canal = get_distance((0, -46, -125), (8, 8, 70))

    soft_tissue = (
        _apply_soft_step(-skin_distance, voxel_mm)
        * _apply_soft_step(brain_distance - 9, voxel_mm)
        * _apply_soft_step(airway, voxel_mm)
    )
    soft_tissue *= _apply_soft_step(eye, voxel_mm) * _apply_soft_step(canal - 5, voxel_mm)
    fat = soft_tissue * np.maximum(create_shell(skin_distance, -7, -2), create_shell(eye, 0, 6))
    marrow = 0.35 * create_shell(brain_distance, 4.5, 7)
    cord = _apply_soft_step(-canal - 3, voxel_mm)
    fluid = (
        np.maximum.reduce(
            [_apply_soft_step(-x, voxel_mm) for x in (brain_distance - 2, eye, canal)]
        )
        - cord
    )
    return (
        fluid.clip(0) * (1 - brain_fraction),
        fat + marrow,
        soft_tissue - fat + cord * (1 - brain_fraction),
    )
