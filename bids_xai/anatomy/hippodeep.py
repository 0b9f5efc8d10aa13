"""The forward pass of hippodeep (Thyreau et al. 2018), on its published weights.

The network has two stages. The first locates one hippocampus in a box. The second refines the
outline at full resolution and has most of the operations, so it runs only around the first stage's
result. The left side is mirrored and passes through the same weights.

Unlike hippodeep's program, this uses our affine and smooths the input by `INPUT_BLUR_MM`.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from nibabel import Nifti1Image
from nibabel.affines import from_matvec
from torch import Tensor
from torch.nn import functional

from bids_xai.engine.kernels import compute_convolution
from bids_xai.models.legacy_weights import read_pickle_stream
from bids_xai.space.fields import blur_volume
from bids_xai.space.grid import Box, Grid, compute_bounding_box
from bids_xai.space.resample import as_tensor, resample_image
from bids_xai.space.transforms import Affine
from bids_xai.torch_compat import FULL_PRECISION

INPUT_GRID = Grid((107, 72, 68), from_matvec(np.diag([-1.0, 1, 1]), (54, -59, -45)))
"""In template space; the first axis runs from right to left."""
INPUT_BOX = np.s_[6:54, :, 2:-2]
"""Of the right side. The left side has the same box after the first axis is reversed."""
OUTPUT_BOX = np.s_[8:52, 2:-2, 4:-4]
INPUT_BLUR_MM = 0.6
"""Noise and aliasing lower the network's probabilities, and with them the volume."""
MIN_COARSE_PROBABILITY = 0.25
BORDER_WIDTH = 3
"""Voxels at each face where zero padding gives the first stage false positives."""
REFINEMENT_MARGIN = 4
"""Voxels around the first stage's result. The outer two only supply the receptive field."""


def predict_hippocampi(
    head: Nifti1Image, affine: Affine, weights_path: Path, *, device: str
) -> np.ndarray:
    """Estimate the probability that each voxel of `INPUT_GRID` is hippocampus.

    Args:
        head: A T1w scan, with or without its skull.
        affine: The scan's transform to the template.
        weights_path: The file `hippodeep.pt`.
        device: The torch device to compute on.

    Returns:
        An array (2, *INPUT_GRID.shape) in [0, 1]: the right side, then the left.
    """
    voxels = resample_image(head, INPUT_GRID, affine.template_to_scan, order=1, device=device)
    voxels = blur_volume(as_tensor(voxels), INPUT_BLUR_MM).numpy()
    voxels = (voxels - voxels.mean()) / (voxels.std() or 1)
    network = load_network(weights_path, device)
    probabilities = np.zeros((2, *INPUT_GRID.shape), np.float32)
    with FULL_PRECISION, torch.inference_mode():
        for side_probabilities, step in zip(probabilities, (1, -1), strict=True):
            volume = torch.from_numpy(voxels[::step][INPUT_BOX].copy()).to(device)
            side_probabilities[::step][OUTPUT_BOX] = network(volume).cpu().numpy()
    return probabilities


@cache
def load_network(weights_path: Path, device: str) -> "Hippodeep":
    """Read the weights once for each process and device."""
    state_dict = read_pickle_stream(weights_path)
    return Hippodeep({name: tensor.to(device) for name, tensor in state_dict.items()})


class Hippodeep:
    """Maps one side's standardised box (48, 72, 64) to probabilities (44, 68, 60)."""

    def __init__(self, state_dict: dict[str, Tensor]) -> None:
        self.state_dict = state_dict

    def __call__(self, volume: Tensor) -> Tensor:
        features = volume[None, None]
        for name in ("conv0a_0", "conv0a_1", "conv0a", "convf1"):
            features = self._convolve(features, name, padding=0).relu_()
        coarse = self._locate(features)
        interior = coarse[0, 0][(slice(BORDER_WIDTH, -BORDER_WIDTH),) * 3].cpu().numpy()
        is_candidate = np.pad(interior > MIN_COARSE_PROBABILITY, BORDER_WIDTH)
        box = compute_bounding_box(is_candidate, margin=REFINEMENT_MARGIN)
        output = torch.zeros_like(coarse[0, 0])
        output[box] = self._refine(features, coarse, box)
        return output

    def _locate(self, features: Tensor) -> Tensor:
        features = self._downsample(features, "bn1", "convout0", "convout1")
        features = self._downsample(features, "bn2", "convout2p", "convout2")
        features = self._convolve(features, "convlx3").relu_()
        features = self._upsample(features, "convlx5").relu_()
        features = self._upsample(features, "convlx7").relu_()
        return self._convolve(features, "convlx8", padding=0).sigmoid_()

    def _refine(self, features: Tensor, coarse: Tensor, box: Box) -> Tensor:
        index = (slice(None), slice(None), *box)
        attention = self._convolve(coarse, "blur", padding=3).sigmoid_()
        details = self._convolve(features[index] * attention[index], "conv_extract")
        details = torch.cat([coarse[index], functional.leaky_relu_(details)], dim=1)
        details = self._convolve(details, "convmix").relu_()
        return self._convolve(details, "convout1x", padding=0).sigmoid_()[0, 0]

    def _downsample(self, features: Tensor, norm: str, first: str, second: str) -> Tensor:
        pooled = functional.max_pool3d(features, 2)
        keys = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, shift = (self.state_dict[f"{norm}.{key}"] for key in keys)
        residual = functional.batch_norm(pooled, mean, variance, scale, shift)
        residual = self._convolve(self._convolve(residual, first).relu_(), second)
        return residual.add_(pooled).relu_()

    def _upsample(self, features: Tensor, name: str) -> Tensor:
        """Nearest upsampling by 2, then a convolution: one transposed convolution of side 4."""
        weight = self.state_dict[f"{name}.weight"].transpose(0, 1).flip(2, 3, 4)
        weight = functional.avg_pool3d(functional.pad(weight, (1,) * 6), 2, 1, divisor_override=1)
        return functional.conv_transpose3d(features, weight, self.state_dict[f"{name}.bias"], 2, 1)

    def _convolve(self, features: Tensor, name: str, *, padding: int = 1) -> Tensor:
        weight = self.state_dict[f"{name}.weight"]
        bias = self.state_dict[f"{name}.bias"]
        return compute_convolution(features, weight, bias, padding=padding)
