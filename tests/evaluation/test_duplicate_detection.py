"""Detection of scans of the same brain."""

import numpy as np
import pytest
from scipy import ndimage

from bids_xai.evaluation.duplicate_detection import (
    compute_signature,
    find_closest_match,
    find_duplicate_scans,
)

SHAPE = (48, 56, 48)


def make_texture(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 1.2)


def make_brain(participant, visit=0):
    return (
        1
        + make_texture(999)
        + 1.5 * make_texture(participant)
        + 0.4 * make_texture([participant, visit, 1])
    )


def test_closest_match_finds_only_same_participant():
    signatures = np.stack([compute_signature(make_brain(participant)) for participant in range(12)])
    assert [
        find_closest_match(compute_signature(3 * make_brain(participant, 1) + 2), signatures)
        for participant in (0, 7)
    ] == [
        0,
        7,
    ]
    assert [
        find_closest_match(compute_signature(make_brain(participant)), signatures)
        for participant in range(20, 30)
    ] == [None] * 10


def test_find_duplicates_ignores_scans_with_same_participant_id():
    scans = [(participant, 0) for participant in range(10)] + [(3, 1), (5, 1)]
    participant_ids = np.array([*map(str, range(10)), "3", "someone else"])
    assert find_duplicate_scans(
        np.stack([compute_signature(make_brain(*scan)) for scan in scans]), participant_ids
    ) == {5: 11, 11: 5}


def test_phantoms_of_one_template_match_only_if_identical():
    amounts = [0.01, 0.02, 0.2, 0.21, 0.3, 0.31, 0.4, 0.4]
    signatures = np.stack(
        [compute_signature(make_texture(0) + amount * make_texture(1)) for amount in amounts]
    )
    assert find_duplicate_scans(signatures, np.arange(8)) == {6: 7, 7: 6}


@pytest.mark.parametrize("seed", range(3))
def test_find_duplicates_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    count = 1500
    length = 2000
    anatomies = rng.normal(size=(count, length))
    sites = rng.normal(size=(3, length))
    anatomies[:60] = anatomies[60:120] + rng.uniform(0, 1.3, (60, 1)) * rng.normal(
        size=(60, length)
    )
    anatomies /= anatomies.std(axis=1, keepdims=True)
    scans = rng.normal(size=length) + anatomies + 0.3 * sites[rng.integers(3, size=count)]
    signatures = (scans / np.linalg.norm(scans, axis=1, keepdims=True)).astype(np.float32)
    distances = 1 - signatures @ signatures.T + 9 * np.eye(count)
    relative_distances = distances.min(axis=1) / np.median(distances, axis=1)

    duplicates = find_duplicate_scans(signatures, np.arange(count))
    assert all(
        duplicate_row == distances[row].argmin() for row, duplicate_row in duplicates.items()
    )
    # The median distance is estimated from a sample, which shifts the threshold slightly.
    duplicate_rows, distinct_rows = (
        np.flatnonzero(mask) for mask in (relative_distances < 0.48, relative_distances > 0.52)
    )
    assert (
        len(duplicate_rows) > 100
        and set(duplicate_rows) <= set(duplicates)
        and not set(distinct_rows) & set(duplicates)
    )
