"""The patches to evaluate: a grid of boxes, or boxes with a mask each."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from bids_xai.engine.geometry import Box


class Patch(NamedTuple):
    """The voxels that one trial replaces."""

    box: Box
    mask: Tensor | None = None
    """The voxels to replace within `box`; None for all of them."""


class BoxGrid:
    """The Cartesian product of one list of slices for each axis, in row-major order.

    Args:
        shape: The image's spatial shape (X, Y, Z).
        spans: For each axis, the slices that the boxes occupy. They may overlap.
    """

    def __init__(self, shape: Sequence[int], spans: Sequence[list[slice]]) -> None:
        self.shape = tuple(shape)
        self.spans = tuple(spans)
        self.selection_mask: Tensor | None = None
        """(patches along X, Y, Z): True for those to evaluate. The others count as unchanged."""

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(spans) for spans in self.spans)

    def __iter__(self) -> Iterator[Box]:
        return product(*self.spans)

    def __len__(self) -> int:
        return torch.Size(self.counts).numel()

    def get_patches(self) -> dict[int, Patch]:
        """Return the selected patches by flat index."""
        is_selected = (
            [True] * len(self)
            if self.selection_mask is None
            else self.selection_mask.flatten().tolist()
        )
        return {index: Patch(box) for index, box in enumerate(self) if is_selected[index]}

    def compute_coverage(self, axis: int) -> Tensor:
        """Return a matrix (patches, voxels) along `axis`: 1 where the patch covers the voxel."""
        coverage = torch.zeros(self.counts[axis], self.shape[axis], dtype=torch.float64)
        for row, span in zip(coverage, self.spans[axis], strict=True):
            row[span] = 1
        return coverage


class MaskedBoxes:
    """Disjoint regions of any shape, each given by its bounding box and a mask.

    Args:
        label_map: (X, Y, Z): each voxel's region, counted from 1; 0 outside all regions.
        boxes: The bounding box of each region.
    """

    def __init__(self, label_map: Tensor, boxes: Sequence[Box]) -> None:
        self.label_map = label_map
        self.shape = tuple(label_map.shape)
        self.counts = (len(boxes),)
        self._boxes = boxes

    def __len__(self) -> int:
        return len(self._boxes)

    def get_patches(self) -> dict[int, Patch]:
        """Return the patch of each region by index."""
        return {
            index: Patch(box, self.label_map[box] == index + 1)
            for index, box in enumerate(self._boxes)
        }

    def intersects_mask(self, mask: Tensor) -> Tensor:
        """Return whether each region contains a True voxel of `mask`."""
        return (self.label_map * mask).flatten().bincount(minlength=len(self) + 1)[1:] > 0


PatchLayout = BoxGrid | MaskedBoxes
