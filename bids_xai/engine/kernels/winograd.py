"""Winograd convolution (transposed Toom-Cook) of full feature maps.

The first axis is split into tiles of up to eight input planes. They are transformed into one plane
for each interpolation point, which is convolved along the other axes. In 2D, a plane is a row.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from bids_xai.engine.geometry import Axis
from bids_xai.engine.kernels.toom_cook import POINTS, build_vandermonde_matrix
from bids_xai.engine.memory import to_channels_last
from bids_xai.torch_compat import convolve

GROUP_VALUES = 2**17
"""Small planes are convolved together, up to as many values as stay in the cache."""
NESTED_GROUPS = 4
"""The nested form multiplies the group size by this, since each inner call covers only a tile."""
BIAS_POINT_INDEX = POINTS.index((1, 1))
"""Interpolation adds the product at this point to every plane, so the bias is added there."""


class Gradients(NamedTuple):
    features: Tensor | None
    weight: Tensor
    bias: Tensor | None


class Tile(NamedTuple):
    scan_index: int
    first_plane: int
    """The index of its first output plane."""


class DirectConvolution:
    """torch's convolution at stride 1, of channels-last feature maps."""

    def __init__(self, weight: Tensor, bias: Tensor | None, axes: Sequence[Axis]) -> None:
        self.weight = weight
        self.bias = bias
        self.padding = [axis.padding for axis in axes]
        self.axes = axes
        self.ones = [1] * len(axes)

    def __call__(self, features: Tensor) -> Tensor:
        options = self.padding, self.ones, self.ones, 1
        return convolve(features, self.weight, self.bias, *options)

    def compute_gradients(
        self, features: Tensor, output_gradient: Tensor, *, needs_input_gradient: bool
    ) -> Gradients:
        """Return the gradients of the weight, the bias and, if requested, `features`."""
        options = None, self.ones, self.padding, self.ones, False, [0] * len(self.axes), 1
        output_mask = needs_input_gradient, True, self.bias is not None
        backward = torch.ops.aten.convolution_backward.default
        return Gradients(*backward(output_gradient, features, self.weight, *options, output_mask))


