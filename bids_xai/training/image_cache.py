"""A cohort's images on the training device."""

import torch
from torch import Tensor

from bids_xai.training.cohort import Cohort
from bids_xai.training.hardware import upload_array

GPU_MEMORY_FRACTION = 0.25
"""The fraction of the free GPU memory that cached images may use."""


class ImageCache:
    """Keeps the images of `cohort` on `device`, so that each is uploaded once.

    Images beyond the capacity are uploaded at each use. Nothing is evicted: an epoch reads all
    images in random order, so eviction would not raise the hit rate. On a CPU nothing is stored.
    """

    def __init__(self, cohort: Cohort, device: torch.device) -> None:
        self.cohort = cohort
        self.device = device
        self._images: dict[int, Tensor] = {}
        self._free_bytes = 0
        if device.type == "cuda":
            self._free_bytes = int(GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0])

    def read_image(self, row: int) -> Tensor:
        """Return the image (C, X, Y, Z) at index `row`. The caller must not modify it."""
        if row in self._images:
            return self._images[row]
        image = upload_array(self.cohort.read_image(row), self.device)
        if image.nbytes <= self._free_bytes:
            self._images[row] = image
            self._free_bytes -= image.nbytes
        return image
