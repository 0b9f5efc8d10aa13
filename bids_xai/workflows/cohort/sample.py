"""The table of a cohort's scans, with the reason for each exclusion."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_xai.anatomy.volumes import assess_volumes
from bids_xai.core.input_spec import OTHER_PIPELINES, GradientTable, InputSpec, Preprocessing
from bids_xai.core.task import Task
from bids_xai.dataset.scans import Scan
from bids_xai.errors import BadDataError
from bids_xai.evaluation.duplicate_detection import find_duplicate_scans
from bids_xai.preprocess.dwi.protocol import check_protocol, find_most_common_protocol
from bids_xai.settings import Settings
from bids_xai.training.baselines import compute_volume_features
from bids_xai.workflows.scan.inputs import read_acquired_gradients
from bids_xai.workflows.scan.job import PreprocessedScan
from bids_xai.workflows.scan.tensor import read_tensor_maps
from bids_xai.workflows.scan.training_membership import get_scan_signature

MAX_LISTED_LABELS = 12


def build_scan_table(scans: list[Scan]) -> pd.DataFrame:
    """Return one row per scan in `scans`. `label` is valid only where `labelled` is true."""
    return pd.DataFrame(
        {
            "participant_id": scan.participant_id,
            "session_id": scan.session_id,
            "scan": scan.name,
            "diagnosis": scan.phenotype.diagnosis,
            "labelled": scan.phenotype.labelled,
            "label": scan.phenotype.label or 0,
            **scan.phenotype.covariates,
            "value": scan.phenotype.value,
            "site": scan.phenotype.site,
            "converts": scan.phenotype.converts,
        }
        for scan in scans
    )


def build_participant_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return one row per labelled participant in the scan table `table`.

    A participant has the highest label of their scans, which determines their split.
    """
    labelled = table[table.labelled]
    labelled = labelled.assign(value=labelled.get("value")).astype({"value": float})
    participants = labelled.groupby("participant_id", as_index=False)
    return participants.agg(
        label=("label", "max"),
        value=("value", "mean"),
        age=("age", "mean"),
        sex=("sex", "max"),
        site=("site", "first"),
    )


def format_label_counts(table: pd.DataFrame) -> str:
    """Return the participant count of each diagnosis in `table`, as in "AD: 2, CN: 1".

    For a regression, return the range of the values instead.
    """
    if len(valued := table.dropna(subset="value")):
        value_range = f"{valued.value.min():g} to {valued.value.max():g}"
        return f"{value_range}: {valued.participant_id.nunique()}"
    pairs = table.drop_duplicates(["participant_id", "diagnosis"])
    counts = Counter(
        diagnosis if isinstance(diagnosis, str) else "n/a" for diagnosis in pairs.diagnosis
    )
    return ", ".join(f"{label}: {count}" for label, count in counts.most_common(MAX_LISTED_LABELS))


