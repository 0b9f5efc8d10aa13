"""One participant's rows from all tables, grouped by the visit that they describe."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from bids_xai.dataset.dates import parse_dates
from bids_xai.dataset.phenotype_columns import ACQUISITION_DATE_COLUMNS, OFFSET_COLUMNS
from bids_xai.dataset.phenotype_tables import PhenotypeTables
from bids_xai.dataset.session_labels import parse_timing
from bids_xai.dataset.symlink_tree import list_sessions
from bids_xai.dataset.tables import Row, parse_number
from bids_xai.dataset.visit_matching import VisitRecord, match_visits
from bids_xai.dataset.visits import Visit

NO_SESSION = "no session"
"""The visit label of a participant who has no session directories."""
PARTICIPANT_ROW = "participant row"
WAVE_COLUMN = "wave column"
VISIT_FIELDS = frozenset(("age", "diagnosis"))


@dataclass(frozen=True)
class RowGroup:
    """Rows of one table that must agree with each other."""

    rows: list[Row]
    method: str
    """How they were joined."""
    is_same_visit: bool = True


@dataclass
class ParticipantRows:
    sessions: list[str]
    """The session directories, or NO_SESSION."""
    visits: dict[str, Visit]
    """The time of each session, and of each visit that only a table has."""
    by_visit: dict[str, list[RowGroup]]
    """For each of `visits`, in order of preference."""
    general: list[RowGroup] = field(default_factory=list)
    """Rows that describe the participant, not one visit."""
    unmatched: list[str] = field(default_factory=list)
    """The label or line of each visit that was joined to no session."""
    date_only_visits: set[str] = field(default_factory=set)
    """Those of `visits` that have no directory, no label and no time since baseline."""

    @property
    def all_groups(self) -> list[RowGroup]:
        return [*(group for groups in self.by_visit.values() for group in groups), *self.general]


def collect_rows(tables: PhenotypeTables, participant: str) -> ParticipantRows:
    """Join the rows of every table to the sessions of `participant`, a `sub-` directory's name."""
    sessions = list_sessions(tables.root / participant) or [NO_SESSION]
    visits = {name: Visit(_read_session_date(tables, participant, name)) for name in sessions}
    result = ParticipantRows(sessions, visits, {name: [] for name in sessions})
    sessions_table = tables.read_sessions_table(participant)
    # Tables that date the sessions come first, so that the others can be joined by date.
    shared_tables = sorted(
        tables.shared_tables,
        key=lambda table: set(table.columns).isdisjoint(ACQUISITION_DATE_COLUMNS),
    )
    for table in [sessions_table, *shared_tables]:
        rows = table.get_rows(participant)
        # The dates of an unrelated assessment say nothing about the sessions.
        is_relevant = "session_id" in table.columns or not VISIT_FIELDS.isdisjoint(table.fields)
        if table.is_longitudinal and is_relevant:
            _join_rows(result, rows, tables, is_sessions_table=table is sessions_table)
        elif rows:
            result.general.append(RowGroup(rows, PARTICIPANT_ROW))
    for table in tables.shared_tables:
        # Fields are joined separately, since each may spell a wave differently: age_m0, dx_bl.
        for field_name in table.waves:
            rows = table.get_wave_rows(participant, field_name, sessions)
            _join_rows(result, rows, tables, method=WAVE_COLUMN)
    ranks = {table.path: rank for rank, table in enumerate([sessions_table, *tables.shared_tables])}
    for groups in [*result.by_visit.values(), result.general]:
        groups.sort(key=lambda group: (not group.is_same_visit, ranks[group.rows[0].path]))
    return result


def parse_offset_days(row: Row) -> float | None:
    """Return the row's time since baseline in days, or None if no column states it."""
    for column, days_per_unit in OFFSET_COLUMNS.items():
        if column in row.cells and (number := parse_number(row.cells[column])) is not None:
            return number * days_per_unit
    return None


