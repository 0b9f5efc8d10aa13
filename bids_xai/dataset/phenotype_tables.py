"""Reading a dataset's phenotype tables, and selecting the column that gives each field.

The selection depends on the tables alone, never on the participant or on who is selected.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from bids_xai.dataset.dates import parse_dates
from bids_xai.dataset.description import read_json_object
from bids_xai.dataset.phenotype_columns import (
    DATE_COLUMNS,
    DEFAULT_COLUMNS,
    DIAGNOSIS_COLUMNS,
    GROUP_COLUMNS,
    TIME_COLUMNS,
    ColumnFilter,
    find_baseline_column,
    find_wave_columns,
    has_column,
    strip_wave,
)
from bids_xai.dataset.session_labels import DirectoryMatcher, match_sessions
from bids_xai.dataset.symlink_tree import get_dataset_root, list_participants, list_phenotype_files
from bids_xai.dataset.tables import Row, read_header, read_table, simplify_text
from bids_xai.errors import BadDataError

BASELINE_SUFFIX = "_baseline"
"""Added to a field's name for the cell of its baseline column."""
ADNIMERGE_COLUMNS = frozenset(("ptid", "viscode", "dxbl", "yearsbl", "age"))
"""In a table with these columns, AGE is the age at baseline in every row."""
HEUDICONV_GROUP_DESCRIPTION = "TODO: adjust - by default everyone is in control group"


@dataclass
class Table:
    path: Path
    rows: dict[str, list[Row]]
    """By participant directory."""
    header: Sequence[str]
    columns: Collection[str]
    """The simplified names of the columns that were read."""
    is_longitudinal: bool
    """Each row describes one visit, not a participant."""
    fields: dict[str, str] = field(default_factory=dict)
    """The column that gives each field."""
    waves: dict[str, dict[str, str]] = field(default_factory=dict)
    """In a wide table, the columns that give each field, by visit label."""
    requested_age_column: str | None = None
    """The one of `waves` that --age-column names."""

    def get_rows(self, participant: str) -> list[Row]:
        """Return the participant's rows, with the cells keyed by field name."""
        keys = {
            column: column
            for column in self.columns
            if column in TIME_COLUMNS or column.endswith("_id")
        }
        return [_select_cells(row, keys | self.fields) for row in self.rows.get(participant, [])]

    def get_wave_rows(
        self, participant: str, field_name: str, sessions: Collection[str]
    ) -> list[Row]:
        """Return a row for each wave with a value of the field, as in a longitudinal table.

        If no wave is one of `sessions`, `requested_age_column` gives the participant's age.
        """
        rows = self.rows.get(participant, [])
        waves = self.waves[field_name]
        requested_column = self.requested_age_column if field_name == "age" else None
        if requested_column and not match_sessions(waves, sessions):
            return [_select_cells(row, {field_name: requested_column}) for row in rows]
        wave_rows = []
        for row in rows:
            for label, column in waves.items():
                if column in row.cells:
                    wave_row = _select_cells(row, {field_name: column})
                    wave_row.cells["session_id"] = label
                    wave_rows.append(wave_row)
        return wave_rows


def _select_cells(row: Row, columns: Mapping[str, str]) -> Row:
    cells = {name: row.cells[column] for name, column in columns.items() if column in row.cells}
    indices = {name: row.columns[column] for name, column in columns.items()}
    return replace(row, cells=cells, columns=indices)


