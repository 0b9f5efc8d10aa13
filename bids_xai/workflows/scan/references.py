"""Select the reference scans for the Swap Test of one scan."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
import torch

from bids_xai.core.task import BinaryTask
from bids_xai.evaluation.duplicate_detection import find_closest_match
from bids_xai.execution.context import Context
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.references import choose_references
from bids_xai.files import compute_digest
from bids_xai.models.healthy_heads import HealthyGroup, choose_healthy_group
from bids_xai.outputs.records import Prediction
from bids_xai.outputs.references import ReferenceDirectory
from bids_xai.outputs.tables import read_output_table
from bids_xai.settings import Settings
from bids_xai.space.nifti import read_derivative, to_channels_first
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.healthy_references import preprocess_healthy_references
from bids_xai.workflows.scan.job import PreprocessedScan
from bids_xai.workflows.scan.model_cache import get_cached_model
from bids_xai.workflows.scan.training_membership import find_cohort_member, get_scan_signature

HEALTHY = "healthy"


@dataclass(frozen=True)
class ReferenceSample:
    """The references selected for one scan."""

    references: list[Reference]
    kind: str
    """For the user's cohort "given", "training" or "evaluation"; otherwise "healthy"."""
    class_name: str
    names: list[str]
    healthy_group: HealthyGroup | None = None
    """The group of the references, if `kind` is "healthy"."""
    is_whole_group: bool = False
    """Whether they are all heads of that group, except one that is the scan itself."""


def sample_references(
    scan: PreprocessedScan, prediction: Prediction, model: SelectedModel, context: Context
) -> ReferenceSample:
    """Sample references of the class that was not predicted, else public healthy references.

    The two classes are those of the task's `contrast`. For a regression task, any participant of
    the user's cohort is eligible. All scans of a participant with several scans get the same
    references, from the negative class, so that their heatmaps are comparable.

    Args:
        scan: The scan to explain.
        prediction: The model's prediction for `scan`.
        model: The model, with its reference directories.
        context: The run's settings and device.

    Returns:
        The sample, whose `references` is empty if none are available.
    """
    settings = context.settings
    task = model.card.task
    label = task.choose_reference_label(None if scan.anchor else prediction.prediction)
    match_target = scan.anchor.visit if scan.anchor else scan.scan.phenotype
    rows = pd.DataFrame()
    kind = HEALTHY
    class_name = task.classes[label] if task.classes else ""
    if directory := model.references:
        rows = _list_cohort_references(scan, directory, label, prediction.fold)
        kind = "given" if settings.references else directory.info.kind
    healthy_group = _find_healthy_group(scan, model) if rows.empty else None
    if healthy_group:
        rows = _list_healthy_references(scan, model, healthy_group, context)
        kind = HEALTHY
        class_name = BinaryTask().negative
    if rows.empty:
        return ReferenceSample([], kind, class_name, [])
    is_whole_group = healthy_group is not None and settings.n_references >= len(rows)
    rows = choose_references(
        rows,
        **match_target.covariates,
        site=match_target.site,
        count=settings.n_references,
        matched=settings.reference_draw == "matched",
        seed=derive_reference_seed(scan, settings),
    )
    if kind == HEALTHY:
        # A fixed order pairs each fold with the same reference, whose activations are cached.
        rows = rows.sort_index()
    predictor = get_cached_model(model, context.device).predictor
    references = []
    for row in rows.itertuples():
        image = torch.from_numpy(to_channels_first(read_derivative(row.path)))
        covariates = torch.tensor([row.age, row.sex], dtype=torch.float32)
        references.append(
            Reference(row.key, predictor.scale_image(image, prediction.fold), covariates)
        )
    return ReferenceSample(
        references, kind, class_name, list(rows.participant_id), healthy_group, is_whole_group
    )


def describe_missing_references(model: SelectedModel, sample: ReferenceSample) -> str:
    """Return the message that explains why `sample` has no references for `model`."""
    prefix = f"No Swap Test with the model {model.card.name}: it needs references, and "
    if model.references:
        return prefix + (
            f"the model got no {sample.class_name} scan of its cohort right. Train it for longer, "
            "or with the default recipe."
        )
    return prefix + (
        "none are at hand. Pass the model's private directory with --references, or run "
        "`group --model` on a labelled cohort with this output directory."
    )


def compute_reference_digest(
    scan: PreprocessedScan, model: SelectedModel, settings: Settings
) -> str:
    """Hash what in `model` and `settings` determines which references are sampled for `scan`."""
    cohort_digest = model.references.digest if model.references else None
    healthy_group = _find_healthy_group(scan, model)
    healthy_checksums = dict(healthy_group.files.checksums) if healthy_group else None
    sampling_options = settings.n_references, settings.reference_draw, settings.random_seed
    return compute_digest(
        cohort_digest, healthy_checksums, bool(settings.references), sampling_options
    )


def derive_reference_seed(scan: PreprocessedScan, settings: Settings) -> int:
    """Return a per-participant seed, so that results do not depend on who else is in the run."""
    return int(compute_digest(settings.random_seed, (scan.anchor or scan.scan).name)[:8], 16)


def _find_healthy_group(scan: PreprocessedScan, model: SelectedModel) -> HealthyGroup | None:
    """Return the group for the participant's age at the first visit; None if `model` has none."""
    age = (scan.anchor.visit if scan.anchor else scan.scan.phenotype).age
    return choose_healthy_group(model.healthy_groups, age) if model.healthy_groups else None


def _list_cohort_references(
    scan: PreprocessedScan, directory: ReferenceDirectory, label: int, fold: int | None
) -> pd.DataFrame:
    """Return the reference rows for `label` and `fold`, without the participant of `scan`."""
    rows = _read_reference_table(directory)
    rows = rows[rows.label == label]
    if fold is not None and directory.info.kind == "training":
        rows = rows[rows.fold == fold]
    member = find_cohort_member(scan, directory)
    return rows[rows.participant_id != member.participant_id] if member else rows


@lru_cache(maxsize=8)
def _read_reference_table(directory: ReferenceDirectory) -> pd.DataFrame:
    rows = read_output_table(directory.get_table_path("references"))
    if "label" not in rows:  # Format 1 has no `label` column.
        rows["label"] = rows.diagnosis.map(BinaryTask().get_label)
    return rows.assign(
        path=rows.file.map(directory.get_image_path),
        key=[directory.digest + file_name for file_name in rows.file],
    )


def _list_healthy_references(
    scan: PreprocessedScan, model: SelectedModel, group: HealthyGroup, context: Context
) -> pd.DataFrame:
    """Return a row for each head of `group`, except one with the same anatomy as `scan`."""
    spec = model.card.input
    reference_scans = preprocess_healthy_references(group, scan.check.preprocessing, spec, context)
    duplicate_index = find_closest_match(
        get_scan_signature(scan),
        np.stack([get_scan_signature(reference) for reference in reference_scans]),
    )
    return pd.DataFrame(
        {"participant_id": reference.scan.participant_id, **reference.scan.phenotype.covariates}
        | vars(reference.inputs[spec])
        for index, reference in enumerate(reference_scans)
        if index != duplicate_index
    )
