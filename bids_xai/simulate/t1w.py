"""Simulated T1-weighted scans. Patients have grey matter loss in both medial temporal lobes."""

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import from_matvec
from scipy import ndimage

from bids_xai.simulate.participants import SimulatedParticipant
from bids_xai.simulate.phantom import Phantom, build_phantom
from bids_xai.simulate.scanner import Head, create_magnitude_image, sample_coil_bias, sample_pose

VOXEL_MM = 2
SHAPE = (88, 116, 108)
AFFINE = from_matvec(VOXEL_MM * np.eye(3), [-87, -107, -119])
# Signal on the template's scale, where white matter has 0.87.
GREY_SIGNAL = 0.66
FLUID_SIGNAL = 0.22
FAT_SIGNAL = 1.25
MUSCLE_SIGNAL = 0.5
# In squared voxels. `Head.deform` and `Head.resample_to_scan` each add 1/6 by linear
# interpolation. The remainder models the blur of the template, which is a population average.
BLUR_VARIANCE = 2 / 3


class T1wSimulator:
    """Simulates T1-weighted scans with atrophy that is proportional to disease severity."""

    def __init__(self) -> None:
        self.phantom = phantom = build_phantom(VOXEL_MM)
        self.atrophy_regions = [_build_medial_temporal_region(phantom, side) for side in (-1, 1)]
        self.ground_truth_mask = phantom.to_mask(np.add(*self.atrophy_regions))
        extracerebral_fluid = FLUID_SIGNAL * phantom.fluid * (phantom.brain < FLUID_SIGNAL)
        self.healthy_signal = (
            np.maximum(phantom.brain, extracerebral_fluid) + MUSCLE_SIGNAL * phantom.muscle
        )
        self.sulci = 4 * phantom.fluid * phantom.grey

    def simulate_scan(self, participant: SimulatedParticipant) -> Nifti1Image:
        """Return the scan of `participant`, with a random pose, contrast, coil bias and noise."""
        rng = participant.create_rng("T1w")
        # Age widens the sulci equally in both groups.
        grey_loss = self.sulci * np.float32((participant.age - 55) / 150 + rng.normal(0, 0.04))
        for region in self.atrophy_regions:
            grey_loss += region * (0.75 * participant.severity + rng.uniform(0, 0.1))
        signal = self.healthy_signal - (GREY_SIGNAL - FLUID_SIGNAL) * grey_loss
        signal += FAT_SIGNAL * rng.uniform(0.8, 1.1) * self.phantom.fat
        # Compensate for the blur, so that the scan is as sharp as a real one at 2 mm.
        signal -= BLUR_VARIANCE / 2 * ndimage.laplace(signal)
        head = Head(participant, self.phantom)
        pose = sample_pose(rng, degrees=5, shift_mm=3)
        signal = head.resample_to_scan(head.deform(signal), pose, SHAPE, AFFINE)
        # The template's contrast is flatter than a scanner's.
        signal = signal.clip(0) ** rng.uniform(1.2, 1.5) * sample_coil_bias(rng, SHAPE)
        return create_magnitude_image(signal, AFFINE, rng, noise=rng.uniform(0.01, 0.025))


def _build_medial_temporal_region(phantom: Phantom, side: int) -> np.ndarray:
    """Return the grey matter fraction of the hippocampus and amygdala; `side` is -1 for left."""
    head = phantom.create_ellipsoid((side * 25, -11, -21), (11, 13, 10))
    body = phantom.create_ellipsoid((side * 28, -26, -12), (9, 13, 8))
    return np.maximum(head, body) * phantom.grey
