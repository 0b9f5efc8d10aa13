"""`--export-model`: distil a trained model, audit the copy, and write it only if it passes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.errors import BadDataError, CannotWriteError, UsageError
from bids_xai.evaluation import membership
from bids_xai.evaluation.metrics import compute_overall_metrics
from bids_xai.evaluation.results import Accuracy
from bids_xai.evaluation.scorers import create_scorer
from bids_xai.execution.devices import resolve_device
from bids_xai.execution.scratch import open_scratch_directory
from bids_xai.files import write_atomically
from bids_xai.models.card import (
    CARD_FILE,
    AgeBias,
    AttackResult,
    ModelCard,
    PrivacyAudit,
    read_card,
)
from bids_xai.models.published import PUBLISHED
from bids_xai.models.storage import AnyNetwork, load_networks, save_model
from bids_xai.settings import Settings
from bids_xai.training import distillation
from bids_xai.training.cohort import MIN_AGGREGATE_SIZE, Cohort
from bids_xai.workflows.cohort.sample import build_participant_table
from bids_xai.workflows.cohort.train import AGE_STEP, list_age_bias, summarise_test_result
from bids_xai.workflows.cohort.training_cohort import find_training_cohort

logger = logging.getLogger(__name__)

MAX_ATTACK_AUC = 0.6
MAX_TEST_AUC_LOSS = 0.02
MAX_TEST_ERROR_INCREASE = 0.04
"""As a fraction of a constant answer's error. `MAX_TEST_AUC_LOSS` is that fraction of 0.5."""
MIN_TEST_PARTICIPANTS = MIN_AGGREGATE_SIZE
ROUNDING_TOLERANCE = 1e-9
AGE_RANGE_SDS = 2
RETRAIN_ADVICE = "Train with more participants, or with --folds 5, which tests every participant."


@dataclass(frozen=True)
class NetworkAudit:
    """What is measured of a model's folds, for the original and for its copy."""

    attacks: dict[str, AttackResult]
    accuracy: Accuracy
    """On the test participants."""
    age_bias: tuple[AgeBias, ...]
    """For a model of age, on each fold's other participants."""


def export_model(
    model_directory: Path,
    export_directory: Path,
    *,
    device: str = "auto",
    work_directory: Path | None = None,
) -> None:
    """Write a copy of a trained model that can be shared.

    There is one candidate, with fixed settings and a seed derived from the original weights. The
    test participants therefore select nothing, and a second run repeats the same audit.

    Args:
        model_directory: `OUT/models/<name>`, in the output directory where it was trained.
        export_directory: Where to write the copy. It must be absent or empty.
        device: The value of `--device`.
        work_directory: The value of `--work-dir`.

    Raises:
        UsageError: If the model is not one that group level trained, or its source is private.
        NoInputError: If the cohort's derivatives are missing.
        BadDataError: If the test set is too small, or the copy fails the audit.
        CannotWriteError: If `export_directory` is in use.
    """
    if str(model_directory) in PUBLISHED and not model_directory.exists():
        raise UsageError(
            f"{model_directory} is a published model, so there is nothing to export. Others can "
            f"use it with --model {model_directory}."
        )
    if model_directory.name == CARD_FILE:
        model_directory = model_directory.parent
    model_directory = model_directory.resolve()
    export_directory = export_directory.resolve()
    card = read_card(model_directory)
    _check_exportable(model_directory, card)
    _check_destination(export_directory, model_directory)
    training = find_training_cohort(model_directory, card)
    splits = training.splits
    test_count = splits.participant_id[splits.split == "test"].nunique()
    if test_count < MIN_TEST_PARTICIPANTS:
        raise BadDataError(
            f"{model_directory} has {test_count} test participants, and the audit needs at least "
            f"{MIN_TEST_PARTICIPANTS}. {RETRAIN_ADVICE}"
        )
    if card.gradients:
        card = replace(card, gradients=training.average_gradients(card.gradients))

    # The output directory is the fallback location of scratch files; no raw data is read.
    output_directory = model_directory.parent.parent
    settings = Settings(
        bids_dir=output_directory,
        output_dir=output_directory,
        analysis_level="group",
        work_dir=work_directory,
    )
    with open_scratch_directory(settings) as scratch_directory:
        cohort = training.load_images(card, scratch_directory)
        originals = load_networks(model_directory, card)
        logger.info("Distilling %s on %d scans.", card.name, len(cohort))
        students = distillation.distill_folds(
            card, originals, cohort, splits, device=resolve_device(device)
        )
        original = audit_networks(card, originals, cohort, splits)
        copy = audit_networks(card, students, cohort, splits)
    accuracy = copy.accuracy
    if accuracy.auc is None and accuracy.quantity is None:
        raise BadDataError(
            f"{model_directory}: the test AUC is undefined, because no fold tests both classes. "
            f"{RETRAIN_ADVICE}"
        )
    constant_error = accuracy.quantity.constant_error if accuracy.quantity else None
    audit = PrivacyAudit(
        method=distillation.METHOD,
        test_participant_count=test_count,
        attacks=copy.attacks,
        original_attacks=original.attacks,
        max_attack_auc=MAX_ATTACK_AUC,
        test_auc=accuracy.auc,
        original_test_auc=original.accuracy.auc,
        max_test_auc_loss=None if accuracy.auc is None else MAX_TEST_AUC_LOSS,
        test_error=accuracy.mean_absolute_error,
        original_test_error=original.accuracy.mean_absolute_error,
        max_test_error_increase=constant_error and MAX_TEST_ERROR_INCREASE * constant_error,
    )
    _log_audit(audit)
    if failures := find_audit_failures(audit):
        raise BadDataError(
            f"{model_directory} was not exported, and remains private: {'; '.join(failures)}. "
            f"{RETRAIN_ADVICE if card.folds == 1 else 'Train with more participants.'}"
        )
    with write_atomically(export_directory) as temporary_directory:
        exported_card = _build_exported_card(card, audit, copy, cohort.table)
        save_model(temporary_directory, exported_card, students)
    _warn_about_audit_limits(card, audit)
    logger.info("%s passed the audit. Share it as your cohort's terms allow.", export_directory)


