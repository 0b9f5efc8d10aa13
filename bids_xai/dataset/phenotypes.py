"""Joining each scan to its age, sex, diagnosis, site and time.

A value comes from the first of: a row for that session; the nearest visit's row; the participant's
own row; a baseline column, if the participant's only session is the baseline. A site that no table
gives comes from the scan's sidecars.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bids_xai.core.modality import MODALITIES
from bids_xai.core.task import MAX_NAME_LENGTH, RegressionTask, Task
from bids_xai.dataset.participant_rows import (
    NO_SESSION,
    WAVE_COLUMN,
    ParticipantRows,
    RowGroup,
    collect_rows,
    parse_offset_days,
)
from bids_xai.dataset.phenotype_columns import SCAN_AGE_COLUMNS, is_age_like
from bids_xai.dataset.phenotype_parsing import CellParser, UnreadableError
from bids_xai.dataset.phenotype_tables import BASELINE_SUFFIX, PhenotypeTables
from bids_xai.dataset.scans import Phenotype, Scan, ValueSource
from bids_xai.dataset.session_labels import DAYS_PER_YEAR, parse_timing
from bids_xai.dataset.sidecars import Sites
from bids_xai.dataset.symlink_tree import find_image_files
from bids_xai.dataset.tables import Row, parse_number, simplify_text
from bids_xai.dataset.target_values import check_target_values
from bids_xai.dataset.visit_matching import MAX_VISIT_GAP_DAYS
from bids_xai.dataset.visits import AgeEstimate, Timeline
from bids_xai.errors import BadDataError, UsageError
from bids_xai.settings import Settings

logger = logging.getLogger(__name__)

FIELDS = ("age", "sex", "diagnosis", "site")
MAX_LISTED_ITEMS = 10
MAX_LISTED_COLUMNS = 60
OASIS_3_COLUMNS = {"source_session_id", "dx1", "cdr", "sumbox"}
OASIS_3_WARNING = (
    "These tables look like those of Clinica's OASIS-3 converter, which can give a person someone "
    "else's dx1 and cdr. Take the diagnoses from OASIS-3's own tables."
)


class Phenotypes:
    """The values of one dataset's tables, for one task."""

    def __init__(self, settings: Settings, task: Task) -> None:
        self.task = task
        self.cell_parser = CellParser(settings, task)
        diagnosis_column = task.column
        age_column = settings.age_column
        if task.covariate == "age":  # The timeline gives the age at each scan.
            diagnosis_column = settings.diagnosis_column if settings.target_column else None
            if simplify_text(task.column or "") != "age":
                age_column = task.column
        self.tables = PhenotypeTables(
            settings.bids_dir, diagnosis_column=diagnosis_column, age_column=age_column
        )
        self.unmatched_visits: list[str] = []

    def resolve_participant(self, participant: str) -> dict[str | None, Phenotype]:
        """Return the phenotypes of `participant` by session; the key None is for no session."""
        rows = collect_rows(self.tables, participant)
        self.unmatched_visits += [
            f"{participant} {visit}" for visit in dict.fromkeys(rows.unmatched)
        ]
        by_visit: dict[str | None, Phenotype]
        if len(rows.by_visit) == 1:
            by_visit = dict.fromkeys([None, *rows.sessions], self._resolve_single_visit(rows))
        else:
            by_visit = self._resolve_visits(participant, rows)
        diagnoses = {phenotype.diagnosis for phenotype in by_visit.values()} - {None}
        converts = len(diagnoses) > 1
        if NO_SESSION in by_visit:
            by_visit[None] = by_visit.pop(NO_SESSION)
        return {
            label: self._add_label(replace(phenotype, converts=converts))
            for label, phenotype in by_visit.items()
        }

    def _resolve_single_visit(self, rows: ParticipantRows) -> Phenotype:
        groups = rows.all_groups
        phenotype = self._resolve_fields(groups)
        baseline = self._resolve_baseline(rows, rows.sessions[0])
        if phenotype.age_source is None:
            phenotype = replace(
                phenotype,
                age=baseline.age,
                age_source=baseline.age_source,
                unreadable=phenotype.unreadable + baseline.unreadable,
            )
        if phenotype.diagnosis_source is None:
            phenotype = _copy_diagnosis(phenotype, baseline)
        sex = phenotype.sex or baseline.sex
        return replace(phenotype, sex=sex, site=phenotype.site or baseline.site, days=0.0, visit=0)

    def _resolve_baseline(self, rows: ParticipantRows, label: str) -> Phenotype:
        """Return what the baseline columns say of the participant's earliest visit, `label`."""
        baseline = self._resolve_fields(rows.all_groups, suffix=BASELINE_SUFFIX)
        elapsed_days = _get_days_since_baseline(rows, label)
        if elapsed_days is None:
            return Phenotype(sex=baseline.sex, site=baseline.site)
        if elapsed_days > MAX_VISIT_GAP_DAYS:
            baseline = _copy_diagnosis(baseline, Phenotype())
        if baseline.age is None or not elapsed_days:
            return baseline
        return replace(
            baseline,
            age=round(baseline.age + elapsed_days / DAYS_PER_YEAR, 2),
            age_source=_add_elapsed_days(baseline.age_source, elapsed_days),
        )

    def _resolve_visits(
        self, participant: str, rows: ParticipantRows
    ) -> dict[str | None, Phenotype]:
        general = self._resolve_fields(rows.general)
        stated = {label: self._resolve_fields(groups) for label, groups in rows.by_visit.items()}
        visits = {
            label: replace(visit, age=stated[label].age) for label, visit in rows.visits.items()
        }
        timeline = Timeline(visits, rows.sessions)
        age_phenotype = general
        age_visit = _find_age_visit(general, rows, timeline)
        if general.age is None and timeline.is_dated and timeline.baseline:
            age_phenotype = self._resolve_baseline(rows, timeline.baseline)
            age_visit = timeline.baseline
        ages = timeline.estimate_ages(age_phenotype.age, age_visit)
        if age_visit is None and age_phenotype.age is not None:
            # If only one session has MRI (others may have EEG), the age applies to that one.
            directory = self.tables.root / participant
            imaging_sessions = [
                session
                for session in rows.sessions
                if any(find_image_files(directory / session, MODALITIES))
            ]
            if len(imaging_sessions) == 1:
                ages.setdefault(imaging_sessions[0], AgeEstimate(age_phenotype.age, None))
        sexes = {phenotype.sex for phenotype in stated.values()} - {None}
        sex = general.sex or (sexes.pop() if len(sexes) == 1 else None)
        diagnosed = [phenotype for phenotype in stated.values() if phenotype.diagnosis_source]
        # If visits have diagnoses, the participant-level one applies at most to the baseline.
        is_baseline_diagnosis = all(
            phenotype.diagnosis == general.diagnosis
            or (phenotype.diagnosis_source and phenotype.diagnosis_source.method == WAVE_COLUMN)
            for phenotype in diagnosed
        )
        by_visit: dict[str | None, Phenotype] = {None: replace(general, sex=sex)}
        for label, phenotype in stated.items():
            inherits = not diagnosed or (label == timeline.baseline and is_baseline_diagnosis)
            if inherits and phenotype.diagnosis_source is None:
                phenotype = _copy_diagnosis(phenotype, general)
            is_incomplete = phenotype.age is None or phenotype.sex is None
            if age := ages.get(label):
                origin = age_phenotype if age.source_visit is None else stated[age.source_visit]
                source = _add_elapsed_days(origin.age_source, age.elapsed_days)
                phenotype = replace(phenotype, age=age.years, age_source=source)
            elif phenotype.age is not None:
                phenotype = replace(phenotype, age=None, age_source=None)
            by_visit[label] = replace(
                phenotype,
                sex=phenotype.sex or sex,
                site=phenotype.site or general.site,
                unreadable=phenotype.unreadable + (general.unreadable if is_incomplete else ()),
                days=timeline.days.get(label),
                visit=timeline.ranks.get(label),
            )
        return by_visit

    def _resolve_fields(self, groups: list[RowGroup], *, suffix: str = "") -> Phenotype:
        """Take each field from the first of `groups` that has a cell for it."""
        values: dict[str, Any] = {}
        sources = {}
        errors = []
        for field in FIELDS:
            key = field + suffix
            for group in groups:
                rows = [row for row in group.rows if key in row.cells]
                # The timeline derives an age from a visit on another day.
                if not rows or (field == "age" and not group.is_same_visit):
                    continue
                method = "baseline column" if suffix else group.method
                try:
                    parsed_values = {self._parse_cell(row, field, key) for row in rows}
                except UnreadableError as error:
                    errors.append(str(error))
                    method = "unreadable value"
                else:
                    if len(parsed_values) == 1:
                        values[field] = parsed_values.pop()
                    else:
                        self._warn_of_conflict(rows, field, key)
                        method = "conflicting rows"
                row = rows[0]
                column = row.header[row.columns[key]]
                sources[field] = ValueSource(row.path, row.line, column, row.cells[key], method)
                break
        return Phenotype(
            **values,
            unreadable=tuple(errors),
            diagnosis_source=sources.get("diagnosis"),
            age_source=sources.get("age"),
        )

    def _parse_cell(self, row: Row, field: str, key: str) -> object:
        metadata = self.tables.get_column_metadata(row.path, row.header[row.columns[key]])
        try:
            return getattr(self.cell_parser, f"parse_{field}")(row.cells[key], metadata)
        except UnreadableError as error:
            raise UnreadableError(f"{row.location}: {error}") from None

    def _warn_of_conflict(self, rows: list[Row], field: str, key: str) -> None:
        label = rows[0].cells.get("participant_id") or rows[0].cells["session_id"]
        cells = ", ".join(f"{row.cells[key]!r} on line {row.line}" for row in rows)
        self.tables.add_warning(
            f"{rows[0].path}: the rows of {label} conflict on {field} ({cells}), so it counts as "
            "missing. Keep one row, or distinguish them by a session_id column or by dates."
        )

    def _add_label(self, phenotype: Phenotype) -> Phenotype:
        if not isinstance(self.task, RegressionTask):
            return replace(phenotype, label=self.task.get_label(phenotype.diagnosis))
        if self.task.covariate == "age":
            value = phenotype.age
        else:  # The target's column was read in place of the diagnosis.
            source = phenotype.diagnosis_source if self.task.column else None
            value = parse_number(phenotype.diagnosis) if source and phenotype.diagnosis else None
            phenotype = replace(phenotype, diagnosis=None, diagnosis_source=source, converts=False)
        return replace(phenotype, value=value, label=None if value is None else 0)

    def find_unit(self, scans: Iterable[Scan]) -> str | None:
        """Return the Units that a table's sidecar gives for the target column of `scans`."""
        sources = (scan.phenotype.diagnosis_source for scan in scans)
        source = next(filter(None, sources), None)
        metadata = self.tables.get_column_metadata(source.path, source.column) if source else {}
        unit = " ".join(str(metadata.get("Units", "")).split())
        return unit if unit.isprintable() and 0 < len(unit) <= MAX_NAME_LENGTH else None


