"""Tests of the image check on synthetic defects, simulated scans and real scans."""

import json
from functools import cache

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import fft, ndimage

from bids_xai.core.input_spec import Preprocessing
from bids_xai.preprocess.masks import build_ventricle_mask
from bids_xai.preprocess.t1w.artefacts import check_image
from bids_xai.preprocess.t1w.artefacts.priors import compute_distance_mm
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.simulate.participants import SimulatedParticipant
from bids_xai.simulate.t1w import T1wSimulator
from bids_xai.space.grid import Grid, crop_image, get_voxels
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import DEFAULT_SPACE, EMBEDDED_SPACE
from bids_xai.space.templates import load_template

GRID = Grid((90, 108, 90), from_matvec(2 * np.eye(3), (-89, -124, -80)))
# Intensities on the template's scale.
FLUID = 0.27
DARK = 0.5
GREY = 0.68
WHITE = 0.87
LOCATIONS_MM = {
    "left temporal": (-28, -20, -14),
    "right frontal": (26, 34, 20),
    "left parietal cortex": (-46, -52, 44),
    "right thalamus": (14, -18, 8),
    "left cerebellum": (-28, -64, -36),
}


@cache
def load_template_brain():
    brain = resample_image(load_template(EMBEDDED_SPACE).brain, GRID, np.eye(4), order=1)
    brain.flags.writeable = False
    return brain, ndimage.binary_fill_holes(brain > 0.1)


def generate_noise(deviation, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, GRID.shape)


def make_healthy_brain():
    """Return the skull-stripped template, with noise in place of the averaged-out fine anatomy."""
    brain, mask = load_template_brain()
    return (brain + generate_noise(0.02)) * mask


def compute_distance_from(centre_mm, grid=GRID):
    points_mm = apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    return np.linalg.norm(points_mm - centre_mm, axis=-1)


def fill_region(region, intensity, voxels=None):
    voxels = make_healthy_brain() if voxels is None else voxels
    return np.where(
        region & load_template_brain()[1], intensity + generate_noise(0.02, seed=1), voxels
    )


def run_check(voxels, mask=None):
    mask = load_template_brain()[1] if mask is None else mask
    return check_image(GRID.make_image(np.float32(voxels)), mask, np.eye(4), space=EMBEDDED_SPACE)


def get_kinds(result):
    return [finding.kind for finding in result.findings]


