"""Gradient steps: mixed precision, gradient accumulation, several processes, weight averaging."""

import copy
import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bids_xai.evaluation.weights import compute_balancing_strata
from bids_xai.models.network import Network, compute_scores, pad_outputs
from bids_xai.torch_compat import FULL_PRECISION
from bids_xai.training import distributed
from bids_xai.training.batches import augment_input, draw_epoch, prepare_input
from bids_xai.training.cohort import Cohort
from bids_xai.training.fast_layers import build_fast_layers
from bids_xai.training.hardware import (
    compute_micro_batch_size,
    select_compute_dtype,
    trace_input_shapes,
    upload_array,
)
from bids_xai.training.image_cache import ImageCache
from bids_xai.training.objectives import Objective, create_objective
from bids_xai.training.recipes import Recipe

WARM_UP_FRACTION = 0.1
AVERAGING_FACTOR = 4
"""Epoch n enters the average with weight 4 / (n + 3), so the last third of the epochs dominates."""


def _select_precision(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Return a context in which `dtype` float32 is exact. By default, cuDNN uses TF32 for it."""
    return FULL_PRECISION if dtype == torch.float32 else nullcontext()


class SiteOffsets:
    """A per-site intercept that is used during training and then discarded.

    A network that fits every training participant also fits each site's mean label, even with
    balanced batches. These intercepts absorb that part of the error faster than the network can.
    """

    def __init__(self, objective: Objective, score_count: int, device: torch.device) -> None:
        self.cohort = cohort = objective.cohort
        self.learning_rate = objective.site_offset_rate
        self.device = device
        self.strata = np.zeros(len(cohort), np.int64)
        self.values = torch.zeros(int(cohort.sites.max()) + 2, score_count, device=device)
        self._errors = torch.zeros_like(self.values)

    def assign_strata(self, rows: np.ndarray) -> None:
        """Assign an offset to each balancing stratum of `rows`. Until then, all are zero."""
        scan_attributes = (
            self.cohort.participants[rows],
            self.cohort.labels[rows],
            self.cohort.sites[rows],
        )
        self.strata[rows] = compute_balancing_strata(*scan_attributes)

    def add_offsets(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        strata = upload_array(self.strata[rows], self.device)
        return logits + pad_outputs(self.values[strata], logits.shape[1])

    def accumulate_errors(self, errors: Tensor, rows: np.ndarray) -> None:
        """Add `errors` (target minus prediction) of the scans at `rows` to their strata."""
        strata = upload_array(self.strata[rows], self.device)
        self._errors.index_add_(0, strata, errors.detach().float())

    def step(self, batch: np.ndarray) -> None:
        """Update the offsets by the between-site error of `batch`; the network learns the mean."""
        errors = distributed.sum_across_processes(self._errors)
        # `torch.bincount` would synchronise with a GPU.
        counts = np.bincount(self.strata[batch], minlength=len(self.values))
        stratum_fractions = upload_array(counts[:, None], self.device) / len(batch)
        between_site_errors = errors - errors.sum(dim=0) * stratum_fractions
        self.values += self.learning_rate * between_site_errors / len(batch)
        self._errors = torch.zeros_like(self.values)


class PrescaledInputModel(nn.Module):
    """The network without its input scaling, which `batches` has already applied."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.features = build_fast_layers(network.features)

    def forward(self, inputs: Tensor, covariates: Tensor) -> Tensor:
        return self.network.compute_logits(
            self.network.pool_features(self.features(inputs)), covariates
        )


class Trainer:
    """Trains `network` in place. `averaged` is the network to validate and save.

    `objective` is by default that of all scans of `cohort`.
    """

    def __init__(
        self,
        network: Network,
        cohort: Cohort,
        recipe: Recipe,
        device: str,
        objective: Objective | None = None,
    ) -> None:
        self.cohort = cohort
        self.objective = objective or create_objective(cohort, np.arange(len(cohort)))
        self.recipe = recipe
        self.device = torch.device(device)
        is_2d = network.spec.slice_axis is not None
        self.layout = torch.channels_last if is_2d else torch.channels_last_3d
        self.network = network.to(self.device)
        self.images = ImageCache(cohort, self.device)
        for weight in network.features.parameters():
            if weight.ndim == (4 if is_2d else 5):
                weight.data = weight.data.to(memory_format=self.layout)
        self.averaged = copy.deepcopy(network) if recipe.average_weights else network
        self.is_fine_tuning = recipe.tuned_layers is not None
        has_batch_norm = not self.is_fine_tuning and any(
            isinstance(layer, nn.BatchNorm1d | nn.BatchNorm3d) for layer in network.modules()
        )
        self.min_micro_batch_size = 2 if has_batch_norm else 1
        shapes = trace_input_shapes(network, prepare_input(network, cohort.read_image(0)))
        self.micro_batch_size = 1
        if isinstance(network.features, nn.Sequential):
            self.micro_batch_size = compute_micro_batch_size(
                shapes, self.device, has_batch_norm=has_batch_norm
            )
        self.dtype = (
            select_compute_dtype(self.device, shapes) if recipe.mixed_precision else torch.float32
        )
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.optimiser = self._build_optimiser()
        self.site_offsets = SiteOffsets(self.objective, network.spec.score_count, self.device)
        self.model: nn.Module = PrescaledInputModel(network)
        if distributed.get_world_size() > 1:
            self.model = DistributedDataParallel(self.model)

    def _build_optimiser(self) -> torch.optim.Optimizer:
        weights = self.network.parameters()
        decay = self.recipe.weight_decay
        if self.is_fine_tuning:  # the ridge-fitted head's weights are far smaller than one update
            self.network.dense.requires_grad_(False)
        if self.recipe.optimiser == "nesterov":
            return torch.optim.SGD(weights, momentum=0.9, nesterov=True, weight_decay=decay)
        return torch.optim.AdamW(weights, weight_decay=decay, fused=True)

    def train_epoch(self, rows: np.ndarray, epoch: int, seed: list[int]) -> float:
        """Train on `rows` for one epoch and return the mean loss.

        All random draws derive from `seed` and `epoch`, so a resumed run is reproducible.
        """
        rng = np.random.default_rng([*seed, epoch])
        batches = draw_epoch(self.cohort, rows, self.recipe, rng)
        if self.recipe.balance:
            self.site_offsets.assign_strata(rows)
        torch.manual_seed(int(rng.integers(2**62)) + distributed.get_rank())
        self.model.train()
        if self.is_fine_tuning:  # small batches would corrupt the batch-norm statistics
            self.network.features.eval()
        for layer in self.network.dense:
            if isinstance(layer, nn.Dropout):
                layer.train(self.recipe.dropout)
        total_loss = torch.zeros((), device=self.device)
        for index, batch in enumerate(batches):
            progress_fraction = (epoch + (index + 0.5) / len(batches)) / self.recipe.epochs
            schedule_factor = min(
                progress_fraction / WARM_UP_FRACTION,
                (1 + math.cos(math.pi * progress_fraction)) / 2,
            )
            learning_rate = self.recipe.learning_rate * (
                schedule_factor if self.recipe.schedule else 1
            )
            self.optimiser.param_groups[0]["lr"] = learning_rate
            total_loss += self.step(batch, rng.integers(2**62, size=len(batch)))
        distributed.broadcast_buffers(self.network)
        if self.recipe.average_weights:
            self._update_average(AVERAGING_FACTOR / (epoch + AVERAGING_FACTOR))
        return float(distributed.sum_across_processes(total_loss)) / len(batches)

    def step(self, batch: np.ndarray, seeds: np.ndarray) -> Tensor:
        """Apply one update for `batch`, independent of its division into passes and processes."""
        process_count = distributed.get_world_size()
        local_indices = np.arange(len(batch))[distributed.get_rank() :: process_count]
        pass_count = max(
            1,
            min(
                math.ceil(len(local_indices) / self.micro_batch_size),
                len(local_indices) // self.min_micro_batch_size,
            ),
        )
        total_loss = torch.zeros((), device=self.device)
        for index, micro_batch in enumerate(np.array_split(local_indices, pass_count), start=1):
            # Every process must join each step, so pad a short micro-batch with zero-weight scans.
            other_indices = np.setdiff1d(np.arange(len(batch)), micro_batch)
            padded_indices = np.concatenate([micro_batch, other_indices])[
                : max(len(micro_batch), self.min_micro_batch_size)
            ]
            skip_sync = process_count > 1 and index < pass_count
            gradient_sync = self.model.no_sync() if skip_sync else nullcontext()  # type: ignore[operator]
            with gradient_sync, _select_precision(self.dtype):
                loss = self._compute_loss(
                    batch[padded_indices], seeds[padded_indices], len(micro_batch)
                ) / len(batch)
                self.scaler.scale(loss * process_count).backward()
            total_loss += loss.detach()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.site_offsets.step(batch)
        return total_loss

    def _compute_loss(self, rows: np.ndarray, seeds: np.ndarray, scan_count: int) -> Tensor:
        """Return the summed loss of the first `scan_count` of `rows`."""
        inputs = [
            augment_input(
                self.network, self.images.read_image(row), self.recipe, np.random.default_rng(seed)
            )
            for row, seed in zip(rows, seeds, strict=True)
        ]
        logits = self._compute_logits(self.model, inputs, rows, self.dtype)[:scan_count]
        rows = rows[:scan_count]
        logits = self.site_offsets.add_offsets(logits, rows)
        targets = upload_array(self.objective.targets[rows], self.device)
        loss, errors = self.objective.compute_loss(logits, targets, self.recipe.label_smoothing)
        self.site_offsets.accumulate_errors(errors, rows)
        return loss

    def _compute_logits(
        self, model: nn.Module, inputs: list[Tensor], rows: np.ndarray, dtype: torch.dtype
    ) -> Tensor:
        shape = (len(inputs), *inputs[0].shape)
        batch = torch.empty(shape, dtype=dtype, device=self.device, memory_format=self.layout)
        for index, scan in enumerate(inputs):
            batch[index] = scan.to(dtype)
        covariates = upload_array(self.cohort.covariates[rows], self.device)
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            return model(batch, covariates)

    def _update_average(self, weight: float) -> None:
        current_state = self.network.state_dict()
        for name, mean in self.averaged.state_dict().items():
            if mean.is_floating_point():
                mean.lerp_(current_state[name], weight)

    @torch.no_grad()
    def predict_scores(self, rows: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """Return `averaged`'s scores for the unaugmented `rows`, using all processes."""
        model = PrescaledInputModel(self.averaged).eval()
        result = torch.zeros(len(rows), self.network.spec.score_count, device=self.device)
        result = result.squeeze(1)
        local_indices = np.arange(len(rows))[distributed.get_rank() :: distributed.get_world_size()]
        batch_size = min(self.micro_batch_size, 8)
        for start in range(0, len(local_indices), batch_size):
            micro_batch = local_indices[start : start + batch_size]
            inputs = [
                prepare_input(self.averaged, self.images.read_image(row))
                for row in rows[micro_batch]
            ]
            with _select_precision(dtype):
                logits = self._compute_logits(model, inputs, rows[micro_batch], dtype)
            result[upload_array(micro_batch, self.device)] = compute_scores(logits)
        return distributed.sum_across_processes(result).cpu().numpy().astype(float)
