"""Ranking regions by z-score, and selecting those that a report names first."""

import numpy as np
import pandas as pd
import pytest

from bids_xai.explain.headline import rank_by_z_score, select_headline_labels

TABLE = pd.DataFrame(
    {
        "label": [1, 2, 3, 4],
        "name": ["horn", "horn", "fusiform", "fusiform"],
        "side": ["right", "left", "right", "left"],
        "evidence": 0.1,
        "clear": True,
        "z_score": np.nan,
    }
)


@pytest.mark.parametrize(
    ("z_scores", "expected_clear", "expected_headline"),
    [
        ([9, 8, 4, 2], [1, 2, 3], [2, 1]),
        ([8, 9, 4, 5], [2, 1, 4, 3], [2, 1]),
        ([9, 1.7, 2.9, 0], [1, 2], [2, 1]),
        ([9, 1.6, 4, 0], [1, 3], [1]),
        ([2.9, 2.9, 3.0, 0], [3], [3]),
        ([2.9, 2.9, 2.9, -9], [], []),
    ],
)
def test_headline_is_leading_structure_left_first(z_scores, expected_clear, expected_headline):
    table = rank_by_z_score(TABLE, dict(zip(TABLE.label, z_scores, strict=True)))
    assert table.z_score.tolist() == sorted(z_scores, reverse=True)
    assert table.label[table.clear].tolist() == expected_clear
    assert select_headline_labels(table, positive=True) == expected_headline


def test_negative_or_unseen_region_does_not_stand_out():
    table = TABLE.assign(evidence=[-0.1, np.nan, 0.1, 0.1])
    table = rank_by_z_score(table, {1: 5.0, 3: 4.0, 4: 0.0})
    assert table.label.tolist() == [1, 3, 4, 2]
    assert table.clear.tolist() == [False, True, False, False]
    assert select_headline_labels(table, positive=True) == [3]


def test_headline_without_z_scores_is_first_findings_of_that_sign():
    assert select_headline_labels(TABLE, positive=True) == [1, 2, 3]
    table = TABLE.assign(evidence=[0.1, -0.1, 0.1, 0.1], clear=[False, True, True, True])
    assert select_headline_labels(table, positive=True) == [3, 4]
    assert select_headline_labels(table, positive=False) == [2]
