"""Records of evaluation metrics. An undefined metric is None."""

from msgspec import Struct

Interval = tuple[float, float]
"""The lower and upper bound of a 95% confidence interval."""


class Roc(Struct, frozen=True):
    false_positive_rate: list[float]
    true_positive_rate: list[float]


class Summary(Struct, frozen=True, kw_only=True):
    """The metrics of a set of test scans. Each task fills those that it has."""

    auc: float | None = None
    """For three or more classes, the mean of each one's AUC against the rest."""
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    brier_score: float | None = None
    calibration_error: float | None = None
    mean_absolute_error: float | None = None
    mean_error: float | None = None
    correlation: float | None = None
    intervals: dict[str, Interval | None] = {}
    """The confidence intervals, keyed by the names of the fields above."""
    n_people: int = 0
    n_positive: int = 0
    n_negative: int = 0
    n_scans: int = 0
    class_sizes: list[int] = []
    """The number of people in each class, in the task's order."""
    roc: Roc | None = None


class Baseline(Struct, frozen=True, kw_only=True):
    """A simpler model's result. `interval` is of its AUC, or for a quantity of its error."""

    name: str
    auc: float | None = None
    accuracy: float | None = None
    mean_absolute_error: float | None = None
    interval: Interval | None
    difference: float | None
    """The network's lead: its AUC minus the baseline's, or the baseline's error minus its own."""
    difference_interval: Interval | None
    beaten: bool
    verdict: str
    roc: Roc | None = None


class CalibrationCurve(Struct, frozen=True, kw_only=True):
    predicted: list[float]
    observed: list[float]
    people: list[float]
    calibration_error: float


class Confound(Struct, frozen=True):
    """A variable (site, age or sex) that differs between the classes."""

    name: str
    p_value: float
    description: str


class QuantityFit(Struct, frozen=True, kw_only=True):
    """A regression's metrics, beside those of a constant answer."""

    mean_absolute_error: float | None
    mean_error: float | None
    correlation: float | None
    constant_error: float | None
    """The mean absolute error of always predicting the cohort's median."""
    lead: float | None
    """`constant_error` minus `mean_absolute_error`."""
    intervals: dict[str, Interval | None]
    n_people: int

    @property
    def beats_a_constant(self) -> bool:
        interval = self.intervals["lead"]
        return bool(interval and interval[0] > 0)


class AgeGap(Struct, frozen=True, kw_only=True):
    """The test participants' estimated minus true age, in years."""

    mean: float | None
    age_correlation: float | None
    """With the true age. It is negative where estimates regress to the mean."""
    intervals: dict[str, Interval | None]


class Accuracy(Summary, frozen=True, kw_only=True):
    """The metrics of all test scans, with those of the subgroups, folds and baselines."""

    auc_within_site: float | None = None
    """The AUC over pairs of participants from the same site; None with one site."""
    correlation_within_site: float | None = None
    """For a quantity, the correlation after each site's means are removed."""
    pooled_folds: bool = True
    """False if the folds differ in prevalence, so that AUCs count only pairs from one fold."""
    confounds: list[Confound] = []
    site_warning: str | None = None
    threshold: float = 0.5
    test_prevalence: float | None = None
    subgroups: dict[str, dict[str, Summary]] = {}
    """By "sex", "age" or "site", and then by the subgroup's name."""
    folds: dict[str, Summary] = {}
    baselines: dict[str, Baseline | None] = {}
    calibration: dict[str, CalibrationCurve | None] = {}
    """The curves "before" and "after" calibration."""
    confusion_matrix: list[list[int]] | None = None
    """Scan counts, with a row for each true class and a column for each predicted one."""
    one_against_rest: dict[str, Summary] = {}
    """For three or more classes, the metrics of each against the others, by class name."""
    quantity: QuantityFit | None = None
    age_gaps: dict[str, AgeGap] = {}
    """For a model of age, "raw" and, if the model has a bias correction, "corrected"."""

    @property
    def is_shown_to_work(self) -> bool:
        """Whether the model beats chance or a constant answer, and not only between sites."""
        interval = self.intervals.get("auc")
        beats_chance = interval is not None and interval[0] > 0.5
        beats_a_constant = self.quantity is not None and self.quantity.beats_a_constant
        return (beats_chance or beats_a_constant) and not self.site_warning


class FoldTraining(Struct, frozen=True, kw_only=True):
    """The training history and calibration of one fold."""

    history: list[dict[str, float]]
    """For each epoch: epoch, train_loss, validation_loss, and validation_auc or _error."""
    best_epoch: int
    temperature: float
    intercept: float | list[float]
    prevalence: float | list[float]
    """The share of each class but the first: one number for two classes, none for a quantity."""
    covariates: list[str]
    validation_loss: float
    validation_auc: float | None = None
    validation_error: float | None = None
    """A regression's mean absolute error."""
    source_fold: int | None = None
    """In fine-tuning from a model of several folds, the one that was chosen."""


class DeletionCurves(Struct, frozen=True):
    fractions: list[float]
    by_relevance: list[float]
    random: list[float]


class ClassDeletion(Struct, frozen=True, kw_only=True):
    """The deletion test of the scans of one predicted class."""

    scans: int
    gain: float
    share: float | None
    curves: DeletionCurves


class MapSummary(Struct, frozen=True, kw_only=True):
    """One explainer's quality over the test scans; the manual's explanations page defines each."""

    scans: int
    selectivity: float | None = None
    selectivity_random_weights: float | None = None
    continuity: float | None = None
    continuity_ratio: float | None = None
    deletion_gain: float | None = None
    random_weights_correlation: float | None = None
    outside_brain: float | None = None
    outside_brain_volume: float | None = None
    mask_edge: float | None = None
    mask_edge_volume: float | None = None
    pathology_hit_rate: float | None = None
    pathology_hit_chance: float | None = None
    fold_agreement: float | None = None
    repeat_agreement: float | None = None
    lead_agreement: float | None = None
    """The correlation with the maps of the first explainer in `METHODS` that was measured."""
    hippocampus_correlation: float | None = None
    deletion_share: float | None = None
    continuity_baseline: float | None = None
    continuity_ratio_baseline: float | None = None
    continuity_ratio_max: float | None = None
    intervals: dict[str, Interval | None] = {}
    defined: dict[str, int] = {}
    """For each metric, the number of scans for which it is defined."""
    deletion: DeletionCurves | None = None
    deletion_by_class: dict[str, ClassDeletion] = {}
    """By predicted class, "positive" or "negative". `deletion_share` is their lowest `share`."""
    matched_variables: list[str] | None = None
    """Those of site, age and sex on which references were matched; None if not recorded."""
