"""The parts of an image that a test swaps: regular patches, or regions of any shape."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import ndimage
from torch import Tensor

from bids_xai.engine import MaskedBoxes
from bids_xai.errors import UsageError
from bids_xai.explain.patches import Blocks, Patches

MAX_LABEL = 2**16


class Regions(MaskedBoxes):
    """A partition with one region for each positive value in `labels`.

    >>> regions = Regions([[[0, 7, 7, 3]]])
    >>> regions.labels, regions.to_voxel_map(torch.tensor([0.5, 2.0])).flatten().tolist()
    ([3, 7], [0.0, 2.0, 2.0, 0.5])
    """

    def __init__(self, labels: ArrayLike) -> None:
        label_array = np.asarray(labels)
        if (
            not 0 < label_array.max(initial=0) <= MAX_LABEL
            or label_array.min() < 0
            or (label_array.dtype.kind == "f" and (label_array % 1).any())
        ):
            raise UsageError(
                f"Regions are marked by whole numbers from 1 to {MAX_LABEL}, and the rest by 0; "
                f"got values from {label_array.min():g} to {label_array.max():g}. "
                "Threshold a soft mask first."
            )
        integer_labels = np.ascontiguousarray(label_array, np.int32)
        boxes = {
            label: box for label, box in enumerate(ndimage.find_objects(integer_labels), 1) if box
        }
        self.labels = list(boxes)
        lookup_table = np.zeros(self.labels[-1] + 1, np.int32)
        lookup_table[self.labels] = range(1, len(boxes) + 1)
        super().__init__(torch.from_numpy(lookup_table[integer_labels]), list(boxes.values()))

    def get_cell_indices(self) -> Tensor:
        """Return each voxel's index into `compute_cell_values`, (X, Y, Z)."""
        return self.label_map

    def compute_cell_values(self, scores: Tensor) -> Tensor:
        """Return the regions' `scores`, preceded by 0 for the unlabelled voxels."""
        return torch.nn.functional.pad(scores.float(), (1, 0))

    def to_blocks(self, scores: Tensor) -> Blocks:
        """Return the voxel map of the regions' `scores` as `Blocks`."""
        return Blocks.from_voxels(self.to_voxel_map(scores))

    def to_voxel_map(self, scores: Tensor) -> Tensor:
        """Return a map (X, Y, Z) in which each voxel has its region's value in `scores`."""
        return (
            self.compute_cell_values(scores)
            .index_select(0, self.label_map.flatten())
            .view(self.shape)
        )


Partition = Patches | Regions
