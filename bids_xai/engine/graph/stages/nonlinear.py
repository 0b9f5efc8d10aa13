"""Compute f(background + delta) - f(background) for activation, normalisation and pooling."""

from collections.abc import Sequence

from torch import Tensor

from bids_xai.engine.geometry import Axis, Box, compute_bounding_box, is_empty
from bids_xai.engine.graph.nodes import Node
from bids_xai.engine.graph.operators import is_batch_norm, is_pooling
from bids_xai.engine.graph.pooling import Pooling
from bids_xai.engine.graph.stages.stage import (
    SavedActivations,
    Stage,
    Window,
    add_delta,
    crop_constant,
)
from bids_xai.engine.memory import compute_in_slabs

MAX_SAVED_OUTPUT_BYTES = 2**22
"""A larger output is recomputed for each window, unless the chain includes pooling."""


class Pointwise:
    """One pointwise operator, on any box of its feature maps."""

    def __init__(self, node: Node) -> None:
        self.node = node
        spatial_axis_count = len(node.shape) - 2
        self.voxelwise_constants = {
            name: value
            for name, value in node.arguments.items()
            if isinstance(value, Tensor)
            and value.shape[-spatial_axis_count:].numel() > 1
            and not is_batch_norm(node)
        }

    def __call__(self, features: Sequence[Tensor], box: Box, *, overwrite: bool) -> Tensor:
        if overwrite and self.node.name == "relu":
            return features[0].relu_()
        constants = {
            name: crop_constant(value, box) for name, value in self.voxelwise_constants.items()
        }
        return self.node.call_operator(
            dict(zip(self.node.inputs, features, strict=True)), **constants
        )


class Chain(Stage):
    """A sequence of pointwise operators with at most one pooling operator."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.steps_before_pooling: list[Pointwise] = []
        self.pooling: Pooling | None = None
        self.steps_after_pooling: list[Pointwise] = []
        self.append_node(node)

    def append_node(self, node: Node) -> bool:
        """Append `node`, the only consumer of the output. Return False for a second pooling."""
        if not is_pooling(node.name, node.arguments):
            (self.steps_after_pooling if self.pooling else self.steps_before_pooling).append(
                Pointwise(node)
            )
        elif self.pooling:
            return False
        else:
            self.pooling = Pooling(node.operator, node.arguments)
            self.axes = self.pooling.axes
            # ReLU commutes with max pooling, and is cheaper on the pooled output.
            if (
                self.pooling.is_maximum
                and self.steps_before_pooling
                and self.steps_before_pooling[-1].node.name == "relu"
            ):
                self.steps_after_pooling.append(self.steps_before_pooling.pop())
        self.output = node
        return True

    def forward_full(self, features: Sequence[Tensor]) -> tuple[Tensor, SavedActivations]:
        def compute_box(box: Box) -> Tensor:
            input_box = self._get_receptive_field(box)
            return self._apply_steps(
                [feature_map[:, :, *input_box] for feature_map in features], input_box, box
            )

        output = compute_in_slabs(compute_box, features[0], self.output.shape[2:])
        saves_output = self.pooling or output.nbytes <= MAX_SAVED_OUTPUT_BYTES
        return output, (*features, output) if saves_output else tuple(features)

    def propagate_windows(
        self, windows: Sequence[Window | None], saved_activations: SavedActivations
    ) -> Window | None:
        changed_windows = [window for window in windows if window]
        box = (
            compute_bounding_box(window.box for window in changed_windows)
            if changed_windows[1:]
            else changed_windows[0].box
        )
        if self.pooling and is_empty(box := tuple(map(Axis.get_affected_outputs, self.axes, box))):
            return None
        input_box = self._get_receptive_field(box)
        batch_shape = changed_windows[0].delta.shape[:2]
        perturbed_inputs = [
            add_delta(features, window, input_box)
            if window
            else features[:, :, *input_box].expand(*batch_shape, *[-1] * (1 + len(box)))
            for features, window in zip(saved_activations, windows, strict=False)
        ]
        perturbed_output = self._apply_steps(
            [feature_map.flatten(0, 1) for feature_map in perturbed_inputs],
            input_box,
            box,
            overwrite=True,
        )
        if len(saved_activations) > len(windows):
            background_output = saved_activations[-1][:, :, *box]
        else:
            background_output = self._apply_steps(
                [features[:, :, *box] for features in saved_activations], box, box
            )
        return Window(
            box,
            perturbed_output.view(*batch_shape, *perturbed_output.shape[1:]).sub_(
                background_output
            ),
        )

    def _get_receptive_field(self, box: Box) -> Box:
        return self.pooling.get_receptive_field(box) if self.pooling else box

    def _apply_steps(
        self, features: Sequence[Tensor], input_box: Box, box: Box, *, overwrite: bool = False
    ) -> Tensor:
        for step in self.steps_before_pooling:
            features = [step(features, input_box, overwrite=overwrite)]
            overwrite = True
        if self.pooling:
            features = [self.pooling.pool_box(features[0], box)]
        for step in self.steps_after_pooling:
            features = [step(features, box, overwrite=True)]
        return features[0]
