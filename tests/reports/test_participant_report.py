"""The content of the participant report, for each kind of result."""

import base64
import html
import io
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from factories import (
    BRAIN,
    SPACE,
    make_region_table,
    make_single_patch_map,
    make_sphere_mask,
    write_map,
    write_participant_html,
    write_prediction,
    write_scan,
)
from PIL import Image

from bids_xai.explain.headline import rank_by_z_score, select_headline_labels
from bids_xai.models.card import ScoreHistogram
from bids_xai.outputs.records import Visit


def extract_text(report_html):
    """Return the visible text of `report_html`, with normalised whitespace."""
    body = re.sub(r"<(script|style).*?</\1>", "", report_html, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", body)).split())


@pytest.fixture
def scan(tmp_path):
    return write_scan(tmp_path)


def test_summary_shows_score_region_and_qc_result(tmp_path, scan):
    write_prediction(scan)
    write_map(scan)
    write_map(scan, "occlusion")
    report_html = write_participant_html(tmp_path)
    summary = extract_text(report_html).split("Explore the evidence")[0]
    for expected in ("0.91", "Left hippocampus", "check passed", "not a diagnosis", "12 CN"):
        assert expected in summary
    assert "Simulated" not in summary and "trained on this person" not in summary
    assert report_html.count("Sagittal slice: Swap Test") == 10
    assert "Coronal slice: Occlusion" in report_html
    assert "Right cuneus (0% seen)" in extract_text(report_html)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"simulated": True}, "Simulated model."),
        ({"split": "train"}, "trained on this person"),
        ({"split": "validation"}, "trained on this person"),
        ({"split": "unknown"}, "could not be checked"),
        ({"flags": {"age": "The age is far off."}}, "The age is far off."),
        ({"test_scores": None}, "too few people"),
        ({"probability": 1.0}, ">0.99"),
        ({"probability": 0.52}, "close to the threshold"),
        ({"age": None, "sex": None, "covariates": []}, "not this person"),
    ],
)
def test_report_states_score_limitations(tmp_path, scan, changes, expected):
    write_prediction(scan, **changes)
    assert expected in extract_text(write_participant_html(tmp_path, draw_figures=False))


def test_report_shows_pooled_test_scores(tmp_path, scan):
    pooled = ScoreHistogram(people=11, auc=0.7, edges=[0, 0.5, 1], counts={"all": [5, 6]})
    write_prediction(scan, test_scores=pooled)
    assert "11 people" in extract_text(write_participant_html(tmp_path, draw_figures=False))


def test_nonsignificant_region_is_not_a_finding(tmp_path, scan):
    write_prediction(scan)
    write_map(scan, table=make_region_table(clear=False))
    write_map(scan, "occlusion")
    summary, details = extract_text(write_participant_html(tmp_path)).split("Explore the evidence")
    assert "No region stands out" in summary and "hippocampus" not in summary
    assert "Drawn pale, as the first method finds nothing" in details


def write_normed_map(scan, z_scores, *, norm_age):
    """Write a map whose left horn, right horn and left fusiform cortex have these `z_scores`."""
    table = pd.concat([make_region_table().head(1)] * 3, ignore_index=True).assign(
        label=[56, 5, 75],
        name=["Inferior Lateral Ventricle"] * 2 + ["Fusiform"],
        side=["left", "right", "left"],
        total_log_odds=0.5,
    )
    table = rank_by_z_score(table, dict(zip(table.label, z_scores, strict=True)))
    labels = select_headline_labels(table, positive=True)
    write_map(scan, table=table, norm_age=norm_age, headline_regions=labels)


def test_headline_and_table_show_same_z_scores(tmp_path, scan):
    write_prediction(scan)
    write_normed_map(scan, [2.5, 8.0, 4.0], norm_age=71.0)
    summary, details = extract_text(write_participant_html(tmp_path)).split("Explore the evidence")
    assert "healthy people aged 71" in summary and "1 more region stands out" in summary
    assert re.findall(r"(\w+) inferior lateral ventricle z = ([\d.]+)", summary) == [
        ("Left", "2.50"),
        ("Right", "8.00"),
    ]
    assert "fusiform" not in summary and "is assumed" not in summary
    assert re.findall(r"(\d\.\d\d) Yes", details) == ["8.00", "4.00", "2.50"]


def test_empty_headline_states_assumed_age(tmp_path, scan):
    write_prediction(scan, age=None)
    write_normed_map(scan, [1.0, 2.9, 0.0], norm_age=70.0)
    text = extract_text(write_participant_html(tmp_path))
    assert "No region stands out" in text and "z = 3 against healthy people aged 70" in text
    assert "The age is not known, so 70 is assumed" in text


