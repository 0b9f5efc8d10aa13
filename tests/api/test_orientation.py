"""Each sequence of API calls finds a change in the left hemisphere, for every axis order."""

from typing import NamedTuple

import nibabel as nib
import numpy as np
import pytest
import studies
import torch
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import aff2axcodes, axcodes2ornt, ornt_transform
from torch import nn

import bids_xai

PATCH_SIZE = 3
MAX_ERROR_MM = 12
"""The mirror image of the lesion is 40 mm from it."""


class LesionDetector(nn.Module):
    """Scores the darkness around `studies.LESION_MM`, and ignores all other voxels."""

    def __init__(self, template):
        super().__init__()
        indices = np.moveaxis(np.indices(template.shape), 0, -1)
        distances = np.linalg.norm(
            apply_affine(template.affine, indices) - studies.LESION_MM, axis=-1
        )
        self.convolution = nn.Conv3d(1, 1, 1, bias=False)
        nn.init.ones_(self.convolution.weight)
        self.register_buffer("mask", torch.from_numpy(distances < 10).float())

    def forward(self, images):
        return -(self.convolution(images) * self.mask).sum(dim=(2, 3, 4)) / self.mask.sum()


class Study(NamedTuple):
    template: nib.Nifti1Image
    network: nn.Module
    model_directory: object
    scans: list
    """From `preprocess_scan`: the one with the lesion, and a reference."""
    input_paths: list
    """The same inputs, as the command wrote them."""


def make_template(axis_codes):
    affine = from_matvec(4 * np.eye(3), (-72, -106, -64))
    image = nib.Nifti1Image(np.zeros((36, 45, 39), "f4"), affine)
    return image.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(axis_codes)))


def import_detector(template, model_directory, grid):
    network = LesionDetector(template)
    options = {"intensity": "min-max", "skull_stripped": True, "classes": ["CN", "AD"]}
    bids_xai.import_model(network, model_directory, input=grid, target="AD", **options)
    return network


@pytest.fixture(scope="module")
def preprocessed_study(tmp_path_factory):
    """Two raw scans and their stored inputs, which are the same for every axis order."""
    root = tmp_path_factory.mktemp("orientation")
    bids_directory = studies.write_cohort(root / "bids", 2)
    import_detector(make_template("LAS"), root / "model", make_template("LAS"))
    options = ("--model", root / "model", "--explainer", "none", *studies.PREPROCESS)
    assert studies.run_cli(bids_directory, root / "out", "participant", *options) == 0
    raw_paths = [studies.get_scan_path(bids_directory, label) for label in ("01", "02")]
    return raw_paths, sorted(root.glob("out/sub-*/anat/*_desc-grid*_T1w.nii.gz"))


@pytest.fixture(scope="module", params=["RAS", "LAS", "PIL"])
def study(request, preprocessed_study, tmp_path_factory):
    raw_paths, input_paths = preprocessed_study
    template = make_template(request.param)
    model_directory = tmp_path_factory.mktemp("model") / "model"
    network = import_detector(template, model_directory, template)
    scans = [
        bids_xai.preprocess_scan(path, model_directory, template="embedded") for path in raw_paths
    ]
    return Study(template, network, model_directory, scans, input_paths)


def to_array(image):
    return image.get_fdata(dtype="f4")[None]


def assert_peak_is_at_lesion(image):
    values = np.abs(image.get_fdata())
    assert values.max() > 0.01
    peak_mm = apply_affine(image.affine, np.argwhere(values == values.max()).mean(axis=0))
    assert np.linalg.norm(peak_mm - studies.LESION_MM) < MAX_ERROR_MM


def test_preprocessed_image_has_axes_of_network(study):
    image = study.scans[0].image
    assert image.shape == study.template.shape
    np.testing.assert_allclose(image.affine, study.template.affine)


@pytest.mark.parametrize("source", ["image", "path", "stored input", "load_input", "mixed"])
@pytest.mark.parametrize("module_name", ["own", "loaded", "wrapped"])
def test_maps_peak_at_lesion(study, module_name, source, tmp_path, caplog):
    loaded = bids_xai.load_model(study.model_directory)
    modules = {"own": study.network, "loaded": loaded, "wrapped": nn.Sequential(loaded)}
    volumes = [scan.image for scan in study.scans]
    if source == "path":
        volumes = [tmp_path / "image.nii", tmp_path / "reference.nii"]
        for scan, path in zip(study.scans, volumes, strict=True):
            scan.image.to_filename(path)
    elif source == "stored input":
        volumes = study.input_paths
    elif source in ("load_input", "mixed"):
        tensors = [bids_xai.load_input(path, study.model_directory) for path in study.input_paths]
        volumes = tensors if source == "load_input" else [volumes[0], tensors[1]]
    options = {"patch_size": PATCH_SIZE, "scale": "log-odds"}
    swap_map = bids_xai.swap_test(modules[module_name], volumes[0], volumes[1:], **options)
    assert_peak_is_at_lesion(swap_map.image)
    assert swap_map.values[swap_map.peak] > 0
    assert_peak_is_at_lesion(
        bids_xai.occlusion_test(modules[module_name], volumes[0], **options).image
    )
    assert not caplog.records


def test_arrays_give_same_map_as_images(study):
    images = [scan.image for scan in study.scans]
    expected = bids_xai.swap_test(study.network, images[0], images[1:], patch_size=PATCH_SIZE)
    arrays = [to_array(image) for image in images]
    actual = bids_xai.swap_test(study.network, arrays[0], arrays[1:], patch_size=PATCH_SIZE)
    assert actual.values.equal(expected.values)


def test_network_that_was_rebuilt_gets_its_axis_order(study):
    """As in a later process, in which `import_model` was not called."""
    tensors = [bids_xai.load_input(path, study.model_directory) for path in study.input_paths]
    for volumes in (tensors, [scan.image for scan in study.scans]):
        network = LesionDetector(study.template)
        heatmap = bids_xai.swap_test(
            network, volumes[0], volumes[1:], patch_size=PATCH_SIZE, scale="log-odds"
        )
        assert_peak_is_at_lesion(heatmap.image)


def test_loaded_module_takes_ras_arrays_and_warns_if_ambiguous(study, recwarn):
    model = bids_xai.load_model(study.model_directory)
    images = [nib.as_closest_canonical(scan.image) for scan in study.scans]
    arrays = [to_array(image) for image in images]
    heatmap = bids_xai.swap_test(
        model, arrays[0], arrays[1:], patch_size=PATCH_SIZE, scale="log-odds"
    )
    assert_peak_is_at_lesion(nib.Nifti1Image(heatmap.values.numpy(), images[0].affine))
    has_warned = any("RAS order" in str(warning.message) for warning in recwarn)
    assert has_warned == (aff2axcodes(study.template.affine) != tuple("RAS"))


def test_table_figure_and_scan_space_map_show_left_hemisphere(study):
    patient, control = study.scans
    heatmap = bids_xai.swap_test(
        study.network, patient.image, [control.image], patch_size=PATCH_SIZE, scale="log-odds"
    )
    assert_peak_is_at_lesion(patient.to_scan(heatmap))
    row = bids_xai.region_table(heatmap, template="embedded").iloc[0]
    peak_mm = np.array([row.peak_x, row.peak_y, row.peak_z])
    assert np.linalg.norm(peak_mm - studies.LESION_MM) < MAX_ERROR_MM
    display = bids_xai.plot_map(heatmap, patient.image)
    display.close()
    assert np.linalg.norm(display.cut_coords - studies.LESION_MM) < MAX_ERROR_MM
