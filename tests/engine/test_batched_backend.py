"""The operator count and the memory bound of the batched backend."""

import pytest
import torch
from engine_checks import randomize_weights
from torch.utils._python_dispatch import TorchDispatchMode

from bids_xai.engine import BatchedBackend, StreamingBackend, select_backend
from bids_xai.engine.backends.batched import engine as batched
from bids_xai.explain import patch_evaluator
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patches import Patches
from bids_xai.models.network import build_model


class OperatorRecorder(TorchDispatchMode):
    """Counts the operator calls, and finds the largest tensor that one of them allocates."""

    call_count = max_value_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.call_count += 1
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.max_value_count = max(self.max_value_count, result.numel())
        return result


@pytest.fixture(autouse=True)
def _select_batched_backend(monkeypatch):
    monkeypatch.setattr(patch_evaluator, "select_backend", lambda _: BatchedBackend)


def record_operators(model, shape, patches):
    """Record a map's operators, after a first map that traces `model` and fills the cache."""
    image, reference = torch.rand(2, *shape)
    evaluator = patch_evaluator.PatchEvaluator(model, cache_bytes=2**30)
    backgrounds = [Reference("reference", reference)]
    evaluator.run_trials(backgrounds, [image], Patches(shape[1:], shape[1:]), removes=False)
    with OperatorRecorder() as recorder:
        evaluator.run_trials(backgrounds, [image], patches, removes=False)
    assert all(evaluator.backends.values())
    return recorder


def test_device_selects_backend():
    assert select_backend(torch.device("cpu")) is StreamingBackend
    assert select_backend(torch.device("cuda:1")) is BatchedBackend


@pytest.mark.slow
def test_one_published_fold_takes_at_most_5000_operator_calls():
    shape = (1, 182, 218, 182)
    patches = Patches(shape[1:], 20)
    assert len(patches) == 1100
    recorder = record_operators(randomize_weights(build_model("qiu2022")), shape, patches)
    assert recorder.call_count <= 5000


def test_chunks_bound_the_largest_tensor(build_random_network, monkeypatch):
    shape = (1, 24, 24, 24)
    model = build_random_network("resnet-3d", shape)
    patches = Patches(shape[1:], 6, 2)
    limit = 2**18
    assert record_operators(model, shape, patches).max_value_count > 8 * limit
    monkeypatch.setattr(batched, "MAX_CPU_CHUNK_VALUES", limit)
    assert record_operators(model, shape, patches).max_value_count <= 2 * limit
