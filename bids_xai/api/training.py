"""Train and evaluate models on a BIDS dataset, with the command's group level."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from bids_xai.api.options import StrPath, parse_options
from bids_xai.execution.child_process import call_in_child_process
from bids_xai.outputs.inventory import Inventory, read_runners_up
from bids_xai.outputs.names import GroupFiles, get_group_report_path
from bids_xai.outputs.records import Evaluation
from bids_xai.outputs.tables import read_output_table
from bids_xai.workflows.run import run_group


@dataclass(frozen=True, eq=False)
class ModelResult:
    """One model's results on a cohort, in `CohortResults.models`.

    Attributes:
        directory: The model directory, for `analyse_scan` and `load_model`. None if the model was
            passed in, and is not in the output directory.
        evaluation: The record of `group/model-<name>_metrics.json`: the test metrics with their
            confidence intervals, the baselines, the confounds and the quality of the maps.
        scans: The table `group/model-<name>_scans.tsv`: each scan's split and score, or the reason
            that it was left out.
        is_runner_up: Whether another model of the same run had a lower validation loss.

    Examples:
        ```py
        model = results.models["alexnet2dc"]
        print(model.evaluation.auc, model.evaluation.intervals["auc"])
        print(model.scans[model.scans.split == "test"])
        ```
    """

    directory: Path | None
    evaluation: Evaluation = field(repr=False)
    scans: pd.DataFrame = field(repr=False)
    is_runner_up: bool


@dataclass(frozen=True, eq=False)
class CohortResults:
    """The results of `train_models`.

    Attributes:
        models: By model name: every model that has a current evaluation in the output directory,
            including those of earlier runs.
        report: The path of the group report.

    Examples:
        ```py
        for name, model in results.models.items():
            print(name, model.evaluation.auc)
        ```
    """

    models: dict[str, ModelResult]
    report: Path


def train_models(
    bids_directory: StrPath, output_directory: StrPath, **options: object
) -> CohortResults:
    """Train, calibrate and evaluate models on a BIDS dataset: `bids_xai BIDS OUT group`.

    It writes the same files as the command. Finished work is reused, so a second call resumes an
    interrupted one, or only reads the results. The work runs in a child process, and messages go
    to the `bids_xai` logger. A scan that cannot be used is left out with a warning.

    Args:
        bids_directory: The dataset, with the diagnoses in its tables. It is only read.
        output_directory: The directory for the derivatives, models and reports.
        **options: Any option of the command, with underscores for hyphens: `folds=5`,
            `architecture=["alexnet-2dc", "resnet-3d"]` or `leave_one_site_out=True`. With
            `model=`, that model is evaluated and none is trained.

    Returns:
        Each model's directory, evaluation and table of scans, and the path of the report.

    Raises:
        UsageError: If an option is unknown or invalid.
        NoInputError: If a directory or file is missing.
        InvalidBidsError: If the dataset's file names are invalid.
        BadDataError: If the labelled scans do not suffice for training.
        CannotWriteError: If `output_directory` is not writable, or holds another dataset.

    Examples:
        ```py
        results = bids_xai.train_models("BIDS", "OUT", architecture="resnet-3d", folds=5)
        print(results.models["resnet3d"].evaluation.auc, results.report)
        ```
    """
    settings = parse_options(bids_directory, output_directory, "group", options)
    call_in_child_process(partial(run_group, settings), show_progress=True)
    runners_up = read_runners_up(settings.output_dir / "models")
    models = {}
    for evaluation in Inventory(settings.output_dir, settings.bids_dir).list_current_evaluations():
        files = GroupFiles(settings.output_dir, evaluation.name)
        models[evaluation.name] = ModelResult(
            directory=files.model_dir if evaluation.model_in_output else None,
            evaluation=evaluation,
            scans=read_output_table(files.get_table_path("scans")),
            is_runner_up=evaluation.name in runners_up,
        )
    return CohortResults(models, get_group_report_path(settings.output_dir))
