"""Reading delimited tables, including hand-edited files and spreadsheet exports."""

import csv
import io
import math
import os
import unicodedata
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bids_xai.errors import BadDataError
from bids_xai.files import require_content

MAX_TABLE_MB = 64
MAX_TITLE_LINES = 50
MAX_HEADER_LENGTH = 2**20
SEPARATORS = ("\t", ",", ";", "|", " ")
MISSING_VALUES = {
    *("", "n/a", "na", "n.a.", "nan", "null", "#n/a", "unknown"),
    *("-", "–", "—", ".", "?"),  # noqa: RUF001
}
KEY_SPELLINGS = {
    "participant_id": ("participantid", "participant", "subjectid", "subject", "ptid", "oasisid"),
    "session_id": ("sessionid", "session", "viscode2", "viscode", "visitid", "visitcode", "visit"),
    "filename": ("filename",),
}


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    """By simplified column name. Empty and n/a cells are absent."""
    columns: Mapping[str, int]
    """The index in `header` of each column that was read, filled or not."""
    header: Sequence[str]
    """All of the table's columns, as it spells them."""

    @property
    def location(self) -> str:
        return f"{self.path}, line {self.line}"


def simplify_text(text: str) -> str:
    """Return the alphanumerics of `text` in lower case: `Participant ID` gives `participantid`."""
    return "".join(filter(str.isalnum, text.casefold()))


def parse_number(cell: str) -> float | None:
    """Return the finite number in `cell`, with a decimal point or comma, or None."""
    with suppress(ValueError):
        if math.isfinite(value := float(cell.replace(",", "."))):
            return value
    return None


def read_header(path: Path, *, key: str) -> list[str]:
    """Return the column names, as they are spelt, of the header that contains `key`."""
    with _open_table(path) as file:
        return _find_header(file, path, key)[2]


def read_table(
    path: Path, *, key: str, columns: Container[str], only_if_useful: bool = False
) -> list[Row]:
    """Read the rows below the header that contains the column `key`.

    Args:
        path: The table.
        key: The identifying column, one of KEY_SPELLINGS.
        columns: The simplified names of the other columns to read.
        only_if_useful: Read only the header of a table that has none of `columns`.

    Returns:
        The rows that have a value for `key`. The identifying columns are named `participant_id` and
            `session_id`, whatever the header calls them.
    """
    with _open_table(path) as file:
        header_line, separator, raw_header = _find_header(file, path, key)
        header = list(map(simplify_text, raw_header))
        if only_if_useful and not any(column in columns for column in header):
            return []
        _check_size(path)
        indices = _find_column_indices(header, columns, path)
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=False)
        rows = []
        for cells in reader:
            row = Row(path, header_line + reader.line_num, {}, indices, raw_header)
            _check_row(row, cells, header, separator)
            for name, index in indices.items():
                if index < len(cells) and (value := _clean_cell(cells[index], row)):
                    row.cells[name] = value
            if key in row.cells and simplify_text(row.cells[key]) not in KEY_SPELLINGS[key]:
                rows.append(row)
    return rows


@contextmanager
def _open_table(path: Path) -> Iterator[io.TextIOBase]:
    require_content(path)
    if not os.access(path, os.R_OK) or path.is_dir():
        raise BadDataError(f"{path}: cannot be read. Check that it is a file, and its permissions.")
    # An invalid byte in an unused column is harmless; `_clean_cell` rejects it in the others.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            yield file
        except csv.Error as error:
            raise BadDataError(f"{path}: {error}. Look for a quote that is not closed.") from error


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_TABLE_MB * 2**20:
        raise BadDataError(
            f"{path}: larger than the limit of {MAX_TABLE_MB} MB. Drop the columns not needed."
        )


def _find_header(file: io.TextIOBase, path: Path, key: str) -> tuple[int, str, list[str]]:
    """Read up to the header; return its line number, separator and names."""
    single_column_header = None
    for line_number in range(1, MAX_TITLE_LINES + 1):
        if "\0" in (line := file.readline(MAX_HEADER_LENGTH)):
            break  # UTF-16, or a workbook
        for separator in SEPARATORS:
            cells = next(
                csv.reader([line.strip("\r\n")], delimiter=separator, skipinitialspace=True)
            )
            header, cells = list(map(simplify_text, cells)), list(map(str.strip, cells))
            # With spaces as separators, a title such as "Participant list" would match.
            spellings = KEY_SPELLINGS[key][: 1 if separator == " " else None]
            if not set(header) & set(spellings):
                continue
            if sum(map(bool, header)) > 1:
                return line_number, separator, cells
            single_column_header = single_column_header or (
                line_number,
                separator,
                cells,
                file.tell(),
            )
    if single_column_header:
        file.seek(single_column_header[3])
        return single_column_header[:3]
    raise BadDataError(
        f"{path}: found no header with a column {key}. Save the table as UTF-8 text, separated "
        f"by tabs, with {key} as its first column."
    )


def _find_column_indices(header: list[str], columns: Container[str], path: Path) -> dict[str, int]:
    spelling_by_name = {column: column for column in header if column in columns}
    for name, spellings in KEY_SPELLINGS.items():
        if spelling := next((candidate for candidate in spellings if candidate in header), None):
            spelling_by_name[name] = spelling
    if duplicates := [
        name for name, spelling in spelling_by_name.items() if header.count(spelling) > 1
    ]:
        raise BadDataError(f"{path}: the column {duplicates[0]} stands twice. Keep one of them.")
    return {name: header.index(spelling) for name, spelling in spelling_by_name.items()}


def _check_row(row: Row, cells: list[str], header: list[str], separator: str) -> None:
    """Raise BadDataError if cells may be in the wrong columns, or a quote spans several rows."""
    cell_count = len(cells) - next(
        (index for index, cell in enumerate(reversed(cells)) if cell.strip()), len(cells)
    )
    if cell_count > len(header) or (separator == " " and 1 < cell_count < sum(map(bool, header))):
        raise BadDataError(
            f"{row.location}: {cell_count} cells under a header of {len(header)}. Separate the "
            "columns by tabs, and write n/a for a missing value."
        )
    if any("\n" in cell and cell.count(separator) >= max(len(header) - 1, 1) for cell in cells):
        raise BadDataError(f"{row.location}: a quote above runs on over other rows. Close it.")


def _clean_cell(cell: str, row: Row) -> str | None:
    if not cell.isascii():
        if "\ufffd" in cell:
            raise BadDataError(f"{row.location}: {cell!r} is not UTF-8. Save the table as UTF-8.")
        visible_characters = (
            character for character in cell if unicodedata.category(character) != "Cf"
        )
        cell = unicodedata.normalize("NFKC", "".join(visible_characters))
    # Spreadsheets keep leading zeros as '007 or ="007".
    cell = cell.strip().removeprefix("=").strip("\"'").strip()
    return None if cell.casefold() in MISSING_VALUES else cell
