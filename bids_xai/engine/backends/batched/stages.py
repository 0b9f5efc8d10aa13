"""Each kind of stage, applied once to the windows of many patches."""

from collections.abc import Sequence
from functools import singledispatch

import torch
from torch import Tensor

from bids_xai.engine.backends.batched.windows import Boxes, WindowBatch, extract_shared
from bids_xai.engine.geometry import make_full_box
from bids_xai.engine.graph.pooling import Pooling
from bids_xai.engine.graph.stages.convolution import Convolution
from bids_xai.engine.graph.stages.linear import GlobalMean, Merge, Scale, Shift
from bids_xai.engine.graph.stages.nonlinear import Chain, Pointwise
from bids_xai.engine.graph.stages.stage import SavedActivations, Stage
from bids_xai.engine.memory import allocate_feature_maps

Inputs = Sequence[WindowBatch]


@singledispatch
def compute_delta(stage: Stage, inputs: Inputs, boxes: Boxes, saved: SavedActivations) -> Tensor:
    """Return the change in a stage's output, (patches, pairs, channels, *boxes.shape).

    Args:
        stage: The stage to apply.
        inputs: The change in each of its inputs.
        boxes: Where to compute the output.
        saved: What `stage.forward_full` saved of the backgrounds.
    """
    raise NotImplementedError(f"the batched backend lacks the stage {type(stage).__name__}")


@compute_delta.register
def _convolve(stage: Convolution, inputs: Inputs, boxes: Boxes, saved: SavedActivations) -> Tensor:
    kernel = stage.kernel
    delta = inputs[0].extract_delta(boxes.compute_receptive_fields(stage.axes))
    rows = delta.flatten(0, 1)
    if kernel.space_to_depth:
        # Each field is aligned with the stride, like that of the first outputs.
        sides = zip(stage.axes, make_full_box(boxes.shape), strict=True)
        field = tuple(axis.get_receptive_field(span) for axis, span in sides)
        rows, _ = kernel.space_to_depth.transform_delta(rows.contiguous(), field)
    outputs = kernel.convolve_direct(rows, [0] * len(stage.axes))
    return outputs.unflatten(0, delta.shape[:2])


@compute_delta.register
def _merge(stage: Merge, inputs: Inputs, boxes: Boxes, saved: SavedActivations) -> Tensor:
    like = inputs[0].delta
    total = allocate_feature_maps(like, like.shape[:2], stage.output.shape[1], boxes.shape).zero_()
    for term in stage.terms:
        delta = inputs[term.input_index].extract_delta(boxes)
        total[:, :, term.channels].add_(delta, alpha=term.factor)
    return total


@compute_delta.register
def _scale(stage: Scale, inputs: Inputs, boxes: Boxes, saved: SavedActivations) -> Tensor:
    factor = stage.factor
    if isinstance(factor, Tensor) and factor.shape[-len(boxes.shape) :].numel() > 1:
        factor = _extract_constant(factor, stage.output.shape[2:], boxes)
    return stage.output.operator(inputs[0].extract_delta(boxes), factor)


@compute_delta.register
def _shift(stage: Shift, inputs: Inputs, boxes: Boxes, saved: SavedActivations) -> Tensor:
    return inputs[0].extract_delta(boxes.compute_receptive_fields(stage.axes))


@compute_delta.register
def _average(stage: GlobalMean, inputs: Inputs, boxes: Boxes, saved: SavedActivations) -> Tensor:
    return stage.average_delta(inputs[0].delta)


@compute_delta.register
def _apply_chain(stage: Chain, inputs: Inputs, boxes: Boxes, saved: SavedActivations) -> Tensor:
    fields = boxes.compute_receptive_fields(stage.axes)
    backgrounds = [extract_shared(features, fields) for features in saved[: len(inputs)]]
    perturbed = [
        window.extract_delta(fields) + background
        for window, background in zip(inputs, backgrounds, strict=True)
    ]
    if len(saved) > len(inputs):
        background_output = extract_shared(saved[-1], boxes)
    else:
        background_output = _apply_steps(stage, backgrounds, fields, boxes)
    return _apply_steps(stage, perturbed, fields, boxes).sub_(background_output)


def _apply_steps(stage: Chain, features: list[Tensor], fields: Boxes, boxes: Boxes) -> Tensor:
    for step in stage.steps_before_pooling:
        features = [_apply_pointwise(step, features, fields)]
    if stage.pooling:
        features = [_pool(stage.pooling, features[0], fields, boxes)]
    for step in stage.steps_after_pooling:
        features = [_apply_pointwise(step, features, boxes)]
    return features[0]


def _apply_pointwise(step: Pointwise, features: list[Tensor], boxes: Boxes) -> Tensor:
    batch_shape = features[0].shape[:2]
    constants = {
        name: _extract_constant(value, step.node.shape[2:], boxes)
        .expand(*batch_shape, -1, *boxes.shape)
        .flatten(0, 1)
        for name, value in step.voxelwise_constants.items()
    }
    rows = (feature_map.flatten(0, 1) for feature_map in features)
    output = step.node.call_operator(dict(zip(step.node.inputs, rows, strict=True)), **constants)
    return output.unflatten(0, batch_shape)


def _pool(pooling: Pooling, features: Tensor, fields: Boxes, boxes: Boxes) -> Tensor:
    if pooling.has_padding:
        ones = features.new_ones(1, 1, *(axis.input_size for axis in pooling.axes))
        features = torch.where(extract_shared(ones, fields) > 0, features, pooling.padding_value)
    pooled = pooling.reduce_padded(features)
    if pooling.is_maximum:
        return pooled
    return pooled * extract_shared(pooling.get_average_weights(features), boxes)


def _extract_constant(constant: Tensor, spatial_shape: torch.Size, boxes: Boxes) -> Tensor:
    """Return the `boxes` of a constant that broadcasts against a map of `spatial_shape`."""
    shape = torch.broadcast_shapes(constant.shape, (1, 1, *spatial_shape))
    return extract_shared(constant.expand(shape), boxes)
