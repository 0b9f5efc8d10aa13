"""The convolution stage. By linearity, the output delta is the convolution of the input delta."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from torch import Tensor, nn

from bids_xai.engine.geometry import Axis, Box, is_empty
from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.stages.stage import SavedActivations, Stage, Window
from bids_xai.engine.kernels.convolution import ConvolutionKernel
from bids_xai.engine.memory import concatenate_batches

CPU_BATCH_POSITIONS = 2**13
"""Large enough to amortise the weight reordering of each call, small enough to stay in cache."""
CPU_BATCH_VALUES = 2**19
"""A further limit for layers with many channels and few weights."""
GPU_BATCH_POSITIONS = 2**15

PaddingMode = Literal["least", "most", "full"]
"""How to get the asymmetric padding of a border window from a symmetric convolution.

"least" uses the smaller amount and pads the rest explicitly. "most" and "full" pad more, and
discard the excess outputs.
"""


class AxisPadding(NamedTuple):
    """The padding and the output range for convolving a window, along one axis."""

    span: slice
    """The outputs that change."""
    padding: int
    explicit_padding: tuple[int, int]
    valid_span: slice


class Operand(NamedTuple):
    """A window that is ready for a convolution."""

    delta: Tensor
    """(patches * pairs, channels, ...)"""
    patch_count: int
    padding: tuple[int, ...]
    box: Box
    """The box of the outputs that change."""
    valid_box: Box
    """The position of those outputs in the convolved delta."""

    @property
    def batch_key(self) -> Hashable:
        """Operands with equal keys can share a batch."""
        return self.padding, self.delta.shape, self.patch_count


class Convolution(Stage):
    """Processes windows in batches, with `prepare_operand` and `convolve_batch`."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.kernel = kernel = ConvolutionKernel(node.arguments)
        self.axes = kernel.axes
        weight = kernel.weight
        channel_count = kernel.weight.shape[1] * kernel.groups
        self.batch_values = GPU_BATCH_POSITIONS * channel_count
        if weight.is_cpu:
            self.batch_values = min(
                CPU_BATCH_POSITIONS * channel_count, max(CPU_BATCH_VALUES, weight.numel())
            )
        # oneDNN skips its implicit zero padding on every axis except the last.
        self.padding_modes: list[PaddingMode] = [
            "most" if stride == 1 else "least" for stride in kernel.stride
        ]
        self.padding_modes[-1] = "full" if kernel.toom_cook else "least"

    def forward_full(self, features: Sequence[Tensor]) -> tuple[Tensor, SavedActivations]:
        return self.kernel(features[0]), ()

    def prepare_operand(self, window: Window) -> Operand | None:
        """Return `window` padded for the convolution, or None if it affects no output."""
        delta = window.delta.flatten(0, 1)
        box = window.box
        if is_empty(tuple(map(Axis.get_affected_outputs, self.axes, box))):
            return None
        if self.kernel.space_to_depth:
            delta, box = self.kernel.space_to_depth.transform_delta(delta, box)
        axes = zip(self.kernel.transformed_axes, box, self.padding_modes, strict=True)
        axis_paddings = [
            _compute_axis_padding(axis, span.start, span.stop, padding_mode)
            for axis, span, padding_mode in axes
        ]
        box, padding, explicit_padding, valid_box = zip(*axis_paddings, strict=True)
        if any(map(any, explicit_padding)):
            delta = nn.functional.pad(delta, sum(reversed(explicit_padding), ()))
        return Operand(delta, window.delta.shape[0], padding, box, valid_box)

    def get_batch_size(self, operand: Operand) -> int:
        return -(-self.batch_values // operand.delta.numel())

    def convolve_batch(self, batch: Sequence[Operand]) -> list[Window]:
        """Return the output window of each operand in `batch`, which share a `batch_key`."""
        deltas = [operand.delta for operand in batch]
        padding = batch[0].padding
        if self.kernel.toom_cook:
            outputs = self.kernel.toom_cook(deltas, padding)
        else:
            outputs = self.kernel.convolve_direct(concatenate_batches(deltas), padding)
        outputs = outputs.unflatten(0, (len(batch), batch[0].patch_count, -1))
        return [
            Window(operand.box, outputs[row, ..., *operand.valid_box])
            for row, operand in enumerate(batch)
        ]


@lru_cache(maxsize=2**12)
def _compute_axis_padding(
    axis: Axis, start: int, stop: int, padding_mode: PaddingMode
) -> AxisPadding:
    span = axis.get_affected_outputs(slice(start, stop))
    # The zero padding that those outputs read on either side of the window.
    receptive_field = axis.get_receptive_field(span)
    before = start - receptive_field.start
    after = receptive_field.stop - stop
    if padding_mode == "least":
        symmetric_padding = max(min(before, after), 0)
        return AxisPadding(
            span,
            symmetric_padding,
            (before - symmetric_padding, after - symmetric_padding),
            slice(None),
        )
    symmetric_padding = axis.extent - 1 if padding_mode == "full" else max(before, after)
    return AxisPadding(
        span,
        symmetric_padding,
        (0, 0),
        slice(symmetric_padding - before, symmetric_padding - before + span.stop - span.start),
    )
