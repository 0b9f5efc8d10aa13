"""Tests of whether site, age or sex predicts a task's label."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from scipy import stats

from bids_xai.core.task import Task
from bids_xai.evaluation.results import Confound
from bids_xai.evaluation.weights import encode_sites

SIGNIFICANCE_LEVEL = 0.05


def find_confounds(participants: pd.DataFrame, task: Task) -> list[Confound]:
    """Return which of site, age and sex predict the label or value of `task` in `participants`."""
    if task.classes:
        tests = (_test_site, _test_age, _test_sex) if participants.label.nunique() > 1 else ()
        candidates = [run_test(participants, task) for run_test in tests]
    else:
        candidates = list(_test_value(participants, task))
    return [
        confound for confound in candidates if confound and confound.p_value < SIGNIFICANCE_LEVEL
    ]


def _test_site(participants: pd.DataFrame, task: Task) -> Confound | None:
    counts = pd.crosstab(encode_sites(participants), participants.label.to_numpy())
    if len(counts) < 2:
        return None
    fractions = counts.div(counts.sum(axis=1), axis=0).iloc[:, 1:]
    label = (fractions.max() - fractions.min()).idxmax()
    detail = (
        f"from {fractions[label].min():.0%} to {fractions[label].max():.0%} of a site's "
        f"people are {task.classes[label]}"
    )
    return _make_confound("site", stats.chi2_contingency(counts).pvalue, detail)


def _test_age(participants: pd.DataFrame, task: Task) -> Confound | None:
    ages = participants.age.astype(float).dropna().groupby(participants.label)
    if ages.ngroups < 2 or participants.age.nunique() < 2:
        return None
    (label, mean), *others = ages.mean().iloc[::-1].items()
    phrases = [
        f"{task.classes[other_label]} {other_mean:.0f}" for other_label, other_mean in others
    ]
    detail = f"{task.classes[label]} averages {mean:.0f} years, and {', '.join(phrases)}"
    return _make_confound("age", _compare_groups(ages), detail)


def _test_sex(participants: pd.DataFrame, task: Task) -> Confound | None:
    counts = pd.crosstab(participants.sex, participants.label)
    if min(counts.shape) < 2:
        return None
    (label, fraction), *others = (counts.iloc[1] / counts.sum()).iloc[::-1].items()
    phrases = [f"{share:.0%} of {task.classes[other_label]}" for other_label, share in others]
    detail = f"{fraction:.0%} of {task.classes[label]} are male, and {', '.join(phrases)}"
    run_test = stats.fisher_exact if counts.shape == (2, 2) else stats.chi2_contingency
    return _make_confound("sex", run_test(counts).pvalue, detail)


def _test_value(participants: pd.DataFrame, task: Task) -> Iterator[Confound]:
    values = participants.value.astype(float)
    if values.nunique() < 2:
        return
    by_site = values.groupby(encode_sites(participants))
    if by_site.ngroups > 1:
        means = by_site.mean()
        detail = f"the sites' mean {task} is from {means.min():.3g} to {means.max():.3g}"
        yield _make_confound("site", _compare_groups(by_site), detail)
    has_age = participants.age.notna()
    varies_with_age = min(participants.age.nunique(), values[has_age].nunique()) > 2
    if varies_with_age and task.covariate != "age":
        result = stats.spearmanr(participants.age[has_age], values[has_age])
        detail = f"its rank correlation with {task} is {result.statistic:.2f}"
        yield _make_confound("age", result.pvalue, detail)
    by_sex = values.groupby(participants.sex)
    if by_sex.ngroups == 2 and task.covariate != "sex":
        female_mean, male_mean = by_sex.mean()
        detail = f"{task} averages {male_mean:.3g} in men, and {female_mean:.3g} in women"
        yield _make_confound("sex", _compare_groups(by_sex), detail)


def _compare_groups(groups: Iterable[tuple[object, pd.Series]]) -> float:
    """Return the p-value of a rank test that the values differ between `groups`."""
    samples = [values for _, values in groups]
    return (stats.mannwhitneyu if len(samples) == 2 else stats.kruskal)(*samples).pvalue


def _make_confound(name: str, p_value: float, detail: str) -> Confound:
    p_text = "< 0.001" if p_value < 0.001 else f"= {p_value:.3f}"
    return Confound(
        name,
        float(np.nan_to_num(p_value, nan=1)),
        f"{name.capitalize()} predicts the label: {detail} (p {p_text}).",
    )
