"""The Swap Test of Nigri et al. 2020."""

from collections.abc import Sequence

from bids_xai.errors import UsageError
from bids_xai.explain.heatmap import Trials
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.partition import Partition
from bids_xai.explain.patch_evaluator import PatchEvaluator


def run_swap_trials(
    evaluator: PatchEvaluator,
    scan: Reference,
    references: Sequence[Reference],
    patches: Partition,
    *,
    reverse: bool,
) -> Trials:
    """Return the trials of `evaluator` on `references` with each of `patches` from `scan`.

    With `reverse`, `scan` is the background and the patches come from the references.
    """
    if not references:
        raise UsageError("The Swap Test needs at least one reference; got none.")
    for reference in references:
        if reference.image.shape != scan.image.shape:
            raise UsageError(
                f"Each reference must have the image's shape, {tuple(scan.image.shape)}; "
                f"got {tuple(reference.image.shape)}. Register them to one grid."
            )
    if reverse:
        source_images = [reference.image for reference in references]
        return evaluator.run_trials([scan], source_images, patches, removes=True)
    return evaluator.run_trials(references, [scan.image], patches, removes=False)
