"""Submitting one job for each participant, and collecting the outcomes."""

from collections.abc import Callable, Iterable

from bids_xai.core.modality import MODALITIES, Modality
from bids_xai.dataset.scans import Scan
from bids_xai.execution.context import Context, JobError
from bids_xai.execution.jobs import run_jobs
from bids_xai.outputs.names import ScanFiles
from bids_xai.outputs.records import Check
from bids_xai.workflows.scan.job import JobOptions, Outcome, ParticipantJob, PreprocessedScan

PUBLISHED_MODEL_WORKER_MB = 2400
"""A worker's peak over several 1 mm scans, with the cached activations of its references."""


def process_participants(
    scans: list[Scan],
    options: JobOptions,
    context: Context,
    *,
    title: str,
    extra_participant_ids: Iterable[str] = (),
    on_outcome: Callable[[Outcome], None] | None = None,
) -> dict[str, Outcome]:
    """Run a job for each participant who has one of `scans`.

    Args:
        scans: The scans to process.
        options: What each job computes.
        context: The run's settings and scratch directory.
        title: The label of the progress bar.
        extra_participant_ids: Further participants, whose reports are regenerated.
        on_outcome: Called with each job's outcome as it arrives.

    Returns:
        The outcomes by participant ID.
    """
    scans_by_participant: dict[str, list[Scan]] = {}
    for scan in scans:
        scans_by_participant.setdefault(scan.participant_id, []).append(scan)
    scans_by_participant |= {
        participant_id: []
        for participant_id in extra_participant_ids
        if participant_id not in scans_by_participant
    }
    jobs = [
        ParticipantJob(participant_id, participant_scans, options)
        for participant_id, participant_scans in scans_by_participant.items()
    ]

    def forward_outcome(result: Outcome | JobError) -> None:
        if on_outcome:
            on_outcome(Outcome(errors=[result.message]) if isinstance(result, JobError) else result)

    worker_mb = max(
        (MODALITIES[modality].worker_mb for modality in options.plans), default=Modality.worker_mb
    )
    if any(model.card.published for model in options.models):
        worker_mb = max(worker_mb, PUBLISHED_MODEL_WORKER_MB)
    results = run_jobs(
        _run_participant_job,
        jobs,
        context,
        title=title,
        worker_mb=worker_mb,
        on_result=forward_outcome,
    )
    return {
        job.participant_id: _make_failed_outcome(job, result, context)
        if isinstance(result, JobError)
        else result
        for job, result in zip(jobs, results, strict=True)
    }


def _run_participant_job(job: ParticipantJob, context: Context) -> Outcome:
    # Imported here because only the workers need the steps and their libraries.
    from bids_xai.workflows.scan.worker import process_participant  # noqa: PLC0415

    return process_participant(job, context)


def _make_failed_outcome(job: ParticipantJob, error: JobError, context: Context) -> Outcome:
    """Return the outcome of a job that ended with `error` instead of returning one."""
    outcome = Outcome(errors=[error.message])
    for scan in job.scans:
        preprocessing = job.options.plans[scan.modality].preprocessing
        check = Check(
            status="error", reason=error.message, scan=scan.name, preprocessing=preprocessing
        )
        files = ScanFiles.from_scan(scan, context.settings.output_dir)
        outcome.scans.append(PreprocessedScan(scan, files, check))
        outcome.scores |= {(model.card.name, scan.name): error for model in job.options.models}
    return outcome
