"""Run jobs on a cluster through nipype, with one node for each batch of jobs.

The derivatives' cache keys determine what is stale, so nipype's cache is not kept.
"""

import argparse
import itertools
import logging
import math
import os
import re
import shlex
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from nipype import Node, Workflow
from nipype.interfaces.base import BaseInterfaceInputSpec, SimpleInterface, TraitedSpec, traits
from nipype.pipeline import plugins

from bids_xai.errors import UsageError, UserError, is_gpu_memory_error, is_write_error
from bids_xai.execution.job_files import JobFile, OnFinished
from bids_xai.execution.plugin_file import Plugin

logger = logging.getLogger(__name__)

MAX_JOBS_PER_BATCH = 20
MAX_QUEUED_JOBS = 50
MAX_START_FAILURES = 3
CLUSTER_POLL_S = 5
RESULT_DELAY_S = 15
"""How long a job's files may take to appear on a shared file system after the job ends."""
BUSY_PATTERN = re.compile(
    "timed out|unable to contact|temporarily|try again|retry|connection", re.I
)
"""Matches squeue's error output when the controller is overloaded or restarting."""
BUSY_TIMEOUT_S = 1800
ERROR_TIMEOUT_S = 30
SQUEUE_TIMEOUT_S = 120
DIRECTIVE = "#SBATCH"


class BatchInputs(BaseInterfaceInputSpec):
    job_paths = traits.List(traits.Str())


class Batch(SimpleInterface):
    """A nipype interface that runs the job files in `job_paths` sequentially."""

    input_spec = BatchInputs
    output_spec = TraitedSpec

    def _run_interface(self, runtime: Any) -> Any:
        for path in self.inputs.job_paths:
            JobFile(Path(path)).run()
        return runtime


