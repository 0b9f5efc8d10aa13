"""The position and opacity of evidence in the brain figures."""

import numpy as np
import pytest
from factories import (
    BRAIN,
    CUBE,
    PEAK_MM,
    expand_patches,
    make_map_info,
    make_single_patch_map,
    make_sphere_mask,
)
from nibabel.processing import resample_from_to

from bids_xai.reports import colours
from bids_xai.reports.content import Map, Table
from bids_xai.reports.slices import OUTLINE_COLOUR, Slice
from bids_xai.reports.volume import AXIAL, CORONAL, SAGITTAL, Volume

ANATOMY = Volume.from_affine(0.6 * make_sphere_mask(70), BRAIN.affine)


def make_cube_volume(voxels):
    return Volume.from_affine(voxels, CUBE.affine)


def make_swap_map(
    values,
    *,
    log_odds=None,
    error=0.001,
    clear=True,
    field_of_view_mask=None,
    healthy_log_odds=None,
):
    return Map(
        info=make_map_info("swap", healthy_log_odds=healthy_log_odds),
        values=make_cube_volume(values),
        field_of_view_mask=make_cube_volume(
            np.ones(CUBE.shape, bool) if field_of_view_mask is None else field_of_view_mask
        ),
        regions=Table([{"clear": clear}], ""),
        standard_error=make_cube_volume(np.full(CUBE.shape, error)),
        log_odds=make_cube_volume(4 * values if log_odds is None else log_odds),
    )


def compute_max_opacity(evidence):
    """Return the overlay's maximum opacity, as a fraction of `MAX_OPACITY`."""
    opacity = colours.build_palette()[colours.build_overlay(evidence).codes.voxels, 3]
    return opacity.max() / 255 / colours.MAX_OPACITY


def test_resample_to_matches_nibabel():
    voxels = np.random.default_rng(0).random(CUBE.shape)
    expected = resample_from_to(CUBE.make_image(voxels), (BRAIN.shape, BRAIN.affine), order=0)
    assert np.array_equal(make_cube_volume(voxels).resample_to(ANATOMY), expected.get_fdata())


def test_from_affine_rejects_mirrored_axes():
    with pytest.raises(ValueError, match="R, A and S"):
        Volume.from_affine(np.zeros((2, 2, 2)), np.diag([-1, 1, 1, 1]))


@pytest.mark.parametrize("axis", [SAGITTAL, CORONAL, AXIAL])
@pytest.mark.parametrize("value", [0.3, -0.3])
def test_overlay_is_drawn_at_patch_position(axis, value):
    overlay = colours.build_overlay(make_swap_map(make_single_patch_map(value)))
    plane = Slice(ANATOMY, axis, PEAK_MM[axis], 0.5).draw_anatomy([ANATOMY]).draw_overlay(overlay)
    red_minus_blue = np.sign(value) * (plane.pixels[..., 0].astype(int) - plane.pixels[..., 2])
    for plane_axis, indices in zip(
        plane.in_plane_axes, np.nonzero(red_minus_blue > 100), strict=True
    ):
        span_mm = plane.positions_mm[plane_axis][[indices.min(), indices.max()]]
        assert span_mm == pytest.approx(np.add(PEAK_MM[plane_axis], [-10, 10]), abs=0.5)


def test_interpolate_plane_preserves_position():
    plane = Slice(ANATOMY, CORONAL, PEAK_MM[1], 0.5)
    x, z = np.nonzero(plane.interpolate_plane(make_cube_volume(make_single_patch_map(1))) > 0.5)
    centre_mm = plane.positions_mm[0][x].mean(), plane.positions_mm[2][z].mean()
    assert centre_mm == pytest.approx(PEAK_MM[::2], abs=0.1)


def test_field_of_view_is_outlined_and_exterior_is_dimmed():
    field_of_view_mask = np.zeros(CUBE.shape, bool)
    field_of_view_mask[::7] = True
    overlay = colours.build_overlay(
        make_swap_map(make_single_patch_map(0), field_of_view_mask=field_of_view_mask)
    )
    plane = Slice(ANATOMY, AXIAL, 4, 1).draw_anatomy([ANATOMY]).draw_overlay(overlay)
    x, y = np.nonzero((plane.pixels == OUTLINE_COLOUR).all(axis=-1))
    from_centre_mm = np.maximum(
        abs(plane.positions_mm[0][x] + 1), abs(plane.positions_mm[1][y] + 19)
    )
    assert len(x) > 200 and set(from_centre_mm) == {49.5}
    row = dict(zip(plane.positions_mm[0], plane.pixels[:, 98, 0], strict=True))
    assert row[-60.5] < 0.6 * row[0.5]


@pytest.mark.parametrize("seed", range(5))
def test_noise_has_low_opacity_despite_false_positive_region(seed):
    noise = expand_patches(np.random.default_rng(seed).normal(0, 0.05, (5, 5, 5)))
    assert compute_max_opacity(make_swap_map(noise, error=0.05)) < 0.5
    assert compute_max_opacity(make_swap_map(noise, error=0.05, clear=False)) < 0.15


def test_log_odds_distinguish_saturated_from_negligible_map():
    tiny = make_single_patch_map(1e-3)
    assert (
        compute_max_opacity(make_swap_map(tiny, log_odds=make_single_patch_map(3), error=1e-6))
        > 0.95
    )
    assert (
        compute_max_opacity(make_swap_map(tiny, log_odds=make_single_patch_map(0.004), error=1e-6))
        == 0
    )


def test_map_within_healthy_range_is_not_scaled_to_its_peak():
    faint = make_single_patch_map(0.01)
    strong = make_single_patch_map(0.2)
    assert (
        compute_max_opacity(make_swap_map(faint, log_odds=25 * faint, healthy_log_odds=0.25)) < 0.35
    )
    assert (
        compute_max_opacity(make_swap_map(strong, log_odds=6 * strong, healthy_log_odds=0.25))
        > 0.95
    )
