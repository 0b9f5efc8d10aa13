"""Batch sampling and data augmentation.

Augmentation includes the elastic deformation of Golkov et al. 2018, which moves all channels
together, and the intensity differences between scanners that remain after preprocessing.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_xai.evaluation.weights import compute_balancing_strata, compute_site_balanced_weights
from bids_xai.models.network import Network
from bids_xai.training.cohort import Cohort
from bids_xai.training.recipes import Recipe

MIN_BATCH_COUNT = 8
"""The minimum per balanced epoch: a small cohort needs as many steps as a larger one."""
COARSE_GRID = (8, 8, 4)
LOG_POWER_SD = 0.1
SHADING_SD = 0.1
SHADING_KNOTS = 5
"""The number of control points of the shading field along each axis."""
WHITE_MATTER_INTENSITY = 0.8
MIN_INTENSITY = 1e-6


def draw_epoch(
    cohort: Cohort, rows: np.ndarray, recipe: Recipe, rng: np.random.Generator
) -> list[np.ndarray]:
    """Split a random sample of `rows` into batches of near-equal size, with no small remainder."""
    count = max(len(set(cohort.participants[rows])), MIN_BATCH_COUNT * recipe.batch_size)
    order = _draw_balanced(cohort, rows, count, rng) if recipe.balance else rng.permutation(rows)
    return np.array_split(order, -(-len(order) // recipe.batch_size))


def _draw_balanced(
    cohort: Cohort, rows: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw about `count` rows in sets of one scan of each class that a site has.

    The site then does not predict the label. For a regression, a set is one scan.
    """
    labels = cohort.labels[rows]
    scan_attributes = cohort.participants[rows], labels, cohort.sites[rows]
    strata = compute_balancing_strata(*scan_attributes)
    total_set_count = -(-count // len(cohort.task.groups))
    cumulative_weights = np.bincount(
        strata, compute_site_balanced_weights(*scan_attributes)
    ).cumsum()
    drawn_strata = np.searchsorted(
        cumulative_weights / cumulative_weights[-1],
        (np.arange(total_set_count) + rng.random()) / total_set_count,
        "right",
    )
    sets: list[tuple[int, ...]] = []
    for stratum, set_count in zip(*np.unique(drawn_strata, return_counts=True), strict=True):
        in_stratum = strata == stratum
        columns = [
            _draw_round_robin(cohort, rows[in_stratum & (labels == label)], int(set_count), rng)
            for label in np.unique(labels[in_stratum])
        ]
        sets += zip(*columns, strict=True)
    return np.concatenate([sets[index] for index in rng.permutation(len(sets))])


def _draw_round_robin(
    cohort: Cohort, rows: np.ndarray, count: int, rng: np.random.Generator
) -> list[int]:
    """Draw `count` of `rows`, cycling through the participants with one random scan of each."""
    drawn_rows: list[int] = []
    while len(drawn_rows) < count:
        shuffled = rng.permutation(rows)
        _, first_indices = np.unique(cohort.participants[shuffled], return_index=True)
        drawn_rows += rng.permutation(shuffled[first_indices]).tolist()
    return drawn_rows[:count]


def prepare_input(network: Network, image: np.ndarray | Tensor) -> Tensor:
    """Return the input of `network`'s first convolution for `image` (C, X, Y, Z)."""
    scan = torch.as_tensor(image, device=network.input_scale.device)[None]
    return network.standardise_input(network.select_input(network.scale_scans(scan)))[0]


def augment_input(
    network: Network, image: np.ndarray | Tensor, recipe: Recipe, rng: np.random.Generator
) -> Tensor:
    """As `prepare_input`, after the random spatial and intensity changes of `recipe`."""
    scan = torch.as_tensor(image, device=network.input_scale.device)
    scan = network.scale_scans(scan[None])[0]
    if recipe.mirror and rng.random() < 0.5:
        scan = scan.flip(1)
    if recipe.elastic_voxels:
        field = draw_displacement_field(scan.shape[1:], recipe.elastic_voxels, rng, scan.device)
        scan = deform_image(scan, field.to(scan.dtype))
    offsets = rng.integers(-recipe.shift_voxels, recipe.shift_voxels + 1, size=3).tolist()
    selected = select_shifted(network, scan, offsets)
    selected = selected * (1 + recipe.intensity_range * rng.uniform(-1, 1))
    if recipe.scanner_changes:
        selected = augment_intensity(selected, recipe.scanner_changes, rng)
    return network.standardise_input(selected)


def select_shifted(network: Network, scan: Tensor, offsets: list[int]) -> Tensor:
    """Return `Network.select_input` of `scan` shifted by `offsets`, reading only those slices."""
    axis = network.spec.slice_axis
    if axis is not None:
        axis_length = scan.shape[1 + axis]
        slice_indices = (
            torch.arange(axis_length, device=scan.device)[network.spec.slices] + offsets[axis]
        )
        scan = (
            scan.movedim(1 + axis, 1)
            .index_select(1, slice_indices.clamp(0, axis_length - 1))
            .flatten(0, 1)
        )
        offsets = offsets[:axis] + offsets[axis + 1 :]
    if any(offsets):
        # The field of view crops the brain, so replicate its edge; zeros would resemble a lesion.
        padding = [pad for offset in reversed(offsets) for pad in (-offset, offset)]
        scan = torch.nn.functional.pad(scan, padding, mode="replicate")
    return network.select_input(scan[None])[0] if axis is None else scan


def draw_displacement_field(
    shape: tuple[int, ...],
    sd_voxels: float,
    rng: np.random.Generator,
    device: str | torch.device = "cpu",
) -> Tensor:
    """Return displacements in voxels, (3, X, Y, Z): Gaussian on `COARSE_GRID`, interpolated."""
    coarse = torch.from_numpy(rng.normal(0, sd_voxels, (1, 3, *COARSE_GRID))).float()
    coarse = coarse.to(device, non_blocking=True)
    return functional.interpolate(coarse, shape, mode="trilinear", align_corners=True)[0]


def deform_image(image: Tensor, field: Tensor) -> Tensor:
    """Sample `image` (C, X, Y, Z) at each voxel plus its displacement, trilinearly.

    With the channels last, a voxel is a weighted sum of eight rows of a table. `embedding_bag`
    does that at memory speed, where `grid_sample` would fetch every channel on its own.
    """
    shape = image.shape[1:]
    corners = torch.zeros(1, 1, dtype=torch.int32, device=image.device)
    weights = image.new_ones(1, 1)
    for axis, axis_length in enumerate(shape):
        voxel = torch.arange(axis_length, device=image.device).view(-1, *[1] * (2 - axis))
        coordinate = (field[axis] + voxel).clamp_(0, axis_length - 1).flatten()
        lower_index = coordinate.int()
        fraction = coordinate.frac()
        neighbour_indices = torch.stack(
            [lower_index, (lower_index + 1).clamp_(max=axis_length - 1)]
        )
        corners = (corners[:, None] * axis_length + neighbour_indices).flatten(0, 1)
        weights = (weights[:, None] * torch.stack([1 - fraction, fraction])).flatten(0, 1)
    table = image.flatten(1).T.contiguous()
    sampled = functional.embedding_bag(
        corners.T.contiguous(), table, per_sample_weights=weights.T.contiguous(), mode="sum"
    )
    return sampled.view(*shape, -1).movedim(-1, 0)


def augment_intensity(volume: Tensor, strength: float, rng: np.random.Generator) -> Tensor:
    """Apply a random gamma and a smooth bias field to `volume`. 2D+C slices count as a volume."""
    knots = rng.normal(1, strength * SHADING_SD, [SHADING_KNOTS] * 3)
    power = float(np.exp(rng.normal(0, strength * LOG_POWER_SD)))
    shading = torch.from_numpy(knots * WHITE_MATTER_INTENSITY ** (1 - power)).to(volume.dtype)
    shading = shading.to(volume.device, non_blocking=True)
    for axis_length in volume.shape[-3:]:
        matrix = _build_interpolation_matrix(axis_length, volume.device)
        shading = torch.tensordot(shading, matrix.to(volume.dtype), dims=([0], [0]))
    # exp(power * log(x)) is several times faster than `pow`.
    return volume.clamp(min=MIN_INTENSITY).log_().mul_(power).exp_().mul_(shading)


@cache
def _build_interpolation_matrix(axis_length: int, device: torch.device) -> Tensor:
    """Return the (knots, `axis_length`) matrix that interpolates linearly from knots to voxels."""
    return functional.interpolate(
        torch.eye(SHADING_KNOTS)[None], axis_length, mode="linear", align_corners=True
    )[0].to(device)
