"""Recognising the columns of a phenotype table from its header."""

import re
from collections.abc import Collection

from bids_xai.dataset.session_labels import DAYS_PER_UNIT, Timing, parse_timing
from bids_xai.dataset.tables import simplify_text

DIAGNOSIS_COLUMNS = ("diagnosis", "dx")
GROUP_COLUMNS = ("researchgroup", "group")
"""These can also hold a trial's arms, so they count only in a dataset without DIAGNOSIS_COLUMNS."""
SCAN_AGE_COLUMNS = ("ageatscan", "ageatmri", "agescan", "agemri", "scanage", "mriage")
DEFAULT_COLUMNS = {
    "age": (*SCAN_AGE_COLUMNS, "age", "ageyears", "ageinyears", "ageyrs", "ageatvisit"),
    "sex": ("sex", "gender", "ptgender", "mf"),
    "diagnosis": (*DIAGNOSIS_COLUMNS, *GROUP_COLUMNS),
    "site": ("site", "siteid", "centre", "center"),
}
"""For each field, the simplified column names in order of preference."""
ACQUISITION_DATE_COLUMNS = (
    *("acqtime", "acqdate", "acquisitiondate", "scandate", "mridate", "studydate"),
)
DATE_COLUMNS = (
    *ACQUISITION_DATE_COLUMNS,
    *("examdate", "examinationdate", "visitdate", "sessiondate", "assessmentdate"),
    *("dateofvisit", "clinicaldate", "date"),
)
OFFSET_COLUMNS = {
    unit + suffix: DAYS_PER_UNIT[unit]
    for unit in ("days", "weeks", "months", "years")
    for suffix in ("sincebaseline", "frombaseline", "sincebl", "frombl", "bl", "tovisit", "")
    if unit + suffix != "years"  # could be an age, or years of education
} | {"monthbl": DAYS_PER_UNIT["month"], "mrdelay": 1.0}
"""The columns of time since baseline, with the days per unit."""
TIME_COLUMNS = frozenset((*DATE_COLUMNS, *OFFSET_COLUMNS))
MAX_WAVE_NUMBER = 20


class ColumnFilter:
    """Contains each simplified column name that can hold a time or one of the `names`."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self._cache: dict[object, bool] = {}

    def __contains__(self, column: object) -> bool:
        if column not in self._cache:
            self._cache[column] = column in TIME_COLUMNS or any(
                column == name or parse_wave(str(column), name) for name in self.names
            )
        return self._cache[column]


def parse_wave(column: str, name: str) -> str | None:
    """Return the visit label that `column` adds before or after `name`, or None.

    >>> parse_wave("agemriw2", "agemri"), parse_wave("baselineage", "age")
    ('w2', 'baseline')
    >>> parse_wave("ageatonset", "age") is None
    True
    """
    if column.startswith(name):
        label = column.removeprefix(name).removeprefix("at")
    elif column.endswith(name):
        label = column.removesuffix(name)
    else:
        return None
    if match := re.fullmatch(r"ses(?!sion)(.+)", label):
        return f"ses-{match[1]}"
    if parse_timing(label) == Timing() or (label.isdigit() and int(label) > MAX_WAVE_NUMBER):
        return None
    return label


def find_baseline_column(columns: Collection[str], name: str) -> str | None:
    """Return the one of `columns` that holds `name` at baseline, such as `age_bl`, or None."""
    return next(
        (column for column in columns if parse_wave(column, name) in ("bl", "baseline")), None
    )


def find_wave_columns(columns: Collection[str], name: str, *, field: str) -> dict[str, str]:
    """Return the columns that hold `name` for one visit each, by visit label."""
    if field not in ("age", "diagnosis") or name in GROUP_COLUMNS:
        return {}
    waves = {label: column for column in columns if (label := parse_wave(column, name))}
    # dx1 and dx2 are a primary and a secondary diagnosis; age2 beside age is its square.
    if field == "diagnosis" or name in columns or len(waves) == 1:
        waves = {label: column for label, column in waves.items() if not label.isdigit()}
    stages = (parse_timing(label).stage for label in waves)
    return waves if any(stage is None or stage > 0 for stage in stages) else {}


def has_column(columns: Collection[str], name: str, *, field: str) -> bool:
    """Whether `columns` hold `name` as a plain column, a baseline column or wave columns."""
    return bool(
        name in columns
        or find_baseline_column(columns, name)
        or find_wave_columns(columns, name, field=field)
    )


def strip_wave(column: str) -> str:
    """Return the simplified `column` without a trailing visit label.

    >>> strip_wave("AgeCog_W2"), strip_wave("age_at_entry")
    ('agecog', 'ageatentry')
    """
    for separator in re.finditer(r"[\W_]+", column):
        name = simplify_text(column[: separator.start()])
        if name and parse_wave(simplify_text(column), name):
            return name
    return simplify_text(column)


def is_age_like(column: str) -> bool:
    """Whether `column` has the word "age", as `AgeCog_W1` does and `Image` does not."""
    return bool(re.search(r"(?<![A-Za-z])(?:age|AGE)|Age(?![a-z])", column))