def audit_networks(
    card: ModelCard, networks: Sequence[AnyNetwork], cohort: Cohort, splits: pd.DataFrame
) -> NetworkAudit:
    """Attack each of `networks`, and measure it on its test participants."""
    task = card.task
    scorer = create_scorer(task)
    covariates = cohort.covariates if card.covariates else None
    tables = []
    age_bias = []
    for network, (_, split) in zip(networks, splits.groupby("fold"), strict=True):
        scores, outputs = membership.run_attacks(
            network, cohort.read_image, cohort.table, scorer, covariates
        )
        if not all(np.isfinite(values).all() for values in scores.values()):
            raise BadDataError(f"{card.name} gives scores that are not finite. Train it again.")
        table = cohort.table.assign(**scores)
        table[task.get_score_columns()] = scorer.convert_outputs(outputs)
        tables.append(table := table.merge(split, on="participant_id"))
        # A copy's errors on its members resemble those on others, as the attacks verify.
        members = table[table.split != "test"]
        age_bias += list_age_bias(members, scorer.read_scores(members)[:, 0], task)
    rows = pd.concat(tables)
    participants = build_participant_table(cohort.table.assign(labelled=True))
    return NetworkAudit(
        {attack: membership.compute_attack_auc(rows, attack) for attack in scores},
        compute_overall_metrics(rows[rows.split == "test"], participants, task, seed=0),
        tuple(age_bias),
    )


def find_audit_failures(audit: PrivacyAudit) -> list[str]:
    """Describe each limit that `audit` exceeds. An empty list means that the copy passes."""
    failures = []
    for name, attack in audit.attacks.items():
        if attack.auc > audit.max_attack_auc + ROUNDING_TOLERANCE:
            failures.append(
                f"the {name} attack has an AUC of {attack.auc:.3f}, above {audit.max_attack_auc}"
            )
        elif attack.auc < 1 - audit.max_attack_auc and attack.interval[1] < 0.5:
            # An attacker can negate a score that is significantly below chance.
            failures.append(f"the negated {name} attack has an AUC of {1 - attack.auc:.3f}")
    loss = (audit.original_test_auc or 0) - (audit.test_auc or 0)
    if loss > (audit.max_test_auc_loss or 0) + ROUNDING_TOLERANCE:
        failures.append(f"the test AUC falls by {loss:.3f}, more than {audit.max_test_auc_loss}")
    increase = (audit.test_error or 0) - (audit.original_test_error or 0)
    if increase > (limit := audit.max_test_error_increase or 0) + ROUNDING_TOLERANCE:
        failures.append(f"the test error rises by {increase:.3g}, more than {limit:.3g}")
    return failures


