"""Boxes in feature maps, and which inputs each output of a convolution or a pooling reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Box = tuple[slice, ...]


class Axis(NamedTuple):
    """A sliding kernel along one axis."""

    input_size: int
    output_size: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    """The padding before the first input; negative for a crop."""
    dilation: int = 1

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def get_affected_outputs(self, span: slice) -> slice:
        """Return the outputs whose kernels overlap the input `span`."""
        first = -((self.extent - 1 - span.start - self.padding) // self.stride)
        last = (span.stop - 1 + self.padding) // self.stride
        return slice(max(first, 0), min(last + 1, self.output_size))

    def get_receptive_field(self, span: slice) -> slice:
        """Return the inputs that the output `span` reads, including positions in the padding."""
        start = span.start * self.stride - self.padding
        return slice(start, (span.stop - 1) * self.stride - self.padding + self.extent)

    def get_input_indices(self, output_indices: Iterable[int]) -> set[int]:
        """Return the inputs that `output_indices` read, without those skipped by the kernel."""
        taps = range(-self.padding, self.extent - self.padding, self.dilation)
        indices = {output * self.stride + tap for output in output_indices for tap in taps}
        return indices.intersection(range(self.input_size))


def compute_sliding_axes(
    spatial_shape: Sequence[int], kernel: Sequence[int], arguments: Mapping[str, Any]
) -> list[Axis]:
    """Return an `Axis` for each of `spatial_shape`, given `kernel` and ATen's `arguments`."""
    options = kernel, arguments["stride"] or kernel, arguments["padding"]
    columns = [
        broadcast_to_axes(option, len(spatial_shape))
        for option in (*options, arguments.get("dilation", 1))
    ]
    axes = []
    for input_size, *parameters in zip(spatial_shape, *columns, strict=True):
        axis = Axis(input_size, 0, *parameters)
        rounding = axis.stride - 1 if arguments.get("ceil_mode") else 0
        output_size = (input_size + 2 * axis.padding - axis.extent + rounding) // axis.stride + 1
        if rounding and (output_size - 1) * axis.stride >= input_size + axis.padding:
            output_size -= 1  # torch drops a last cell that would hold only padding.
        axes.append(axis._replace(output_size=output_size))
    return axes


def crop_to_box(values: Tensor, box: Box) -> Tensor:
    """Return a view of `box` along the last axes of `values`."""
    index: Any = (..., *box)
    return values[index]


def make_full_box(spatial_shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in spatial_shape)


def get_box_shape(box: Box) -> list[int]:
    return [span.stop - span.start for span in box]


def is_empty(box: Box) -> bool:
    return any(span.start >= span.stop for span in box)


def to_relative_box(inner: Box, outer: Box) -> Box:
    """Return `inner` in coordinates relative to the start of `outer`."""
    return tuple(
        slice(span.start - outer_span.start, span.stop - outer_span.start)
        for span, outer_span in zip(inner, outer, strict=True)
    )


def intersect_boxes(first: Box, second: Box) -> Box:
    return tuple(
        slice(max(first_span.start, second_span.start), min(first_span.stop, second_span.stop))
        for first_span, second_span in zip(first, second, strict=True)
    )


def compute_bounding_box(boxes: Iterable[Box]) -> Box:
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*boxes, strict=True)
    )


def compute_padding(inner: Box, outer: Box) -> list[int]:
    """Return the argument of `torch.nn.functional.pad` that extends `inner` to `outer`."""
    pairs = zip(reversed(inner), reversed(outer), strict=True)
    return [
        amount
        for inner_span, outer_span in pairs
        for amount in (inner_span.start - outer_span.start, outer_span.stop - inner_span.stop)
    ]


def broadcast_to_axes(values: int | Sequence[int], axis_count: int) -> list[int]:
    """Return `axis_count` values. As in ATen, a single value applies to every axis."""
    values = [values] if isinstance(values, int) else list(values)
    return values * (axis_count // len(values))
