"""Selects and sorts the rows of a participant's region table, by columns that the report shows."""

from dataclasses import dataclass
from typing import Literal

from bids_xai.reports.content import Map, Row


@dataclass(frozen=True, kw_only=True)
class RegionRanking:
    """The rows of one map's region table, in display order."""

    rows: list[Row]
    sort_column: Literal["z_score", "explained_fraction", "magnitude"]
    """The descending sort key. "magnitude" is the absolute value of `estimate_column`."""
    estimate_column: Literal["log_odds", "evidence"]
    units: str
    """The unit of `estimate_column`, which is also that of `Map.compute_interval`."""


def rank_regions(evidence: Map, max_row_count: int) -> RegionRanking:
    """Return the first `max_row_count` regions of `evidence` that are in the field of view.

    A patch test without z-scores lists the regions that stand out before the others.
    """
    rows = [row for row in evidence.regions.rows if row["evidence"] is not None]

    def has_column(name: str) -> bool:
        return any(row.get(name) is not None for row in rows)

    # A classifier's regions are tested in log-odds, whatever the scale of the map.
    is_in_log_odds = evidence.by_patch and has_column("log_odds")
    estimate_column: Literal["log_odds", "evidence"] = "log_odds" if is_in_log_odds else "evidence"
    sort_column: Literal["z_score", "explained_fraction", "magnitude"]
    if evidence.z_score_limits:
        sort_column = "z_score"  # the order of the TSV file
    elif has_column("explained_fraction"):
        sort_column = "explained_fraction"  # also the order of the TSV file
    else:
        sort_column = "magnitude"
        rows.sort(key=lambda row: -abs(row[estimate_column]))
    if evidence.by_patch and sort_column != "z_score":
        rows.sort(key=lambda row: not row["clear"])
    if has_column("name") and not evidence.resolves_hemispheres:
        rows = _drop_duplicate_names(rows)
    return RegionRanking(
        rows=rows[:max_row_count],
        sort_column=sort_column,
        estimate_column=estimate_column,
        units="log-odds" if is_in_log_odds else evidence.units,
    )


def _drop_duplicate_names(rows: list[Row]) -> list[Row]:
    """Return the first of `rows` for each region name."""
    rows_by_name: dict[str, Row] = {}
    for row in rows:
        rows_by_name.setdefault(row["name"], row)
    return list(rows_by_name.values())
