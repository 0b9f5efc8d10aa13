"""The task that the command's options define, alone or together with a model's own task."""

import re
from dataclasses import replace

from bids_xai.core.task import BinaryTask, MulticlassTask, RegressionTask, Task
from bids_xai.dataset.phenotype_columns import DEFAULT_COLUMNS
from bids_xai.dataset.phenotype_parsing import (
    AD_LABELS,
    CN_LABELS,
    normalise_class_name,
    normalise_code,
)
from bids_xai.dataset.tables import simplify_text
from bids_xai.errors import UsageError
from bids_xai.settings import Settings


def build_task(settings: Settings, default: Task | None = None) -> Task:
    """Build the task that the options define.

    Args:
        settings: The options that name the columns, the labels and the classes.
        default: The task of the model to evaluate, which supplies what the options do not.

    Returns:
        The task, with its column, labels and class names.

    Raises:
        UsageError: If the options ask for what the model of `default` does not predict.
    """
    if isinstance(default, RegressionTask) and not settings.classes:
        column = settings.target_column or settings.diagnosis_column or default.column
        return replace(default, column=column, covariate=find_covariate(column, settings))
    task = _build_requested_task(settings, default)
    if default is None:
        return task
    if isinstance(task, BinaryTask) and default.contrast:
        return task  # Any classifier's score can be tested on two classes.
    if list(map(normalise_class_name, task.classes)) != list(
        map(normalise_class_name, default.classes)
    ):
        option = "--target-column" if settings.target_column else "--classes"
        raise UsageError(
            f"{option} asks for {task}, but the model predicts {default}. Leave out {option} to "
            "evaluate the model, or give it to --fine-tune to adapt it."
        )
    assert isinstance(task, MulticlassTask) and isinstance(default, MulticlassTask)
    return replace(task, classes=default.classes, target=default.target)


def find_covariate(column: str | None, settings: Settings | None = None) -> str | None:
    """Return "age" or "sex" if `column` is one from which that covariate is read."""
    name = simplify_text(column or "")
    if settings and settings.age_column and name == simplify_text(settings.age_column):
        return "age"
    return next((field for field in ("age", "sex") if name in DEFAULT_COLUMNS[field]), None)


def _build_requested_task(settings: Settings, default: Task | None) -> Task:
    if column := settings.target_column:
        covariate = find_covariate(column, settings)
        if covariate == "age":
            return RegressionTask("age", "years", column, covariate)
        return RegressionTask(column, column=column, covariate=covariate)
    if settings.classes:
        return _parse_classes(settings, default)
    names_two_classes = settings.ad_labels or settings.cn_labels or settings.class_names
    if isinstance(default, MulticlassTask) and not names_two_classes:
        return replace(default, column=settings.diagnosis_column or default.column)
    contrast = default.contrast if default else None
    return _build_binary_task(settings, contrast or BinaryTask())


def _parse_classes(settings: Settings, default: Task | None) -> Task:
    """Return the task of `--classes`, each of which is NAME or NAME=VALUE,VALUE."""
    # An equals sign after a comparison is part of the name, as in ">=80".
    parts = [[*re.split(r"(?<=[^<>])=", text, maxsplit=1), ""] for text in settings.classes]
    names = tuple(part[0].strip() for part in parts)
    labels = tuple(tuple(filter(None, map(str.strip, part[1].split(",")))) for part in parts)
    column = settings.diagnosis_column or (default.column if default else None)
    task: Task
    if len(names) == 2:
        task = BinaryTask(names[1], names[0], column, labels[1], labels[0])
    else:
        task = MulticlassTask(names, column, labels if any(labels) else ())
    return task if default else task.with_target(settings.target_class)


def _build_binary_task(settings: Settings, default: BinaryTask) -> BinaryTask:
    """Return the task of `--ad-labels`, `--cn-labels` and `--class-names`.

    Labels such as pMCI become the name of their class. Numeric codes, and labels that include a
    default label of AD or CN, do not change the name.
    """
    for label in set(map(normalise_code, settings.ad_labels)) & set(
        map(normalise_code, settings.cn_labels)
    ):
        raise UsageError(f"The label {label!r} is given for both --ad-labels and --cn-labels.")
    positive, negative = settings.class_names or (
        _derive_class_name(settings.ad_labels, default.positive, default_labels=AD_LABELS),
        _derive_class_name(settings.cn_labels, default.negative, default_labels=CN_LABELS),
    )
    # The AD and CN labels of a model's training cohort do not apply to another dataset.
    base_task = BinaryTask() if default.is_default else default
    return BinaryTask(
        positive,
        negative,
        column=settings.diagnosis_column or base_task.column,
        positive_labels=settings.ad_labels or base_task.positive_labels,
        negative_labels=settings.cn_labels or base_task.negative_labels,
    )


def _derive_class_name(
    labels: tuple[str, ...], default: str, *, default_labels: tuple[str, ...]
) -> str:
    if all(re.fullmatch(r"[-+]?[\d.,]+", label) for label in labels):
        return default
    return (
        default_labels[0]
        if set(map(normalise_code, labels)) & set(map(normalise_code, default_labels))
        else " or ".join(labels)
    )
