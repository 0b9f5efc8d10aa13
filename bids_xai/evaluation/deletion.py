"""Deletion curves: the prediction as patches are replaced in order of relevance, or at random."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from bids_xai.explain.explainer import Explainer
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.methods import QUANTITY
from bids_xai.explain.patches import Patches

FRACTIONS = (0.0, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
"""Fractions of the patches replaced; denser near 0, where a good map has most of its effect."""
RANDOM_ORDER_COUNT = 2


class DeletionTest:
    """Replaces a scan's patches with its first reference's, identically for each explainer."""

    def __init__(
        self,
        explainer: Explainer,
        scan: Reference,
        references: Sequence[Reference],
        generator: torch.Generator,
        *,
        is_positive: bool | None = None,
    ) -> None:
        self.evaluator = explainer.evaluator
        self.is_quantity = explainer.scale == QUANTITY
        self.scan = scan
        self.references = references
        self.tiles = Patches(scan.image.shape[1:], explainer.patch_size)
        self.orders = [
            torch.randperm(len(self.tiles), generator=generator) for _ in range(RANDOM_ORDER_COUNT)
        ]
        self.cached_log_odds = {frozenset[int](): self._compute_log_odds(scan.image)}
        # A regression output has no threshold, so measure it relative to the reference's score.
        self.neutral = 0.0
        if self.is_quantity and references:
            self.neutral = self._compute_log_odds(references[0].image)
        if is_positive is None:
            is_positive = self.cached_log_odds[frozenset()] >= self.neutral
        self.is_positive = is_positive

    def compute_curves(self, relevance: Tensor) -> np.ndarray | None:
        """Return the predicted class's probability (2, fractions), or None without references.

        The first row replaces patches by descending `relevance`, and the second in random order.
        """
        if not self.references:
            return None
        # Shuffle first, so that ties are not broken in anatomical order.
        shuffled = self.orders[0]
        means = self.tiles.compute_means(relevance).float().flatten()[shuffled]
        order = shuffled[means.argsort(descending=True, stable=True)]
        return np.stack([self._compute_curve(order), self._random_curve])

    @cached_property
    def _random_curve(self) -> np.ndarray:
        return np.mean([self._compute_curve(order) for order in self.orders], axis=0)

    def _compute_curve(self, order: Tensor) -> np.ndarray:
        image = self.scan.image.clone()
        source_image = self.references[0].image
        boxes = list(self.tiles)
        log_odds = []
        replaced_count = 0
        for fraction in FRACTIONS:
            count = round(fraction * len(order))
            for index in order[replaced_count:count].tolist():
                image[:, *boxes[index]] = source_image[:, *boxes[index]]
            replaced = frozenset(order[:count].tolist())
            replaced_count = count
            if replaced not in self.cached_log_odds:
                self.cached_log_odds[replaced] = self._compute_log_odds(image)
            log_odds.append(self.cached_log_odds[replaced])
        margins = (np.array(log_odds) - self.neutral) * (1 if self.is_positive else -1)
        return margins if self.is_quantity else expit(margins)

    def _compute_log_odds(self, image: Tensor) -> float:
        return float(self.evaluator.compute_log_odds(image[None], self.scan.covariates))


def compute_max_deletion_gain(curves: np.ndarray) -> float:
    """Return the gain of `curves` if the first patch had the reference's full effect."""
    return float(np.trapezoid(curves[1] - curves[1, -1], FRACTIONS))


def compute_deletion_gain(curves: np.ndarray) -> float:
    """Return the area between the two `curves`; positive if the map's order outperforms random."""
    return float(np.trapezoid(curves[1] - curves[0], FRACTIONS))
