"""Find the current results: those whose scan, age, sex and model are unchanged.

Stale results stay on disk. They are omitted from all reports and tables, and are logged.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from bids_xai.dataset.symlink_tree import is_ignored
from bids_xai.errors import UserError
from bids_xai.files import compute_file_digest, is_intact, read_json
from bids_xai.models.card import ModelCard, read_card
from bids_xai.outputs.names import (
    GroupFiles,
    ParticipantFiles,
    ScanFiles,
    get_controls_table_path,
    get_runners_up_path,
)
from bids_xai.outputs.records import Check, Evaluation, Prediction, ReportInfo, Visit
from bids_xai.outputs.sources import get_source_status
from bids_xai.outputs.storage import read_record, write_record


@dataclass(frozen=True)
class ScanResults:
    files: ScanFiles
    check: Check
    predictions: list[Prediction]

    def list_record_paths(self) -> list[Path]:
        """Return the JSON files of the scan's preprocessing and of the models in `predictions`."""
        model_entities = tuple(f"_model-{prediction.model}_" for prediction in self.predictions)
        return [
            path
            for path in self.files.list_files()
            if path.suffix == ".json"
            and (
                "_model-" not in path.name or any(entity in path.name for entity in model_entities)
            )
        ]


@dataclass
class ParticipantResults:
    files: ParticipantFiles
    scans: list[ScanResults] = field(default_factory=list)
    removed_scans: list[str] = field(default_factory=list)
    """The names of raw scans that were removed from the dataset."""
    orphaned_files: list[str] = field(default_factory=list)
    """A glob pattern and a reason for each set of files that the report omits."""


