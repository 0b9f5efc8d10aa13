"""Tables of the file, line and column from which each scan's diagnosis and age were read."""

import csv
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd

from bids_xai.dataset.scans import Scan, ValueSource
from bids_xai.dataset.symlink_tree import get_dataset_root
from bids_xai.outputs.names import ParticipantFiles, get_cohort_table_path
from bids_xai.outputs.tables import escape_formula, write_table

TABLE_NAME = "phenotype_sources"
SOURCE_COLUMNS = ("file", "line", "column", "cell", "method")
COLUMNS = (
    *("participant_id", "session_id", "scan"),
    *("diagnosis", *(f"diagnosis_{column}" for column in SOURCE_COLUMNS)),
    *("age", *(f"age_{column}" for column in SOURCE_COLUMNS)),
)
MISSING = "n/a"


def write_group_sources(scans: Iterable[Scan], output_dir: Path) -> None:
    """Write `group/phenotype_sources.tsv`. The caller holds the group's lock.

    Args:
        scans: The scans, with their phenotypes; each gets a row.
        output_dir: The run's output directory.
    """
    _write_rows(get_cohort_table_path(output_dir, TABLE_NAME), map(_format_row, scans))


def update_participant_sources(
    scans: Iterable[Scan], files: ParticipantFiles, bids_dir: Path
) -> None:
    """Update `sub-X/log/phenotype_sources.tsv`. The caller holds the participant's lock.

    Args:
        scans: The participant's scans in this run, with their phenotypes.
        files: The participant's output files.
        bids_dir: The dataset. The rows of its other scans are kept, since another job of the
            same array may have written them.
    """
    path = files.run_record.with_name(f"{TABLE_NAME}.tsv")
    previous_rows = _read_rows(path)
    rows = {name: row for name, row in previous_rows.items() if os.path.lexists(bids_dir / name)}
    rows |= {scan.name: _format_row(scan) for scan in scans}
    if rows != previous_rows:
        _write_rows(path, rows.values())


def _format_row(scan: Scan) -> dict[str, str]:
    phenotype = scan.phenotype
    values = (
        scan.participant_id,
        scan.session_id,
        scan.name,
        phenotype.diagnosis or (phenotype.diagnosis_source and phenotype.value),
        *_list_source(phenotype.diagnosis_source, scan.root),
        phenotype.age,
        *_list_source(phenotype.age_source, scan.root),
    )
    cells = (MISSING if value is None else escape_formula(str(value)) for value in values)
    return dict(zip(COLUMNS, cells, strict=True))


def _list_source(source: ValueSource | None, root: Path) -> tuple[object, ...]:
    """Return the values of SOURCE_COLUMNS."""
    if source is None:
        return (None,) * len(SOURCE_COLUMNS)
    base_directory = root if source.path.is_relative_to(root) else get_dataset_root(root)
    file = source.path.relative_to(base_directory).as_posix()
    return file, source.line, source.column, source.cell, source.method


def _read_rows(path: Path) -> dict[str, dict[str, str]]:
    """Return the rows by scan name; none if the file is missing or damaged."""
    with (
        suppress(FileNotFoundError, UnicodeDecodeError, csv.Error),
        path.open(encoding="utf-8", newline="") as file,
    ):
        reader = csv.DictReader(file, delimiter="\t", restval=MISSING)
        return {row["scan"]: row for row in reader if tuple(row) == COLUMNS}
    return {}


def _write_rows(path: Path, rows: Iterable[dict[str, str]]) -> None:
    sorted_rows = sorted(rows, key=lambda row: row["scan"])
    write_table(path, pd.DataFrame(sorted_rows, columns=COLUMNS))
