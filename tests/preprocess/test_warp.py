"""Tests of the nonlinear registration against known warps."""

import nitransforms
import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_xai.preprocess.registration.nonlinear import register_nonlinear
from bids_xai.space import fields
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import compute_unit_transform, downsample_image
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.templates import load_template
from bids_xai.space.transforms import Affine
from bids_xai.space.warp import Warp

GRID = Grid.from_bounds((-40, -40, -40), (40, 48, 56), (40, 44, 48))
AFFINE = np.array([[1, 0.1, 0, 3], [-0.1, 0.9, 0.2, -5], [0, -0.2, 1.1, 8], [0, 0, 0, 1.0]])


def make_random_field(seed, size_mm):
    torch.manual_seed(seed)
    field = fields.blur_volume(torch.randn(3, *GRID.shape), 3)
    taper = fields.blur_volume(torch.nn.functional.pad(torch.ones(28, 32, 36), (6,) * 6), 2)
    return size_mm * field * taper / (field * taper).abs().max()


def compute_jacobian_determinant(field, grid):
    """Reference implementation that uses only NumPy."""
    gradients = np.stack(np.gradient(field.numpy(), grid.spacing_mm[0], axis=(1, 2, 3)), axis=-1)
    return np.linalg.det(np.moveaxis(gradients, 0, -2) + np.eye(3))


@pytest.mark.parametrize("seed", range(4))
def test_folded_field_is_unfolded_and_inverted(seed):
    field = make_random_field(seed, 16)
    assert compute_jacobian_determinant(field, GRID).min() < 0
    field = fields.unfold_field(field, GRID, 0.1)
    assert compute_jacobian_determinant(field, GRID)[1:-1, 1:-1, 1:-1].min() > 0.099
    inverse = fields.invert_field(field, GRID)
    forward_at_inverse = fields.sample_at_points(
        field, compute_unit_transform(GRID), fields.compute_voxel_centres(GRID) + inverse
    )
    assert (inverse + forward_at_inverse).norm(dim=0).quantile(0.999) < 0.05


def test_nitransforms_reads_forward_and_inverse_files(tmp_path):
    field = make_random_field(0, 4)
    warp = Warp(Affine(AFFINE), GRID, field, fields.invert_field(field, GRID))
    forward, inverse = (
        nitransforms.manip.load(path, fmt="h5")
        for path in warp.write(tmp_path / "a.h5", tmp_path / "b.h5")
    )
    voxels = np.random.default_rng(0).integers(10, 30, (50, 3))
    points = apply_affine(GRID.affine, voxels)
    expected = apply_affine(AFFINE, points + field.numpy()[:, *voxels.T].T)
    np.testing.assert_allclose(forward.map(points), expected, atol=0.03)
    np.testing.assert_allclose(inverse.map(expected), points, atol=0.2)

    # Check `Warp.to_template`: warping an image of x coordinates yields each point's x.
    scan = Grid.from_bounds((-90,) * 3, (90,) * 3, (30,) * 3)
    warped = warp.to_template(
        scan.make_image(fields.compute_voxel_centres(scan)[0].numpy()), GRID, order=1
    )
    np.testing.assert_allclose(get_voxels(warped)[*voxels.T], expected[:, 0], atol=1e-3)


def test_known_template_warp_is_recovered():
    template = downsample_image(load_template(EMBEDDED_SPACE).brain, 2)
    grid = Grid.from_image(template)
    brain = get_voxels(template)
    x, y, z = fields.compute_voxel_centres(grid).numpy()
    displacement = 4 * np.exp(-(x**2 + (y + 15) ** 2 + z**2) / (2 * 30**2))
    scan = ndimage.map_coordinates(
        brain, np.indices(grid.shape) - [displacement / 2, 0 * x, 0 * x], order=3
    )
    shading = np.exp(0.15 * np.sin(y / 40), dtype=np.float32)
    scan = grid.make_image(scan.clip(0) * shading / np.percentile(brain[brain > 0], 88))
    warp = register_nonlinear(scan, Affine(np.eye(4)), EMBEDDED_SPACE)
    points = fields.compute_voxel_centres(warp.grid)
    x, y, z = (points + warp.forward).numpy()
    errors = warp.forward.numpy() - [
        4 * np.exp(-(x**2 + (y + 15) ** 2 + z**2) / 1800),
        0 * x,
        0 * x,
    ]
    deep = x**2 + (y + 15) ** 2 + z**2 < 30**2
    assert np.linalg.norm(errors, axis=0)[deep].mean() < grid.spacing_mm[0] / 3
    assert abs(errors[:, deep].mean(axis=1)).max() < 0.2
