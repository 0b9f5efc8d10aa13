"""Rules for convolutions, matrix products, normalisations and activations."""

import math

import torch

from bids_xai.models.shape_rules.common import (
    Inference,
    TensorInfo,
    broadcast_shapes,
    expand_per_axis,
    replace_dim,
    require,
    require_floats,
    require_shapes,
    wrap_dim,
    wrap_dims,
)

ONEDNN_CHANNEL_BLOCK = 16
ONEDNN_MIN_INPUT_SIZE = 20480
"""The threshold of `use_mkldnn` in ATen's Convolution.cpp."""


def infer_convolution(
    input: TensorInfo,
    weight: TensorInfo,
    bias: TensorInfo | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Inference:
    require_floats(input, weight, bias)
    shapes = input.shape, weight.shape
    require(3 <= input.rank == weight.rank <= 5, "input {} and weight {} differ in rank", *shapes)
    is_grouped = groups >= 1 and weight.shape[0] % groups == 0
    require(is_grouped, "groups={} does not divide weight {}", groups, weight.shape)
    channels = [weight.shape[1] * groups, weight.shape[0]]
    input_channels, output_channels = reversed(channels) if transposed else channels
    require(input.shape[1] == input_channels, "input {} does not match weight {}", *shapes)
    require_shapes([output_channels], bias=bias)
    axis_count = input.rank - 2
    lengths = []
    padded_size = input.shape[0] * input_channels
    for length, kernel, step, pad, spacing, extra in zip(
        input.shape[2:],
        weight.shape[2:],
        expand_per_axis("stride", stride, axis_count, 1),
        expand_per_axis("padding", padding, axis_count, 0),
        expand_per_axis("dilation", dilation, axis_count, 1),
        expand_per_axis("output_padding", output_padding, axis_count, 0),
        strict=True,
    ):
        extent = spacing * (kernel - 1) + 1
        max_extra = max(step, spacing) - 1 if transposed else 0
        require(extra <= max_extra, "output_padding={} exceeds {}", output_padding, max_extra)
        if transposed:
            lengths.append((length - 1) * step - 2 * pad + extent + extra)
        else:
            lengths.append((length + 2 * pad - extent) // step + 1)
        padded_size *= length + 2 * pad
    require(min(lengths) >= 1, "input {} is too small for weight {}", *shapes)
    output = input.with_shape((input.shape[0], output_channels, *lengths))
    position_count = input.size // input_channels if transposed else output.size // output_channels
    multiply_add_count = position_count * weight.size
    is_large = input.rank == 3 or math.prod(input.shape[:4]) > ONEDNN_MIN_INPUT_SIZE
    uses_onednn = is_large or groups > 1 or input.shape[0] > 1 or min(weight.shape[-2:]) > 3
    if uses_onednn and input.dtype == torch.float32:
        # oneDNN computes in a layout with blocks of channels.
        workspace_size = output.size // output_channels * max(output_channels, ONEDNN_CHANNEL_BLOCK)
    else:
        # The fallback kernel unfolds the whole input into columns.
        workspace_size = multiply_add_count // weight.shape[0]
    workspace_bytes = (workspace_size + padded_size) * input.dtype.itemsize
    return Inference(output, multiply_add_count, workspace_bytes=workspace_bytes)


def _infer_product(
    left: TensorInfo, right: TensorInfo, ranks: tuple[int, int], addend: TensorInfo | None = None
) -> Inference:
    require_floats(left, right, addend)
    batch = left.shape[:-2]
    is_valid = (left.rank, right.rank) == ranks and (
        right.shape[: len(batch) + 1] == (*batch, left.shape[-1])
    )
    require(is_valid, "shapes {} and {} cannot be multiplied", left.shape, right.shape)
    output = left.with_shape(left.shape[:-1] + right.shape[len(batch) + 1 :])
    if addend is not None:
        is_valid = broadcast_shapes([addend.shape, output.shape]) == output.shape
        require(is_valid, "self {} does not broadcast to {}", addend.shape, output.shape)
    return Inference(output, output.size * left.shape[-1])


def infer_mm(self: TensorInfo, mat2: TensorInfo) -> Inference:
    return _infer_product(self, mat2, (2, 2))


def infer_bmm(self: TensorInfo, mat2: TensorInfo) -> Inference:
    return _infer_product(self, mat2, (3, 3))


def infer_mv(self: TensorInfo, vec: TensorInfo) -> Inference:
    return _infer_product(self, vec, (2, 1))


def infer_dot(self: TensorInfo, tensor: TensorInfo) -> Inference:
    return _infer_product(self, tensor, (1, 1))


def infer_addmm(
    self: TensorInfo, mat1: TensorInfo, mat2: TensorInfo, beta: float = 1, alpha: float = 1
) -> Inference:
    return _infer_product(mat1, mat2, (2, 2), self)


def infer_baddbmm(
    self: TensorInfo, batch1: TensorInfo, batch2: TensorInfo, beta: float = 1, alpha: float = 1
) -> Inference:
    return _infer_product(batch1, batch2, (3, 3), self)


def infer_addmv(
    self: TensorInfo, mat: TensorInfo, vec: TensorInfo, beta: float = 1, alpha: float = 1
) -> Inference:
    return _infer_product(mat, vec, (2, 1), self)


def infer_batch_norm(
    input: TensorInfo,
    weight: TensorInfo | None,
    bias: TensorInfo | None,
    running_mean: TensorInfo | None,
    running_var: TensorInfo | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Inference:
    """Evaluation mode; or instance normalisation, which is training mode without statistics."""
    require_floats(input, weight, bias, running_mean, running_var)
    require(input.rank >= 2, "input needs a channel dimension; got shape {}", input.shape)
    require(
        (running_mean is None) == (running_var is None) == training,
        "running_mean and running_var must be given if and only if training=False; got training={}",
        training,
    )
    channels = input.shape[1:2]
    require_shapes(channels, weight=weight, bias=bias)
    require_shapes(channels, running_mean=running_mean, running_var=running_var)
    require(eps >= 0, "eps must be >= 0; got {}", eps)
    output = input.with_shape(input.shape)
    statistic = input.with_shape(channels)
    return Inference([output, statistic, statistic] if training else [output])


def infer_group_norm(
    input: TensorInfo,
    weight: TensorInfo | None,
    bias: TensorInfo | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> Inference:
    require_floats(input, weight, bias)
    is_valid = (N, C, HxW) == (*input.shape[:2], math.prod(input.shape[2:]))
    require(is_valid, "N={}, C={}, HxW={} do not match input {}", N, C, HxW, input.shape)
    require(group >= 1 and C % group == 0, "group={} does not divide C={}", group, C)
    require_shapes([C], weight=weight, bias=bias)
    require(eps >= 0, "eps must be >= 0; got {}", eps)
    statistic = input.with_shape((N, group))
    return Inference([input.with_shape(input.shape), statistic, statistic])


def infer_layer_norm(
    input: TensorInfo,
    normalized_shape: list[int],
    weight: TensorInfo | None,
    bias: TensorInfo | None,
    eps: float,
) -> Inference:
    require_floats(input, weight, bias)
    count = len(normalized_shape)
    is_valid = count and list(input.shape[-count:]) == normalized_shape
    require(is_valid, "normalized_shape={} does not end input {}", normalized_shape, input.shape)
    require_shapes(normalized_shape, weight=weight, bias=bias)
    require(eps >= 0, "eps must be >= 0; got {}", eps)
    statistic = input.with_shape(input.shape[:-count] + (1,) * count)
    return Inference([input.with_shape(input.shape), statistic, statistic])


def infer_softmax(self: TensorInfo, dim: int, half_to_float: bool) -> Inference:
    require(not half_to_float, "half_to_float must be False")
    return infer_safe_softmax(self, dim)


def infer_safe_softmax(self: TensorInfo, dim: int, dtype: torch.dtype | None = None) -> Inference:
    output = TensorInfo(self.shape, dtype or self.dtype)
    require_floats(output)
    wrap_dims(dim, self.rank)
    return Inference(output)


def infer_glu(self: TensorInfo, dim: int = -1) -> Inference:
    require_floats(self)
    dim = wrap_dim(dim, self.rank)
    require(self.shape[dim] % 2 == 0, "dim={} of shape {} must be even", dim, self.shape)
    return Inference(replace_dim(self, dim, self.shape[dim] // 2))


def infer_log_sigmoid(self: TensorInfo) -> Inference:
    require_floats(self)
    return Inference([self.with_shape(self.shape)], workspace_bytes=self.byte_count)
