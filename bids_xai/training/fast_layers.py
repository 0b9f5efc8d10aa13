"""Faster implementations of a network's convolutional layers for training, sharing its weights."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from bids_xai.engine.kernels import (
    MAX_TAPS,
    DirectConvolution,
    Gradients,
    SpaceToDepth,
    WinogradConvolution,
    benefits_from_space_to_depth,
    compute_sliding_axes,
    to_channels_last,
)
from bids_xai.models.architectures import POOLS
from bids_xai.torch_compat import supports_onednn

MIN_WINOGRAD_CHANNELS = 8
MIN_WINOGRAD_POSITIONS = 512
"""Per batch. Below either limit, the Winograd transforms cost more than they save."""
MIN_NESTED_PRODUCTS = 2_000_000
MIN_NESTED_POSITIONS = 4096
"""The limits for a Winograd transform along a second axis. Products are counted per row."""


def build_fast_layers(features: nn.Module) -> nn.Module:
    """Wrap the layers of `features` in faster modules. An imported graph is returned unchanged."""
    if isinstance(features, nn.Conv2d | nn.Conv3d):
        return Convolution(features)
    if isinstance(features, nn.ReLU):
        return nn.ReLU(inplace=True)
    if not isinstance(features, nn.Sequential):
        return features
    layers: list[nn.Module] = []
    for layer in map(build_fast_layers, features):
        # Max pooling commutes with ReLU; pooling first leaves the ReLU an eighth of the values.
        pool_before_relu = type(layer) in POOLS.values() and isinstance(layers[-1], nn.ReLU)
        layers.insert(len(layers) - pool_before_relu, layer)
    return type(features)(*layers)


class Convolution(nn.Module):
    """On a CPU, uses space-to-depth for strided kernels and Winograd's algorithm where faster."""

    def __init__(self, layer: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Tensor:
        weight = self.layer.weight
        bias = self.layer.bias
        options = vars(self.layer)
        if not supports_onednn(weight):
            return self.layer(features)
        axes = compute_sliding_axes(features.shape[2:], weight.shape[2:], options)
        if benefits_from_space_to_depth(weight, axes):
            space_to_depth = SpaceToDepth(axes)
            features = space_to_depth.transform_features(features)
            weight = space_to_depth.transform_weight(weight)
            axes = space_to_depth.transformed_axes
        elif any(axis.stride > 1 for axis in axes):
            return self.layer(features)
        if torch.is_autocast_enabled("cpu"):  # Winograd's rounding error is too large in 16 bits
            convolve = torch.conv2d if len(axes) == 2 else torch.conv3d
            return convolve(
                features, to_channels_last(weight), bias, 1, [axis.padding for axis in axes]
            )
        # Tiling by rows makes many short calls, which do not parallelise across threads.
        channel_count = features.shape[1]
        tile_by_rows = torch.get_num_threads() == 1
        position_count = len(features) * prod(axis.output_size for axis in axes)
        is_large_enough = (
            channel_count >= MIN_WINOGRAD_CHANNELS and position_count >= MIN_WINOGRAD_POSITIONS
        )
        if (
            is_large_enough
            and max(weight.shape[2:]) <= MAX_TAPS
            and (tile_by_rows or len(axes) == 3)
        ):
            product_count = weight.numel() * axes[-1].output_size
            nested = (
                tile_by_rows
                and product_count >= MIN_NESTED_PRODUCTS
                and position_count >= MIN_NESTED_POSITIONS
            )
            return _CustomConvolution.apply(
                features, weight, bias, partial(WinogradConvolution, axes=axes, nested=nested)
            )
        features = to_channels_last(features)
        if (channel_count, len(axes)) == (1, 3) and not features.requires_grad:
            return _CustomConvolution.apply(features, weight, bias, partial(FirstLayer, axes=axes))
        return DirectConvolution(weight, bias, axes)(features)


class FirstLayer(DirectConvolution):
    """A single-channel 3D convolution whose gradient treats adjacent planes as 2D channels."""

    def compute_gradients(
        self, features: Tensor, output_gradient: Tensor, *, needs_input_gradient: bool
    ) -> Gradients:
        depth, *plane_axes = self.axes
        padded = nn.functional.pad(features[:, 0], (0, 0, 0, 0, depth.padding, depth.padding))
        planes = padded.unfold(1, depth.kernel, 1).contiguous().flatten(0, 1).movedim(-1, 1)
        output_gradient = output_gradient.movedim(1, -1).flatten(0, 1).movedim(-1, 1)
        plane_convolution = DirectConvolution(
            to_channels_last(self.weight[:, 0]), self.bias, plane_axes
        )
        plane_gradients = plane_convolution.compute_gradients(
            planes, output_gradient, needs_input_gradient=False
        )
        return plane_gradients._replace(weight=plane_gradients.weight.unsqueeze(1))


class _CustomConvolution(torch.autograd.Function):
    """An autograd function for a convolution object that computes its own gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        make_convolution: Callable[..., Any],
    ) -> Tensor:
        ctx.save_for_backward(features)
        ctx.convolution = make_convolution(weight, bias)
        return ctx.convolution(features)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs_input_gradient = ctx.needs_input_grad[0]
        return *ctx.convolution.compute_gradients(
            *ctx.saved_tensors, output_gradient, needs_input_gradient=needs_input_gradient
        ), None
