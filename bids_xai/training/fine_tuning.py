"""Fine-tuning: a ridge head on a model's frozen features, then optionally its last convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace as replace_fields
from tqdm import tqdm

from bids_xai.engine import FastKernelMode
from bids_xai.evaluation.results import FoldTraining
from bids_xai.models.network import Network
from bids_xai.models.storage import AnyNetwork
from bids_xai.torch_compat import FULL_PRECISION
from bids_xai.training.batches import prepare_input
from bids_xai.training.calibration import Calibration, Prevalence
from bids_xai.training.cohort import ArrayFile, Cohort
from bids_xai.training.fit import FitOptions, FitResult, Fold, apply_calibration, fit_network
from bids_xai.training.linear_probe import (
    GraphWithHead,
    attach_linear_head,
    set_head,
    to_storable_network,
    unfreeze_last_convolutions,
)
from bids_xai.training.objectives import create_objective
from bids_xai.training.recipes import Recipe
from bids_xai.training.ridge import fit_ridge


class FineTuner:
    """Starts each fold from the source fold whose features have the lowest leave-one-out error.

    Source folds that agree on their original task can differ widely on a new one.
    """

    def __init__(self, sources: Sequence[AnyNetwork], cohort: Cohort, device: str) -> None:
        self.sources = sources
        self.cohort = cohort
        self.device = device

    def fit_fold(
        self,
        split: pd.DataFrame,
        recipe: Recipe,
        *,
        seed: int,
        checkpoint: Path,
        prevalence: Prevalence,
    ) -> FitResult:
        """Fine-tune on one fold's `split`. The arguments and result are those of `fit.fit_fold`."""
        fold = Fold(self.cohort, split, recipe)
        # Leave-one-out validates the head, so without tuned layers it can use validation rows too.
        rows = fold.train if recipe.tuned_layers else np.r_[fold.train, fold.validation]
        ridges = [
            fit_ridge(self.cohort, features, rows, within_sites=True) for features in self._features
        ]
        best_index = int(np.argmin([ridge.error for ridge in ridges]))
        network = attach_linear_head(self.sources[best_index], self.cohort.task.output_count)
        ridge = ridges[best_index]
        objective = create_objective(self.cohort, rows)
        if recipe.tuned_layers:
            # Training goes on from the head's fit, in the units of the objective's targets.
            set_head(network, ridge.weights / objective.scale, ridge.intercept / objective.scale)
            unfreeze_last_convolutions(network, recipe.tuned_layers)
            if isinstance(network, GraphWithHead):  # its shapes cannot be checked for bfloat16
                recipe = replace(recipe, mixed_precision=False)
            options = FitOptions(
                recipe=recipe,
                seed=seed,
                device=self.device,
                checkpoint=checkpoint,
                prevalence=prevalence,
            )
            result = fit_network(network, self.cohort, fold, [], options)
            assert isinstance(result.network, Network)
            network = result.network
            scores = result.scores
            validation_scores = result.validation_scores
            summary = result.summary
        else:
            calibration = Calibration(1.0, objective.get_prior(prevalence).tolist())
            set_head(network, ridge.weights, ridge.intercept)
            apply_calibration(network, calibration)
            scores = calibration(ridge(self._features[best_index], np.arange(len(self.cohort))))
            # The validation participants were fitted too, so take their leave-one-out scores.
            held_out = ridge.leave_one_out_scores.reindex(fold.participants, fill_value=0)
            held_out_scores = held_out.to_numpy().reshape(scores[fold.validation].shape)
            validation_scores = calibration(held_out_scores)
            summary = FoldTraining(
                history=[],
                best_epoch=0,
                temperature=calibration.temperature,
                intercept=calibration.intercept,
                prevalence=prevalence,
                covariates=[],
                **fold.compute_validation_metrics(held_out_scores / objective.scale)[0],
            )
        source_fold = best_index + 1 if len(self.sources) > 1 else None
        summary = replace_fields(summary, source_fold=source_fold)
        return FitResult(to_storable_network(network), scores, validation_scores, summary)

    @cached_property
    def _features(self) -> list[ArrayFile]:
        networks = map(attach_linear_head, self.sources)
        return [extract_features(network, self.cohort, self.device) for network in networks]


@torch.no_grad()
def extract_features(network: Network, cohort: Cohort, device: str) -> ArrayFile:
    """Return the input of `network`'s dense layers for each scan of `cohort`."""
    features = ArrayFile(cohort.scratch)
    network.to(device)
    for row in tqdm(range(len(cohort)), "Features", disable=None, leave=False):
        image = prepare_input(network, cohort.read_image(row))[None]
        with FULL_PRECISION, FastKernelMode():
            features.append(network.pool_features(network.features(image))[0].cpu().numpy())
    network.cpu()
    return features
