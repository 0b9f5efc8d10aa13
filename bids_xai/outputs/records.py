"""The JSON record types, shared by the steps that write them and the reports that read them."""

import math
from typing import Any, Literal

from msgspec import Struct, field

from bids_xai.core.finding import Finding
from bids_xai.core.input_spec import GradientTable, InputSpec, Preprocessing
from bids_xai.core.limits import Measure, build_limited_measures
from bids_xai.core.modality import MODALITIES
from bids_xai.core.task import BinaryTask, Task, get_class_column
from bids_xai.core.volumes import Assessment, HippocampusMethod, Volumetry
from bids_xai.evaluation.results import Accuracy, FoldTraining, MapSummary
from bids_xai.models.card import ModelCard, ScoreHistogram

SIMULATED = "The model was trained on simulated data: nothing that it says is about real disease."
TRAINED_ON = ("train", "validation")


class Sidecar(Struct, frozen=True, kw_only=True, rename="pascal", omit_defaults=True):
    """A record with BIDS-style PascalCase keys: `patch_size` is stored as `PatchSize`."""


class ImageInfo(Sidecar, frozen=True, kw_only=True):
    sources: list[str]
    type: str | None = None
    skull_stripped: bool | None = None
    description: str | None = None


class TransformInfo(Sidecar, frozen=True, kw_only=True):
    sources: list[str]
    source_space: str = field(name="From")
    target_space: str = field(name="To")


class InputInfo(ImageInfo, frozen=True, kw_only=True):
    """The sidecar of a network input. The gradient and volume fields apply only to DWI."""

    input: InputSpec | None = None
    """None in format 1."""
    acquired_gradients: GradientTable | None = None
    rotated_gradients: GradientTable | None = None
    b0_volumes: list[int] | None = None
    unused_volumes: list[int] | None = None
    motion_corrected: bool | None = None


TENSOR_COLUMNS = {
    "fa": {"Description": "Fractional anisotropy, from 0 to 1."},
    "md": {"Description": "Mean diffusivity in um^2/ms.", "Units": "um^2/ms"},
}


class TensorInfo(ImageInfo, frozen=True, kw_only=True):
    """The record of a tensor fit, and the sidecar of its regional means.

    If no tensor was fitted, `description` gives the cause and the fields below are None.
    """

    max_b_value: float | None = None
    direction_count: int | None = None
    fa: dict[str, str] | None = field(name="fa", default=None)
    md: dict[str, str] | None = field(name="md", default=None)


class SegmentationInfo(ImageInfo, frozen=True, kw_only=True):
    """The sidecar of a segmentation. Release 0.2.0 wrote an `ImageInfo`, without `volumetry`."""

    volumetry: Volumetry


VOLUME_COLUMNS = {
    "volume_mm3": {"Description": "The sum of the region's partial volumes.", "Units": "mm^3"},
    "z_score": {"Description": "The volume against healthy people of this age, sex and head size."},
    "centile": {"Description": "The same from 0 to 100. n/a where no norm applies."},
    "occupancy": {"Description": "Hippocampus / (hippocampus + inferior horn), on this side."},
    "asymmetry": {"Description": "(Left - right) / their mean, of the hippocampi."},
    "rejection": {"Description": "Why the region has no volume."},
}


class VolumesInfo(Sidecar, frozen=True, kw_only=True):
    """The sidecar of a volume table. The first fields are BIDS column descriptions."""

    volume_mm3: dict[str, str] = field(name="volume_mm3")
    z_score: dict[str, str] = field(name="z_score")
    centile: dict[str, str] = field(name="centile")
    occupancy: dict[str, str] = field(name="occupancy")
    asymmetry: dict[str, str] = field(name="asymmetry")
    rejection: dict[str, str] = field(name="rejection")
    hippocampus_method: HippocampusMethod
    control_count: int
    """The number of controls from the scan's site to which the norms were adapted."""
    assessment: Assessment


class Check(Sidecar, frozen=True, kw_only=True):
    """The registration check and the image check of a scan: its `desc-qc` record.

    Examples:
        ```py
        check = bids_xai.analyse_scan("sub-01_T1w.nii.gz").check
        print(check.status, check.reason, [finding.kind for finding in check.findings])
        ```
    """

    status: Literal["pass", "fail", "error", "skipped"]
    """The outcome. After "error" or "skipped", the scan was not processed."""
    reason: str
    """The cause of a failure, and what to do about it."""
    scan: str
    """The raw file's path within the dataset."""
    preprocessing: Preprocessing
    """The modality, preprocessor and template space."""
    measures: dict[str, float] = {}
    """The measured values, by name."""
    findings: tuple[Finding, ...] = ()
    """The findings of the image check, which runs only if the registration check passes."""
    source_digests: dict[str, str] = {}
    """The SHA-256 of each raw file, by its path in the dataset. Empty before release 0.3.0."""

    @property
    def failed_part(self) -> str:
        return "image check" if self.findings else "registration check"

    @property
    def judged(self) -> list[Measure]:
        return build_limited_measures(self.measures, MODALITIES[self.preprocessing.modality].limits)

    @property
    def closest(self) -> Measure | None:
        """The measure that is nearest to its limit, or furthest beyond it."""
        return min(self.judged, key=lambda measure: measure.margin, default=None)

    @property
    def is_excluded_by_protocol(self) -> bool:
        """Whether the scan is valid but its acquisition is unsupported, which is not an error."""
        kinds = {finding.kind for finding in self.findings}
        return self.status == "skipped" or kinds == {"thick slices"}

    @property
    def is_registered(self) -> bool:
        return self.status == "pass" or bool(self.findings)

    @property
    def has_images(self) -> bool:
        return self.status in ("pass", "fail")


