"""A common interface to all attribution methods, with caching across scans."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor, nn

from bids_xai.errors import UsageError
from bids_xai.explain.dispatch import PATCH_FUNCTIONS, load_gradient_function
from bids_xai.explain.gradients import compute_gradient_heatmap
from bids_xai.explain.heatmap import Heatmap, Trials
from bids_xai.explain.input_validation import Reference, validate_covariates, validate_image
from bids_xai.explain.methods import METHODS
from bids_xai.explain.paired_ensemble import Mapper, PairedFolds
from bids_xai.explain.partition import Regions
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches, Size, validate_patch_size
from bids_xai.models.network import Ensemble

CACHE_BYTES = 2**29
MAX_CACHED_TRIALS = 3
"""Swap Tests cached for reuse by refinement: standard, with noise, and reversed."""


class _CacheEntry(NamedTuple):
    scan: Reference
    """Keeps the image alive, so that its address in `key` cannot be reused."""
    key: tuple[object, ...]
    trials: Trials


class Explainer:
    """Explains scans with one model. Its weights and the images must not change between calls.

    Args:
        model: A network or an ensemble.
        patch_size: In voxels.
        patch_stride: By default the patch size.
        min_patch_size: The refined Swap Test's smallest patch; by default a quarter of the size.
        scale: The unit of the patch tests: "probability" or "log-odds".
        pair_folds: In an ensemble's Swap Test, give each fold one reference and not all of them.
        mapper: Runs the paired folds, such as a thread pool's `map`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        patch_size: Size,
        patch_stride: Size | None = None,
        min_patch_size: Size | None = None,
        scale: str = "probability",
        pair_folds: bool = False,
        mapper: Mapper = map,
    ) -> None:
        self.model = model
        self.scale = scale
        self.patch_size = patch_size
        self.patch_stride = patch_stride
        self.min_patch_size = min_patch_size or [
            max(length // 4, 1) for length in validate_patch_size(patch_size, "patch_size")
        ]
        self.pair_folds = pair_folds
        self.mapper = mapper
        self._trial_cache: deque[_CacheEntry] = deque(maxlen=MAX_CACHED_TRIALS)
        self.paired_folds = None
        if pair_folds and isinstance(model, Ensemble):
            self.paired_folds = PairedFolds(
                list(model.members), cache_bytes=CACHE_BYTES, mapper=mapper
            )

    def with_model(self, model: nn.Module) -> "Explainer":
        """Return an explainer for `model` with the same options."""
        return Explainer(
            model,
            patch_size=self.patch_size,
            patch_stride=self.patch_stride,
            min_patch_size=self.min_patch_size,
            scale=self.scale,
            pair_folds=self.pair_folds,
            mapper=self.mapper,
        )

    @cached_property
    def evaluator(self) -> PatchEvaluator:
        return PatchEvaluator(self.model, cache_bytes=CACHE_BYTES)

    def explain(
        self,
        name: str,
        image: Tensor,
        covariates: Tensor | None,
        references: Sequence[Reference],
        regions: Regions | None = None,
    ) -> Heatmap:
        """Compute the heatmap of one scan.

        Args:
            name: A key of `METHODS`.
            image: The scan, (C, X, Y, Z).
            covariates: Its age and sex (2,), or None.
            references: The reference scans, for a swap method.
            regions: The scan's regions, for a method with `by_region`.

        Returns:
            The heatmap on the grid of `image`.
        """
        if name not in METHODS:
            raise UsageError(f"The explainer is one of {', '.join(METHODS)}; got {name!r}.")
        scan = Reference(None, validate_image(image), validate_covariates(covariates))
        if not METHODS[name].by_patch:
            return compute_gradient_heatmap(
                METHODS[name], load_gradient_function(name), self.model, scan
            )
        trials = self.run_trials(name, scan, references, regions, reverse=False)
        return Heatmap.from_trials(
            trials, scale=self.scale, note=self._get_evaluator(name).get_note()
        )

    def run_trials(
        self,
        name: str,
        scan: Reference,
        references: Sequence[Reference],
        regions: Regions | None = None,
        *,
        reverse: bool,
    ) -> Trials:
        """Run the patch method `name` on `scan` and return its trials.

        `references` and `regions` are as in `explain`. `reverse` exchanges the roles of background
        and source image.
        """
        method = METHODS[name]
        evaluator = self._get_evaluator(name)
        if method.refines:
            coarse_patches = Patches(scan.image.shape[1:], self.patch_size)
            coarse_trials = self._run_cached(
                method.refines, scan, references, coarse_patches, reverse
            )
            return PATCH_FUNCTIONS[name](
                evaluator, scan, references, coarse_trials, min_patch_size=self.min_patch_size
            )
        if not method.by_region:
            return self._run_cached(name, scan, references, self.make_patches(scan.image), reverse)
        if regions is None:
            raise UsageError(f"`regions` is required for explainer {name!r}; got None.")
        return PATCH_FUNCTIONS[name](evaluator, scan, references, regions, reverse=reverse)

    def _run_cached(
        self,
        name: str,
        scan: Reference,
        references: Sequence[Reference],
        patches: Patches,
        reverse: bool,
    ) -> Trials:
        """Return cached trials if there are any; otherwise run the method `name`."""
        reference_keys = [reference.key for reference in references]
        cache_key = (
            name,
            scan.image.data_ptr(),
            repr(scan.covariates),
            reference_keys,
            patches.stride,
            reverse,
        )
        for entry in self._trial_cache:
            if entry.key == cache_key:
                return entry.trials
        trials = PATCH_FUNCTIONS[name](
            self._get_evaluator(name), scan, references, patches, reverse=reverse
        )
        if None not in reference_keys and METHODS[name].needs_references:
            self._trial_cache.append(_CacheEntry(scan, cache_key, trials))
        return trials

    def make_patches(self, image: Tensor) -> Patches:
        """Return the patch grid that covers `image` (C, X, Y, Z)."""
        return Patches(image.shape[1:], self.patch_size, self.patch_stride)

    def _get_evaluator(self, name: str) -> PatchEvaluator | PairedFolds:
        is_swap_method = METHODS[name].needs_references or METHODS[name].against_first_visit
        return self.paired_folds if self.paired_folds and is_swap_method else self.evaluator