def _read_session_date(tables: PhenotypeTables, participant: str, name: str) -> datetime | None:
    date = tables.read_scan_date(participant, None if name == NO_SESSION else name)
    label = name.removeprefix("ses-")
    if date is None and len(label) == len("YYYYMMDD"):
        return parse_dates([label]).get(label)
    return date


def _group_by_visit(rows: list[Row], tables: PhenotypeTables) -> list[VisitRecord]:
    records: dict[object, VisitRecord] = {}
    for row in rows:
        label = row.cells.get("session_id")
        date = tables.parse_date(row)
        offset_days = parse_offset_days(row)
        key = (label, date and date.date(), offset_days)
        records.setdefault(key, VisitRecord(label, date, offset_days)).rows.append(row)
    return list(records.values())


def _join_rows(
    result: ParticipantRows,
    rows: list[Row],
    tables: PhenotypeTables,
    *,
    is_sessions_table: bool = False,
    method: str | None = None,
) -> None:
    """Add the rows of one longitudinal table to `result`. `method` replaces the join's name."""
    sessions = {name: result.visits[name] for name in result.sessions}
    records = []
    general_rows = []
    for record in _group_by_visit(rows, tables):
        if _identifies_visit(record, sessions):
            records.append(record)
        else:
            general_rows += record.rows
    if general_rows:
        result.general.append(RowGroup(general_rows, method or PARTICIPANT_ROW))
    if not records:
        return
    matches = match_visits(records, sessions, is_sessions_table=is_sessions_table)
    for name, match in matches.items():
        matched_rows = [row for record in match.records for row in record.rows]
        group = RowGroup(matched_rows, method or match.method, match.is_same_visit)
        result.by_visit[name].append(group)
        if match.is_same_visit:
            result.visits[name] = _fill_times(result.visits[name], match.records[0])
        elif any(record.offset_days is not None for record in match.records):
            # The timeline needs both visits on one scale to derive the session's age.
            label_time = VisitRecord(None, None, parse_timing(name).days)
            result.visits[name] = _fill_times(result.visits[name], label_time)
    for record in records:
        record_matches = [match for match in matches.values() if record in match.records]
        if not any(match.is_same_visit for match in record_matches):
            _add_table_visit(result, record, method or "another visit")
        # A wave without a scan is normal, unless no wave matches any session.
        if not record_matches and (method != WAVE_COLUMN or not matches):
            result.unmatched.append(_describe_record(record))


def _describe_record(record: VisitRecord) -> str:
    row = record.rows[0]
    label = row.cells.get("session_id")
    if label and not record.date:
        return label
    return f"{label or 'visit'} ({row.path.name}, line {row.line})"


def _identifies_visit(record: VisitRecord, sessions: dict[str, Visit]) -> bool:
    """Whether the record has a label or a time that can be compared with those of `sessions`."""
    if record.date and any(visit.date for visit in sessions.values()):
        return True
    if NO_SESSION in sessions:
        return False
    has_offsets = any(
        visit.days_since_baseline is not None or parse_timing(name).days is not None
        for name, visit in sessions.items()
    )
    return bool(record.label) or (record.offset_days is not None and has_offsets)


def _add_table_visit(result: ParticipantRows, record: VisitRecord, method: str) -> None:
    """Add a visit that has no session directory. Its age and diagnosis inform the sessions'."""
    label = record.label
    previous = result.visits.get(label or "")
    is_other_day = previous and previous.date and record.date and previous.date != record.date
    if not label or label in result.sessions or is_other_day:
        label = record.rows[0].location
    if not record.label and record.offset_days is None:
        result.date_only_visits.add(label)
    result.visits[label] = _fill_times(result.visits.get(label, Visit()), record)
    result.by_visit.setdefault(label, []).append(RowGroup(record.rows, method))


def _fill_times(visit: Visit, record: VisitRecord) -> Visit:
    if visit.days_since_baseline is None:
        visit = replace(visit, days_since_baseline=record.offset_days)
    return replace(visit, date=visit.date or record.date)
