"""The built manual is complete, self-contained and searchable, and its build is strict."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from playwright.sync_api import expect, sync_playwright

import bids_xai
from bids_xai.cli.parser import build_parser

ROOT = Path(__file__).parents[2]
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


def run_sphinx(source_directory, output_directory):
    """Build `source_directory` with the manual's configuration and the flags of `make docs`."""
    flags = re.search(r"/sphinx-build (.*) --doctree-dir", (ROOT / "Makefile").read_text())[1]
    command = [sys.executable, "-m", "sphinx", *flags.split(), "--conf-dir", ROOT / "docs"]
    return subprocess.run(
        [*command, source_directory, output_directory], capture_output=True, text=True
    )


def parse_page(path):
    return BeautifulSoup(path.read_text(), "html.parser")


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    process = run_sphinx(ROOT / "docs", directory)
    assert process.returncode == 0, process.stderr
    return directory


def test_build_rejects_broken_links_and_unlisted_pages(tmp_path):
    (tmp_path / "index.md").write_text("# Index\n\n## Start\n\n- [Listed](listed.md)\n")
    (tmp_path / "unlisted.md").write_text("# Unlisted\n")
    (tmp_path / "listed.md").write_text(
        "# Listed\n\n[A](absent-page.md) [B](index.md#absent-anchor) [C](#absent-local-anchor)\n"
    )
    process = run_sphinx(tmp_path, tmp_path / "site")
    assert process.returncode != 0
    for name in ("absent-page", "absent-anchor", "absent-local-anchor", "unlisted.md"):
        assert name in process.stderr


def test_markdown_in_docstrings_is_rendered(tmp_path, monkeypatch):
    docstring = (
        "Summary.\n\n| Name | Unit |\n|---|---|\n| age | years |\n\n"
        "Returns:\n    First line,\n        second line.\n\n"
        "Examples:\n    ```py\n    get_age()\n    ```\n"
    )
    (tmp_path / "sample.py").write_text(f"def get_age():\n    {docstring!r}\n")
    (tmp_path / "index.md").write_text(
        "# Index\n\n```{eval-rst}\n.. autofunction:: sample.get_age\n```\n"
    )
    monkeypatch.chdir(tmp_path)  # `python -m` imports from the working directory.
    process = run_sphinx(tmp_path, tmp_path / "site")
    assert process.returncode == 0, process.stderr
    entry = parse_page(tmp_path / "site/index.html").select_one("dl.function")
    assert [cell.get_text() for cell in entry.select("td")] == ["age", "years"]
    assert entry.select_one(".field-list p").get_text() == "First line,\nsecond line."
    assert entry.pre.get_text() == "get_age()\n"


def test_options_page_has_every_flag_with_help(site_directory):
    page = parse_page(site_directory / "options.html")
    entries = {
        entry.select_one(".sig-name").get_text(): entry.get_text()
        for entry in page.select("dl.option")
    }
    for action in build_parser()._actions:
        if action.help != argparse.SUPPRESS:
            assert action.help in entries[(action.option_strings or [action.dest])[0]]
    assert "--nthreads" in entries["--nprocs"]
    assert "From 1 to 20" in entries["--folds"]
    assert "researchgroup" in page.table.get_text()


def test_api_reference_documents_every_export(site_directory):
    page = parse_page(site_directory / "api-reference.html")
    for name in bids_xai.__all__:
        assert page.find(id=f"bids_xai.{name}").find_next_sibling("dd").get_text().strip(), name
    swap_test = page.find(id="bids_xai.swap_test").parent
    assert "patch_size" in swap_test.select_one(".field-list").get_text()
    assert page.find(id="bids_xai.Heatmap.values")
    assert not page.find(id="bids_xai.Heatmap.scale").parent.select(".field-list")


def test_pages_load_only_local_files(site_directory):
    for path in site_directory.glob("*.html"):
        for element in parse_page(path).select("[src], link[href]"):
            url = element.get("src") or element["href"]
            assert (site_directory / re.split(r"[?#]", url)[0]).exists(), (path.name, url)
    for path in site_directory.rglob("*.css"):
        assert not re.search(r"(@import |url\()['\"]?(https?:)?//", path.read_text()), path.name


def test_search_finds_pages_without_server(site_directory):
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expected_pages = {
        "--leave-one-site-out": "options.html",
        "swap_test": "api-reference.html",
        "its worker was killed": "troubleshooting.html",
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        page = browser.new_page(offline=True)
        for query, expected_page in expected_pages.items():
            page.goto((site_directory / "index.html").as_uri())
            page.get_by_placeholder("Search").fill(query)
            page.keyboard.press("Enter")
            first_result = page.locator("ul.search a").first
            expect(first_result).to_have_attribute("href", re.compile(f"^{expected_page}"))
