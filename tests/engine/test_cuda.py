"""Every explainer on a GPU, against the same network on the CPU."""

from copy import deepcopy

import pytest
import torch
from engine_checks import get_backend, randomize_weights
from foreign_networks import DenseNet, ResNet

from bids_xai.core.modality import MODALITIES
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ARCHITECTURES = [name for modality in MODALITIES.values() for name in modality.architectures]
FOREIGN_NETWORKS = {
    "densenet": lambda: DenseNet(stem_channels=8, growth_rate=4, block_depths=(2, 3, 2)),
    "resnet": lambda: ResNet(stage_channels=(4, 8, 8, 16)),
}


@pytest.mark.parametrize("name", [*ARCHITECTURES, *FOREIGN_NETWORKS])
def test_engine_on_gpu_matches_cpu(name, build_random_network):
    shape = (1, 100, 100, 100) if "alexnet" in name else (1, 40, 44, 36)
    torch.manual_seed(0)
    if name in FOREIGN_NETWORKS:
        model = randomize_weights(FOREIGN_NETWORKS[name]())
    else:
        model = build_random_network(name, shape)
    image, background = torch.rand(2, *shape)
    patches = Patches(shape[1:], shape[1] // 3)
    trials = []
    for device in ("cpu", "cuda"):
        evaluator = PatchEvaluator(deepcopy(model).to(device))
        trials.append(
            evaluator.run_trials([Reference(None, background)], [image], patches, removes=False)
        )
        assert get_backend(evaluator)
    expected, actual = trials
    torch.testing.assert_close(actual.before, expected.before, atol=1e-5, rtol=0)
    torch.testing.assert_close(actual.after, expected.after, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        *("swap", "refined-swap", "occlusion"),
        *("gradcam", "guided-backprop", "guided-gradcam", "integrated-gradients"),
    ],
)
def test_explainer_on_gpu_matches_cpu(name, build_random_network):
    model = build_random_network("qdl", (3, 16, 16, 16))
    image, *backgrounds = torch.rand(3, 3, 16, 16, 16)
    references = [Reference(None, background) for background in backgrounds]
    expected, actual = (
        Explainer(deepcopy(model).to(device), patch_size=8).explain(name, image, None, references)
        for device in ("cpu", "cuda")
    )
    tolerance = 1e-5 + 1e-3 * float(expected.values.abs().max())
    torch.testing.assert_close(actual.values, expected.values, atol=tolerance, rtol=0)
