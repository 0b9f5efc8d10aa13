"""Measurement and output functions shared by the benchmarks.

The manual's CPU seconds were measured on one thread with another job on the second core, and its
wall seconds on the idle machine.
"""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

COMMAND = (sys.executable, "-m", "bids_xai")


def get_data_directory() -> Path:
    """Return `BIDS_XAI_TEST_DATA`, and point `TEMPLATEFLOW_HOME` to its templates."""
    if "BIDS_XAI_TEST_DATA" not in os.environ:
        raise SystemExit("Set BIDS_XAI_TEST_DATA to the directory of real scans.")
    directory = Path(os.environ["BIDS_XAI_TEST_DATA"]).resolve()
    os.environ["TEMPLATEFLOW_HOME"] = str(directory / "templateflow")
    return directory


def restart_single_threaded() -> None:
    """Re-execute this script with one thread and huge pages; torch reads both on import."""
    required_variables = {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1"}
    if not required_variables.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | required_variables)


def _read_cpu_clock() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_cpu_seconds(job: Callable[[], object]) -> float:
    """Return the CPU time of one call of `job`, including its child processes."""
    start = _read_cpu_clock()
    job()
    return _read_cpu_clock() - start


def measure_wall_seconds(job: Callable[[], object], device: str) -> float:
    """Return the wall time of one call of `job`, including the work that it queues on `device`."""
    import torch

    def read_clock() -> float:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = read_clock()
    job()
    return read_clock() - start


def describe_device(device: str) -> str:
    """Return the model name of `device` and torch's version."""
    import torch

    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else "CPU"
    return f"{name}, torch {torch.__version__}"


def get_peak_memory_mb() -> float:
    """Return this process's peak resident memory. Run each job in a separate process."""
    # Unlike ru_maxrss, VmHWM does not inherit the parent's peak.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
