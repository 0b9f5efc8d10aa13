"""Simulated atrophy, on a phantom with planar boundaries and known volumes."""

import nibabel as nib
import numpy as np
import pytest

from bids_xai.simulate.atrophy import (
    erode_tissue,
    simulate_alzheimers_atrophy,
    simulate_hippocampal_atrophy,
)

AFFINE = np.diag([2.0, 2, 2, 1])
FLUID = 20
TISSUE = 100


@pytest.fixture
def labelled_head():
    """Uniform tissue with two hippocampi, a ventricle, and a temporal and a frontal sulcus."""
    labels = np.full((60, 50, 30), 81)
    labels[10:16, 5:20, 10:15] = 48
    labels[44:50, 5:20, 10:15] = 47
    labels[27:33, 5:20, 20:25] = 51
    labels[10:17, 35:45, 10:20] = 132
    labels[43:50, 35:45, 10:20] = 142
    voxels = np.where(labels == 51, FLUID, TISSUE).astype(np.float32)
    voxels[[13, 46], 35:45, 10:20] = FLUID
    return nib.Nifti1Image(voxels, AFFINE), labels


@pytest.mark.parametrize("distance_mm", [0.3, 1.5])
def test_erosion_moves_planar_boundary_by_distance(distance_mm):
    profile = np.array([0, 0, 0.4, 1, 1, 1], np.float32)
    voxels = np.broadcast_to(profile[:, None, None], (6, 3, 3))
    eroded = erode_tissue(nib.Nifti1Image(voxels, AFFINE), np.full(voxels.shape, distance_mm))
    thickness_loss_mm = 2 * (profile - eroded.get_fdata()[:, 1, 1]).sum()
    assert thickness_loss_mm == pytest.approx(distance_mm)


def test_added_fluid_is_twice_the_hippocampal_loss_and_lateral(labelled_head):
    head, labels = labelled_head
    image, added_mm3 = simulate_hippocampal_atrophy(head, labels, 0.2)
    fluid_fraction = (head.get_fdata() - image.get_fdata()) / (TISSUE - FLUID)
    expected_mm3 = 2 * 0.2 * 8 * np.isin(labels, (47, 48)).sum()
    assert 8 * fluid_fraction.sum() == pytest.approx(expected_mm3, rel=1e-3)
    assert added_mm3 == pytest.approx(expected_mm3, rel=1e-3)
    assert fluid_fraction[13:47].sum() < 0.25 * fluid_fraction.sum()


def test_atrophy_widens_temporal_sulcus_and_ventricle_but_not_frontal_sulcus(labelled_head):
    head, labels = labelled_head
    change = simulate_alzheimers_atrophy(head, labels, 0.2).get_fdata() - head.get_fdata()
    assert change[12, 40, 15] < -5
    assert change[26, 12, 22] < -5
    assert not change[labels == 142].any()
    unchanged = simulate_alzheimers_atrophy(head, labels, 0)
    np.testing.assert_array_equal(unchanged.get_fdata(), head.get_fdata())
