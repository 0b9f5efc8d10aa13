"""The forward pass of deepbet's LinkNet (Fisch et al. 2024), using its packaged weights.

The first layer downsamples by 2 and the last upsamples by 2. Both are linear, so they are folded
into layers at half resolution. The result equals the TorchScript model's output for an input with
each voxel repeated 2 x 2 x 2 times, with the log odds averaged over those blocks.

deepbet is used because its wheel contains its weights, so nothing is downloaded at run time. The
package also installs a GUI toolkit, which is never imported, and a top-level `data` directory.
"""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from bids_xai.models.legacy_weights import read_script_archive
from bids_xai.torch_compat import convolve

EPSILON = 1e-5


def read_weights(name: str) -> dict[str, Tensor]:
    """Return the state dict of `name`: "bbox_model" (localisation) or "model" (segmentation)."""
    path = distribution("deepbet").locate_file(f"data/models/{name}.pt")
    return read_script_archive(Path(str(path)))


@cache
def load_network(name: str, device: str) -> "LinkNet":
    """Return the cached deepbet network `name` on `device`."""
    return LinkNet({key: value.to(device) for key, value in read_weights(name).items()})


class LinkNet:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        # Every bias but the last is followed by a normalisation, which removes it.
        kernels = {
            key.removesuffix(".weight"): weight
            for key, weight in weights.items()
            if weight.ndim == 5
        }
        self.last_kernel = kernels.pop("tp_conv2").diff(dim=1).mean((1, 2, 3, 4))
        self.last_bias = weights["tp_conv2.bias"].diff()
        # With 7 taps at stride 2, the first tap and each later pair read one repeated voxel.
        taps = functional.pad(kernels["init.0"], (1, 0) * 3)
        kernels["init.0"] = functional.avg_pool3d(taps, 2, divisor_override=1)
        self.kernels = {
            name: kernel.to(memory_format=torch.channels_last_3d)
            for name, kernel in kernels.items()
        }

    def __call__(self, volume: Tensor) -> Tensor:
        """Return the brain log odds per voxel of `volume` (X, Y, Z); sizes are multiples of 16."""
        features = self._apply_stem(volume)
        skips = []
        for level in range(4):
            skips.append(features)
            features = self._apply_residual_block(
                features, f"down{level}.block1", stride=2 if level else 1
            )
            features = self._apply_residual_block(features, f"down{level}.block2", stride=1)
        for level in range(4):
            features = self._convolve(features, f"up{level}.conv1.0").relu_()
            features = self._convolve_transposed(
                features, f"up{level}.tp_conv.0", stride=2 if level < 3 else 1
            )
            features = self._convolve(features, f"up{level}.conv2.0").relu_().add_(skips.pop())
        features = self._convolve_transposed(features, "tp_conv1.0", stride=2)
        features = self._convolve(features, "conv.0").relu_()
        return features[0].permute(1, 2, 3, 0) @ self.last_kernel + self.last_bias

    def _apply_stem(self, volume: Tensor) -> Tensor:
        """Convolve, max-pool and normalise. Normalisation is monotonic, so it can run last."""
        padded = functional.pad(volume, (2, 1) * 3)[None, None]
        pooled = features = functional.conv3d(padded, self.kernels["init.0"])
        for axis in (2, 3, 4):
            pooled = _apply_max_pool(pooled, axis)
        mean = _compute_channel_means(features)
        variance = _compute_channel_means(features.sub_(mean).square_())
        return pooled.sub_(mean).mul_((variance + EPSILON).rsqrt()).relu_()

    def _apply_residual_block(self, features: Tensor, name: str, *, stride: int) -> Tensor:
        residual = self._convolve(features, f"{name}.double_conv.0", stride).relu_()
        residual = self._convolve(residual, f"{name}.double_conv.3")
        if stride > 1:
            features = self._convolve(features, f"{name}.downsample.0", stride)
        return residual.add_(features).relu_()

    def _convolve(self, features: Tensor, name: str, stride: int = 1) -> Tensor:
        kernel = self.kernels[name]
        strides = [stride] * 3
        padding = [kernel.shape[-1] // 2] * 3
        return _normalise_instance(convolve(features, kernel, None, padding, strides, [1] * 3, 1))

    def _convolve_transposed(self, features: Tensor, name: str, *, stride: int) -> Tensor:
        kernel = self.kernels[name]
        upsampled = functional.conv_transpose3d(features, kernel, None, stride, 1, stride - 1)
        return _normalise_instance(upsampled).relu_()


def _compute_channel_means(features: Tensor) -> Tensor:
    """Return the means (C, 1, 1, 1). Reducing one axis at a time is fastest for channels-last."""
    return features[0].permute(1, 2, 3, 0).mean(0).mean(0).mean(0).view(-1, 1, 1, 1)


def _normalise_instance(features: Tensor) -> Tensor:
    """Apply instance normalisation through `group_norm`, which preserves channels-last layout."""
    return functional.group_norm(features, features.shape[1], eps=EPSILON)


def _apply_max_pool(features: Tensor, axis: int) -> Tensor:
    """Max-pool with width 3, stride 2 and padding 1 along `axis`, whose length must be even."""
    even, odd = features.unflatten(axis, (-1, 2)).unbind(axis + 1)
    pooled = torch.maximum(even, odd)
    overlap_length = pooled.shape[axis] - 1
    pooled.narrow(axis, 1, overlap_length).clamp_(min=odd.narrow(axis, 0, overlap_length))
    return pooled
