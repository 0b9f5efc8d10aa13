"""Segmentation of real heads, against DLMUSE's labels and against simulated changes."""

import copy

import nibabel as nib
import numpy as np
import pytest
from real_heads import (
    DEEP_STRUCTURES,
    HIPPOCAMPI,
    VENTRICLES,
    compute_dice,
    shrink_hippocampi,
)
from studies import get_scan_path

from bids_xai.anatomy import segmentation
from bids_xai.anatomy.volumes import compute_measures
from bids_xai.core.anatomy import INFERIOR_HORN_LABELS
from bids_xai.core.input_spec import Preprocessing
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.simulate.atrophy import simulate_hippocampal_atrophy
from bids_xai.space import fields
from bids_xai.space.atlas import load_atlas
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.template_cache import DEFAULT_SPACE


class Head:
    """One IXI head, which is aligned once and can be segmented with other voxels."""

    def __init__(self, data, label, scratch):
        preprocessing = Preprocessing("T1w", "builtin", DEFAULT_SPACE)
        path = get_scan_path(data / "ixi", label)
        self.pipeline = T1wPipeline([path], preprocessing, device="cpu", scratch=scratch)
        self.image = self.pipeline.head
        self.mask = get_voxels(self.pipeline.alignment.mask) > 0
        truth_path = data / f"ixi/derivatives/dlmuse/sub-{label}/anat/sub-{label}_dseg.nii.gz"
        self.truth = nib.load(truth_path).get_fdata().round()
        self.weights_path = data / "models/hippodeep/hippodeep.pt"

    def segment(self, image=None, *, uses_hippodeep=True):
        pipeline = copy.copy(self.pipeline)
        if image is not None:
            pipeline.head = image
            pipeline.grid = Grid.from_image(image)
            pipeline.mask = self.mask[*map(slice, image.shape)]
        return segmentation.segment_scan(
            pipeline,
            load_atlas(DEFAULT_SPACE),
            mask_source="builtin",
            hippodeep_path=self.weights_path if uses_hippodeep else None,
        )

    def measure(self, image=None, **options):
        return compute_measures(self.segment(image, **options).volumetry)


@pytest.fixture(scope="module")
def head(data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEMPLATEFLOW_HOME", str(data / "templateflow"))
        return Head(data, "IXI632", tmp_path_factory.mktemp("scratch"))


def sum_horns(measures):
    return sum(measures[f"{side}_inferior_lateral_ventricle"] for side in ("left", "right"))


@pytest.mark.parametrize("label", ["IXI646", "IXI175"])
def test_labels_match_dlmuse_up_to_the_largest_ventricles(data, label, tmp_path):
    head = Head(data, label, tmp_path)
    result = head.segment()
    labels = get_voxels(result.labels)
    volumes = result.volumetry.get_volumes()
    voxel_mm3 = head.pipeline.grid.voxel_volume_mm3
    assert (
        fields.compute_determinant(
            fields.compute_jacobian(result.warp.forward, result.warp.grid)
        ).min()
        > 0
    )
    is_ventricle = np.isin(head.truth, list(VENTRICLES.values()))
    assert compute_dice(np.isin(labels, list(VENTRICLES)), is_ventricle) > 0.88
    if label != "IXI175":  # DLMUSE confuses its sides
        overlaps = {
            a: compute_dice(labels == a, head.truth == b) for a, b in DEEP_STRUCTURES.items()
        }
        assert np.mean(list(overlaps.values())) > 0.76
        assert min(overlaps[number] for number in HIPPOCAMPI) > 0.8
    for number in (*HIPPOCAMPI, *VENTRICLES):
        assert volumes[number] == pytest.approx(voxel_mm3 * (labels == number).sum(), rel=0.06)
    expected_mm3 = voxel_mm3 * (head.truth > 0).sum()
    assert result.volumetry.intracranial_mm3 == pytest.approx(expected_mm3, rel=0.04)
    assert [region for region in result.volumetry.regions if region.rejection] == []

    # Fluid belongs to a ventricle or to no region.
    voxels = head.pipeline.bias_corrected
    is_fluid = (head.truth > 0) & (voxels < np.median(voxels[is_ventricle]))
    is_tissue_label = (labels > 0) & ~np.isin(labels, segmentation.VENTRICLE_LABELS)
    assert is_tissue_label[is_fluid].mean() < 0.02


@pytest.mark.parametrize("uses_hippodeep", [True, False])
def test_simulated_atrophy_shrinks_hippocampus_and_widens_horn(data, head, uses_hippodeep):
    before = head.measure(uses_hippodeep=uses_hippodeep)
    for fraction in (0.2, 0.4):
        image, added_mm3 = simulate_hippocampal_atrophy(head.image, head.truth, fraction)
        after = head.measure(image, uses_hippodeep=uses_hippodeep)
        loss = 1 - after["hippocampi"] / before["hippocampi"]
        assert 0.6 * fraction < loss < 1.4 * fraction
        assert 0.6 * added_mm3 < sum_horns(after) - sum_horns(before) < 1.4 * added_mm3


def test_known_shrinkage_is_measured_and_contrast_change_is_not(data, head):
    before = head.measure()["hippocampi"]
    for fraction in (0.1, 0.3):
        after = head.measure(shrink_hippocampi(head.image, head.truth, fraction))["hippocampi"]
        assert 0.7 * fraction < 1 - after / before < 1.1 * fraction
    steep = head.pipeline.grid.make_image(get_voxels(head.image).clip(0) ** 1.4)
    assert head.measure(steep)["hippocampi"] == pytest.approx(before, rel=0.03)


def test_misplaced_hippocampus_is_rejected_with_reason(data, head, monkeypatch):
    predict = segmentation.predict_hippocampi

    def predict_with_shifted_left_side(*arguments, **options):
        right, left = predict(*arguments, **options)
        return np.stack([right, np.roll(left, 14, axis=2)])

    monkeypatch.setattr(segmentation, "predict_hippocampi", predict_with_shifted_left_side)
    volumetry = head.segment().volumetry
    regions = {region.label: region for region in volumetry.regions}
    assert regions[99].volume_mm3 is None
    assert "disagrees with the atlas" in regions[99].rejection
    assert regions[48].volume_mm3 > 2500
    assert np.isnan(compute_measures(volumetry)["hippocampi"])


def test_regions_outside_field_of_view_are_rejected(data, head):
    assert nib.aff2axcodes(head.image.affine)[1] == "S"
    top = np.flatnonzero(head.mask.any(axis=(0, 2)))[-1]
    volumetry = head.segment(head.image.slicer[:, : top - 10]).volumetry
    rejections = {region.name: region.rejection for region in volumetry.regions if region.rejection}
    assert "outside the scan's field of view" in rejections["Precentral"]
    assert all(volumetry.get_volumes()[label] > 0 for label in (*HIPPOCAMPI, *INFERIOR_HORN_LABELS))
    assert volumetry.intracranial_mm3 is None