def _find_age_visit(general: Phenotype, rows: ParticipantRows, timeline: Timeline) -> str | None:
    """Return the visit to which the age in the participant's own row refers, if it is known."""
    source = general.age_source
    is_scan_age = source is not None and simplify_text(source.column) in SCAN_AGE_COLUMNS
    # An earlier clinical record that has only a date need not be the study's baseline.
    if is_scan_age or timeline.baseline in rows.date_only_visits:
        return next((label for label, rank in timeline.ranks.items() if rank == 0), None)
    return timeline.baseline


def _copy_diagnosis(target: Phenotype, source: Phenotype) -> Phenotype:
    return replace(target, diagnosis=source.diagnosis, diagnosis_source=source.diagnosis_source)


def _add_elapsed_days(source: ValueSource | None, days: float) -> ValueSource | None:
    if source is None or not round(days):
        return source
    operation = "plus" if days > 0 else "minus"
    return replace(source, method=f"{source.method}, {operation} {abs(days):.0f} days")


def _get_days_since_baseline(rows: ParticipantRows, label: str) -> float | None:
    """Return the earliest visit's time: 0 unless it is stated; None for an undated follow-up."""
    visit_rows = [row for group in rows.by_visit[label] for row in group.rows]
    offsets = [rows.visits[label].days_since_baseline]
    labels = [label]
    if label == NO_SESSION:
        visit_rows += [row for group in rows.general for row in group.rows]
        offsets += map(parse_offset_days, visit_rows)
    labels += [row.cells["session_id"] for row in visit_rows if "session_id" in row.cells]
    timings = [parse_timing(name) for name in labels]
    for candidates in (offsets, [timing.days for timing in timings]):
        if stated := [days for days in candidates if days is not None]:
            return min(stated)
    is_follow_up = any(timing.stage or timing.number for timing in timings)
    return None if is_follow_up and not any(timing.is_first for timing in timings) else 0.0


