"""Log messages about scans, shared by participant level and group level."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from bids_xai.dataset.scans import Scan
from bids_xai.outputs.records import Prediction
from bids_xai.workflows.scan.job import KeyedPrediction, Outcome

logger = logging.getLogger(__name__)

MAX_LISTED_ORPHANS = 50


def log_score(scan: str, prediction: Prediction) -> None:
    """Log the score and the flags of `prediction` for the scan named `scan`."""
    if prediction.task.unit:
        score = f"{prediction.task} {prediction.score:.2f} {prediction.task.unit}"
    elif prediction.probabilities:
        score = ", ".join(f"{name} {value:.2f}" for name, value in prediction.probabilities.items())
    elif prediction.score is None:
        score = f"{prediction.task} score {prediction.probability:.2f}"
    else:
        score = f"score {prediction.score:.2f}, more like {prediction.prediction}"
    split = "" if prediction.published or prediction.imported else f"; split: {prediction.split}"
    logger.info("%s: %s (%s%s)", scan, score, prediction.model, split)
    for flag in prediction.flags.values():
        logger.warning("%s: %s", scan, flag)


def log_flag_counts(predictions: Iterable[Prediction]) -> None:
    """Log, for each model, how many of `predictions` have each flag."""
    counts = Counter(
        (prediction.model, flag) for prediction in predictions for flag in prediction.flags
    )
    for model in sorted({model for model, _ in counts}):
        flags = ", ".join(
            f"{flag}: {count}" for (name, flag), count in counts.items() if name == model
        )
        logger.warning("%s: flagged scans (%s). See their reports for details.", model, flags)


def log_orphaned_files(orphaned_files: list[str], output_dir: Path) -> None:
    """Log the first `MAX_LISTED_ORPHANS` of the `orphaned_files` in `output_dir`."""
    if orphaned_files:
        lines = orphaned_files[:MAX_LISTED_ORPHANS]
        if omitted_count := len(orphaned_files) - len(lines):
            lines.append(f"... and {omitted_count} more")
        logger.warning(
            "These are left in %s, and are no longer part of the results. Delete them if you "
            "do not need them:\n  %s",
            output_dir,
            "\n  ".join(lines),
        )


def log_unscored_participants(scans: list[Scan], outcomes: dict[str, Outcome]) -> None:
    """Log the participants of `scans` who have no score because no model fits their modality.

    Participants with an error or a warning in `outcomes` have been logged already.
    """
    modalities_by_participant = defaultdict(set)
    for scan in scans:
        modalities_by_participant[scan.participant_id].add(scan.modality)
    unscored_by_modality = defaultdict(list)
    for participant_id, participant_modalities in modalities_by_participant.items():
        outcome = outcomes.get(participant_id, Outcome())
        if any(isinstance(score, KeyedPrediction) for score in outcome.scores.values()):
            continue
        if not (outcome.errors or outcome.warnings):
            unscored_by_modality[" or ".join(sorted(participant_modalities))].append(participant_id)
    for modality_names, participant_ids in unscored_by_modality.items():
        logger.warning(
            "%s: no score, since this run has no model for %s scans.",
            ", ".join(participant_ids),
            modality_names,
        )
