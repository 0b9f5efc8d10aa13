"""Diffusion scans through the CLI: protocols, channel subsets and the native grid."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from studies import SPACE, assert_valid_bids, read_json, read_tsv, run_cli

from bids_xai.simulate.cohort import simulate_cohort

SMALL_MODEL_OPTIONS = [
    "--template",
    "embedded",
    "--preprocessor",
    "builtin",
    "--skip-motion-correction",
]
SMALL_MODEL_OPTIONS += ["--dwi-resolution", 8, "--width", 0.03, "--epochs", 2, "--quality-scans", 1]


@pytest.fixture(scope="module")
def diffusion(tmp_path_factory):
    root = tmp_path_factory.mktemp("diffusion")
    simulate_cohort(root / "bids", ["dwi"], participant_count=16, seed=0, workers=2)
    assert run_cli(root / "bids", root / "out", "group", *SMALL_MODEL_OPTIONS, "--channels", 4) == 0
    return root / "bids", root / "out"


def test_comparison_table_lists_channel_subset(diffusion):
    table = read_tsv(diffusion[1] / "group/comparison.tsv").set_index("model")
    assert table.channels["qdl4ch"] == 4 < table.channels["qdl"]
    assert list(table.default) == [True, False]


def test_tensor_maps_show_the_simulated_change_and_give_a_baseline(diffusion):
    output_dir = diffusion[1]
    mean_md = {"AD": [], "CN": []}
    for row in read_tsv(output_dir / "group/scans.tsv").itertuples():
        name = row.participant_id
        image = nib.load(output_dir / name / f"dwi/{name}_space-{SPACE}_desc-md_dwimap.nii.gz")
        x, y, z = nib.affines.apply_affine(np.linalg.inv(image.affine), (-28, -20, -16)).astype(int)
        mean_md[row.diagnosis].append(
            image.dataobj[x - 2 : x + 3, y - 2 : y + 3, z - 2 : z + 3].mean()
        )
    assert np.mean(mean_md["AD"]) > np.mean(mean_md["CN"]) + 0.3
    assert (
        read_json(output_dir / "group/model-qdl_metrics.json")["baselines"]["tensor"]["auc"] > 0.9
    )
    assert "a linear model on FA and MD" in (output_dir / "group.html").read_text()


def test_output_is_valid_bids_derivative(diffusion):
    assert_valid_bids(diffusion[1])


def test_gradients_are_matched_to_model_protocol(diffusion, tmp_path, capsys):
    source = sorted(diffusion[0].glob("sub-*/dwi/*.nii.gz"))[0]
    image = nib.load(source)
    bvals, bvecs = (
        np.loadtxt(str(source).replace("nii.gz", extension)) for extension in ("bval", "bvec")
    )
    original_order = np.arange(len(bvals))
    reversed_order = np.arange(len(bvals))[::-1]
    rotated_bvecs = Rotation.from_euler("xz", [25, 20], degrees=True).as_matrix() @ bvecs
    bids_dir = tmp_path / "bids"
    output_dir = tmp_path / "out"
    for label, order, values, vectors in (
        ("same", original_order, bvals, bvecs),
        ("reordered", reversed_order, bvals, -bvecs),
        ("turned", original_order, bvals, rotated_bvecs),
        ("stronger", original_order, 2 * bvals, bvecs),
        ("unweighted", original_order[:1], 0 * bvals, bvecs),
    ):
        stem = bids_dir / f"sub-{label}/dwi/sub-{label}_dwi"
        stem.parent.mkdir(parents=True)
        nib.Nifti1Image(np.asarray(image.dataobj)[..., order], image.affine).to_filename(
            f"{stem}.nii"
        )
        np.savetxt(f"{stem}.bval", values[None, order])
        np.savetxt(f"{stem}.bvec", vectors[:, order])
    options = [
        "--model",
        diffusion[1] / "models",
        "--skip-bids-validator",
        "--skip-motion-correction",
    ]
    assert run_cli(bids_dir, output_dir, "participant", *options, "--explainer", "gradcam") == 65
    scores = {
        path.parts[-3][4:]: read_json(path) for path in output_dir.glob("*/dwi/*_prediction.json")
    }
    matches = {label: score["GradientMatch"] for label, score in scores.items()}
    assert matches == {"same": "identical", "reordered": "reordered", "turned": "resampled"}
    assert scores["same"]["LogOddsAD"] == pytest.approx(scores["reordered"]["LogOddsAD"], abs=0.01)
    assert "gradients" in scores["turned"]["Flags"]
    errors = [line for line in capsys.readouterr().err.splitlines() if "sub-stronger" in line]
    assert f"{bvals.max():.0f}" in errors[0] and f"{2 * bvals.max():.0f}" in errors[0]
    assert read_json(next(output_dir.glob("sub-unweighted/dwi/*qc*")))["Status"] == "skipped"


def test_native_grid_supports_occlusion_but_rejects_swap_test(diffusion, tmp_path):
    bids_dir = diffusion[0]
    output_dir = tmp_path
    assert (
        run_cli(bids_dir, output_dir, "group", *SMALL_MODEL_OPTIONS, "--field-of-view", "native")
        == 0
    )
    participant_id = sorted(bids_dir.glob("sub-*"))[0].name
    assert (
        run_cli(
            bids_dir,
            output_dir,
            "participant",
            "--participant-label",
            participant_id,
            "--explainer",
            "swap",
        )
        == 64
    )
    assert (
        run_cli(
            bids_dir,
            output_dir,
            "participant",
            "--participant-label",
            participant_id,
            "--skip-motion-correction",
            "--explainer",
            "occlusion",
        )
        == 0
    )
    raw = nib.load(bids_dir / participant_id / f"dwi/{participant_id}_dwi.nii.gz")
    native_map, template_map = (
        nib.load(
            output_dir
            / participant_id
            / f"dwi/{participant_id}{space}_model-qdl_desc-occlusion_heatmap.nii.gz"
        )
        for space in ("", f"_space-{SPACE}")
    )
    assert native_map.shape == raw.shape[:3] != template_map.shape
    assert np.abs(native_map.get_fdata()).max() == pytest.approx(
        np.abs(template_map.get_fdata()).max()
    )


def test_standalone_model_skips_swap_test_without_references(diffusion, tmp_path, capsys):
    model = shutil.copytree(diffusion[1] / "models/qdl", tmp_path / "received/qdl")
    options = ("--model", model, "--participant-label", "01", "--skip-motion-correction")
    assert run_cli(diffusion[0], tmp_path / "out", "participant", *options) == 0
    assert "it needs references" in capsys.readouterr().err
    written_explainers = {
        path.name.split("_")[2] for path in tmp_path.glob("out/sub-01/dwi/*_regions.tsv")
    }
    assert written_explainers == {"desc-gradcam", "desc-guidedbackprop", "desc-guidedgradcam"}
