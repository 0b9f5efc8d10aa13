"""A convolution with less than half the multiplications.

Along one axis, a convolution multiplies two polynomials. Toom and Cook evaluate both at a few
points, multiply there and interpolate: 6 voxels and 3 taps take 8 products instead of 18. The other
axes stay a plain convolution, with a group for each point, as nesting would amplify the rounding.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from bids_xai.engine.memory import to_channels_last
from bids_xai.torch_compat import convolve

POINTS = ((0, 1), (1, 0), (1, 1), (-1, 1), (0.5, 1), (-1, 0.5), (-0.5, 1), (1, 0.5))
"""As (numerator, denominator), so that (1, 0) is infinity. More points would lose precision."""
MAX_TAPS = 5
MIN_INNERMOST_SIZE = 4
"""With fewer segments in a batch, it is faster to copy so that a spatial axis is innermost."""


class ToomCook:
    """One layer's convolution of small windows, at stride 1 and without its bias."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.tap_count = weight.shape[-1]
        self.transformed_weights: dict[int, Tensor] = {}

    def __call__(self, windows: Sequence[Tensor], padding: Sequence[int]) -> Tensor:
        """Convolve `windows` (N, channels, ...) of one shape; the last axis is fully padded."""
        # Make the batch the innermost spatial axis, over which oneDNN vectorises.
        rows = torch.cat([window.movedim((0, 1), (-3, -1)) for window in windows], dim=-3)
        *other_sizes, batch_size, length, _ = rows.shape
        input_transform, output_transform, point_count = _build_transforms(length, self.tap_count)
        values = (
            (input_transform @ rows)
            .view(1, *other_sizes, -1, point_count * rows.shape[-1])
            .movedim(-1, 1)
        )
        products = self._multiply_at_points(values, padding[:-1], point_count)
        products = products.reshape(*products.shape[:-2], batch_size, -1, len(self.weight))
        return (output_transform @ products).movedim((-3, -1), (0, 1))

    def _multiply_at_points(
        self, values: Tensor, padding: Sequence[int], point_count: int
    ) -> Tensor:
        """Map (1, points * channels, ..., segments) to (..., segments, points * filters)."""
        weight = self._get_transformed_weight(point_count)
        ones = [1] * (1 + len(padding))
        if len(padding) == 2 and values.shape[-1] < MIN_INNERMOST_SIZE <= values.shape[-2]:
            planes = to_channels_last(values[0].movedim(-1, 0))
            options = padding, ones[1:], ones[1:], point_count
            return convolve(planes, weight[..., 0], None, *options).permute(2, 3, 0, 1)
        options = [*padding, 0], ones, ones, point_count
        return convolve(values, weight, None, *options)[0].movedim(0, -1)

    def _get_transformed_weight(self, point_count: int) -> Tensor:
        if point_count not in self.transformed_weights:
            powers = build_vandermonde_matrix(point_count, self.tap_count).flip(1).float()
            values = torch.tensordot(powers, self.weight.movedim(1, -1), ([1], [-2]))
            self.transformed_weights[point_count] = (
                values.flatten(0, 1).unsqueeze(-2).movedim(-1, 1)
            )
        return self.transformed_weights[point_count]


def build_vandermonde_matrix(point_count: int, term_count: int) -> Tensor:
    """Return the matrix (point_count, term_count) from polynomial coefficients to values."""
    numerators, denominators = torch.tensor(POINTS[:point_count], dtype=torch.float64).T[..., None]
    degrees = torch.arange(term_count)
    return numerators**degrees * denominators ** degrees.flip(0)


@cache
def _build_transforms(length: int, tap_count: int) -> tuple[Tensor, Tensor, int]:
    """Return the input transform, the output transform and the point count (overlap-add)."""
    segment_count = -(-length // (len(POINTS) - tap_count + 1))
    segment_length = -(-length // segment_count)
    point_count = segment_length + tap_count - 1
    input_transform = torch.block_diag(
        *[build_vandermonde_matrix(point_count, segment_length)] * segment_count
    )
    output_transform = torch.zeros(
        segment_count * segment_length + tap_count - 1,
        segment_count,
        point_count,
        dtype=torch.float64,
    )
    for index in range(segment_count):
        output_transform[index * segment_length :][:point_count, index] = build_vandermonde_matrix(
            point_count, point_count
        ).inverse()
    return (
        input_transform[:, :length].float(),
        output_transform[: length + tap_count - 1].flatten(1).float(),
        point_count,
    )
