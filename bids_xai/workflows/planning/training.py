"""Select the models that a group-level run trains, and detect those that are up to date."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bids_xai.core.modality import MODALITIES
from bids_xai.core.task import BinaryTask, Task
from bids_xai.dataset.scans import Phenotype, Scan
from bids_xai.errors import BadDataError, CannotWriteError, UsageError, UserError
from bids_xai.files import compute_digest, compute_file_digest
from bids_xai.models.card import (
    ModelCard,
    TrainingInputs,
    read_card,
    write_card,
    write_private_notice,
)
from bids_xai.outputs.names import GroupFiles
from bids_xai.settings import Settings
from bids_xai.workflows.planning.models import SelectedModel, open_model
from bids_xai.workflows.planning.preprocessing import ScanPlan

DATA_CHANGES = {
    "scans": "the labelled scans (added, removed or altered)",
    "phenotypes": "the diagnoses, ages or sexes",
    "split": "the split file",
}


@dataclass(frozen=True)
class Candidate:
    """A model to train."""

    name: str
    architecture: str
    channels: int | None = None
    """The size of the random channel subset, for the channel-count experiment."""
    source: SelectedModel | None = None
    """The model to fine-tune."""


def select_training_modalities(settings: Settings, available_modalities: list[str]) -> list[str]:
    """Select the modalities to train models for.

    Args:
        settings: If it sets `architecture` but not `modality`, the architectures' modalities are
            selected.
        available_modalities: The modalities of the selected scans.

    Returns:
        The selected modalities; by default `available_modalities`.
    """
    requested_modalities = [
        modality
        for modality in MODALITIES
        if set(MODALITIES[modality].architectures) & set(settings.architecture)
    ]
    if missing_modalities := [
        modality for modality in requested_modalities if modality not in available_modalities
    ]:
        raise UsageError(
            f"--architecture names a network for {missing_modalities[0]}, and no such scan is "
            "selected."
        )
    return (
        requested_modalities
        if requested_modalities and not settings.modality
        else available_modalities
    )


def get_fold_count(modality: str, settings: Settings) -> int:
    """Return `settings.folds`, or the recipe's default fold count for `modality`."""
    return settings.folds or (MODALITIES[modality].paper_folds if settings.recipe == "paper" else 1)


def plan_candidates(
    modalities: list[str], settings: Settings, source: SelectedModel | None = None
) -> dict[str, list[Candidate]]:
    """List the models to train.

    Args:
        modalities: The modalities to train models for.
        settings: Provides the architectures, channel counts and model name.
        source: The model to fine-tune, or None to train from scratch.

    Returns:
        The candidates by modality.
    """
    if source:
        card = source.card
        name = settings.model_name or f"{source.card.name[:59]}tuned"
        if GroupFiles(settings.output_dir, name).model_dir == source.directory:
            raise UsageError(
                f"{source.directory} cannot replace itself. Give another --model-name."
            )
        return {card.modality: [Candidate(name, card.network.architecture, source=source)]}
    architectures = {}
    for modality in modalities:
        available = MODALITIES[modality].architectures
        architectures[modality] = [
            architecture for architecture in settings.architecture if architecture in available
        ] or [available[0]]
    has_multiple = sum(map(len, architectures.values())) > 1
    plan: dict[str, list[Candidate]] = {}
    for modality, architecture_names in architectures.items():
        channel_counts = (
            sorted(settings.channels, reverse=True) if MODALITIES[modality].is_series else []
        )
        for architecture in architecture_names:
            name = architecture.replace("-", "")
            if settings.model_name:
                name = settings.model_name + (name if has_multiple else "")
            plan.setdefault(modality, []).append(Candidate(name, architecture))
            plan[modality] += [
                Candidate(f"{name}{count}ch", architecture, count) for count in channel_counts
            ]
    return plan


