"""Select the fastest exact kernel for one convolution, on full feature maps or on windows."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from torch import Tensor, nn

from bids_xai.engine.geometry import compute_sliding_axes
from bids_xai.engine.kernels.space_to_depth import SpaceToDepth, benefits_from_space_to_depth
from bids_xai.engine.kernels.toom_cook import MAX_TAPS, ToomCook
from bids_xai.engine.kernels.winograd import WinogradConvolution
from bids_xai.engine.memory import to_channels_last
from bids_xai.torch_compat import convolve, supports_onednn

MIN_TOOM_COOK_PRODUCTS = 250
"""Multiplications per input or output value above which Toom-Cook amortises its transforms."""
MAX_TOOM_COOK_INPUT_SIZE = 16
"""Up to this length of the last axis, a batch of full feature maps also uses Toom-Cook."""
MIN_WINOGRAD_PLANE_SIZE = 256
"""Positions in a plane above which Winograd's form amortises its calls for each plane."""


class ConvolutionKernel:
    """One call of ATen's convolution."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        weight, self.bias, self.groups = (arguments[key] for key in ("weight", "bias", "groups"))
        self.axes = compute_sliding_axes(arguments["input"].shape[2:], weight.shape[2:], arguments)
        self.uses_onednn = supports_onednn(weight)
        uses_space_to_depth = (
            self.uses_onednn
            and self.groups == 1
            and benefits_from_space_to_depth(weight, self.axes)
        )
        self.space_to_depth = SpaceToDepth(self.axes) if uses_space_to_depth else None
        self.transformed_axes = (
            self.space_to_depth.transformed_axes if self.space_to_depth else self.axes
        )
        if self.space_to_depth:
            weight = self.space_to_depth.transform_weight(weight)
        self.weight = to_channels_last(weight.detach())
        self.stride = [axis.stride for axis in self.transformed_axes]
        self.dilation = [axis.dilation for axis in self.transformed_axes]
        is_standard = max(*self.stride, *self.dilation, self.groups) == 1
        has_enough_products = weight.numel() >= MIN_TOOM_COOK_PRODUCTS * sum(weight.shape[:2])
        has_supported_size = all(1 < tap_count <= MAX_TAPS for tap_count in weight.shape[2:])
        self.toom_cook = (
            ToomCook(self.weight)
            if self.uses_onednn and is_standard and has_enough_products and has_supported_size
            else None
        )
        plane_size = prod(axis.output_size for axis in self.axes[1:])
        uses_winograd = (
            self.toom_cook and weight.ndim == 5 and plane_size >= MIN_WINOGRAD_PLANE_SIZE
        )
        self.winograd = (
            WinogradConvolution(self.weight, self.bias, self.transformed_axes)
            if uses_winograd
            else None
        )

    def __call__(self, features: Tensor) -> Tensor:
        """Return the convolution of the full `features`, including the bias."""
        if self.space_to_depth:
            features = self.space_to_depth.transform_features(features)
        if self.winograd:
            return self.winograd(features)
        padding = [axis.padding for axis in self.transformed_axes]
        last_axis = self.transformed_axes[-1]
        if (
            self.toom_cook
            and len(features) > 1
            and last_axis.padding < last_axis.kernel
            and last_axis.input_size <= MAX_TOOM_COOK_INPUT_SIZE
        ):
            start = last_axis.kernel - 1 - last_axis.padding
            outputs = self.toom_cook([features], padding).narrow(-1, start, last_axis.output_size)
            if self.bias is not None:
                outputs = outputs + self.bias.view(-1, *[1] * len(padding))
            return to_channels_last(outputs)
        return self.convolve_direct(features, padding, self.bias)

    def convolve_direct(
        self, features: Tensor, padding: Sequence[int], bias: Tensor | None = None
    ) -> Tensor:
        """Convolve with torch's kernel. `features` must already be in space-to-depth form."""
        last_axis = self.transformed_axes[-1]
        extra_length = features.shape[-1] + 2 * padding[-1] - last_axis.extent
        if self.uses_onednn and last_axis.stride > 1 and extra_length < last_axis.stride:
            # oneDNN 3.12 can give wrong values for a strided output that is one voxel wide.
            padded_features = nn.functional.pad(features, (0, last_axis.stride))
            return to_channels_last(self.convolve_direct(padded_features, padding, bias)[..., :1])
        options = padding, self.stride, self.dilation, self.groups
        return convolve(to_channels_last(features), self.weight, bias, *options)


def compute_convolution(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """Compute `conv2d` or `conv3d` with the fastest kernel, for inference.

    Args:
        features: The input, (batch, channels, *spatial axes).
        weight, bias, groups: As for `conv3d`.
        stride, padding, dilation: One value for all spatial axes, or one for each.

    Returns:
        The output, (batch, output channels, *spatial axes).
    """
    arguments = {
        "input": features,
        "weight": weight,
        "bias": bias,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }
    return ConvolutionKernel(arguments)(features)
