"""Train a model's folds. Under torchrun, rank 0 broadcasts each job to all processes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from bids_xai.core.input_spec import GradientTable
from bids_xai.core.task import Task
from bids_xai.execution.context import Context
from bids_xai.execution.devices import get_core_count
from bids_xai.models.predictor import Predictor
from bids_xai.models.spec import NetworkSpec
from bids_xai.settings import Settings
from bids_xai.training import distributed
from bids_xai.training.cohort import Cohort
from bids_xai.training.fine_tuning import FineTuner
from bids_xai.training.fit import FitResult, compute_shared_prevalence, fit_fold
from bids_xai.training.recipes import Recipe, get_recipe
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.scan.inputs import read_input


@dataclass(frozen=True)
class TrainingJob:
    architecture: str
    task: Task
    table: pd.DataFrame
    """A row for each scan, with its preprocessed file under `input`."""
    split: pd.DataFrame
    gradients: GradientTable | None
    template: np.ndarray | None
    """The template on the input grid, or None if the scans do not resemble it."""
    checkpoints: Path
    source: SelectedModel | None = None
    """The model to fine-tune."""

    def get_recipe(self, settings: Settings) -> Recipe:
        layers = settings.tune_layers if self.source else None
        return get_recipe(
            settings.recipe,
            self.architecture,
            epochs=settings.epochs,
            tuned_layers=layers,
            estimates_age=self.task.covariate == "age",
        )

    def read_image(self, index: int) -> np.ndarray:
        return read_input(self.table.input[index], self.gradients, name=self.table.scan[index])[0]


def fit_folds(job: TrainingJob, context: Context) -> tuple[Cohort, list[FitResult]]:
    """Train each fold of `job`, and return the cohort and each fold's result.

    On rank 0, this first broadcasts `job` to the other processes.
    """
    if distributed.is_main():
        _broadcast_job(job)
    settings = context.settings
    architecture = job.architecture
    cohort = Cohort(
        job.table, job.read_image, scratch=context.scratch, template=job.template, task=job.task
    )
    fit: Callable[..., FitResult]
    if job.source:
        source_networks = Predictor.load(job.source.directory, job.source.card).networks
        fit = FineTuner(source_networks, cohort, context.device).fit_fold
    else:
        spec = NetworkSpec(
            architecture,
            cohort.read_image(0).shape,
            settings.slice_plane,
            settings.slice_step,
            settings.width,
            output_count=job.task.output_count,
        )
        fit = partial(fit_fold, spec, cohort, device=context.device)
    torch.set_num_threads(
        max(1, get_core_count(settings) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    )
    try:
        return cohort, [
            fit(
                rows,
                job.get_recipe(settings),
                seed=settings.random_seed,
                checkpoint=job.checkpoints / f"fold-{fold}.safetensors",
                prevalence=compute_shared_prevalence(cohort, job.split),
            )
            for fold, rows in job.split.groupby("fold")
        ]
    finally:
        torch.set_num_threads(1)


def run_torchrun_process(
    settings: Settings, scratch_directory: Path, *, on_rank_0: Callable[[], None]
) -> None:
    """Run one process of a distributed group-level run.

    Rank 0 calls `on_rank_0`. The other ranks train each job that it broadcasts, until they receive
    None.

    Args:
        settings: The run's settings.
        scratch_directory: The directory for temporary files.
        on_rank_0: The function that runs group level.
    """
    context = Context(settings, scratch_directory)
    with distributed.join_process_group(context.device):
        if distributed.is_main():
            on_rank_0()
            _broadcast_job(None)
        else:
            while job := _receive_job():
                fit_folds(job, context)


def _receive_job() -> TrainingJob | None:
    try:
        return _broadcast_job(None)
    except RuntimeError:  # Rank 0 has failed, and logs the cause itself.
        return None


def _broadcast_job(job: TrainingJob | None) -> TrainingJob | None:
    objects = [job]
    if distributed.get_world_size() > 1:
        torch.distributed.broadcast_object_list(objects, src=0, device=torch.device("cpu"))
    return objects[0]
