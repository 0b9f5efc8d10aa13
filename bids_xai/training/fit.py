"""Training of one fold: input scaling, optimisation, early stopping and calibration."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from tqdm import tqdm

from bids_xai.errors import BadDataError
from bids_xai.evaluation.results import FoldTraining
from bids_xai.evaluation.weights import compute_site_balanced_weights
from bids_xai.models.network import Network
from bids_xai.models.spec import NetworkSpec
from bids_xai.models.storage import AnyNetwork
from bids_xai.training import distributed, scaling
from bids_xai.training.calibration import Calibration, Prevalence
from bids_xai.training.checkpoint import Checkpoint, Progress
from bids_xai.training.cohort import Cohort
from bids_xai.training.objectives import create_objective
from bids_xai.training.recipes import Recipe
from bids_xai.training.trainer import Trainer

CHECKPOINT_SECONDS = 10.0
"""The minimum interval between checkpoints. A resumed run repeats unsaved epochs exactly."""
FIRST_BIAS = 3.0
"""For inputs of unit variance, this makes the state of most ReLUs independent of the scan."""
OUTPUT_GAIN = 0.1


@dataclass(frozen=True)
class FitResult:
    network: AnyNetwork
    scores: np.ndarray
    """Every scan's calibrated scores, as `compute_scores` defines them: log-odds or a quantity."""
    validation_scores: np.ndarray
    """Those of the validation scans, from a model that was not fitted to them."""
    summary: FoldTraining


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """How one fold is trained and calibrated."""

    recipe: Recipe
    seed: int
    device: str
    checkpoint: Path
    """The file from which an interrupted run resumes."""
    prevalence: Prevalence
    """The prevalence to which the scores are calibrated."""


