"""Quality metrics of one scan's maps: Table II of Nigri et al. 2020, and further sanity checks."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from bids_xai.errors import UsageError
from bids_xai.evaluation.deletion import (
    DeletionTest,
    compute_deletion_gain,
    compute_max_deletion_gain,
)
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.heatmap import Heatmap, Trials
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.methods import METHODS, QUANTITY
from bids_xai.explain.model_inspection import get_builtin_networks
from bids_xai.explain.partition import Regions
from bids_xai.explain.patches import Blocks, Patches
from bids_xai.models.network import Network

NOISE_SIGMA = 0.02
EDGE_VOXELS = 2
FLAT_LOG_ODDS = 1e-5
"""Smaller differences between trials are rounding errors."""
IMAGE_SAMPLE_SIZE = 2**16


@dataclass(frozen=True)
class MapQuality:
    metrics: dict[str, float]
    """NaN where undefined."""
    deletion: np.ndarray | None
    """(2, fractions): by relevance, and in random order."""
    blocks: Blocks
    log_odds_blocks: Blocks | None = None
    """Only for a refined map on the probability scale, whose densities can exceed 1."""


@dataclass(frozen=True)
class ScanQuality:
    maps: dict[str, MapQuality]
    """By explainer."""
    image_sample: Tensor
    """The same voxels of every scan, scaled so that L2 distances estimate the whole images'."""


@dataclass(frozen=True, kw_only=True)
class ScanInputs:
    """One scan, with the references and masks against which its maps are measured."""

    image: Tensor
    covariates: Tensor | None = None
    references: Sequence[Reference]
    """If empty, the Swap Tests and the deletion curves are left out."""
    brain: Tensor
    """The brain mask, on the image's grid."""
    pathology: Tensor | None = None
    """The mask of the region in which the evidence is expected."""
    regions: Regions | None = None
    """Required by the methods with `by_region`, which are otherwise left out."""
    is_positive: bool | None = None
    """Whether the references should lower the explained score; by default if it is positive."""


