"""Parsing age, sex, diagnosis and site cells. Numeric codes need an explicit mapping."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from bids_xai.core.task import BinaryTask, ClassificationTask, Task
from bids_xai.dataset.tables import simplify_text
from bids_xai.errors import UsageError
from bids_xai.settings import Settings

AD_LABELS = (
    *("AD", "Alzheimer", "Alzheimer's", "Alzheimer disease", "Alzheimer's disease", "Dementia"),
    *("AD dementia", "Alzheimer's dementia", "probable AD", "demented", "DAT"),
    *("Alzheimer's disease dementia", "probable Alzheimer's disease", "dementia due to AD"),
    *("EOAD", "LOAD"),
)
CN_LABELS = (
    *("CN", "HC", "NC", "NL", "CTL", "CTRL", "control", "controls", "normal", "healthy"),
    *("healthy control", "normal control", "cognitively normal", "cognitively normal control"),
    *("cognitively unimpaired", "nondemented", "CON", "CU", "normal cognition"),
    *("cognitively healthy", "healthy volunteer"),
)
MCI_LABELS = (
    *("MCI", "mild cognitive impairment", "EMCI", "LMCI", "early MCI", "late MCI", "aMCI"),
    "amnestic MCI",
)
FILLERS = re.compile(
    r"\b(group|cohort|(patient|subject|participant|individual)s?( with)?)\b", re.IGNORECASE
)
"""Words that a description adds to a class name, as in "Healthy Control Group"."""
PARENTHESES = re.compile(r"\(([^()]*)\)")
OTHER_CONDITIONS = re.compile(
    r"\b(?:(?:bv)?ftl?d|dlb|lbd|pdd?|[aelps]?mci|nph|vad|vd|psp|cb[ds]|als|ppa|msa|cjd|mdd|cind"
    r"|fronto\W?temporal|lewy|parkinson\w*|huntington\w*|vascular|hydrocephalus|autis\w+"
    r"|anxiety|mild cognitive|(?:non\W?)?converters?)\b",
    re.IGNORECASE,
)
"""Conditions that are neither AD nor CN, whatever the rest of a cell or its description says."""
EXCLUSION = re.compile(
    r"\b(?:no|not|non(?!\W?converter)|neither|never|without|exclu\w+|free|absence|matched|for)\b",
    re.IGNORECASE,
)
"""The conditions that a description names after one of these words are not the participant's."""
FEMALE_LABELS = ("F", "female", "woman")
MALE_LABELS = ("M", "male", "man")
OTHER_SEX_LABELS = ("O", "other", "U", "X", "intersex", "nonbinary")

AGE_PATTERN = re.compile(
    r"(?:>=?|≥)?\s*\+?(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?)\s*\+?\s*(y|yrs?|years?)?\.?", re.I
)
UNITS_PER_YEAR = {"year": 1.0, "yr": 1.0, "y": 1.0, "month": 12.0, "week": 52.1775, "day": 365.25}
MAX_AGE_YEARS = 125


class UnreadableError(ValueError):
    """A non-empty cell whose value cannot be parsed unambiguously."""


def normalise_code(text: str) -> str:
    """Return a comparison key for `text`: 1, 1.0 and 1,0 are equal, but 0.5 and 5 are not."""
    with suppress(ValueError):
        return repr(float(text.replace(",", ".")))
    # AD+ and AD? are not AD, "CDR <1" is not "CDR 1", and 1-12 is not 11-2.
    separated = re.split(r"(?<=\d)[\W_]+(?=\d)", text)
    return ".".join(map(simplify_text, separated)) + "".join(re.findall(r"[+?<>≤≥]|-$", text))


