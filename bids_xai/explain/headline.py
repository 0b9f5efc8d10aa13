"""Decide which rows of a region table stand out, and which of them lead a report."""

from collections.abc import Mapping

import pandas as pd

MIN_Z_SCORE = 3.0
"""The z-score from which a region stands out. It allows for testing about 100 regions."""
MIN_OTHER_SIDE_Z_SCORE = 1.65
"""The same for the other side of the leading region, which is one test: the 95th centile."""
MAX_UNNORMED_REGION_COUNT = 3
NEGLIGIBLE_LOG_ODDS = 0.05
"""Without a norm, a region with less evidence does not stand out."""
NEGLIGIBLE_FRACTION = 0.1
"""The same limit, relative to the evidence of the top-ranked region."""


def rank_by_z_score(table: pd.DataFrame, z_scores: Mapping[int, float]) -> pd.DataFrame:
    """Return the region `table` sorted by `z_scores`, with its columns `z_score` and `clear` set.

    Only positive evidence stands out: a region that looks healthier than usual is no finding.

    Args:
        table: The result of `build_region_table` with an atlas.
        z_scores: By label. A region without one does not stand out, and is last.
    """
    table = table.assign(z_score=table["label"].map(z_scores).astype(float).round(2))
    table = table.sort_values("z_score", ascending=False, kind="stable", ignore_index=True)
    is_positive = table["evidence"] > 0
    is_clear = is_positive & (table["z_score"] >= MIN_Z_SCORE)
    has_leading_name = table["name"].isin(table["name"][is_clear].head(1))
    is_clear |= is_positive & has_leading_name & (table["z_score"] >= MIN_OTHER_SIDE_Z_SCORE)
    return table.assign(clear=is_clear)


def select_headline_labels(table: pd.DataFrame, *, positive: bool) -> list[int]:
    """Return the labels of the regions that a report names first.

    With z-scores, these are the sides of the leading structure that stand out, left before right.
    The order of the two sides and of the following structures changes with noise, so it is not
    used. Without z-scores, they are the first rows that stand out.

    Args:
        table: A ranked region table.
        positive: Whether to name evidence for the positive class, or for the negative one.
    """
    findings = table[table["clear"] & ((table["evidence"] > 0) == positive)]
    if findings["z_score"].notna().any():
        findings = findings[findings["name"] == findings["name"].iloc[0]].sort_values("side")
    return findings["label"].head(MAX_UNNORMED_REGION_COUNT).tolist()
