"""Select the default among models that were trained together, and log their metrics."""

import logging
from itertools import combinations
from pathlib import Path

import pandas as pd

from bids_xai.core.task import join_names
from bids_xai.evaluation.comparison import compute_lead
from bids_xai.evaluation.confounds import find_confounds
from bids_xai.evaluation.scorers import create_scorer
from bids_xai.evaluation.weights import compute_site_balanced_weights, encode_sites
from bids_xai.files import write_json
from bids_xai.models.published import find_published
from bids_xai.outputs.inventory import Inventory, read_runners_up
from bids_xai.outputs.names import GroupFiles, get_cohort_table_path, get_runners_up_path
from bids_xai.outputs.records import TRAINED_ON, Evaluation
from bids_xai.outputs.tables import is_labelled, read_output_table, write_table
from bids_xai.workflows.cohort.sample import Sample, build_participant_table

logger = logging.getLogger(__name__)


def choose_default_models(inventory: Inventory, trained_names: list[str]) -> None:
    """Rank the models `trained_names`, which share one split, by their validation loss.

    All but the best of each modality are recorded as runners-up in the output directory of
    `inventory`, and participant level skips them.
    """
    path = get_runners_up_path(inventory.output_dir / "models")
    best_by_runner_up = read_runners_up(path.parent)
    evaluations = [
        evaluation
        for evaluation in inventory.list_current_evaluations()
        if evaluation.name in trained_names
    ]
    for modality in {evaluation.model.modality for evaluation in evaluations}:
        candidates = [
            evaluation for evaluation in evaluations if evaluation.model.modality == modality
        ]
        best, *runners_up = sorted(
            candidates,
            key=lambda evaluation: (
                evaluation.model.channel_subset,
                evaluation.get_validation_mean("loss"),
            ),
        )
        best_by_runner_up.pop(best.name, None)
        best_by_runner_up |= {evaluation.name: best.name for evaluation in runners_up}
        if sum(not evaluation.model.channel_subset for evaluation in candidates) > 1:
            logger.info("%s did best on validation data, and is the default.", best.name)
    if trained_names and (best_by_runner_up or path.exists()):
        write_json(path, dict(sorted(best_by_runner_up.items())))


def compare_pairs(inventory: Inventory, *, seed: int) -> None:
    """Write the lead in AUC, or in error, of each pair of models on their shared test scans.

    The models are those in `inventory`, and `seed` is the random seed of the confidence intervals.
    """
    test_sets = {}
    for evaluation in inventory.list_current_evaluations():
        task = evaluation.task
        path = GroupFiles(inventory.output_dir, evaluation.name).get_table_path("scans")
        table = read_output_table(path, task=task).query("split == 'test'")
        labels = [task.get_label(diagnosis) or 0 for diagnosis in table.diagnosis]
        test_sets[evaluation.name] = task, table.assign(label=labels)
    rows = []
    for first_name, second_name in combinations(test_sets, 2):
        task, table = test_sets[first_name]
        other_task, other_table = test_sets[second_name]
        if task.classes != other_task.classes:
            continue
        # Two regressions are comparable where they were given the same true values.
        keys = ["scan", *["value"] * (not task.classes)]
        names = dict(zip(task.get_score_columns(), task.get_score_columns("other"), strict=True))
        shared_scans = table.merge(other_table[[*keys, *names]].rename(columns=names), on=keys)
        if shared_scans.participant_id.nunique() < 2:
            continue
        scorer = create_scorer(task)
        lead, interval = compute_lead(shared_scans, "other", scorer, seed=seed)
        if lead is not None:
            low, high = interval or (None, None)
            column = f"{scorer.metric}_lead"
            people = shared_scans.participant_id.nunique()
            rows.append(
                {"model": first_name, "other": second_name, "people": people}
                | {column: lead, f"{column}_low": low, f"{column}_high": high}
            )
    (path := get_cohort_table_path(inventory.output_dir, "pairs")).unlink(missing_ok=True)
    if rows:
        write_table(path, pd.DataFrame(rows))


