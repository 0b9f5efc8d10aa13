"""The Occlusion Test, the baseline for the Swap Test in Nigri et al. 2020."""

from collections.abc import Sequence

import torch

from bids_xai.explain.heatmap import Trials
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches


def run_occlusion_trials(
    evaluator: PatchEvaluator,
    scan: Reference,
    references: Sequence[Reference],
    patches: Patches,
    *,
    reverse: bool,
) -> Trials:
    """Return the trials of `evaluator` on `scan` with each of `patches` set to zero.

    With `reverse`, each patch is inserted into an all-zero image. `references` is unused.
    """
    zeros = torch.zeros_like(scan.image)
    if reverse:
        empty_background = Reference(None, zeros, scan.covariates)
        return evaluator.run_trials([empty_background], [scan.image], patches, removes=False)
    return evaluator.run_trials([scan], [zeros], patches, removes=True)
