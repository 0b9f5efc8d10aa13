"""Volumes and centiles in the participant report."""

from xml.etree import ElementTree

import pandas as pd
import pytest
from factories import write_participant_html, write_prediction, write_scan, write_segmentation
from test_participant_report import extract_text

from bids_xai.files import get_sidecar_path, write_json
from bids_xai.outputs.tables import write_table

NORMAL_MM3 = 3600
ATROPHIC_MM3 = 1900


def read_first_screen(output_directory):
    return extract_text(write_participant_html(output_directory)).split("Trust a volume")[0]


@pytest.mark.parametrize(
    ("probability", "hippocampus_mm3", "expected"),
    [
        (0.1, ATROPHIC_MM3, "more like CN, but the hippocampi are small for this age (<1st"),
        (0.9, NORMAL_MM3, "more like AD, but the hippocampi are not small"),
        (0.9, ATROPHIC_MM3, None),
        (0.1, NORMAL_MM3, None),
    ],
)
def test_report_states_disagreement(tmp_path, probability, hippocampus_mm3, expected):
    files = write_scan(tmp_path)
    write_prediction(files, probability)
    write_segmentation(files, hippocampus_mm3=hippocampus_mm3)
    text = read_first_screen(tmp_path)
    position = "smaller than" if hippocampus_mm3 == ATROPHIC_MM3 else "within"
    assert f"centile: {position} the healthy range" in text
    assert ("The score and the volume disagree" in text) == bool(expected)
    assert expected is None or expected in text


def test_chart_shows_every_visit_in_order(tmp_path):
    for session, age, volume_mm3 in (("a", 70, 3300), ("b", 74, 2500)):
        files = write_scan(tmp_path, f"sub-01_ses-{session}")
        write_segmentation(files, hippocampus_mm3=volume_mm3, age=age)
    write_participant_html(tmp_path)
    chart = ElementTree.parse(tmp_path / "sub-01/figures/sub-01_ses-b_T1w_desc-centiles.svg")
    first, current = (circle.attrib for circle in chart.iterfind("{*}circle"))
    assert float(first["cx"]) < float(current["cx"])
    assert float(first["cy"]) < float(current["cy"])  # SVG's y axis points down
    assert first["fill"] == "#fff" != current["fill"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"age": None}, "No centile. The norms need the person's age"),
        ({"method": "atlas"}, "No centile. The outline is the atlas"),
        ({"hippocampus_mm3": None}, "Not measured. Left: It is misplaced."),
    ],
)
def test_report_explains_missing_centile(tmp_path, options, expected):
    write_segmentation(write_scan(tmp_path), **options)
    assert expected in read_first_screen(tmp_path)


def test_table_has_names_and_volumes_of_tsv(tmp_path):
    write_segmentation(files := write_scan(tmp_path))
    text = extract_text(write_participant_html(tmp_path))
    table = pd.read_csv(files.volumes, sep="\t").query("side == 'left'")
    assert set(table["name"]) == {"Hippocampus", "Inferior Lateral Ventricle"}
    for name, volume_mm3 in zip(table["name"], table.volume_mm3, strict=True):
        assert f"{name.capitalize()}, ml {volume_mm3 / 1000:.2f}" in text


def test_volumes_of_earlier_method_are_shown_with_warning(tmp_path):
    files = write_scan(tmp_path)
    write_segmentation(files)
    row = {"label": 99, "name": "Hippocampus", "side": "left", "volume_mm3": 3100.0}
    write_table(files.volumes, pd.DataFrame([row]))
    write_json(get_sidecar_path(files.volumes), {"volume_mm3": {"Units": "mm^3"}})
    text = extract_text(write_participant_html(tmp_path))
    assert "from an earlier method" in text
    assert "Hippocampus, ml 3.10" in text
