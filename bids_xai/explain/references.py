"""Select the reference scans of a Swap Test."""

import numpy as np
import pandas as pd

from bids_xai.errors import UsageError

SEX_MISMATCH_PENALTY_YEARS = 15.0
"""The age difference that is penalised as much as a reference of the other sex."""
SITE_MISMATCH_PENALTY_YEARS = 30.0
MISSING_AGE_PENALTY_YEARS = 15.0


def choose_references(
    candidates: pd.DataFrame,
    *,
    age: float | None,
    sex: float | None,
    count: int,
    matched: bool,
    seed: int,
    site: str | None = None,
) -> pd.DataFrame:
    """Select reference scans of distinct participants.

    Args:
        candidates: Has participant_id, age, sex (0 or 1) and optionally site; NaN if unknown.
        age, sex, site: Those of the explained scan, or None if unknown.
        count: The maximum number of references.
        matched: If True, take the closest in site, age and sex; otherwise sample at random.
        seed: Seeds the sampling and the tie-breaking.

    Returns:
        Up to `count` rows of `candidates`.
    """
    if count < 1:
        raise UsageError(f"The Swap Test needs at least one reference; asked for {count}.")
    rng = np.random.default_rng(seed)
    rows = candidates.sort_values(["participant_id", "age"], kind="stable")
    # One random key for each participant, so that having more scans does not favour anyone.
    participant_indices, participant_ids = pd.factorize(rows["participant_id"])
    participant_sort_key = rng.random(len(participant_ids))[participant_indices]
    scan_sort_key = rng.random(len(rows))
    mismatch = _compute_mismatch_years(rows, age, sex, site) if matched else np.zeros(len(rows))
    order = np.lexsort((scan_sort_key, participant_sort_key, mismatch))
    return rows.iloc[order].drop_duplicates("participant_id").head(count)


def _compute_mismatch_years(
    rows: pd.DataFrame, age: float | None, sex: float | None, site: str | None
) -> np.ndarray:
    years = np.zeros(len(rows))
    if pd.notna(age):
        years += (
            (rows["age"].astype(float) - age).abs().fillna(MISSING_AGE_PENALTY_YEARS).to_numpy()
        )
    if pd.notna(sex):
        years += SEX_MISMATCH_PENALTY_YEARS * (rows["sex"].astype(float) != sex).to_numpy()
    if site is not None and "site" in rows:
        years += SITE_MISMATCH_PENALTY_YEARS * (rows["site"] != site).to_numpy()
    return years
