"""The order, units and rules of a participant's region tables."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from factories import (
    CUBE,
    make_region_table,
    write_map,
    write_participant_html,
    write_prediction,
    write_scan,
)
from test_participant_report import extract_text

from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.regions import build_region_table


@pytest.fixture
def scan(tmp_path):
    files = write_scan(tmp_path)
    write_prediction(files)
    return files


def read_first_table(report_html):
    """Return the text of the first region table, as a list of cells for each column heading."""
    table = re.search(r'<table class="regions">.*?</table>', report_html, re.DOTALL)[0]
    headings, *rows = (
        map(extract_text, re.findall(r"<t[hd]\b.*?</t[hd]>", row, re.DOTALL))
        for row in table.split("</tr>")[:-1]
    )
    return dict(zip(headings, map(list, zip(*rows, strict=True)), strict=True))


def test_table_shows_explained_fraction_that_ranks_it(tmp_path, scan):
    """A large region with a mean of 1 precedes a small one with a mean of 2."""
    labels = np.zeros(CUBE.shape, int)
    labels[:9, :10, :10] = 1
    labels[20, :5, :5] = 2
    values = torch.from_numpy(labels).float()
    regions = pd.DataFrame(
        {"label": [2, 1], "name": ["Amygdala", "Thalamus"], "side": "left", "volume_mm3": 1.0}
    )
    heatmap = Heatmap(values, torch.ones(CUBE.shape, dtype=torch.bool))
    table = build_region_table(heatmap, CUBE.affine, atlas_on_grid=labels, regions=regions)
    write_map(scan, "integrated-gradients", values=values.numpy(), table=table)
    report_html = write_participant_html(tmp_path)
    columns = read_first_table(report_html)
    assert columns["Mean evidence"] == ["+1", "+2"]
    assert columns["Explained"] == ["90%", "10%"]  # 900 * 1**2 and 25 * 2**2
    assert "ranked by “Explained”" in extract_text(report_html)


@pytest.mark.parametrize("explainer", ["swap", "refined-swap", "region-swap", "occlusion"])
def test_table_without_explained_fraction_is_ranked_by_log_odds(tmp_path, scan, explainer):
    rows = [
        make_region_table(name, evidence=evidence, clear=clear).head(1)
        for name, evidence, clear in (
            ("Thalamus", 0.25, True),
            ("Putamen", 0.75, False),
            ("Amygdala", -0.5, True),
        )
    ]
    write_map(scan, explainer, table=pd.concat(rows))
    report_html = write_participant_html(tmp_path)
    columns = read_first_table(report_html)
    estimates = columns["Evidence" if explainer == "region-swap" else "Mean evidence"]
    assert estimates == ["\N{MINUS SIGN}4", "+2", "+6"]
    assert columns["Stands out"] == ["Yes", "Yes", "No"]
    text = extract_text(report_html)
    assert re.search("Units: [^;]*log-odds", text)
    assert "ranked by the size of their evidence" in text
    has_references = explainer != "occlusion"
    assert ("its 95% interval excludes zero" in text) == has_references
    if has_references:  # t(0.975, 4) * 0.1 = 0.28
        assert columns["95% interval"][1:] == ["+1.7 to +2.3", "+5.7 to +6.3"]
