"""Builds the group report from the group-level derivatives, and saves its tables as TSV files."""

from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.core.task import BinaryTask, Task, to_alphanumeric
from bids_xai.evaluation.confounds import SIGNIFICANCE_LEVEL
from bids_xai.evaluation.map_assessment import MIN_AGREEMENT, MIN_SCAN_COUNT, assess_maps
from bids_xai.explain.methods import METHODS
from bids_xai.files import get_sidecar_path
from bids_xai.outputs.inventory import Inventory, read_runners_up
from bids_xai.outputs.names import (
    GroupFiles,
    get_cohort_table_path,
    get_comparison_table_path,
    get_controls_table_path,
    get_group_report_path,
)
from bids_xai.outputs.records import ClassDifference, CohortSummary, Evaluation, MapInfo
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import is_labelled, list_task_columns, read_output_table, write_table
from bids_xai.reports import charts, group_tables
from bids_xai.reports.content import (
    Difference,
    GroupReport,
    Map,
    ModelSection,
    Row,
    ScoresSection,
    Table,
)
from bids_xai.reports.figures import draw_group_figures
from bids_xai.reports.group_methods import describe_group_methods
from bids_xai.reports.loaders import load_template_image, read_report_table, read_volume
from bids_xai.reports.rendering import render_report
from bids_xai.settings import NO_MODEL

REVIEW_COLUMNS = [
    *("participant_id", "session_id", "scan", "split", "diagnosis", "probability", "score"),
    *("age", "sex", "site", "qc", "qc_margin", "qc_closest", "flags", "left_out"),
]
COHORT_COLUMNS = [*REVIEW_COLUMNS[:-1], "model", "modality", "qc_reason"]


def write_group_report(inventory: Inventory) -> Path:
    """Write the group report of the derivatives in `inventory`, and return its path.

    Also writes comparison.tsv and, for each model, the tables that the report links to.
    """
    output_dir = inventory.output_dir
    evaluations = inventory.list_current_evaluations()
    scans_path = get_cohort_table_path(output_dir, "scans")
    best_model_by_runner_up = read_runners_up(output_dir / "models")
    comparison = group_tables.build_comparison_table(evaluations, best_model_by_runner_up)
    write_table(get_comparison_table_path(output_dir), comparison)
    default_models = set(comparison.model[comparison.default])
    evaluations.sort(key=lambda evaluation: evaluation.name not in default_models)
    summary = read_record(get_sidecar_path(scans_path), CohortSummary)
    cohort = (
        read_output_table(scans_path).copy() if summary else pd.DataFrame(columns=COHORT_COLUMNS)
    )
    removed_models = {
        name.split("_")[0].removeprefix("group/model-")
        for name in inventory.describe_orphaned_group_files()
    }
    # A model of a channel subset appears only in the comparison, and has no section.
    optional_sections = (
        _build_model_section(evaluation, cohort, summary, output_dir)
        for evaluation in evaluations
        if evaluation.explanation_options
    )
    sections = list(filter(None, optional_sections))
    excluded_models = removed_models | {section.evaluation.name for section in sections}
    excluded_models |= {
        evaluation.name for evaluation in evaluations if not evaluation.explanation_options
    }
    table_paths = {
        "every scan, with its scores and volumes": scans_path,
        "the evidence by scan and region": get_cohort_table_path(output_dir, "evidence"),
        "the controls' volumes": get_controls_table_path(output_dir),
    }
    pairs_path = get_cohort_table_path(output_dir, "pairs")
    report = GroupReport(
        models=sections,
        summaries=_build_summary_sections(cohort, summary, excluded_models, output_dir)
        if summary
        else [],
        comparison=read_report_table(get_comparison_table_path(output_dir), output_dir),
        pairs=read_report_table(pairs_path, output_dir)
        if pairs_path.exists() and not removed_models
        else None,
        best_models=default_models & set(best_model_by_runner_up.values()),
        tables={
            title: f"group/{path.name}" for title, path in table_paths.items() if path.exists()
        },
        simulated=sorted(
            {evaluation.name for evaluation in evaluations if evaluation.simulated}
            | set(summary.simulated if summary else ()) - removed_models
        ),
        date=summary.date if summary else None,
    )
    template_helpers = {
        "charts": charts,
        "to_alphanumeric": to_alphanumeric,
        "draw_group_figures": draw_group_figures,
        "describe_group_methods": describe_group_methods,
        "format_p_value": group_tables.format_p_value,
        "min_agreement": MIN_AGREEMENT,
        "min_scan_count": MIN_SCAN_COUNT,
        "significance_level": SIGNIFICANCE_LEVEL,
    }
    return render_report("group.html", "group/figures", group=report, **template_helpers).save(
        get_group_report_path(output_dir)
    )


