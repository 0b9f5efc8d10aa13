"""Checks of a regression's target column, for numbers that would be read as other numbers."""

import re
from collections.abc import Sequence

from bids_xai.dataset.scans import Phenotype
from bids_xai.errors import BadDataError

MISSING_CODES = {-1, -4, -9, -99, -999, -9999, 88, 95, 96, 97, 98, 99, 888, 999, 8888, 9999}
"""ADNI, NACC and SPSS files mark a missing number with these."""
MIN_DISTINCT_VALUES = 3
GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def check_target_values(phenotypes: Sequence[Phenotype]) -> None:
    """Raise BadDataError if a value of `phenotypes` may be a missing-data code or is ambiguous."""
    sources = [phenotype.diagnosis_source for phenotype in phenotypes]
    values = [phenotype.value for phenotype in phenotypes if phenotype.value is not None]
    codes = find_missing_codes(values)
    # "1,234" has a decimal comma, unless the column also has numbers such as 987 or 1,234.5.
    has_thousands = any(
        source and re.fullmatch(r"-?\d{3}(\.\d+)?|.*,\d{3}[,.].*", source.cell)
        for source in sources
    )
    for phenotype, source in zip(phenotypes, sources, strict=True):
        if source is None:
            continue
        location = f"{source.path}, line {source.line}: {source.column} is {source.cell}"
        if phenotype.value in codes:
            raise BadDataError(
                f"{location}, far from the other values, which looks like a code for a missing "
                "value. Write n/a in such cells."
            )
        if has_thousands and GROUPED_DIGITS.fullmatch(source.cell):
            raise BadDataError(
                f"{location}, and its comma may separate thousands or decimals. Write the column "
                "without thousands separators, and with a decimal point."
            )


def find_missing_codes(values: list[float]) -> list[float]:
    """Return those of `MISSING_CODES` in `values` that are far outside the range of the others.

    >>> find_missing_codes([30, 29, 18, 24, 27, -4, 999]), find_missing_codes([3, 0.5, -2, -1, -4])
    ([-4, 999], [])
    """
    others = [value for value in values if value not in MISSING_CODES]
    if len(set(others)) < MIN_DISTINCT_VALUES:
        return []
    low = min(others)
    high = max(others)
    margin = high - low
    lower_limit = low - (min(margin, 1) if low >= 0 else margin)
    codes = sorted(set(values) & MISSING_CODES)
    return [code for code in codes if code < lower_limit or code > high + margin]
