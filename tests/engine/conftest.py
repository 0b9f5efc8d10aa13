from copy import deepcopy

import pytest
import torch
from network_fixtures import build_random_network  # noqa: F401

from bids_xai.engine import BatchedBackend, StreamingBackend
from bids_xai.explain import patch_evaluator
from bids_xai.explain.classifier import Classifier

BACKENDS = {"streaming": StreamingBackend, "batched": BatchedBackend}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture(params=BACKENDS)
def each_backend(request, monkeypatch):
    """Repeat a test with each backend."""
    monkeypatch.setattr(patch_evaluator, "select_backend", lambda _: BACKENDS[request.param])


@pytest.fixture(params=DEVICES)
def each_device(request, monkeypatch):
    """Repeat a test with the engine on each device present. The test's model stays on the CPU."""

    def build_classifier(model, **options):
        return Classifier(deepcopy(model).to(request.param), **options)

    if request.param != "cpu":
        monkeypatch.setattr(patch_evaluator, "Classifier", build_classifier)