class ModelInfo(Sidecar, frozen=True, kw_only=True):
    """The model metadata that every output of a model includes."""

    model: str
    architecture: str
    simulated: bool
    task: Task = BinaryTask()
    warning: str | None = None

    @classmethod
    def from_card(cls, card: ModelCard) -> "ModelInfo":
        """Return the metadata of the model that `card` describes."""
        return ModelInfo(
            model=card.name,
            architecture=card.imported.title if card.imported else card.network.architecture,
            simulated=card.simulated,
            task=card.task,
            warning=SIMULATED if card.simulated else None,
        )


class Prediction(ModelInfo, frozen=True, kw_only=True):
    """One model's score for one scan: its `prediction.json`.

    Examples:
        ```py
        prediction = bids_xai.analyse_scan("sub-01_T1w.nii.gz", age=74).prediction
        print(prediction.prediction, prediction.age_centile, prediction.flags)
        ```
    """

    probability: float | None
    """The explained class's probability at `prevalence`. A regression task has only `score`."""
    log_odds: float | None
    prediction: str | None
    """The name of the predicted class; None for a regression task."""
    split: str
    """The participant's split in the training cohort, else "unseen"; "unknown" without it."""
    fold: int | None
    """The fold that held this participant out; None for the ensemble of all folds."""
    flags: dict[str, str]
    """Why the score may not hold: a sentence by category, such as "age" or "qc"."""
    threshold: float
    """The probability from which the class is the positive one."""
    prevalence: float
    age: float | None
    sex: str | None
    covariates: list[str]
    """Which of "age" and "sex" the model uses."""
    test_scores: ScoreHistogram | None
    description: str = ""
    probabilities: dict[str, float] | None = None
    """The probability of each class, if there are three or more."""
    score: float | None = None
    """The network's raw output, if it is a continuous quantity."""
    age_gap: float | None = None
    """The estimated age minus the true age, in years."""
    corrected_age_gap: float | None = None
    """`age_gap` less the gap that the model's validation participants have at that age."""
    age_centile: float | None = None
    """The centile (0 to 100) of a published model's score among healthy controls of this age."""
    fold_scores: list[float] | None = None
    gradient_match: str | None = None
    published: str | None = None
    imported: bool = False
    tuned_from: str | None = None
    input_file: str | None = None
    model_digest: str | None = None
    """None in format 1."""
    model_in_output: bool = False
    """Whether the model was in this output directory's models/."""

    @property
    def is_positive(self) -> bool:
        return self.prediction == self.task.positive

    def get_task_columns(self) -> dict[str, float | str | None]:
        """Return the table cells that only several classes, or an estimate of age, have."""
        if self.probabilities:
            cells = {get_class_column(name): value for name, value in self.probabilities.items()}
            return {**cells, "prediction": self.prediction}
        if self.age_gap is None:
            return {}
        return {"age_gap": self.age_gap, "corrected_age_gap": self.corrected_age_gap}


class MapInfo(ModelInfo, frozen=True, kw_only=True):
    """The sidecar of a scan's heatmap, or of a class's mean heatmap.

    Examples:
        ```py
        info = analysis.explain_prediction("swap").info
        print(info.units, info.peak_template_coordinates, info.reference_count)
        ```
    """

    explainer: str
    description: str = ""
    units: str | None = None
    """The unit of the map's values."""
    note: str = ""
    """What this map cannot resolve."""
    sources: list[str] = []
    peak_template_coordinates: tuple[float, float, float] | None = None
    """The location of the strongest evidence, for or against, in mm."""
    patch_size: float | None = None
    """In mm, as is `patch_stride`."""
    patch_stride: float | None = None
    scale: str | None = None
    reference_kind: str | None = None
    """"healthy" for the public heads; otherwise "training", "evaluation" or "given"."""
    reference_class: str | None = None
    reference_count: int | None = None
    reference_draw: str | None = None
    reference_set: str | None = None
    """A digest of the references. Heatmaps with the same digest are comparable."""
    reference_scan: str | None = None
    """For a longitudinal change map, the raw file of the first visit."""
    reference_group: str | None = None
    """The age range of the public healthy references, such as "55-72"."""
    reference_heads: list[str] | None = None
    """Their IXI identifiers. Participants of the user's cohort are never listed."""
    reference_credit: str | None = None
    trials: list[tuple[int, str]] | None = None
    """The (fold, reference) of each trial, if folds are paired with public references."""
    healthy_log_odds: float | None = None
    """The evidence, in log-odds, up to which values are common in healthy controls."""
    norm_age: float | None = None
    """The age of the healthy people behind the regions' z-scores; None if there are none."""
    headline_regions: list[int] | None = None
    """For a Swap Test, the labels of the regions that the report names first, in order."""
    is_mostly_negative: bool = False
    """For a quantity, whether the map sums below zero, and so is read toward lower values."""
    diagnosis: str | None = None
    people: int | None = None

    def targets_positive_class(self, prediction: Prediction) -> bool:
        """Return whether the map is read for evidence toward the positive class.

        A map with negative references shows only where the scan differs from that class, so it
        targets the positive class even if `prediction` is negative.
        """
        contrast = prediction.task.contrast
        if contrast is None:
            return not self.is_mostly_negative
        return (
            prediction.prediction != contrast.negative
            or self.reference_kind == "healthy"
            or self.reference_class == contrast.negative
        )


