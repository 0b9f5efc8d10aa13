"""The refined Swap Test, which recursively splits the patches with the most evidence.

The effects of small patches are weak and do not sum to their parent's, so they only determine how
the parent's evidence is distributed. The map's mean over each patch of the Swap Test equals that
patch's value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_xai.explain.heatmap import Trials
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches, Size, validate_patch_size
from bids_xai.explain.swap import run_swap_trials

MAX_SPLIT_COUNT = 8
"""The number of patches split in each round, which bounds the cost."""
MIN_EVIDENCE_FRACTION = 0.05
"""A patch with less than this fraction of the round's maximum evidence is not split."""
MIN_SIZE_FRACTION = 0.75
"""A half may be this fraction of `min_patch_size`, so that odd sizes can approach it."""


@dataclass(frozen=True)
class RefinedTrials(Trials):
    """The trials of one round of splitting, linked to those of the previous round."""

    coarse: Trials
    parent_indices: Tensor
    """For each patch, the flat index of the coarse patch that contains it."""
    is_split: Tensor
    """Whether each coarse patch was split."""

    @property
    def patch_voxel_count(self) -> int:
        """The voxel count of a patch of the first round."""
        if isinstance(self.coarse, RefinedTrials):
            return self.coarse.patch_voxel_count
        return math.prod(_get_patches(self.coarse).size)

    def compute_effects(self, scale: str) -> Tensor:
        """Return the evidence density in `scale`, per volume of a patch of the first round."""
        parent_indices = self.parent_indices.flatten()
        child_effects = super().compute_effects(scale).flatten(1)
        parent_effects = self.coarse.compute_effects(scale).flatten(1)[:, parent_indices]

        def sum_over_siblings(values: Tensor) -> Tensor:
            sums = values.new_zeros(len(values), self.is_split.numel())
            return sums.index_add_(1, parent_indices, values)[:, parent_indices]

        volumes = _compute_relative_volumes(self)[None]
        # Distribute the siblings' interaction in proportion to their absolute effects.
        interaction = parent_effects * sum_over_siblings(volumes) - sum_over_siblings(child_effects)
        total_magnitude = sum_over_siblings(child_effects.abs())
        densities = (child_effects + interaction * child_effects.abs() / total_magnitude) / volumes
        return densities.where(total_magnitude > 0, parent_effects).view_as(self.after)


def refine_trials(
    evaluator: PatchEvaluator,
    scan: Reference,
    references: Sequence[Reference],
    trials: Trials,
    *,
    min_patch_size: Size,
) -> Trials:
    """Repeatedly halve the patches with the most evidence.

    Args:
        evaluator, scan, references: Those that produced `trials`.
        trials: The result of a Swap Test.
        min_patch_size: The size in voxels at which splitting stops.

    Returns:
        The trials of the last round, or `trials` if no patch was split.
    """
    min_size = MIN_SIZE_FRACTION * np.array(validate_patch_size(min_patch_size, "refine_to"))
    while any(
        axes := (np.divide(_get_patches(trials).size, 2) >= np.maximum(min_size, 1)).tolist()
    ):
        if not (is_split := _select_patches_to_split(trials)).any():
            break
        halves = _get_patches(trials).split_in_half(axes)
        parent_indices = _find_parent_indices(halves, _get_patches(trials))
        halves.selection_mask = is_split[parent_indices]
        child_trials = run_swap_trials(evaluator, scan, references, halves, reverse=trials.removes)
        in_field_of_view = trials.in_field_of_view.flatten()[parent_indices]
        trials = RefinedTrials(
            halves,
            child_trials.before,
            child_trials.after,
            in_field_of_view,
            child_trials.removes,
            trials,
            parent_indices,
            is_split,
        )
    return trials


def _get_patches(trials: Trials) -> Patches:
    assert isinstance(trials.patches, Patches)
    return trials.patches


def _compute_relative_volumes(trials: Trials) -> Tensor:
    """Return each patch's volume as a fraction of the first-round patch that contains it."""
    volumes = (
        _get_patches(trials).to_blocks(trials.in_field_of_view).compute_volumes().flatten().double()
    )
    index = torch.arange(len(volumes))
    while isinstance(trials, RefinedTrials):
        index = trials.parent_indices.flatten()[index]
        trials = trials.coarse
    return volumes / index.bincount(volumes)[index]


def _select_patches_to_split(trials: Trials) -> Tensor:
    """Return a mask of the patches to split, ranked by log-odds so that all scales agree."""
    evidence = trials.compute_effects("log-odds").mean(
        dim=0
    ).flatten().abs() * _compute_relative_volumes(trials)
    if isinstance(trials, RefinedTrials):
        evidence *= trials.is_split[trials.parent_indices.flatten()]
    top_indices = evidence.argsort(descending=True, stable=True)[:MAX_SPLIT_COUNT]
    is_split = torch.zeros_like(evidence, dtype=torch.bool)
    is_split[top_indices] = evidence[top_indices] > MIN_EVIDENCE_FRACTION * evidence.max()
    return is_split


def _find_parent_indices(halves: Patches, patches: Patches) -> Tensor:
    indices_by_axis = (
        np.searchsorted([span.stop for span in parent_spans], [span.stop for span in child_spans])
        for parent_spans, child_spans in zip(patches.spans, halves.spans, strict=True)
    )
    return torch.from_numpy(np.ravel_multi_index(np.ix_(*indices_by_axis), patches.counts))
