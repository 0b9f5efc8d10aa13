"""`--classes`, `--target-column` and `--target-class`, from the options to each scan's label."""

import msgspec
import pytest

from bids_xai.cli.arguments import build_settings
from bids_xai.cli.parser import build_parser
from bids_xai.core.task import BinaryTask, MulticlassTask, RegressionTask, Task, decode_task
from bids_xai.dataset.task_options import build_task
from bids_xai.errors import BadDataError, UsageError
from bids_xai.files import to_builtins

THREE_CLASSES = MulticlassTask(("CN", "MCI", "AD"))
AGE = RegressionTask("age", "years", "age", "age")


def parse_task(dataset, options, default=None):
    arguments = [str(dataset.root), str(dataset.root.with_name("out")), "group", *options.split()]
    return build_task(build_settings(vars(build_parser().parse_args(arguments))), default)


def write_visits(dataset, column, cells):
    labels = [f"{index:02d}" for index in range(len(cells))]
    rows = [("session_id", column), *zip(labels, cells, strict=True)]
    return dataset.add_sessions(*labels).write_files({"sub-01/sub-01_sessions.tsv": rows})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--classes CN MCI AD", THREE_CLASSES),
        ("--classes CN,MCI,AD", THREE_CLASSES),
        ("--classes CN, MCI, AD --target-class mci", THREE_CLASSES.with_target("MCI")),
        ("--classes CN AD", BinaryTask()),
        ("--classes <50 50-64 >=65", MulticlassTask(("<50", "50-64", ">=65"))),
        ("--target-column age", AGE),
        ("--target-column Age_at_scan", RegressionTask("age", "years", "Age_at_scan", "age")),
        ("--target-column yrs --age-column YRS", RegressionTask("age", "years", "yrs", "age")),
        ("--target-column mmse", RegressionTask("mmse", column="mmse")),
    ],
)
def test_options_define_a_task_that_survives_storage(dataset, options, expected):
    task = parse_task(dataset, options)
    assert task == expected == msgspec.convert(to_builtins(task), Task, dec_hook=decode_task)


@pytest.mark.parametrize(
    ("options", "default", "message"),
    [
        ("--classes AD", None, "2 to 12 classes; got 1"),
        ("--classes CN cn AD", None, "must differ"),
        ("--classes CN MCI AD --target-class FTD", None, "one of CN, MCI and AD"),
        ("--classes CN MCI AD --target-column age", None, "only one of"),
        ("--classes CN MCI AD", BinaryTask(), "the model predicts AD against CN"),
        ("--target-column age", THREE_CLASSES, "give it to --fine-tune"),
        ("--classes CN AD", AGE, "the model predicts age"),
    ],
)
def test_contradictory_options_are_refused(dataset, options, default, message):
    with pytest.raises(UsageError, match=message):
        parse_task(dataset, options, default)


def test_model_of_three_classes_supplies_its_task_or_is_tested_on_two(dataset):
    assert parse_task(dataset, "", THREE_CLASSES) == THREE_CLASSES
    assert str(parse_task(dataset, "--cn-labels CN SMC", THREE_CLASSES)) == "AD against CN"


def test_regression_task_of_format_2_is_decoded():
    stored = {"positive": "higher", "negative": "lower", "column": "age", "positive_labels": []}
    task = decode_task(Task, stored | {"quantity": "brain age", "unit": "years"})
    assert task == RegressionTask("brain age", "years", "age", "age") and task.unit == "years"


@pytest.mark.parametrize(
    ("classes", "cells", "expected"),
    [
        ("CN MCI AD", ["control", "EMCI", "mci", "Dementia", "SMC"], [0, 1, 1, 2, None]),
        ("CN EMCI MCI AD", ["CN", "EMCI", "LMCI", "AD"], [0, 1, 2, 3]),
        ("0 0.5 1", ["0.0", "0,5", "1", "2"], [0, 1, 2, None]),
        ("CN=1 MCI=2,3 AD=4", ["1", "3", "2.0", "4", "AD"], [0, 1, 1, 2, None]),
    ],
)
def test_cells_are_labelled_with_their_class_index(dataset, classes, cells, expected):
    write_visits(dataset, "diagnosis", cells)
    assert dataset.read_phenotypes("label", classes=tuple(classes.split())) == expected


def test_target_column_gives_numbers_and_leaves_text_unlabelled(dataset):
    write_visits(dataset, "MMSE", ["29", "22,5", "n/a", "refused"])
    assert dataset.read_phenotypes("value", target_column="mmse") == [29, 22.5, None, None]
    with pytest.raises(UsageError, match=r"no table .* has that column.*MMSE"):
        dataset.read_phenotypes("value", target_column="moca")


@pytest.mark.parametrize("code", ["-4", "-1", "99"])
def test_missing_value_code_is_not_trained_on(dataset, code):
    write_visits(dataset, "mmse", ["30", "24", "3", code])
    with pytest.raises(BadDataError, match=f"line 5: mmse is {code}, .* Write n/a"):
        dataset.read_phenotypes("value", target_column="mmse")


def test_comma_is_decimal_unless_the_column_suggests_thousands(dataset):
    write_visits(dataset, "volume", ["1,234", "0,987"])
    assert dataset.read_phenotypes("value", target_column="volume") == [1.234, 0.987]
    write_visits(dataset, "volume", ["1,234", "987"])
    with pytest.raises(BadDataError, match="line 2: volume is 1,234, and its comma"):
        dataset.read_phenotypes("value", target_column="volume")
