"""What a model predicts: two classes, several classes or a quantity.

A task owns its labels, its names in the outputs and the reading of a network's outputs. Its loss
and calibration are in `training.objectives`, and its metrics in `evaluation.scorers`.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import msgspec

from bids_xai.errors import UsageError

MAX_CLASS_COUNT = 12
MAX_NAME_LENGTH = 40
RESERVED_CLASS_NAMES = ("people", "scans")
"""A class with such a name would collide with the keys `n_people` and `n_scans`."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a network's outputs say of one scan. These are fields of its prediction record."""

    probability: float | None = None
    log_odds: float | None = None
    prediction: str | None = None
    probabilities: dict[str, float] | None = None
    score: float | None = None
    description: str


class Task(ABC):
    """The common interface of the three tasks. Not a dataclass: `decode_task` reads the records."""

    kind: ClassVar[str]
    """Selects the task's report templates."""
    score_column: ClassVar[str]
    """The column of the tables that holds the value that the maps explain."""

    @property
    @abstractmethod
    def classes(self) -> tuple[str, ...]:
        """The class names, indexed by label. Empty for a regression."""

    @property
    @abstractmethod
    def positive(self) -> str:
        """What positive evidence in a map is for."""

    @property
    @abstractmethod
    def negative(self) -> str:
        """What negative evidence in a map is for."""

    @property
    @abstractmethod
    def contrast(self) -> "BinaryTask | None":
        """The explained class and the class of its usual references. None for a regression."""

    @property
    def column(self) -> str | None:
        """The phenotype column of the true values; None for the default diagnosis columns."""
        return None

    @property
    def quantity(self) -> str | None:
        """The name of the quantity that a prediction's `score` holds, if it has one."""
        return None

    @property
    def unit(self) -> str | None:
        """The unit of a regression's scores and maps."""
        return None

    @property
    def covariate(self) -> str | None:
        """The covariate, "age" or "sex", that is the target. No model takes it as an input."""
        return None

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the participant groups whose maps are averaged, indexed by label."""
        return self.classes or ("all",)

    @property
    def output_count(self) -> int:
        """The number of values that the network returns for a scan."""
        return len(self.groups)

    @property
    def target_index(self) -> int:
        """The index of the output that the maps explain, which is also its group's label."""
        return self.get_label(self.positive) or 0

    @property
    def is_default(self) -> bool:
        """Whether the classes are AD and CN."""
        return self.classes == BinaryTask().classes

    @property
    def output_names(self) -> dict[str, str]:
        """The name in the output files of each class-specific key or column."""
        positive = to_alphanumeric(self.positive)
        return {"Probability": f"Probability{positive}", "LogOdds": f"LogOdds{positive}"}

    @property
    def input_names(self) -> dict[str, str]:
        """The inverse of `output_names`, for reading the output files."""
        return {stored_name: name for name, stored_name in self.output_names.items()}

    @property
    def evidence_meaning(self) -> str:
        """What a positive value of a map is."""
        return f"evidence for {self.positive}"

    def get_label(self, diagnosis: str | None) -> int | None:
        """Return the index of `diagnosis` in `classes`, or None if it is not one of them."""
        return self.classes.index(diagnosis) if diagnosis in self.classes else None

    def get_score_columns(self, baseline: str | None = None) -> list[str]:
        """Return the table columns of the network's scores, or of those of `baseline`."""
        return [baseline or self.score_column]

    def choose_reference_label(self, predicted_class: str | None) -> int:
        """Return the label of the Swap Test's references for a scan of `predicted_class`.

        These are of the negative class of `contrast`, unless the scan itself is.
        """
        if (contrast := self.contrast) is None:
            return 0
        is_negative = predicted_class == contrast.negative
        return self.classes.index(contrast.positive if is_negative else contrast.negative)

    def with_target(self, name: str | None) -> Self:
        """Return the task whose maps explain the class `name`; with None, the last class."""
        if name is not None and self.get_label(name) != self.target_index:
            raise UsageError(
                f"--target-class {name} needs a model of three or more classes. This one is for "
                f"{self}, and its maps show both directions: positive is {self.evidence_meaning}."
            )
        return self

    @abstractmethod
    def read_outputs(self, outputs: Sequence[float], threshold: float) -> Reading:
        """Interpret a network's calibrated `outputs`. `threshold` separates two classes."""

    @abstractmethod
    def describe_unlabelled(self, diagnosis: str | None) -> str:
        """Return why a scan with `diagnosis` has no label for this task."""


