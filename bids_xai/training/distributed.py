"""Data-parallel training on the processes that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

PROCESS_GROUP_TIMEOUT = timedelta(days=2)
"""The other processes wait while rank 0 preprocesses a whole cohort."""


@contextmanager
def join_process_group(device: str) -> Iterator[None]:
    """Join torchrun's process group, with this process on `device`. A no-op outside torchrun."""
    if "WORLD_SIZE" not in os.environ or "LOCAL_RANK" not in os.environ:
        yield
        return
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=PROCESS_GROUP_TIMEOUT
    )
    try:
        yield
    finally:
        distributed.destroy_process_group()


def get_rank() -> int:
    """Return this process's rank, or 0 outside torchrun."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes, or 1 outside torchrun."""
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_main() -> bool:
    """Return whether this process has rank 0."""
    return get_rank() == 0


def sum_across_processes(values: torch.Tensor) -> torch.Tensor:
    """Sum `values` over all processes in place, and return them."""
    if get_world_size() > 1:
        distributed.all_reduce(values)
    return values


def wait_for_all() -> None:
    """Block until every process has called this function."""
    sum_across_processes(torch.zeros(1))


def broadcast_buffers(module: torch.nn.Module) -> None:
    """Copy rank 0's buffers of `module` (batch-normalisation statistics) to every process."""
    if get_world_size() > 1:
        for buffer in module.buffers():
            distributed.broadcast(buffer, src=0)
