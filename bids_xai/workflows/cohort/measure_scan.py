"""Measure the quality of the maps of one test scan."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pandas as pd
import torch
from nibabel import Nifti1Image

from bids_xai.anatomy.volumes import HIPPOCAMPI, compute_measures, estimate_head_size
from bids_xai.core.anatomy import HIPPOCAMPUS_LABELS
from bids_xai.errors import BadDataError
from bids_xai.evaluation.map_quality import (
    ScanInputs,
    ScanQuality,
    compute_agreement,
    make_randomised_copy,
    measure_scan,
)
from bids_xai.execution.context import Context
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.methods import METHODS
from bids_xai.models.predictor import Predictor
from bids_xai.outputs.records import Prediction
from bids_xai.space.images import read_image
from bids_xai.space.nifti import read_derivative
from bids_xai.workflows.planning.explainers import choose_explainers
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.explain import NO_ATLAS_MESSAGE, describe_map
from bids_xai.workflows.scan.job import PreprocessedScan
from bids_xai.workflows.scan.map_files import InputSpace
from bids_xai.workflows.scan.model_cache import get_cached_model, get_covariate_tensor
from bids_xai.workflows.scan.references import (
    derive_reference_seed,
    describe_missing_references,
    sample_references,
)


@dataclass(frozen=True)
class MapJob:
    scan: PreprocessedScan
    repeat: PreprocessedScan | None
    """Another scan of the same participant."""
    model: SelectedModel
    prediction: Prediction
    label: int
    """The scan's true label in the cohort's task."""
    is_target: bool
    """Whether that is the label of the explained class; always true for a quantity."""

    def __str__(self) -> str:
        return str(self.scan)


@dataclass(frozen=True)
class MapMeasurements:
    quality: ScanQuality
    regions: dict[str, pd.DataFrame]
    """The region table of each explainer, by name."""
    messages: list[str]


@lru_cache(maxsize=1)
def read_pathology_mask(path: Path) -> Nifti1Image:
    """Return the image at `path` as a binary mask. Raise `BadDataError` if it is empty."""
    mask = read_image(path)
    is_inside = mask.get_fdata(dtype="float32") > 0.5
    if not is_inside.any():
        raise BadDataError(f"{path}: the pathology mask is empty. Mark the region with ones.")
    return Nifti1Image(is_inside.astype("uint8"), mask.affine)


def measure_scan_maps(job: MapJob, context: Context) -> MapMeasurements:
    """Compute each explainer's map of `job.scan`, and return its metrics and region table."""
    settings = context.settings
    scan = job.scan
    card = job.model.card
    fold = job.prediction.fold
    cached_model = get_cached_model(job.model, context.device)
    space = InputSpace(scan, card.input)
    explainer = cached_model.get_explainer(fold, space.grid, context)
    explainer_names = choose_explainers(card, settings)
    image = cached_model.read_scaled_input(scan, fold)[0]
    covariates = get_covariate_tensor(scan)
    references = []
    messages = []
    pathology = None
    region_tables = {}
    if not card.input.is_native:
        reference_sample = sample_references(scan, job.prediction, job.model, context)
        if not (references := reference_sample.references):
            messages.append(describe_missing_references(job.model, reference_sample))
    if settings.pathology_mask and job.is_target:
        mask = read_pathology_mask(settings.pathology_mask)
        pathology = torch.from_numpy(space.resample_from_template(mask) > 0)
    by_region = any(METHODS[name].by_region for name in explainer_names)
    regions = space.atlas_regions if by_region else None
    if by_region and regions is None:
        messages.append(NO_ATLAS_MESSAGE)

    def compute_extra_metrics(name: str, heatmap: Heatmap) -> dict[str, float]:
        region_tables[name] = space.tabulate_regions(
            heatmap, describe_map(METHODS[name], card, settings)
        )
        metrics = _compute_hippocampus_metrics(scan, region_tables[name])
        if card.folds > 1:
            # In the previous fold, this participant is in the validation split, not in training.
            fold_pair = (fold, (fold - 2) % card.folds + 1) if fold else (1, 2)
            maps = [
                heatmap
                if map_fold == fold
                else _get_fold_explainer(explainer, cached_model.predictor, map_fold).explain(
                    name, image, covariates, references[: None if fold else 1], regions
                )
                for map_fold in fold_pair
            ]
            metrics["fold_agreement"] = compute_agreement(*maps)
        if job.repeat and not card.input.is_native:
            repeat_regions = (
                InputSpace(job.repeat, card.input).atlas_regions
                if METHODS[name].by_region
                else None
            )
            repeat_inputs = (
                cached_model.read_scaled_input(job.repeat, fold)[0],
                get_covariate_tensor(job.repeat),
            )
            repeat_heatmap = explainer.explain(name, *repeat_inputs, references, repeat_regions)
            metrics["repeat_agreement"] = compute_agreement(heatmap, repeat_heatmap)
        return metrics

    contrast = card.task.contrast
    inputs = ScanInputs(
        image=image,
        covariates=covariates,
        references=references,
        brain=torch.from_numpy(space.resample_from_scan(read_derivative(scan.files.mask)) > 0),
        pathology=pathology,
        regions=regions,
        is_positive=job.prediction.prediction != contrast.negative if contrast else None,
    )
    randomised_explainer = _get_randomised_explainer(explainer, settings.random_seed)
    seed = derive_reference_seed(scan, settings)
    quality = measure_scan(
        explainer,
        randomised_explainer,
        explainer_names,
        inputs,
        seed=seed,
        compute_extra_metrics=compute_extra_metrics,
    )
    return MapMeasurements(quality, region_tables, messages)


def _compute_hippocampus_metrics(scan: PreprocessedScan, regions: pd.DataFrame) -> dict[str, float]:
    """Return the mean evidence of both hippocampi, and their volume relative to head size."""
    if scan.volumetry is None:
        return {}
    rows = regions[regions.label.isin(HIPPOCAMPUS_LABELS)]
    volume_mm3 = compute_measures(scan.volumetry)[HIPPOCAMPI]
    if math.isnan(volume_mm3):
        return {}
    return {
        "hippocampus_evidence": float(rows.log_odds.fillna(rows.evidence).mean()),
        "hippocampus_volume": volume_mm3 / estimate_head_size(scan.volumetry),
    }


@lru_cache(maxsize=1)
def _get_randomised_explainer(explainer: Explainer, seed: int) -> Explainer:
    return explainer.with_model(make_randomised_copy(explainer.model, seed))


@lru_cache(maxsize=2)
def _get_fold_explainer(explainer: Explainer, predictor: Predictor, fold: int) -> Explainer:
    return explainer.with_model(predictor.get_module(fold))
