"""The linear stages other than convolution. They act on the delta and save no activations."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from bids_xai.engine.geometry import (
    Axis,
    compute_bounding_box,
    crop_to_box,
    get_box_shape,
    intersect_boxes,
    is_empty,
    to_relative_box,
)
from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.operators import is_unary
from bids_xai.engine.graph.stages.stage import (
    SavedActivations,
    Stage,
    Window,
    crop_constant,
)
from bids_xai.engine.memory import allocate_feature_maps, to_channels_last


class Term(NamedTuple):
    """One input of a sum or a concatenation."""

    input_index: int
    channels: slice
    factor: float = 1


class Merge(Stage):
    """A sum, a difference or a channel concatenation. Constant operands have no delta."""

    @staticmethod
    def supports_node(node: Node) -> bool:
        if node.name == "cat":
            has_same_rank = all(
                len(operand.shape) == len(node.shape) for operand in node.arguments["tensors"]
            )
            return has_same_rank and node.arguments["dim"] % len(node.shape) == 1
        return node.name in ("add", "sub") and all(
            operand.shape == node.shape for operand in node.inputs
        )

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        arguments = node.arguments
        operands = list[tuple[Any, slice, float]]()
        if node.name == "cat":
            start = 0
            for operand in arguments["tensors"]:
                operands.append((operand, slice(start, start + operand.shape[1]), 1))
                start += operand.shape[1]
        else:
            factor = arguments.get("alpha", 1) * (1 if node.name == "add" else -1)
            operands = [
                (arguments["self"], slice(None), 1),
                (arguments["other"], slice(None), factor),
            ]
        self.terms = [
            Term(self.inputs.index(operand), channels, factor)
            for operand, channels, factor in operands
            if isinstance(operand, Node)
        ]

    def propagate_windows(
        self, windows: Sequence[Window | None], saved_activations: SavedActivations
    ) -> Window | None:
        changed_terms = [
            (term, window) for term in self.terms if (window := windows[term.input_index])
        ]
        term, first_window = changed_terms[0]
        if len(changed_terms) == 1 and term[1:] == (slice(None), 1):
            return first_window
        box = compute_bounding_box(window.box for _, window in changed_terms)
        batch_shape = first_window.delta.shape[:2]
        delta = allocate_feature_maps(
            first_window.delta, batch_shape, self.output.shape[1], get_box_shape(box)
        )
        # Zero-fill unless the copied windows overwrite every element.
        copy_flags = [
            term.factor == 1 and (not index or self.output.name == "cat")
            for index, (term, _) in enumerate(changed_terms)
        ]
        copied_count = sum(
            copied_window.delta.numel() for _, copied_window in compress(changed_terms, copy_flags)
        )
        if copied_count < delta.numel():
            delta.zero_()
        for (term, window), is_copy in zip(changed_terms, copy_flags, strict=True):
            destination = delta[:, :, term.channels, *to_relative_box(window.box, box)]
            if is_copy:
                destination.copy_(window.delta)
            else:
                destination.add_(window.delta, alpha=term.factor)
        return Window(box, delta)


class Scale(Stage):
    """A product with a constant, or a division by one."""

    @staticmethod
    def supports_node(node: Node) -> bool:
        is_scaling = node.name in ("mul", "div") and not node.arguments.get("rounding_mode")
        return is_scaling and is_unary(node)

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        factor = node.arguments["other"]
        if isinstance(factor, Tensor) and factor.ndim > len(self.axes):
            factor = to_channels_last(factor[None] if factor.ndim == len(self.axes) + 1 else factor)
        self.factor = factor

    def propagate_windows(
        self, windows: Sequence[Window | None], saved_activations: SavedActivations
    ) -> Window | None:
        (window,) = windows
        factor = self.factor
        assert window
        if isinstance(factor, Tensor):
            factor = crop_constant(factor, window.box)
        return Window(window.box, self.output.operator(window.delta, factor))


class Shift(Stage):
    """Constant padding or a crop, of the spatial axes."""

    @staticmethod
    def supports_node(node: Node) -> bool:
        arguments = node.arguments
        rank = len(node.shape)
        if node.name == "slice":
            return arguments["dim"] % rank >= 2 and arguments["step"] == 1
        return node.name == "constant_pad_nd" and not any(arguments["pad"][2 * rank - 4 :])

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        arguments = node.arguments
        shape = node.inputs[0].shape
        leading_padding = [0] * len(shape)
        if node.name == "slice":
            retained_indices = range(shape[arguments["dim"]])[arguments["start"] :]
            leading_padding[arguments["dim"]] = -retained_indices.start
        else:
            for axis, amount in enumerate(arguments["pad"][::2]):
                leading_padding[-1 - axis] = amount
        axis_sizes = zip(shape, node.shape, leading_padding, strict=True)
        self.axes = [
            Axis(input_size, output_size, padding=amount)
            for input_size, output_size, amount in axis_sizes
        ][2:]

    def propagate_windows(
        self, windows: Sequence[Window | None], saved_activations: SavedActivations
    ) -> Window | None:
        (window,) = windows
        assert window
        box = tuple(map(Axis.get_affected_outputs, self.axes, window.box))
        if is_empty(box):
            return None
        source = intersect_boxes(tuple(map(Axis.get_receptive_field, self.axes, box)), window.box)
        return Window(box, crop_to_box(window.delta, to_relative_box(source, window.box)))


class GlobalMean(Stage):
    """Global average pooling. Its output window has an empty box, and feeds the dense part."""

    @staticmethod
    def supports_node(node: Node) -> bool:
        rank = len(node.inputs[0].shape)
        reduced_axes = (node.name == "mean" and node.arguments.get("dim")) or []
        return {axis % rank for axis in reduced_axes} == set(range(2, rank))

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.voxel_count = node.inputs[0].shape[2:].numel()

    def propagate_windows(
        self, windows: Sequence[Window | None], saved_activations: SavedActivations
    ) -> Window | None:
        (window,) = windows
        assert window
        return Window((), self.average_delta(window.delta))

    def average_delta(self, delta: Tensor) -> Tensor:
        """Return the change in the mean, for a window's `delta` (patches, pairs, channels, ...)."""
        total = delta.sum(dim=list(range(3, delta.ndim)))
        return total.view(*total.shape, *self.output.shape[2:]) / self.voxel_count
