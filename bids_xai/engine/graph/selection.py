"""Map patches from the image to feature maps after crops, flips and slices-to-channels reshapes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import torch
from scipy import ndimage
from torch import Tensor

from bids_xai.engine.geometry import Box, make_full_box
from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.operators import RESHAPES
from bids_xai.engine.graph.stages.stage import Window
from bids_xai.engine.patch_layout import BoxGrid, MaskedBoxes, PatchLayout

CHANNEL_DIMENSION = 1
BATCH_SLABS = 8
"""The batch size for patches of a 2D+C network that differ only in their slices."""


class Placement(NamedTuple):
    """The dimension of a feature map that corresponds to one axis of the image."""

    dimension: int
    coordinates: Tensor
    """At each index of that dimension, the voxel's index along the image's axis."""


class Selection(NamedTuple):
    """A feature map (1, channels, ...) whose values are voxels of the image."""

    node: Node
    placements: list[Placement]
    """For X, Y and Z."""


class PatchWindows(NamedTuple):
    """The current windows of a group of patches as it propagates through the graph."""

    patch_indices: list[int]
    windows: dict[Node, Window]
    """The window at each changed node that a later stage reads."""


def apply_selection(node: Node, image: Tensor) -> Tensor:
    """Return the value of the selection `node` for `image` (1, C, X, Y, Z)."""
    if not node.inputs:
        return image
    source = apply_selection(node.inputs[0], image)
    if node.name in RESHAPES:
        return source.reshape(node.shape)
    return node.call_operator({node.inputs[0]: source})


def find_selection(node: Node, image: Node) -> Selection | None:
    """Return the `Selection` of `node`, or None if boxes of `image` do not map to boxes."""
    if len(node.shape) not in (4, 5) or node.shape[0] != 1 or not node.shape.numel():
        return None
    placements = []
    for axis, length in enumerate(image.shape[2:]):
        indices = torch.arange(length, dtype=torch.int32).view(-1, *[1] * (2 - axis))
        coordinates = apply_selection(node, indices.expand(image.shape))
        for dimension in range(coordinates.ndim):
            first = coordinates.narrow(dimension, 0, 1)
            if not coordinates.stride(dimension) or first.expand_as(coordinates).equal(coordinates):
                coordinates = first
        varying_dimensions = [
            dimension for dimension, group_size in enumerate(coordinates.shape) if group_size > 1
        ]
        dimension = (varying_dimensions or [CHANNEL_DIMENSION])[0]
        axis_coordinates = coordinates.flatten().long()
        is_monotonic = bool(
            (axis_coordinates.diff() > 0).all() or (axis_coordinates.diff() < 0).all()
        )
        if len(varying_dimensions) > 1 or not (is_monotonic or dimension == CHANNEL_DIMENSION):
            return None
        placements.append(Placement(dimension, axis_coordinates.expand(node.shape[dimension])))
    return Selection(node, placements)


class AxisProjection(NamedTuple):
    """The patches along one image axis, projected onto a dimension of a selection."""

    dimension: int
    spans: list[slice | None]
    """For each patch, its index range along `dimension`, or None if it is empty."""
    masks: Tensor
    """(patches, indices)"""


def generate_input_windows(
    selections: Sequence[Selection], deltas: Mapping[Node, Tensor], patches: PatchLayout
) -> Iterator[PatchWindows]:
    """Yield the windows of `patches` with a nonzero delta; `deltas` are (pairs, channels, ...)."""
    if isinstance(patches, MaskedBoxes):
        yield from _generate_region_windows(deltas, patches)
        return
    projections = {
        selection.node: _project_patches(selection, patches, deltas[selection.node])
        for selection in selections
    }
    flat_indices = torch.arange(len(patches)).view(patches.counts).tolist()
    for group in _combine_groups(
        _group_patches(list(projections.values()), patches), patches.selection_mask
    ):
        windows = {
            node: window
            for node in projections
            if (window := _build_window(deltas[node], projections[node], group))
        }
        if windows:
            yield PatchWindows([flat_indices[x][y][z] for x, y, z in product(*group)], windows)


def select_label_map(node: Node, regions: MaskedBoxes) -> Tensor:
    """Return the labels of `regions` as the selection `node` arranges them, (channels, ...)."""
    return apply_selection(node, regions.label_map.expand(_find_image_node(node).shape))[0]


def find_region_boxes(label_map: Tensor, regions: MaskedBoxes) -> list[Box | None]:
    """Return each region's spatial box in the result of `select_label_map`, or None."""
    return [box and box[1:] for box in ndimage.find_objects(label_map.numpy(), len(regions))]