def log_confounds(sample: Sample) -> None:
    """Log the confounds of the label in `sample`, and how many participants have zero weight."""
    participants = build_participant_table(sample.included)
    for confound in find_confounds(participants, sample.task):
        logger.warning("%s", confound.description)
    weight_inputs = (
        participants.participant_id.to_numpy(dtype=str),
        participants.label.to_numpy(),
        encode_sites(participants),
    )
    if len(participants) and (
        zero_weight_count := int((compute_site_balanced_weights(*weight_inputs) == 0).sum())
    ):
        logger.warning(
            "Participants at sites with only one class: %d. The default recipe does not train on "
            "them, since their scanner would leak their label.",
            zero_weight_count,
        )


def log_metrics(evaluation: Evaluation, output_dir: Path) -> None:
    """Log the metrics and warnings of `evaluation`, whose scan table is in `output_dir`."""
    name = evaluation.name
    task = evaluation.task
    scans = read_output_table(GroupFiles(output_dir, name).get_table_path("scans"))
    has_label = is_labelled(scans, task)
    if not has_label.any():
        logger.info("%s: no scan has a label, so the scores are summarised and not tested.", name)
        return
    if evaluation.external:
        for reason in scans.left_out[has_label & (scans.qc == "pass")].dropna():
            logger.warning("Left out: %s", reason)
        if training_scan_count := int(scans.split.isin(TRAINED_ON).sum()):
            logger.info(
                "Scans of the model's training participants, excluded from the metrics: %d.",
                training_scan_count,
            )
    if unlabelled_count := int((~has_label).sum()):
        logger.info(
            "Scans without a label for %s, and so scored but not counted: %d.",
            task,
            unlabelled_count,
        )
    for confound in evaluation.confounds if evaluation.external else ():
        logger.warning("%s", confound.description)
    if evaluation.site_warning:
        logger.warning("%s: %s", name, evaluation.site_warning)
    _log_test_result(evaluation)
    _log_evaluation_warnings(evaluation)


def _log_test_result(evaluation: Evaluation) -> None:
    task = evaluation.task
    scorer = create_scorer(task)
    if not (interval := evaluation.intervals.get(scorer.metric)):
        logger.warning(
            "%s: no %s, which needs %s outside the training set.",
            evaluation.name,
            scorer.metric_title,
            f"{join_names(task.classes[::-1], 'and')} participants"
            if task.classes
            else f"participants with a true {task} (see --target-column)",
        )
        return
    logger.info(
        "%s: test %s %.3f%s (95%% interval %.3f to %.3f; %d participants).",
        *(evaluation.name, scorer.metric_title, getattr(evaluation, scorer.metric)),
        *(f" {task.unit}" if task.unit else "", *interval, evaluation.n_people),
    )
    if evaluation.accuracy is not None:
        aucs = (
            f"{name} {summary.auc:.3f}"
            for name, summary in evaluation.one_against_rest.items()
            if summary.auc is not None
        )
        logger.info("  Against the rest: %s. Accuracy: %.3f.", ", ".join(aucs), evaluation.accuracy)
    if evaluation.quantity:
        logger.info("  Predicting the median gives %.3f.", evaluation.quantity.constant_error)
    if not evaluation.pooled_folds:
        logger.info("  The folds differ in prevalence, so only pairs from one fold count.")
    if within_site_interval := evaluation.intervals.get(scorer.within_site_metric):
        logger.info(
            "  Within sites: %s %.3f (%.3f to %.3f).",
            scorer.within_site_title,
            getattr(evaluation, scorer.within_site_metric),
            *within_site_interval,
        )
    for baseline in filter(None, evaluation.baselines.values()):
        value = getattr(baseline, scorer.metric)
        logger.info("  %s (Its %s: %.3f.)", baseline.verdict, scorer.metric_title, value)


def _log_evaluation_warnings(evaluation: Evaluation) -> None:
    name = evaluation.name
    if published := find_published(evaluation.model.published):
        logger.warning(
            "%s was trained on %s, and we cannot tell whether any of these scans were among those.",
            name,
            published.trained_on,
        )
    elif not evaluation.overlap_checked:
        logger.warning(
            "%s %s, so overlap with its training cohort could not be checked.",
            name,
            "was imported"
            if evaluation.model.imported
            else "came without its private references directory",
        )
    if evaluation.warning:
        logger.warning("%s: %s", name, evaluation.warning)
