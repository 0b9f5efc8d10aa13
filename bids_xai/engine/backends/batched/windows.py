"""Windows of one shape for many patches, and the copying of boxes at different positions.

Positions are NumPy arrays, so their arithmetic costs no operator call and never waits for a GPU.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_xai.engine.geometry import Axis

EMPTY_BOUND = 2**30


class Spans(NamedTuple):
    """For each patch, the box of a feature map that it can change, as (patches, spatial axes)."""

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def from_bounds(cls, starts: np.ndarray, stops: np.ndarray) -> Self:
        """Give each empty box the bounds that leave a union unchanged."""
        is_empty = (starts >= stops).any(axis=1, keepdims=True)
        return cls(np.where(is_empty, EMPTY_BOUND, starts), np.where(is_empty, -EMPTY_BOUND, stops))

    @property
    def shape(self) -> list[int]:
        """The smallest shape that holds each of the boxes."""
        return (self.stops - self.starts).max(axis=0, initial=1).tolist()

    def select_patches(self, indices: np.ndarray) -> "Spans":
        return Spans(self.starts[indices], self.stops[indices])

    def compute_origins(self, spatial_shape: Sequence[int]) -> np.ndarray:
        """Return where each window of `shape` starts, shifted inward at the map's border."""
        return self.starts.clip(0, np.subtract(spatial_shape, self.shape))


def compute_affected_spans(inputs: Sequence[Spans], axes: Sequence[Axis]) -> Spans:
    """Return the outputs of a stage with `axes` whose kernels overlap any of its `inputs`."""
    starts = reduce(np.minimum, (spans.starts for spans in inputs))
    stops = reduce(np.maximum, (spans.stops for spans in inputs))
    extents, strides, paddings, sizes = np.transpose(
        [(axis.extent, axis.stride, axis.padding, axis.output_size) for axis in axes]
    )
    firsts = -((extents - 1 - starts - paddings) // strides)
    lasts = (stops - 1 + paddings) // strides
    return Spans.from_bounds(firsts.clip(min=0), np.minimum(lasts + 1, sizes))


class Boxes(NamedTuple):
    """One box for each patch, all of one shape. They may reach beyond the feature map."""

    origins: np.ndarray
    """(patches, spatial axes)"""
    shape: list[int]

    def compute_receptive_fields(self, axes: Sequence[Axis]) -> "Boxes":
        """Return the inputs that these outputs of a stage with `axes` read, with its padding."""
        strides, paddings = np.transpose([(axis.stride, axis.padding) for axis in axes])
        sides = zip(self.shape, axes, strict=True)
        shape = [(side - 1) * axis.stride + axis.extent for side, axis in sides]
        return Boxes(self.origins * strides - paddings, shape)


class WindowBatch(NamedTuple):
    """The change that each patch makes in one feature map. It is zero outside the patch's box."""

    boxes: Boxes
    delta: Tensor
    """(patches, image pairs, channels, *boxes.shape). No stage may write to it."""

    def extract_delta(self, boxes: Boxes) -> Tensor:
        """Return each patch's change within its box of `boxes`."""
        return _extract_boxes(self.delta, boxes.origins - self.boxes.origins, boxes.shape)

    def add_to_features(self, features: Tensor, rows: np.ndarray) -> None:
        """Add the change of the patches at `rows` to their full `features`, in place."""
        delta = self.delta[torch.from_numpy(rows).to(features.device, non_blocking=True)]
        if not self.boxes.shape:  # the output of a global mean
            features.add_(delta)
            return
        # No two patches share a row of `features`, so no value is written twice.
        every_box = _view_every_box(features.movedim(2, -1), self.boxes.shape)
        indices = _build_indices(np.arange(len(rows)), self.boxes.origins[rows], features.device)
        every_box[indices] = every_box[indices] + delta.movedim(2, -1)


def extract_shared(features: Tensor, boxes: Boxes) -> Tensor:
    """Return the `boxes` of `features` (rows, channels, ...) that all patches share.

    The result is (patches, rows, channels, *boxes.shape), and zero outside the feature map.
    """
    return _extract_boxes(features[None], boxes.origins, boxes.shape)


def _extract_boxes(values: Tensor, origins: np.ndarray, shape: Sequence[int]) -> Tensor:
    """Copy a box for each patch from `values` (patches or 1, rows, channels, ...) in one call."""
    sides = np.array(values.shape[3:])
    if not origins.any() and list(shape) == sides.tolist():
        return values.expand(len(origins), *values.shape[1:])
    # A box further outside holds the same zeros, but would need more padding.
    origins = origins.clip(np.negative(shape), sides)
    before = (-origins.min(axis=0)).clip(min=0)
    after = (origins.max(axis=0) + shape - sides).clip(min=0)
    values = values.movedim(2, -1)
    if before.any() or after.any():
        values = functional.pad(values, [0, 0, *np.c_[before, after][::-1].ravel().tolist()])
    indices = _build_indices(np.arange(len(origins)) % len(values), origins + before, values.device)
    return _view_every_box(values, shape)[indices].movedim(-1, 2)


def _view_every_box(values: Tensor, shape: Sequence[int]) -> Tensor:
    """View `values` (patches, rows, ..., channels) as (patches, *origin, rows, *shape, ...)."""
    patch_stride, row_stride, *spatial_strides, channel_stride = values.stride()
    origin_counts = (np.array(values.shape[2:-1]) - shape + 1).tolist()
    return values.as_strided(
        (len(values), *origin_counts, values.shape[1], *shape, values.shape[-1]),
        (patch_stride, *spatial_strides, row_stride, *spatial_strides, channel_stride),
    )


def _build_indices(
    patch_indices: np.ndarray, origins: np.ndarray, device: torch.device
) -> tuple[Tensor, ...]:
    return (
        torch.from_numpy(np.vstack([patch_indices, origins.T]))
        .to(device, non_blocking=True)
        .unbind()
    )
