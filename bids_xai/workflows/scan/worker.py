"""The job for one participant: run the steps for each scan, then write the report."""

from dataclasses import replace

from bids_xai.dataset.scans import Scan
from bids_xai.execution.context import Context, JobError, describe_error
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import ParticipantFiles
from bids_xai.outputs.phenotype_sources import update_participant_sources
from bids_xai.outputs.records import Visit
from bids_xai.settings import Settings
from bids_xai.workflows.locks import lock_participant
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.explain import explain_scan
from bids_xai.workflows.scan.job import Outcome, ParticipantJob, PreprocessedScan
from bids_xai.workflows.scan.predict import predict_scan
from bids_xai.workflows.scan.preprocess import run_preprocessing
from bids_xai.workflows.scan.report import write_participant_report
from bids_xai.workflows.scan.segment import describe_rejections, run_segmentation
from bids_xai.workflows.scan.visits import Anchor, collect_visits, find_anchor, get_rank_sort_key
from bids_xai.workflows.scan.volumes import write_volumes


def process_participant(job: ParticipantJob, context: Context) -> Outcome:
    """Run all steps of `job` in `context`, and return its results and messages."""
    settings = context.settings
    outcome = Outcome()
    files = ParticipantFiles(settings.output_dir, job.participant_id)
    messages = list[str]()
    with lock_participant(files):
        update_participant_sources(job.scans, files, settings.bids_dir)
        visits = collect_visits(files, job.scans, settings.bids_dir)
        for raw_scan in sorted(job.scans, key=lambda scan: get_rank_sort_key(scan.phenotype.visit)):
            scan = run_preprocessing(
                raw_scan, job.options.plans[raw_scan.modality], context, settings.output_dir
            )
            if scan.is_usable(settings):
                if first_visit := job.options.first_visit:
                    name = first_visit.scan.name
                    first_visits = collect_visits(files, [first_visit.scan], settings.bids_dir)
                    anchor: Anchor | None = Anchor(name, first_visits[name])
                else:
                    first_visit = _find_first_visit(raw_scan, outcome.scans, visits, settings)
                    anchor = find_anchor(visits, raw_scan.modality)
                scan = replace(scan, anchor=anchor, first_visit=first_visit)
                try:
                    scan = run_segmentation(scan, context) if job.options.segment else scan
                except Exception as error:
                    messages.append(describe_error(error, scan))
                    outcome.errors.append(messages[-1])
                if scan.volumetry and (note := describe_rejections(raw_scan.name, scan.volumetry)):
                    outcome.notes.append(note)
                for model in job.options.models:
                    if model.card.modality == raw_scan.modality:
                        messages += _predict_and_explain(
                            scan, model, outcome, context, compute_maps=job.options.compute_maps
                        )
            else:
                if scan.check.status == "fail":
                    _delete_results(scan)
                is_warning = scan.check.is_excluded_by_protocol
                (outcome.warnings if is_warning else outcome.errors).append(scan.unusable_reason)
            outcome.scans.append(scan)
        inventory = Inventory(settings.output_dir, settings.bids_dir)
        results = inventory.collect_results(job.participant_id, visits)
        for scan_results in results.scans:
            visit = visits.get(scan_results.check.scan)
            write_volumes(scan_results, visit, job.participant_id, settings.output_dir)
        if job.options.write_report:
            outcome.orphaned_files = results.orphaned_files
            # Figures take about a second each, so group level draws them only after an error.
            draw_figures = job.options.compute_maps or bool(outcome.errors)
            write_participant_report(
                results, list(dict.fromkeys(messages)), draw_figures=draw_figures, visits=visits
            )
    return outcome


def _find_first_visit(
    scan: Scan,
    processed_scans: list[PreprocessedScan],
    visits: dict[str, Visit],
    settings: Settings,
) -> PreprocessedScan | None:
    """Return the earliest usable scan before `scan`, or None.

    The result is also None if an earlier visit is not selected in this run, because that visit may
    be the first.
    """
    scans_by_name = {processed.scan.name: processed for processed in processed_scans}
    rank = scan.phenotype.visit
    for scan_name, visit in visits.items():
        is_earlier = visit.modality == scan.modality and get_rank_sort_key(visit.rank) < (rank or 0)
        if is_earlier and (
            scan_name not in scans_by_name or scans_by_name[scan_name].is_usable(settings)
        ):
            return scans_by_name.get(scan_name)
    return None


def _predict_and_explain(
    scan: PreprocessedScan,
    model: SelectedModel,
    outcome: Outcome,
    context: Context,
    *,
    compute_maps: bool,
) -> list[str]:
    """Add the prediction and messages to `outcome`, and return the messages for the report."""
    key = model.card.name, scan.scan.name
    try:
        outcome.scores[key] = keyed_prediction = predict_scan(scan, model, context)
        notes = explain_scan(scan, model, keyed_prediction, context) if compute_maps else []
    except Exception as error:
        outcome.errors.append(message := describe_error(error, scan))
        outcome.scores.setdefault(key, JobError(message))
        return [message]
    outcome.notes += notes
    return notes


def _delete_results(scan: PreprocessedScan) -> None:
    """Delete the results that an earlier run with --include-qc-failures wrote for `scan`."""
    for path in scan.files.list_files():
        if "_model-" in path.name or "_seg-" in path.name:
            path.unlink()
