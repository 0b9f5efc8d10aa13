"""The windows that patches make in a selection, where they enter the graph."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bids_xai.engine.backends.batched.windows import Boxes, Spans, extract_shared
from bids_xai.engine.graph.selection import (
    CHANNEL_DIMENSION,
    Selection,
    find_region_boxes,
    select_label_map,
)
from bids_xai.engine.patch_layout import BoxGrid, MaskedBoxes, PatchLayout


class PatchProjection(NamedTuple):
    """Every patch of a layout, in one selection."""

    spans: Spans
    compute_masks: Callable[[np.ndarray, Boxes], list[Tensor]]
    """Maps patch indices and their boxes to factors whose product is 1 in the patch, else 0."""


def project_patches(
    selection: Selection, patches: PatchLayout, device: torch.device
) -> PatchProjection:
    """Return where `patches` lie in `selection`, with masks that are made on `device`."""
    if isinstance(patches, MaskedBoxes):
        return _project_regions(selection, patches, device)
    return _project_grid(selection, patches, device)


def _project_grid(selection: Selection, grid: BoxGrid, device: torch.device) -> PatchProjection:
    spatial_shape = selection.node.shape[2:]
    starts = np.zeros((len(grid), len(spatial_shape)), int)
    stops = starts + spatial_shape
    grid_indices = np.unravel_index(np.arange(len(grid)), grid.counts)
    coverages = []
    for axis, (dimension, coordinates) in enumerate(selection.placements):
        coverage = grid.compute_coverage(axis)[:, coordinates].numpy() > 0
        coverage = coverage[grid_indices[axis]]
        coverages.append((dimension, coverage))
        if dimension != CHANNEL_DIMENSION:
            starts[:, dimension - 2] = coverage.argmax(axis=1)
            stops[:, dimension - 2] = coverage.shape[1] - coverage[:, ::-1].argmax(axis=1)
    is_present = np.all([coverage.any(axis=1) for _, coverage in coverages], axis=0)

    def compute_masks(indices: np.ndarray, boxes: Boxes) -> list[Tensor]:
        masks = []
        for dimension, coverage in coverages:
            mask = coverage[indices]
            if dimension != CHANNEL_DIMENSION:
                offsets = np.arange(boxes.shape[dimension - 2])
                mask = np.take_along_axis(mask, boxes.origins[:, [dimension - 2]] + offsets, axis=1)
            shape = [len(indices), *[1] * len(selection.node.shape)]
            shape[1 + dimension] = -1
            masks.append(torch.from_numpy(mask.reshape(shape)).to(device, non_blocking=True))
        return masks

    return PatchProjection(Spans.from_bounds(starts, stops * is_present[:, None]), compute_masks)


def _project_regions(
    selection: Selection, regions: MaskedBoxes, device: torch.device
) -> PatchProjection:
    label_map = select_label_map(selection.node, regions)
    bounds = np.zeros((len(regions), label_map.ndim - 1, 2), int)
    for index, box in enumerate(find_region_boxes(label_map, regions)):
        if box:
            bounds[index] = [(span.start, span.stop) for span in box]
    label_map = label_map.to(device, non_blocking=True)

    def compute_masks(indices: np.ndarray, boxes: Boxes) -> list[Tensor]:
        labels = (
            torch.from_numpy(indices + 1)
            .to(device, non_blocking=True)
            .view(-1, 1, *[1] * label_map.ndim)
        )
        return [extract_shared(label_map[None], boxes) == labels]

    return PatchProjection(Spans.from_bounds(bounds[..., 0], bounds[..., 1]), compute_masks)