def collect_training_inputs(
    candidate: Candidate, scans: list[Scan], plan: ScanPlan, settings: Settings
) -> TrainingInputs:
    """Collect everything that determines a trained model, without preprocessing any scan.

    Args:
        candidate: The model to train.
        scans: The scans of its modality. Unlabelled scans are ignored.
        plan: Their preprocessing plan.
        settings: The run's settings.

    Returns:
        The training options, and digests of the scans, phenotypes and split file.
    """
    modality = plan.preprocessing.modality
    option_names = ["recipe", "epochs", "width", "random_seed", "include_qc_failures"]
    if candidate.architecture.endswith("-2dc"):
        option_names += ["slice_plane", "slice_step"]
    if MODALITIES[modality].is_series:
        option_names.append("skip_motion_correction")
    options = {name: getattr(settings, name) for name in option_names} | asdict(plan.preprocessing)
    options |= {
        "field_of_view": plan.input.field_of_view,
        "resolution_mm": plan.input.resolution_mm,
        "intensity": f"{plan.input.intensity} {plan.input.revision}",
    }
    options |= {"architecture": candidate.architecture, "channels": candidate.channels}
    options["fine_tune"] = candidate.source and candidate.source.card.digest[:8]
    options["tune_layers"] = settings.tune_layers if candidate.source else None
    options["folds"] = get_fold_count(modality, settings)
    if settings.leave_one_site_out:
        options["folds"] = f"{settings.folds or 'one for each site'}, by site"
    labelled_scans = [scan for scan in scans if scan.phenotype.labelled]
    sites = [scan.phenotype.site for scan in labelled_scans]
    options["sites"] = compute_digest(sites)[:8] if len(set(sites)) > 1 else None
    phenotypes = [
        (_encode_target(phenotype), phenotype.age, phenotype.sex, phenotype.converts)
        for phenotype in (scan.phenotype for scan in labelled_scans)
    ]
    return TrainingInputs(
        options=options,
        scans=compute_digest([(scan.name, _try_content_digest(scan)) for scan in labelled_scans]),
        phenotypes=compute_digest(phenotypes),
        split=compute_file_digest(settings.split_file) if settings.split_file else None,
    )


def _encode_target(phenotype: Phenotype) -> str | float:
    """Return what is hashed of a label. Renaming a class does not change the weights."""
    if phenotype.value is not None:
        return phenotype.value
    label = phenotype.label or 0
    return BinaryTask().classes[label] if label < 2 else label


def _try_content_digest(scan: Scan) -> str | None:
    with suppress(BadDataError):
        return scan.compute_content_digest()
    return None


def needs_training(candidate: Candidate, inputs: TrainingInputs, settings: Settings) -> bool:
    """Return whether `candidate` is missing, or was trained on something other than `inputs`.

    Raises:
        CannotWriteError: If an existing model is stale and `settings.overwrite` is not set. The
            message lists the changes.
        BadDataError: If its card is unreadable and `settings.overwrite` is not set.
    """
    model_directory = GroupFiles(settings.output_dir, candidate.name).model_dir
    if not model_directory.exists():
        return True
    try:
        card = read_card(model_directory)
    except UserError as error:
        if settings.overwrite:
            return True
        raise BadDataError(f"{error} Or pass --overwrite to retrain it.") from error
    previous_inputs = (
        card.provenance.inputs if card.provenance else TrainingInputs({}, "", "", None)
    )
    changes = [
        f"{name.replace('_', '-')} (was {previous_value}, now {value})"
        for name, value in inputs.options.items()
        if (previous_value := previous_inputs.options.get(name)) != value
        # An option that is newer than the model counts as a change only with --overwrite or
        # --fine-tune.
        and (name in previous_inputs.options or settings.overwrite or candidate.source)
    ]
    changes += [
        description
        for field_name, description in DATA_CHANGES.items()
        if vars(previous_inputs)[field_name] != vars(inputs)[field_name]
    ]
    if not changes and open_model(model_directory, card, settings).training is None:
        changes = ["its private directory under references/, which is gone"]
    if changes and not settings.overwrite:
        raise CannotWriteError(
            f"{model_directory} is a finished model, and these have changed since: "
            f"{'; '.join(changes)}. Pass --overwrite to replace it, --model-name to keep both, or "
            "--model to evaluate it."
        )
    return bool(changes)


def record_task(model_directory: Path, task: Task) -> ModelCard:
    """Return the card in `model_directory`, rewritten if `task` has other class names."""
    card = read_card(model_directory)
    write_private_notice(model_directory)  # Releases before 0.3.0 did not write it.
    task = task.with_target(None)
    if card.task.classes == task.classes:
        return card
    scores = card.test_scores
    new_class_names = dict(zip(card.task.classes, task.classes, strict=True))
    if scores:
        scores = replace(
            scores,
            counts={
                new_class_names.get(name, name): count for name, count in scores.counts.items()
            },
        )
    write_card(model_directory, card := replace(card, task=task, test_scores=scores))
    return card
