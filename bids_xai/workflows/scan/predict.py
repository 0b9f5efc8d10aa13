"""Compute a model's prediction for a scan, with flags about its validity."""

import numpy as np
from msgspec.structs import asdict, replace
from torch import nn

from bids_xai.anatomy.norms import NORMS_PATH, Covariates, load_norms
from bids_xai.anatomy.volumes import explain_missing_norms
from bids_xai.errors import BadDataError
from bids_xai.execution.context import Context
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.models.card import ModelCard
from bids_xai.models.publication import Published
from bids_xai.models.published import find_published
from bids_xai.outputs.records import Check, ModelInfo, Prediction
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.preprocess.t1w.mp2rage import BACKGROUND_CLEARED_MEASURE
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.job import KeyedPrediction, PreprocessedScan
from bids_xai.workflows.scan.model_cache import get_cached_model, get_covariate_tensor
from bids_xai.workflows.scan.training_membership import find_cohort_member


def predict_scan(scan: PreprocessedScan, model: SelectedModel, context: Context) -> KeyedPrediction:
    """Compute a prediction, unless the stored one is up to date.

    Recomputing it deletes the heatmaps of the previous prediction.

    Args:
        scan: The preprocessed scan.
        model: The model to apply.
        context: The run's device and threads.

    Returns:
        The prediction and its cache key.
    """
    card = model.card
    phenotype = scan.scan.phenotype
    key = compute_step_key(
        "predict",
        (card.digest, card.task, card.ages, card.site_warning, model.in_output),
        (phenotype.age, phenotype.sex),
        upstream_keys=[
            scan.key,
            scan.inputs[card.input].key,
            model.training.digest if model.training else "",
        ],
        input_paths=[NORMS_PATH] if find_published(card.published) else [],
    )
    step = Step(scan.files.get_prediction_path(card.name), Prediction, key)
    if cached_prediction := step.read_if_current():
        return KeyedPrediction(cached_prediction, key)
    step.discard(scan.files.list_files(model=card.name))
    return KeyedPrediction(step.finish(_compute_prediction(scan, model, context)), key)


def _compute_prediction(
    scan: PreprocessedScan, model: SelectedModel, context: Context
) -> Prediction:
    cached_model = get_cached_model(model, context.device)
    card = model.card
    phenotype = scan.scan.phenotype
    member = find_cohort_member(scan, model.training) if model.training else None
    fold = member.fold if member else None
    image, gradient_match = cached_model.read_scaled_input(scan, fold)

    def compute_outputs(network: nn.Module) -> list[float]:
        return PatchEvaluator(network).compute_outputs(image, get_covariate_tensor(scan)).tolist()

    networks = cached_model.predictor.networks
    fold_outputs = context.map(compute_outputs, networks if fold is None else [networks[fold - 1]])
    if not np.isfinite(outputs := np.mean(fold_outputs, axis=0)).all():
        raise BadDataError(
            f"{scan}: model {card.name} returned {outputs}; expected a finite score. "
            "Check the QC figures in the participant's report."
        )
    prediction = Prediction(
        **asdict(ModelInfo.from_card(card)),
        **vars(card.task.read_outputs(outputs.tolist(), card.threshold)),
        split=member.split if member else "unseen" if model.training else "unknown",
        fold=fold,
        flags=_collect_flags(scan, card, gradient_match),
        gradient_match=gradient_match,
        threshold=card.threshold,
        prevalence=card.prevalence,
        age=phenotype.age,
        sex=phenotype.sex,
        covariates=list(card.covariates),
        test_scores=card.test_scores,
        published=card.published,
        input_file=scan.inputs[card.input].path.name,
        model_digest=card.digest,
        model_in_output=model.in_output,
        imported=bool(card.imported),
        tuned_from=card.tuned_from,
    )
    if published := find_published(card.published):
        log_odds = outputs[1] - outputs[0]
        return replace(
            prediction,
            score=published.convert_to_score(float(log_odds)),
            age_centile=_compute_age_centile(scan, published, float(log_odds)),
            fold_scores=[published.convert_to_score(high - low) for low, high in fold_outputs],
        )
    if card.task.covariate == "age" and phenotype.age is not None:
        gap = float(outputs[0]) - phenotype.age
        corrected_gap = card.correct_age_gap(gap, phenotype.age, fold)
        return replace(prediction, age_gap=gap, corrected_age_gap=corrected_gap)
    return prediction


def _compute_age_centile(
    scan: PreprocessedScan, published: Published, log_odds: float
) -> float | None:
    age = scan.scan.phenotype.age
    norm = load_norms().scores.get(published.card.name)
    missing_norms_reason = explain_missing_norms(
        age=age,
        preprocessor=scan.check.preprocessing.preprocessor,
        passed_qc=scan.check.status == "pass",
    )
    if norm is None or age is None or missing_norms_reason:
        return None
    return norm.evaluate(published.convert_to_score(log_odds), Covariates(age)).centile


def _collect_flags(
    scan: PreprocessedScan, card: ModelCard, gradient_match: str | None
) -> dict[str, str]:
    """Return the warnings about the prediction of model `card` for `scan`, keyed by category."""
    flags = {}
    age = scan.scan.phenotype.age
    if card.ages and age is not None:
        min_age, max_age = card.ages
        if not min_age <= age <= (max_age or age):
            age_range = f"{min_age:g} to {max_age:g}" if max_age else f"{min_age:g} and over"
            flags["age"] = (
                f"The age, {age:g}, is outside the ages that the model was trained for "
                f"({age_range}); the score may not hold."
            )
    phenotype = scan.scan.phenotype
    if missing_covariates := [name for name in card.covariates if getattr(phenotype, name) is None]:
        advice = (
            " ".join(phenotype.unreadable) or "Add it to participants.tsv or the sessions table."
        )
        flags["covariates"] = (
            f"The model uses {' and '.join(missing_covariates)}, which this scan lacks, so an "
            f"average stands in. {advice.replace(f'{scan.scan.root}/', '')}"
        )
    if scan.check.status != "pass":
        flags["qc"] = f"The scan failed the {scan.check.failed_part}. {scan.check.reason}"
    flags |= get_input_flags(scan.check, card)
    if average_note := scan.scan.describe_average():
        flags["average"] = average_note
    if card.site_warning:
        flags["site"] = card.site_warning
    if gradient_match == "resampled":
        flags["gradients"] = (
            "The scan's gradient directions are not the model's; its channels were resampled "
            "with spherical harmonics."
        )
    return flags


def get_input_flags(check: Check, card: ModelCard) -> dict[str, str]:
    """Return warnings, by category, where the scan of `check` is unlike `card`'s training data."""
    flags = {}
    if mismatch := check.preprocessing.describe_mismatch(card.preprocessing):
        flags["preprocessing"] = mismatch
    # Flag published models only: a user's training set may include MP2RAGE scans.
    published = find_published(card.published)
    if (
        BACKGROUND_CLEARED_MEASURE in check.measures
        and published
        and not published.is_trained_on_mp2rage
    ):
        flags["sequence"] = (
            "This looks like an MP2RAGE. Its noisy background was cleared, but its contrast is "
            "not that of the model's training scans; the score may not hold."
        )
    return flags
