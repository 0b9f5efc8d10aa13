"""Assertions on a report printed to PDF, as read by poppler."""

import re
import shutil
import subprocess

import pytest


def read_pdf_pages(path, mode="-raw"):
    """Return the text of each page of the PDF file at `path`, in pdftotext's `mode`."""
    if not shutil.which("pdftotext"):
        pytest.skip("needs poppler's pdftotext on PATH")
    text = subprocess.check_output(["pdftotext", mode, path, "-"], text=True)
    return [" ".join(page.split()) for page in text.split("\f") if page.strip()]


def assert_pdf_content(name, pdf, directory, *, filtered):
    """Assert that the `pdf` of report `name` has its headers, its content and legible fonts.

    `filtered` says that the group report's scan table was filtered to AD before printing.
    """
    (path := directory / f"{name}.pdf").write_bytes(pdf)
    pages = read_pdf_pages(path, "-layout")
    text = " ".join(pages)
    content_pages = [page for page in pages if not page.startswith("Made by")]
    assert len(content_pages) > 1 and all(name.lower() in page.lower() for page in content_pages)
    if name != "group":
        assert all(words in pages[0] for words in ("0.91", "Left hippocampus", "Checks."))
    if name == "sub-01":
        assert "Left putamen" in text
    elif name == "sub-03":
        headers = [
            re.match(r"sub-03 · T1-weighted MRI · ses-([ab])", page) for page in content_pages
        ]
        assert re.fullmatch("-+aa+bb+", "".join(header[1] if header else "-" for header in headers))
    else:
        numbers = {int(number) for number in re.findall(r"sub-(\d\d)", text)}
        assert numbers == set(range(1, 70, 2) if filtered else range(70))
    xml = subprocess.check_output(
        ["pdftohtml", "-xml", "-i", "-zoom", "1", "-stdout", path], text=True
    )
    assert min(map(int, re.findall(r'<fontspec [^>]*size="(\d+)"', xml))) >= 7
