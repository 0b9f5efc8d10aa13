"""Measure the quality of a model's maps on its test scans, and write each class's mean map."""

import logging

import pandas as pd
import torch
from msgspec.structs import replace

from bids_xai.evaluation.map_assessment import Outcome, assess_maps
from bids_xai.evaluation.map_summary import (
    average_region_tables,
    compute_mean_map,
    summarise_map_quality,
)
from bids_xai.evaluation.results import MapSummary
from bids_xai.execution.context import Context, JobError
from bids_xai.execution.jobs import run_jobs
from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.methods import METHODS
from bids_xai.models.card import ModelCard
from bids_xai.models.published import PUBLISHED
from bids_xai.outputs.names import GroupFiles
from bids_xai.outputs.records import MapOptions
from bids_xai.outputs.tables import read_output_table
from bids_xai.settings import Settings
from bids_xai.space.nifti import write_image
from bids_xai.workflows.cohort.measure_scan import MapJob, MapMeasurements, measure_scan_maps
from bids_xai.workflows.cohort.sample import Sample
from bids_xai.workflows.planning.explainers import choose_explainers
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.explain import describe_map
from bids_xai.workflows.scan.job import KeyedPrediction
from bids_xai.workflows.scan.map_files import InputSpace, write_regions

logger = logging.getLogger(__name__)

DEFAULT_QUALITY_SCAN_COUNT = 50


def get_map_options(card: ModelCard, settings: Settings) -> MapOptions:
    """Return the options that determine the maps of the model `card` under `settings`."""
    published = PUBLISHED.get(card.network.architecture)
    default_scan_count = published.quality_scans if published else DEFAULT_QUALITY_SCAN_COUNT
    return MapOptions(
        explainers=choose_explainers(card, settings),
        patch_size=settings.patch_size,
        patch_stride=settings.patch_step,
        heatmap_scale=settings.heatmap_scale,
        n_references=settings.n_references,
        reference_draw=settings.reference_draw,
        quality_scans=default_scan_count
        if settings.quality_scans is None
        else settings.quality_scans,
        random_seed=settings.random_seed,
    )


def measure_maps(
    model: SelectedModel,
    sample: Sample,
    test_table: pd.DataFrame,
    scores: dict[str, KeyedPrediction | JobError],
    options: MapOptions,
    context: Context,
    *,
    is_validated: bool,
) -> dict[str, MapSummary]:
    """Measure each explainer's map quality, and write the mean maps and their region tables.

    Args:
        model: The model to explain.
        sample: The cohort's scans of the model's modality.
        test_table: The rows of the test scans.
        scores: The model's prediction or error, by scan name.
        options: The explainers, the number of scans to measure and the random seed.
        context: The run's settings and resources.
        is_validated: Whether the evaluation has shown that the model has predictive value.

    Returns:
        The quality summary of each explainer, by name.
    """
    jobs = []
    for row in _select_quality_scans(test_table, options).itertuples():
        other_scan_names = test_table.scan[
            (test_table.participant_id == row.participant_id) & (test_table.scan != row.scan)
        ]
        if options.explainers and isinstance(score := scores[row.scan], KeyedPrediction):
            repeat_scan = next((sample.usable[name] for name in other_scan_names), None)
            jobs.append(
                MapJob(
                    sample.usable[row.scan],
                    repeat_scan,
                    model,
                    score.prediction,
                    row.label,
                    row.label == sample.task.target_index,
                )
            )
    results = run_jobs(measure_scan_maps, jobs, context, title=f"Checking {model.card.name}'s maps")
    by_class: dict[str, list[MapMeasurements]] = {}
    messages = []
    for job, result in zip(jobs, results, strict=True):
        if isinstance(result, JobError):
            messages.append(result.message)
        else:
            by_class.setdefault(sample.task.groups[job.label], []).append(result)
            messages += result.messages
    for message in dict.fromkeys(messages):
        logger.warning("%s", message)
    qualities = [scan.quality for scans in by_class.values() for scan in scans]
    summaries = summarise_map_quality(qualities, seed=options.random_seed)
    if jobs and not model.card.input.is_native:
        space = InputSpace(jobs[0].scan, model.card.input)
        outcomes = {
            name: assess_maps(summary, model_works=is_validated).outcome
            for name, summary in summaries.items()
        }
        for diagnosis, scans in by_class.items():
            _write_mean_maps(diagnosis, scans, space, model.card, context.settings, outcomes)
    matched_variables = []
    if model.references and options.reference_draw == "matched":
        matched_variables = find_matched_variables(
            test_table[test_table.scan.isin([job.scan.scan.name for job in jobs])],
            read_output_table(model.references.get_table_path("references")),
            reference_count=options.n_references,
        )
    return {
        name: replace(summary, matched_variables=matched_variables)
        for name, summary in summaries.items()
    }


