"""The reports in headless Chromium. Any console error or network request fails the test."""

import re

import numpy as np
import pytest
from factories import (
    MARKUP,
    PEAK_MM,
)
from group_pdf_assertions import assert_group_pdf_layout
from pdf_assertions import assert_pdf_content
from playwright.sync_api import expect

from bids_xai.outputs.tables import read_output_table

LAPTOP = {"width": 1366, "height": 700}
PHONE = {"width": 375, "height": 700}
FRAME_MM = {"left": -83, "top": 87, "size": 164}
"""The bounds of the coronal plane: the synthetic anatomy with a margin of 2 mm."""


@pytest.fixture
def open_report(browser, reports_directory):
    page = browser.new_page(offline=True)
    errors = []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    page.on(
        "request", lambda request: request.is_navigation_request() or errors.append(request.url)
    )

    def open_report(name, viewport=LAPTOP):
        page.set_viewport_size(viewport)
        page.goto((reports_directory / f"{name}.html").as_uri())
        if name != "group":
            if viewport == PHONE:  # the viewer starts once it is near the viewport
                page.locator("output").first.scroll_into_view_if_needed()
            expect(page.locator("output").first).to_contain_text("x =")
        return page

    yield open_report
    page.close()
    assert errors == []


def to_coronal_fractions(x_mm, z_mm):
    """Return the position in the coronal image, as fractions of its width and height."""
    offsets = x_mm - FRAME_MM["left"], FRAME_MM["top"] - z_mm
    return [offset / FRAME_MM["size"] for offset in offsets]


def click_coronal(page, x_mm, z_mm):
    canvas = page.locator("canvas").nth(1)
    box = canvas.bounding_box()
    (x_fraction, y_fraction) = to_coronal_fractions(x_mm, z_mm)
    canvas.click(position={"x": x_fraction * box["width"], "y": y_fraction * box["height"]})


def get_pixel_colour(image, x_mm, z_mm):
    script = """(image, [x, y]) => {
        const copy = new OffscreenCanvas(200, 200).getContext("2d");
        copy.drawImage(image, 0, 0, 200, 200);
        return [...copy.getImageData(200 * x, 200 * y, 1, 1).data];
    }"""
    return image.evaluate(script, to_coronal_fractions(x_mm, z_mm))


def test_viewer_updates_on_click(open_report):
    page = open_report("sub-01")
    readout = page.locator("output").first
    sagittal = page.locator("canvas").first
    expect(readout).to_contain_text("about +0.3, toward AD")
    before = sagittal.evaluate("canvas => canvas.toDataURL()")
    click_coronal(page, 21, 30)
    expect(readout).to_have_text(re.compile(r"x = 2[01], y = .19, z = 3[01]: about 0"))
    assert sagittal.evaluate("canvas => canvas.toDataURL()") != before
    click_coronal(page, -62, 0)
    expect(readout).to_contain_text("outside the field of view")
    page.locator(".regions .jump").first.click()
    expect(readout).to_contain_text("about +0.3")
    page.locator("select").select_option(label="Swap Test, log-odds")
    expect(readout).to_contain_text("about +2.4")
    expect(page.locator(".legend:visible")).to_contain_text("log-odds")


@pytest.mark.parametrize("selector", [".plane:nth-child(2) canvas", ".glance img"])
def test_left_hemisphere_evidence_is_on_side_labelled_l(open_report, selector):
    image = open_report("sub-01").locator(selector)
    x_mm = PEAK_MM[0] - 5
    z_mm = PEAK_MM[2] - 5
    left = get_pixel_colour(image, x_mm, z_mm)
    right = get_pixel_colour(image, -x_mm, z_mm)
    assert left[0] - left[2] > 100 > 10 > abs(right[0] - right[2])
    sides = image.locator("..").locator(".side").all()
    left_to_right = sorted(sides, key=lambda side: side.bounding_box()["x"])
    assert [side.inner_text() for side in left_to_right] == ["L", "R"]


