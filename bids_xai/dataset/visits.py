"""A participant's timeline: the days since the first visit, the visit order and the ages."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, time

from bids_xai.dataset.session_labels import DAYS_PER_YEAR, get_sort_keys, parse_timing

Days = dict[str, float]
"""Times in days by visit label, relative to an arbitrary origin."""


@dataclass(frozen=True)
class Visit:
    """The values that the tables state for this visit, without derived ones."""

    date: datetime | None = None
    days_since_baseline: float | None = None
    age: float | None = None


@dataclass(frozen=True)
class AgeEstimate:
    years: float
    source_visit: str | None
    """The visit whose stated age it derives from; None for the participant-level age."""
    elapsed_days: float = 0.0
    """The time that was added to the stated age."""


class Timeline:
    """Visit times from dates, else ages, else labels. Lower-priority sources fill missing times.

    Args:
        visits: The visits by label, including those that have only a table row, whose ages are also
            used.
        sessions: The labels that have a directory. `days` and `ranks` count from the earliest.
    """

    def __init__(self, visits: Mapping[str, Visit], sessions: list[str]) -> None:
        self._visits = visits
        dates: Days = {
            label: visit.date.toordinal() for label, visit in visits.items() if visit.date
        }
        offsets = {
            label: days
            for label, visit in visits.items()
            if (days := visit.days_since_baseline) is not None
        }
        label_times = {
            label: days for label in visits if (days := parse_timing(label).days) is not None
        }
        self.is_dated = len(_merge_times(dates, offsets)) > 1
        self._ages = _get_stated_ages(visits, _merge_times(dates, offsets, label_times))
        age_times = {label: age * DAYS_PER_YEAR for label, age in self._ages.items()}
        # Ages in whole years can be equal at two visits.
        are_ages_distinct = len(set(age_times.values())) == len(age_times)
        self._times = _merge_times(
            dates, offsets, age_times if are_ages_distinct else {}, label_times
        )
        self.ranks = self._compute_ranks(sessions)
        first_session = min(self.ranks, key=self.ranks.__getitem__, default="")
        self.days: Days = {first_session: 0.0} if first_session else {}
        if first_session in self._times:
            timed_sessions = (label for label in self.ranks if label in self._times)
            self.days |= {
                label: round(float(self._times[label] - self._times[first_session]), 2)
                for label in timed_sessions
            }
        # If a table-only visit cannot be ordered, find the baseline among the other visits.
        orderable_visits = [*sessions, *(label for label in self._times if label not in sessions)]
        ranks = self._compute_ranks(list(visits))
        ranks = ranks if len(ranks) == len(visits) else self._compute_ranks(orderable_visits)
        earliest = [label for label, rank in ranks.items() if rank == 0]
        self.baseline = earliest[0] if earliest and ranks.keys() >= set(sessions) else None
        """The earliest visit, with or without a directory; None if it is unknown."""

    def _compute_ranks(self, labels: list[str]) -> dict[str, int]:
        if len(labels) == 1:
            return {labels[0]: 0}
        label_order = get_sort_keys(labels)
        timed_labels = [label for label in labels if label in self._times]
        keys: dict[str, tuple[object, ...]]
        if label_order and len(timed_labels) < len(labels):
            keys = {label: (label_order[label],) for label in labels}
            # Use the label order only if it is consistent with the known times.
            times = [
                self._times[label] for label in sorted(timed_labels, key=label_order.__getitem__)
            ]
            if times == sorted(times):
                return _compute_dense_ranks(keys)
        if len(timed_labels) < 2:
            return {}
        keys = {
            label: (self._times[label], self._get_time_of_day(label), label_order.get(label, 0))
            for label in timed_labels
        }
        return _compute_dense_ranks(keys)

    def _get_time_of_day(self, label: str) -> time:
        date = self._visits[label].date
        return date.time() if date else time()

    def estimate_ages(self, age: float | None, visit: str | None) -> dict[str, AgeEstimate]:
        """Return each visit's own age, else the nearest known one plus the time between them.

        Args:
            age: The participant's age, used if the visits' own ages do not give that at `visit`.
            visit: The label of the visit at which the participant had `age`, if it is known.
        """
        stated = {label: AgeEstimate(years, label) for label, years in self._ages.items()}
        is_derivable = visit in self._times and not self._times.keys().isdisjoint(stated)
        if age is not None and visit and not is_derivable:
            stated.setdefault(visit, AgeEstimate(age, None))
        anchors = [label for label in stated if label in self._times]
        derived = {}
        for label, days in self._times.items() if anchors else ():
            _, _, anchor = min(
                (abs(days - self._times[candidate]), index, candidate)
                for index, candidate in enumerate(anchors)
            )
            elapsed_days = days - self._times[anchor]
            years = round(stated[anchor].years + elapsed_days / DAYS_PER_YEAR, 2)
            derived[label] = AgeEstimate(years, stated[anchor].source_visit, elapsed_days)
        return derived | stated


def _get_stated_ages(visits: Mapping[str, Visit], times: Days) -> dict[str, float]:
    """Return the stated ages without stale repeats: ADNIMERGE has the baseline age in every row."""
    ages = {label: visit.age for label, visit in visits.items() if visit.age is not None}
    timed_labels = sorted((label for label in ages if label in times), key=times.__getitem__)
    if len(timed_labels) < 2:
        return ages
    first_label = timed_labels[0]
    step_days = DAYS_PER_YEAR * (1 if float(ages[first_label]).is_integer() else 0.1)
    repeated_labels = [label for label in timed_labels[1:] if ages[label] == ages[first_label]]
    is_stale = any(times[label] - times[first_label] >= step_days for label in repeated_labels)
    return {
        label: age for label, age in ages.items() if not (is_stale and label in repeated_labels)
    }


def _merge_times(*sources: Days) -> Days:
    """Return the first source with two or more visits, completed from the others in order."""
    times = next((source for source in sources if len(source) > 1), {})
    for source in sources:
        times = _fill_missing_times(times, source)
    return times


def _fill_missing_times(times: Days, fallback: Days) -> Days:
    """Return `times` plus the visits only in `fallback`, aligned at the nearest common visit."""
    if not (common_labels := [label for label in times if label in fallback]):
        return times

    def convert_time(days: float) -> float:
        nearest = min(common_labels, key=lambda label: abs(fallback[label] - days))
        return times[nearest] + days - fallback[nearest]

    return {label: convert_time(days) for label, days in fallback.items()} | times


def _compute_dense_ranks(keys: Mapping[str, tuple[object, ...]]) -> dict[str, int]:
    ordered = sorted(set(keys.values()))
    return {label: ordered.index(key) for label, key in keys.items()}
