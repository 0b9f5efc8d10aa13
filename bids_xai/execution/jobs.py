"""Run a function over many scans or participants, isolating the failure of each job."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from bids_xai.core.modality import Modality
from bids_xai.errors import UserError
from bids_xai.execution.context import Context, JobError
from bids_xai.execution.devices import count_gpu_workers, get_core_count, get_memory_limit_mb
from bids_xai.execution.job_files import JobFile, OnFinished
from bids_xai.execution.plugin_file import Plugin, read_plugin
from bids_xai.files import remove_path

MAX_THREADS = 5
WORKER_KILLED_MESSAGE = "its worker was killed. Allow more memory, and on a cluster more time."
logger = logging.getLogger(__name__)


def run_jobs[Job, Result](
    function: Callable[[Job, Context], Result],
    jobs: Sequence[Job],
    context: Context,
    *,
    title: str,
    worker_mb: float = Modality.worker_mb,
    on_result: Callable[[Result | JobError], None] | None = None,
) -> list[Result | JobError]:
    """Call `function(job, context)` for each job, in local workers or on a cluster.

    Args:
        function: The function to call, which must be importable by name.
        jobs: The first argument of each call.
        context: The run's settings and scratch directory.
        title: The label of the progress bar.
        worker_mb: The memory that one worker needs.
        on_result: Called once with each result, as soon as it is available.

    Returns:
        The results in the order of `jobs`. A failed job gives a `JobError`, whose message names
        `str(job)`.
    """
    if not jobs:
        return []
    plugin_path = context.settings.use_plugin
    plugin = read_plugin(plugin_path) if plugin_path else Plugin()
    worker_count, thread_count = _allocate_cores(len(jobs), plugin, context, worker_mb)
    jobs_directory = Path(tempfile.mkdtemp(prefix="jobs-", dir=context.scratch))
    jobs_by_file = {JobFile(jobs_directory / str(index)): job for index, job in enumerate(jobs)}
    # A cluster node may have other devices than this host, so it resolves its own.
    settings = context.settings
    settings = settings if plugin.is_cluster else replace(settings, device=context.device)
    for job_file, job in jobs_by_file.items():
        job_file.write(function, job, replace(context, settings=settings, threads=thread_count))
    results: dict[JobFile, Result | JobError] = {}
    is_redirected = not sys.stderr.isatty()  # Write at most one line per minute to a log file.
    progress_bar = tqdm(
        total=len(jobs), desc=title, unit="job", mininterval=60 if is_redirected else 0.1
    )

    def collect_result(job_file: JobFile) -> None:
        if job_file not in results and job_file.is_finished:
            results[job_file] = job_file.read_result()
            progress_bar.update()
            if on_result:
                on_result(results[job_file])

    def run_job_files(job_files: list[JobFile], *, isolate: bool) -> None:
        if plugin.is_cluster:
            # Imported here because it imports nipype, which a local run does not need.
            from bids_xai.execution.cluster import run_on_cluster  # noqa: PLC0415

            run_on_cluster(
                job_files,
                plugin,
                scratch=context.scratch,
                isolate=isolate,
                on_finished=collect_result,
            )
        elif isolate or worker_count > 1:
            for group in [[job_file] for job_file in job_files] if isolate else [job_files]:
                run_in_pool(
                    group, workers=min(worker_count, len(group)), on_finished=collect_result
                )
        else:
            for job_file in job_files:
                job_file.run()
                collect_result(job_file)

    with progress_bar:
        pending = list(jobs_by_file)
        while pending:
            run_job_files(pending, isolate=False)
            if not any(job_file.is_started for job_file in pending):
                raise UserError("The workers did not start. Check --use-plugin and free memory.")
            # Rerun each interrupted job in isolation, to find the one that kills its worker.
            if interrupted := [
                file for file in pending if file.is_started and not file.is_finished
            ]:
                run_job_files(interrupted, isolate=True)
            for job_file in (file for file in pending if file.is_started):
                if not job_file.is_finished:
                    job_file.write_result(
                        JobError(f"{jobs_by_file[job_file]}: {WORKER_KILLED_MESSAGE}")
                    )
                collect_result(job_file)
            pending = [job_file for job_file in pending if job_file not in results]
    remove_path(jobs_directory)
    return [results[job_file] for job_file in jobs_by_file]


def _allocate_cores(
    job_count: int, plugin: Plugin, context: Context, worker_mb: float
) -> tuple[int, int]:
    """Return the worker count and the thread count per worker."""
    if plugin.is_cluster or plugin.name == "Linear":
        return 1, 1
    core_count = plugin.arguments.get("n_procs") or get_core_count(context.settings)
    # Each thread loads its own scan, so it also needs `worker_mb` of memory.
    core_count = max(1, min(core_count, int(get_memory_limit_mb(context.settings) // worker_mb)))
    if context.device != "cpu":
        return min(core_count, job_count, count_gpu_workers(context.device, worker_mb)), 1
    worker_count = min(core_count, job_count)
    return worker_count, min(core_count // worker_count, MAX_THREADS)


def run_in_pool(job_files: list[JobFile], *, workers: int, on_finished: OnFinished) -> None:
    """Run `job_files` in `workers` processes, and call `on_finished` with each as it completes.

    If a worker is killed, the remaining jobs stay unfinished.
    """
    existing_children = set(multiprocessing.active_children())
    # Forking is unsafe once torch has used CUDA or its own threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _initialize_worker)
    try:
        futures = {pool.submit(job_file.run): job_file for job_file in job_files}
        for future in as_completed(futures):
            future.result()
            on_finished(futures[future])
    except BrokenProcessPool:
        logger.warning("A worker was killed, perhaps for lack of memory.")
    finally:
        for worker in set(multiprocessing.active_children()) - existing_children:
            worker.kill()
        pool.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    """Ignore Ctrl-C, which the main process handles, and exit when that process ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # tqdm's default lock is a semaphore, which a killed worker would leak.
    tqdm.set_lock(threading.RLock())

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
