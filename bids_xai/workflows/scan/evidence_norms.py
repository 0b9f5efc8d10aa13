"""Compare the evidence in each region of a map with that of healthy people of the same age."""

import numpy as np
import pandas as pd

from bids_xai.anatomy.norms import EvidenceNorms, load_norms
from bids_xai.explain.headline import rank_by_z_score
from bids_xai.models.card import ModelCard
from bids_xai.outputs.records import MapInfo
from bids_xai.workflows.scan.job import PreprocessedScan
from bids_xai.workflows.scan.references import ReferenceSample

ASSUMED_AGE = 70.0
"""For an unknown age: the mean age of the controls that `qiu2022` was trained on."""


def choose_norm_age(
    scan: PreprocessedScan, card: ModelCard, info: MapInfo, sample: ReferenceSample
) -> float | None:
    """Return the age at which the map `info` is compared with its norms; None if none apply.

    The norms hold for the conditions of their fit: a published model, a whole group of healthy
    heads in `sample`, the same patches, and the regions of the segmentation of `scan`.
    """
    norms = _find_norms(card.published, info.explainer)
    if norms is None or not (sample.is_whole_group and scan.segmentation_key):
        return None
    if not info.patch_size == info.patch_stride == norms.patch_size_mm:
        return None
    age = scan.scan.phenotype.age
    return ASSUMED_AGE if age is None else float(np.clip(age, *load_norms().supported_ages))


def apply_evidence_norms(table: pd.DataFrame, info: MapInfo) -> pd.DataFrame:
    """Return the region `table` ranked by z-score; unchanged if `info` has no `norm_age`."""
    norms = _find_norms(info.model, info.explainer)
    if norms is None or info.norm_age is None or info.reference_group is None:
        return table
    totals = table.set_index("label")["total_log_odds"].dropna().to_dict()
    z_scores = norms.compute_z_scores(totals, group=info.reference_group, age=info.norm_age)
    return rank_by_z_score(table, z_scores)


def _find_norms(published_name: str | None, explainer: str) -> EvidenceNorms | None:
    return load_norms().evidence.get(published_name or "", {}).get(explainer)