def add_phenotypes(scans: list[Scan], settings: Settings, task: Task) -> list[Scan]:
    """Join scans to the dataset's tables, and log conflicts and unmatched rows.

    Args:
        scans: Scans of the dataset in `settings.bids_dir`.
        settings: The options that name columns and labels.
        task: The classes, or the quantity, that the diagnosis column holds.

    Returns:
        The same scans in the same order, each with its `phenotype`.
    """
    phenotypes = Phenotypes(settings, task)
    sites = Sites()
    phenotypes_by_participant = {
        participant: phenotypes.resolve_participant(participant)
        for participant in sorted({scan.participant_id for scan in scans})
    }

    def add_phenotype(scan: Scan) -> Scan:
        phenotype = phenotypes_by_participant[scan.participant_id].get(scan.session_id, Phenotype())
        return replace(
            scan, phenotype=replace(phenotype, site=phenotype.site or sites.get_site(scan))
        )

    scans = list(map(add_phenotype, scans))
    if scans:
        _log_table_warnings(scans, phenotypes, settings)
        _check_age_column(phenotypes.tables, settings)
    if scans and (settings.analysis_level == "group" or settings.diagnosis_column):
        _check_target_column(scans, phenotypes, settings)
        _check_diagnosis_column(phenotypes.tables, task)
    return scans