def simulate_motion(voxels, degrees, axis):
    """Take alternating blocks of k-space lines from a copy rotated by `degrees` about the neck."""
    rotated = ndimage.rotate(voxels, degrees, axes=(axis, (axis + 1) % 3), reshape=False, order=1)
    rotated = np.roll(rotated, degrees // 4, axis)
    line_count = voxels.shape[axis]
    switch_indices = np.sort(np.random.default_rng(0).choice(line_count, 20, replace=False))
    is_rotated = np.searchsorted(switch_indices, np.arange(line_count)) % 2 == 1
    spectra = (fft.fft(np.moveaxis(pose, axis, -1)) for pose in (rotated, voxels))
    return np.moveaxis(np.abs(fft.ifft(np.where(is_rotated, *spectra))), -1, axis)


def preprocess_file(path, space):
    preprocessing = Preprocessing("T1w", "builtin", space)
    pipeline = T1wPipeline([path], preprocessing, device="cpu", scratch=path.parent)
    return pipeline.head, pipeline.mask, pipeline.alignment.transform.template_to_scan


def test_healthy_brain_passes_with_json_serialisable_measures():
    result = run_check(make_healthy_brain())
    assert result.findings == ()
    assert json.loads(json.dumps(result.measures, allow_nan=False)) == result.measures
    assert all(name[0].isupper() and name.isalnum() for name in result.measures)


@pytest.mark.parametrize("location", LOCATIONS_MM)
@pytest.mark.parametrize(
    ("kind", "radius_mm", "intensity"),
    [("cavity", 19, FLUID), ("mass", 19, DARK), ("bright lesion", 9, 1.5 * WHITE)],
)
def test_lesion_is_classified_and_located(location, kind, radius_mm, intensity):
    centre_mm = LOCATIONS_MM[location]
    (finding,) = run_check(
        fill_region(compute_distance_from(centre_mm) < radius_mm, intensity)
    ).findings
    assert finding.kind == kind
    assert np.linalg.norm(np.subtract(finding.centre_mm, centre_mm)) < radius_mm / 2
    assert finding.radius_mm == pytest.approx(radius_mm, abs=5)
    assert f"radius {finding.radius_mm} mm, limit" in finding.reason


@pytest.mark.parametrize("centre_mm", [(-28, -20, -14), (26, 34, 20), (0, 24, 24)])
def test_mass_as_bright_as_grey_matter_is_located(centre_mm):
    (finding,) = run_check(fill_region(compute_distance_from(centre_mm) < 25, GREY)).findings
    assert finding.kind == "mass"
    assert finding.centre_mm == pytest.approx(centre_mm, abs=12)


def test_two_lesions_are_both_reported():
    voxels = fill_region(compute_distance_from(LOCATIONS_MM["left temporal"]) < 19, FLUID)
    voxels = fill_region(
        compute_distance_from(LOCATIONS_MM["right frontal"]) < 9, 1.5 * WHITE, voxels
    )
    assert get_kinds(run_check(voxels)) == ["bright lesion", "cavity"]


def test_cavity_outside_brain_mask_is_detected():
    cavity = compute_distance_from(LOCATIONS_MM["left parietal cortex"]) < 19
    assert get_kinds(run_check(fill_region(cavity, FLUID), load_template_brain()[1] & ~cavity)) == [
        "cavity"
    ]


@pytest.mark.parametrize(("loss", "expected"), [(0.3, []), (1, ["signal loss"])])
def test_only_severe_local_signal_loss_fails(loss, expected):
    dip = np.exp(-((compute_distance_from(LOCATIONS_MM["right frontal"]) / 30) ** 2))
    assert get_kinds(run_check(make_healthy_brain() * (1 - loss * dip))) == expected


@pytest.mark.parametrize("disease_mm", [0, 8])
def test_severe_atrophy_passes(disease_mm):
    brain, mask = load_template_brain()
    ventricles = ndimage.binary_opening(build_ventricle_mask(GRID.make_image(brain), 0))
    beyond_mm = compute_distance_mm(ventricles) - 11
    voxels = ndimage.grey_erosion(make_healthy_brain(), 2).clip(FLUID) * mask  # wide sulci
    voxels = fill_region(beyond_mm < disease_mm, GREY, voxels)
    horns = (compute_distance_from((-28, -14, -18)) < 12) | (
        compute_distance_from((28, -14, -18)) < 9
    )
    assert np.count_nonzero(beyond_mm < 0) * GRID.voxel_volume_mm3 > 120_000
    assert run_check(fill_region((beyond_mm < 0) | horns, FLUID, voxels)).findings == ()


def test_bilateral_cavity_passes():
    left, right = (compute_distance_from((x, -20, -10)) < 16 for x in (-34, 34))
    assert get_kinds(run_check(fill_region(left, FLUID))) == ["cavity"]
    assert run_check(fill_region(left | right, FLUID)).findings == ()


@pytest.mark.parametrize("axis", range(3))
def test_artefacts_are_detected_along_each_axis(axis):
    lost = make_healthy_brain()
    np.moveaxis(lost, axis, 0)[50] = 0
    (finding,) = run_check(lost).findings
    assert finding.reason.startswith(f"Slice 50 along voxel axis {'ijk'[axis]} ")
    assert (finding.kind, finding.centre_mm, finding.radius_mm) == ("lost slices", None, None)
    assert get_kinds(
        run_check(make_healthy_brain() + 0.25 * np.roll(make_healthy_brain(), 27, axis))
    ) == ["ghosting"]
    assert get_kinds(run_check(simulate_motion(make_healthy_brain(), 10, axis))) == ["motion"]


@pytest.mark.parametrize(("deviation", "expected"), [(0.05, []), (0.13, ["noise"])])
def test_noise_is_measured_relative_to_white_matter(deviation, expected):
    result = run_check(load_template_brain()[0] + generate_noise(deviation * WHITE))
    assert result.measures["Noise"] == pytest.approx(deviation, rel=0.2)
    assert get_kinds(result) == expected


def test_bright_veins_are_reported_as_enhancement():
    sinus = np.linspace((0, -30, 10), (0, -75, -4), 15)
    vessels = np.any([compute_distance_from(point) < 3.5 for point in sinus], axis=0)
    assert get_kinds(run_check(fill_region(vessels, 1.8 * WHITE))) == ["enhancement"]


def test_check_is_invariant_to_scale_contrast_and_shading():
    shading = np.exp(-compute_distance_from((40, -60, 60)) / 150)
    for power in (0.6, 1.6):
        assert run_check(3000 * make_healthy_brain().clip(0) ** power * shading).findings == ()


def test_lesion_template_coordinates_are_independent_of_grid():
    centre_mm = LOCATIONS_MM["right frontal"]
    scan = GRID.make_image(np.float32(fill_region(compute_distance_from(centre_mm) < 19, FLUID)))
    axes = np.array([[0, 0, -1.2], [-1, 0, 0], [0, 1, 0]])
    grid = Grid((200, 170, 140), from_matvec(axes, (90, 80, -70)))
    template_to_scan = from_matvec(0.92 * np.eye(3), (5, -3, 4))
    voxels = resample_image(scan, grid, np.linalg.inv(template_to_scan), order=1)
    mask = voxels > 0.1
    # The template is an average of many heads. Upsampled, it would fail as blurred.
    voxels = mask * (2 * voxels - ndimage.gaussian_filter(voxels, 2))
    result = check_image(grid.make_image(voxels), mask, template_to_scan, space=EMBEDDED_SPACE)
    (finding,) = result.findings
    assert finding.kind == "cavity", finding.reason
    assert finding.centre_mm == pytest.approx(centre_mm, abs=4)


def test_cropped_region_is_not_reported_as_lesion():
    box = np.s_[0:90, 0:108, 28:90]
    head = crop_image(GRID.make_image(np.float32(make_healthy_brain())), box)
    result = check_image(head, load_template_brain()[1][box], np.eye(4), space=EMBEDDED_SPACE)
    assert get_kinds(result) == ["field of view"]
    assert result.measures["DarkRadiusMm"] < result.measures["DarkLimitMm"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 1])
