"""Rules for pooling, resampling and padding. The operator table binds `axis_count`."""

import math

import torch

from bids_xai.models.shape_rules.common import (
    Dims,
    Inference,
    TensorInfo,
    expand_per_axis,
    require,
    require_feature_map,
    require_floats,
)


def infer_max_pool(
    axis_count: int,
    /,
    self: TensorInfo,
    kernel_size: Dims,
    stride: Dims,
    padding: Dims,
    dilation: Dims,
    ceil_mode: bool,
) -> Inference:
    require_feature_map(self, axis_count)
    kernels = expand_per_axis("kernel_size", kernel_size, axis_count, 1)
    lengths = []
    for length, kernel, step, pad, spacing in zip(
        self.shape[-axis_count:],
        kernels,
        expand_per_axis("stride", kernels if stride == [] else stride, axis_count, 1),
        expand_per_axis("padding", padding, axis_count, 0),
        expand_per_axis("dilation", dilation, axis_count, 1),
        strict=True,
    ):
        require(pad <= kernel // 2, "padding={} exceeds half of kernel_size={}", padding, kernels)
        # A window of padding alone would get an index, and a gradient, outside the input.
        require(spacing <= length, "dilation={} exceeds shape {}", dilation, self.shape)
        rounding = step - 1 if ceil_mode else 0
        count = (length + 2 * pad - spacing * (kernel - 1) - 1 + rounding) // step + 1
        lengths.append(count - (ceil_mode and (count - 1) * step >= length + pad))
    require(min(lengths) >= 1, "shape {} is too small for kernel_size={}", self.shape, kernels)
    output = self.with_shape((*self.shape[:-axis_count], *lengths))
    results = [output, TensorInfo(output.shape, torch.int64)]
    return Inference(results, element_operation_count=output.size * math.prod(kernels))


def infer_average_pool(
    axis_count: int,
    /,
    self: TensorInfo,
    kernel_size: Dims,
    stride: Dims,
    padding: Dims,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Inference:
    require(divisor_override != 0, "divisor_override must not be 0")
    pooled = infer_max_pool(axis_count, self, kernel_size, stride, padding, 1, ceil_mode)
    if axis_count == 3:
        kernels = expand_per_axis("kernel_size", kernel_size, axis_count, 1)
        fits = all(
            kernel <= length for kernel, length in zip(kernels, self.shape[-3:], strict=True)
        )
        require(fits, "shape {} is too small for kernel_size={}", self.shape, kernels)
    return _keep_first_result(pooled)


def infer_adaptive_max_pool(
    axis_count: int, /, self: TensorInfo, output_size: list[int]
) -> Inference:
    require_feature_map(self, axis_count)
    is_valid = len(output_size) == axis_count and min(output_size) >= 1
    require(is_valid, "output_size={} must be {} integers >= 1", output_size, axis_count)
    output = self.with_shape((*self.shape[:-axis_count], *output_size))
    pairs = zip(self.shape[-axis_count:], output_size, strict=True)
    window_size = math.prod(length // count + 2 for length, count in pairs)
    results = [output, TensorInfo(output.shape, torch.int64)]
    return Inference(results, element_operation_count=output.size * window_size)


def infer_adaptive_average_pool(
    axis_count: int, /, self: TensorInfo, output_size: list[int]
) -> Inference:
    return _keep_first_result(infer_adaptive_max_pool(axis_count, self, output_size))


def _keep_first_result(inference: Inference) -> Inference:
    assert isinstance(inference.results, list)
    return inference._replace(results=inference.results[0])


def _infer_upsample(
    tensor: TensorInfo, output_size: list[int], scales: list[float | None]
) -> Inference:
    require_floats(tensor)
    is_valid = tensor.rank - 2 == len(output_size) == len(scales) and min(output_size) >= 1
    require(is_valid, "output_size={} does not match shape {}", output_size, tensor.shape)
    for length, count, scale in zip(tensor.shape[2:], output_size, scales, strict=True):
        is_valid = scale is None or (scale > 0 and abs(length * scale - count) <= 1)
        require(is_valid, "scale {} does not map length {} to {}", scale, length, count)
    output = tensor.with_shape((*tensor.shape[:2], *output_size))
    index_bytes = 24 * sum(output_size)  # Two int64 indices and two weights for each position.
    return Inference(output, 0, output.size * 2 ** len(scales), index_bytes)


def infer_nearest_2d(
    self: TensorInfo, output_size: list[int], scales_h: float | None, scales_w: float | None
) -> Inference:
    return _infer_upsample(self, output_size, [scales_h, scales_w])


def infer_nearest_3d(
    self: TensorInfo,
    output_size: list[int],
    scales_d: float | None,
    scales_h: float | None,
    scales_w: float | None,
) -> Inference:
    return _infer_upsample(self, output_size, [scales_d, scales_h, scales_w])


def infer_bilinear(
    self: TensorInfo,
    output_size: list[int],
    align_corners: bool,
    scales_h: float | None,
    scales_w: float | None,
) -> Inference:
    return _infer_upsample(self, output_size, [scales_h, scales_w])


def infer_trilinear(
    self: TensorInfo,
    output_size: list[int],
    align_corners: bool,
    scales_d: float | None,
    scales_h: float | None,
    scales_w: float | None,
) -> Inference:
    return _infer_upsample(self, output_size, [scales_d, scales_h, scales_w])


def infer_constant_pad(self: TensorInfo, pad: list[int], value: float = 0) -> Inference:
    is_valid = len(pad) % 2 == 0 and len(pad) <= 2 * self.rank
    require(is_valid, "pad={} does not match shape {}", pad, self.shape)
    shape = list(self.shape)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        cropped = shape[-axis] + min(before, 0) + min(after, 0)
        require(cropped >= 1, "pad={} crops all of shape {}", pad, self.shape)
        shape[-axis] += before + after
    return Inference(self.with_shape(shape))


def infer_replication_pad(axis_count: int, /, self: TensorInfo, padding: list[int]) -> Inference:
    require_feature_map(self, axis_count)
    require(len(padding) == 2 * axis_count, "padding={} needs {} pairs", padding, axis_count)
    return infer_constant_pad(self, padding)


def infer_reflection_pad(axis_count: int, /, self: TensorInfo, padding: list[int]) -> Inference:
    inference = infer_replication_pad(axis_count, self, padding)
    fits = all(pad < self.shape[-1 - index // 2] for index, pad in enumerate(padding))
    require(fits, "padding={} must be smaller than shape {}", padding, self.shape)
    return inference
