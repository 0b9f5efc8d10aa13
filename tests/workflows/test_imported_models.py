"""Both levels with an imported network whose expected outputs are known."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import studies
import torch
from foreign_networks import DenseNet
from nibabel.affines import apply_affine, from_matvec
from optional_libraries import import_monai_networks
from real_heads import write_dataset
from studies import (
    LESION_MM,
    PREPROCESS,
    SPACE,
    find_peak_mm,
    read_json,
    read_prediction,
    read_tsv,
    run_cli,
)
from torch import nn

import bids_xai

GRID = nib.Nifti1Image(
    np.zeros((40, 48, 40), "f4"), from_matvec(np.diag([-4, 4, 4]), (78, -112, -72))
)
INPUT = {"input": GRID, "intensity": "even", "skull_stripped": True}


def build_lesion_intensity_network(scale, offset):
    """Return a network on an LAS grid whose outputs are linear in the mean lesion intensity."""
    points = apply_affine(GRID.affine, np.moveaxis(np.indices(GRID.shape), 0, -1))
    lesion_mask = (
        torch.from_numpy(np.linalg.norm(points - LESION_MM, axis=-1) < 8).float().flatten()
    )
    convolution = nn.Conv3d(1, 1, 1, bias=False)
    linear = nn.Linear(len(lesion_mask), len(scale))
    nn.init.ones_(convolution.weight)
    linear.weight.data = torch.tensor(scale)[:, None] * lesion_mask / lesion_mask.sum()
    linear.bias.data = torch.tensor(offset)
    return nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), linear)


@pytest.fixture(scope="module")
def bids_dir(tmp_path_factory):
    root = studies.write_cohort(tmp_path_factory.mktemp("imported") / "bids", 8)
    participants = read_tsv(root / "participants.tsv")
    studies.write_participants(
        root, participants.assign(load=np.where(participants.diagnosis == "AD", 70, 40))
    )
    return root


def get_output_path(output_dir, suffix):
    return output_dir / f"sub-01/anat/sub-01_{suffix}"


def test_classifier_with_ad_as_class_0_localises_lesion(bids_dir, tmp_path):
    module = nn.Sequential(build_lesion_intensity_network([-20.0, 0], [8.5, 0]), nn.Softmax(1))
    model_dir = bids_xai.import_model(
        module, tmp_path / "own", **INPUT, classes=["AD", "CN"], target="AD"
    )
    output_dir = tmp_path / "out"
    options = (*PREPROCESS, "--model", model_dir)
    assert run_cli(bids_dir, output_dir, "group", *options, "--quality-scans", 2) == 0
    metrics = read_json(output_dir / "group/model-own_metrics.json")
    assert metrics["auc"] == metrics["balanced_accuracy"] == 1
    assert metrics["explanations"]["swap"]["random_weights_correlation"] < 0.7
    explainers = ("swap", "integrated-gradients", "guided-gradcam")
    participant_options = ("--participant-label", "01", "--explainer", *explainers)
    assert run_cli(bids_dir, output_dir, "participant", *options, *participant_options) == 0
    for space in (f"space-{SPACE}_", ""):
        peak = find_peak_mm(
            get_output_path(output_dir, f"{space}model-own_desc-swap_heatmap.nii.gz")
        )
        assert np.linalg.norm(peak - LESION_MM) < 15
    assert "was imported" in (output_dir / "sub-01.html").read_text()
    studies.assert_valid_bids(output_dir)


def test_regression_model_reports_scores_and_maps_in_its_unit(bids_dir, tmp_path):
    module = build_lesion_intensity_network([-100.0], [100.0])
    task = {"quantity": "load", "unit": "ml"}
    model_dir = bids_xai.import_model(module, tmp_path / "own", **INPUT, **task, column="load")
    output_dir = tmp_path / "out"
    options = (*PREPROCESS, "--model", model_dir)
    assert run_cli(bids_dir, output_dir, "group", *options, "--quality-scans", 2) == 0
    table = read_tsv(output_dir / "group/model-own_predictions.tsv")
    metrics = read_json(output_dir / "group/model-own_metrics.json")["quantity"]
    assert metrics["mean_absolute_error"] == pytest.approx((table.score - table.value).abs().mean())
    assert (
        metrics["correlation"] == pytest.approx(table.score.corr(table.value)) and len(table) == 8
    )
    assert "Mean absolute error" in (output_dir / "group.html").read_text()

    assert run_cli(bids_dir, output_dir, "participant", *options, "--participant-label", "01") == 0
    record = read_prediction(output_dir, "01", "own")
    image = nib.load(get_output_path(output_dir, record["InputFile"].removeprefix("sub-01_")))
    voxels = torch.from_numpy(image.get_fdata(dtype="f4")[::-1].copy())[None, None]
    with torch.no_grad():
        assert record["Score"] == pytest.approx(float(module(voxels)), abs=1e-3)
    assert record["Prediction"] is None
    path = get_output_path(output_dir, f"space-{SPACE}_model-own_desc-swap_heatmap.json")
    assert read_json(path)["Units"] == "ml"
    assert nib.load(str(path).replace(".json", ".nii.gz")).get_fdata().max() > 2
    assert "change in load, in ml" in (output_dir / "sub-01.html").read_text()


class DenseNet121(DenseNet):
    """The same graph as MONAI's class, with the arguments that the how-to passes."""

    def __init__(self, spatial_dims, in_channels, out_channels):
        assert (spatial_dims, in_channels, out_channels) == (3, 1, 2)
        super().__init__()


@pytest.mark.parametrize("implementation", ["monai", "equivalent"])
def test_documented_monai_densenet_example_writes_report(
    implementation, data, tmp_path, monkeypatch
):
    if implementation == "monai":
        networks = import_monai_networks()
    else:
        networks = SimpleNamespace(DenseNet121=DenseNet121)
        monkeypatch.setitem(sys.modules, "monai.networks.nets", networks)
    monkeypatch.chdir(tmp_path)
    network = networks.DenseNet121(spatial_dims=3, in_channels=1, out_channels=2)
    torch.save(network.state_dict(), "densenet.pt")
    write_dataset(Path("BIDS"), {"01": studies.get_scan_path(data / "ixi", "IXI013")})
    document = (Path(__file__).parents[2] / "docs/own-network.md").read_text()
    exec(re.search(r"```python\n(.*?)```", document, re.DOTALL)[1], {})
    command = re.search(r"```sh\nbids_xai (.*)\n", document)[1].split()
    # Two large patches per axis and one reference keep the test fast.
    assert run_cli(*command, "--patch-size", 110, "--n-references", 1) == 0
    assert "DenseNet121" in Path("OUT/sub-01.html").read_text()
    assert len(list(Path("OUT").glob("sub-01/anat/*swap_heatmap.nii.gz"))) == 2
