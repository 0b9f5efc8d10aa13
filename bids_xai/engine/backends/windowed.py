"""What the backends share: the backgrounds' activations, the batches of pairs, the dense part."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bids_xai.engine.backends.dense import DenseExecutor
from bids_xai.engine.backends.protocol import (
    Background,
    ImagePair,
    ProgressCallback,
    stack_covariates,
)
from bids_xai.engine.graph.field_of_view import FieldOfView
from bids_xai.engine.graph.nodes import Node, find_last_uses
from bids_xai.engine.graph.plan import Plan
from bids_xai.engine.graph.selection import apply_selection
from bids_xai.engine.graph.stages.stage import SavedActivations
from bids_xai.engine.memory import allocate_feature_maps, concatenate_batches
from bids_xai.engine.patch_layout import PatchLayout

Activations = list[SavedActivations]
"""The saved activations of each stage, followed by the feature maps at the frontier."""

MAX_BATCH_BYTES = 2**26
"""The limit on the activations of the image pairs in one batch."""
MAX_BATCH_PAIRS = 8
MAX_DENSE_ROWS = 256
MAX_DENSE_VALUES = 2**22
"""The element count of the largest tensor in a batch of the dense part."""


class FrontierBatch(NamedTuple):
    """Some patches, ready for the dense part."""

    patch_indices: list[int]
    features: dict[Node, Tensor]
    """The full feature maps at the frontier, (patches, pairs, channels, ...)."""


class WindowedBackend(ABC):
    """Runs a plan without gradients, and recomputes only the activations that a patch affects.

    Args:
        plan: The plan of the network's graph.
        to_device: Moves a tensor to the network's device and precision.
        cache_bytes: The capacity of the cache for the activations of backgrounds with a key.
    """

    def __init__(
        self, plan: Plan, to_device: Callable[[Tensor], Tensor], *, cache_bytes: int
    ) -> None:
        self.plan = plan
        self.to_device = to_device
        self.field_of_view = FieldOfView(plan)
        self.dense_executor = DenseExecutor(plan.dense_nodes, plan.graph.output)
        self.nodes_to_free = find_last_uses([stage.inputs for stage in plan.stages], plan.frontier)
        largest = max(node.shape.numel() for node in (*plan.frontier, *plan.dense_nodes))
        self.dense_row_count = min(max(MAX_DENSE_VALUES // largest, 1), MAX_DENSE_ROWS)
        self.cache: dict[str | None, Activations] = {}
        self.cache_bytes = cache_bytes

    def evaluate_patches(
        self, pairs: Sequence[ImagePair], patches: PatchLayout, progress: ProgressCallback
    ) -> Tensor:
        """Implement `Backend.evaluate_patches`."""
        keys_in_use = {background.key for background, _ in pairs}
        has_single_background = all(background is pairs[0].background for background, _ in pairs)
        batch_activations = [self._get_activations(pairs[0].background, keys_in_use)]
        batch_size = min(
            max(MAX_BATCH_BYTES // count_bytes(batch_activations[0]), 1), MAX_BATCH_PAIRS
        )
        results = []
        for start in range(0, len(pairs), batch_size):
            batch = pairs[start : start + batch_size]
            if not has_single_background:
                batch_activations += [
                    self._get_activations(pair_background, keys_in_use)
                    for pair_background, _ in batch[len(batch_activations) :]
                ]
            results.append(
                self._evaluate_batch(
                    batch, _concatenate_activations(batch_activations), patches, progress
                )
            )
            if not has_single_background:
                batch_activations.clear()
        return torch.cat(results)

    @abstractmethod
    def propagate_patches(
        self, deltas: Mapping[Node, Tensor], activations: Activations, patches: PatchLayout
    ) -> Iterator[FrontierBatch]:
        """Take each patch that changes anything through the stages, in any order.

        Args:
            deltas: For each selection, source image minus background, (pairs, channels, ...).
            activations: Those of the backgrounds: one for each pair, or one for all.
            patches: The patches to replace.
        """

    def repeat_frontier(
        self, activations: Activations, patch_count: int, pair_count: int
    ) -> dict[Node, Tensor]:
        """Return a copy of the backgrounds' feature maps at the frontier for each patch."""
        return {
            node: allocate_feature_maps(
                features, (patch_count, pair_count), node.shape[1], node.shape[2:]
            ).copy_(features)
            for node, features in zip(self.plan.frontier, activations[-1], strict=True)
        }

    def _get_activations(self, background: Background, keys_in_use: set[str | None]) -> Activations:
        """Return the activations of `background` from the cache, or compute and cache them."""
        if background.key in self.cache:
            return self.cache[background.key]
        values = {
            node: self._select_voxels(node, background.image) for node, _ in self.plan.selections
        }
        activations = []
        for stage, nodes_to_free in zip(self.plan.stages, self.nodes_to_free, strict=True):
            values[stage.output], saved_activations = stage.forward_full(
                [values[node] for node in stage.inputs]
            )
            activations.append(saved_activations)
            for node in nodes_to_free:
                del values[node]
        activations.append(tuple(values[node] for node in self.plan.frontier))
        if background.key is not None:
            # Never evict a key in use: references that exceed the capacity would thrash.
            capacity = self.cache_bytes // count_bytes(activations)
            unused_keys = [key for key in self.cache if key not in keys_in_use]
            if unused_keys and len(self.cache) >= capacity:
                del self.cache[unused_keys[0]]
            if len(self.cache) < capacity:
                self.cache[background.key] = activations
        return activations

    def _select_voxels(self, node: Node, image: Tensor) -> Tensor:
        return self.to_device(apply_selection(node, image[None]))

    def _evaluate_batch(
        self,
        pairs: Sequence[ImagePair],
        activations: Activations,
        patches: PatchLayout,
        progress: ProgressCallback,
    ) -> Tensor:
        covariates = stack_covariates([background for background, _ in pairs])
        if covariates is not None:
            covariates = self.to_device(covariates)
        # A patch with a zero delta gets the background's output, bit for bit.
        background = FrontierBatch([0], self.repeat_frontier(activations, 1, len(pairs)))
        background_output = self._run_dense_part(background, covariates)
        outputs = background_output.expand(1 + len(patches), *background_output.shape[1:]).clone()
        deltas = {node: self._compute_delta(node, pairs) for node, _ in self.plan.selections}
        remaining_count = len(patches)
        for batch in self.propagate_patches(deltas, activations, patches):
            outputs[1:][batch.patch_indices] = self._run_dense_part(batch, covariates)
            remaining_count -= len(batch.patch_indices)
            progress(len(batch.patch_indices) * len(pairs))
        progress(remaining_count * len(pairs))
        return outputs.transpose(0, 1)

    def _compute_delta(self, node: Node, pairs: Sequence[ImagePair]) -> Tensor:
        """Return source image minus background in the selection `node`, (pairs, channels, ...)."""
        like = self.to_device(torch.empty(0))
        delta = allocate_feature_maps(like, [len(pairs)], node.shape[1], node.shape[2:])
        for row, (background, source_image) in zip(delta.split(1), pairs, strict=True):
            torch.sub(
                self._select_voxels(node, source_image),
                self._select_voxels(node, background.image),
                out=row,
            )
        return delta

    def _run_dense_part(self, batch: FrontierBatch, covariates: Tensor | None) -> Tensor:
        """Return the outputs (patches, pairs, ...) of `batch`."""
        patch_count = len(batch.patch_indices)
        values = {node: rows.flatten(0, 1)[:, None] for node, rows in batch.features.items()}
        if self.plan.graph.covariates and covariates is not None:
            values[self.plan.graph.covariates] = covariates.repeat(patch_count, 1)[:, None]
        return self.dense_executor(values).unflatten(0, (patch_count, -1))


def count_bytes(activations: Activations) -> int:
    return sum(
        tensor.nbytes
        for tensor in {tensor for saved_activations in activations for tensor in saved_activations}
    )


def _concatenate_activations(activations: Sequence[Activations]) -> Activations:
    if len(activations) == 1:
        return activations[0]
    return [
        tuple(map(concatenate_batches, zip(*saved_activations, strict=True)))
        for saved_activations in zip(*activations, strict=True)
    ]
