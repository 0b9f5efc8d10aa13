"""Run the participant job on one scan, for the Python API."""

from dataclasses import dataclass, replace
from pathlib import Path

from bids_xai.dataset.derivatives import add_prior_alignments
from bids_xai.errors import BadDataError, SkippedScanError, UsageError
from bids_xai.execution.context import Context
from bids_xai.outputs.description import prepare_output
from bids_xai.outputs.records import Prediction
from bids_xai.settings import Settings
from bids_xai.workflows.planning.explainers import choose_explainers, uses_references
from bids_xai.workflows.planning.models import (
    SelectedModel,
    attach_healthy_references,
    fetch_weights,
    find_models,
)
from bids_xai.workflows.planning.preprocessing import ScanPlan, plan_preprocessing
from bids_xai.workflows.planning.space import claim_space
from bids_xai.workflows.scan.dispatch import process_participants
from bids_xai.workflows.scan.job import JobOptions, KeyedPrediction, PreprocessedScan, ScanRequest


@dataclass(frozen=True)
class ScanOutcome:
    """The results of one scan. Its images and tables are at the paths of `scan.files`."""

    scan: PreprocessedScan
    prediction: Prediction | None
    """None if there is no model, or if the scan is not usable."""
    notes: list[str]


def process_scan(request: ScanRequest, settings: Settings, scratch_directory: Path) -> ScanOutcome:
    """Run the steps of `request` that are not up to date in `settings.output_dir`.

    Args:
        request: The scan, and the optional steps to run.
        settings: The options, which select the model and the explainers.
        scratch_directory: The directory for temporary files.

    Raises:
        UserError: If `settings` do not apply to the scan, or a step fails. A failed QC is a result.
    """
    [scan] = add_prior_alignments([request.scan], settings)
    models = _select_model(scan.modality, settings)
    plan = plan_preprocessing(scan.modality, models, settings)
    if request.first_visit:
        _require_matching_first_visit(request.first_visit, plan)
    prepare_output(settings.output_dir, source=settings.bids_dir)
    claim_space([plan.preprocessing.space], models, settings)
    options = JobOptions(
        plans={scan.modality: plan},
        models=[_fetch_model_files(model, settings) for model in models],
        segment=request.segment,
        compute_maps=True,
        write_report=request.write_report,
        first_visit=request.first_visit,
    )
    outcomes = process_participants(
        [scan], options, Context(settings, scratch_directory), title=scan.name
    )
    outcome = outcomes[scan.participant_id]
    [result] = outcome.scans
    if not result.check.has_images:
        error_class = SkippedScanError if result.check.status == "skipped" else BadDataError
        raise error_class(result.check.reason)
    if outcome.errors and result.is_usable(settings):
        raise BadDataError(" ".join(outcome.errors))
    score = next(iter(outcome.scores.values()), None)
    prediction = score.prediction if isinstance(score, KeyedPrediction) else None
    return ScanOutcome(result, prediction, outcome.notes)


def _select_model(modality: str, settings: Settings) -> list[SelectedModel]:
    """Return the one model that `settings` select for `modality`, or an empty list."""
    models = find_models(replace(settings, modality=(modality,)))
    applicable = [model for model in models if model.card.modality == modality]
    if settings.model and models and all(model.is_default for model in applicable):
        raise UsageError(
            f"model={str(settings.model)!r} takes {models[0].card.modality} scans, and this is a "
            f"{modality} scan. Choose another model."
        )
    if len(applicable) > 1:
        directories = ", ".join(str(model.directory) for model in applicable)
        raise UsageError(
            f"Several models take {modality} scans. Set model to one of {directories}."
        )
    return applicable


def _require_matching_first_visit(first_visit: PreprocessedScan, plan: ScanPlan) -> None:
    """Raise `UsageError` unless `first_visit` has the template and the model input of `plan`."""
    space = plan.preprocessing.space
    if first_visit.space != space or not first_visit.inputs.keys() >= set(plan.extra_inputs):
        raise UsageError(
            f"first_visit must be analysed with this scan's model, in the template {space}."
        )


def _fetch_model_files(model: SelectedModel, settings: Settings) -> SelectedModel:
    """Download what `model` needs. Unlike in a cohort's run, a failed download raises."""
    needs_references = uses_references(choose_explainers(model.card, settings))
    fetch_weights(model)
    return attach_healthy_references(model) if needs_references else model