class Slurm(plugins.SLURMPlugin):
    """A Slurm plugin that calls squeue once per poll, and cancels pending jobs on exit."""

    _queued_job_ids: frozenset[str] = frozenset()
    _queue_expiry_time = -math.inf
    _first_failure_time: float | None = None
    _fatal_error: str | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._cluster = find_cluster(self._sbatch_args or "", self._template)

    def _get_cluster_options(self) -> list[str]:
        return [f"--clusters={self._cluster}"] if self._cluster else []

    def _submit_job(self, node: Node, updatehash: bool = False) -> int:
        self._queue_expiry_time = -math.inf
        try:
            return super()._submit_job(node, updatehash)
        # nipype discards sbatch's stderr, then fails to parse a job ID.
        except IndexError as error:
            test_command = f"sbatch --test-only {self._sbatch_args or ''}"
            process = subprocess.run(
                test_command, shell=True, input=self._template, capture_output=True, text=True
            )
            raise UsageError(
                f"Slurm refused a job. Check the file of --use-plugin.\n{process.stderr.strip()}"
            ) from error

    def _is_pending(self, taskid: int) -> bool:
        if time.monotonic() > self._queue_expiry_time:
            self._queued_job_ids = self._read_queue()
            self._queue_expiry_time = time.monotonic() + CLUSTER_POLL_S / 2
        return str(taskid) in self._queued_job_ids

    def _read_queue(self) -> frozenset[str]:
        # Older Slurm has no --me.
        command = ["squeue", f"--user={os.getuid()}", "--all", "--noheader", "--format=%i"]
        command += self._get_cluster_options()
        try:
            process = subprocess.run(
                command, capture_output=True, text=True, timeout=SQUEUE_TIMEOUT_S
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self._record_failure(str(error))
        else:
            if not process.returncode:
                self._first_failure_time = None
                # With --clusters, squeue prints a "CLUSTER: name" line despite --noheader.
                lines = (line.strip() for line in process.stdout.splitlines())
                return frozenset(line for line in lines if not line.startswith("CLUSTER:"))
            self._record_failure(process.stderr.strip() or f"exit code {process.returncode}")
        # If squeue fails, assume that all jobs are still pending.
        return frozenset(map(str, self._pending))

    def _record_failure(self, cause: str) -> None:
        """Set `_fatal_error` to `cause` once squeue has been failing for the whole timeout."""
        timeout_s = BUSY_TIMEOUT_S if BUSY_PATTERN.search(cause) else ERROR_TIMEOUT_S
        if self._first_failure_time is None:
            self._first_failure_time = time.monotonic()
            logger.warning("squeue failed (%s). Trying again for up to %d s.", cause, timeout_s)
        if time.monotonic() - self._first_failure_time >= timeout_s:
            self._fatal_error = cause

    def _send_procs_to_workers(self, updatehash: bool = False, graph: Any = None) -> None:
        """Raise `_fatal_error` here; nipype treats an error in `_is_pending` as a crashed job."""
        if self._fatal_error:
            raise UserError(
                f"squeue keeps failing ({self._fatal_error}), so the jobs cannot be monitored and "
                "are cancelled. Fix squeue on this host, or use a job array; finished work is kept."
            )
        super()._send_procs_to_workers(updatehash, graph)

    def run(self, graph: Any, config: Any, updatehash: bool = False) -> None:
        try:
            super().run(graph, config, updatehash)
        finally:
            if self._pending:
                command = ["scancel", *self._get_cluster_options(), *map(str, self._pending)]
                subprocess.run(command, capture_output=True)


def run_on_cluster(
    job_files: list[JobFile],
    plugin: Plugin,
    *,
    scratch: Path,
    isolate: bool,
    on_finished: OnFinished,
) -> None:
    """Submit jobs in batches and wait for them. A killed job leaves its batch unfinished.

    Args:
        job_files: The jobs to run.
        plugin: The nipype plugin's name and arguments.
        scratch: A directory that all nodes share.
        isolate: Submit each job as a separate batch.
        on_finished: Called with each job file of a batch when that batch ends.
    """
    base_directory = Path(tempfile.mkdtemp(prefix="nipype-", dir=scratch))
    # nipype passes this path to a shell unquoted.
    if not re.fullmatch(r"[\w@+=:,./-]+", str(base_directory)):
        raise UsageError(
            f"{scratch.parent}: the {plugin.name} plugin cannot work in a path with spaces or "
            "other special characters. Give --work-dir another directory that all nodes share."
        )
    failure_counter = itertools.count(1)

    def handle_status(node: Node, status: str) -> None:
        if status == "end":
            for path in node.inputs.job_paths:
                on_finished(JobFile(Path(path)))
        is_at_failure_limit = status == "exception" and next(failure_counter) == MAX_START_FAILURES
        if is_at_failure_limit and not any(job_file.is_started for job_file in job_files):
            raise RuntimeError("No job could start.")  # The remaining jobs would also fail.

    arguments = {"max_jobs": MAX_QUEUED_JOBS} | plugin.arguments
    batch_size = (
        1 if isolate else min(MAX_JOBS_PER_BATCH, math.ceil(len(job_files) / arguments["max_jobs"]))
    )
    plugin_class = Slurm if plugin.name == "SLURM" else getattr(plugins, f"{plugin.name}Plugin")
    runner = plugin_class(plugin_args=arguments | {"status_callback": handle_status})
    # nipype's crash reporter raises an exception for a killed job.
    runner._report_crash = lambda node, result=None: None
    try:
        _build_workflow(job_files, batch_size, base_directory).run(runner)
    except RuntimeError as error:
        _raise_if_fatal("".join(map(str, runner._run_errors)))
        # Log the scheduler's output (e.g. a time limit) before the scratch directory is deleted.
        logs = (
            path.read_text(errors="replace")
            for path in sorted(base_directory.glob("*/batch/*.out"))
        )
        log_tail = "".join(logs)[-1000:].strip() or str(error.__cause__ or error)[-500:]
        logger.warning("Cluster jobs ended early:\n%s", log_tail)


def _build_workflow(job_files: list[JobFile], batch_size: int, base_directory: Path) -> Workflow:
    workflow = Workflow("bids_xai", base_dir=str(base_directory))
    workflow.config["execution"] = {
        "check_version": False,
        "crashdump_dir": str(base_directory),
        "crashfile_format": "txt",
        "create_report": False,
        "job_finished_timeout": RESULT_DELAY_S,
        "poll_sleep_duration": CLUSTER_POLL_S,
    }
    paths = [str(job_file.path) for job_file in job_files]
    workflow.add_nodes(
        [
            Node(Batch(job_paths=paths[start : start + batch_size]), name=f"batch{start:06d}")
            for start in range(0, len(paths), batch_size)
        ]
    )
    return workflow


def _raise_if_fatal(error_text: str) -> None:
    """Re-raise Ctrl-C, a GPU memory error or a write error from nipype's `error_text`."""
    if "KeyboardInterrupt" in error_text:
        raise KeyboardInterrupt
    if is_gpu_memory_error(memory_error := RuntimeError(error_text)):
        raise memory_error
    for error_number, filename in re.findall(r"\[Errno (\d+)\][^:\n]*(?:: '(.*?)')?", error_text):
        if is_write_error(
            cause := OSError(int(error_number), os.strerror(int(error_number)), filename or None)
        ):
            raise cause


def find_cluster(sbatch_args: str, template: str) -> str | None:
    """Return the cluster that sbatch's `--clusters` (`-M`) selects, or None for the local one.

    Args:
        sbatch_args: The command-line options, which override the environment.
        template: The batch script's header, whose directives the environment overrides.

    Raises:
        UsageError: If it names several clusters, whose job ids would not be unique.
    """
    directives = [
        line.removeprefix(DIRECTIVE) for line in template.splitlines() if line.startswith(DIRECTIVE)
    ]
    cluster = (
        _parse_clusters(os.path.expandvars(sbatch_args))  # nipype runs sbatch through a shell.
        or os.environ.get("SLURM_CLUSTERS")
        or os.environ.get("SBATCH_CLUSTERS")
        or _parse_clusters("\n".join(directives))
    )
    if cluster and ("," in cluster or cluster == "all"):
        raise UsageError(
            f"Slurm's --clusters is {cluster!r}, and jobs can be tracked on one cluster only. "
            "Name one in `sbatch_args` in the file of --use-plugin."
        )
    return cluster


def _parse_clusters(options: str) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-M", "--clusters", "--cluster")
    try:
        arguments, _ = parser.parse_known_args(shlex.split(options, comments=True))
    except (ValueError, argparse.ArgumentError) as error:
        raise UsageError(
            f"Cannot parse the sbatch options {options!r}: {error}. Check the file of --use-plugin."
        ) from error
    return arguments.clusters
