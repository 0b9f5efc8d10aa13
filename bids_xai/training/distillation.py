"""Distillation from leave-one-out scores, which limits what weights reveal of their cohort.

A network that is fitted to labels is more confident on its training participants than on others.
The student is instead fitted to the score that each participant gets from a ridge regression
without that participant, so its scores on members are distributed like those on non-members.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from bids_xai.evaluation.weights import compute_site_balanced_weights
from bids_xai.models.card import ModelCard
from bids_xai.models.network import Network, compute_scores
from bids_xai.models.storage import AnyNetwork
from bids_xai.training import scaling
from bids_xai.training.batches import augment_input, prepare_input
from bids_xai.training.calibration import Calibration, Prevalence
from bids_xai.training.cohort import COVARIATES, ArrayFile, Cohort
from bids_xai.training.fine_tuning import extract_features
from bids_xai.training.fit import apply_calibration, initialize_network
from bids_xai.training.hardware import upload_array
from bids_xai.training.linear_probe import attach_linear_head, set_head, to_storable_network
from bids_xai.training.objectives import create_objective
from bids_xai.training.recipes import Recipe, get_recipe
from bids_xai.training.ridge import SD_FLOOR_FRACTION, fit_ridge
from bids_xai.training.trainer import Trainer

METHOD = "leave-one-out distillation"
SMOOTH_START_EPOCHS = 10
MAX_SHIFT_MM = 6
"""Random shifts of the standardised input keep the student from fitting individual anatomy."""
SCANNER_CHANGE_FACTOR = 0.5
MIN_MARGIN_REDUCTION = 0.3
"""The minimum fraction of the distance between the class means that is removed from the targets. It
offsets the student's tendency to score non-members closer to zero than members."""
MAX_EFFECT_SIZE = 1.8
"""Cohen's d of the targets. Well-separated targets approach the labels, and leak as those do."""
TARGET_SD = 2.0
BLOCK_MM = 4
EDGE_SCALE_MM = 2
SYMMETRIC_BLOCK_SAMPLES = 5
COVARIATE_VARIANCE_FRACTION = 0.05
"""The variance of age and of sex in the ridge's features, relative to that of the whole image."""


def distill_folds(
    card: ModelCard,
    originals: Sequence[AnyNetwork],
    cohort: Cohort,
    splits: pd.DataFrame,
    *,
    device: str,
) -> list[AnyNetwork]:
    """Fit a student for each fold, on that fold's training and validation participants.

    Args:
        card: The original model's card. Its digest is the seed, which the copy does not store.
        originals: Each fold's network. A fine-tuned one gives the student its convolutions;
            otherwise the student starts from new weights.
        cohort: The scans of all folds.
        splits: A row for each fold and participant: `fold`, `participant_id` and `split`.
        device: Where to train.

    Returns:
        The calibrated students, in evaluation mode on the CPU.
    """
    students = []
    for original, (fold, split) in zip(originals, splits.groupby("fold"), strict=True):
        rows = cohort.select_rows(split, "train", "validation")
        if card.tuned_from:
            student, scores = _fit_student_head(original, cohort, rows, device)
        else:
            seed = [int(card.digest[:15], 16), int(fold)]
            student, scores = _train_student(card, cohort, rows, seed, device)
        prevalence = list(card.class_prevalences[1:]) or card.prevalence
        _calibrate_student(student, scores, cohort, rows, prevalence)
        students.append(to_storable_network(student.eval()))
    return students


def compute_targets(cohort: Cohort, features: ArrayFile, rows: np.ndarray) -> pd.DataFrame:
    """Return the target scores by participant ID, from the scans at `rows` only."""
    scores = fit_ridge(cohort, features, rows, within_sites=True).leave_one_out_scores
    labels = cohort.table.groupby("participant_id").label.max()[scores.index]
    class_means = scores.groupby(labels).mean()
    own_class_means = class_means.loc[labels].to_numpy()
    # The margin and the spread are along the line between the two most distant classes. A
    # regression has one group, and so no margin to reduce.
    differences = (class_means.to_numpy()[:, None] - class_means.to_numpy()).reshape(
        -1, scores.shape[1]
    )
    direction = max(differences, key=np.linalg.norm)
    margin = max(float(np.linalg.norm(direction)), scaling.EPSILON)
    within_class_sd = ((scores - own_class_means) @ direction).std() / margin
    reduction = max(MIN_MARGIN_REDUCTION, 1 - MAX_EFFECT_SIZE * within_class_sd / margin)
    centre = class_means.mean().to_numpy()
    targets = scores - reduction * (own_class_means - centre) - centre
    return TARGET_SD * targets / max(targets.std().max(), scaling.EPSILON)


