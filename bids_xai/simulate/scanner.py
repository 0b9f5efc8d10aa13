"""Acquisition effects shared by both modalities: head shape, pose, coil bias and noise."""

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation

from bids_xai.simulate.participants import SimulatedParticipant
from bids_xai.simulate.phantom import Phantom

# The template's brain is larger than the population average.
SCALE_BY_SEX = {"F": 0.91, "M": 0.95}
BRAIN_CENTRE_MM = np.array([0, -20, 8])
WARP_MM = 1.2


def sample_pose(rng: np.random.Generator, *, degrees: float, shift_mm: float) -> np.ndarray:
    """Return a random rigid 4x4 transform drawn from `rng`.

    `degrees` and `shift_mm` are the standard deviations of rotation and translation per axis.
    """
    rotation = Rotation.from_rotvec(rng.normal(0, degrees, 3), degrees=True)
    return from_matvec(rotation.as_matrix(), rng.normal(0, shift_mm, 3))


def sample_smooth_field(
    rng: np.random.Generator, shape: tuple[int, ...], *, knot_count: int
) -> np.ndarray:
    """Return a field of `shape`, interpolated from `knot_count` standard normal knots per axis."""
    field = rng.standard_normal((knot_count,) * 3, np.float32)
    spline = CubicSpline(np.linspace(0, 1, knot_count), np.eye(knot_count), bc_type="natural")
    for size in shape:
        field = np.tensordot(field, spline(np.linspace(0, 1, size)).astype(np.float32), (0, 1))
    return field


class Head:
    """One participant's head geometry, which is identical in all of their scans."""

    def __init__(self, participant: SimulatedParticipant, phantom: Phantom) -> None:
        rng = participant.create_rng("anatomy")
        self.phantom = phantom
        self.scale = SCALE_BY_SEX[participant.sex] * rng.normal(1, 0.025, 3)
        shape = phantom.brain.shape
        voxel_mm = phantom.affine[0, 0]
        self.warped_coordinates = np.indices(shape, np.float32)
        for axis_coordinates in self.warped_coordinates:
            axis_coordinates += sample_smooth_field(rng, shape, knot_count=9) * (WARP_MM / voxel_mm)

    def deform(self, volume: np.ndarray) -> np.ndarray:
        """Return `volume` after the participant's nonlinear warp, which no affine can undo."""
        return ndimage.map_coordinates(volume, self.warped_coordinates, order=1)

    def resample_to_scan(
        self, volume: np.ndarray, pose: np.ndarray, shape: tuple[int, ...], affine: np.ndarray
    ) -> np.ndarray:
        """Resample `volume` to the grid (`shape`, `affine`); `pose` maps scanner to head space."""
        to_template = from_matvec(np.diag(1 / self.scale), BRAIN_CENTRE_MM)
        matrix = np.linalg.inv(self.phantom.affine) @ to_template @ pose @ affine
        return ndimage.affine_transform(volume, matrix, output_shape=shape, order=1)


def sample_coil_bias(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return a smooth multiplicative bias field of `shape`."""
    return np.exp(0.08 * sample_smooth_field(rng, shape, knot_count=3))


def create_magnitude_image(
    signal: np.ndarray, affine: np.ndarray, rng: np.random.Generator, *, noise: float
) -> Nifti1Image:
    """Return `signal` as a randomly scaled int16 image with Rician noise of sigma `noise`."""
    real, imaginary = noise * rng.standard_normal((2, *signal.shape), np.float32)
    voxels = np.hypot(signal + real, imaginary) * rng.uniform(200, 400)
    image = Nifti1Image(voxels.round().astype(np.int16), affine)
    image.set_qform(affine, code="scanner")
    image.set_sform(affine, code="scanner")
    image.header.set_xyzt_units("mm", "sec")
    return image
