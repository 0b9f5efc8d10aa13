"""Determine whether a scan's participant is in a model's private cohort.

A participant ID is not sufficient, because other cohorts use the same IDs. A participant matches by
ID if this dataset contains their recorded scan, and otherwise by anatomical signature.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.evaluation.duplicate_detection import compute_signature, find_closest_match
from bids_xai.files import compute_file_digest
from bids_xai.outputs.references import ReferenceDirectory
from bids_xai.outputs.tables import read_output_table
from bids_xai.space.nifti import read_derivative, to_channels_first
from bids_xai.workflows.scan.job import PreprocessedScan


@dataclass(frozen=True)
class CohortMember:
    participant_id: str
    """The ID in the private cohort."""
    split: str
    fold: int | None


def get_scan_signature(scan: PreprocessedScan) -> np.ndarray:
    """Return the anatomical signature of `scan`, which is cached by `scan.key`."""
    return _compute_cached_signature(scan.files.get_anatomy_path(scan.space), scan.key)


@lru_cache(maxsize=8)
def _compute_cached_signature(anatomy_path: Path, cache_key: str) -> np.ndarray:
    return compute_signature(to_channels_first(read_derivative(anatomy_path))[0])


@lru_cache(maxsize=8)
def _read_cohort(directory: ReferenceDirectory) -> tuple[pd.DataFrame, np.ndarray]:
    cohort = read_output_table(directory.get_table_path("cohort"))
    return cohort, np.load(directory.signatures, allow_pickle=False)


def find_cohort_member(
    scan: PreprocessedScan, directory: ReferenceDirectory
) -> CohortMember | None:
    """Return the participant of `scan` in the cohort of `directory`, or None if absent."""
    anatomy_path = scan.files.get_anatomy_path(scan.space)
    return _match_cohort_member(
        scan.scan.root, scan.scan.participant_id, anatomy_path, scan.key, directory
    )


@lru_cache(maxsize=8)
def _match_cohort_member(
    bids_dir: Path,
    participant_id: str,
    anatomy_path: Path,
    cache_key: str,
    directory: ReferenceDirectory,
) -> CohortMember | None:
    """Match by file digest, then by signature. Cached: prediction and sampling both call it."""
    cohort, signatures = _read_cohort(directory)
    same_id_rows = cohort[cohort.participant_id == participant_id]
    for row in same_id_rows.itertuples():
        with suppress(OSError):
            if compute_file_digest(bids_dir / row.scan) == row.image_digest:
                return _make_cohort_member(same_id_rows.iloc[0])
    match_index = find_closest_match(_compute_cached_signature(anatomy_path, cache_key), signatures)
    return None if match_index is None else _make_cohort_member(cohort.iloc[match_index])


def _make_cohort_member(row: pd.Series) -> CohortMember:
    return CohortMember(row.participant_id, row.split, None if pd.isna(row.fold) else int(row.fold))
