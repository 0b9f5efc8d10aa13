"""Training progress with early stopping, and the safetensors file from which training resumes."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bids_xai.files import PARTIAL_PREFIX, remove_path, write_atomically
from bids_xai.training.recipes import Recipe
from bids_xai.training.trainer import Trainer

StateDict = dict[str, Tensor]


@dataclass
class Progress:
    """The early-stopping state, in built-in types so that a checkpoint can store it as JSON."""

    history: list[dict[str, float]] = field(default_factory=list)
    kept_epoch: int = 0
    lowest_losses: list[float] = field(default_factory=list)
    """Each validation participant's loss in the epoch with the lowest mean loss."""

    def record_epoch(self, metrics: dict[str, float], losses: np.ndarray, recipe: Recipe) -> bool:
        """Append an epoch's `metrics`, and return whether its weights become the selected ones.

        The last epoch whose `losses` (one per participant) are not significantly above the minimum
        is selected. With a dozen participants the minimum is mostly noise, and often underfitted.
        """
        self.history.append({"epoch": len(self.history) + 1, **metrics})
        if not self.lowest_losses or losses.mean() <= np.mean(self.lowest_losses):
            self.lowest_losses = losses.tolist()
        excess = losses - self.lowest_losses
        standard_error = excess.std(ddof=1) / np.sqrt(len(excess))
        if recipe.patience is None or excess.mean() <= recipe.tolerance_se * standard_error:
            self.kept_epoch = len(self.history)
        return self.kept_epoch == len(self.history)

    def is_finished(self, recipe: Recipe) -> bool:
        epoch = len(self.history)
        return epoch >= recipe.epochs or epoch - self.kept_epoch == recipe.patience


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    fingerprint: str
    """A hash of the scans, split and settings. A file with another hash is ignored and replaced."""

    def save(self, trainer: Trainer, progress: Progress, best_state_dict: StateDict) -> None:
        groups = {"kept": best_state_dict}
        if not progress.is_finished(trainer.recipe):
            groups["network"] = trainer.network.state_dict()
            groups["averaged"] = trainer.averaged.state_dict()
            groups["sites"] = {"offsets": trainer.site_offsets.values}
            for index, moments in trainer.optimiser.state_dict()["state"].items():
                groups[str(index)] = moments
        tensors = {
            f"{group}/{name}": tensor.detach().cpu().contiguous().clone()
            for group, group_tensors in groups.items()
            for name, tensor in group_tensors.items()
        }
        state = {"progress": asdict(progress), "scaler": trainer.scaler.state_dict()}
        for orphaned_path in self.path.parent.glob(f"{PARTIAL_PREFIX}*-{self.path.name}"):
            remove_path(orphaned_path)
        with write_atomically(self.path) as temporary_path:
            save_file(tensors, temporary_path, {"of": self.fingerprint, "state": json.dumps(state)})

    def restore(self, trainer: Trainer) -> tuple[Progress, StateDict]:
        """Load the saved state into `trainer`, and return the progress and the selected weights.

        If the file is missing, corrupt or from another run, both are empty and `trainer` is
        unchanged.
        """
        groups: dict[str, StateDict] = {}
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("of") != self.fingerprint:
                    return Progress(), {}
                for key in file.keys():  # noqa: SIM118
                    group, name = key.split("/")
                    groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
        except (FileNotFoundError, SafetensorError):
            return Progress(), {}
        state = json.loads(metadata["state"])
        if "network" in groups:
            trainer.network.load_state_dict(groups["network"])
            trainer.averaged.load_state_dict(groups["averaged"])
            trainer.site_offsets.values.copy_(groups["sites"]["offsets"])
            # The fused optimiser ignores strides, so moments need their weights' memory layout.
            moments = {
                index: {
                    name: _match_memory_layout(tensor, weight)
                    for name, tensor in groups[str(index)].items()
                }
                for index, weight in enumerate(trainer.network.parameters())
                if weight.requires_grad
                if str(index) in groups
            }
            trainer.optimiser.load_state_dict(trainer.optimiser.state_dict() | {"state": moments})
            trainer.scaler.load_state_dict(state["scaler"])
        return Progress(**state["progress"]), groups["kept"]


def _match_memory_layout(moment: Tensor, weight: Tensor) -> Tensor:
    return weight.detach().clone().copy_(moment) if moment.ndim else moment
