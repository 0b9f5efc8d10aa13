"""A per-worker cache that loads each model once and reuses it for all scans."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bids_xai.execution.context import Context
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.methods import MIN_PATCH_SIZE_MM, QUANTITY
from bids_xai.models.predictor import Predictor
from bids_xai.space.grid import Grid
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.inputs import read_input
from bids_xai.workflows.scan.job import PreprocessedScan


class CachedModel:
    """A loaded model and its most recently used explainer."""

    def __init__(self, model: SelectedModel, device: str) -> None:
        self.predictor = Predictor.load(model.directory, model.card, device=device)
        self._explainer: tuple[object, Explainer] | None = None

    def read_scaled_input(
        self, scan: PreprocessedScan, fold: int | None
    ) -> tuple[Tensor, str | None]:
        """Return the input of `scan` scaled for `fold`, and its gradient matching method."""
        card = self.predictor.card
        image, gradient_match = read_input(
            scan.inputs[card.input].path, card.gradients, name=str(scan)
        )
        return self.predictor.scale_image(torch.from_numpy(image), fold), gradient_match

    def get_explainer(self, fold: int | None, grid: Grid, context: Context) -> Explainer:
        """Return the explainer for `fold` and `grid`, with the patch options of `context`.

        Only the most recent explainer is cached, because each stores the activations of its
        references.
        """
        settings = context.settings

        def convert_mm_to_voxels(length_mm: float) -> tuple[int, ...]:
            voxel_counts = np.clip(np.round(length_mm / grid.spacing_mm), 1, grid.shape)
            return tuple(voxel_counts.astype(int).tolist())

        patch_size = convert_mm_to_voxels(settings.patch_size)
        patch_stride = convert_mm_to_voxels(settings.patch_step)
        cache_key = fold, patch_size, patch_stride, settings.heatmap_scale, context.threads
        if self._explainer is None or self._explainer[0] != cache_key:
            explainer = Explainer(
                self.predictor.get_module(fold),
                patch_size=patch_size,
                patch_stride=patch_stride,
                min_patch_size=convert_mm_to_voxels(MIN_PATCH_SIZE_MM),
                scale=QUANTITY if self.predictor.task.unit else settings.heatmap_scale,
                pair_folds=self.predictor.card.pairs_folds,
                mapper=context.map,
            )
            self._explainer = cache_key, explainer
        return self._explainer[1]


get_cached_model = lru_cache(maxsize=4)(CachedModel)


def get_covariate_tensor(scan: PreprocessedScan) -> Tensor:
    """Return the age and sex of `scan` as a tensor."""
    return torch.tensor(list(scan.scan.phenotype.covariates.values()))