def _generate_region_windows(
    deltas: Mapping[Node, Tensor], regions: MaskedBoxes
) -> Iterator[PatchWindows]:
    """Yield each region's bounding box as a window, with a zero delta outside the region."""
    label_maps = {node: select_label_map(node, regions) for node in deltas}
    boxes = {node: find_region_boxes(label_maps[node], regions) for node in deltas}
    for index in range(len(regions)):
        windows = {}
        for node, delta in deltas.items():
            if box := boxes[node][index]:
                region_mask = (label_maps[node][:, *box] == index + 1).to(delta.device)
                if (region_delta := delta[None, :, :, *box] * region_mask).any():
                    windows[node] = Window(box, region_delta)
        if windows:
            yield PatchWindows([index], windows)


def _find_image_node(node: Node) -> Node:
    return _find_image_node(node.inputs[0]) if node.inputs else node


def _combine_groups(
    groups: list[list[list[int]]], selection_mask: Tensor | None
) -> Iterable[Sequence[list[int]]]:
    """Return the Cartesian product of the axes' `groups`, restricted to the selected patches."""
    if selection_mask is None:
        return product(*groups)
    group_indices = [
        {index: group_index for group_index, group in enumerate(axis) for index in group}
        for axis in groups
    ]
    members = defaultdict(list)
    for patch in selection_mask.nonzero().tolist():
        if None not in (key := tuple(map(dict.get, group_indices, patch))):
            members[key].append(patch)
    return (
        [sorted(set(axis)) for axis in zip(*member_patches, strict=True)]
        for member_patches in members.values()
    )


def _project_patches(selection: Selection, patches: BoxGrid, like: Tensor) -> list[AxisProjection]:
    projections = []
    for axis, (dimension, coordinates) in enumerate(selection.placements):
        masks = patches.compute_coverage(axis)[:, coordinates]
        covered_indices = [mask.nonzero().flatten().tolist() for mask in masks]
        spans = [
            slice(indices[0], indices[-1] + 1) if indices else None for indices in covered_indices
        ]
        projections.append(AxisProjection(dimension, spans, masks.to(like)))
    return projections


def _group_patches(
    projections: Sequence[Sequence[AxisProjection]], patches: BoxGrid
) -> list[list[list[int]]]:
    """Group each axis's visible patches: singly, or in batches if it maps to channels."""
    groups = []
    has_grouped_axis = False
    for axis, patch_count in enumerate(patches.counts):
        visible_indices = [
            index
            for index in range(patch_count)
            if any(by_axis[axis].spans[index] for by_axis in projections)
        ]
        shares_box = not has_grouped_axis and all(
            by_axis[axis].dimension == CHANNEL_DIMENSION for by_axis in projections
        )
        group_size = BATCH_SLABS if shares_box else 1
        has_grouped_axis = has_grouped_axis or shares_box
        groups.append(
            [
                visible_indices[start : start + group_size]
                for start in range(0, len(visible_indices), group_size)
            ]
        )
    return groups


def _build_window(
    delta: Tensor, projections: Sequence[AxisProjection], group: Sequence[list[int]]
) -> Window | None:
    spans = list(make_full_box(delta.shape[2:]))
    masks = []
    for projection, indices in zip(projections, group, strict=True):
        if projection.dimension == CHANNEL_DIMENSION:
            masks.append(projection.masks[indices].view(len(indices), 1, -1, *[1] * len(spans)))
        elif span := projection.spans[indices[0]]:
            spans[projection.dimension - 2] = span
        else:
            return None
    box: Box = tuple(spans)
    delta = delta[None, :, :, *box]
    if not delta.any():
        return None
    for mask in masks:
        delta = delta * mask
    return Window(box, delta)
