"""The classifier shared by all architectures: scaling, convolutions, dense layers, calibration."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from bids_xai.errors import UsageError
from bids_xai.models.architectures import ARCHITECTURES_BY_NAME, POOLS, get_architecture
from bids_xai.models.spec import SLICE_AXES, NetworkSpec

PAPER_SHAPES = {"qdl": (46, 128, 128, 48), "qiu2022": (1, 182, 218, 182)}


def pad_outputs(values: Tensor, output_count: int) -> Tensor:
    """Return `values` with a first logit of zero, if their last axis is short of `output_count`."""
    missing_count = output_count - values.shape[-1]
    return nn.functional.pad(values, (missing_count, 0)) if missing_count > 0 else values


def compute_scores(outputs: Tensor) -> Tensor:
    """Reduce `outputs` (N, outputs) to their independent values, which is what is calibrated.

    These are a quantity (N,), the log-odds of two classes (N,), or for more classes each logit
    less the first (N, classes - 1).
    """
    scores = outputs[:, 1:] - outputs[:, :1] if outputs.shape[1] > 1 else outputs
    return scores.squeeze(1)


class Network(nn.Module):
    """Maps images (N, C, X, Y, Z), and optionally age and sex (N, 2), to logits or a quantity."""

    channel_means: Tensor
    input_offset: Tensor
    input_scale: Tensor
    covariate_offset: Tensor
    covariate_scale: Tensor
    temperature: Tensor
    intercept: Tensor
    target_index: int | None = None
    """The class that is explained by default; None unless a stored model's task sets it."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.architecture = get_architecture(spec)
        selected_shape = self.select_input(torch.empty(1, *spec.input_shape, device="meta")).shape[
            1:
        ]
        self.features = self.architecture.build_feature_layers(spec, selected_shape[0])
        has_first_logit = self.architecture.outputs > 1
        dense_outputs = spec.output_count if has_first_logit else spec.score_count
        self.dense = replace(self.architecture, outputs=dense_outputs).build_dense_layers(
            spec, self._count_dense_inputs(selected_shape)
        )
        per_channel_shape = (selected_shape[0], *[1] * (len(selected_shape) - 1))
        is_scaled_per_voxel = (
            self.architecture.scales_inputs and not self.architecture.global_pooling
        )
        scaling_shape = selected_shape if is_scaled_per_voxel else per_channel_shape
        if self.architecture.global_pooling:
            self.register_buffer("channel_means", torch.ones(per_channel_shape))
        self.register_buffer("input_offset", torch.zeros(scaling_shape))
        self.register_buffer("input_scale", torch.ones(scaling_shape))
        self.register_buffer("covariate_offset", torch.tensor([70.0, 0.5]))
        self.register_buffer("covariate_scale", torch.tensor([0.1, 1.0]))
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("intercept", torch.zeros(spec.score_count).squeeze())
        for layer in self.modules():
            # With torch's default initialisation, activations vanish over 13 unnormalised layers.
            if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear):
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def _count_dense_inputs(self, selected_shape: Sequence[int]) -> int:
        channels = selected_shape[0]
        spatial_shape = list(selected_shape[1:])
        for layer in self.features:
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                channels = layer.out_channels
                unpadded_extent = layer.kernel_size[0] - 2 * int(layer.padding[0])
                spatial_shape = [
                    (length - unpadded_extent) // layer.stride[0] + 1 for length in spatial_shape
                ]
            elif isinstance(layer, nn.MaxPool2d | nn.MaxPool3d):
                kernel, stride = cast(tuple[int, int], (layer.kernel_size, layer.stride))
                rounding = stride - 1 if layer.ceil_mode else 0
                spatial_shape = [
                    (length - kernel + rounding) // stride + 1 for length in spatial_shape
                ]
        if min(spatial_shape) < 1:
            raise UsageError(
                f"Images of shape {self.spec.input_shape} are too small for "
                f"{self.spec.architecture}: nothing is left after its pooling."
            )
        position_count = (
            1 if self.architecture.global_pooling else torch.Size(spatial_shape).numel()
        )
        return channels * position_count + 2 * self.architecture.covariates

    def scale_scans(self, images: Tensor) -> Tensor:
        """Return `images` scaled for `forward`. Only the q-space network changes them.

        Golkov et al. divide each scan by the mean of its feature-scaled voxels. The mean depends on
        the full image, so this step is separate from `forward`. It is idempotent.
        """
        if not self.architecture.global_pooling:
            return images
        channels = images.mean(dim=(-3, -2, -1), keepdim=True) / self.channel_means.to(images)
        mean = channels.mean(dim=-4, keepdim=True)
        return images / mean.where(mean > 0, 1)

    def select_input(self, images: Tensor) -> Tensor:
        """Return the convolutions' input: cropped `images`, or for 2D+C slices as channels."""
        if self.spec.slice_axis is None:
            return images[:, :, *self.architecture.crop]
        return images.movedim(2 + self.spec.slice_axis, 2)[:, :, self.spec.slices].flatten(1, 2)

    def standardise_input(self, selected: Tensor) -> Tensor:
        """Return `selected`, from `select_input`, standardised with the training statistics."""
        if not self.architecture.scales_inputs:
            return selected
        return (selected - self.input_offset) * self.input_scale

    @property
    def last_feature_layer(self) -> nn.Module:
        """The target layer of Grad-CAM."""
        return [layer for layer in self.features if type(layer) not in POOLS.values()][-1]

    def to_image_axes(self, feature_map: Tensor) -> Tensor:
        """Return `feature_map` (N, C, ...) with the image's three spatial axes."""
        axis = self.spec.slice_axis
        return feature_map if axis is None else feature_map.unsqueeze(2 + axis)

    def pool_features(self, features: Tensor) -> Tensor:
        """Reduce the last feature map, `features`, to one vector per image: (N, features)."""
        if self.architecture.global_pooling:
            return features.mean(dim=(2, 3, 4))
        return features.flatten(1)

    def compute_logits(self, pooled: Tensor, covariates: Tensor | None = None) -> Tensor:
        """Return calibrated outputs (N, outputs) from `pooled` features and `covariates` (N, 2).

        A missing covariate is imputed with the training mean.
        """
        if self.architecture.covariates:
            scaled_covariates = pooled.new_zeros(len(pooled), 2)
            if covariates is not None:
                scaled_covariates = (
                    (covariates - self.covariate_offset) * self.covariate_scale
                ).nan_to_num()
            pooled = torch.cat([pooled, scaled_covariates.to(pooled.dtype)], dim=1)
        logits = self.dense(pooled).to(self.temperature.dtype)
        output_count = self.spec.output_count
        logits = pad_outputs(logits, output_count)
        return logits / self.temperature + pad_outputs(self.intercept.reshape(-1), output_count)

    def check_shape(self, images: Tensor) -> None:
        """Raise UsageError unless `images` match `input_shape`. Global pooling allows any size."""
        fixed_axis_count = 1 if self.architecture.global_pooling else 4
        if (
            images.ndim != 5
            or images.shape[1 : 1 + fixed_axis_count] != self.spec.input_shape[:fixed_axis_count]
        ):
            raise UsageError(
                f"{self.spec.architecture} takes images of shape (N, C, X, Y, Z) with "
                f"(C, X, Y, Z) = {self.spec.input_shape}; got {tuple(images.shape)}."
            )

    def forward(self, images: Tensor, covariates: Tensor | None = None) -> Tensor:
        self.check_shape(images)
        features = self.features(self.standardise_input(self.select_input(images)))
        return self.compute_logits(self.pool_features(features), covariates)


