"""Space-to-depth: rewrite a large strided single-channel kernel as a small multichannel one.

The original vectorises poorly. Moving the voxels of each stride cell into channels gives the same
sums at stride 1.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from bids_xai.engine.geometry import (
    Axis,
    Box,
    compute_padding,
    get_box_shape,
    intersect_boxes,
    is_empty,
    make_full_box,
)
from bids_xai.engine.memory import compute_in_slabs


def benefits_from_space_to_depth(weight: Tensor, axes: Sequence[Axis]) -> bool:
    """Return whether `weight` and `axes` describe a large strided 3D single-channel kernel."""
    return (weight.shape[1], len(axes)) == (1, 3) and all(
        axis.dilation == 1 and 1 < axis.stride < axis.kernel / 2 for axis in axes
    )


class SpaceToDepth:
    """Transforms a convolution with `axes` into an equivalent one with `transformed_axes`."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes
        self.transformed_axes = list(map(_transform_axis, axes))

    def transform_weight(self, weight: Tensor) -> Tensor:
        """Return the weight of the stride-1 convolution that is equivalent to `weight`."""
        cell_box = make_full_box([axis.kernel for axis in self.transformed_axes])
        return self._move_cells_to_channels(weight, make_full_box(weight.shape[2:]), cell_box)

    def transform_features(self, features: Tensor) -> Tensor:
        """Return `features` (N, 1, X, Y, Z) padded, with each stride cell moved into channels."""
        transform_box = partial(
            self._move_cells_to_channels,
            features,
            self._to_padded_coordinates(make_full_box(features.shape[2:])),
        )
        return compute_in_slabs(
            transform_box, features, [axis.input_size for axis in self.transformed_axes]
        )

    def transform_delta(self, delta: Tensor, box: Box) -> tuple[Tensor, Box]:
        """Return the transform of `delta` (N, 1, *box), and the box of cells that it covers."""
        box = self._to_padded_coordinates(box)
        cell_box = tuple(
            slice(
                span.start // axis.stride,
                min(-(-span.stop // axis.stride), transformed_axis.input_size),
            )
            for span, axis, transformed_axis in zip(
                box, self.axes, self.transformed_axes, strict=True
            )
        )
        return self._move_cells_to_channels(delta, box, cell_box), cell_box

    def _to_padded_coordinates(self, box: Box) -> Box:
        """Return the input `box` relative to the start of the padding."""
        spans = zip(box, self.axes, strict=True)
        return tuple(
            slice(span.start + axis.padding, span.stop + axis.padding) for span, axis in spans
        )

    def _move_cells_to_channels(self, values: Tensor, box: Box, cell_box: Box) -> Tensor:
        """Return the cells in `cell_box`, from `values` (N, 1, *box) that are zero elsewhere."""
        (x, y, z) = get_box_shape(cell_box)
        (dx, dy, dz) = (axis.stride for axis in self.axes)
        spans = zip(cell_box, (dx, dy, dz), strict=True)
        voxel_box = tuple(slice(span.start * stride, span.stop * stride) for span, stride in spans)
        if is_empty(intersect_boxes(voxel_box, box)):
            values = values.new_zeros(len(values), 1, *get_box_shape(voxel_box))
        elif voxel_box != box:
            values = nn.functional.pad(values, compute_padding(box, voxel_box))
        # Two copies of long rows are faster than one copy of single voxels.
        rows = values.view(-1, x, dx, y, dy, z * dz).transpose(2, 3).flatten(3, 4)
        return rows.transpose(3, 4).reshape(-1, x, y, z, dx * dy * dz).movedim(-1, 1)


def _transform_axis(axis: Axis) -> Axis:
    kernel = -(-axis.kernel // axis.stride)
    return Axis(axis.output_size + kernel - 1, axis.output_size, kernel)
