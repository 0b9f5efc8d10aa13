"""The revisions of the rule "even", on the template with known changes of scanner and anatomy."""

import numpy as np
import pytest
from scipy import ndimage

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.preprocess.masks import build_ventricle_mask
from bids_xai.preprocess.t1w.contrast import FLUID_OVER_WHITE, estimate_fluid_ratio, fit_correction
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.simulate.scanner import sample_smooth_field
from bids_xai.space.grid import get_voxels
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.templates import load_template, make_network_grid

GRID = make_network_grid("brain", 2)
FLUID = 0.25


def fill_ventricles(brain, margin_mm):
    ventricles = build_ventricle_mask(GRID.make_image(brain), margin_mm)
    return np.where(ventricles, np.float32(FLUID), brain)


@pytest.fixture(scope="module")
def template():
    return resample_image(load_template(EMBEDDED_SPACE).brain, GRID, np.eye(4), order=1)


@pytest.fixture
def apply_rule(tmp_path):
    def build_input(voxels, revision):
        GRID.make_image(voxels.astype(np.float32)).to_filename(path := tmp_path / "brain.nii")
        preprocessing = Preprocessing("T1w", "none", EMBEDDED_SPACE)
        pipeline = T1wPipeline([path], preprocessing, device="cpu", scratch=tmp_path)
        pipeline.mask = voxels > 0
        spec = InputSpec("brain", 2.0, "even", revision)
        return get_voxels(pipeline.build_network_input(spec).image)

    return build_input


@pytest.mark.parametrize("revision", [1, 2])
def test_contrast_and_shading_are_removed(apply_rule, template, revision):
    shading = np.exp(0.1 * sample_smooth_field(np.random.default_rng(0), GRID.shape, knot_count=4))
    expected = apply_rule(template, revision)
    for power in (0.7, 1.4):
        actual = apply_rule(300 * template**power * shading, revision)
        assert abs(actual - expected)[template > 0].mean() < 0.01


@pytest.mark.parametrize(("preserves_atrophy", "expected"), [(False, 0.76), (True, 0.7)])
def test_darker_grey_matter_is_preserved_only_by_fluid_contrast(preserves_atrophy, expected):
    """Thinner cortex shares more of each voxel with fluid; pure fluid and white matter do not."""
    rng = np.random.default_rng(0)
    texture = ndimage.gaussian_filter(rng.normal(size=(48, 48, 48)), 1.5)
    tissue = np.digitize(texture, np.percentile(texture, (15, 55)))
    brain = np.array([FLUID_OVER_WHITE, 0.7, 1])[tissue] * rng.normal(1, 0.01, tissue.shape)
    brain = brain.astype(np.float32)
    correction = fit_correction(brain, brain > 0, voxel_mm=2, preserves_atrophy=preserves_atrophy)
    actual = np.median(correction.correct_brain(brain)[tissue == 1])
    assert actual == pytest.approx(expected, abs=0.01)


def test_revision_2_gives_enlarged_ventricles_the_intensity_of_fluid(apply_rule, template):
    atrophic = fill_ventricles(template, 8)
    interior = ndimage.binary_erosion(atrophic == FLUID)
    actual = apply_rule(atrophic, 2)[interior]
    assert np.median(actual) == pytest.approx(0.8 * FLUID_OVER_WHITE, abs=0.01)


@pytest.mark.parametrize("size", [8, 40])
def test_fluid_ratio_of_brain_without_fluid_is_the_default(size):
    brain = np.ones((size,) * 3, np.float32)
    assert estimate_fluid_ratio(brain, brain > 0, voxel_mm=2) == FLUID_OVER_WHITE


def test_fluid_ratio_ignores_partial_volumes_and_superficial_voxels():
    brain = np.ones((40, 40, 40), np.float32)
    brain[14:26, 14:26, 14:26] = 0.2
    brain = ndimage.gaussian_filter(brain, 0.7)
    brain[:3] = 0.05
    assert estimate_fluid_ratio(brain, brain > 0, voxel_mm=2) == pytest.approx(0.2, abs=0.005)
