"""GPU selection and worker allocation, with torch's CUDA functions mocked."""

import logging

import pytest
import torch

from bids_xai.cli import main
from bids_xai.errors import UsageError
from bids_xai.execution.context import describe_error
from bids_xai.execution.devices import count_gpu_workers, resolve_device


@pytest.fixture
def mock_gpus(monkeypatch):
    monkeypatch.setattr(logging.getLogger("bids_xai"), "propagate", True)
    monkeypatch.setattr("shutil.which", lambda name: name)

    def install(count, error_message=None):
        def create_ones(*_, device):
            if error_message:
                raise RuntimeError(error_message)
            return torch.tensor([1.0])

        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch, "ones", create_ones)

    return install


def test_resolve_device_skips_unusable_gpu(mock_gpus, caplog):
    mock_gpus(1)
    assert resolve_device("auto") == "cuda:0"
    mock_gpus(1, "CUDA error: no kernel image is available\nFor debugging ...")
    assert resolve_device("auto") == "cpu"
    assert "(CUDA error: no kernel image is available). Using the CPU" in caplog.text
    with pytest.raises(UsageError, match="no kernel image"):
        resolve_device("cuda")


def test_resolve_device_adds_local_rank_to_index(mock_gpus, monkeypatch):
    mock_gpus(4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [resolve_device(name) for name in ("auto", "cuda:2")] == ["cuda:1", "cuda:3"]
    with pytest.raises(UsageError, match="needs cuda:4"):
        resolve_device("cuda:3")


@pytest.mark.parametrize(("free_gb", "workers"), [(1, 1), (6, 1), (12, 2), (80, 17)])
def test_gpu_worker_count_uses_free_memory_after_emptying_cache(monkeypatch, free_gb, workers):
    free_bytes = [0]
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: free_bytes.append(free_gb * 2**30))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes[-1], 80 * 2**30))
    assert count_gpu_workers("cuda:0", 2000) == workers


def test_gpu_memory_error_aborts_run_without_failing_scan(monkeypatch, tmp_path, capsys):
    def raise_out_of_memory(settings):
        describe_error(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), "sub-01")

    monkeypatch.setattr(main, "_run_level", raise_out_of_memory)
    assert main.main([str(tmp_path), str(tmp_path / "out"), "participant"]) == 1
    assert "no scan is at fault" in capsys.readouterr().err
