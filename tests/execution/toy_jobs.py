"""Job functions for the tests of `run_jobs`, in a module so that workers can import them."""

import os
import signal
from pathlib import Path

from bids_xai.errors import BadDataError


def run_named_job(job, context):
    """Fail in the way that `job` names; return any other `job` in upper case."""
    if job == "refuse":
        raise BadDataError("refuse: not a brain")
    if job == "crash":
        return 1 / 0
    if job == "fill":
        Path("/dev/full").write_text("no room")
    if job == "interrupt":
        raise KeyboardInterrupt
    if job == "die-once" and not (marker_path := context.scratch / "died").exists():
        marker_path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if job == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return job.upper()


def get_process_id(job, context):
    return os.getpid()


def get_thread_count(job, context):
    return context.threads
