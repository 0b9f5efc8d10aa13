"""Joining the rows of a longitudinal table to sessions. Dates take precedence over labels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from bids_xai.dataset.session_labels import (
    DAYS_PER_YEAR,
    DirectoryMatcher,
    match_sessions,
    parse_timing,
)
from bids_xai.dataset.tables import Row
from bids_xai.dataset.visits import Visit

MAX_VISIT_GAP_DAYS = 180
"""Less than six months, so that a visit labelled month 6 never takes the baseline's row."""
LAST_SHIFTED_YEAR = 1925
"""BIDS recommends that dates shifted for anonymisation be in this year or earlier."""


@dataclass(eq=False)
class VisitRecord:
    """The rows of one table that describe one visit of one participant."""

    label: str | None
    date: datetime | None
    offset_days: float | None
    """From a column of time since baseline."""
    rows: list[Row] = field(default_factory=list)

    @property
    def label_days(self) -> float | None:
        return parse_timing(self.label).days if self.label else None


@dataclass(frozen=True)
class VisitMatch:
    records: list[VisitRecord]
    """More than one if they tie."""
    method: str
    is_same_visit: bool
    """False for a visit on another day, whose age is not the session's."""


@dataclass(frozen=True)
class _Candidate:
    record: VisitRecord
    priority: tuple[float, ...]
    """The lowest is joined."""
    method: str
    is_same_visit: bool


def match_visits(
    records: list[VisitRecord], sessions: Mapping[str, Visit], *, is_sessions_table: bool
) -> dict[str, VisitMatch]:
    """Return the records for each session that has one within MAX_VISIT_GAP_DAYS or by label.

    Args:
        records: One table's records of one participant. A date that cannot be compared with
            those of `sessions` is removed, and so is a label that the table's times contradict.
        sessions: What is known of each session's time, by directory name.
        is_sessions_table: The labels are directory names, so no other row on the scan's date
            takes precedence.
    """
    _remove_incomparable_dates(records, sessions)
    directories = DirectoryMatcher("ses", sessions)
    _remove_contradicted_labels(records, directories)
    labels = list(dict.fromkeys(record.label for record in records if record.label))
    session_by_label = match_sessions(labels, sessions)
    scan_dates = {visit.date.date() for visit in sessions.values() if visit.date}
    matches = {}
    for name, visit in sessions.items():
        candidates = []
        for record in records:
            label = record.label or ""
            has_label = session_by_label.get(label) == name
            is_literal = has_label and directories.find_directory(label) == name
            if record.date and not visit.date and record.date.date() in scan_dates:
                has_label = is_literal  # the date identifies another session
            candidate = _compare_visit(
                record,
                name,
                visit,
                has_label=has_label,
                is_literal=is_literal,
                is_sessions_table=is_sessions_table,
            )
            if candidate:
                candidates.append(candidate)
        if candidates:
            best = min(candidates, key=lambda candidate: candidate.priority)
            tied = [other.record for other in candidates if other.priority == best.priority]
            matches[name] = VisitMatch(tied, best.method, best.is_same_visit)
    return matches


def _compare_visit(
    record: VisitRecord,
    name: str,
    visit: Visit,
    *,
    has_label: bool,
    is_literal: bool,
    is_sessions_table: bool,
) -> _Candidate | None:
    """Return None if `record` cannot describe the session."""
    gap = _measure_gap(record, visit)
    is_measured = gap is not None
    if not is_measured and not has_label:
        gap = _estimate_gap(record, name, visit)
    if (gap is None and not has_label) or abs(gap or 0) > MAX_VISIT_GAP_DAYS:
        return None
    is_same_day = is_measured and gap == 0
    priority = (
        not (is_literal and is_sessions_table),
        not is_same_day,
        not is_literal,
        not is_measured,
        abs(gap or 0),
        not has_label,
    )
    if has_label:
        return _Candidate(record, priority, "session label", is_same_visit=True)
    if is_same_day:
        return _Candidate(record, priority, "same date", is_same_visit=True)
    method = f"nearest visit, {abs(gap or 0):.0f} days from the scan"
    return _Candidate(record, priority, method, is_same_visit=False)


def _measure_gap(record: VisitRecord, visit: Visit) -> float | None:
    """Return the days from the session to the record, by dates or by offset columns."""
    if record.date and visit.date:
        return record.date.toordinal() - visit.date.toordinal()
    if record.offset_days is not None and visit.days_since_baseline is not None:
        return record.offset_days - visit.days_since_baseline
    return None


def _estimate_gap(record: VisitRecord, name: str, visit: Visit) -> float | None:
    """Return the days from the session to the record, where a label states a time."""
    record_days = record.label_days if record.offset_days is None else record.offset_days
    session_days = visit.days_since_baseline
    if session_days is None:
        session_days = parse_timing(name).days
    if record_days is None or session_days is None:
        return None
    return record_days - session_days


def _remove_incomparable_dates(records: list[VisitRecord], sessions: Mapping[str, Visit]) -> None:
    """Remove real dates if the sessions have shifted ones, and vice versa."""
    is_shifted = {visit.date.year <= LAST_SHIFTED_YEAR for visit in sessions.values() if visit.date}
    for record in records:
        if is_shifted and record.date and (record.date.year <= LAST_SHIFTED_YEAR) not in is_shifted:
            record.date = None


def _remove_contradicted_labels(records: list[VisitRecord], directories: DirectoryMatcher) -> None:
    """Remove each label whose time is over a year before the row's, as when visit codes restart.

    If the earliest dated record is the baseline, the dates then give the offsets of the others.
    """
    dates = [record.date for record in records if record.date]
    first_date = min(dates, default=None)
    starts_at_baseline = any(
        record.date == first_date and record.label_days == 0 for record in records
    )
    label_counts = Counter(record.label for record in records)
    for record in records:
        if not record.label or (label_days := record.label_days) is None:
            continue
        if directories.find_directory(record.label) and label_counts[record.label] == 1:
            continue
        elapsed_days = record.offset_days
        if elapsed_days is None and record.date and first_date:
            elapsed_days = (record.date - first_date).days
        if elapsed_days is not None and elapsed_days > label_days + DAYS_PER_YEAR:
            record.label = None
            if starts_at_baseline:
                record.offset_days = elapsed_days
