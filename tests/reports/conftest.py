"""Chromium, and the reports for the browser tests to open."""

import shutil

import numpy as np
import pytest
from factories import (
    CUBE,
    MARKUP,
    make_region_table,
    make_scan_table,
    write_evaluation,
    write_group_html,
    write_map,
    write_participant_html,
    write_prediction,
    write_scan,
    write_segmentation,
)
from playwright.sync_api import sync_playwright

DISABLED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in DISABLED_FEATURES]
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture(scope="session")
def reports_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("pages")
    files = write_scan(output_directory, "sub-01")
    write_prediction(files, simulated=True, split="train")
    write_segmentation(files)
    write_map(files)
    write_map(files, "occlusion", table=make_region_table("Putamen"))
    spike = np.full(CUBE.shape, 1e-4, np.float32)
    spike[15, 24, 14] = 7e-4
    write_map(files, "integrated-gradients", values=spike)
    files = write_scan(output_directory, "sub-02", reason=MARKUP)
    write_prediction(files, flags={"age": MARKUP})
    write_map(files, table=make_region_table(MARKUP))
    for session in ("ses-a", "ses-b"):
        write_prediction(files := write_scan(output_directory, f"sub-03_{session}"))
        write_map(files)
    scans = make_scan_table(70)
    scans.loc[5:9, "site"] = MARKUP
    scans.loc[0, ["diagnosis", "left_out", "age"]] = MARKUP, MARKUP, 9
    scans.loc[2, "age"] = None
    scans.loc[30, "flags"] = "Not in the training set's ages."
    write_evaluation(output_directory, scans)
    write_group_html(output_directory)
    for participant_id, messages in (("sub-01", []), ("sub-02", [MARKUP]), ("sub-03", [])):
        write_participant_html(output_directory, participant_id, messages)
    return output_directory