def _build_summary_sections(
    cohort: pd.DataFrame, summary: CohortSummary, excluded_models: set[str], output_dir: Path
) -> list[ScoresSection]:
    """Return a section for each model not in `excluded_models`, and one for unassigned scans.

    A scan without a score is listed under every model of its modality.
    """
    sections = []
    rows = cohort.assign(left_out=cohort.qc_reason)
    is_unassigned = rows.model.isna()
    for name, task in summary.tasks.items():
        is_model_row = rows.model == name
        is_model_row |= rows.model.isna() & rows.modality.isin(rows.modality[is_model_row])
        is_unassigned &= ~is_model_row
        if name not in excluded_models:
            scans = rows[is_model_row].reindex(columns=REVIEW_COLUMNS + list_task_columns(task))
            sections.append(_build_scores_section(name, task, 0.5, scans, summary, output_dir))
    if is_unassigned.any() and not (excluded_models and rows.qc[is_unassigned].ne("pass").all()):
        sections.append(
            _build_scores_section(
                NO_MODEL,
                BinaryTask(),
                0.5,
                rows.loc[is_unassigned, REVIEW_COLUMNS],
                summary,
                output_dir,
            )
        )
    return sections


def _build_scores_section(
    name: str,
    task: Task,
    threshold: float,
    scans: pd.DataFrame,
    summary: CohortSummary | None,
    output_dir: Path,
) -> ScoresSection:
    """Save the review and quartile tables of `scans`, and return the section of model `name`."""
    files = GroupFiles(output_dir, name)
    score_column, score_title = group_tables.choose_grouped_score(scans, task)
    scores_by_group = group_tables.compute_scores_by_group(scans, score_column)
    simulated = bool(summary and name in summary.simulated) or "simulated" in scans
    differences = (
        [difference for difference in summary.differences if difference.model == name]
        if summary
        else []
    )
    return ScoresSection(
        name=name,
        task=task,
        review=_save_table(
            files,
            "review",
            group_tables.build_review_table(scans, task, threshold),
            task,
            simulated,
        ),
        groups=_save_table(
            files, "groups", group_tables.build_quartile_table(scores_by_group), task, simulated
        )
        if scores_by_group
        else None,
        scores=scores_by_group,
        score_title=score_title,
        differences=[_load_difference(difference, files, simulated) for difference in differences],
        has_change_maps=_has_change_maps(name, output_dir),
    )


def _has_change_maps(model_name: str, output_dir: Path) -> bool:
    """Return whether evidence.tsv has a map of `model_name` against a first visit."""
    if not (path := get_cohort_table_path(output_dir, "evidence")).exists():
        return False
    table = pd.read_csv(path, sep="\t", usecols=["model", "explainer"], dtype=str)
    explainers = set(table.explainer[table.model == model_name])
    return any(METHODS[name].against_first_visit for name in explainers)


def _save_table(
    files: GroupFiles, name: str, table: pd.DataFrame, task: Task, simulated: bool
) -> Table:
    """Write `table` as the model's TSV file `name`, and return it as read from that file."""
    path = write_table(files.get_table_path(name), table, task=task, simulated=simulated)
    return read_report_table(path, files.output_dir, task)


