"""Fixtures that provide a simulated or a real GPU."""

import pytest
import torch
from simulated_gpu import SIMULATED_DEVICE, SimulatedGpu


@pytest.fixture
def simulated_gpu(monkeypatch):
    """An active `SimulatedGpu`, with 16 GB of free memory."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**34, 2**34))
    with SimulatedGpu() as mode:
        yield mode


@pytest.fixture(params=["simulated", "cuda"])
def device(request):
    """The name of a simulated GPU, and then of a real one."""
    if request.param == "simulated":
        request.getfixturevalue("simulated_gpu")
        return SIMULATED_DEVICE
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda:0"
