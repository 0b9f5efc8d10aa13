"""What a region's link does to the viewer, in headless Chromium."""

import pytest
from factories import (
    make_region_table,
    write_map,
    write_participant_html,
    write_prediction,
    write_scan,
    write_segmentation,
)
from playwright.sync_api import expect


@pytest.fixture
def page(browser, tmp_path):
    """A report whose Swap Test peaks at x = -8; the left hippocampus ends at x = -11."""
    files = write_scan(tmp_path)
    write_prediction(files)
    write_segmentation(files)
    write_map(files, table=make_region_table().head(1).assign(label=99, peak_x=-8))
    write_map(files, "occlusion")
    write_participant_html(tmp_path)
    with browser.new_page(offline=True) as page:
        page.goto((tmp_path / "sub-01.html").as_uri())
        expect(page.locator("output")).to_contain_text("x = \N{MINUS SIGN}8")
        yield page


def test_region_link_moves_crosshair_into_region_and_focuses_viewer(page):
    readout = page.locator("output")
    expect(readout).not_to_contain_text("hippocampus")
    page.locator(".regions .jump").first.press("Enter")
    expect(readout).to_contain_text("Left hippocampus, x = \N{MINUS SIGN}12")
    expect(page.locator("canvas").nth(1)).to_be_focused()
    expect(page.locator("canvas").nth(1)).to_be_in_viewport()
    page.keyboard.press("ArrowLeft")
    expect(readout).to_contain_text("x = \N{MINUS SIGN}13")


def test_region_link_keeps_scale_and_threshold(page):
    readout = page.locator("output")
    page.locator("select").select_option(label="Swap Test, log-odds")
    page.get_by_label("Threshold").fill("50")
    page.locator(".drivers .jump").click()
    expect(readout).to_contain_text("about +2.4, toward AD · below 1.2 is hidden")
    page.get_by_text("Regions: Occlusion").click()
    page.locator("details .jump").click()
    expect(page.locator("option:checked")).to_have_text("Occlusion, log-odds")
    expect(readout).to_contain_text("below 1.2 is hidden")