@dataclass
class Sample:
    """One modality's scans after preprocessing, labelled for one task."""

    task: Task
    table: pd.DataFrame
    """As `build_scan_table`, plus `qc`, `passed` and `left_out` (the exclusion reason, or "")."""
    usable: dict[str, PreprocessedScan]
    """The scans that can be scored, by scan name."""
    signatures: dict[str, np.ndarray]
    preprocessing: Preprocessing
    """For the methods text. A scan that reused another pipeline's derivatives takes precedence."""

    @classmethod
    def from_scans(
        cls,
        scans: list[Scan],
        preprocessed: dict[str, PreprocessedScan],
        task: Task,
        settings: Settings,
    ) -> "Sample":
        """Build the sample of `scans`, excluding unusable, duplicate and unlabelled ones.

        Args:
            scans: The scans of one modality, with their phenotypes.
            preprocessed: The preprocessing results, by scan name.
            task: The task for which the phenotypes were read.
            settings: The run's settings, which determine whether QC failures are usable.
        """
        usable = {
            scan.name: preprocessed[scan.name]
            for scan in scans
            if preprocessed[scan.name].is_usable(settings)
        }
        table = build_scan_table(scans)
        table["qc"] = [preprocessed[name].check.status for name in table.scan]
        table["passed"] = table.qc == "pass"
        table["left_out"] = [
            "" if name in usable else preprocessed[name].unusable_reason for name in table.scan
        ]
        signatures = {name: get_scan_signature(scan) for name, scan in usable.items()}
        preprocessings = [
            preprocessed[name].check.preprocessing for name in usable or [scans[0].name]
        ]
        reused = (
            preprocessing
            for preprocessing in preprocessings
            if preprocessing.preprocessor in OTHER_PIPELINES
        )
        sample = cls(task, table, usable, signatures, next(reused, preprocessings[0]))
        sample._exclude_duplicates()
        unlabelled = table[~table.labelled]
        sample.exclude_scans(
            {
                scan: task.describe_unlabelled(label if isinstance(label, str) else None)
                for scan, label in zip(unlabelled.scan, unlabelled.diagnosis, strict=True)
            }
        )
        return sample

    def _exclude_duplicates(self) -> None:
        """Exclude both scans of a brain with two participant IDs, as either may be wrong."""
        if not (names := list(self.usable)):
            return
        participant_ids = [
            preprocessed.scan.participant_id for preprocessed in self.usable.values()
        ]
        duplicates = find_duplicate_scans(
            self.get_signatures(names), np.unique(participant_ids, return_inverse=True)[1]
        )
        self.exclude_scans(
            {
                names[index]: f"{names[index]} shows the same brain as {names[duplicate_index]}, "
                "which is filed under another person. Remove the wrong one, or give both one label."
                for index, duplicate_index in duplicates.items()
            }
        )

    def select_protocol(
        self, spec: InputSpec, required_protocol: GradientTable | None = None
    ) -> GradientTable | None:
        """Select the gradient table, and exclude the series that cannot be matched to it.

        Args:
            spec: The input whose acquired gradients are read.
            required_protocol: The table to use. If None, the most common one is used, counting only
                the longest series of each session.

        Returns:
            The gradient table, or None if no scan is included.
        """
        tables = {
            name: read_acquired_gradients(self.usable[name].inputs[spec].path)
            for name in self.included.scan
        }
        if not tables:
            return None
        session_protocols: dict[tuple[str, str | None], GradientTable] = {}
        for name in sorted(tables, key=lambda name: -len(tables[name]["bvals"])):
            scan = self.usable[name].scan
            session_protocols.setdefault((scan.participant_id, scan.session_id), tables[name])
        protocol = required_protocol or find_most_common_protocol(list(session_protocols.values()))
        error_messages = {}
        for name, table in tables.items():
            try:
                check_protocol(table, protocol, name=name)
            except BadDataError as error:
                error_messages[name] = str(error)
        self.exclude_scans(error_messages)
        return protocol

    def exclude_scans(self, reasons: dict[str, str]) -> None:
        """Record the exclusion `reasons`, by scan name. An excluded scan keeps its first reason."""
        current_reasons = zip(self.table.scan, self.table.left_out, strict=True)
        self.table["left_out"] = [
            reason or reasons.get(scan, "") for scan, reason in current_reasons
        ]

    @property
    def most_common_preprocessor(self) -> str:
        """The preprocessor of most included scans, which a model trained on them requires."""
        preprocessings = (self.usable[name].check.preprocessing for name in self.included.scan)
        return Counter(preprocessing.preprocessor for preprocessing in preprocessings).most_common(
            1
        )[0][0]

    @property
    def included(self) -> pd.DataFrame:
        """The rows of `table` that are not excluded."""
        return self.table[self.table.left_out == ""].reset_index(drop=True)

    def get_volume_features(self, scans: Iterable[str]) -> np.ndarray | None:
        """Return the volume baseline's features of `scans`, or None if any is not segmented.

        The z-scores depend on age and sex, so they are left out where one of those is the target.
        """
        selected = [self.usable[name] for name in scans]
        volumetries = [scan.volumetry for scan in selected if scan.volumetry]
        if len(volumetries) < len(selected):
            return None
        phenotypes = self.table.set_index("scan").loc[[scan.scan.name for scan in selected]]
        assessments = (
            assess_volumes(
                volumetry,
                age=None if self.task.covariate or pd.isna(age) else age,
                sex=scan.scan.phenotype.sex,
                preprocessor=scan.check.preprocessing.preprocessor,
                passed_qc=True,
            )
            for scan, volumetry, age in zip(selected, volumetries, phenotypes.age, strict=True)
        )
        return compute_volume_features(
            pd.DataFrame(volumetry.get_volumes() for volumetry in volumetries),
            pd.DataFrame(
                {name: measurement.z_score for name, measurement in assessment.measurements.items()}
                for assessment in assessments
            ),
        )

    def read_tensor_maps(self, scans: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield the FA and MD of each of `scans` in template space, or nothing if any has none."""
        selected = [self.usable[name] for name in scans]
        if all(scan.files.get_tensor_map_path("fa", scan.space).exists() for scan in selected):
            for scan in selected:
                yield read_tensor_maps(scan.files, scan.space)

    def get_signatures(self, scans: Iterable[str]) -> np.ndarray:
        """Return the stacked signatures of the scans named in `scans`."""
        return np.stack([self.signatures[name] for name in scans])