class StudentTrainer(Trainer):
    """Regresses the scores of randomly shifted inputs on `targets`, which has a row per scan."""

    def __init__(
        self,
        network: Network,
        cohort: Cohort,
        recipe: Recipe,
        device: str,
        *,
        targets: np.ndarray,
        max_shift_voxels: int,
    ) -> None:
        super().__init__(network, cohort, recipe, device)
        self.targets = torch.tensor(targets, dtype=torch.float32, device=self.device)
        self.max_shift_voxels = max_shift_voxels

    def _compute_loss(self, rows: np.ndarray, seeds: np.ndarray, scan_count: int) -> Tensor:
        inputs = []
        for row, seed in zip(rows, seeds, strict=True):
            rng = np.random.default_rng(seed)
            image = augment_input(self.network, self.images.read_image(row), self.recipe, rng)
            shifts = rng.integers(-self.max_shift_voxels, self.max_shift_voxels + 1, image.ndim - 1)
            padding = [size for shift in shifts.tolist() for size in (-shift, shift)]
            inputs.append(functional.pad(image, padding))
        logits = self._compute_logits(self.model, inputs, rows, self.dtype)[:scan_count]
        targets = self.targets[upload_array(rows[:scan_count], self.device)]
        return functional.mse_loss(compute_scores(logits), targets.squeeze(1), reduction="sum")


def _train_student(
    card: ModelCard, cohort: Cohort, rows: np.ndarray, seed: list[int], device: str
) -> tuple[Network, np.ndarray]:
    """Return a new network of the card's architecture, and its scores at `rows`."""
    estimates_age = card.task.covariate == "age"
    recipe = get_recipe("default", card.network.architecture, estimates_age=estimates_age)
    if not recipe.mirror:  # The recipe for age is already augmented enough.
        recipe = replace(
            recipe,
            epochs=SMOOTH_START_EPOCHS if recipe.smooth_start else recipe.epochs,
            shift_voxels=0,
            scanner_changes=SCANNER_CHANGE_FACTOR * recipe.scanner_changes,
        )
    network, _ = initialize_network(card.network, cohort, rows, recipe, seed)
    scaling.round_cohort_statistics(network, has_template=cohort.template is not None)
    for index, name in enumerate(COVARIATES):
        if name not in card.covariates:
            network.covariate_scale[index] = 0

    if recipe.mirror:
        features = _compute_symmetric_features(cohort, rows, card.input.resolution_mm)
    else:
        features = _compute_block_features(network, cohort, rows, card.input.resolution_mm)
    targets = compute_targets(cohort, features, rows).reindex(cohort.table.participant_id)
    # The ridge scores a participant who converts on the positive scans only.
    has_final_label = cohort.labels == cohort.table.groupby("participant_id").label.transform("max")
    target_rows = np.intersect1d(
        rows, np.flatnonzero(targets[0].notna().to_numpy() & has_final_label)
    )
    needs_shifts = not (network.architecture.global_pooling or recipe.shift_voxels)
    max_shift = needs_shifts * MAX_SHIFT_MM / card.input.resolution_mm
    trainer = StudentTrainer(
        network,
        cohort,
        recipe,
        device,
        targets=targets.to_numpy(),
        max_shift_voxels=round(max_shift),
    )
    for epoch in trange(recipe.epochs, desc="Distilling", unit="epoch", disable=None, leave=False):
        trainer.train_epoch(target_rows, epoch, seed)
    scores = trainer.predict_scores(rows, torch.float32)
    student = trainer.averaged.cpu()
    for weight in student.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return student, scores


