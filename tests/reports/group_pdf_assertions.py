"""Assertions on the layout of the group report printed to PDF, as read by poppler."""

import re
import shutil
import subprocess

import pytest


def assert_group_pdf_layout(pdf, directory):
    """Assert that the region tables in `pdf` are whole and apart, and that headings repeat."""
    if not shutil.which("pdftotext"):
        pytest.skip("needs poppler's pdftotext on PATH")
    (path := directory / "group.pdf").write_bytes(pdf)
    text = subprocess.check_output(["pdftotext", "-layout", path, "-"], text=True)
    scan_table_texts = [page for page in text.split("\f") if re.search(r"sub-\d\d", page)]
    assert len(scan_table_texts) > 1
    assert all("Margin" in page and "Flags" in page for page in scan_table_texts)

    # Each region's row is one line of text, with every column and nothing of the other table.
    row_pattern = r"(?m)^ *Left [a-z ]+\S+ *\(\S+ to \S+\) +\S+ +(?:Yes|No) +100%$"
    assert len(re.findall(row_pattern, text)) == 6
