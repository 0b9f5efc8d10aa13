"""Custom class names are preserved from participants.tsv to the reports."""

import re
import shutil

import pytest
import studies
from studies import MODEL, SPACE, TRAIN, read_json, read_tsv, run_cli

from bids_xai.core.task import BinaryTask
from bids_xai.dataset.task_options import build_task
from bids_xai.settings import Settings

LABEL_OPTIONS = ("--diagnosis-column", "course", "--ad-labels", "pMCI", "--cn-labels", "sMCI")


def relabel_participants(bids_dir):
    participants = read_tsv(bids_dir / "participants.tsv")
    course = participants.diagnosis.replace({"AD": "pMCI", "CN": "sMCI"})
    studies.write_participants(bids_dir, participants.assign(course=course, diagnosis="MCI"))


def read_report_words(report_path):
    text = re.sub(r"<(script|style).*?</\1>|<[^>]+>", " ", report_path.read_text(), flags=re.DOTALL)
    return set(re.findall(r"\w+", text))


def test_shared_model_keeps_class_names(study, external_dataset, tmp_path):
    bids_dir, output_dir = study
    relabel_participants(bids_dir)
    assert (
        run_cli(bids_dir, output_dir, "group", *TRAIN, *LABEL_OPTIONS) == 0
    )  # only the names change: no --overwrite
    metrics = read_json(output_dir / f"group/model-{MODEL}_metrics.json")
    assert metrics["n_pmci"] + metrics["n_smci"] == metrics["n_people"] and "n_ad" not in metrics
    assert (output_dir / f"group/model-{MODEL}_space-{SPACE}_desc-swappMCI_heatmap.nii.gz").exists()

    for name in ("models", "references"):
        shutil.copytree(output_dir / name, tmp_path / "received" / name)
    relabel_participants(external_dataset)
    other_output_dir = tmp_path / "other"
    model_options = ("--model", tmp_path / "received/models")
    assert (
        run_cli(external_dataset, other_output_dir, "group", *model_options, "--quality-scans", 0)
        == 0
    )
    assert run_cli(external_dataset, other_output_dir, "participant", *model_options) == 0
    table = read_tsv(other_output_dir / f"group/model-{MODEL}_predictions.tsv")
    assert list(table.diagnosis) == ["pMCI", "sMCI"] and set(table.split) == {"test"}
    prediction = studies.read_prediction(other_output_dir, "01")
    assert prediction["Prediction"] == "pMCI"
    assert prediction["ProbabilitypMCI"] == pytest.approx(table.probability_pmci[0])
    for report_path in (
        output_dir / "group.html",
        output_dir / "sub-01.html",
        other_output_dir / "group.html",
        other_output_dir / "sub-01.html",
    ):
        assert read_report_words(report_path) & {"AD", "CN", "pMCI", "sMCI"} == {"pMCI", "sMCI"}, (
            report_path
        )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "AD against CN"),
        ({"ad_labels": ("1", "2"), "cn_labels": ("0.0",)}, "AD against CN"),
        ({"ad_labels": ("dementia", "LBD"), "cn_labels": ("Control",)}, "AD against CN"),
        ({"ad_labels": ("EMCI", "LMCI")}, "EMCI or LMCI against CN"),
        ({"ad_labels": ("case",), "class_names": ("AD", "CN")}, "AD against CN"),
    ],
)
def test_class_names_are_derived_from_labels(tmp_path, options, expected):
    settings = Settings(bids_dir=tmp_path, output_dir=tmp_path, analysis_level="group", **options)
    assert str(build_task(settings)) == expected


def test_label_codes_of_training_cohort_are_not_inherited(tmp_path):
    settings = Settings(bids_dir=tmp_path, output_dir=tmp_path, analysis_level="group")
    training_task = BinaryTask(column="cdr", positive_labels=("1",), negative_labels=("0",))
    assert build_task(settings, training_task) == BinaryTask()