class ClassificationTask(Task):
    """The shared behaviour of the tasks with classes."""

    score_column = "probability"

    def __post_init__(self) -> None:
        keys = [to_alphanumeric(name).lower() for name in self.classes]
        if not (
            all(map(_is_valid_name, self.classes))
            and all(keys)
            and len(set(keys)) == len(keys)
            and set(keys).isdisjoint(RESERVED_CLASS_NAMES)
        ):
            raise UsageError(
                f"The classes cannot be called {' and '.join(map(repr, reversed(self.classes)))}: "
                f"the names have up to {MAX_NAME_LENGTH} characters, and must differ in their "
                "letters or digits. Give other names with --class-names, or --classes NAME=VALUE."
            )

    @property
    @abstractmethod
    def requested_labels(self) -> dict[str, tuple[str, ...]]:
        """The column's values for each class; empty for a class with its default spellings."""

    def read_outputs(self, outputs: Sequence[float], threshold: float) -> Reading:
        probabilities = _compute_softmax(outputs)
        others = [value for index, value in enumerate(outputs) if index != self.target_index]
        largest = max(others)
        log_sum = largest + math.log(sum(math.exp(value - largest) for value in others))
        return Reading(
            probability=probabilities[self.target_index],
            log_odds=outputs[self.target_index] - log_sum,
            prediction=self.classes[probabilities.index(max(probabilities))],
            probabilities=dict(zip(self.classes, probabilities, strict=True)),
            description=f"For research only; not a diagnosis. {self.output_names['Probability']} "
            f"sets {self.positive} against {self.negative} at the stated prevalence, and is not a "
            "person's risk.",
        )

    def describe_unlabelled(self, diagnosis: str | None) -> str:
        if diagnosis is None:
            return "It has no diagnosis."
        names = join_names(self.classes[::-1], "and")
        return f"It has the diagnosis {diagnosis}, and only {names} count."


@dataclass(frozen=True)
class BinaryTask(ClassificationTask):
    """Two classes. Scores and evidence refer to `positive`.

    >>> task = BinaryTask(positive="pMCI", negative="sMCI")
    >>> str(task), task.get_label("pMCI"), task.get_label("AD")
    ('pMCI against sMCI', 1, None)
    >>> task.output_names["probability"], BinaryTask().output_names["Probability"]
    ('probability_pmci', 'ProbabilityAD')
    """

    kind = "binary"

    positive: str = "AD"
    negative: str = "CN"
    column: str | None = None
    positive_labels: tuple[str, ...] = ()
    negative_labels: tuple[str, ...] = ()
    quantity: str | None = None
    unit: None = None
    """Stored, and so part of the cache key of every prediction."""

    def __str__(self) -> str:
        return f"{self.positive} against {self.negative}"

    @property
    def classes(self) -> tuple[str, str]:
        return self.negative, self.positive

    @property
    def contrast(self) -> "BinaryTask":
        return self

    @property
    def requested_labels(self) -> dict[str, tuple[str, ...]]:
        return {self.positive: self.positive_labels, self.negative: self.negative_labels}

    @property
    def output_names(self) -> dict[str, str]:
        negative, positive = (to_alphanumeric(name).lower() for name in self.classes)
        return super().output_names | {
            "probability": f"probability_{positive}",
            "n_positive": f"n_{positive}",
            "n_negative": f"n_{negative}",
        }

    def read_outputs(self, outputs: Sequence[float], threshold: float) -> Reading:
        reading = super().read_outputs(outputs, threshold)
        is_positive = (reading.probability or 0) >= threshold
        return replace(reading, prediction=self.classes[is_positive], probabilities=None)