def _build_class_map(labels: dict[str, tuple[Iterable[str], Iterable[str]]]) -> dict[str, str]:
    """Map normalised labels to class names. A class's user labels replace its default labels."""
    default_map = {
        normalise_code(label): name
        for name, (user_labels, default_labels) in labels.items()
        if not user_labels
        for label in default_labels
    }
    # A class's own name wins over another's default labels, as in CN EMCI MCI.
    default_map |= {
        normalise_code(name): name for name, (user_labels, _) in labels.items() if not user_labels
    }
    user_map: dict[str, str] = {}
    for name, (user_labels, _) in labels.items():
        for label in user_labels:
            if (other := user_map.setdefault(normalise_code(label), name)) != name:
                raise UsageError(f"The label {label!r} is given for both {other} and {name}.")
    return default_map | user_map


def _get_level_description(cell: str, column_metadata: dict[str, Any]) -> str | None:
    """Return the description of `cell` under Levels in the column's sidecar entry, or None."""
    levels = column_metadata.get("Levels")
    for code, level in levels.items() if isinstance(levels, dict) else ():
        if normalise_code(code) == normalise_code(cell):
            return str(level.get("Description", code) if isinstance(level, dict) else level)
    return None


def _look_up_class(
    cell: str, column_metadata: dict[str, Any], class_map: dict[str, str]
) -> str | None:
    level = _get_level_description(cell, column_metadata) or ""
    exact_match = class_map.get(normalise_code(cell)) or class_map.get(normalise_code(level))
    return (
        exact_match or _parse_description(level, class_map) or _parse_description(cell, class_map)
    )


def _parse_description(text: str, class_map: dict[str, str]) -> str | None:
    """Return the class that `text` names, ignoring FILLERS and a plural.

    Text in parentheses must name the same class, or abbreviate the text outside them.

    >>> class_map = {"dementia": "AD", "ad": "AD", "control": "CN"}
    >>> texts = ("Dementia (AD)", "Dementia (FTD)", "Control (C)")
    >>> [_parse_description(text, class_map) for text in texts]
    ['AD', None, 'CN']
    """
    name = FILLERS.sub("", PARENTHESES.sub("", text).replace("_", " ")).strip()
    singular = re.sub(r"(?<=control)s$|(?<=volunteer)s$", "", name.casefold())
    class_name = class_map.get(normalise_code(name)) or class_map.get(normalise_code(singular))
    for qualifier in PARENTHESES.findall(text):
        default = class_name if _is_abbreviation(qualifier, PARENTHESES.sub("", text)) else None
        if class_map.get(normalise_code(qualifier), default) != class_name:
            return None
    return class_name


def _is_abbreviation(abbreviation: str, text: str) -> bool:
    """Whether `text` starts with the first letter of `abbreviation` and has the rest in order."""
    letters = simplify_text(abbreviation)
    remaining = iter(simplify_text(text))
    starts_equally = bool(letters) and simplify_text(text).startswith(letters[0])
    return starts_equally and all(letter in remaining for letter in letters)


def _mentions_other_condition(text: str) -> bool:
    return bool(OTHER_CONDITIONS.search(EXCLUSION.split(text.replace("_", " "))[0]))


