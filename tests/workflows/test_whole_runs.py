"""Slow end-to-end tests, from raw scans to maps, with a known ground truth."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine
from real_heads import MUSE_LEFT_HIPPOCAMPUS_AND_AMYGDALA, write_planted_cohort
from scipy import ndimage
from studies import (
    MODEL,
    SPACE,
    assert_valid_bids,
    find_peak_mm,
    get_heatmap_path,
    read_json,
    read_prediction,
    read_tsv,
)

from bids_xai.cli.main import main
from bids_xai.space.template_cache import DEFAULT_SPACE

CEREBRA_LEFT_HIPPOCAMPUS_AND_AMYGDALA = (99, 70)


def compute_region_distance_mm(point, path, labels):
    image = nib.load(path)
    region = apply_affine(image.affine, np.argwhere(np.isin(image.get_fdata().round(), labels)))
    return np.linalg.norm(region - point, axis=1).min()


def list_test_patients(output_dir, model):
    table = read_tsv(output_dir / f"group/model-{model}_predictions.tsv")
    return [
        name[4:] for name in table.query("split == 'test' and diagnosis == 'AD'").participant_id
    ]


@pytest.fixture(scope="module")
def planted(data, tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    bids_dir = write_planted_cohort(data / "ixi", root / "bids", 60)
    output_dir = root / "out"
    common_arguments = [str(bids_dir), str(output_dir), "--preprocessor", "builtin"]
    assert (
        main(
            [
                *common_arguments,
                "group",
                "--quality-scans",
                "12",
                "--explainer",
                "swap",
                "occlusion",
            ]
        )
        == 0
    )
    labels = list_test_patients(output_dir, MODEL)
    explainers = ["swap", "refined-swap", "region-swap"]
    assert (
        main(
            [
                *common_arguments,
                "participant",
                "--participant-label",
                *labels,
                "--explainer",
                *explainers,
            ]
        )
        == 0
    )
    return output_dir, labels


def test_refined_and_region_swap_tests_localise_lesion(data, planted):
    output_dir, labels = planted
    near_fractions = []
    for label in labels:
        truth = nib.load(data / f"ixi/derivatives/dlmuse/sub-{label}/anat/sub-{label}_dseg.nii.gz")
        lesion = np.isin(truth.get_fdata().round(), MUSE_LEFT_HIPPOCAMPUS_AND_AMYGDALA)
        distances_mm = ndimage.distance_transform_edt(~lesion, truth.header.get_zooms())
        evidence = (
            nib.load(get_heatmap_path(output_dir, label, "refinedswap", space=None))
            .get_fdata()
            .clip(0)
        )
        near_fractions.append(evidence[distances_mm <= 4].sum() / evidence.sum())
        regions = read_tsv(next(output_dir.glob(f"sub-{label}/anat/*regionswap_regions.tsv")))
        # The lesion turns hippocampus (99) and amygdala (70) into fluid of the inferior horn (56).
        assert regions.clear[0] and set(regions.label[regions.clear]) <= {99, 70, 56}
    assert np.mean(near_fractions) >= 0.85


def test_swap_test_passes_quality_checks_and_occlusion_fails(planted):
    table = read_tsv(planted[0] / f"group/model-{MODEL}_explanations.tsv").set_index("explainer")
    assert table.believable.to_dict() == {"swap": "yes", "occlusion": "no"}
    assert table.hippocampus_correlation["swap"] < 0


def test_volumes_appear_in_tables_baselines_and_report(planted):
    output_dir, labels = planted
    scans = read_tsv(output_dir / "group/scans.tsv").groupby("diagnosis")
    left, right = (scans[f"{side}_hippocampus_mm3"].mean() for side in ("left", "right"))
    assert left["AD"] / right["AD"] < left["CN"] / right["CN"]
    baselines = read_json(output_dir / f"group/model-{MODEL}_metrics.json")["baselines"]
    # Every patient has lost at least 60% of the left hippocampus and amygdala.
    assert baselines["volumes"]["auc"] >= 0.9
    page = (output_dir / f"sub-{labels[0]}.html").read_text()
    assert "adapted to 30 controls of this site" in page
    assert_valid_bids(output_dir)


def test_planted_lesion_is_localised_in_real_scans(data, planted):
    output_dir, labels = planted
    assert read_json(output_dir / f"group/model-{MODEL}_metrics.json")["auc"] >= 0.95
    assert set(read_tsv(output_dir / f"group/model-{MODEL}_scans.tsv").left_out.isna()) == {True}
    (atlas,) = data.glob("templateflow/*/*CerebrA_dseg.nii.gz")
    hits = []
    for label in labels:
        segmentation_path = (
            data / f"ixi/derivatives/dlmuse/sub-{label}/anat/sub-{label}_dseg.nii.gz"
        )
        template_peak, scan_peak = (
            find_peak_mm(get_heatmap_path(output_dir, label, space=space))
            for space in (DEFAULT_SPACE, None)
        )
        hits.append(
            compute_region_distance_mm(template_peak, atlas, CEREBRA_LEFT_HIPPOCAMPUS_AND_AMYGDALA)
            <= 20
            and compute_region_distance_mm(
                scan_peak, segmentation_path, MUSE_LEFT_HIPPOCAMPUS_AND_AMYGDALA
            )
            <= 20
        )
    assert np.mean(hits) >= 0.9


def test_demo_runs_with_both_modalities(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path / "no templates"))
    output_dir = tmp_path / "demo"
    options = ["--quality-scans", "4", "--explainer", "swap", "--participant-label", "01"]
    assert main(["--demo", str(output_dir), "--modality", "T1w", "dwi", *options]) == 0
    assert str(output_dir / "group.html") in capsys.readouterr().out.splitlines()[-1]
    assert not (tmp_path / "no templates").exists()
    for model in (MODEL, "qdl"):
        metrics = read_json(output_dir / f"group/model-{model}_metrics.json")
        assert metrics["auc"] >= 0.95 and metrics["Simulated"]
        assert metrics["explanations"]["swap"]["pathology_hit_rate"] == 1
    assert len(list(output_dir.glob(f"sub-01/*/*space-{SPACE}*swap_heatmap.nii.gz"))) == 2
    assert read_prediction(output_dir, "01")["Simulated"]
    report = (output_dir / "sub-01.html").read_text()
    assert all(word in report for word in (MODEL, "qdl", "simulated"))
