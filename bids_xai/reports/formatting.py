"""Formats numbers, lists and region names for the reports. None is formatted as "n/a"."""

import math
import re

from bids_xai.reports.content import Row

MINUS = "\N{MINUS SIGN}"
UNDEFINED = "n/a"
MIDLINE_MM = 5


def format_fixed(value: float | None, digits: int = 2, *, signed: bool = False) -> str:
    """Return `value` with `digits` decimals, and with an explicit plus sign if `signed`."""
    if value is None:
        return UNDEFINED
    return f"{value:{'+' * signed}z,.{digits}f}".replace("-", MINUS)


def format_significant(value: float | None, digits: int = 2, *, signed: bool = False) -> str:
    """Return `value` with `digits` significant digits, and with a plus sign if `signed`.

    >>> format_significant(0.04567), format_significant(1234.5)
    ('0.046', '1,200')
    >>> format_significant(3e-7, signed=True)
    '+3e−7'
    """  # noqa: RUF002
    if value is None:
        return UNDEFINED
    rounded = float(f"{value:.{digits}g}")
    format_spec = ",.0f" if abs(rounded) >= 10 ** (digits - 1) else f".{digits}g"
    text = f"{rounded:{'+' * (signed and rounded != 0)}z{format_spec}}"
    return text.replace("e-0", "e-").replace("-", MINUS)


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a whole percentage, or "<1%" if a positive value rounds to zero."""
    if fraction is None:
        return UNDEFINED
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def format_score(probability: float | None) -> str:
    """Return `probability` with two decimals, but never 0.00 or 1.00, which imply certainty."""
    if probability is not None and not 0.005 < probability < 0.995:
        return "<0.01" if probability < 0.5 else ">0.99"
    return format_fixed(probability)


def format_centile(centile: float | None) -> str:
    """Return `centile` as an ordinal. The norms cannot resolve values below 1 or above 99.

    >>> [format_centile(value) for value in (0.2, 2.4, 4.7, 12, 51.2, 99.6)]
    ['<1st', '2nd', '4th', '12th', '52nd', '>99th']
    """
    if centile is None:
        return UNDEFINED
    if not 1 <= centile <= 99:
        return "<1st" if centile < 1 else ">99th"
    # Rounding toward the tails keeps a value on its side of the 5th and the 95th.
    rank = math.floor(centile) if centile < 50 else math.ceil(centile)
    suffix = "th" if 11 <= rank <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(rank % 10, "th")
    return f"{rank}{suffix}"


def format_count(number: int, singular: str, plural: str | None = None) -> str:
    """Return `number` and its noun. `plural` defaults to `singular` + "s"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def format_list(items: list[str]) -> str:
    """Return `items` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_coordinates(row: Row) -> str:
    """Return the peak coordinates of `row` as "x, y, z", in whole millimetres."""
    return ", ".join(format_fixed(row[f"peak_{axis}"], 0) for axis in "xyz")


def format_region(row: Row, include_side: bool = True) -> str:
    """Return the display name of the region in `row`, or its coordinates if it has no name.

    If `include_side` is false, the hemisphere is reported as unknown.

    >>> format_region({"name": "Inferior temporal", "side": "left"})
    'Left inferior temporal cortex'
    """
    if row["name"] is None and not include_side:
        return (
            f"Side unknown, at y = {format_fixed(row['peak_y'], 0)}, "
            f"z = {format_fixed(row['peak_z'], 0)}"
        )
    if row["name"] is None:
        side = "Left side" if row["peak_x"] < 0 else "Right side"
        location = side if abs(row["peak_x"]) > MIDLINE_MM else "Midline"
        return f"{location}, at ({format_coordinates(row)})"
    name = " ".join(word if word.isupper() else word.lower() for word in row["name"].split())
    # The atlas names cortex by an adjective alone.
    cortex = " cortex" if re.search("(al|form|cingulate|calcarine)$", name) else ""
    if not include_side:
        return f"{name[0].upper()}{name[1:]}{cortex}, side unknown"
    return f"{row['side'].capitalize()} {name}{cortex}"


def strip_directories(message: str) -> str:
    """Return `message` with absolute paths reduced to file names, since reports are shared.

    >>> strip_directories("/data/my study/sub-1/anat/sub-1_T1w.nii.gz: cut short.")
    'sub-1_T1w.nii.gz: cut short.'
    >>> strip_directories("/data/a.bval and /data/a.bvec differ. See docs/inputs.md.")
    'a.bval and a.bvec differ. See docs/inputs.md.'
    """
    return re.sub(r"(?<![^\s(])/(?:(?:(?![.,;] )[^/:\n])+(?<! )/)+(?=[^/\s]+\.\w)", "", message)