def _log_table_warnings(scans: list[Scan], phenotypes: Phenotypes, settings: Settings) -> None:
    tables = phenotypes.tables
    messages = [
        *tables.warnings,
        *dict.fromkeys(message for scan in scans for message in scan.phenotype.unreadable),
    ]
    for message in messages[:MAX_LISTED_ITEMS]:
        logger.warning("%s", message)
    if len(messages) > MAX_LISTED_ITEMS:
        logger.warning("... and %d more problems in the tables.", len(messages) - MAX_LISTED_ITEMS)
    if tables.unknown_participants and not settings.participant_label:
        labels = format_names(tables.unknown_participants)
        logger.warning("participants.tsv has rows without a directory: %s.", labels)
    if phenotypes.unmatched_visits:
        logger.warning(
            "These rows match no session directory: %s. A row joins a session by its label, or as "
            "the nearest visit within %d days; dates take precedence over labels.",
            format_names(phenotypes.unmatched_visits),
            MAX_VISIT_GAP_DAYS,
        )
    listed = tables.participants.rows
    if listed and (unlisted := sorted({scan.participant_id for scan in scans} - listed.keys())):
        logger.warning("participants.tsv has no row for %s.", format_names(unlisted))


def _check_age_column(tables: PhenotypeTables, settings: Settings) -> None:
    if settings.age_column and not tables.has_dataset_column("age"):
        raise UsageError(
            f"--age-column {settings.age_column}: no table in {tables.dataset_root} has that "
            "column. The columns are: "
            f"{format_names(tables.headers, max_count=MAX_LISTED_COLUMNS) or 'none'}."
        )
    candidates = list(filter(is_age_like, tables.headers))
    if candidates and not settings.age_column and "age" not in tables.selected_fields:
        logger.warning(
            "No age column was found, so no scan has an age. If one of %s holds the age at the "
            "scan, name it with --age-column.",
            format_names(candidates),
        )


def _check_diagnosis_column(tables: PhenotypeTables, task: Task) -> None:
    has_diagnoses = "diagnosis" in tables.selected_fields
    if not has_diagnoses and (task.classes or (task.column and task.covariate != "age")):
        logger.warning(
            "No diagnosis column was found: no table has %s. The columns are: %s. Name one with "
            "--diagnosis-column, or add it to participants.tsv.",
            task.column or "diagnosis, dx, research_group or group",
            format_names(tables.headers, max_count=MAX_LISTED_COLUMNS) or "none",
        )
    uses_oasis_3_column = not OASIS_3_COLUMNS.isdisjoint(tables.names["diagnosis"])
    if tables.headers.keys() >= OASIS_3_COLUMNS and (not has_diagnoses or uses_oasis_3_column):
        logger.warning("%s", OASIS_3_WARNING)


def _check_target_column(scans: list[Scan], phenotypes: Phenotypes, settings: Settings) -> None:
    """Check that `--target-column` exists, and that its numbers are unambiguous."""
    if not settings.target_column:
        return
    tables = phenotypes.tables
    field = "age" if phenotypes.task.covariate == "age" else "diagnosis"
    if not tables.has_dataset_column(field):
        raise UsageError(
            f"--target-column {settings.target_column}: no table in {tables.dataset_root} has "
            "that column. The columns are: "
            f"{format_names(tables.headers, max_count=MAX_LISTED_COLUMNS) or 'none'}."
        )
    if field != "age":
        check_target_values([scan.phenotype for scan in scans])


def require_readable(scans: Iterable[Scan]) -> None:
    """Raise BadDataError if any of `scans` has an age or sex cell that cannot be parsed.

    Otherwise training would treat a misspelt value as missing.
    """
    if message := next((error for scan in scans for error in scan.phenotype.unreadable), None):
        raise BadDataError(message)


def format_names(names: Iterable[str], *, max_count: int = MAX_LISTED_ITEMS) -> str:
    """Return the first `max_count` of `names`, comma-separated, and the count of the rest."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