def find_matched_variables(
    scans: pd.DataFrame, candidates: pd.DataFrame, *, reference_count: int
) -> list[str]:
    """Return those of site, age and sex that affect which `candidates` become references.

    Args:
        scans: The explained scans, with these three columns. An unknown value is not matched.
        candidates: The table of a reference directory. Each fold and class is a separate pool.
        reference_count: The references per scan. A pool of at most this size is used whole.
    """
    # Format 1 has no `label` column.
    pool_columns = ["fold", "label" if "label" in candidates else "diagnosis"]
    pools = [
        pool
        for _, pool in candidates.groupby(pool_columns, dropna=False)
        if len(pool) > reference_count
    ]
    matched_variables = []
    for name in ("site", "age", "sex"):
        is_matched = scans[name].notna().any() and any(
            pool[name].nunique(dropna=False) > 1
            # Any age is nearer to some candidates than to others; a category must be equal.
            and (name == "age" or pool[name].isin(scans[name].dropna()).any())
            for pool in pools
            if name in pool
        )
        if is_matched:
            matched_variables.append(name)
    return matched_variables


def _select_quality_scans(test_table: pd.DataFrame, options: MapOptions) -> pd.DataFrame:
    """Select one scan per participant, balancing the classes. Sort by fold for cache hits."""
    participants = test_table.sample(frac=1, random_state=options.random_seed).drop_duplicates(
        "participant_id"
    )
    interleaved = participants.assign(turn=participants.groupby("label").cumcount()).sort_values(
        ["turn", "scan"]
    )
    return interleaved.head(options.quality_scans).sort_values(["fold", "scan"])


def _write_mean_maps(
    diagnosis: str,
    scans: list[MapMeasurements],
    space: InputSpace,
    card: ModelCard,
    settings: Settings,
    outcomes: dict[str, Outcome],
) -> None:
    """Write the mean map and region table of each explainer in `outcomes`, over `scans`."""
    files = GroupFiles(settings.output_dir, card.name)
    qualities = [scan.quality for scan in scans]
    for name, outcome in outcomes.items():
        if (mean_map := compute_mean_map(qualities, name)) is None:
            continue
        tables = [scan.regions[name] for scan in scans if name in scan.regions]
        info = describe_map(METHODS[name], card, settings)
        info = replace(info, diagnosis=diagnosis, people=len(tables))
        path = files.get_mean_map_path(name, diagnosis, space.scan.space)
        write_image(path, space.resample_to_template(mean_map), info)
        has_atlas = tables[0].name.notna().any()
        log_odds_map = compute_mean_map(qualities, name, log_odds=True) if has_atlas else None
        if log_odds_map is not None:
            write_image(
                files.get_mean_map_path(name, diagnosis, space.scan.space, "logodds"),
                space.resample_to_template(log_odds_map),
                replace(info, units="log-odds", scale="log-odds"),
            )
        if has_atlas:
            table = average_region_tables(
                tables,
                column="evidence" if log_odds_map is None else "log_odds",
                is_interpretable=outcome != "no",
            )
        else:  # Without an atlas, peak locations differ by participant and cannot be tested.
            field_of_view_mask = torch.ones_like(mean_map, dtype=torch.bool)
            table = space.tabulate_regions(Heatmap(mean_map, field_of_view_mask), info)
            table["clear"] = False
        write_regions(files.get_regions_path(name, diagnosis), table, info)
