"""The engine on third-party networks, compared with full forward passes and with Captum."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from captum.attr import Occlusion
from engine_checks import Apply, assert_matches_full_forward, get_backend, randomize_weights
from foreign_networks import SFCN, DenseNet, ResNet, build_conv5_fc3
from optional_libraries import requires_torchscript
from torch import nn
from torch.nn import functional

from bids_xai.engine.graph.stages import linear
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.model_inspection import compute_field_of_view_mask
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches
from bids_xai.models.network import build_model

SHAPE = (2, 9, 8, 7)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("width", [5, 6])
@pytest.mark.usefixtures("each_backend", "each_device")
def test_strided_convolution_with_output_width_one_matches_full_forward(width):
    layers = nn.Conv3d(1, 4, (3, 3, 5), (1, 1, 3)), nn.Flatten(), nn.Linear(4 * 5 * 7, 2)
    model = nn.Sequential(*layers)
    double_model = deepcopy(nn.Sequential(*layers)).double()
    assert get_backend(
        assert_matches_full_forward(
            model, (1, 7, 9, width), 4, reference_model=lambda x: double_model(x.double())
        )
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda spatial_shape: build_conv5_fc3(spatial_shape, hidden_size=20),
        lambda spatial_shape: SFCN(spatial_shape, (4, 8, 8, 16, 16, 8), class_count=2),
        lambda spatial_shape: DenseNet(stem_channels=8, growth_rate=4, block_depths=(2, 3, 2)),
        lambda spatial_shape: ResNet(stage_channels=(4, 8, 8, 16)),
    ],
    ids=["Conv5_FC3", "SFCN", "DenseNet", "ResNet"],
)
@pytest.mark.usefixtures("each_backend", "each_device")
def test_published_networks_match_captum(build, caplog):
    spatial_shape = (37, 42, 35)
    size = 19
    model = randomize_weights(build(spatial_shape))
    image, reference = 3 * torch.randn(2, 1, *spatial_shape)
    evaluator = PatchEvaluator(model)
    patches = Patches(spatial_shape, size)
    trials = evaluator.run_trials([Reference(None, reference)], [image], patches, removes=False)
    assert get_backend(evaluator)
    assert not caplog.records

    def compute_log_odds(images):
        output = model(images)
        return (output[0] if isinstance(output, list) else output).flatten(1).diff()[:, 0]

    window = (1, size, size, size)
    expected = -Occlusion(compute_log_odds).attribute(reference[None], window, window, image[None])[
        0, 0
    ]
    assert expected.std() > 1e-3
    actual = patches.to_voxel_map(trials.compute_effects("log-odds")[0])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("each_backend", "each_device")
def test_qiu2022_matches_full_forward_at_published_size():
    model = randomize_weights(build_model("qiu2022"))
    backend = get_backend(
        assert_matches_full_forward(model, (1, 182, 218, 182), (182, 110, 91), background_count=1)
    )
    expected = torch.zeros(182, 218, 182, dtype=torch.bool)
    expected[19:, :195, :163] = True
    assert torch.equal(backend.field_of_view.compute_voxel_mask(), expected)


class SmallNetwork(nn.Module):
    def __init__(self, middle=lambda features: features):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(2, 4, 3), nn.BatchNorm3d(4), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(4, 3, 2))
        self.middle = middle
        self.head = nn.Linear(12, 2)
        randomize_weights(self)

    def forward(self, images):
        features = self.second(self.middle(self.first(images)))
        return self.head(features.view(features.shape[0], -1))


def export_model(model, *, dynamic=False, decomposed=False):
    shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
    program = torch.export.export(model, (torch.rand(1 + dynamic, *SHAPE),), dynamic_shapes=shapes)
    return (program.run_decompositions() if decomposed else program).module()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        export_model,
        lambda model: export_model(model, dynamic=True),
        lambda model: export_model(model, dynamic=True, decomposed=True),
        torch.fx.symbolic_trace,
        pytest.param(
            lambda model: torch.jit.trace(model, torch.rand(1, *SHAPE)), marks=requires_torchscript
        ),
        nn.DataParallel,
    ],
)
@pytest.mark.usefixtures("each_backend")
def test_exported_and_traced_networks_use_windowed_backend(wrap, caplog):
    model = SmallNetwork()
    wrapped = wrap(model)
    caplog.clear()
    assert get_backend(assert_matches_full_forward(wrapped, SHAPE, 3, reference_model=model))
    assert not caplog.records


def test_windowed_backend_works_in_inference_mode(caplog):
    with torch.inference_mode():
        assert get_backend(assert_matches_full_forward(SmallNetwork(), SHAPE, 3))
    assert not caplog.records


def write_through_view(features):
    features[:, :2].mul_(2)
    return features


def write_after_reshape(features):
    features.view(len(features), -1).mul_(2)
    return features


def suppress_tracing_error(features):
    try:
        return features * features.max().item()
    except Exception:
        return features


def pool_and_unpool(features):
    pooled, indices = functional.max_pool3d(features, 2, return_indices=True)
    return functional.max_unpool3d(pooled, indices, 2, output_size=features.shape[2:])


class SingleImageNetwork(SmallNetwork):
    """Requires batch size 1, since its output would otherwise depend on the rest of the batch."""

    def forward(self, images):
        assert len(images) == 1
        return super().forward(images)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda x: x if x[0, 1, 0, 0, 0] > 0.1 else 2 * x, "reads values"),
        (suppress_tracing_error, "reads values"),
        (lambda x: torch.from_numpy(2 * x.numpy()), "out of torch"),
        (lambda x: x * x.mean().tolist(), "out of torch"),
        (lambda x: x / x[x > 0].mean(), "shape of a tensor"),
        (write_through_view, "in place"),
        (write_after_reshape, "in place"),
        (pool_and_unpool, "indices"),
    ],
)
def test_untraceable_network_falls_back_with_warning(middle, reason, caplog):
    assert get_backend(assert_matches_full_forward(SingleImageNetwork(middle), SHAPE, 3)) is None
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING
    assert "whole forward pass" in warning.message
    assert reason in warning.message


def test_validation_detects_incorrect_window(build_random_network, monkeypatch, caplog):
    monkeypatch.setattr(
        linear.Scale, "propagate_windows", lambda self, windows, saved_activations: windows[0]
    )
    assert (
        get_backend(assert_matches_full_forward(build_random_network("qdl", SHAPE), SHAPE, 4))
        is None
    )
    assert "differ by" in caplog.text


def test_validation_detects_network_change_after_tracing(caplog):
    factors = iter([1.0])
    model = SmallNetwork(lambda x: x * next(factors, 2.0))
    assert get_backend(assert_matches_full_forward(model, SHAPE, 3)) is None
    assert "differ by" in caplog.text


def test_convolution_after_global_operator_logs_warning(caplog):
    assert get_backend(assert_matches_full_forward(SmallNetwork(nn.InstanceNorm3d(4)), SHAPE, 3))
    assert "whole feature maps" in caplog.text


def test_second_run_does_not_call_forward():
    forward_calls = []
    evaluator = assert_matches_full_forward(
        SmallNetwork(lambda x: forward_calls.append(1) or x), SHAPE, 4
    )
    forward_calls.clear()
    image, reference = torch.rand(2, *SHAPE)
    evaluator.run_trials(
        [Reference(None, reference)], [image], Patches(SHAPE[1:], 3), removes=False
    )
    assert not forward_calls


def test_field_of_view_equals_nonzero_gradient_mask():
    layers = [nn.Conv3d(2, 2, (1, 2, 3), (2, 3, 1), dilation=(1, 1, 2)), nn.AvgPool3d(2)]
    model = nn.Sequential(Apply(lambda x: x[..., 1:, :]), *layers, nn.Flatten(), nn.Linear(4, 2))
    image = torch.rand(1, *SHAPE, requires_grad=True)
    model(image).sum().backward()
    assert torch.equal(compute_field_of_view_mask(model, SHAPE), image.grad[0].ne(0).any(dim=0))


def test_concurrent_evaluators_match_sequential_results():
    models = [SmallNetwork() for _ in range(6)]
    (image, reference) = torch.rand(2, *SHAPE)

    def run_trials(model):
        evaluator = PatchEvaluator(model)
        patches = Patches(SHAPE[1:], 3)
        trials = evaluator.run_trials([Reference("a", reference)], [image], patches, removes=False)
        assert get_backend(evaluator)
        return trials.after

    with ThreadPoolExecutor(3) as executor:
        concurrent_results = list(executor.map(run_trials, models))
    torch.testing.assert_close(concurrent_results, list(map(run_trials, models)))
    assert not torch.backends.cudnn.deterministic


def test_tracing_does_not_import_the_compiler():
    code = (
        "import sys, torch, bids_xai;"
        "model = bids_xai.build_model('qdl', input_shape=(1, 8, 8, 8), width=0.1);"
        "bids_xai.occlusion_test(model, torch.rand(1, 8, 8, 8), patch_size=4);"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
