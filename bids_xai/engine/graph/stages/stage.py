"""The `Window` type and the base class of the stages.

Only the delta from the background's activations is propagated. It is zero outside its box, so a
linear stage needs no background activations, and a nonlinear stage only those in the box.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from bids_xai.engine.geometry import (
    Axis,
    Box,
    crop_to_box,
    get_box_shape,
    intersect_boxes,
    to_relative_box,
)
from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.memory import allocate_feature_maps

SavedActivations = tuple[Tensor, ...]
"""The background activations that a stage saves, each (backgrounds, channels, ...)."""


class Window(NamedTuple):
    """The delta that a group of patches causes within one box of a feature map."""

    box: Box
    delta: Tensor
    """(patches, image pairs, channels, *box), with channels last in memory.

    Patches share a box only in a 2D+C network, where they differ in their slices. Several stages
    may read one window, so none may write to it.
    """


class Stage:
    """One operator of the graph, or a chain of them, that has a bounded receptive field."""

    def __init__(self, node: Node) -> None:
        self.inputs = node.inputs
        self.output = node
        self.axes = [Axis(length, length) for length in node.inputs[0].shape[2:]]

    def forward_full(self, features: Sequence[Tensor]) -> tuple[Tensor, SavedActivations]:
        """Return the output for the full `features`, and the activations to save."""
        return self.output.call_operator(dict(zip(self.inputs, features, strict=True))), ()

    def propagate_windows(
        self, windows: Sequence[Window | None], saved_activations: SavedActivations
    ) -> Window | None:
        """Return the output window for the input `windows`. None denotes a zero delta."""
        raise NotImplementedError


def add_delta(features: Tensor, window: Window, box: Box) -> Tensor:
    """Return the background `features` plus `window.delta`, in a `box` that overlaps it."""
    background = features[:, :, *box]
    if box == window.box:
        return window.delta + background
    overlap = intersect_boxes(box, window.box)
    delta = window.delta
    perturbed = allocate_feature_maps(
        delta, delta.shape[:2], delta.shape[2], get_box_shape(box)
    ).copy_(background)
    if overlap != window.box:
        delta = crop_to_box(delta, to_relative_box(overlap, window.box))
    crop_to_box(perturbed, to_relative_box(overlap, box)).add_(delta)
    return perturbed


def crop_constant(constant: Tensor, box: Box) -> Tensor:
    """Return the part of `constant`, such as a voxelwise scale, that broadcasts against `box`."""
    spatial_shape = constant.shape[-len(box) :]
    spans = zip(box[len(box) - len(spatial_shape) :], spatial_shape, strict=True)
    return crop_to_box(
        constant, tuple(span if length > 1 else slice(None) for span, length in spans)
    )
