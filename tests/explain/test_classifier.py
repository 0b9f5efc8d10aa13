"""`Classifier` returns the same log-odds however the network is wrapped."""

import subprocess
import sys

import pytest
import torch
from optional_libraries import requires_torchscript
from torch import nn

from bids_xai.errors import UsageError
from bids_xai.explain.classifier import Classifier
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches

SHAPE = (1, 4, 4, 4)
IMAGES = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


class LogitNetwork(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv3d(1, 2, 3), nn.Sigmoid(), nn.Flatten(), nn.Linear(16, classes)
        )

    def forward(self, images):
        return self.layers(images)


class CovariateNetwork(LogitNetwork):
    def forward(self, images, covariates):
        return self.layers(images) * covariates[:, :1]


class OutputActivationNetwork(LogitNetwork):
    def __init__(self, classes, output_activation):
        super().__init__(classes)
        self.output_activation = output_activation

    def forward(self, images):
        return self.output_activation(self.layers(images))


def assert_log_odds_match(model, expected, covariates=None, **options):
    """Compare windowed, fast and unoptimised passes with `expected(images)`."""
    evaluator = PatchEvaluator(model, **options)
    patches = Patches(SHAPE[1:], 2)
    background = Reference(None, IMAGES[0], covariates)
    trials = evaluator.run_trials([background], [IMAGES[1]], patches, removes=False)
    assert all(evaluator.backends.values())
    swapped_images = IMAGES[:1].repeat(len(patches), 1, 1, 1, 1)
    for image, box in zip(swapped_images, patches, strict=True):
        image[:, *box] = IMAGES[1][:, *box]
    for actual in (
        trials.after.flatten(),
        evaluator.compute_log_odds(swapped_images, covariates),
        Classifier(model, **options)(swapped_images, covariates),
    ):
        torch.testing.assert_close(actual, expected(swapped_images), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("classes", "target"), [(2, 0), (2, 1), (5, 0), (5, 3), (5, 4)])
def test_log_odds_are_target_versus_rest(classes, target):
    model = LogitNetwork(classes)
    assert_log_odds_match(
        model, lambda x: model(x).softmax(dim=1)[:, target].logit(), target=target
    )


@pytest.mark.parametrize(("target", "sign"), [(None, 1), (1, 1), (0, -1)])
def test_single_output_is_logit_of_class_1(target, sign):
    model = LogitNetwork(1)
    assert_log_odds_match(model, lambda x: sign * model(x)[:, 0], target=target)


@pytest.mark.parametrize(
    ("classes", "output_activation"),
    [
        (2, lambda z: (z + torch.tensor([0, 30])).softmax(dim=1)),
        (2, lambda z: (z + torch.tensor([0, 30])).log_softmax(dim=1)),
        (1, lambda z: (z + 30).sigmoid()),
        (1, lambda z: (z + 30).sigmoid().squeeze()),
        (1, lambda z: nn.functional.logsigmoid(z + 30)),
    ],
)
def test_logits_are_recovered_from_saturated_output_activation(classes, output_activation):
    logit_network = LogitNetwork(classes)
    signs = torch.tensor([-1.0, 1])[-classes:]
    assert_log_odds_match(
        OutputActivationNetwork(classes, output_activation), lambda x: logit_network(x) @ signs + 30
    )


def test_gradients_skip_output_activation():
    images = IMAGES.clone().requires_grad_()
    (expected,) = torch.autograd.grad(LogitNetwork(1)(images).sum(), images)
    log_odds = Classifier(OutputActivationNetwork(1, torch.sigmoid))(images, None)
    torch.testing.assert_close(torch.autograd.grad(log_odds.sum(), images)[0], expected)


@pytest.mark.parametrize(
    ("output_activation", "output"),
    [
        (lambda z: [z], None),
        (lambda z: (2 * z, z), 1),
        (lambda z: {"features": 2 * z, "scores": z.softmax(dim=1)}, "scores"),
    ],
)
def test_output_option_selects_logits(output_activation, output):
    logit_network = LogitNetwork()
    assert_log_odds_match(
        OutputActivationNetwork(2, output_activation),
        lambda x: logit_network(x).diff()[:, 0],
        output=output,
    )


@pytest.mark.parametrize(
    ("classes", "output_activation", "options", "message"),
    [
        (40, lambda z: z, {}, "40 outputs. Say with target="),
        (2, lambda z: z, {"target": 2}, "from 0 to 1; got 2"),
        (2, lambda z: z, {"target": "AD"}, "index of a class"),
        (2, lambda z: z, {"output": 0}, "returns a Tensor"),
        (2, lambda z: (z, z), {}, r"output= which of \[0, 1\]"),
        (2, lambda z: {"a": z}, {"output": "b"}, r"\['a'\]"),
        (2, lambda z: z.softmax(dim=1)[:, 1], {}, "Return the logits"),
        (2, lambda z: (z.softmax(dim=1) + (2 * z).softmax(dim=1)) / 2, {}, "Return the logits"),
        (1, lambda z: z.sigmoid_(), {}, "Return the logits"),
    ],
)
def test_ambiguous_output_raises_usage_error(classes, output_activation, options, message):
    model = OutputActivationNetwork(classes, output_activation)
    background = Reference(None, IMAGES[0])
    with pytest.raises(UsageError, match=message):
        Classifier(model, **options)(IMAGES, None)
    with pytest.raises(UsageError, match=message):
        evaluator = PatchEvaluator(model, **options)
        evaluator.run_trials([background], [IMAGES[1]], Patches(SHAPE[1:], 2), removes=False)


@pytest.mark.parametrize(
    "wrapper",
    [
        "parallel",
        pytest.param("trace", marks=requires_torchscript),
        pytest.param("script", marks=requires_torchscript),
    ],
)
@pytest.mark.parametrize("kind", [LogitNetwork, CovariateNetwork])
def test_wrapped_module_receives_covariates_only_if_accepted(kind, wrapper):
    model = kind()
    covariates = torch.tensor([3.0, 1])
    extra_arguments = [covariates[None]] if kind is CovariateNetwork else []
    wrapped = {
        "parallel": nn.DataParallel,
        "trace": lambda model: torch.jit.trace(model, (IMAGES[:1], *extra_arguments)),
        "script": lambda model: torch.jit.script(model),
    }[wrapper](model)
    assert_log_odds_match(wrapped, lambda x: model(x, *extra_arguments).diff()[:, 0], covariates)


PRECISION_CHECK = """
import torch
from bids_xai.explain.classifier import Classifier
b = torch.backends
def get_precisions():
    return [flags.fp32_precision for flags in (b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv)]
def check_precision():
    before = get_precisions()
    with Classifier(torch.nn.Identity()).use_evaluation_mode():
        assert set(get_precisions()) <= {"ieee", "none"}, get_precisions()
    assert get_precisions() == before != ["none"] * 3
b.fp32_precision = "tf32"
check_precision()
b.fp32_precision = "none"
assert get_precisions() == ["none"] * 3
torch.set_float32_matmul_precision("medium")
check_precision()
assert torch.get_float32_matmul_precision() == "medium"
"""


def test_reduced_precision_is_disabled_and_restored():
    """Runs in a subprocess, because torch cannot reset these flags to their unset state."""
    subprocess.run([sys.executable, "-c", PRECISION_CHECK], check=True)