class MapOptions(Struct, frozen=True, kw_only=True):
    """The settings with which group level evaluated the heatmaps."""

    explainers: tuple[str, ...]
    patch_size: float
    patch_stride: float
    heatmap_scale: str
    n_references: int
    reference_draw: str
    quality_scans: int
    random_seed: int


class Evaluation(Accuracy, frozen=True, kw_only=True):
    """The evaluation of one model on one cohort: its `metrics.json`. An undefined metric is None.

    Examples:
        ```py
        evaluation = bids_xai.train_models("BIDS", "OUT").models["alexnet2dc"].evaluation
        print(evaluation.auc, evaluation.intervals["auc"], evaluation.is_shown_to_work)
        ```
    """

    explanations: dict[str, MapSummary]
    """The quality of the maps, by explainer."""
    explanation_options: MapOptions | None
    """None for a channel subset, for which only the AUC is computed."""
    external: bool
    """Whether the model was passed in, rather than trained by this run."""
    overlap_checked: bool
    """Whether the cohort was compared with the model's training participants."""
    simulated_cohort: bool
    model: ModelCard
    training: list[FoldTraining] | None
    """The history and calibration of each fold; None if `external`."""
    preprocessing: Preprocessing
    model_in_output: bool
    task: Task = field(name="Task", default=BinaryTask())
    """The cohort's classes, which need not be the model's."""
    name: str = field(name="Model")
    architecture: str = field(name="Architecture")
    simulated: bool = field(name="Simulated")
    warning: str | None = field(name="Warning", default=None)

    def get_validation_mean(self, metric: Literal["loss", "auc", "error"]) -> float:
        """Return the mean validation `metric` over the folds, or NaN without training records."""
        values = [getattr(fold, f"validation_{metric}") for fold in self.training or []]
        return sum(values) / len(values) if values and None not in values else float("nan")


class ClassDifference(Sidecar, frozen=True, kw_only=True):
    """A permutation test of the positive class against the negative one."""

    model: str
    explainer: str
    task: Task = BinaryTask()
    space: str
    positives: int
    negatives: int
    covariates: list[str]
    permutations: int
    units: str


class CohortSummary(Sidecar, frozen=True, kw_only=True):
    """The sidecar of the table of all scans."""

    version: str
    date: str
    tasks: dict[str, Task]
    """The task of each model that has scored a scan, by model name."""
    simulated: list[str]
    differences: list[ClassDifference]


class ReferencesInfo(Sidecar, frozen=True, kw_only=True):
    kind: Literal["training", "evaluation"]
    model: str
    """The digest of the model that classified these participants."""
    simulated: bool
    folds: list[FoldTraining] | None = None


class Visit(Sidecar, frozen=True, kw_only=True):
    """The phenotype of one scan, from the dataset's tables."""

    modality: str
    age: float | None = None
    sex: str | None = None
    site: str | None = None
    days: float | None = None
    """Days since the participant's first visit."""
    rank: int | None = None
    """The zero-based chronological index; None if the order is unknown."""

    @property
    def covariates(self) -> dict[str, float]:
        sex = {"F": 0.0, "M": 1.0}.get(self.sex or "", math.nan)
        return {"age": math.nan if self.age is None else self.age, "sex": sex}


class ReportInfo(Sidecar, frozen=True, kw_only=True):
    """The inputs of a participant report, other than the results."""

    messages: list[str]
    figures: bool
    date: str | None = None
    """The date on which these results were first reported."""
    visits: dict[str, Visit] = {}
    """The visits by scan name."""
    gone: list[str] = []
    """The scans that have derivatives, but are no longer in the dataset."""


class RunInfo(Sidecar, frozen=True, kw_only=True):
    version: str
    settings: dict[str, Any]
