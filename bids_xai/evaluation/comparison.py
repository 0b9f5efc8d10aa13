"""Compare a network with baselines or with another network, on the same bootstrap resamples."""

import numpy as np
import pandas as pd

from bids_xai.evaluation.estimation import compute_roc, estimate_metrics, prepare_rows
from bids_xai.evaluation.intervals import Estimate, compute_bootstrap_estimates
from bids_xai.evaluation.results import Baseline
from bids_xai.evaluation.scorers import MetricFunction, Scorer, get_participant_ids

COMBINED = "combined"
BASELINES = {
    "site": "the site alone",
    "covariates": "age and sex alone",
    "voxels": "a linear model on voxels",
    "volumes": "a linear model on regional volumes",
    "tensor": "a linear model on FA and MD",
    COMBINED: "the network and the volumes together",
}
BASELINE_COLUMNS = {"site": "site_alone"}
ALWAYS_LISTED = ("covariates", "voxels")
VERDICTS = {
    1: "The network beats {name}.",
    0: "The network does not beat {name}: the gap is within chance.",
    -1: "The network does not beat {name}: it is worse.",
}
"""By the sign of the network's lead, which is 0 if its interval includes zero."""
COMBINED_VERDICTS = {
    1: "Adding the regional volumes to the network makes it worse.",
    0: "Adding the regional volumes to the network changes its result within chance.",
    -1: "Adding the regional volumes to the network improves it.",
}


def compare_with_baselines(
    rows: pd.DataFrame, scorer: Scorer, seed: int
) -> dict[str, Baseline | None]:
    """Return the result of each baseline that has scores in `rows`, by its key in `BASELINES`."""
    get_columns = scorer.task.get_score_columns
    rows = rows.copy()
    if set(get_columns("volumes")) <= set(rows):
        scores = scorer.read_scores(rows), scorer.read_scores(rows, "volumes")
        rows[get_columns(COMBINED)] = scorer.combine_scores(*scores)
    return {
        key: baseline
        for key in BASELINES
        if (baseline := _compare_with_baseline(rows, key, scorer, seed)) or key in ALWAYS_LISTED
    }


def _make_comparison(rows: pd.DataFrame, other: str, scorer: Scorer) -> MetricFunction:
    """Return the metrics of the scores named `other`, with the network's `lead` over them."""
    compute_own_metrics = scorer.make_metrics(rows)
    compute_other_metrics = scorer.make_metrics(rows, other)

    def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
        metrics = compute_other_metrics(weights)
        difference = compute_own_metrics(weights)[scorer.metric] - metrics[scorer.metric]
        reported = {name: metrics[name] for name in (scorer.metric, "accuracy") if name in metrics}
        return reported | {"lead": scorer.sign * difference}

    return compute_metrics


def _compare_with_baseline(
    rows: pd.DataFrame, key: str, scorer: Scorer, seed: int
) -> Baseline | None:
    prefix = BASELINE_COLUMNS.get(key, key)
    if (column := scorer.task.get_score_columns(prefix)[0]) not in rows:
        return None
    rows = rows[rows[column].notna()]
    if rows.empty:
        return None
    estimates = estimate_metrics(_make_comparison(rows, prefix, scorer), rows, scorer, seed)
    lead = estimates.pop("lead")
    if estimates[scorer.metric].value is None:
        return None
    name = BASELINES[key]
    if key == "covariates" and "covariates_used" in rows:
        covariate_names = [
            covariate
            for covariate in ("age", "sex")
            if rows.covariates_used.str.contains(covariate).any()
        ]
        name = f"{' and '.join(covariate_names)} alone"
    low, high = np.round(lead.interval or [0, 0], 9)
    lead_sign = int(low > 0) - int(high < 0)
    return Baseline(
        name=name,
        **{metric: estimate.value for metric, estimate in estimates.items()},
        interval=estimates[scorer.metric].interval,
        difference=lead.value,
        difference_interval=lead.interval,
        beaten=lead_sign > 0,
        verdict=(COMBINED_VERDICTS if key == COMBINED else VERDICTS)[lead_sign].format(name=name),
        roc=compute_roc(rows, scorer, prefix),
    )


def compute_lead(rows: pd.DataFrame, other: str, scorer: Scorer, *, seed: int) -> Estimate:
    """Estimate by how much the network in `rows` is better than the scores named `other`."""
    rows = prepare_rows(rows)
    return compute_bootstrap_estimates(
        _make_comparison(rows, other, scorer),
        get_participant_ids(rows),
        rows.label.to_numpy(),
        seed,
    )["lead"]
