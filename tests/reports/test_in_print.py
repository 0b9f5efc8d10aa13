"""The first sheet of a participant's report, printed by Chromium on A4 and on Letter."""

import pytest
from factories import (
    write_map,
    write_participant_html,
    write_prediction,
    write_scan,
    write_segmentation,
)
from pdf_assertions import read_pdf_pages

PUBLISHED_FIELDS = {
    "score": 1.24,
    "fold_scores": [1.0, 1.1, 1.2, 1.4, 1.5],
    "published": "qiu2022",
    "age_centile": 97.0,
}
FLAG = "The scan differs from those that the model was trained on, so the score may not hold. " * 2
CAVEAT = "This is not a diagnosis"
CHECKS = "the nearest to its limit is"
MAP = ("Left hippocampus", "y = \N{MINUS SIGN}19", "toward CN", "was not examined")
CENTILE_CHART = ("Both hippocampi, ml", "Bands: the 5th to 95th")
PUBLISHED_SCORE = ("1.24", "Other dementia", "not been validated on patients", "was trained on.")
TRAINED_SCORE = ("0.91", "12 CN", "risk")


def write_result(output_directory, stem="sub-01", *, has_volumes=True, **changes):
    files = write_scan(output_directory, stem)
    write_prediction(files, **changes)
    write_map(files, "refined-swap")
    if has_volumes:
        write_segmentation(files)


def write_published_result(output_directory):
    write_result(output_directory, **PUBLISHED_FIELDS)
    return (*PUBLISHED_SCORE, *CENTILE_CHART, *MAP)


def write_flagged_result(output_directory):
    flags = {"age": FLAG, "sequence": FLAG, "qc": f"{FLAG} Last flag."}
    write_result(output_directory, flags=flags, **PUBLISHED_FIELDS)
    return ("Last flag.", *PUBLISHED_SCORE, *CENTILE_CHART, *MAP)


def write_result_without_volumes(output_directory):
    write_result(output_directory, has_volumes=False, simulated=True, split="train")
    banners = ("Simulated model", "trained on this person")
    return (*banners, "no hippocampal volume", *TRAINED_SCORE, *MAP)


def write_visits(output_directory):
    write_result(output_directory, "sub-01_ses-1", probability=0.62, flags={"age": FLAG})
    write_result(output_directory, "sub-01_ses-2")
    write_scan(output_directory, "sub-01_ses-3", status="fail")
    scores = "ses-1: 0.62 (flagged); ses-2: 0.91; ses-3: no score (failed the check)."
    return ("MRI · ses-2", scores, *TRAINED_SCORE, *CENTILE_CHART, *MAP)


def write_scan_without_score(output_directory):
    write_segmentation(write_scan(output_directory))
    return ("No model has scored this scan", *CENTILE_CHART)


@pytest.mark.parametrize(
    "write_derivatives",
    [
        write_published_result,
        write_flagged_result,
        write_result_without_volumes,
        write_visits,
        write_scan_without_score,
    ],
)
def test_first_sheet_is_complete(browser, tmp_path, write_derivatives):
    expected_texts = (CAVEAT, CHECKS, *write_derivatives(tmp_path))
    write_participant_html(tmp_path)
    with browser.new_page(offline=True) as page:
        page.goto((tmp_path / "sub-01.html").as_uri())
        assert page.get_by_text(CHECKS).locator("visible=true").count() == 0
        for paper in ("A4", "Letter"):
            page.pdf(path=tmp_path / "report.pdf", format=paper, page_ranges="1")
            (first_page,) = read_pdf_pages(tmp_path / "report.pdf")
            assert [text for text in expected_texts if text not in first_page] == [], paper