@dataclass(frozen=True)
class MulticlassTask(ClassificationTask):
    """Three or more classes. Evidence is for `target` against the rest.

    >>> task = MulticlassTask(("CN", "MCI", "AD"))
    >>> str(task), str(task.contrast), str(task.with_target("cn").contrast)
    ('CN, MCI or AD', 'AD against CN', 'CN against AD')
    >>> task.read_outputs([0, 2, 1], 0.5).prediction
    'MCI'
    """

    kind = "multiclass"

    classes: tuple[str, ...] = ()
    column: str | None = None
    labels: tuple[tuple[str, ...], ...] = ()
    """The column's values for each class, if any were given."""
    target: str | None = None
    """The class that the maps explain; None for the last."""

    def __post_init__(self) -> None:
        if not 3 <= len(self.classes) <= MAX_CLASS_COUNT:
            raise UsageError(
                f"There can be 2 to {MAX_CLASS_COUNT} classes; got {len(self.classes)}. For a "
                "quantity, use --target-column."
            )
        super().__post_init__()
        if self.target not in (None, *self.classes):
            raise UsageError(
                f"--target-class is one of {join_names(self.classes, 'and')}; got {self.target!r}."
            )

    def __str__(self) -> str:
        return join_names(self.classes, "or")

    @property
    def positive(self) -> str:
        return self.target or self.classes[-1]

    @property
    def negative(self) -> str:
        return "the other classes"

    @property
    def contrast(self) -> BinaryTask:
        return BinaryTask(self.positive, self.classes[0 if self.target_index else -1])

    @property
    def requested_labels(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(self.classes, ()) | dict(zip(self.classes, self.labels, strict=False))

    def get_score_columns(self, baseline: str | None = None) -> list[str]:
        return [get_class_column(name, baseline or self.score_column) for name in self.classes]

    def with_target(self, name: str | None) -> Self:
        spellings = {class_name.casefold(): class_name for class_name in self.classes}
        target = name and spellings.get(name.casefold(), name)
        return replace(self, target=None if target == self.classes[-1] else target)


@dataclass(frozen=True)
class RegressionTask(Task):
    """A quantity, such as age or a test score. Evidence is in its unit."""

    kind = "regression"
    score_column = "score"

    quantity: str = "value"
    unit: str = field(default="units", compare=False)
    column: str | None = None
    covariate: str | None = None

    def __post_init__(self) -> None:
        if not (self.quantity.isprintable() and self.unit.isprintable()):
            raise UsageError(
                f"The quantity and its unit must be printable; got {self.quantity!r} and "
                f"{self.unit!r}."
            )

    def __str__(self) -> str:
        return self.quantity

    @property
    def classes(self) -> tuple[()]:
        return ()

    @property
    def positive(self) -> str:
        return f"a higher {self.quantity}"

    @property
    def negative(self) -> str:
        return f"a lower {self.quantity}"

    @property
    def contrast(self) -> None:
        return None

    @property
    def output_names(self) -> dict[str, str]:
        return {}

    @property
    def input_names(self) -> dict[str, str]:
        """Format 2 first named a regression's empty class fields after "higher" and "lower"."""
        return BinaryTask("higher", "lower").input_names

    @property
    def evidence_meaning(self) -> str:
        return f"toward {self.positive}"

    def read_outputs(self, outputs: Sequence[float], threshold: float) -> Reading:
        return Reading(
            score=outputs[0],
            description=f"For research only; not a diagnosis. Score is the {self}, in {self.unit}.",
        )

    def describe_unlabelled(self, diagnosis: str | None) -> str:
        return f"It has no number for {self.column or self}."


def decode_task(expected_type: type, content: Any) -> Task:
    """Return the task that a record stores as `content`. This is a `dec_hook` of msgspec."""
    if expected_type is not Task or not isinstance(content, dict):
        raise TypeError(f"expected a task; got {content!r}")
    if content.get("unit") is not None:
        # Format 2 first had no `covariate`, and named the ages by their column.
        covariate = "age" if content.get("column") == "age" else None
        return msgspec.convert({"covariate": covariate} | content, RegressionTask)
    if "classes" in content:
        return msgspec.convert(content, MulticlassTask)
    return msgspec.convert(content, BinaryTask)


def get_class_column(name: str, prefix: str = "probability") -> str:
    """Return the table column that holds the probability of the class `name`.

    >>> get_class_column("MCI")
    'probability_mci'
    """
    return f"{prefix}_{to_alphanumeric(name).lower()}"


def join_names(names: Sequence[str], conjunction: str) -> str:
    """Return `names` as a phrase, with `conjunction` before the last one."""
    return f" {conjunction} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def to_alphanumeric(name: str) -> str:
    """Return `name` as letters and digits only, for use in a key or a BIDS file name.

    >>> tuple(map(to_alphanumeric, ["amyloid+", "amyloid-", "early-onset AD"]))
    ('amyloidpos', 'amyloidneg', 'earlyonsetAD')
    """
    return re.sub(r"[\W_]", "", re.sub(r"-$", "neg", name.replace("+", "pos")))


def _is_valid_name(name: str) -> bool:
    return len(name) <= MAX_NAME_LENGTH and name.isprintable()


def _compute_softmax(logits: Sequence[float]) -> list[float]:
    exponentials = [math.exp(logit - max(logits)) for logit in logits]
    return [value / sum(exponentials) for value in exponentials]
