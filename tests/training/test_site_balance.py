"""Splits, batches and fitting in a cohort whose sites differ in prevalence."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from toy_cohort import fit_toy_cohort, get_split_mask, make_toy_cohort

from bids_xai.core.task import BinaryTask
from bids_xai.errors import BadDataError
from bids_xai.training.batches import draw_epoch
from bids_xai.training.cohort import Cohort
from bids_xai.training.recipes import DEFAULT
from bids_xai.training.splits import split_participants, split_sites


def make_confounded_cohort(participant_count, *, effect):
    """Four in five patients are at site B, whose scanner brightens one corner."""
    table, images = make_toy_cohort(participant_count, effect=effect)
    is_site_b = (table.label == 1) != (table.index % 5 == 0)
    images[is_site_b, :, :, 20:, 20:] += 0.5
    return table.assign(site=np.where(is_site_b, "B", "A")), images


def test_folds_are_stratified_by_class_and_site():
    table, _ = make_confounded_cohort(100, effect=0)
    test_rows = (
        split_participants(table, BinaryTask(), folds=5, seed=3)
        .query("split == 'test'")
        .merge(table)
    )
    counts = pd.crosstab([test_rows.site, test_rows.label], test_rows.fold)
    assert (counts.max(axis=1) - counts.min(axis=1)).max() <= 1


def test_epoch_is_balanced_within_each_site(tmp_path):
    table, images = make_confounded_cohort(100, effect=0)
    cohort = Cohort(table, images.__getitem__, scratch=tmp_path)
    drawn = np.concatenate(draw_epoch(cohort, np.arange(100), DEFAULT, np.random.default_rng(0)))
    assert table.iloc[drawn].groupby("site").label.mean().tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("balanced", "low", "high"), [(False, 0.9, 1), (True, 0.25, 0.75)])
def test_network_predicts_site_only_without_site_column(balanced, low, high, tmp_path):
    table, images = make_confounded_cohort(200, effect=0)
    split = split_participants(table, BinaryTask(), folds=1, seed=0)
    training_table = table if balanced else table.drop(columns="site")
    log_odds = fit_toy_cohort(
        training_table, images, replace(DEFAULT, epochs=6), tmp_path, split=split
    ).scores
    is_held_out = ~get_split_mask(table, split, "train")
    assert low <= roc_auc_score(table.site[is_held_out] == "B", log_odds[is_held_out]) <= high


def test_site_balancing_preserves_disease_effect(tmp_path):
    table, images = make_confounded_cohort(100, effect=0.5)
    split = split_participants(table, BinaryTask(), folds=1, seed=0)
    log_odds = fit_toy_cohort(
        table, images, replace(DEFAULT, epochs=6), tmp_path, split=split
    ).scores
    is_test = get_split_mask(table, split, "test")
    assert roc_auc_score(table.label[is_test], log_odds[is_test]) == 1


def test_split_sites_tests_each_site_in_one_fold():
    table = make_toy_cohort(60)[0].assign(site=np.arange(60) % 6)
    for folds, expected in ((None, 6), (3, 3)):
        split = split_sites(table, BinaryTask(), folds=folds, seed=0).merge(table)
        test_rows = split[split.split == "test"]
        assert sorted(test_rows.participant_id) == sorted(table.participant_id)
        assert (
            test_rows.fold.nunique() == expected
            and test_rows.groupby("site").fold.nunique().max() == 1
        )
    with pytest.raises(BadDataError, match="two sites"):
        split_sites(table.assign(site=None), BinaryTask(), folds=None, seed=0)
    with pytest.raises(BadDataError, match="Without the site"):
        split_sites(table.assign(site=table.label.astype(str)), BinaryTask(), folds=None, seed=0)
