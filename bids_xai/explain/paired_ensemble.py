"""An ensemble's Swap Test in which each fold is paired with one reference.

Five folds and five references give five trials a patch instead of 25. Their mean estimates the same
map, and their variance covers both the choice of fold and the choice of reference.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from bids_xai.explain.heatmap import Trials
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.partition import Partition
from bids_xai.explain.patch_evaluator import PatchEvaluator

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def pair_folds_with_references(fold_count: int, reference_count: int) -> list[tuple[int, int]]:
    """Return each trial's fold and reference index. The shorter range cycles, so all are used.

    >>> pair_folds_with_references(3, 2)
    [(0, 0), (1, 1), (2, 0)]
    """
    return sorted(
        (trial % fold_count, trial % reference_count)
        for trial in range(max(fold_count, reference_count))
    )


class PairedFolds:
    """A substitute for the `PatchEvaluator` of an ensemble, with one evaluator for each fold."""

    def __init__(self, folds: Sequence[nn.Module], *, cache_bytes: int, mapper: Mapper) -> None:
        self.evaluators = [
            PatchEvaluator(fold, cache_bytes=cache_bytes // len(folds)) for fold in folds
        ]
        self.mapper = mapper

    def get_note(self) -> str:
        return self.evaluators[0].get_note()

    def run_trials(
        self,
        backgrounds: Sequence[Reference],
        source_images: Sequence[Tensor],
        patches: Partition,
        *,
        removes: bool,
    ) -> Trials:
        """As `PatchEvaluator.run_trials`, in the order of `pair_folds_with_references`."""
        pairs = list(product(backgrounds, source_images))
        assignments = pair_folds_with_references(len(self.evaluators), len(pairs))

        def run_fold(fold: int) -> list[Trials]:
            fold_pairs = (pairs[index] for fold_index, index in assignments if fold_index == fold)
            return [
                self.evaluators[fold].run_trials(
                    [background], [source_image], patches, removes=removes
                )
                for background, source_image in fold_pairs
            ]

        trials = [
            result
            for fold_trials in self.mapper(run_fold, range(len(self.evaluators)))
            for result in fold_trials
        ]
        return replace(
            trials[0],
            before=torch.cat([result.before for result in trials]),
            after=torch.cat([result.after for result in trials]),
        )