def _compute_block_features(
    network: Network, cohort: Cohort, rows: np.ndarray, resolution_mm: float
) -> ArrayFile:
    """Smoothed block means of each standardised input, followed by the scaled age and sex."""
    pool = functional.avg_pool3d if network.spec.slice_axis is None else functional.avg_pool2d
    block_voxels = math.ceil(BLOCK_MM / resolution_mm)
    blocks = ArrayFile(cohort.scratch)
    for row in range(len(cohort)):
        image = pool(prepare_input(network, cohort.read_image(row)), block_voxels)
        blocks.append(pool(image, 3, stride=1).flatten().numpy())
    mean = sum(blocks[row].astype(float) for row in rows) / len(rows)
    total_variance = np.mean([np.square(blocks[row] - mean).sum() for row in rows])
    covariates = cohort.covariates - network.covariate_offset.numpy()
    covariates = np.nan_to_num(covariates * network.covariate_scale.numpy())
    covariates *= np.sqrt(COVARIATE_VARIANCE_FRACTION * total_variance)
    features = ArrayFile(cohort.scratch)
    for row in range(len(cohort)):
        features.append(np.concatenate([blocks[row], covariates[row]]))
    return features


def _compute_symmetric_features(
    cohort: Cohort, rows: np.ndarray, resolution_mm: float
) -> ArrayFile:
    """Standardised block means of each image and of its edge strength, averaged over both sides.

    A ridge regression on these estimates age as well as the network does; on intensities it cannot.
    """
    blocks = ArrayFile(cohort.scratch)
    for row in range(len(cohort)):
        image = torch.from_numpy(cohort.read_image(row))
        image = functional.avg_pool3d(image, math.ceil(EDGE_SCALE_MM / resolution_mm))
        edges = torch.stack(torch.gradient(image, dim=(1, 2, 3))).square().sum(dim=0).sqrt()
        maps = torch.cat([image, edges])
        block_shape = [min(length, SYMMETRIC_BLOCK_SAMPLES) for length in maps.shape[1:]]
        blocks.append(functional.avg_pool3d(maps + maps.flip(1), block_shape).flatten(1).numpy())
    mean = sum(blocks[row].astype(float) for row in rows) / len(rows)
    sd = np.sqrt(sum(np.square(blocks[row] - mean) for row in rows) / len(rows))
    scale = sd + SD_FLOOR_FRACTION * sd.mean(axis=1, keepdims=True) + scaling.EPSILON
    features = ArrayFile(cohort.scratch)
    for row in range(len(cohort)):
        features.append((blocks[row] / scale).ravel())
    return features


def _fit_student_head(
    original: AnyNetwork, cohort: Cohort, rows: np.ndarray, device: str
) -> tuple[Network, np.ndarray]:
    """Return `original`'s convolutions with a new linear layer, and its scores at `rows`."""
    student = attach_linear_head(original, cohort.task.output_count)
    features = extract_features(student, cohort, device)
    targets = compute_targets(cohort, features, rows)
    ridge = fit_ridge(cohort, features, rows, within_sites=True, targets=targets)
    set_head(student, ridge.weights, ridge.intercept)
    return student, ridge(features, rows)


def _calibrate_student(
    student: Network, scores: np.ndarray, cohort: Cohort, rows: np.ndarray, prevalence: Prevalence
) -> None:
    """Calibrate on the members, whose scores the audit requires to resemble non-members'."""
    objective = create_objective(cohort, rows)
    scale = max(float(scores.std(axis=0).max()), scaling.EPSILON) / objective.score_sd
    scan_attributes = cohort.participants[rows], cohort.labels[rows], cohort.sites[rows]
    weights = compute_site_balanced_weights(*scan_attributes)
    centre = np.average(scores, axis=0, weights=weights)
    calibration = objective.fit_calibration(
        (scores - centre) / scale, rows, weights, is_balanced=True, prevalence=prevalence
    )
    temperature = scale * calibration.temperature
    intercept = np.asarray(calibration.intercept) - centre / temperature
    apply_calibration(student, Calibration(temperature, intercept.tolist()))
