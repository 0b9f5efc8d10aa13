"""The patch grid of an image, and the conversion from patch scores to a voxel map."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Real
from typing import Self

import torch
from torch import Tensor

from bids_xai.engine import BoxGrid
from bids_xai.errors import UsageError

Size = int | Sequence[int]
"""A size in voxels: one number for a cube, or one for each axis."""


@dataclass(frozen=True)
class Blocks:
    """A map that is constant within the cells of a grid, stored as one value for each cell."""

    values: Tensor
    lengths: tuple[Tensor, ...]
    """For each axis, the cells' lengths in voxels."""

    @classmethod
    def from_voxels(cls, values: Tensor) -> "Blocks":
        """Return `values` (X, Y, Z) with one cell for each voxel."""
        return cls(values, tuple(torch.ones(length, dtype=torch.long) for length in values.shape))

    def compute_volumes(self) -> Tensor:
        """Return the voxel count of each cell."""
        return torch.einsum("x,y,z->xyz", *self.lengths)

    def to_voxel_map(self) -> Tensor:
        """Return the map (X, Y, Z) at voxel resolution."""
        values = self.values
        for axis in (2, 1, 0):
            if self.lengths[axis].max() > 1:
                values = values.repeat_interleave(self.lengths[axis], dim=axis)
        return values


class Patches(BoxGrid):
    """Boxes of `size` at multiples of `stride`, clipped to the image's `shape`."""

    def __init__(self, shape: Sequence[int], size: Size, stride: Size | None = None) -> None:
        self.size = validate_patch_size(size, "patch_size")
        self.stride = self.size if stride is None else validate_patch_size(stride, "patch_stride")
        if any(step > length for step, length in zip(self.stride, self.size, strict=True)):
            raise UsageError(
                f"A patch stride of {self.stride} voxels leaves gaps between patches of "
                f"{self.size}. Use a stride no larger than the patch."
            )
        super().__init__(shape, tuple(map(_make_spans, shape, self.size, self.stride)))

    def split_in_half(self, axes: Sequence[bool]) -> Self:
        """Return a grid with each patch halved along the axes for which `axes` is True."""
        halves = copy(self)
        halves.spans = tuple(
            [half for span in spans for half in _split_span(span)] if is_split else spans
            for spans, is_split in zip(self.spans, axes, strict=True)
        )
        halves.size = halves.stride = tuple(spans[0].stop for spans in halves.spans)
        return halves

    def to_blocks(self, scores: Tensor) -> Blocks:
        """Return the mean of `scores` over the patches that cover each cell."""
        lengths = []
        for axis in range(3):
            cells, counts = self.compute_coverage(axis).unique_consecutive(
                dim=1, return_counts=True
            )
            scores = torch.tensordot(scores.double(), cells / cells.sum(dim=0), dims=([0], [0]))
            lengths.append(counts)
        return Blocks(scores.float(), tuple(lengths))

    def to_voxel_map(self, scores: Tensor) -> Tensor:
        """Return the mean of `scores` over the patches that cover each voxel, (X, Y, Z)."""
        return self.to_blocks(scores).to_voxel_map()

    def get_cell_indices(self) -> Tensor:
        """Return each voxel's index into `compute_cell_values`, (X, Y, Z)."""
        blocks = self.to_blocks(torch.zeros(self.counts))
        return Blocks(
            torch.arange(blocks.values.numel()).view_as(blocks.values), blocks.lengths
        ).to_voxel_map()

    def compute_cell_values(self, scores: Tensor) -> Tensor:
        """Return the values of `to_blocks(scores)`, flattened."""
        return self.to_blocks(scores).values.flatten()

    def compute_means(self, values: Tensor) -> Tensor:
        """Return the mean of the map `values` (X, Y, Z) within each patch."""
        for axis in range(3):
            coverage = self.compute_coverage(axis)
            values = torch.tensordot(values.double(), coverage.T / coverage.sum(dim=1), ([0], [0]))
        return values


def _make_spans(axis_length: int, size: int, stride: int) -> list[slice]:
    starts = range(0, max(axis_length - size, 0) + stride, stride)
    return [slice(start, min(start + size, axis_length)) for start in starts]


def _split_span(span: slice) -> list[slice]:
    middle = (span.start + span.stop + 1) // 2
    return [slice(span.start, middle), slice(middle, span.stop)] if middle < span.stop else [span]


def validate_patch_size(size: Size, name: str) -> tuple[int, ...]:
    """Return `size` as three positive integers, or raise `UsageError` citing `name`."""
    sizes = list(size) if hasattr(size, "__iter__") else [size] * 3
    if len(sizes) != 3 or not all(
        isinstance(value, Real) and float(value) >= 1 and value % 1 == 0 for value in sizes
    ):
        raise UsageError(
            f"{name} is a whole number of voxels, at least 1, or three of them; got {size!r}."
        )
    return tuple(int(value) for value in sizes)