class Ensemble(nn.Module):
    """Averages the calibrated logits of a model's folds."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.target_index = getattr(self.members[0], "target_index", None)

    def scale_scans(self, images: Tensor) -> Tensor:
        """Return the mean of the members' scaled `images`; their training means differ."""
        members = cast(Sequence[Network], self.members)
        if not (isinstance(members[0], Network) and members[0].architecture.global_pooling):
            return images
        return torch.stack([member.scale_scans(images) for member in members]).mean(dim=0)

    def forward(self, images: Tensor, covariates: Tensor | None = None) -> Tensor:
        return torch.stack([member(images, covariates) for member in self.members]).mean(dim=0)


def build_model(
    architecture: str,
    *,
    input_shape: Sequence[int] | None = None,
    slice_plane: str = "sagittal",
    slice_step: int = 5,
    width: float = 1.0,
) -> Network:
    """Make an untrained network, in evaluation mode.

    Args:
        architecture: A name that `--architecture` takes, such as "alexnet-2dc".
        input_shape: (C, X, Y, Z); by default the shape that the network's paper used.
        slice_plane: For a 2D+C network, "sagittal", "coronal" or "axial".
        slice_step: A 2D+C network takes one slice in this many as its channels.
        width: A factor on the number of filters and hidden units.

    Returns:
        A module from images (N, C, X, Y, Z), and optionally age and sex (N, 2), to logits (N, 2).
            The images are in RAS order. Age is in years, and sex is 0 for female and 1 for male.

    Raises:
        UsageError: If an argument is invalid.

    Examples:
        >>> model = build_model("alexnet-2dc", width=0.25)
        >>> model(torch.rand(3, 1, 100, 100, 100)).shape
        torch.Size([3, 2])
    """
    if architecture not in ARCHITECTURES_BY_NAME:
        raise UsageError(
            f"architecture must be one of {', '.join(ARCHITECTURES_BY_NAME)}; got {architecture!r}."
        )
    if slice_plane not in SLICE_AXES:
        raise UsageError(
            f"slice_plane must be one of {', '.join(SLICE_AXES)}; got {slice_plane!r}."
        )
    if input_shape is None:
        input_shape = PAPER_SHAPES.get(architecture, NetworkSpec.input_shape)
    spec = NetworkSpec(architecture, tuple(input_shape), slice_plane, slice_step, width)
    return Network(spec).eval()
