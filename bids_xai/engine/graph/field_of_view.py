"""The voxels that can affect a network's output: those that are not cropped, skipped or dropped."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.plan import Plan
from bids_xai.engine.graph.selection import CHANNEL_DIMENSION
from bids_xai.engine.graph.stages.linear import GlobalMean
from bids_xai.engine.patch_layout import MaskedBoxes, PatchLayout


class FieldOfView:
    """For each selection of a plan, masks along X, Y and Z whose outer product is in view.

    The dense part is assumed to read all of its inputs.
    """

    def __init__(self, plan: Plan) -> None:
        used_indices = _find_used_indices(plan)
        spatial_shape = plan.graph.image.shape[2:]
        self.masks: list[list[Tensor]] = []
        for node, placements in plan.selections:
            masks = [torch.zeros(length, dtype=torch.bool) for length in spatial_shape]
            for mask, (dimension, coordinates) in zip(masks, placements, strict=True):
                if dimension != CHANNEL_DIMENSION:
                    coordinates = coordinates[sorted(used_indices[node, dimension - 2])]
                mask[coordinates] = True
            self.masks.append(masks)

    def compute_voxel_mask(self) -> Tensor:
        """Return a mask (X, Y, Z) of the voxels in the field of view."""
        return _combine_masks(self.masks)

    def compute_patch_mask(self, patches: PatchLayout) -> Tensor:
        """Return whether each of `patches` contains a voxel in the field of view."""
        if isinstance(patches, MaskedBoxes):
            return patches.intersects_mask(self.compute_voxel_mask())
        return _combine_masks(
            [
                [
                    patches.compute_coverage(axis)[:, mask].any(dim=1)
                    for axis, mask in enumerate(masks)
                ]
                for masks in self.masks
            ]
        )


def _find_used_indices(plan: Plan) -> dict[tuple[Node, int], set[int]]:
    """Return the indices that the output depends on, by feature map and spatial axis."""
    used_indices: dict[tuple[Node, int], set[int]] = defaultdict(set)
    for node in plan.frontier:
        for index, length in enumerate(node.shape[2:]):
            used_indices[node, index].update(range(length))
    for stage in reversed(plan.stages):
        for index, axis in enumerate(stage.axes):
            reads_all_inputs = isinstance(stage, GlobalMean)
            input_indices = axis.get_input_indices(
                range(axis.input_size) if reads_all_inputs else used_indices[stage.output, index]
            )
            for node in stage.inputs:
                used_indices[node, index] |= input_indices
    return used_indices


def _combine_masks(masks: Sequence[Sequence[Tensor]]) -> Tensor:
    """Return the union of the outer products of `masks`, (X, Y, Z)."""
    return torch.stack([x[:, None, None] & y[:, None] & z for x, y, z in masks]).any(dim=0)