def _check_exportable(model_directory: Path, card: ModelCard) -> None:
    if card.privacy_audit:
        raise UsageError(f"{model_directory} is an exported copy already. Share it as it is.")
    if not card.is_private:
        raise UsageError(
            f"{model_directory} was imported, so its training cohort is unknown and it cannot be "
            "audited. It holds only the weights that were imported, and is as private as those."
        )
    if not card.tuned_from or card.source_is_private is False:
        return
    if card.source_is_private:
        raise UsageError(
            f"{model_directory} keeps the convolutions of the private model {card.tuned_from}, "
            f"which reveal that model's cohort. Export {card.tuned_from}, fine-tune the exported "
            "copy, and export the result."
        )
    if not (card.tuned_from in PUBLISHED and card.network.architecture == card.tuned_from):
        raise UsageError(
            f"{model_directory / CARD_FILE} does not record whether the source model "
            f"{card.tuned_from} was private. Fine-tune again under a new --model-name, and "
            "export the result."
        )


def _check_destination(export_directory: Path, model_directory: Path) -> None:
    if export_directory.is_file() or any(export_directory.glob("*")):
        raise CannotWriteError(f"{export_directory} is not empty. Pass a new DIRECTORY.")
    models_directory = model_directory.parent
    if models_directory.name == "models" and export_directory.is_relative_to(models_directory):
        raise CannotWriteError(
            f"{export_directory} is inside {models_directory}, which holds private models. Pass a "
            "DIRECTORY outside it."
        )


def _build_exported_card(
    card: ModelCard, audit: PrivacyAudit, copy: NetworkAudit, table: pd.DataFrame
) -> ModelCard:
    """Remove the fields that one participant determines, or that can confirm a guessed cohort.

    These are the provenance (seed, digests of scans and phenotypes), the histogram of test scores
    and the extreme ages.
    """
    figures = {
        name: round(value, 3) for name, value in vars(audit).items() if isinstance(value, float)
    }
    rounded_audit = replace(
        audit,
        attacks=_round_attacks(audit.attacks),
        original_attacks=_round_attacks(audit.original_attacks),
        **figures,  # type: ignore[arg-type]
    )
    return replace(
        card,
        prevalence=round(card.prevalence, 2),
        class_prevalences=tuple(round(share, 2) for share in card.class_prevalences),
        age_bias=copy.age_bias,
        ages=_estimate_age_range(table),
        test_scores=summarise_test_result(copy.accuracy, digits=2),
        site_warning=copy.accuracy.site_warning,
        provenance=None,
        privacy_audit=rounded_audit,
        checksums={},
    )


def _round_attacks(attacks: dict[str, AttackResult]) -> dict[str, AttackResult]:
    return {
        name: AttackResult(
            round(attack.auc, 3), (round(attack.interval[0], 2), round(attack.interval[1], 2))
        )
        for name, attack in attacks.items()
    }


def _estimate_age_range(table: pd.DataFrame) -> tuple[float, float] | None:
    """The mean age ± `AGE_RANGE_SDS` standard deviations, rounded outward to `AGE_STEP`."""
    ages = table.groupby("participant_id").age.mean().dropna()
    if len(ages) < MIN_AGGREGATE_SIZE:
        return None
    margin = AGE_RANGE_SDS * ages.std()
    low = AGE_STEP * math.floor((ages.mean() - margin) / AGE_STEP)
    high = AGE_STEP * math.ceil((ages.mean() + margin) / AGE_STEP)
    return float(max(low, 0)), float(high)


def _log_audit(audit: PrivacyAudit) -> None:
    logger.info("Audit on %d test participants, original to copy:", audit.test_participant_count)
    for name, attack in audit.attacks.items():
        logger.info(
            "  %s attack: AUC %.3f to %.3f (95%% interval %.2f to %.2f)",
            name,
            audit.original_attacks[name].auc,
            attack.auc,
            *attack.interval,
        )
    if audit.test_auc is None:
        logger.info("  test error: %.3g to %.3g", audit.original_test_error, audit.test_error)
    else:
        logger.info("  test AUC: %.3f to %.3f", audit.original_test_auc, audit.test_auc)


def _warn_about_audit_limits(card: ModelCard, audit: PrivacyAudit) -> None:
    upper_bound = max(attack.interval[1] for attack in audit.attacks.values())
    if upper_bound > audit.max_attack_auc:
        logger.warning(
            "With %d test participants, the audit cannot exclude an attack AUC of up to %.2f.",
            audit.test_participant_count,
            upper_bound,
        )
    if card.tuned_from:
        logger.warning(
            "The copy keeps layers of %s. The audit does not cover that model's training cohort.",
            card.tuned_from,
        )
