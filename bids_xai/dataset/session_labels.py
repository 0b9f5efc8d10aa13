"""Parsing the time in a session label, and matching a table's labels to directories."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from bids_xai.dataset.tables import simplify_text

DAYS_PER_YEAR = 365.25
DAYS_PER_UNIT = {
    **dict.fromkeys(("d", "day", "days"), 1.0),
    **dict.fromkeys(("wk", "week", "weeks"), 7.0),
    **dict.fromkeys(("m", "mo", "month", "months"), DAYS_PER_YEAR / 12),
    **dict.fromkeys(("y", "yr", "year", "years"), DAYS_PER_YEAR),
}
UNIT = "|".join(DAYS_PER_UNIT)
FOLLOW_UP = "(?:followup|fu)"
TIME_PATTERN = re.compile(rf"{FOLLOW_UP}?(?:({UNIT})(\d{{1,5}})|(\d{{1,5}})({UNIT})){FOLLOW_UP}?")
# A longer number is a date or an identifier, and does not define an order.
VISIT_NUMBER_PATTERN = re.compile(
    r"(?:v|visit|t|tp|time|timepoint|w|wave|s|session|scan|mri?)?(\d{1,4})"
)


@dataclass(frozen=True)
class Timing:
    days: float | None = None
    """The number of days since baseline."""
    stage: float | None = None
    """Orders the labels that are words: baseline is 0, and follow-ups count from 1."""
    number: int | None = None

    @property
    def is_first(self) -> bool:
        return self.number in (0, 1) or (self.stage is not None and self.stage <= 0)


TIMING_BY_KEYWORD = {
    **dict.fromkeys(("sc", "scmri", "screen", "screening"), Timing(days=0, stage=-1)),
    **dict.fromkeys(("bl", "base", "baseline"), Timing(days=0, stage=0)),
    **dict.fromkeys(("pre", "preop", "before", "test", "first", "initial"), Timing(stage=0)),
    **dict.fromkeys(("post", "postop", "after", "retest"), Timing(stage=0.5)),
    **dict.fromkeys(("fu", "followup", "second"), Timing(stage=1)),
}


@lru_cache(maxsize=4096)
def parse_timing(label: str) -> Timing:
    """Return the time, stage or visit number that the session `label` encodes.

    >>> parse_timing("ses-M012") == parse_timing("y1"), parse_timing("ses-d0129").days
    (True, 129.0)
    """
    # OASIS-3 labels a visit OAS30001_ClinicalData_d0000.
    text = simplify_text(re.sub(r"^ses[-_]|^oas\d+_\w+_(?=d\d)|\.0+$", "", label.casefold()))
    if re.search(r"\d[.,]\d*[1-9]", label):  # y1.5 is not y15
        return Timing()
    if match := TIME_PATTERN.fullmatch(text):
        days = int(match[2] or match[3]) * DAYS_PER_UNIT[match[1] or match[4]]
        return Timing(days) if days else TIMING_BY_KEYWORD["baseline"]
    if match := re.fullmatch(rf"{FOLLOW_UP}(\d+)", text):
        return Timing(stage=int(match[1]))
    if match := VISIT_NUMBER_PATTERN.fullmatch(text):
        return Timing(number=int(match[1]))
    return TIMING_BY_KEYWORD.get(text, Timing())


def get_sort_keys(labels: Collection[str]) -> dict[str, float]:
    """Return a sort key for each of `labels`, or {} if they do not define a total order."""
    timings = {label: parse_timing(label) for label in labels}
    # A baseline sorts before the later visits on every scale.
    baseline_keys = {
        label: timing.stage - 1
        for label, timing in timings.items()
        if timing.stage is not None and timing.stage <= 0
    }
    for scale in ("days", "stage", "number"):
        keys = {label: getattr(timing, scale) for label, timing in timings.items()} | baseline_keys
        if len(set(keys.values()) - {None}) == len(keys):
            return keys
    return {}


class DirectoryMatcher:
    """Matches a table's label to a directory name: `01`, `1` and `SUB-01` may match sub-01."""

    def __init__(self, prefix: str, names: Iterable[str]) -> None:
        self.prefix = prefix
        self.names = set(names)
        self._names_by_key: dict[str, list[str]] = defaultdict(list)

    def _normalise_label(self, label: str) -> str:
        # Clinica renames ADNI's 002_S_0295 to sub-ADNI002S0295.
        unprefixed_label = re.sub(rf"^{self.prefix}[-_](adni(?=\d+s))?|\.0+$", "", label.casefold())
        return re.sub(r"(?<!\d)0+(?=\d)", "", simplify_text(unprefixed_label))

    def find_directory(self, label: str) -> str | None:
        """Return the directory name that matches `label`, or None if there is no unique match."""
        for name in (label, f"{self.prefix}-{label}"):
            if name in self.names:
                return name
        if not self._names_by_key:
            for name in self.names:
                self._names_by_key[self._normalise_label(name)].append(name)
        matches = self._names_by_key.get(self._normalise_label(label), [])
        return matches[0] if len(matches) == 1 else None


def match_sessions(labels: Collection[str], sessions: Collection[str]) -> dict[str, str]:
    """Map each of a table's `labels` to its unique match in `sessions`: by name, else by time.

    >>> match_sessions(["bl", "m48", "m60"], ["ses-M000", "ses-M048"])
    {'m48': 'ses-M048', 'bl': 'ses-M000'}
    """
    matcher = DirectoryMatcher("ses", sessions)
    session_by_label = {
        label: session for label in labels if (session := matcher.find_directory(label))
    }
    is_single_visit = len(labels) == len(sessions) == 1

    def is_same_timing(left: Timing, right: Timing) -> bool:
        return left == right != Timing()

    def are_both_baseline(left: Timing, right: Timing) -> bool:
        """Return whether both are first visits. ADNI's screening scan is labelled month 0."""
        return left.days == right.days == 0 or (
            is_single_visit and left.is_first and right.is_first
        )

    for is_match in (is_same_timing, are_both_baseline):
        unmatched_sessions = set(sessions) - set(session_by_label.values())
        for label in (label for label in labels if label not in session_by_label):
            matches = [
                name
                for name in unmatched_sessions
                if is_match(parse_timing(label), parse_timing(name))
            ]
            if len(matches) == 1:
                session_by_label[label] = matches[0]
    return session_by_label
