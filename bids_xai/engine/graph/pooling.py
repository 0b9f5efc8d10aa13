"""Max and average pooling, one axis after another.

torch's max pooling also finds the index of each maximum, at three times the cost.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bids_xai.engine.geometry import (
    Axis,
    Box,
    compute_padding,
    compute_sliding_axes,
    crop_to_box,
    get_box_shape,
    intersect_boxes,
    make_full_box,
)
from bids_xai.engine.graph.nodes import get_operator_name
from bids_xai.engine.graph.operators import MAX_POOLS
from bids_xai.engine.memory import compute_in_slabs


class Pooling:
    """One call of an ATen pooling, which can also compute a box of its output."""

    def __init__(self, operator: Any, arguments: Mapping[str, Any]) -> None:
        spatial_shape = arguments["self"].shape[2:]
        self.axes = compute_sliding_axes(spatial_shape, arguments["kernel_size"], arguments)
        self.input_box = make_full_box(spatial_shape)
        self.output_box = make_full_box([axis.output_size for axis in self.axes])
        self.has_padding = self.get_receptive_field(self.output_box) != self._get_padded_field(
            self.output_box
        )
        self.is_single_voxel = all(axis.kernel == 1 for axis in self.axes)
        self.is_maximum = get_operator_name(operator) in MAX_POOLS
        self.operator = operator
        self.arguments = arguments
        self.padding_value = -torch.inf if self.is_maximum else 0.0
        self.weights: Tensor | None = None

    def __call__(self, features: Tensor) -> Tensor:
        def compute_box(box: Box) -> Tensor:
            return self.pool_box(crop_to_box(features, self.get_receptive_field(box)), box)

        return compute_in_slabs(compute_box, features, get_box_shape(self.output_box))

    def get_receptive_field(self, box: Box) -> Box:
        """Return the box of inputs that the output `box` reads."""
        return intersect_boxes(self._get_padded_field(box), self.input_box)

    def pool_box(self, features: Tensor, box: Box) -> Tensor:
        """Return the output `box`, given the `features` in its receptive field."""
        pooled = self._reduce_windows(features, box)
        if self.is_maximum:
            return pooled
        return pooled * crop_to_box(self.get_average_weights(features), box)

    def get_average_weights(self, like: Tensor) -> Tensor:
        """Return the factor from each output's sum to its average, on the device of `like`."""
        if self.weights is None:
            # torch has several rules for the divisor at the border; infer it by pooling ones.
            ones = like.new_ones(1, 1, *get_box_shape(self.input_box))
            sums = self._reduce_windows(
                crop_to_box(ones, self.get_receptive_field(self.output_box)), self.output_box
            )
            self.weights = self.operator(**{**self.arguments, "self": ones}) / sums
        return self.weights

    def _get_padded_field(self, box: Box) -> Box:
        return tuple(map(Axis.get_receptive_field, self.axes, box))

    def _reduce_windows(self, features: Tensor, box: Box) -> Tensor:
        """Return the maximum or the sum under each kernel position of the output `box`."""
        if self.has_padding and any(
            padding := compute_padding(self.get_receptive_field(box), self._get_padded_field(box))
        ):
            features = nn.functional.pad(features, padding, value=self.padding_value)
        return self.reduce_padded(features)

    def reduce_padded(self, features: Tensor) -> Tensor:
        """Return the maximum or the sum under each kernel position that fits in `features`."""
        combine = torch.maximum if self.is_maximum else torch.add
        for dimension, axis in enumerate(self.axes, start=-len(self.axes)):
            taps = features.unfold(dimension, axis.extent, axis.stride).unbind(-1)
            features, *other_taps = taps[:: axis.dilation]
            for index, tap in enumerate(other_taps):
                features = combine(features, tap, out=features if index else None)
        # With a kernel of one voxel, `features` is still a view of the input.
        return features.clone() if self.is_single_voxel else features
