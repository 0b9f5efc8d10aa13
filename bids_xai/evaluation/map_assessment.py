"""A pass, fail or unsure assessment of an explainer's maps, from their quality metrics."""

from dataclasses import dataclass
from typing import Literal

from bids_xai.evaluation.results import Interval, MapSummary

MIN_DELETION_FRACTION = 0.5
"""The patch order must be closer to the ideal order than to a random one."""
MAX_RANDOM_WEIGHTS_CORRELATION = 0.7
"""Half of the variance. Even an untrained network responds most where two scans differ most."""
MIN_AGREEMENT = 0.3
MIN_SCAN_COUNT = 5

Outcome = Literal["yes", "no", "unsure"]


@dataclass(frozen=True)
class Criterion:
    name: str
    """The field of `MapSummary` that holds `value`."""
    question: str
    value: float | None
    interval: Interval | None
    limit: float | None
    above: bool
    """Whether `value` must be above `limit`, rather than below it."""

    @property
    def outcome(self) -> Outcome:
        """The result: "no" if `value` fails `limit`; "yes" if all of `interval` meets it."""
        if self.value is None or self.interval is None or self.limit is None:
            return "unsure"
        meets_limit = [(value > self.limit) == self.above for value in (self.value, *self.interval)]
        return "yes" if all(meets_limit) else "unsure" if meets_limit[0] else "no"


@dataclass(frozen=True)
class MapAssessment:
    outcome: Outcome
    criteria: list[Criterion]
    model_works: bool
    disagrees: bool
    """Whether the correlation with the primary explainer's maps is below `MIN_AGREEMENT`."""


def assess_maps(summary: MapSummary, *, model_works: bool) -> MapAssessment:
    """Assess the maps in `summary`. They pass if `model_works` and every criterion is met."""

    def make_criterion(question: str, name: str, limit: float | None, *, above: bool) -> Criterion:
        has_enough_scans = summary.defined.get(name, 0) >= MIN_SCAN_COUNT
        interval = summary.intervals.get(name) if has_enough_scans else None
        return Criterion(name, question, getattr(summary, name), interval, limit, above)

    criteria = [
        make_criterion(
            "Does it point at what moves the score?",
            "deletion_share",
            MIN_DELETION_FRACTION,
            above=True,
        ),
        make_criterion(
            "Does it depend on what was learnt?",
            "random_weights_correlation",
            MAX_RANDOM_WEIGHTS_CORRELATION,
            above=False,
        ),
        make_criterion(
            "Does noise change it less than another person does?",
            "continuity",
            summary.continuity_baseline,
            above=False,
        ),
    ]
    if summary.pathology_hit_rate is not None:
        question = "Does it find the known pathology?"
        criteria.append(
            make_criterion(question, "pathology_hit_rate", summary.pathology_hit_chance, above=True)
        )
    outcomes = {criterion.outcome for criterion in criteria}
    failed = "no" in outcomes or not model_works
    outcome: Outcome = "no" if failed else "unsure" if "unsure" in outcomes else "yes"
    agreement = summary.lead_agreement
    return MapAssessment(
        outcome, criteria, model_works, agreement is not None and agreement < MIN_AGREEMENT
    )
