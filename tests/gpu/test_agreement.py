"""Each step on a GPU against the CPU, within the tolerances of docs/gpu.md.

Run with `-s` to print the measured differences.
"""

from functools import cache

import numpy as np
import pytest
import torch
from gpu_training import ROWS, SPECS, build_trainer
from nibabel.affines import apply_affine

from bids_xai.anatomy.hippodeep import predict_hippocampi
from bids_xai.anatomy.label_maps import compute_dice
from bids_xai.anatomy.segmentation import segment_scan
from bids_xai.core.input_spec import Preprocessing
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.models.predictor import Predictor
from bids_xai.models.public_files import HIPPODEEP_FILE, HIPPODEEP_WEIGHTS
from bids_xai.models.qiu2022 import QIU2022
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.atlas import load_atlas
from bids_xai.space.grid import get_voxels
from bids_xai.space.template_cache import DEFAULT_SPACE

SCAN_PATH = "scanners/sub-philips/anat/sub-philips_T1w.nii.gz"


def assert_within(name, difference, limit):
    print(f"\n{name}: {float(difference):.3g} (limit {limit:g})")
    assert difference <= limit, name


def get_hippodeep_path():
    return HIPPODEEP_WEIGHTS.directory / HIPPODEEP_FILE


@cache
def open_scan(data, device):
    preprocessing = Preprocessing(modality="T1w", preprocessor="builtin", space=DEFAULT_SPACE)
    return T1wPipeline([data / SCAN_PATH], preprocessing, device=device, scratch=data)


@cache
def build_input(data, device):
    image = open_scan(data, device).build_network_input(QIU2022.card.input).image
    return torch.from_numpy(np.ascontiguousarray(get_voxels(image)))[None, None]


@cache
def compute_score(data, *, input_device, network_device):
    predictor = Predictor.load(None, QIU2022.card, device=network_device)
    evaluator = PatchEvaluator(predictor.get_module())
    log_odds = evaluator.compute_log_odds(build_input(data, input_device))
    assert evaluator.supports_fast_kernels
    return QIU2022.convert_to_score(float(log_odds))


@cache
def compute_segmentation(data, device):
    return segment_scan(
        open_scan(data, device),
        load_atlas(DEFAULT_SPACE),
        mask_source="builtin",
        hippodeep_path=get_hippodeep_path(),
    )


def test_brain_mask_matches_cpu(data, device):
    dice = compute_dice(open_scan(data, device).mask, open_scan(data, "cpu").mask)
    assert_within("Brain mask, 1 - Dice", 1 - dice, 0.002)


def test_affine_matches_cpu(data, device):
    expected = open_scan(data, "cpu")
    points_mm = apply_affine(expected.grid.affine, np.argwhere(expected.mask)[::100])
    scan_to_template = np.linalg.inv(expected.alignment.transform.template_to_scan)
    round_trip = open_scan(data, device).alignment.transform.template_to_scan @ scan_to_template
    distances_mm = np.linalg.norm(apply_affine(round_trip, points_mm) - points_mm, axis=1)
    assert_within("Affine, largest displacement in mm", distances_mm.max(), 0.2)


def test_network_score_matches_cpu(data, device):
    expected = compute_score(data, input_device="cpu", network_device="cpu")
    actual = compute_score(data, input_device="cpu", network_device=device)
    assert_within("Score of one input", abs(actual - expected), 1e-4)


def test_raw_scan_score_matches_cpu(data, device):
    expected = compute_score(data, input_device="cpu", network_device="cpu")
    actual = compute_score(data, input_device=device, network_device=device)
    assert_within("Score from the raw scan", abs(actual - expected), 0.01)


def test_hippocampus_probabilities_match_cpu(data, device):
    scan = open_scan(data, "cpu")
    actual, expected = (
        predict_hippocampi(scan.head, scan.alignment.transform, get_hippodeep_path(), device=name)
        for name in (device, "cpu")
    )
    assert expected.max() > 0.9
    assert_within("Hippocampus probability", np.abs(actual - expected).max(), 1e-3)


def test_warp_matches_cpu(data, device):
    actual, expected = (compute_segmentation(data, name).warp for name in (device, "cpu"))
    for direction in ("forward", "inverse"):
        distances_mm = (getattr(actual, direction) - getattr(expected, direction)).norm(dim=0)
        assert_within(f"Warp, {direction}, mean distance in mm", distances_mm.mean(), 0.1)


def test_regional_volumes_match_cpu(data, device):
    actual, expected = (
        compute_segmentation(data, name).volumetry.regions for name in (device, "cpu")
    )
    assert [bool(region.rejection) for region in actual] == [
        bool(region.rejection) for region in expected
    ]
    differences = {
        (region.name, region.side): abs(region.volume_mm3 / reference.volume_mm3 - 1)
        for region, reference in zip(actual, expected, strict=True)
        if reference.volume_mm3
    }
    hippocampi = [value for (name, _), value in differences.items() if name == "Hippocampus"]
    assert_within("Hippocampal volume, relative", max(hippocampi), 0.005)
    assert_within("Regional volumes, median relative", np.median([*differences.values()]), 0.005)


@pytest.mark.parametrize("architecture", SPECS)
def test_float32_training_step_matches_cpu(architecture, device, tmp_path):
    losses = []
    gradients = []

    def record_gradients(optimiser, *_):
        weights = optimiser.param_groups[0]["params"]
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]).cpu())

    for name in (device, "cpu"):
        trainer = build_trainer(architecture, name, tmp_path)
        trainer.model.eval()  # Dropout's random numbers depend on the device.
        trainer.optimiser.register_step_pre_hook(record_gradients)
        losses.append(float(trainer.step(ROWS, ROWS)))
    assert_within(f"{architecture}, loss, relative", abs(losses[0] / losses[1] - 1), 1e-4)
    gradient_error = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    assert_within(f"{architecture}, gradient, relative", gradient_error, 0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", SPECS)
def test_mixed_precision_epoch_predicts_as_cpu(architecture, tmp_path):
    trainer = build_trainer(architecture, "cuda:0", tmp_path, mixed_precision=True)
    assert trainer.dtype != torch.float32
    initial_log_odds = trainer.predict_scores(ROWS, torch.float32)
    assert np.isfinite(trainer.train_epoch(ROWS, 0, [0]))
    actual = trainer.predict_scores(ROWS, torch.float32)
    assert not np.allclose(actual, initial_log_odds, atol=1e-6, rtol=0)
    cpu_trainer = build_trainer(architecture, "cpu", tmp_path)
    cpu_trainer.averaged.load_state_dict(trainer.averaged.state_dict())
    expected = cpu_trainer.predict_scores(ROWS, torch.float32)
    assert_within(f"{architecture}, trained log-odds", np.abs(actual - expected).max(), 1e-3)