class Fold:
    """The training and validation rows of one fold. Test scans are excluded."""

    def __init__(self, cohort: Cohort, split: pd.DataFrame, recipe: Recipe) -> None:
        self.number = int(split.fold.iloc[0])
        self.train = cohort.select_rows(split, "train")
        self.validation = cohort.select_rows(split, "validation")
        if split.participant_id.duplicated().any():
            raise ValueError(f"split lists a participant_id more than once in fold {self.number}.")
        self.objective = create_objective(cohort, self.train)
        for name, rows in (("training", self.train), ("validation", self.validation)):
            self.objective.check_rows(rows, f"The {name} scans of fold {self.number}")
        self.is_balanced = recipe.balance
        self.participants = cohort.participants[self.validation]
        labels = cohort.labels[self.validation]
        sites = cohort.sites[self.validation] * recipe.balance
        self.weights = compute_site_balanced_weights(self.participants, labels, sites)

    def fit_calibration(self, scores: np.ndarray, prevalence: Prevalence | None) -> Calibration:
        """Calibrate the validation scans' `scores` to `prevalence`; None is equal shares."""
        if not np.isfinite(scores).all():
            raise BadDataError(
                f"Training diverged in fold {self.number}. Check the scans' intensities, "
                "or try the other --recipe."
            )
        return self.objective.fit_calibration(
            scores,
            self.validation,
            self.weights,
            is_balanced=self.is_balanced,
            prevalence=prevalence,
        )

    def compute_validation_metrics(self, scores: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        """Return the metrics and each participant's loss, after calibrating `scores`.

        The uncalibrated loss would also rise with overconfidence, which calibration corrects.
        """
        objective = self.objective
        calibrated = self.fit_calibration(scores, None)(scores)
        losses = objective.compute_losses(calibrated, self.validation)
        _, participant_indices = np.unique(self.participants, return_inverse=True)
        participant_losses = np.bincount(participant_indices, losses * self.weights)
        metric = objective.compute_metric(calibrated, self.validation, self.weights)
        metrics = {
            "validation_loss": float(participant_losses.mean()),
            objective.validation_metric: metric,
        }
        return metrics, participant_losses


def compute_shared_prevalence(cohort: Cohort, split: pd.DataFrame) -> Prevalence:
    """Return the prevalence among `cohort`'s training and validation participants in `split`.

    Using one value for all folds makes their scores comparable.
    """
    rows = cohort.select_rows(split, "train", "validation")
    return create_objective(cohort, rows).compute_prevalence()


def apply_calibration(network: Network, calibration: Calibration) -> None:
    """Store `calibration` in the buffers of `network`."""
    network.temperature.fill_(calibration.temperature)
    network.intercept.copy_(torch.tensor(calibration.intercept))


def fit_fold(
    spec: NetworkSpec,
    cohort: Cohort,
    split: pd.DataFrame,
    recipe: Recipe,
    *,
    seed: int,
    device: str,
    checkpoint: Path,
    prevalence: Prevalence | None = None,
) -> FitResult:
    """Train and calibrate a new network on one fold.

    Args:
        spec: The architecture and input shape.
        cohort: The scans of all folds.
        split: This fold's rows of the split table.
        recipe: The training hyperparameters.
        seed: The seed of the initial weights, the batches and the augmentation.
        device: The torch device.
        checkpoint: The file from which the same run resumes. Under torchrun, every process calls
            this function and must be able to read it.
        prevalence: The calibration target; by default that of the fold's training and validation
            participants.

    Returns:
        The calibrated network, its scores for every scan, and the training summary.
    """
    fold = Fold(cohort, split, recipe)
    prevalence = prevalence or compute_shared_prevalence(cohort, split)
    network, covariates = initialize_network(spec, cohort, fold.train, recipe, [seed, fold.number])
    options = FitOptions(
        recipe=recipe, seed=seed, device=device, checkpoint=checkpoint, prevalence=prevalence
    )
    return fit_network(network, cohort, fold, covariates, options)


def initialize_network(
    spec: NetworkSpec, cohort: Cohort, rows: np.ndarray, recipe: Recipe, seed: list[int]
) -> tuple[Network, list[str]]:
    """Return a new network with its scaling fitted to `rows`, and the covariates that it uses."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.default_rng(seed).integers(2**62)))
        network = Network(spec)
    if recipe.smooth_start:
        apply_smooth_initialization(network)
    if network.architecture.global_pooling:
        scaling.fit_channel_means(network, cohort, rows)
    if recipe.standardise:
        scaling.fit_standardisation(network, cohort, rows)
    return network, scaling.fit_covariates(network, cohort, rows)


def fit_network(
    network: Network, cohort: Cohort, fold: Fold, covariates: list[str], options: FitOptions
) -> FitResult:
    """Train and calibrate a network whose first weights and input scaling are set.

    Args:
        network: Modified in place.
        cohort: All scans, including those that `fold` does not train on.
        fold: The training and validation rows of `cohort`.
        covariates: The names of the covariates that `network` uses, for the summary.
        options: The recipe, seed, device, checkpoint and prevalence.

    Returns:
        The calibrated network, its scores for every scan, and the training summary.
    """
    recipe = options.recipe
    seed = options.seed
    device = options.device
    data_identity = (
        cohort.checksum,
        cohort.participants.tolist(),
        fold.train.tolist(),
        fold.validation.tolist(),
    )
    initial_weights = next(network.features.parameters()).detach().flatten()[:8].tolist()
    fingerprint = hashlib.sha256(
        repr((network.spec, initial_weights, recipe, seed, fold.number, data_identity)).encode()
    )
    gpus = [torch.device(device)] if torch.device(device).type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        trainer = Trainer(network, cohort, recipe, device, fold.objective)
        checkpoint = Checkpoint(options.checkpoint, fingerprint.hexdigest())
        progress = _run_epochs(trainer, fold, checkpoint, seed)

    scores = trainer.predict_scores(np.arange(len(cohort)), torch.float32)
    calibration = fold.fit_calibration(scores[fold.validation], options.prevalence)
    network = trainer.averaged.cpu().eval()
    for weight in network.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    apply_calibration(network, calibration)
    metrics = fold.compute_validation_metrics(scores[fold.validation])[0]
    summary = FoldTraining(
        history=progress.history,
        best_epoch=progress.kept_epoch,
        temperature=calibration.temperature,
        intercept=calibration.intercept,
        prevalence=options.prevalence,
        covariates=covariates,
        **metrics,
    )
    scores = calibration(scores)
    return FitResult(network, scores, scores[fold.validation], summary)


def _run_epochs(trainer: Trainer, fold: Fold, checkpoint: Checkpoint, seed: int) -> Progress:
    """Run the remaining epochs, and load the selected weights into `trainer.averaged`."""
    recipe = trainer.recipe
    progress, best_state_dict = checkpoint.restore(trainer)
    distributed.wait_for_all()
    saved_at = time.monotonic()
    with tqdm(
        desc=f"Training {trainer.network.spec.architecture}, fold {fold.number}",
        total=recipe.epochs,
        initial=len(progress.history),
        unit="epoch",
        disable=None if distributed.is_main() else True,
    ) as progress_bar:
        while not progress.is_finished(recipe):
            loss = trainer.train_epoch(fold.train, len(progress.history), [seed, fold.number])
            metrics, losses = fold.compute_validation_metrics(
                trainer.predict_scores(fold.validation, trainer.dtype)
            )
            if progress.record_epoch({"train_loss": loss, **metrics}, losses, recipe):
                best_state_dict = {
                    name: tensor.clone() for name, tensor in trainer.averaged.state_dict().items()
                }
            is_checkpoint_due = (
                progress.is_finished(recipe) or time.monotonic() - saved_at >= CHECKPOINT_SECONDS
            )
            if is_checkpoint_due and distributed.is_main():
                checkpoint.save(trainer, progress, best_state_dict)
                saved_at = time.monotonic()
            progress_bar.set_postfix(metrics, refresh=False)
            progress_bar.update()
    trainer.averaged.load_state_dict(best_state_dict)
    return progress


@torch.no_grad()
def apply_smooth_initialization(network: Network) -> None:
    """Make the first filters spatially constant, activate their ReLUs and shrink the output.

    `network` then learns coarse, nearly linear differences before fine ones. With He initialisation
    it memorises a few dozen participants by random texture before it learns the class difference,
    and generalises worse than a linear model.
    """
    first_layer = network.features[0]
    last_layer = network.dense[-1]
    assert isinstance(first_layer, nn.Conv2d | nn.Conv3d) and isinstance(last_layer, nn.Linear)
    first_layer.weight.copy_(
        first_layer.weight.mean(dim=tuple(range(2, first_layer.weight.ndim)), keepdim=True)
    )
    nn.init.constant_(first_layer.bias, FIRST_BIAS)  # type: ignore[arg-type]
    last_layer.weight.mul_(OUTPUT_GAIN)
