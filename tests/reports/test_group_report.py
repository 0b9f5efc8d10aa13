"""The group report and the tables that it saves."""

import re
import shutil

import numpy as np
import pytest
from factories import make_scan_table, write_evaluation, write_group_html
from matplotlib.figure import Figure

from bids_xai.outputs.records import Evaluation
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import read_output_table
from bids_xai.reports import charts


def render_html(output_directory):
    """Write the group report and return its HTML with normalised whitespace."""
    return " ".join(write_group_html(output_directory).read_text(encoding="utf-8").split())


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The model's `GroupFiles` and the report's HTML, for a cohort with several flagged scans."""
    output_directory = tmp_path_factory.mktemp("study")
    scans = make_scan_table()
    unscored = {"split": None, "probability": np.nan}
    for row, changes in {
        9: {"probability": 0.45},
        11: {"probability": 0.02},
        12: {"flags": "Far from the training scans."},
        13: {"probability": 0.55},
        20: {"qc": "fail", "left_out": "/raw/sub-20_T1w.nii: it is a knee."} | unscored,
        21: {"diagnosis": "MCI", "split": "unscored", "left_out": "Only AD and CN count."},
    }.items():
        scans.loc[row, list(changes)] = list(changes.values())
    files = write_evaluation(output_directory, scans)
    return files, render_html(output_directory)


def test_inclusion_table_counts_every_scan(study):
    table = read_output_table(study[0].get_table_path("inclusion"))
    assert dict(zip(table.outcome, table.scans, strict=True)) == {
        "Included": 22,
        "Left out: diagnosis MCI": 1,
        "Left out: failed the registration or image check": 1,
    }
    assert "it is a knee" in study[1] and "/raw/" not in study[1]


def test_cohort_table_has_demographics_by_split(study):
    table = read_output_table(study[0].get_table_path("cohort")).set_index(["split", "diagnosis"])
    assert table.people.sum() == 22
    assert table.loc["train", "AD"][["age_mean", "female", "male"]].tolist() == [62, 1, 1]


def test_review_table_lists_flagged_scans_first(study):
    table = read_output_table(study[0].get_table_path("review"))
    expected = ["sub-20", "sub-12", "sub-11", "sub-09", "sub-13"]
    assert table.participant_id[table.doubtful].tolist() == expected
    assert re.findall(r'href="(sub-\d+)\.html', study[1])[:5] == expected


def test_review_table_keeps_all_flags_of_scan(tmp_path):
    scans = make_scan_table()
    scans.loc[9, ["probability", "flags", "qc"]] = 0.45, "Too young.", "fail"
    files = write_evaluation(tmp_path, scans)
    report_html = render_html(tmp_path)
    table = read_output_table(files.get_table_path("review"))
    assert table.iloc[0][["participant_id", "call", "qc"]].tolist() == ["sub-09", "wrong", "fail"]
    assert table.note[0] == "Too young. The score is close to the threshold."
    assert "1 was used all the same" in report_html and "were left out" not in report_html
    assert (
        "4 training, 0 validation and 20 test people" in report_html
        and "Gaussian noise" in report_html
    )


def test_every_table_links_to_existing_tsv(study):
    links = re.findall(r'class="tsv" href="([^"]+)"', study[1])
    assert len(links) == study[1].count("<table") == 9
    assert all((study[0].output_dir / link).is_file() for link in links)


def test_roc_legend_is_below_axes_and_inside_figure(study):
    figure = Figure(charts.LEGEND_BELOW_INCHES, layout="tight")
    axes = figure.subplots()
    charts.plot_roc_curves.__wrapped__(axes, read_record(study[0].metrics, Evaluation))
    figure.draw_without_rendering()
    legend_box = axes.get_legend().get_window_extent()
    assert legend_box.y1 < axes.xaxis.label.get_window_extent().y0
    assert all(figure.bbox.contains(*corner) for corner in legend_box.corners())


def test_report_is_identical_in_another_directory(study, tmp_path):
    assert render_html(shutil.copytree(study[0].output_dir, tmp_path / "copy")) == study[1]


def test_methods_paragraph_reflects_settings(study, tmp_path):
    write_evaluation(tmp_path, make_scan_table(), architecture="qdl", recipe="paper")
    dwi_html = render_html(tmp_path)
    for t1w_phrase in ("deepbet", "one sagittal slice in 5", "AdamW"):
        assert t1w_phrase in study[1] and t1w_phrase not in dwi_html
    for dwi_phrase in ("Golkov V, Swazinna P", "2e-05", "eddy currents"):
        assert dwi_phrase in dwi_html and dwi_phrase not in study[1]
    assert "20 mm wide and 10 mm apart" in dwi_html and "seed 7" in dwi_html


def test_training_cohort_gets_no_metrics(tmp_path):
    changes = {"external": True, "training": None, "simulated": True}
    write_evaluation(tmp_path, make_scan_table().assign(split="train"), **changes)
    report_html = render_html(tmp_path)
    for expected in ("No AUC", "the model was trained on this person", "Simulated model"):
        assert expected in report_html
    assert read_output_table(tmp_path / "group" / "model-net_review.tsv").simulated.all()


def test_report_warns_of_single_class_and_unchecked_overlap(tmp_path):
    scans = make_scan_table().query("diagnosis == 'CN'").assign(age=np.nan, sex=None, site=None)
    write_evaluation(tmp_path, scans, external=True, training=None, overlap_checked=False)
    report_html = render_html(tmp_path)
    assert "No AUC" in report_html and "could not be checked" in report_html


def test_report_warns_of_model_at_chance_level(tmp_path):
    write_evaluation(tmp_path, make_scan_table().assign(probability=np.linspace(0.3, 0.7, 24)))
    report_html = render_html(tmp_path)
    assert "Not above chance" in report_html and "drawn pale" in report_html
    assert read_output_table(tmp_path / "group/model-net_explanations.tsv").believable[0] == "no"


def test_channel_subset_model_appears_only_in_comparison(tmp_path):
    write_evaluation(tmp_path, make_scan_table(), "qdl", architecture="qdl")
    write_evaluation(
        tmp_path,
        make_scan_table(),
        "qdl4ch",
        architecture="qdl",
        channels=4,
        explanation_options=None,
    )
    write_evaluation(tmp_path, make_scan_table(), "net")
    report_html = render_html(tmp_path)
    assert "AUC against channels" in report_html and "Test AUC of each model" in report_html
    assert re.findall(r'class="model" id="(\w+)"', report_html) == ["net", "qdl"]
