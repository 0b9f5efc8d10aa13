"""Parsing dates in common formats. Ambiguous dates are rejected."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta

DAY_FIRST = "day first"
MONTH_FIRST = "month first"
YEAR_FIRST = "year first"
UNAMBIGUOUS = "clear"
FORMATS = {
    UNAMBIGUOUS: (
        *("%Y %m %d", "%Y %b %d", "%Y %B %d"),
        *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
    ),
    DAY_FIRST: ("%d %m %Y", "%d %m %y"),
    MONTH_FIRST: ("%m %d %Y", "%m %d %y"),
    YEAR_FIRST: ("%y %m %d",),
}
SPREADSHEET_EPOCH = datetime(1899, 12, 30)
TIME_OF_DAY = re.compile(r"[T ,]+\d{1,2}:\d\d.*$")


def parse_dates(cells: Iterable[str]) -> dict[str, datetime]:
    """Return the date of each of `cells`, the values of one column, that is unambiguous.

    The column has one field order: 25/03/2020 determines how 01/02/2021 is parsed.

    >>> parse_dates(["01/02/2021"])
    {}
    >>> parse_dates(["01/02/2021", "25/03/2020"])["01/02/2021"].month
    2
    """
    candidates_by_cell = {cell: _parse_candidates(cell) for cell in set(cells)}
    consistent_orders = set(FORMATS).intersection(
        *(
            candidates
            for candidates in candidates_by_cell.values()
            if candidates and UNAMBIGUOUS not in candidates
        )
    )
    dates = {}
    for cell, candidates in candidates_by_cell.items():
        possible_dates = {
            date
            for order, date in candidates.items()
            if order in consistent_orders or not consistent_orders
        }
        if (
            len(
                possible_dates := {candidates[UNAMBIGUOUS]}
                if UNAMBIGUOUS in candidates
                else possible_dates
            )
            == 1
        ):
            dates[cell] = possible_dates.pop()
    return dates


def _parse_candidates(cell: str) -> dict[str, datetime]:
    """Return the date that `cell` denotes under each field order that can parse it."""
    with suppress(ValueError):
        # Do not parse 01022020 as a date in the year 102.
        if (date := datetime.fromisoformat(cell)).year >= 1800:
            return {UNAMBIGUOUS: date.replace(tzinfo=None)}
    if re.fullmatch(r"[2-5]\d{4}([.,]\d+)?", cell):  # a spreadsheet's serial date
        return {UNAMBIGUOUS: SPREADSHEET_EPOCH + timedelta(float(cell.replace(",", ".")))}
    date_text = re.sub(
        r"(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b", "", TIME_OF_DAY.sub("", cell), flags=re.I
    )
    normalised_text = " ".join(re.findall(r"\d+|[^\W\d_]+", date_text))
    candidates = {}
    for order, formats in FORMATS.items():
        # A two-digit year comes first only in dates with hyphens, not slashes or dots.
        for date_format in formats if order != YEAR_FIRST or "-" in date_text else ():
            with suppress(ValueError):
                candidates[order] = datetime.strptime(normalised_text, date_format)
    return candidates
