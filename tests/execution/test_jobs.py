import errno
import multiprocessing
import os
from pathlib import Path

import pytest
from toy_jobs import get_process_id, get_thread_count, run_named_job

from bids_xai.execution.context import JobError
from bids_xai.execution.jobs import WORKER_KILLED_MESSAGE, run_jobs

JOB_NAMES = [f"job{index}" for index in range(25)]


@pytest.mark.parametrize("nprocs", [1, 2])
def test_run_jobs_preserves_order_and_isolates_failures(context, nprocs):
    jobs = ["refuse", *JOB_NAMES, "crash"]
    data_error, *results, unexpected_error = run_jobs(
        run_named_job, jobs, context(nprocs=nprocs), title=""
    )
    assert results == [name.upper() for name in JOB_NAMES]
    assert data_error == JobError("refuse: not a brain")
    assert unexpected_error.message.startswith("crash: unexpected ZeroDivisionError")
    assert not multiprocessing.active_children()


def test_killed_worker_fails_only_job_killed_again_in_isolation(context):
    jobs = ["die", "a", "die-once"]
    results = run_jobs(run_named_job, jobs, context(nprocs=2), title="")
    assert results == [JobError(f"die: {WORKER_KILLED_MESSAGE}"), "A", "DIE-ONCE"]
    assert not multiprocessing.active_children()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("nprocs", [1, 2])
def test_full_disk_aborts_run(context, nprocs):
    with pytest.raises(OSError, match="No space") as exception_info:
        run_jobs(run_named_job, ["fill", *JOB_NAMES], context(nprocs=nprocs), title="")
    assert exception_info.value.errno == errno.ENOSPC
    assert not multiprocessing.active_children()


def test_keyboard_interrupt_in_job_aborts_run(context):
    with pytest.raises(KeyboardInterrupt):
        run_jobs(run_named_job, ["interrupt", "a"], context(nprocs=1), title="")


def test_jobs_run_in_main_process_when_memory_fits_one_worker(context):
    low_memory_context = context(nprocs=8, mem_mb=3000)
    assert set(
        run_jobs(get_process_id, JOB_NAMES, low_memory_context, title="", worker_mb=2000)
    ) == {os.getpid()}


def test_unused_cores_are_allocated_as_threads(context):
    assert run_jobs(get_thread_count, ["a"], context(nprocs=2), title="") == [2]
    assert run_jobs(get_thread_count, ["a"], context(nprocs=1), title="") == [1]


def test_on_result_receives_each_result_once_in_order(context):
    reported_results = []
    run_jobs(
        run_named_job,
        ["a", "refuse", "b"],
        context(nprocs=1),
        title="",
        on_result=reported_results.append,
    )
    assert reported_results == ["A", JobError("refuse: not a brain"), "B"]
