"""Allocate feature maps in channels-last layout, without large temporary tensors.

On a CPU, a page fault in newly allocated memory costs more than most operators spend on the page.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bids_xai.engine.geometry import Box, make_full_box

SLAB_VALUES = 2**19


def to_channels_last(features: Tensor) -> Tensor:
    """Return `features` in channels-last layout.

    Axes of length 1 get canonical strides too, because torch selects its kernels by strides.
    """
    permuted = features.movedim(1, -1)
    return permuted.contiguous().view(-1).view(permuted.shape).movedim(-1, 1)


def concatenate_batches(maps: Sequence[Tensor]) -> Tensor:
    """Concatenate `maps` along the batch axis. Unlike `torch.cat`, keep the channels last."""
    if len(maps) == 1:
        return maps[0]
    return torch.cat([features.movedim(1, -1) for features in maps]).movedim(-1, 1)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def allocate_feature_maps(
    like: Tensor, batch_shape: Sequence[int], channel_count: int, spatial_shape: Sequence[int]
) -> Tensor:
    """Return an uninitialised channels-last tensor (*batch_shape, channels, *spatial_shape)."""
    return like.new_empty((*batch_shape, *spatial_shape, channel_count)).movedim(
        -1, len(batch_shape)
    )


def compute_in_slabs(
    compute: Callable[[Box], Tensor], source: Tensor, spatial_shape: Sequence[int]
) -> Tensor:
    """Assemble feature maps of `spatial_shape` by calling `compute` on one slab at a time."""
    planes_per_slab = max(SLAB_VALUES * spatial_shape[0] // source.numel(), 1)
    if planes_per_slab >= spatial_shape[0] or not source.is_cpu:
        return to_channels_last(compute(make_full_box(spatial_shape)))
    for start in range(0, spatial_shape[0], planes_per_slab):
        box = (
            slice(start, min(start + planes_per_slab, spatial_shape[0])),
            *make_full_box(spatial_shape[1:]),
        )
        slab = compute(box)
        if not start:
            output = allocate_feature_maps(slab, slab.shape[:1], slab.shape[1], spatial_shape)
        output[:, :, *box] = slab
    return output