class Inventory:
    """Compares the results in `output_dir` with the dataset in `bids_dir` and with models/."""

    def __init__(self, output_dir: Path, bids_dir: Path) -> None:
        self.output_dir = output_dir
        self.bids_dir = bids_dir
        self.model_digests = set[str]()
        for model_directory in output_dir.glob("models/[!.]*/"):
            with suppress(UserError):
                self.model_digests.add(read_card(model_directory, verify=False).digest)

    def collect_results(
        self, participant_id: str, visits: dict[str, Visit] | None = None
    ) -> ParticipantResults:
        """Collect the current results of one participant.

        Args:
            participant_id: With its `sub-` prefix.
            visits: The age and sex at each scan, by scan name. By default, those that the
                participant's report was last written with.

        Returns:
            The current results, and a description of each stale one.
        """
        results = ParticipantResults(ParticipantFiles(self.output_dir, participant_id))
        if visits is None:
            report_info = read_record(results.files.report_record, ReportInfo)
            visits = report_info.visits if report_info else {}
        for files in results.files.list_scans():
            if (check := read_record(files.qc, Check)) is None:
                continue
            stem = f"{files.directory.relative_to(self.output_dir)}/{files.stem}"
            if self._is_scan_removed(check.scan, results.files):
                results.removed_scans.append(check.scan)
                results.orphaned_files.append(f"{stem}_* (its scan is no longer in the dataset)")
                continue
            # Release 0.2.0 parsed this template entity as part of a scan's name.
            if "_cohort-" in files.stem:
                results.orphaned_files.append(f"{stem}_* (a resampled copy of another scan)")
                continue
            if get_source_status(files, check, self.bids_dir).is_stale:
                results.orphaned_files.append(f"{stem}_* (its scan has changed)")
                continue
            visit = visits.get(check.scan)
            current_predictions = []
            for prediction in filter(
                None, (read_record(path, Prediction) for path in files.list_prediction_paths())
            ):
                pattern = f"{stem}_*model-{prediction.model}_*"
                if self._is_model_removed(prediction):
                    results.orphaned_files.append(f"{pattern} (its model was deleted or replaced)")
                elif visit and (visit.age, visit.sex) != (prediction.age, prediction.sex):
                    results.orphaned_files.append(f"{pattern} (the age or sex has changed)")
                else:
                    current_predictions.append(prediction)
            results.scans.append(
                ScanResults(
                    files,
                    check,
                    sorted(current_predictions, key=lambda prediction: prediction.model),
                )
            )
        return results

    def list_current_evaluations(self) -> list[Evaluation]:
        """Return the evaluations whose model has not been deleted or replaced."""
        return [
            evaluation for evaluation in self._read_evaluations() if self._is_current(evaluation)
        ]

    def describe_removed_participants(self) -> list[str]:
        """Return a message for each participant who has outputs but is not in the dataset."""
        return [
            f"{files.participant_id}/ and its page (this person is no longer in the dataset)"
            for files in ParticipantFiles.find_all(self.output_dir)
            if not (self.bids_dir / files.participant_id).exists()
        ]

    def describe_orphaned_group_files(self) -> list[str]:
        """Return a message for each evaluation whose model was deleted or replaced."""
        return [
            f"group/model-{evaluation.name}_* (its model was deleted or replaced)"
            for evaluation in self._read_evaluations()
            if not self._is_current(evaluation)
        ]

    def is_outdated(self, participant_id: str) -> bool:
        """Return whether the report of `participant_id` may show stale results."""
        files = ParticipantFiles(self.output_dir, participant_id)
        return files.report.exists() and (
            not files.report_record.exists()
            or bool(self.collect_results(participant_id).orphaned_files)
        )

    def invalidate_model_results(self, card: ModelCard) -> None:
        """Invalidate the results of the model `card`, before one of the same name replaces it.

        Results of scans that were removed from the dataset are deleted. The others are kept until
        their scan is scored again, and are tagged with `card.digest` so that reports omit them.
        """
        for participant_files in ParticipantFiles.find_all(self.output_dir):
            for files in participant_files.list_scans():
                check = read_record(files.qc, Check)
                prediction = read_record(files.get_prediction_path(card.name), Prediction)
                if not (check and prediction and prediction.model_digest in (None, card.digest)):
                    continue
                if not os.path.lexists(self.bids_dir / check.scan):
                    for path in [
                        participant_files.report_record,
                        *files.list_files(model=card.name),
                    ]:
                        path.unlink(missing_ok=True)
                elif not prediction.model_in_output:
                    updated_prediction = replace(
                        prediction, model_digest=card.digest, model_in_output=True
                    )
                    write_record(files.get_prediction_path(card.name), updated_prediction, key=None)

    def _read_evaluations(self) -> list[Evaluation]:
        paths = (files.metrics for files in GroupFiles.find_all(self.output_dir))
        return list(filter(None, (read_record(path, Evaluation) for path in paths)))

    def _is_current(self, evaluation: Evaluation) -> bool:
        return not evaluation.model_in_output or evaluation.model.digest in self.model_digests

    def _is_scan_removed(self, scan_name: str, participant_files: ParticipantFiles) -> bool:
        if (self.bids_dir / participant_files.participant_id).exists():
            # A broken DataLad symlink still counts as a scan.
            return not os.path.lexists(self.bids_dir / scan_name) or is_ignored(
                self.bids_dir, scan_name
            )
        # Reports can be regenerated without the raw data; use the last recorded state.
        report_info = read_record(participant_files.report_record, ReportInfo)
        return report_info is not None and scan_name in report_info.gone

    def _is_model_removed(self, prediction: Prediction) -> bool:
        if prediction.model_digest:
            return prediction.model_in_output and prediction.model_digest not in self.model_digests
        # In format 1, only the group-level record identifies the model.
        files = GroupFiles(self.output_dir, prediction.model)
        evaluation = read_record(files.metrics, Evaluation)
        return evaluation is not None and not self._is_current(evaluation)


def read_runners_up(models_dir: Path) -> dict[str, str]:
    """Read the result of the last model comparison.

    Args:
        models_dir: A directory of model directories.

    Returns:
        The name of the best model, keyed by the name of each runner-up. Empty if the file is
        missing or corrupt, so that no model is skipped.
    """
    path = get_runners_up_path(models_dir)
    return read_json(path) if is_intact(path) else {}


def get_group_state(output_dir: Path) -> tuple[bool, str | None]:
    """Return the group-level state of `output_dir` on which participant reports depend.

    Returns:
        Whether group/ exists, and the digest of the controls table (None if there is none).
    """
    controls_path = get_controls_table_path(output_dir)
    return controls_path.parent.is_dir(), compute_file_digest(
        controls_path
    ) if controls_path.exists() else None