def test_opposing_evidence_is_listed_separately(tmp_path, scan):
    write_prediction(scan, 0.1)
    write_map(scan, reference_class="AD")
    text = extract_text(write_participant_html(tmp_path))
    assert "No region stands out toward CN" in text
    assert "the other way: Left hippocampus" in text


def test_peak_without_atlas_has_side_and_coordinates(tmp_path, scan):
    write_prediction(scan)
    write_map(scan, "integrated-gradients", table=make_region_table(None))
    text = extract_text(write_participant_html(tmp_path)).replace("\N{MINUS SIGN}", "-")
    assert "Left side, at (-21, -19, -17)" in text
    assert "no measure of uncertainty" in text


def test_report_renders_all_zero_map(tmp_path, scan):
    write_prediction(scan)
    write_map(
        scan, values=np.zeros((50, 50, 50), np.float32), table=make_region_table(None).head(0)
    )
    assert "The map is flat" in extract_text(write_participant_html(tmp_path))


def test_report_gives_reason_for_missing_score(tmp_path):
    write_scan(tmp_path, "sub-01_run-1")
    write_scan(tmp_path, "sub-01_run-2", status="fail", reason="It is a knee.")
    write_scan(tmp_path, "sub-01_run-3", status="error", reason="/home/me/x_T1w.nii: cut short.")
    write_scan(tmp_path, "sub-01", "dwi", status="skipped", reason="Only b=0.")
    report_html = write_participant_html(tmp_path)
    for expected in ("Not classified", "It is a knee.", "x_T1w.nii: cut short.", "Only b=0."):
        assert expected in extract_text(report_html)
    assert "/home/me" not in report_html
    assert report_html.count("slice: the brain mask") == 12


@pytest.mark.parametrize(
    ("days", "order", "is_ordered"),
    [
        ({"post": 900, "pre": 0, "mid": 100}, ["pre", "mid", "post"], True),
        ({"10": None, "2": None, "x": None}, ["2", "10", "x"], False),
    ],
)
def test_visits_are_chronological_and_share_colour_scale(tmp_path, days, order, is_ordered):
    visits = {}
    for session, day in days.items():
        write_prediction(files := write_scan(tmp_path, f"sub-01_ses-{session}"))
        write_map(files, values=make_single_patch_map(0.2 * (1 + order.index(session))))
        rank = order.index(session) if is_ordered else None
        visits[files.stem] = Visit(modality="T1w", days=day, rank=rank)
    report_html = write_participant_html(tmp_path, visits=visits)
    assert re.findall(r'class="scan" id="sub-01_ses-(\w+)_T1w', report_html) == order
    assert set(re.findall(r"<span>(\+[\d.]+)<br>toward AD", report_html)) == {"+0.6", "+4.8"}
    assert all(f"Evidence by region: Swap Test · ses-{session}" in report_html for session in order)
    assert ("the points are not joined" in report_html) != is_ordered
    chart = (tmp_path / "sub-01/figures/sub-01_desc-score.svg").read_text()
    marker_positions = [
        float(x) for x in re.findall(r'<use [^>]* x="([\d.]+)"[^>]*fill: #0b5fa5', chart)[:3]
    ]
    fraction = (marker_positions[1] - marker_positions[0]) / (
        marker_positions[2] - marker_positions[0]
    )
    assert fraction == pytest.approx(1 / 9 if is_ordered else 1 / 2, abs=0.01)


@pytest.mark.parametrize("explainer", ["occlusion", "gradcam"])
def test_summary_names_no_region_without_swap_test(tmp_path, scan, explainer):
    write_prediction(scan)
    write_map(scan, explainer)
    summary, details = extract_text(write_participant_html(tmp_path)).split("Explore the evidence")
    assert "wrong side" in summary and "hippocampus" not in summary.lower()
    assert ("Left hippocampus" in details) == (explainer == "occlusion")
    assert ("Hippocampus, side unknown" in details) == (explainer == "gradcam")


def test_report_states_disagreement_between_explainers(tmp_path, scan):
    write_prediction(scan)
    write_map(scan)
    write_map(scan, "occlusion", table=make_region_table().assign(side="right", peak_x=21))
    assert "The methods disagree: Occlusion points elsewhere" in extract_text(
        write_participant_html(tmp_path)
    )


def test_region_row_shows_tested_interval(tmp_path, scan):
    write_prediction(scan)
    write_map(scan)
    assert "Left hippocampus +2 +1.7 to +2.3 Yes" in extract_text(write_participant_html(tmp_path))