def _normalise_site(cell: str) -> tuple[str, ...]:
    """Return a key that ignores case, spacing and a number's padding, but not word boundaries.

    >>> _normalise_site("Site 07") == _normalise_site("site_7"), _normalise_site("7.0")
    (True, ('7',))
    """
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", re.sub(r"['\u2019]", "", cell.casefold()))
    # Punctuation between digits is significant, as in 1-12, 11-2 and 1.12.
    tokens = re.split(r"(\d+(?:[-_./,]\d+)*)|[\s_./,]+|(?<=\w)-(?=\w)", text)
    return tuple(token.lstrip("0") or "0" for token in tokens if token)


def _get_default_labels(name: str) -> tuple[str, ...]:
    """Return the spellings of the class `name`: many for AD, CN and MCI, in any letter case."""
    spellings = {labels[0]: labels for labels in (AD_LABELS, CN_LABELS, MCI_LABELS)}
    return spellings.get(name.upper(), (name,))


def normalise_class_name(spelling: str) -> str:
    """Return "AD" or "CN" if `spelling` is one of their default labels, else `spelling`."""
    matches = (
        default_labels[0]
        for default_labels in (AD_LABELS, CN_LABELS)
        if normalise_code(spelling) in map(normalise_code, default_labels)
    )
    return next(matches, spelling)


class CellParser:
    """Parses table cells. Each method takes a cell and its column's entry in the JSON sidecar."""

    def __init__(self, settings: Settings, task: Task) -> None:
        self.task = task
        self.sites: dict[tuple[str, ...], str] = {}
        # A regression on age keeps the diagnoses, by which the report groups its estimates.
        classification = task if isinstance(task, ClassificationTask) else BinaryTask()
        requested_labels = classification.requested_labels
        self.requested_codes = {
            normalise_code(label) for labels in requested_labels.values() for label in labels
        }
        self.diagnoses = _build_class_map(
            {name: (labels, _get_default_labels(name)) for name, labels in requested_labels.items()}
        )
        self.sexes = _build_class_map(
            {"F": (settings.female_labels, FEMALE_LABELS), "M": (settings.male_labels, MALE_LABELS)}
        )

    def parse_diagnosis(self, cell: str, column: dict[str, Any]) -> str:
        """Return the class name for `cell`, or else its text, annotated if it resembles a class."""
        level = _get_level_description(cell, column) or ""
        class_of_cell = _look_up_class(cell, column, self.diagnoses)
        if class_of_cell and not self._is_contradicted(class_of_cell, cell, level):
            return class_of_cell
        if level and _look_up_class(cell, {}, self.diagnoses):
            return f"{cell} ({level})"
        # If --ad-labels has other values, the text "AD" must not be taken for that class.
        return (
            f"{cell} (not selected)" if cell.upper() in map(str.upper, self.task.classes) else cell
        )

    def _is_contradicted(self, name: str, cell: str, level: str) -> bool:
        """Whether the cell or its description rules out the default class `name`."""
        is_requested = not self.requested_codes.isdisjoint(
            (normalise_code(cell), normalise_code(level))
        )
        if is_requested or name.upper() not in (AD_LABELS[0], CN_LABELS[0]):
            return False
        if _mentions_other_condition(cell) or _mentions_other_condition(level):
            return True
        if described := _parse_description(level, self.diagnoses):
            return described != name
        # A class's name with a short qualifier, such as "Control (SCD)".
        is_qualified = bool(re.search(r"\([A-Z]{2,5}\)", level))
        return is_qualified and bool(_parse_description(PARENTHESES.sub("", level), self.diagnoses))

    def parse_sex(self, cell: str, column: dict[str, Any]) -> str | None:
        """Return "F", "M", or None for OTHER_SEX_LABELS. Raise UnreadableError for other values."""
        sex = _look_up_class(cell, column, self.sexes)
        if sex or _look_up_class(
            cell, column, dict.fromkeys(map(normalise_code, OTHER_SEX_LABELS), "other")
        ):
            return sex
        raise UnreadableError(
            f"the sex {cell!r} is not F or M. Give its meaning under Levels in the table's JSON "
            "sidecar, or pass --female-labels and --male-labels."
        )

    def parse_age(self, cell: str, column: dict[str, Any]) -> float:
        """Return the age in years. Raise UnreadableError if it is invalid or out of range."""
        units = simplify_text(str(column.get("Units", "year"))).removesuffix("s")
        if (match := AGE_PATTERN.fullmatch(cell)) and (match[2] or units in UNITS_PER_YEAR):
            years = float(match[1].replace(",", ".")) / (1 if match[2] else UNITS_PER_YEAR[units])
            if 0 < years <= MAX_AGE_YEARS:
                return years
        raise UnreadableError(
            f"the age {cell!r} is not a number of years up to {MAX_AGE_YEARS}. Write one number, "
            "or n/a; Units in the table's JSON sidecar may be years, months, weeks or days."
        )

    def parse_site(self, cell: str, column: dict[str, Any]) -> str:
        """Return the first spelling seen of the site in `cell`. Case is ignored, and 7.0 is 7."""
        return self.sites.setdefault(_normalise_site(cell), cell)