class WinogradConvolution:
    """One layer's convolution at stride 1, of feature maps with `axes`.

    `nested` also convolves the planes of a volume in this form, with a few times the rounding
    error.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, axes: Sequence[Axis], *, nested: bool = False
    ) -> None:
        self.axes = axes
        self.filter_count = len(weight)
        self.is_2d = len(axes) == 2
        self.input_transform, self.output_transform, self.weight_transform = _build_transforms(
            axes[0].output_size, axes[0].kernel
        )
        weights = torch.tensordot(self.weight_transform, weight.movedim(2, 0).movedim(2, -1), 1)
        other_axes = axes[1:]
        if self.is_2d:  # Pass the rows as one image, with a kernel of height 1.
            weights = weights.unsqueeze(2)
            other_axes = [Axis(1, 1), *other_axes]
        inner_type = WinogradConvolution if nested and not self.is_2d else DirectConvolution
        self.point_convolutions = [
            inner_type(point_weight, bias if point_index == BIAS_POINT_INDEX else None, other_axes)
            for point_index, point_weight in enumerate(weights.movedim(-1, 2))
        ]
        plane_size = max(weight.shape[:2]) * prod(axis.input_size for axis in axes[1:])
        max_group_values = (
            GROUP_VALUES
            * torch.get_num_threads()
            * (NESTED_GROUPS if inner_type is WinogradConvolution else 1)
        )
        self.group_size = max(max_group_values // plane_size, 1)

    def __call__(self, features: Tensor) -> Tensor:
        # `allocate_feature_maps` returns a view, on which autograd forbids in-place ReLU.
        layout = torch.channels_last if self.is_2d else torch.channels_last_3d
        shape = len(features), self.filter_count, *(axis.output_size for axis in self.axes)
        outputs = torch.empty(shape, dtype=features.dtype, memory_format=layout)
        inputs = Planes(features, self.axes[0].padding)
        results = Planes(outputs)
        for tiles in self._group_tiles(len(features)):
            values = zip(
                self.point_convolutions,
                inputs.transform_tiles(self.input_transform, tiles),
                strict=True,
            )
            results.write_tiles(
                self.output_transform,
                tiles,
                [convolution(planes) for convolution, planes in values],
            )
        return outputs

    def compute_gradients(
        self, features: Tensor, output_gradient: Tensor, *, needs_input_gradient: bool
    ) -> Gradients:
        """Backpropagate `output_gradient` through the convolution of `features`.

        The result's `features` is None unless `needs_input_gradient`.
        """
        inputs = Planes(features, self.axes[0].padding)
        outputs = Planes(output_gradient)
        input_gradient = (
            torch.zeros_like(to_channels_last(features)) if needs_input_gradient else None
        )
        gradient_planes = (
            None if input_gradient is None else Planes(input_gradient, self.axes[0].padding)
        )
        point_gradients = torch.zeros(())
        bias_gradients = []
        for tiles in self._group_tiles(len(features)):
            pairs = (
                inputs.transform_tiles(self.input_transform, tiles),
                outputs.transform_tiles(self.output_transform.T, tiles),
            )
            tile_gradients = [
                convolution.compute_gradients(*pair, needs_input_gradient=needs_input_gradient)
                for convolution, *pair in zip(self.point_convolutions, *pairs, strict=True)
            ]
            if gradient_planes:
                images = [
                    gradients.features
                    for gradients in tile_gradients
                    if gradients.features is not None
                ]
                gradient_planes.write_tiles(self.input_transform.T, tiles, images, add=True)
            weights = torch.stack([gradients.weight.movedim(1, -1) for gradients in tile_gradients])
            point_gradients = weights.add_(point_gradients)
            bias_gradients += [
                gradients.bias for gradients in tile_gradients if gradients.bias is not None
            ]
        weight_gradient = torch.tensordot(
            self.weight_transform.T,
            point_gradients.squeeze(2) if self.is_2d else point_gradients,
            1,
        )
        bias = torch.stack(bias_gradients).sum(dim=0) if bias_gradients else None
        return Gradients(input_gradient, weight_gradient.movedim(-1, 2).movedim(0, 2), bias)

    def _group_tiles(self, scan_count: int) -> Iterator[list[Tile]]:
        first_planes = range(0, self.axes[0].output_size, len(self.output_transform))
        tiles = [
            Tile(scan_index, first_plane)
            for scan_index in range(scan_count)
            for first_plane in first_planes
        ]
        return (
            tiles[start : start + self.group_size]
            for start in range(0, len(tiles), self.group_size)
        )


class Planes:
    """Feature maps as one matrix (planes, values) a scan. Planes of padding count as zero."""

    def __init__(self, features: Tensor, padding: int = 0) -> None:
        volumes = to_channels_last(features).movedim(1, -1)
        self.scans = volumes.flatten(2).unbind()
        self.padding = padding
        self.depth, *self.shape = volumes.shape[1:]

    def transform_tiles(self, matrix: Tensor, tiles: Sequence[Tile]) -> Sequence[Tensor]:
        """Return for each row of `matrix` a batch with that combination of each tile's planes."""
        transformed = self.scans[0].new_empty(len(matrix), len(tiles), prod(self.shape))
        for tile, rows in zip(tiles, transformed.unbind(1), strict=True):
            torch.mm(*self._clip_to_planes(matrix, 1, tile), out=rows)
        batch = (1, len(tiles)) if len(self.shape) == 2 else (len(tiles),)
        return transformed.view(len(matrix), *batch, *self.shape).movedim(-1, 2).unbind()

    def write_tiles(
        self, matrix: Tensor, tiles: Sequence[Tile], images: Sequence[Tensor], *, add: bool = False
    ) -> None:
        """Write `matrix` times `images` to the planes of `tiles`; accumulate if `add`."""
        stacked = torch.stack([image.movedim(1, -1).reshape(len(tiles), -1) for image in images])
        for tile, rows in zip(tiles, stacked.unbind(1), strict=True):
            coefficients, planes = self._clip_to_planes(matrix, 0, tile)
            planes.addmm_(coefficients, rows, beta=int(add))

    def _clip_to_planes(self, matrix: Tensor, axis: int, tile: Tile) -> tuple[Tensor, Tensor]:
        """Return `matrix` and the tile's planes, both clipped along `axis` to the valid planes."""
        start = tile.first_plane - self.padding
        plane_count = matrix.shape[axis]
        low = max(start, 0)
        high = max(min(start + plane_count, self.depth), 0)
        if high - low != plane_count:
            matrix = matrix.narrow(axis, min(low - start, plane_count), max(high - low, 0))
        return matrix, self.scans[tile.scan_index][low:high]


@cache
def _build_transforms(output_size: int, tap_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, output and weight transforms with the fewest multiplications."""
    candidate_counts = range(max(tap_count, BIAS_POINT_INDEX) + 1, len(POINTS) + 1)
    point_count = min(
        candidate_counts, key=lambda count: count * -(-output_size // (count - tap_count + 1))
    )
    with torch.inference_mode(False):  # Training uses the cached tensors too.
        return (
            build_vandermonde_matrix(point_count, point_count).inverse().T.float(),
            build_vandermonde_matrix(point_count, point_count - tap_count + 1).T.float(),
            build_vandermonde_matrix(point_count, tap_count).float(),
        )
