"""Each step computes on the device that it is given, checked with a simulated GPU."""

import numpy as np
import pytest
import torch
from gpu_training import ROWS, SPECS, build_trainer
from simulated_gpu import SIMULATED_DEVICE

from bids_xai.explain.explainer import Explainer
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.models.network import Network
from bids_xai.preprocess.registration import nonlinear
from bids_xai.preprocess.registration.affine import build_template_target, register_affine
from bids_xai.preprocess.t1w.skull_strip import is_mostly_brain
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import downsample_image, resample_image
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.templates import load_template
from bids_xai.space.transforms import IDENTITY
from bids_xai.training import image_cache
from bids_xai.training.fine_tuning import extract_features


@pytest.fixture(scope="module")
def brain():
    return downsample_image(load_template(EMBEDDED_SPACE).brain, 4)


@pytest.mark.parametrize(
    "operation",
    [
        lambda tensor: tensor + torch.ones(3),
        lambda tensor: torch.cat([tensor[1:], torch.ones(3)]),
        lambda tensor: torch.ones(3)[tensor.long()],
        lambda tensor: tensor.to(torch.float64).numpy(),
        np.asarray,
    ],
)
def test_simulated_gpu_rejects_what_cuda_rejects(operation, simulated_gpu):
    tensor = torch.ones(3, device=SIMULATED_DEVICE)
    with pytest.raises((RuntimeError, TypeError), match=SIMULATED_DEVICE):
        operation(tensor)
    operation(tensor.cpu())


def test_simulated_gpu_counts_synchronisations(simulated_gpu):
    tensor = torch.ones(3).to(SIMULATED_DEVICE, non_blocking=True) * torch.tensor(2.0)
    assert tensor.is_cuda and not simulated_gpu.synchronisations.total()
    assert tensor[np.arange(2)].sum().item() == tensor[:2].cpu().sum()
    assert +simulated_gpu.synchronisations == {"__getitem__": 1, "item": 1, "to": 1}


def test_resampling_runs_on_device(brain, simulated_gpu):
    grid = Grid.from_bounds((-60, -60, -60), (90, 60, 120), (70, 60, 50))
    actual = resample_image(brain, grid, np.eye(4), order=1, device=SIMULATED_DEVICE)
    assert simulated_gpu.calls["grid_sample"] == 1
    np.testing.assert_array_equal(actual, resample_image(brain, grid, np.eye(4), order=1))


def test_skull_stripping_network_runs_on_device(brain, simulated_gpu):
    assert is_mostly_brain(brain, get_voxels(brain) > 0, device=SIMULATED_DEVICE)
    assert simulated_gpu.calls["conv3d"] and not simulated_gpu.cpu_calls["conv3d"]


def test_affine_registration_runs_on_device(brain, simulated_gpu):
    target = build_template_target(EMBEDDED_SPACE)
    actual = register_affine(brain, target, device=SIMULATED_DEVICE)
    assert simulated_gpu.calls["grid_sample"] and not simulated_gpu.cpu_calls["grid_sample"]
    np.testing.assert_allclose(actual[:3, :3], np.eye(3), atol=0.05)


def test_nonlinear_iterations_do_not_synchronise(brain, simulated_gpu):
    voxels = get_voxels(brain)
    scaled = Grid.from_image(brain).make_image(voxels / np.percentile(voxels[voxels > 0], 88))
    warp = nonlinear.register_nonlinear(scaled, IDENTITY, EMBEDDED_SPACE, device=SIMULATED_DEVICE)
    assert warp.forward.is_cpu and warp.inverse.is_cpu
    assert simulated_gpu.calls["grid_sample"] and not simulated_gpu.cpu_calls["grid_sample"]
    step_count = sum(level.steps for level in (*nonlinear.FULL_BRAIN_LEVELS, nonlinear.DEEP_LEVEL))
    assert simulated_gpu.synchronisations.total() < step_count


def test_score_runs_on_device(simulated_gpu):
    spec = SPECS["vggnet-3d"]
    network = Network(spec).eval()
    inputs = torch.rand(1, *spec.input_shape), torch.tensor([70.0, 1.0])
    expected = PatchEvaluator(network).compute_log_odds(*inputs)
    evaluator = PatchEvaluator(network.to(SIMULATED_DEVICE))
    torch.testing.assert_close(evaluator.compute_log_odds(*inputs), expected)
    assert simulated_gpu.calls["conv3d"] and evaluator.supports_fast_kernels


@pytest.mark.parametrize("method", ["swap", "refined-swap"])
def test_map_runs_on_device(method, simulated_gpu, caplog):
    spec = SPECS["vggnet-3d"]
    torch.manual_seed(0)
    network = Network(spec).eval()
    image, background = torch.rand(2, *spec.input_shape)
    expected, actual = (
        Explainer(network.to(device), patch_size=16, min_patch_size=8).explain(
            method, image, None, [Reference(None, background)]
        )
        for device in ("cpu", SIMULATED_DEVICE)
    )
    assert actual.values.is_cpu and simulated_gpu.calls["conv3d"]
    torch.testing.assert_close(actual.values, expected.values, atol=1e-5, rtol=0)
    assert not caplog.records  # A device fault in the engine would log a fallback to full passes.


@pytest.mark.parametrize("architecture", SPECS)
def test_training_step_does_not_synchronise(architecture, simulated_gpu, tmp_path):
    trainer = build_trainer(architecture, SIMULATED_DEVICE, tmp_path)
    trainer.site_offsets.assign_strata(ROWS)
    trainer.step(ROWS, ROWS)
    simulated_gpu.synchronisations.clear()
    trainer.cohort.read_image = None  # The second step must find every image on the device.
    loss = trainer.step(ROWS, ROWS)
    assert not +simulated_gpu.synchronisations
    assert loss.is_cuda and loss.isfinite()


def test_image_cache_uploads_images_beyond_capacity(simulated_gpu, monkeypatch, tmp_path):
    cohort = build_trainer("qdl", "cpu", tmp_path).cohort
    free_bytes = 2 * cohort.read_image(0).nbytes / image_cache.GPU_MEMORY_FRACTION
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, free_bytes))
    cache = image_cache.ImageCache(cohort, torch.device(SIMULATED_DEVICE))
    is_cached = [cache.read_image(row) is cache.read_image(row) for row in range(4)]
    assert is_cached == [True, True, False, False]
    np.testing.assert_array_equal(cache.read_image(3).cpu(), cohort.read_image(3))


def test_feature_extraction_runs_on_device(simulated_gpu, tmp_path):
    trainer = build_trainer("resnet-3d", "cpu", tmp_path)
    actual = extract_features(trainer.network, trainer.cohort, SIMULATED_DEVICE)
    assert simulated_gpu.calls["conv3d"] >= len(ROWS)
    expected = extract_features(trainer.network, trainer.cohort, "cpu")
    np.testing.assert_allclose(actual[7], expected[7], atol=1e-5)