def make_randomised_copy(model: nn.Module, seed: int) -> nn.Module:
    """Return a copy of `model` with random weights drawn from `seed`.

    Built-in networks keep their input scaling, and get new weights and no calibration. In other
    networks, each kernel and matrix is redrawn with its original RMS, which preserves the scale of
    the activations.
    """
    copy = deepcopy(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for network in get_builtin_networks(copy):
            untrained = Network(network.spec).to(network.temperature)
            network.features = untrained.features
            network.dense = untrained.dense
            network.temperature = untrained.temperature
            network.intercept = untrained.intercept
        if not get_builtin_networks(copy):
            _redraw_weights(copy)
    return copy


@torch.no_grad()
def _redraw_weights(model: nn.Module) -> None:
    weights = [weight for weight in model.parameters() if weight.ndim > 1]
    if not weights:
        raise UsageError("The model has no weights to randomise: none is among its parameters.")
    for weight in weights:
        weight.copy_(torch.randn(weight.shape) * float(weight.square().mean().sqrt()))


def measure_scan(
    explainer: Explainer,
    randomised: Explainer,
    names: Sequence[str],
    inputs: ScanInputs,
    *,
    seed: int,
    compute_extra_metrics: Callable[[str, Heatmap], dict[str, float]] | None = None,
) -> ScanQuality:
    """Measure the quality of one scan's maps.

    Args:
        explainer: Explains with the trained model.
        randomised: Explains with a copy of the model whose weights are random.
        names: The keys in `METHODS` of the maps to measure.
        inputs: The scan, its references and its masks.
        seed: The seed of the noise and of the random deletion orders.
        compute_extra_metrics: Returns more metrics for a method's name and map.

    Returns:
        The metrics of each map that `inputs` allows.
    """
    image = inputs.image.cpu()
    brain = inputs.brain.cpu().bool()
    covariates = inputs.covariates
    references = inputs.references
    regions = inputs.regions
    pathology = inputs.pathology
    scan = Reference(None, image, covariates)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(image.shape, generator=generator).mul_(NOISE_SIGMA).mul_(brain)
    deletion = DeletionTest(explainer, scan, references, generator, is_positive=inputs.is_positive)
    zones = {"outside_brain": ~brain, "mask_edge": compute_mask_edge(brain)}
    maps = {}
    noisy_image = image + noise
    primary_patch_means = None
    for name in sorted(names, key=list(METHODS).index):
        method = METHODS[name]
        if (method.needs_references and not references) or (method.by_region and regions is None):
            continue
        heatmap = explainer.explain(name, image, covariates, references, regions)
        untrained_heatmap = randomised.explain(name, image, covariates, references, regions)
        noisy_heatmap = explainer.explain(name, noisy_image, covariates, references, regions)
        metrics = compute_continuity(heatmap, noisy_heatmap, noise) | compute_evidence_fractions(
            heatmap, zones
        )
        metrics["random_weights_correlation"] = compute_correlation(
            heatmap.values[heatmap.seen].abs(), untrained_heatmap.values[heatmap.seen].abs()
        )
        if METHODS[name].by_patch:
            for key, source, standard in (
                ("selectivity", explainer, heatmap.trials),
                ("selectivity_random_weights", randomised, untrained_heatmap.trials),
            ):
                assert standard is not None
                reverse = source.run_trials(name, scan, references, regions, reverse=True)
                metrics[key] = compute_selectivity(
                    standard, reverse, quantity=explainer.scale == QUANTITY
                )
        negate = METHODS[name].signed and not deletion.is_positive
        relevance = -heatmap.values if negate else heatmap.values
        if pathology is not None:
            metrics |= compute_pathology_hit_rate(
                relevance, explainer.make_patches(image), pathology.cpu(), brain
            )
        curves = deletion.compute_curves(relevance)
        if curves is not None:
            metrics["deletion_gain"] = compute_deletion_gain(curves)
            metrics["deletion_room"] = compute_max_deletion_gain(curves)
            metrics["is_positive"] = deletion.is_positive
        patch_means = deletion.tiles.compute_means(
            heatmap.values if method.signed else heatmap.values.abs()
        )
        if primary_patch_means is None:
            primary_patch_means = patch_means
        else:
            primary_values = primary_patch_means if method.signed else primary_patch_means.abs()
            metrics["lead_agreement"] = compute_correlation(
                patch_means.flatten(), primary_values.flatten()
            )
        metrics |= compute_extra_metrics(name, heatmap) if compute_extra_metrics else {}
        log_odds_blocks = None
        if method.refines and heatmap.scale == "probability":
            log_odds_blocks = replace(heatmap, scale="log-odds").to_blocks()
        maps[name] = MapQuality(metrics, curves, heatmap.to_blocks(), log_odds_blocks)
    return ScanQuality(maps, _sample_voxels(image))


def compute_selectivity(standard: Trials, reverse: Trials, *, quantity: bool = False) -> float:
    """Return Pearson's r over patches between `standard` and `reverse`; NaN for a constant map.

    It compares probabilities or, with `quantity`, the regression output.
    """
    log_odds_effects = [
        trials.compute_effects("log-odds")[:, trials.in_field_of_view]
        for trials in (standard, reverse)
    ]
    if any((effects - effects[:, :1]).abs().max() < FLAT_LOG_ODDS for effects in log_odds_effects):
        return np.nan
    # An effect is the probability minus a constant, which preserves precision near 1.
    first, second = (
        trials.compute_effects(QUANTITY if quantity else "probability").mean(dim=0)[
            trials.in_field_of_view
        ]
        * (-1 if trials.removes else 1)
        for trials in (standard, reverse)
    )
    return compute_correlation(first, second)


def compute_continuity(heatmap: Heatmap, noisy: Heatmap, noise: Tensor) -> dict[str, float]:
    """Return the change from `heatmap` to `noisy`, per the paper's text and per its formula."""
    change = (noisy.values - heatmap.values).double()
    return {
        "continuity": float(change.norm()),
        "continuity_ratio": float(change.abs().sum() / noise.double().norm()),
    }


def compute_agreement(first: Heatmap, second: Heatmap) -> float:
    """Return Pearson's r of two maps: by region if both swapped the same regions, else by voxel."""
    if first.regions and second.regions and first.regions.labels == second.regions.labels:
        trials = [heatmap.trials for heatmap in (first, second) if heatmap.trials]
        return compute_correlation(
            *(map_trials.compute_effects(first.scale).mean(dim=0) for map_trials in trials)
        )
    field_of_view_mask = first.seen & second.seen
    return compute_correlation(first.values[field_of_view_mask], second.values[field_of_view_mask])


def compute_correlation(first: Tensor, second: Tensor) -> float:
    """Return Pearson's r of the vectors `first` and `second`; NaN if either is constant."""
    if first.min() == first.max() or second.min() == second.max():
        return np.nan
    return float(torch.stack([first, second]).double().corrcoef()[0, 1])


def compute_evidence_fractions(heatmap: Heatmap, zones: dict[str, Tensor]) -> dict[str, float]:
    """Return each zone's fraction of the absolute evidence and of the field of view's volume."""
    magnitude = heatmap.values.abs()
    fractions = {}
    for name, zone in zones.items():
        fractions[name] = float((magnitude * zone).sum() / magnitude.sum())
        fractions[f"{name}_volume"] = float((zone & heatmap.seen).sum() / heatmap.seen.sum())
    return fractions


def compute_mask_edge(brain: Tensor) -> Tensor:
    """Return the voxels within `EDGE_VOXELS` of the surface of `brain`, except at image borders."""
    return _dilate_mask(brain) & _dilate_mask(~brain)


def _dilate_mask(mask: Tensor) -> Tensor:
    for axis in (0, 1, 2) * EDGE_VOXELS:
        previous = mask.movedim(axis, 0)
        mask = mask.clone()
        mask.movedim(axis, 0)[1:] |= previous[:-1]
        mask.movedim(axis, 0)[:-1] |= previous[1:]
    return mask


def compute_pathology_hit_rate(
    relevance: Tensor, patches: Patches, pathology: Tensor, brain: Tensor
) -> dict[str, float]:
    """Return whether the most relevant patch overlaps `pathology`, and the chance rate."""
    means = patches.compute_means(relevance).flatten()
    overlaps_pathology = patches.compute_means(pathology).flatten() > 0
    in_brain = patches.compute_means(brain).flatten() > 0
    # Grad-CAM of a 2D+C network ties along the slice axis: average over the tied patches.
    is_maximum = means >= means.max() - 1e-6 * means.max().abs()
    return {
        "pathology_hit_rate": float(overlaps_pathology[is_maximum].double().mean()),
        "pathology_hit_chance": float(overlaps_pathology[in_brain].double().mean()),
    }


def _sample_voxels(image: Tensor) -> Tensor:
    if image.numel() <= IMAGE_SAMPLE_SIZE:
        return image.flatten().clone()
    generator = torch.Generator().manual_seed(0)
    voxels = torch.randint(image.numel(), (IMAGE_SAMPLE_SIZE,), generator=generator)
    return image.flatten()[voxels] * (image.numel() / IMAGE_SAMPLE_SIZE) ** 0.5
