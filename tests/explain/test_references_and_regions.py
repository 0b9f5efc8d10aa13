"""The choice of references, and the table of regions."""

import numpy as np
import pandas as pd
import pytest
import torch

from bids_xai.explain.heatmap import Heatmap, Trials
from bids_xai.explain.patches import Patches
from bids_xai.explain.references import choose_references
from bids_xai.explain.regions import build_region_table

CANDIDATES = pd.DataFrame(
    [("a", 71, 1), ("a", 70, 1), ("b", 73, 1), ("c", 70, 0), ("d", 30, 1), ("e", np.nan, np.nan)],
    columns=["participant_id", "age", "sex"],
)
AFFINE = np.array([[2.0, 0, 0, -10], [0, 2, 0, 0], [0, 0, 2, 100], [0, 0, 0, 1]])


def select_references(candidates=CANDIDATES, **options):
    defaults = {"age": 70, "sex": 1, "count": 9, "matched": True, "seed": 0}
    return choose_references(candidates, **defaults | options)


def test_matched_references_are_distinct_participants_sorted_by_mismatch():
    assert select_references().index.tolist() == [1, 2, 3, 5, 4]
    assert select_references(age=np.nan, sex=0, count=1).index.tolist() == [3]
    assert select_references(CANDIDATES[:0]).empty


def test_random_references_are_seeded_and_uniform_over_participants():
    sample = select_references(matched=False, seed=3)
    pd.testing.assert_frame_equal(
        sample, select_references(CANDIDATES[::-1], matched=False, seed=3)
    )
    many_scans = pd.concat([CANDIDATES[:1]] * 20 + [CANDIDATES[4:5]])
    first_indices = [
        select_references(many_scans, matched=False, seed=seed).index[0] for seed in range(100)
    ]
    assert 35 < first_indices.count(4) < 65


def make_heatmap(effects, in_field_of_view=None):
    """Return a heatmap from `effects`: log-odds (references, 3) of three adjacent 5^3 patches."""
    after = torch.tensor(effects)[:, :, None, None]
    in_field_of_view = torch.tensor(in_field_of_view or [True] * 3)[:, None, None]
    trials = Trials(
        Patches((15, 5, 5), 5), torch.zeros(len(after)), after, in_field_of_view, removes=False
    )
    return Heatmap.from_trials(trials, scale="log-odds", note="")


def make_region_table(heatmap):
    atlas = np.zeros((15, 5, 5), np.int16)
    atlas[:5] = 1
    atlas[5:11] = 2
    atlas[11:] = 3
    atlas[5, 0, 0] = 40
    regions = pd.DataFrame(
        {
            "label": [1, 2, 3, 40, 50],
            "name": ["half inside", "driver", "last", "speck", "outside"],
            "side": "left",
            "volume_mm3": [2000, 149 * 8, 800, 8, 1000],
        }
    )
    return build_region_table(heatmap, AFFINE, atlas_on_grid=atlas, regions=regions).set_index(
        "name"
    )


def test_region_table_has_rank_error_coverage_and_peak():
    table = make_region_table(make_heatmap([[1.5, 1.9, 0.0], [-0.5, 2.0, 0.0], [0.5, 2.1, 0.0]]))
    assert table.index.tolist() == ["driver", "half inside", "speck", "last", "outside"]
    assert table["clear"].tolist() == [True, False, True, False, False]
    assert table["coverage"].tolist() == pytest.approx([1, 0.5, 1, 1, 0])
    assert table["evidence"].tolist() == pytest.approx(
        [2 * 124 / 149, 0.5, 2, 0, np.nan], nan_ok=True
    )
    assert table.loc["half inside", "standard_error"] == pytest.approx(3**-0.5)
    assert table.loc["driver", ["peak_x", "peak_y", "peak_z"]].tolist() == [4, 4, 104]
    assert table["share"].sum() == pytest.approx(1)


def test_region_totals_sum_to_patch_effects():
    table = make_region_table(make_heatmap([[0.5, 2.0, -1.0]]))
    assert table["total_log_odds"].sum() == pytest.approx(0.5 + 2.0 - 1.0)
    assert table.loc[["half inside", "speck"], "total_log_odds"].tolist() == [0.5, 2 / 125]
    assert table["z_score"].isna().all()


def test_region_outside_field_of_view_has_nan_evidence():
    table = make_region_table(
        make_heatmap([[0.0, -1.0, 0.0]], in_field_of_view=[False, True, True])
    )
    assert table.loc["half inside", "coverage"] == 0
    assert np.isnan(table.loc["half inside", "evidence"])
    assert table.loc["driver", ["peak_evidence", "clear"]].tolist() == [-1, True]


@pytest.mark.parametrize("size", [0.0, 0.01])
def test_negligible_evidence_is_not_marked_clear(size):
    heatmap = make_heatmap([[0.0, size, 0.0]] * 3)
    assert not make_region_table(heatmap)["clear"].any()
    assert not build_region_table(heatmap, AFFINE, atlas_on_grid=None, regions=None)["clear"].any()


def test_region_table_without_atlas_lists_peak_patches():
    table = build_region_table(
        make_heatmap([[0.5, 0.0, -2.0]]), AFFINE, atlas_on_grid=None, regions=None
    )
    rows = table[["evidence", "peak_x", "peak_y", "peak_z"]].to_numpy().tolist()
    assert rows == [[-2, 14, 4, 104], [0.5, -6, 4, 104]]


def test_region_table_finds_peaks_in_voxel_map():
    values = torch.zeros(30, 12, 12)
    values[3, 4, 5] = 3
    values[4, 4, 5] = 2
    values[25, 6, 6] = 1
    heatmap = Heatmap(values, torch.ones_like(values, dtype=torch.bool))
    table = build_region_table(heatmap, AFFINE, atlas_on_grid=None, regions=None)
    assert table[["peak_evidence", "peak_x"]].to_numpy().tolist() == [[3, -4], [1, 40]]