class PhenotypeTables:
    """Reads each table once, and collects the warnings about them.

    Args:
        root: The directory that contains the `sub-` directories.
        diagnosis_column: The name that replaces the default names of that field, if any.
        age_column: Likewise. The name of one wave's column selects the other waves' too.
    """

    def __init__(self, root: Path, *, diagnosis_column: str | None, age_column: str | None) -> None:
        self.root = root
        self.dataset_root = get_dataset_root(root)
        self.names: dict[str, tuple[str, ...]] = dict(DEFAULT_COLUMNS)
        if diagnosis_column:
            self.names["diagnosis"] = (simplify_text(diagnosis_column),)
        if age_column:
            self.names["age"] = tuple(
                dict.fromkeys((strip_wave(age_column), simplify_text(age_column)))
            )
        self.warnings: dict[str, None] = {}
        self.headers: dict[str, None] = {}
        """The name of every column of the tables read so far, as it is spelt."""
        self.selected_fields: set[str] = set()
        """The fields that one of those tables gives."""
        self.unknown_participants: dict[str, None] = {}
        """The labels in participants.tsv that match no directory."""
        self._is_default_diagnosis = not diagnosis_column
        self._age_column = simplify_text(age_column) if age_column else None
        self._filter = ColumnFilter([name for names in self.names.values() for name in names])
        self._sidecars: dict[Path, dict[str, Any]] = {}
        self._dates: dict[tuple[Path, str], dict[str, datetime]] = {}
        self._directories = DirectoryMatcher("sub", list_participants(root))
        self.participants = self._read_shared_table(
            self.dataset_root / "participants.tsv", required=True
        )
        sessions = self._read_shared_table(self.dataset_root / "sessions.tsv")
        self._standard_tables = [self.participants, sessions]
        paths = [path for path in list_phenotype_files(root) if path.suffix == ".tsv"]
        self._phenotype_tables = [self._read_shared_table(path) for path in paths]
        self.shared_tables = [*self._standard_tables, *self._phenotype_tables]
        self._exclude_placeholder_group()
        for table in self.shared_tables:
            self._select_columns(table)

    def read_sessions_table(self, participant: str) -> Table:
        """Return the participant's `sessions.tsv`; it has no rows if there is no such file."""
        path = self._get_sessions_path(participant)
        rows = self._read_rows(path, "session_id", required=True)
        table = self._create_table(path, rows, {participant: rows}, is_longitudinal=True)
        self._select_columns(table)
        return table

    def read_scan_date(self, participant: str, session: str | None) -> datetime | None:
        """Return the earliest date in the `scans.tsv` of a session, or of a participant."""
        entities = [participant, session] if session else [participant]
        path = self.root.joinpath(*entities, "_".join([*entities, "scans.tsv"]))
        rows = self._read_rows(path, "filename")
        mri_rows = [row for row in rows if row.cells["filename"].startswith(("anat/", "dwi/"))]
        dates = (filter(None, map(self.parse_date, subset)) for subset in (mri_rows, rows))
        return next(filter(None, (min(subset, default=None) for subset in dates)), None)

    def parse_date(self, row: Row) -> datetime | None:
        """Return the date in the first of the row's date columns that has a valid one."""
        for column in DATE_COLUMNS:
            if (cell := row.cells.get(column)) is None:
                continue
            if date := self._dates[row.path, column].get(cell):
                return date
            self.add_warning(
                f"{row.location}: {cell!r} is not a date, or is ambiguous, so it counts as "
                "missing. Write it as YYYY-MM-DD."
            )
        return None

    def get_column_metadata(self, path: Path, column: str) -> dict[str, Any]:
        """Return the column's sidecar entry. A sessions table inherits `sessions.json`."""
        if path not in self._sidecars:
            inherited = (
                [self.dataset_root / "sessions.json"] if path.name.endswith("_sessions.tsv") else []
            )
            self._sidecars[path] = {
                simplify_text(name): {key.capitalize(): value for key, value in entry.items()}
                for sidecar in [*inherited, path.with_suffix(".json")]
                if sidecar.exists()
                for name, entry in read_json_object(sidecar).items()
                if isinstance(entry, dict)
            }
        metadata: dict[str, Any] = self._sidecars[path].get(simplify_text(column), {})
        return metadata

    def has_dataset_column(self, field_name: str) -> bool:
        """Return whether any table has a column for the field, even an unselected participant's."""
        return field_name in self.selected_fields or any(
            has_column(columns, name, field=field_name)
            for columns in self._sessions_columns
            for name in self.names[field_name]
        )

    def add_warning(self, message: str) -> None:
        self.warnings[message] = None

    def _select_columns(self, table: Table) -> None:
        """Fill in `table.fields` and `table.waves`."""
        for field_name in self.names:
            if (name := self._select_name(table, field_name)) is None:
                continue
            self.selected_fields.add(field_name)
            if name in table.columns:
                table.fields[field_name] = name
            if baseline := find_baseline_column(table.columns, name):
                table.fields[field_name + BASELINE_SUFFIX] = baseline
            is_named_outcome = field_name == "diagnosis" and not self._is_default_diagnosis
            if table.is_longitudinal or (is_named_outcome and name in table.columns):
                continue
            if waves := find_wave_columns(table.columns, name, field=field_name):
                table.waves[field_name] = waves
            if field_name == "age" and self._age_column in waves.values():
                table.requested_age_column = self._age_column
        is_adnimerge = ADNIMERGE_COLUMNS.issubset(map(simplify_text, table.header))
        if is_adnimerge and table.fields.get("age") == "age":
            table.fields["age" + BASELINE_SUFFIX] = table.fields.pop("age")

    def _select_name(self, table: Table, field_name: str) -> str | None:
        """Return the name under which `table` gives the field, or None if it does not."""
        names = self.names[field_name]
        available = [name for name in names if has_column(table.columns, name, field=field_name)]
        if not available:
            return None
        if field_name == "age":
            return self._select_age_name(table, available)
        if field_name == "sex":
            return available[0]
        # Two names may hold different things, such as a diagnosis and a trial's arm.
        is_preferred = names[0] in table.columns
        name = names[0] if is_preferred else self._dataset_names[field_name]
        if field_name == "diagnosis" and not self._is_diagnosis_source(table, name, available):
            return None
        return name if name in available else None

    def _select_age_name(self, table: Table, available: list[str]) -> str | None:
        if self._age_column is None:
            return next((name for name in available if name in table.columns), available[0])
        stem = self.names["age"][0]
        if self._age_column not in table.columns:
            return self._age_column if self._age_column in available else None
        is_wide = len(find_wave_columns(table.columns, stem, field="age")) > 1
        is_stem_free = stem not in table.columns and not table.is_longitudinal
        return stem if is_wide and is_stem_free else self._age_column

    def _is_diagnosis_source(self, table: Table, name: str, available: list[str]) -> bool:
        is_phenotype_table = any(table is other for other in self._phenotype_tables)
        if name in available and (not is_phenotype_table or table is self._diagnosis_table):
            return True
        if any(table is other for other in self.shared_tables):
            column = next(c for c in table.header if available[0] in simplify_text(c))
            self.add_warning(
                f"{table.path}: the column {column} is not used, because the dataset's diagnoses "
                f"come from {name} in another table. To use it, give it a unique name and pass "
                "that as --diagnosis-column."
            )
        return False

    @cached_property
    def _dataset_names(self) -> dict[str, str]:
        """The one column name that gives the diagnosis, and the one that gives the site."""
        tables = [*(table.columns for table in self.shared_tables), *self._sessions_columns]
        selected = {}
        for field_name in ("diagnosis", "site"):
            available = [
                name
                for name in self.names[field_name]
                if any(has_column(columns, name, field=field_name) for columns in tables)
            ]
            # A column of current diagnoses takes precedence over one of baseline diagnoses.
            current = [name for name in available if any(name in columns for columns in tables)]
            preferred = [name for name in current if name in DIAGNOSIS_COLUMNS]
            selected[field_name] = (preferred or available or [""])[0]
        return selected

    @cached_property
    def _diagnosis_table(self) -> Table | None:
        """The one table in `phenotype/` that gives diagnoses, if any does.

        It must describe the visits where the standard tables describe only the participants, or
        the standard tables must have no diagnoses.
        """
        name = self._dataset_names["diagnosis"]

        def has_diagnoses(columns: Collection[str]) -> bool:
            return has_column(columns, name, field="diagnosis")

        standard = [table for table in self._standard_tables if has_diagnoses(table.columns)]
        if any(map(has_diagnoses, self._sessions_columns)):
            return None
        if any(table.is_longitudinal for table in standard):
            return None
        candidates = [table for table in self._phenotype_tables if has_diagnoses(table.columns)]
        if standard and name in GROUP_COLUMNS:
            return None
        if any(name in table.columns for table in standard):
            candidates = [table for table in candidates if table.is_longitudinal]
        return max(candidates, key=lambda t: (t.is_longitudinal, len(t.rows)), default=None)

    @cached_property
    def _sessions_columns(self) -> set[frozenset[str]]:
        """The distinct headers of every participant's sessions table, simplified."""
        headers = set()
        for participant in self._directories.names:
            # An invalid table is reported when its participant is selected.
            with suppress(BadDataError):
                if (path := self._get_sessions_path(participant)).exists():
                    headers.add(frozenset(map(simplify_text, read_header(path, key="session_id"))))
        return headers

    def _exclude_placeholder_group(self) -> None:
        """HeuDiConv writes `control` into `group` for everyone, and marks that in the sidecar."""
        table = self.participants
        if not self._is_default_diagnosis or "group" not in table.columns:
            return
        values = {row.cells.get("group") for rows in table.rows.values() for row in rows}
        if values != {"control"}:
            return
        description = self.get_column_metadata(table.path, "group").get("Description", "")
        if HEUDICONV_GROUP_DESCRIPTION in str(description):
            table.columns = [column for column in table.columns if column != "group"]
            self.add_warning(
                f"{table.path}: the column group is not used, because it holds HeuDiConv's "
                "placeholder 'control' for everyone. Fill it in, or pass --diagnosis-column group."
            )

    def _get_sessions_path(self, participant: str) -> Path:
        return self.root / participant / f"{participant}_sessions.tsv"

    def _read_shared_table(self, path: Path, *, required: bool = False) -> Table:
        rows = self._read_rows(path, "participant_id", required=required)
        by_participant = defaultdict(list)
        for row in rows:
            if participant := self._directories.find_directory(row.cells["participant_id"]):
                by_participant[participant].append(row)
            elif required:
                self.unknown_participants[row.cells["participant_id"]] = None
        has_times = any(TIME_COLUMNS.intersection(row.cells) for row in rows)
        # A date in a participant's only row of participants.tsv does not limit it to one visit.
        has_visits = not required or any(
            len({tuple(row.cells.get(column) for column in TIME_COLUMNS) for row in group}) > 1
            for group in by_participant.values()
            if len(group) > 1
        )
        has_labels = any("session_id" in row.cells for row in rows)
        is_longitudinal = has_labels or (has_times and has_visits)
        return self._create_table(path, rows, dict(by_participant), is_longitudinal=is_longitudinal)

    def _create_table(
        self,
        path: Path,
        rows: list[Row],
        by_participant: dict[str, list[Row]],
        *,
        is_longitudinal: bool,
    ) -> Table:
        header = rows[0].header if rows else ()
        columns = rows[0].columns if rows else {}
        self.headers |= dict.fromkeys(header)
        return Table(path, by_participant, header, columns, is_longitudinal)

    def _read_rows(self, path: Path, key: str, *, required: bool = False) -> list[Row]:
        """An error in a table that is not `required` is a warning: it may be unrelated."""
        if not path.exists() and not path.is_symlink():
            return []
        try:
            rows = read_table(path, key=key, columns=self._filter, only_if_useful=not required)
            if not rows and key == "participant_id" and not required:
                self.headers |= dict.fromkeys(read_header(path, key=key))
        except BadDataError as error:
            if required:
                raise
            self.add_warning(f"{error} Until then it is not used.")
            return []
        for column in DATE_COLUMNS:
            if cells := [row.cells[column] for row in rows if column in row.cells]:
                self._dates[path, column] = parse_dates(cells)
        return rows
