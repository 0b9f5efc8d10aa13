"""Membership-inference attacks on a network's weights, and the AUC of an attack.

The attacker holds the weights, a participant's scan and label, and the population's mean image.
A higher attack score claims that the participant was in the training set.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from torch import Tensor

from bids_xai.evaluation.auc import compute_auc, make_auc_sample_size
from bids_xai.evaluation.intervals import compute_wilson_interval
from bids_xai.evaluation.scorers import Scorer
from bids_xai.evaluation.weights import compute_participant_weights
from bids_xai.models.card import AttackResult
from bids_xai.models.network import Network
from bids_xai.models.storage import AnyNetwork

HIGH_PASS_SIGMA_VOXELS = 2
CONFIDENCE = "confidence"
CONFIDENCE_WITH_COVARIATES = "confidence_with_covariates"
GRADIENT = "gradient"


def apply_high_pass(images: Tensor) -> np.ndarray:
    """Subtract from `images` their Gaussian blur along the last two axes."""
    voxels = images.detach().numpy()
    return voxels - ndimage.gaussian_filter(voxels, HIGH_PASS_SIGMA_VOXELS, axes=(-2, -1))


def run_attacks(
    network: AnyNetwork,
    read_image: Callable[[int], np.ndarray],
    rows: pd.DataFrame,
    scorer: Scorer,
    covariates: np.ndarray | None = None,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Score every scan under each attack, with one scan in memory at a time.

    Args:
        network: One fold's network, in evaluation mode on the CPU.
        read_image: Returns the float32 image (C, X, Y, Z) at a scan index.
        rows: Each scan's `label`, or its `value`.
        scorer: That of the network's task.
        covariates: Each scan's age and sex, (scans, 2), if the network uses them.

    Returns:
        A score for each scan by attack, and the network's outputs given any `covariates`.
        `CONFIDENCE` is the log-odds of the true label, or the negated error of a quantity, and
        `CONFIDENCE_WITH_COVARIATES` the same given `covariates`. `GRADIENT` is the inner product
        of the high-pass-filtered, mean-centred scan with the high-pass-filtered input gradient at
        the mean image, in the direction of the scan's label or value.
    """

    def read_batch(index: int) -> Tensor:
        return network.scale_scans(torch.from_numpy(read_image(index))[None])

    def select_voxels(images: Tensor) -> Tensor:
        return network.select_input(images) if isinstance(network, Network) else images

    mean_image = torch.zeros(())
    for index in range(len(rows)):
        mean_image = mean_image + read_batch(index) / len(rows)
    mean_image.requires_grad_()
    gradient_details = [
        apply_high_pass(
            select_voxels(torch.autograd.grad(output, mean_image, retain_graph=True)[0])
        )
        for output in network(mean_image)[0]
    ]

    @torch.no_grad()
    def measure_scan(index: int) -> list[list[float]]:
        image = read_batch(index)
        detail = apply_high_pass(select_voxels(image - mean_image))
        products = [float(np.sum(detail * gradient, dtype=float)) for gradient in gradient_details]
        outputs = network(image)[0].tolist()
        if covariates is None:
            return [products, outputs, outputs]
        scan_covariates = torch.from_numpy(covariates[index])[None]
        return [products, outputs, network(image, scan_covariates)[0].tolist()]

    measures = np.array([measure_scan(index) for index in range(len(rows))])
    products, image_outputs, outputs = measures.swapaxes(0, 1)
    scores = {
        CONFIDENCE: scorer.compute_confidence(rows, image_outputs),
        GRADIENT: (scorer.encode_truth(rows) * products).sum(axis=1),
    }
    if covariates is not None:
        scores[CONFIDENCE_WITH_COVARIATES] = scorer.compute_confidence(rows, outputs)
    return scores, outputs


def compute_attack_auc(rows: pd.DataFrame, attack: str) -> AttackResult:
    """Measure how well an attack separates training participants from test participants.

    Args:
        rows: A row for each fold and scan, with `fold`, `participant_id`, `split` and a column of
            scores named `attack`. Validation scans are ignored.
        attack: The column of scores.

    Returns:
        The mean of the folds' AUCs, in which each participant has weight 1, and its 95% Wilson
        interval. The interval's sample size counts a participant once on each side, however many
        folds train on them.
    """
    rows = rows[rows.split.isin(("train", "test"))]
    fold_aucs = []
    for _, fold in rows.groupby("fold"):
        is_member = (fold.split == "train").to_numpy()
        weights = compute_participant_weights(fold.participant_id.to_numpy(dtype=str))
        fold_aucs.append(compute_auc(is_member, fold[attack].to_numpy(), weights))
    mean_auc = float(np.mean(fold_aucs))
    is_member = (rows.drop_duplicates(["participant_id", "split"]).split == "train").to_numpy()
    count = len(is_member)
    sample_size = make_auc_sample_size(is_member, np.ones(count), np.zeros(count, int))
    return AttackResult(auc=mean_auc, interval=compute_wilson_interval(mean_auc, sample_size))
