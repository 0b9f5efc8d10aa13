"""Simulated diffusion series. Patients have increased diffusivity in the left temporal lobe.

The groups differ in nothing else, so the b=0 volumes are independent of the diagnosis.
"""

from pathlib import Path

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import from_matvec
from scipy import ndimage

from bids_xai.simulate.participants import SimulatedParticipant
from bids_xai.simulate.phantom import Phantom, build_phantom
from bids_xai.simulate.scanner import Head, create_magnitude_image, sample_coil_bias, sample_pose

VOXEL_MM = 4
SHAPE = (46, 56, 44)
AFFINE = from_matvec(np.diag([-VOXEL_MM, VOXEL_MM, VOXEL_MM]), [90, -110, -90])
DIRECTION_COUNT = 12
B_VALUE = 1000
B0_INDICES = (0, 6)
# Signal at b=0.
GREY_SIGNAL = 1.0
WHITE_SIGNAL = 0.75
FLUID_SIGNAL = 2.2
SCALP_SIGNAL = 0.15
# Diffusivities in mm²/s.
GREY_DIFFUSIVITY = 0.85e-3
FLUID_DIFFUSIVITY = 3e-3
SCALP_DIFFUSIVITY = 1.5e-3
RADIAL_DIFFUSIVITY = 0.55e-3
AXIAL_DIFFUSIVITY = 1.1e-3
ADDED_DIFFUSIVITY = 1.5e-3
"""At severity 1. Far larger than in real patients, so that 50 participants suffice to learn it."""


class DwiSimulator:
    """Simulates diffusion series with a fixed gradient table."""

    def __init__(self) -> None:
        self.phantom = phantom = build_phantom(VOXEL_MM)
        self.lesion = phantom.create_ellipsoid((-38, -24, -8), (24, 32, 22))
        self.ground_truth_mask = phantom.to_mask(self.lesion * (phantom.grey + phantom.white))
        self.fibre_directions = _estimate_fibre_directions(phantom)
        self.bvecs = np.insert(
            generate_hemisphere_directions(DIRECTION_COUNT), B0_INDICES, 0, axis=0
        )
        """Gradient directions along the image axes, as in BIDS."""
        self.bvals = np.where(self.bvecs.any(axis=1), B_VALUE, 0)

    def simulate_scan(self, participant: SimulatedParticipant) -> Nifti1Image:
        """Return the 4D series of `participant`, with head motion, coil bias and noise."""
        rng = participant.create_rng("dwi")
        phantom = self.phantom
        head = Head(participant, phantom)
        grey, white, fluid, scalp, lesion = map(
            head.deform,
            (phantom.grey, phantom.white, phantom.fluid, phantom.fat + phantom.muscle, self.lesion),
        )
        added_diffusivity = lesion * (ADDED_DIFFUSIVITY * participant.severity) + rng.normal(
            0, 0.01e-3
        )
        pose = sample_pose(rng, degrees=4, shift_mm=3)
        volumes = []
        for b_value, b_vector in zip(self.bvals.tolist(), self.bvecs, strict=True):
            gradient = pose[:3, :3] @ AFFINE[:3, :3] @ b_vector / VOXEL_MM
            alignment = (self.fibre_directions @ gradient.astype(np.float32)) ** 2
            white_diffusivity = (
                RADIAL_DIFFUSIVITY + (AXIAL_DIFFUSIVITY - RADIAL_DIFFUSIVITY) * alignment
            )
            signal = (
                GREY_SIGNAL * grey * np.exp(-b_value * (GREY_DIFFUSIVITY + added_diffusivity))
                + WHITE_SIGNAL * white * np.exp(-b_value * (white_diffusivity + added_diffusivity))
                + FLUID_SIGNAL * fluid * np.exp(-b_value * FLUID_DIFFUSIVITY)
                + SCALP_SIGNAL * scalp * np.exp(-b_value * SCALP_DIFFUSIVITY)
            )
            volumes.append(head.resample_to_scan(signal, pose, SHAPE, AFFINE))
            pose = pose @ sample_pose(rng, degrees=0.15, shift_mm=0.15)
        series = np.stack(volumes, axis=-1) * sample_coil_bias(rng, SHAPE)[..., None]
        return create_magnitude_image(series, AFFINE, rng, noise=rng.uniform(0.015, 0.025))

    def write_companion(self, path: Path) -> None:
        """Write the b-values if `path` ends in .bval, and otherwise the b-vectors."""
        if path.suffix == ".bval":
            np.savetxt(path, self.bvals[None], fmt="%d")
        else:
            np.savetxt(path, self.bvecs.T, fmt="%.6f")


def generate_hemisphere_directions(count: int) -> np.ndarray:
    """Return (`count`, 3) unit vectors, distributed over a hemisphere by the golden angle."""
    height = (np.arange(count) + 0.5) / count
    azimuth = np.arange(count) * np.pi * (3 - np.sqrt(5))
    radius = np.sqrt(1 - height**2)
    return np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height])


def _estimate_fibre_directions(phantom: Phantom) -> np.ndarray:
    """Return the direction of least white matter gradient at each voxel, as (X, Y, Z, 3)."""
    gradient = np.stack(np.gradient(phantom.white), axis=-1)
    structure_tensor = ndimage.gaussian_filter(
        gradient[..., None] * gradient[..., None, :], 1.5, axes=(0, 1, 2)
    )
    directions = np.zeros_like(gradient)
    directions[phantom.white > 0] = np.linalg.eigh(structure_tensor[phantom.white > 0])[1][..., 0]
    return directions
