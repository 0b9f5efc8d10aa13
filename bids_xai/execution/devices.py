"""Determine the cores, memory and GPUs that a run may use."""

import ctypes
import gc
import logging
import os
import platform
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import joblib

from bids_xai.errors import UsageError
from bids_xai.settings import Settings

logger = logging.getLogger(__name__)

GPU_MEMORY_FACTOR = 2
"""GPU memory over host memory for one worker: room for cuDNN's workspace and torch's cache."""
CUDA_CONTEXT_MB = 600
"""The GPU memory that each process uses before it allocates any tensor."""
CGROUP_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
"""The parameters of glibc's `mallopt`."""
RETAINED_BYTES = 2**30


def resolve_device(device: str) -> str:
    """Resolve the --device option.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N". Under torchrun, LOCAL_RANK is added to N.

    Returns:
        "cpu", or "cuda:N" for a GPU on which the installed torch can compute.

    Raises:
        UsageError: If the requested GPU is missing or unusable.
    """
    # Without nvidia-smi there is no GPU, so skip the slow import of torch.
    if device == "cpu" or (device == "auto" and not shutil.which("nvidia-smi")):
        return "cpu"
    import torch  # noqa: PLC0415

    device_count = torch.cuda.device_count()
    if device == "auto" and not device_count:
        return "cpu"
    index = int(device.partition(":")[2] or 0) + int(os.environ.get("LOCAL_RANK", 0))
    if index >= device_count:
        raise UsageError(
            f"--device {device} needs cuda:{index}, and torch {torch.__version__} sees "
            f"{device_count} CUDA devices. Pass --device cpu, or install a CUDA build of torch on "
            "a machine with a GPU. Under torchrun, each process needs a GPU of its own."
        )
    try:
        # `device_count` includes GPUs that the driver or this build's kernels do not support.
        (torch.ones(1, device=f"cuda:{index}") + 1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = " ".join(str(error).strip().splitlines()[:1])
        message = f"torch {torch.__version__} cannot compute on cuda:{index} ({cause})."
        advice = "Install a build of torch that suits this GPU and its driver"
        # Under torchrun, a process that fell back to the CPU would block the others.
        if device != "auto" or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UsageError(f"{message} {advice}, or pass --device cpu.") from error
        logger.warning("%s Using the CPU. %s.", message, advice)
        return "cpu"
    return f"cuda:{index}"


def count_gpu_workers(device: str, worker_mb: float) -> int:
    """Return how many workers of `worker_mb` fit in the free memory of `device`; at least 1.

    A worker uses the GPU for only a part of each scan, so there is no other limit than memory.
    """
    import torch  # noqa: PLC0415

    # Release the memory that torch's allocator still caches after training.
    gc.collect()
    torch.cuda.empty_cache()
    free_mb = torch.cuda.mem_get_info(device)[0] / 2**20
    return max(1, int(free_mb // (GPU_MEMORY_FACTOR * worker_mb + CUDA_CONTEXT_MB)))


def retain_freed_memory() -> None:
    """Make glibc reuse large blocks in this process, and not return each to the kernel.

    A job allocates and frees thousands of volumes. Each new mapping costs a page fault and a
    clearing for every page, which is about 6% of the time of a scan.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter in (M_MMAP_THRESHOLD, M_TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, RETAINED_BYTES)


def get_core_count(settings: Settings) -> int:
    """Return `settings.nprocs`, or else the number of cores available to this process."""
    if settings.nprocs:
        return settings.nprocs
    # joblib accounts for CPU affinity and container quotas.
    return min(joblib.cpu_count(), _get_slurm_limit("CPUS_ON_NODE") or sys.maxsize)


def _get_slurm_limit(name: str) -> int:
    """Return the variable `SLURM_<name>`, or 0 if unset. Not every cluster enforces its limits."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def get_memory_limit_mb(settings: Settings) -> float:
    """Return `settings.mem_mb`, or else the lowest of the physical, Slurm and cgroup limits."""
    if settings.mem_mb:
        return settings.mem_mb
    limits_mb = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**20]
    per_cpu_total_mb = _get_slurm_limit("MEM_PER_CPU") * _get_slurm_limit("CPUS_ON_NODE")
    limits_mb += filter(None, (_get_slurm_limit("MEM_PER_NODE"), per_cpu_total_mb))
    for name in CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits_mb.append(int(Path("/sys/fs/cgroup", name).read_text()) / 2**20)
    return min(limits_mb)
