"""Reload a trained model's cohort from the output directory in which it was trained."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.core.input_spec import GradientTable
from bids_xai.errors import NoInputError
from bids_xai.models.card import ModelCard
from bids_xai.outputs.names import GroupFiles, ParticipantFiles
from bids_xai.outputs.records import Check, Prediction
from bids_xai.outputs.references import open_references
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import is_labelled, read_output_table
from bids_xai.preprocess.dwi.protocol import average_protocol
from bids_xai.training.cohort import Cohort
from bids_xai.training.scaling import resample_template
from bids_xai.workflows.scan.inputs import read_acquired_gradients, read_input

RERUN_ADVICE = "Run the group-level command that trained the model again, which restores it."


@dataclass(frozen=True)
class TrainingCohort:
    table: pd.DataFrame
    """A row for each scan, as `Cohort` takes it, with its preprocessed file under `input`."""
    splits: pd.DataFrame
    """A row for each fold and participant: `fold`, `participant_id` and `split`."""

    def average_gradients(self, protocol: GradientTable) -> GradientTable:
        paths = self.table.drop_duplicates("participant_id").input
        return average_protocol([read_acquired_gradients(path) for path in paths], protocol)

    def load_images(self, card: ModelCard, scratch_directory: Path) -> Cohort:
        def read_image(index: int) -> np.ndarray:
            row = self.table.iloc[index]
            return read_input(row.input, card.gradients, name=row.scan)[0]

        template = None
        if card.preprocessing and not card.gradients and not card.tuned_from:
            template = resample_template(card.preprocessing.space, card.input)
        return Cohort(
            self.table, read_image, scratch=scratch_directory, template=template, task=card.task
        )


def find_training_cohort(model_directory: Path, card: ModelCard) -> TrainingCohort:
    """Find the scans, phenotypes and splits of the model in `OUT/models/<name>`.

    Raises:
        NoInputError: If `OUT` does not hold all of them.
    """
    files = GroupFiles(model_directory.parent.parent, card.name)
    references = open_references(files.references_dir)
    if not references or references.info.model != card.digest or references.info.kind != "training":
        raise NoInputError(
            f"{files.references_dir} does not hold the training cohort of {model_directory}. The "
            "export needs that cohort's preprocessed scans: pass OUT/models/NAME in the output "
            "directory where the model was trained. Without the cohort, do not share the model."
        )
    scans_path = files.get_table_path("scans")
    if not scans_path.is_file():
        raise NoInputError(f"{scans_path} is missing. {RERUN_ADVICE}")
    table = read_output_table(references.get_table_path("cohort"))[["participant_id", "scan"]]
    columns = ["scan", "diagnosis", "value", "age", "sex", "site"]
    phenotypes = read_output_table(scans_path).reindex(columns=columns)
    table = table.merge(phenotypes, on="scan", how="left")
    table["sex"] = table.sex.map({"F": 0.0, "M": 1.0})
    for scan in table.scan[~is_labelled(table, card.task)]:
        raise NoInputError(f"{scans_path} has no diagnosis or value for {scan}. {RERUN_ADVICE}")
    table["label"] = [card.task.get_label(diagnosis) or 0 for diagnosis in table.diagnosis]
    table["input"] = [
        _find_input_file(ParticipantFiles(files.output_dir, row.participant_id), row.scan, card)
        for row in table.itertuples()
    ]
    return TrainingCohort(table, read_output_table(references.get_table_path("splits")))


def _find_input_file(participant: ParticipantFiles, scan: str, card: ModelCard) -> Path:
    for files in participant.list_scans():
        check = read_record(files.qc, Check)
        prediction = read_record(files.get_prediction_path(card.name), Prediction)
        if not (check and prediction and check.scan == scan):
            continue
        if prediction.input_file:
            path = files.directory / prediction.input_file
        else:  # format 1 had one input per scan
            path = files.get_input_path(None if card.input.is_native else check.preprocessing.space)
        if path.is_file():
            return path
    raise NoInputError(
        f"{participant.directory} has no preprocessed input of {scan}. {RERUN_ADVICE}"
    )
