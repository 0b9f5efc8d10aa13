"""Input scaling, stored in the network's buffers.

The buffers are distributed with the model, and a voxelwise mean or variance would reveal cohort
membership. The images are therefore derived from the template, and the training scans determine
only two rounded scalars.
"""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from bids_xai.core.input_spec import InputSpec
from bids_xai.evaluation.weights import compute_participant_weights
from bids_xai.models.network import Network
from bids_xai.space.resample import resample_image
from bids_xai.space.templates import load_template, make_input_grid
from bids_xai.training.cohort import COVARIATES, Cohort

EPSILON = 1e-6
BLUR_VOXELS = 2
"""The anatomical variability between participants after affine registration, at 1 mm."""
SD_FLOOR_FRACTION = 0.05
"""A fraction of the template's maximum: scans vary even where the template is uniform."""
STEPS_PER_OCTAVE = 8


def resample_template(space: str, spec: InputSpec) -> np.ndarray:
    """Return the brain template of `space` on the input grid of `spec`."""
    return resample_image(load_template(space).brain, make_input_grid(spec), np.eye(4), order=1)


def fit_channel_means(network: Network, cohort: Cohort, rows: np.ndarray) -> None:
    """Divide each channel by its mean over `rows`: the feature scaling of Golkov et al. 2018."""
    means = [cohort.read_image(row).mean(axis=(1, 2, 3)) for row in rows]
    mean = torch.from_numpy(
        np.average(means, axis=0, weights=compute_participant_weights(cohort.participants[rows]))
    )
    network.channel_means.copy_(mean.clamp(min=EPSILON).view(-1, 1, 1, 1))
    network.input_scale.copy_(1 / network.channel_means)


def fit_standardisation(network: Network, cohort: Cohort, rows: np.ndarray) -> None:
    """Fit the input offset and scale to `rows`: per voxel with a template, else per channel."""
    weights = compute_participant_weights(cohort.participants[rows])
    mean = torch.zeros(())
    mean_square = torch.zeros(())
    for row, weight in zip(rows, (weights / weights.sum()).tolist(), strict=True):
        selected = network.select_input(
            network.scale_scans(torch.from_numpy(cohort.read_image(row))[None])
        )[0]
        mean = mean + weight * selected
        mean_square = mean_square + weight * selected.square()
    if cohort.template is not None and not network.architecture.global_pooling:
        standardise_by_template(network, cohort.template, mean, mean_square - mean.square())
        return
    spatial_axes = tuple(range(1, mean_square.ndim))
    mean, mean_square = (image.mean(spatial_axes, keepdim=True) for image in (mean, mean_square))
    network.input_offset.copy_(mean)
    network.input_scale.copy_((mean_square - mean.square()).clamp(min=EPSILON**2).rsqrt())


def standardise_by_template(
    network: Network, template: np.ndarray, mean: Tensor, variance: Tensor
) -> None:
    """Subtract the blurred template, and divide each voxel by the template's local contrast.

    Without scaling, the ventricles' edges would dominate the differences in all other tissue.

    Args:
        network: Its buffers are set.
        template: (X, Y, Z) on the input's grid, from 0 to 1.
        mean: The voxelwise mean of the scans after `Network.select_input`.
        variance: Their voxelwise variance.
    """
    blurred, mean_square = (
        ndimage.gaussian_filter(volume, BLUR_VOXELS) for volume in (template, template**2)
    )
    local_sd = SD_FLOOR_FRACTION + np.sqrt((mean_square - blurred**2).clip(0))
    offset, selected_sd = _select_voxels(network, (blurred, local_sd))
    offset = offset * _round_logarithmically((mean * offset).sum() / offset.square().sum())
    residual_rms = ((variance + (mean - offset).square()) / selected_sd.square()).mean().sqrt()
    network.input_offset.copy_(offset)
    network.input_scale.copy_(1 / (selected_sd * _round_logarithmically(residual_rms)))


def _select_voxels(network: Network, volumes: Iterable[np.ndarray]) -> Tensor:
    return network.select_input(torch.from_numpy(np.stack(list(volumes))[:, None]))


def _round_logarithmically(factor: Tensor) -> Tensor:
    """Round `factor` to steps of 9%, which exceed the influence of a single participant."""
    return 2 ** ((factor.clamp(min=EPSILON).log2() * STEPS_PER_OCTAVE).round() / STEPS_PER_OCTAVE)


def round_cohort_statistics(network: Network, *, has_template: bool) -> None:
    """Round the cohort's exact means and standard deviations in `network`'s buffers.

    The mean age goes to whole years, the mean sex to 0.1, and the rest to steps of 9%. Scaling by
    voxel with `has_template` is rounded already.
    """
    if network.architecture.global_pooling:
        network.channel_means.copy_(_round_logarithmically(network.channel_means))
    if network.architecture.global_pooling or not has_template:
        network.input_offset.copy_(_round_logarithmically(network.input_offset))
        network.input_scale.copy_(_round_logarithmically(network.input_scale))
    steps = torch.tensor([1.0, 0.1])
    network.covariate_offset.copy_((network.covariate_offset / steps).round() * steps)
    scale = network.covariate_scale
    scale.copy_(_round_logarithmically(scale).where(scale > 0, 0))


def fit_covariates(network: Network, cohort: Cohort, rows: np.ndarray) -> list[str]:
    """Standardise age and sex over `rows`, disable unusable ones, and return the names in use."""
    used = cohort.find_usable_covariates(rows) & network.architecture.covariates
    network.covariate_scale.zero_()
    for index in np.flatnonzero(used).tolist():
        rows_with_value = rows[np.isfinite(cohort.covariates[rows, index])]
        values = cohort.covariates[rows_with_value, index]
        weights = compute_participant_weights(cohort.participants[rows_with_value])
        mean = np.average(values, weights=weights)
        network.covariate_offset[index] = float(mean)
        network.covariate_scale[index] = np.average((values - mean) ** 2, weights=weights) ** -0.5
    return [name for name, is_used in zip(COVARIATES, used, strict=True) if is_used]