def test_constant_image_has_finite_measures(value):
    for mask in (load_template_brain()[1], np.zeros(GRID.shape, bool)):
        assert np.isfinite(
            list(run_check(np.full(GRID.shape, value), mask).measures.values())
        ).all()


def test_check_does_not_modify_input():
    voxels = np.float32(make_healthy_brain())
    run_check(voxels)
    np.testing.assert_array_equal(voxels, np.float32(make_healthy_brain()))


def test_distance_transform_matches_scipy_below_cap():
    mask = np.random.default_rng(0).random((40, 45, 50)) < 5e-5
    exact = ndimage.distance_transform_edt(~mask, 2)
    assert exact.max() > 30
    np.testing.assert_allclose(compute_distance_mm(mask), exact.clip(max=30), rtol=1e-6)


def test_simulated_patient_with_maximum_severity_passes(tmp_path):
    patient = SimulatedParticipant("sub-01", age=87, sex="F", diagnosis="AD", severity=1, seed=0)
    T1wSimulator().simulate_scan(patient).to_filename(path := tmp_path / "head.nii")
    assert check_image(*preprocess_file(path, EMBEDDED_SPACE), space=EMBEDDED_SPACE).findings == ()


@pytest.mark.parametrize("name", ["philips", "biased"])
def test_atypical_real_scans_pass(data, name):
    arguments = preprocess_file(
        data / f"scanners/sub-{name}/anat/sub-{name}_T1w.nii.gz", DEFAULT_SPACE
    )
    assert check_image(*arguments, space=DEFAULT_SPACE).findings == ()


def test_real_elderly_scan_fails_only_with_added_defects(data):
    head, mask, affine = preprocess_file(
        data / "ixi/sub-IXI538/anat/sub-IXI538_T1w.nii.gz", DEFAULT_SPACE
    )
    grid = Grid.from_image(head)
    voxels = get_voxels(head)
    distance = compute_distance_from(apply_affine(affine, LOCATIONS_MM["right frontal"]), grid)
    fluid, white = np.percentile(voxels[mask], (5, 85))
    for damaged, expected in (
        (voxels, []),
        (voxels * mask, []),
        (simulate_motion(voxels, 1, axis=0), []),
        (simulate_motion(voxels, 10, axis=0), ["motion"]),
        (voxels + 0.25 * np.roll(voxels, 40, axis=0), ["ghosting"]),
        (np.where(mask & (distance < 18), fluid, voxels), ["cavity"]),
        (np.where(distance < 8, 1.5 * white, voxels), ["bright lesion"]),
    ):
        result = check_image(
            grid.make_image(np.float32(damaged)), mask, affine, space=DEFAULT_SPACE
        )
        assert get_kinds(result) == expected
