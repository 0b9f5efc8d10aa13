"""Write a model's private reference directory: its cohort members and reference images."""

from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.core.task import Task
from bids_xai.evaluation.results import FoldTraining
from bids_xai.evaluation.scorers import create_scorer
from bids_xai.files import compute_digest, compute_file_digest, write_atomically, write_text
from bids_xai.models.card import ModelCard
from bids_xai.outputs.names import GroupFiles
from bids_xai.outputs.records import ReferencesInfo
from bids_xai.outputs.references import RECORD, ReferenceDirectory
from bids_xai.outputs.storage import write_record
from bids_xai.outputs.tables import write_table
from bids_xai.settings import Settings
from bids_xai.space.nifti import write_image
from bids_xai.workflows.cohort.sample import Sample
from bids_xai.workflows.scan.inputs import read_input
from bids_xai.workflows.scan.map_files import read_grid

MIN_POOL_SIZE = 40
"""Participants per fold and class: enough to match age and sex without storing the cohort."""
MAX_SITE_COUNT = 30
"""Up to this many sites, the pool grows so that each site can supply all references of a scan."""
POOL_COLUMNS = ["fold", "participant_id", "diagnosis", "label", "age", "sex", "site", "scan"]
MEMBER_COLUMNS = ["participant_id", "scan", "split", "fold"]
NOTICE = """\
Private. This folder holds images of people's brains, and says who was in the cohort.
Do not pass it on unless the cohort's terms allow that. The model's directory is private too:
share only a copy that `bids_xai --export-model` wrote.
"""


def write_reference_directory(
    sample: Sample,
    card: ModelCard,
    settings: Settings,
    *,
    members: pd.DataFrame,
    candidates: dict[int | None, pd.DataFrame],
    training: list[FoldTraining] | None = None,
    tables: dict[str, pd.DataFrame] | None = None,
) -> None:
    """Write references/<model>/.

    Args:
        sample: The cohort.
        card: The model.
        settings: The run's settings.
        members: The scans for later membership checks, with their split and fold.
        candidates: For each fold, the scans that may become references, with their scores.
        training: Each fold's training summary; None if the model was only evaluated.
        tables: Additional tables to store, by name.
    """
    site_count = min(sample.included.site.nunique(), MAX_SITE_COUNT)
    size = max(MIN_POOL_SIZE, (settings.n_references + 1) * max(site_count, 1))
    pool = _select_pool(candidates, sample.task, size=size)
    if len(sample.task.classes) < len(card.task.classes):  # Two classes stand for the contrast's.
        pool["label"] = pool.label.map(
            {0: card.task.choose_reference_label(None), 1: card.task.target_index}
        )
    pool["file"] = [Path(scan).name.split(".")[0] + ".nii.gz" for scan in pool.scan]
    members = members[MEMBER_COLUMNS].astype({"fold": "Int64"}).sort_values("scan")
    members["image_digest"] = [
        compute_file_digest(settings.bids_dir / scan) for scan in members.scan
    ]
    info = ReferencesInfo(
        kind="training" if training else "evaluation",
        model=card.digest,
        simulated=card.simulated,
        folds=training,
    )
    with write_atomically(
        GroupFiles(settings.output_dir, card.name).references_dir
    ) as temporary_directory:
        temporary_directory.mkdir()
        directory = ReferenceDirectory(temporary_directory, "", info)
        for row in pool.drop_duplicates("scan").itertuples():
            input_path = sample.usable[row.scan].inputs[card.input].path
            voxels = np.moveaxis(read_input(input_path, card.gradients, name=row.scan)[0], 0, 3)
            write_image(
                directory.get_image_path(row.file), read_grid(input_path).make_image(voxels), None
            )
        for name, table in {**(tables or {}), "cohort": members, "references": pool}.items():
            write_table(directory.get_table_path(name), table)
        np.save(directory.signatures, sample.get_signatures(members.scan), allow_pickle=False)
        write_text(temporary_directory / "README.txt", NOTICE)
        files = sorted(path for path in temporary_directory.iterdir() if path.is_file())
        key = compute_digest(card.digest, [compute_file_digest(path) for path in files])
        write_record(temporary_directory / RECORD, info, key=key, outputs=files)


def _select_pool(
    candidates: dict[int | None, pd.DataFrame], task: Task, *, size: int
) -> pd.DataFrame:
    """Select up to `size` participants per fold and class, stratified by site, sex and age."""
    selected_rows = []
    for fold, scored_scans in candidates.items():
        for _, rows in _filter_correctly_classified(scored_scans, task).groupby("label"):
            rows = rows.sort_values(["site", "sex", "age", "participant_id"]).assign(fold=fold)
            indices = np.linspace(0, len(rows) - 1, min(len(rows), size)).round().astype(int)
            selected_rows += rows.iloc[indices].to_dict("records")
    return pd.DataFrame(selected_rows, columns=POOL_COLUMNS)


def _filter_correctly_classified(scored_scans: pd.DataFrame, task: Task) -> pd.DataFrame:
    """Return one correctly classified scan that passed QC per participant who never converts."""
    is_correct = create_scorer(task).predict_labels(scored_scans) == scored_scans.label
    return scored_scans[is_correct & scored_scans.passed & ~scored_scans.converts].drop_duplicates(
        "participant_id"
    )