def test_figures_have_labelled_svg_files_and_checks_show_limits(tmp_path, scan):
    write_prediction(scan)
    write_map(scan)
    report_html = write_participant_html(tmp_path)
    links = re.findall(r'class="file" href="([^"]+)"', report_html)
    assert len(links) == report_html.count('class="film') - 1 == 4  # the viewer has none
    for link in links:
        texts = ElementTree.parse(tmp_path / link).findall(".//{*}text")
        assert {"L", "R"} <= {element.text for element in texts} or "sagittal" in link
        assert ("toward AD" in (tmp_path / link).read_text()) == ("net" in link)
    for expected in ("(Dice) 0.95 at least 0.85", "on 2027-01-04", "deepbet (Fisch"):
        assert expected in extract_text(report_html)


def test_multimodal_longitudinal_report_is_reproducible(tmp_path):
    output_directory = tmp_path / "first"
    for stem, modality, probability in (
        ("sub-01_ses-1", "T1w", 0.31),
        ("sub-01_ses-2", "T1w", 0.62),
        ("sub-01_ses-2", "dwi", 0.83),
    ):
        files = write_scan(output_directory, stem, modality)
        write_prediction(files, probability, model=modality)
    write_map(files, model="dwi")
    report_html = write_participant_html(output_directory)
    overview = extract_text(report_html).split("The score over sessions")[0]
    assert all(score in overview for score in ("0.31", "0.62", "0.83"))
    assert "3.4 mm at most" in extract_text(report_html)
    assert (
        write_participant_html(shutil.copytree(output_directory, tmp_path / "second"))
        == report_html
    )


def test_darker_network_input_leaves_no_square_in_registration_figure(tmp_path):
    files = write_scan(tmp_path, head=np.full(BRAIN.shape, 0.9))  # the input cube has 0.7
    assert files.get_input_path(SPACE).exists()
    registration = write_participant_html(tmp_path).split("Only a thin rim")[1]
    for source in re.findall(r'image/webp;base64,([^"]+)', registration):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(source))).convert("RGB"), int)
        interior = pixels[20:-20, 20:-20]
        grey_levels = interior[np.ptp(interior, axis=-1) < 3][:, 0]  # without the contours
        assert np.ptp(np.percentile(grey_levels, [5, 95])) < 8
    assert registration.count("<img") == 6


def test_viewer_data_excludes_face(tmp_path):
    """The face is excluded even if skull stripping kept the whole head."""
    files = write_scan(tmp_path, head=np.ones(BRAIN.shape))
    write_prediction(files)
    write_map(files)
    packed = re.search(
        r'"anatomy": \[\{.*?"source": "[^,]+,([^"]+)"', write_participant_html(tmp_path)
    )[1]
    mosaic = np.asarray(Image.open(io.BytesIO(base64.b64decode(packed))).convert("L"))
    x, y, _ = BRAIN.shape
    voxels = mosaic.reshape(-1, y, 10, x).swapaxes(1, 2).reshape(-1, y, x).T
    face = voxels[:, -20:, :14]  # anterior to y = 38 and below z = -46
    assert face.max() < 20 < voxels[make_sphere_mask(26)].min()


def test_report_imports_neither_matplotlib_nor_torch(tmp_path, scan):
    write_prediction(scan)
    assert "Participant level adds the maps" in extract_text(
        write_participant_html(tmp_path, draw_figures=False)
    )
    write_map(scan)
    program = """
import pathlib, sys
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.records import ReportInfo
from bids_xai.reports.participant_report import build_participant_report
for draw_figures in (False, True):
    output_directory = pathlib.Path(sys.argv[1])
    info = ReportInfo(messages=[], figures=draw_figures)
    inventory = Inventory(output_directory, output_directory / "raw")
    build_participant_report(inventory.collect_results("sub-01"), info)
    print(sorted({"matplotlib", "nilearn", "torch"} & set(sys.modules)))
"""
    stdout = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert stdout.splitlines() == ["[]", "[]"]


def test_report_states_limitations_of_published_model(tmp_path, scan):
    published_fields = {
        "score": 0.4,
        "fold_scores": [0.2, 0.3, 0.4, 0.5, 0.6],
        "published": "qiu2022",
    }
    write_prediction(scan, 0.08, split="unknown", **published_fields)
    write_map(scan, reference_kind="healthy", reference_credit="IXI, CC BY-SA 3.0")
    text = extract_text(write_participant_html(tmp_path))
    for expected in (
        "0.40",
        "from 0.20 to 0.60",
        "MCI",
        "not specific to Alzheimer",
        "from their own preprocessing",
        "has not been validated on patients",
        "no patient\N{RIGHT SINGLE QUOTATION MARK}s brain can ship",
        "CC BY-SA 3.0",
        "Against healthy heads, evidence toward AD lies in or near: Left hippocampus",
    ):
        assert expected in text