def test_laptop_viewport_shows_scores_and_warnings(open_report):
    page = open_report("sub-01")
    for text in ("not a diagnosis", "Simulated model", "trained on this person", "check passed"):
        expect(page.get_by_text(text).first).to_be_in_viewport(ratio=1)
    for selector in (".score.positive", ".hippocampi .score", ".histogram", ".drivers"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("name", ["sub-01", "group"])
def test_phone_viewport_has_no_horizontal_overflow_and_loads_images(open_report, name):
    page = open_report(name, PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == (
        [True] * page.locator("img").count()
    )


@pytest.mark.parametrize("name", ["sub-02", "group"])
def test_markup_is_escaped(open_report, name):
    page = open_report(name)
    assert page.locator("main").inner_text().count(MARKUP) >= 4
    assert page.locator("[onerror]").count() == 0


def test_viewer_responds_to_keys_sliders_and_region_links(open_report):
    page = open_report("sub-01")
    readout = page.locator("output")
    canvas = page.locator("canvas").nth(1)
    click_coronal(page, 21, 30)
    page.locator(".drivers .jump").click()
    expect(readout).to_contain_text("Left hippocampus, x = \N{MINUS SIGN}21")
    canvas.focus()
    page.keyboard.press("Shift+ArrowRight")
    expect(readout).to_contain_text("x = \N{MINUS SIGN}16")
    position_mm = PEAK_MM[0] - 5, PEAK_MM[2] - 5
    page.get_by_label("Opacity").fill("0")
    assert np.ptp(get_pixel_colour(canvas, *position_mm)[:3]) < 10
    page.get_by_label("Opacity").fill("100")
    page.locator("select").select_option(label="Integrated Gradients")
    page.locator(".plane input").first.fill("-20")
    page.locator(".plane input").nth(1).fill("-20")
    page.locator(".plane input").nth(2).fill("-18")
    expect(readout).to_contain_text(re.compile(r"about \+0.000(69|7|71),"))
    page.get_by_label("Threshold").fill("50")
    expect(readout).to_contain_text("below 0.00005 is hidden")


def test_image_enlarges_on_click(open_report):
    page = open_report("sub-01")
    (thumbnail := page.locator(".six img").first).click()
    assert (
        page.locator("dialog img").bounding_box()["width"] > 3 * thumbnail.bounding_box()["width"]
    )


def test_scan_table_sorts_filters_and_restores_state_on_back_navigation(open_report):
    page = open_report("group")
    names, ages = (page.locator(f".sortable tbody tr:visible > :nth-child({n})") for n in (1, 8))
    page.get_by_role("button", name="Age").click()
    assert ages.all_inner_texts() == ["9", "61", *map(str, range(63, 130)), "n/a"]
    page.get_by_role("button", name="Age").click()
    page.get_by_label("Filter by Split").select_option("train")
    assert names.all_inner_texts() == ["sub-03", "sub-01", "sub-00", "sub-02"]
    page.get_by_label("Filter by Sex").select_option("F")
    page.get_by_label("Filter by Age").fill(">10")
    expect(page.locator(".matches")).to_have_text(
        "1 of 70 scans match (Split: train; Age: >10; Sex: F)."
    )
    page.get_by_role("link", name="sub-01").click()
    expect(page.locator("h1")).to_have_text("sub-01")
    page.go_back()
    expect(names).to_have_text(["sub-01"])


def test_number_filter_parses_common_forms_and_reports_others(open_report):
    page = open_report("group")
    age_filter = page.get_by_label("Filter by Age")
    # The ages are 9, 61, 63 to 129, and one n/a.
    match_counts = {"70+": 60, "≥70": 60, ">= 70": 60, "70 or more": 60, "over 70": 59}
    match_counts |= {"≤63": 3, "<63": 2, "70 to 61": 9, "61-70": 9, "70": 1, "n/a": 1, "8": 0}
    for text, match_count in match_counts.items():
        age_filter.fill(text)
        assert page.locator(".matches").inner_text().startswith(f"{match_count} of 70 scans match")
    age_filter.fill("old")
    expect(page.locator(".matches")).to_contain_text("“old” is not understood")
    expect(page.locator(".matches")).not_to_contain_text("match")
    expect(page.locator(".sortable tbody tr:visible")).to_have_count(70)


def test_doubtful_filter_shows_rows_that_tsv_marks(open_report, reports_directory):
    page = open_report("group")
    table = read_output_table(reports_directory / "group/model-net_review.tsv")
    expected = table.participant_id[table.doubtful].tolist()
    assert 0 < len(expected) < len(table)
    page.get_by_label("Only doubtful scans").check()
    expect(page.locator(".sortable tbody th:visible")).to_have_text(expected)


def test_sorting_scrolls_to_top_and_focus_stays_below_heading(open_report):
    page = open_report("group")
    page.locator(".sortable tbody a").last.focus()
    measure_clearance = """() => document.activeElement.getBoundingClientRect().top
        - document.querySelector(".sortable thead").getBoundingClientRect().bottom"""
    for _ in range(30):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(measure_clearance) >= 0
    scroll_container = page.locator(".scroll.long")
    assert scroll_container.evaluate("element => element.scrollTop") > 0
    page.get_by_role("button", name="Age").dispatch_event("click")
    assert scroll_container.evaluate("element => element.scrollTop") == 0


@pytest.mark.parametrize("paper_format", ["A4", "Letter"])
def test_group_pdf_keeps_region_columns_and_repeats_headings(open_report, paper_format, tmp_path):
    assert_group_pdf_layout(open_report("group").pdf(format=paper_format), tmp_path)


def test_first_table_column_is_sticky_on_phone(open_report):
    page = open_report("group", PHONE)
    (first := page.locator(".sortable tbody th").first).scroll_into_view_if_needed()
    page.locator(".scroll.long").evaluate("box => box.scrollLeft = 400")
    expect(first).to_be_in_viewport(ratio=0.95)


@pytest.mark.parametrize("javascript_enabled", [True, False])
def test_pdf_includes_collapsible_sections_and_session_headers(
    browser, reports_directory, tmp_path, javascript_enabled
):
    page = browser.new_page(offline=True, java_script_enabled=javascript_enabled)
    for name in ("sub-01", "sub-03", "group"):
        page.goto((reports_directory / f"{name}.html").as_uri())
        expect(page.locator("canvas:visible")).to_have_count(
            3 * javascript_enabled * {"sub-01": 1, "sub-03": 2}.get(name, 0)
        )
        if name == "group" and javascript_enabled:
            page.get_by_label("Filter by Label").select_option("AD")
        assert_pdf_content(name, page.pdf(format="A4"), tmp_path, filtered=javascript_enabled)
    page.close()
