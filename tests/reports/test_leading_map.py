"""Which map leads a report with several explainers, and what its colour bar says."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from factories import (
    CUBE,
    make_region_table,
    make_single_patch_map,
    write_map,
    write_participant_html,
    write_prediction,
    write_scan,
)
from PIL import Image
from test_participant_report import extract_text

MINUS = "\N{MINUS SIGN}"
NOT_STRETCHED = "The colours are not stretched"
PUBLISHED_FIELDS = {"reference_kind": "healthy", "reference_credit": "", "healthy_log_odds": 0.15}


@pytest.fixture
def scan(tmp_path):
    files = write_scan(tmp_path)
    write_prediction(files)
    return files


def make_distant_table(name):
    """Return a table whose finding peaks 50 mm from that of `make_region_table`."""
    return make_region_table(name).assign(peak_z=33)


def make_refined_values(sign=1):
    """Return a patch of 0.15, or 1.2 in log-odds, with a spike of 5.7 in one corner."""
    values = make_single_patch_map(0.15)
    values[10, 20, 10] = 5.7
    return sign * values


def extract_summary_figure(report_html):
    return re.search(r'<figure class="film glance">.*?</figure>', report_html, re.DOTALL)[0]


def test_refined_map_leads_text_and_table(tmp_path, scan):
    write_map(scan, "swap", table=make_region_table("Putamen"))
    write_map(scan, "region-swap", table=make_distant_table("Lateral Ventricle"))
    write_map(scan, "refined-swap")
    text = extract_text(write_participant_html(tmp_path))
    assert "in or near: Left hippocampus" in text
    assert "Refined Swap Test, which splits" in text
    assert "Evidence by region: Refined Swap Test" in text
    assert "The methods disagree: Region Swap Test points elsewhere" in text


def test_region_map_leads_without_refined_map_and_is_not_compared_with_itself(tmp_path, scan):
    write_map(scan, "swap")
    write_map(scan, "region-swap", table=make_distant_table("Lateral Ventricle"))
    text = extract_text(write_participant_html(tmp_path))
    assert "in or near: Left lateral ventricle" in text
    assert "The methods disagree: Swap Test points elsewhere" in text


@pytest.mark.parametrize(
    "table",
    [
        make_distant_table("Hippocampus"),
        make_region_table("Amygdala"),
        pd.concat([make_distant_table("Lateral Ventricle"), make_region_table()]),
        make_distant_table("Lateral Ventricle").assign(clear=False),
    ],
    ids=["same region", "nearby peak", "second finding", "no finding"],
)
def test_methods_with_compatible_findings_do_not_disagree(tmp_path, scan, table):
    write_map(scan, "refined-swap")
    write_map(scan, "region-swap", table=table)
    assert "The methods disagree" not in write_participant_html(tmp_path)


def test_strong_refined_map_is_drawn_in_full_colour(tmp_path, scan):
    """A patch with 1.6 in log-odds is as visible as in the 20 mm map."""
    max_saturations = []
    for explainer in ("swap", "refined-swap"):
        write_map(scan, explainer, values=make_single_patch_map(0.2), **PUBLISHED_FIELDS)
        figure = extract_summary_figure(write_participant_html(tmp_path))
        content = base64.b64decode(re.search(r"image/webp;base64,([^\"]+)", figure)[1])
        pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)
        max_saturations.append((pixels[..., 0] - pixels[..., 2]).max())
    assert max_saturations[1] == pytest.approx(max_saturations[0], abs=5)
    assert max_saturations[1] > 140


@pytest.mark.parametrize(
    ("sign", "expected_ends", "expected_peak"),
    [
        (1, f"{MINUS}1.6 toward CN {{}} ≥ +1.6 toward AD", "+46"),
        (-1, f"≤ {MINUS}1.6 toward CN {{}} +1.6 toward AD", f"{MINUS}46"),
    ],
)
def test_refined_colour_bar_is_in_log_odds_and_marks_clipping(
    tmp_path, scan, sign, expected_ends, expected_peak
):
    write_map(scan, "refined-swap", values=make_refined_values(sign), **PUBLISHED_FIELDS)
    report_html = write_participant_html(tmp_path)
    units = "density of evidence: log-odds per 20 mm patch"
    assert expected_ends.format(units) in extract_text(extract_summary_figure(report_html))
    text = extract_text(report_html)
    assert f"the peak is {expected_peak}." in text and NOT_STRETCHED not in text
    assert "probability per" not in text
    assert "Left hippocampus +2 " in text  # the `log_odds` column
    svg = next(tmp_path.glob("sub-01/figures/*peak.svg")).read_text(encoding="utf-8")
    assert ("≥ +1.6" in svg, f"≤ {MINUS}1.6" in svg) == (sign > 0, sign < 0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.zeros(CUBE.shape, np.float32), NOT_STRETCHED),
        (make_single_patch_map(0.01), NOT_STRETCHED),
        (make_single_patch_map(0.3), "The scale ends at this map"),
    ],
    ids=["flat", "faint", "strong"],
)
def test_caption_says_whether_scale_ends_at_peak(tmp_path, scan, values, expected):
    write_map(scan, values=values, **PUBLISHED_FIELDS)
    text = extract_text(write_participant_html(tmp_path))
    assert expected in text and (NOT_STRETCHED in text) == (expected == NOT_STRETCHED)
    assert "≥ +" not in text and "pointed end" not in text


def test_log_odds_scale_ends_at_peak_if_probability_scale_does(tmp_path, scan):
    """The probability's limit is rounded from 0.311 to 0.32, which must not widen the other."""
    write_map(scan, values=make_single_patch_map(0.311))
    text = extract_text(write_participant_html(tmp_path))
    assert "log-odds of AD +2.5 toward AD The scale ends at this map" in text
    assert NOT_STRETCHED not in text