def _load_difference(info: ClassDifference, files: GroupFiles, simulated: bool) -> Difference:
    """Load the region tests and the thresholded t map of the comparison in `info`."""
    t_path, p_path = (
        files.get_statistic_map_path(info.explainer, statistic, info.space) for statistic in "tp"
    )
    significant_map = None
    regions_path = files.get_region_tests_path(info.explainer)
    if (
        t_path.exists()
        and (is_significant := read_volume(p_path).voxels < SIGNIFICANCE_LEVEL).any()
    ):
        values = read_volume(t_path)
        map_info = MapInfo(
            model=info.model,
            architecture="",
            simulated=simulated,
            task=info.task,
            explainer=info.explainer,
            units="t",
            people=info.positives + info.negatives,
        )
        field_of_view_mask = values.with_voxels(np.ones_like(is_significant))
        significant_map = Map(
            info=map_info,
            values=values.with_voxels(values.voxels * is_significant),
            field_of_view_mask=field_of_view_mask,
            regions=Table([], ""),
        )
    regions = read_report_table(regions_path, files.output_dir) if regions_path.exists() else None
    return Difference(
        info=info,
        regions=regions,
        significant=significant_map,
        template=load_template_image(info.space),
    )


def _build_model_section(
    evaluation: Evaluation, cohort: pd.DataFrame, summary: CohortSummary | None, output_dir: Path
) -> ModelSection | None:
    """Save the tables of `evaluation` and return its section.

    Returns None for an unlabelled cohort, which gets only a summary section.
    """
    files = GroupFiles(output_dir, evaluation.name)
    task = evaluation.task
    scans = read_output_table(files.get_table_path("scans"), task=task)
    if summary and not is_labelled(scans, task).any():
        return None
    tables = {
        name: _save_table(files, name, table, task, evaluation.simulated)
        for name, table in group_tables.build_summary_tables(scans, evaluation).items()
        if len(table)
    }
    margins = cohort[["scan", "qc_margin", "qc_closest"]].drop_duplicates("scan")
    scans = scans.merge(margins, on="scan", how="left").assign(
        **{"simulated": True} if evaluation.simulated else {}
    )
    scores = _build_scores_section(
        evaluation.name, task, evaluation.model.threshold, scans, summary, output_dir
    )
    space = evaluation.preprocessing.space
    optional_maps = (
        _load_mean_map(evaluation, name, diagnosis, files)
        for name in METHODS
        if name in evaluation.explanations
        for diagnosis in reversed(task.groups)
    )
    maps = list(filter(None, optional_maps))
    template = load_template_image(space) if maps else None
    return ModelSection(
        evaluation=evaluation, tables=tables, mean_maps=maps, template=template, scores=scores
    )


def _load_mean_map(
    evaluation: Evaluation, explainer: str, diagnosis: str, files: GroupFiles
) -> Map | None:
    """Load the mean map of `explainer` for `diagnosis`, in log-odds if that file exists.

    The columns `evidence`, `evidence_low` and `evidence_high` of its regions are in the map's unit.
    """
    space = evaluation.preprocessing.space
    path = files.get_mean_map_path(explainer, diagnosis, space, "logodds")
    column = "log_odds"
    if not path.exists():
        path = files.get_mean_map_path(explainer, diagnosis, space)
        column = "evidence"
    if (info := read_record(get_sidecar_path(path), MapInfo)) is None:
        return None
    table = read_report_table(files.get_regions_path(explainer, diagnosis), files.output_dir)
    rows: list[Row] = [
        row | {f"evidence{suffix}": row.get(column + suffix) for suffix in ("", "_low", "_high")}
        for row in table.rows
        if row[column] is not None
    ]
    # Tables of peaks, and those written before 0.3.0, are stored in another order.
    rows.sort(key=lambda row: -abs(row["evidence"]))
    assessment = assess_maps(
        evaluation.explanations[explainer], model_works=evaluation.is_shown_to_work
    )
    values = read_volume(path)
    return Map(
        info=info,
        values=values,
        field_of_view_mask=values.with_voxels(np.ones(values.voxels.shape, bool)),
        regions=Table(rows, table.tsv),
        is_unsupported=assessment.outcome == "no",
    )
