"""The inputs and results of the job that processes one participant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bids_xai.core.input_spec import InputSpec
from bids_xai.core.volumes import Volumetry
from bids_xai.dataset.scans import Scan
from bids_xai.execution.context import JobError
from bids_xai.outputs.names import ScanFiles
from bids_xai.outputs.records import Check, Prediction
from bids_xai.settings import Settings
from bids_xai.workflows.planning.models import SelectedModel
from bids_xai.workflows.planning.preprocessing import ScanPlan
from bids_xai.workflows.scan.visits import Anchor


@dataclass(frozen=True)
class InputFile:
    """The path of a network input, and the cache key of the step that writes it."""

    path: Path
    key: str


@dataclass(frozen=True)
class PreprocessedScan:
    """A scan with the result of its preprocessing, which may have failed."""

    scan: Scan
    files: ScanFiles
    check: Check
    key: str = ""
    """Cache key of the QC step."""
    inputs: dict[InputSpec, InputFile] = field(default_factory=dict)
    segmentation_key: str = ""
    """Cache key of the segmentation step; empty if the scan has no segmentation."""
    volumetry: Volumetry | None = None
    """The volumes measured by the segmentation."""
    anchor: Anchor | None = None
    first_visit: "PreprocessedScan | None" = None
    """The participant's earliest usable scan of this modality, if this one is known to be later."""

    def __str__(self) -> str:
        return self.scan.name

    @property
    def space(self) -> str:
        return self.check.preprocessing.space

    def is_usable(self, settings: Settings) -> bool:
        """Return whether the scan passed QC, or failed it and `settings` includes QC failures."""
        status = self.check.status
        return status == "pass" or (status == "fail" and settings.include_qc_failures)

    @property
    def unusable_reason(self) -> str:
        if self.check.status == "fail":
            return f"{self}: failed the {self.check.failed_part}. {self.check.reason}"
        return self.check.reason


@dataclass(frozen=True)
class KeyedPrediction:
    """A prediction, with the cache key of the step that computed it."""

    prediction: Prediction
    key: str


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """The options shared by all participant jobs of one batch."""

    plans: Mapping[str, ScanPlan] = field(default_factory=dict)
    """The preprocessing plan of each modality."""
    models: Sequence[SelectedModel] = ()
    segment: bool = True
    """Whether to segment the scans. The maps use the segmentation, and the scores do not."""
    compute_maps: bool = False
    """Whether to compute explanation maps."""
    write_report: bool = True
    """Whether to write the participant report."""
    first_visit: PreprocessedScan | None = None
    """The first visit of every scan, if it is in another output directory."""


@dataclass(frozen=True)
class ScanRequest:
    """One scan of the Python API. The other fields are those of `JobOptions`."""

    scan: Scan
    segment: bool
    write_report: bool
    first_visit: PreprocessedScan | None


@dataclass(frozen=True)
class ParticipantJob:
    participant_id: str
    scans: list[Scan]
    options: JobOptions

    def __str__(self) -> str:
        return self.participant_id


@dataclass
class Outcome:
    """The results and messages of one participant job."""

    scans: list[PreprocessedScan] = field(default_factory=list)
    scores: dict[tuple[str, str], KeyedPrediction | JobError] = field(default_factory=dict)
    """The predictions, keyed by (model name, scan name)."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Messages about skipped scans."""
    notes: list[str] = field(default_factory=list)
    """Messages about heatmaps that cannot be computed. They omit the scan, for deduplication."""
    orphaned_files: list[str] = field(default_factory=list)
