import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_xai.core.task import BinaryTask
from bids_xai.errors import BadDataError
from bids_xai.training.splits import check_counts, complete_split, split_participants


def make_participants(n_ad=20, n_cn=30):
    rng = np.random.default_rng(0)
    count = n_ad + n_cn
    return pd.DataFrame(
        {
            "participant_id": [f"sub-{index:03}" for index in range(count)],
            "label": [1] * n_ad + [0] * n_cn,
            "age": rng.uniform(50, 90, count),
            "sex": rng.integers(2, size=count).astype(float),
        }
    )


def complete_user_split(table):
    return complete_split(
        table.astype(str), make_participants(), BinaryTask(), seed=0, name="mine.tsv"
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(8, 30), st.integers(8, 60), st.integers(1, 8), st.integers(0, 99), st.booleans())
def test_splits_are_disjoint_and_contain_both_classes(n_ad, n_cn, folds, seed, has_covariates):
    participants = (
        make_participants(n_ad, n_cn)
        if has_covariates
        else make_participants(n_ad, n_cn).assign(age=np.nan, sex=np.nan)
    )
    split = split_participants(participants, BinaryTask(), folds=folds, seed=seed)
    assert len(split) == folds * len(participants)
    assert not split.duplicated(["participant_id", "fold"]).any()
    assert split.merge(participants).groupby(["fold", "split", "label"]).ngroups == folds * 3 * 2
    test_rows = split.participant_id[split.split == "test"]
    assert test_rows.is_unique
    assert folds == 1 or len(test_rows) == len(participants)
    shuffled = participants.sample(frac=1, random_state=seed)
    pd.testing.assert_frame_equal(
        split, split_participants(shuffled, BinaryTask(), folds=folds, seed=seed)
    )


def test_five_fold_split_has_3_1_1_ratio_and_matched_covariates():
    participants = make_participants(50, 150)
    rows = split_participants(participants, BinaryTask(), folds=5, seed=0).merge(participants)
    sizes = rows.groupby(["fold", "split"]).size().unstack()
    assert (sizes[["train", "validation", "test"]] == [120, 40, 40]).all(axis=None)
    test_rows = rows[rows.split == "test"]
    assert test_rows.groupby("fold").age.mean().std() < 0.7  # about 1.8 at random
    assert np.ptp(test_rows.groupby("fold").sex.sum()) <= 2
    assert not split_participants(participants, BinaryTask(), folds=5, seed=1).equals(
        split_participants(participants, BinaryTask(), folds=5, seed=0)
    )


def test_check_counts_rejects_small_class_and_reports_counts():
    with pytest.raises(BadDataError, match="7 AD and 30 CN"):
        check_counts(make_participants(7), BinaryTask(), folds=1)
    with pytest.raises(BadDataError, match="fewer --folds"):
        check_counts(make_participants(9), BinaryTask(), folds=10)


@pytest.mark.parametrize("folds", [1, 3])
def test_complete_split_preserves_saved_split(folds):
    split = split_participants(make_participants(), BinaryTask(), folds=folds, seed=4)
    pd.testing.assert_frame_equal(complete_user_split(split), split)


def test_complete_split_accepts_fold_column_alone():
    table = pd.DataFrame({"participant_id": [f" {i:03}" for i in range(55)]})
    split = complete_user_split(table.assign(fold=np.arange(55) % 3))
    assert split[split.split == "test"].sort_values("participant_id").fold.tolist() == [
        index % 3 + 1 for index in range(50)
    ]
    assert split.groupby(["fold", "split"]).ngroups == 9


def test_validation_split_is_taken_from_training_split():
    table = make_participants()[["participant_id"]].assign(split=["Test", "train"] * 25)
    split = complete_user_split(table)
    assert ((split.split == "test") == (table.split == "Test")).all()
    assert 5 <= (split.split == "validation").sum() <= 7


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda table: pd.concat([table, table[table.split == "test"].assign(split="train")]),
            "in two splits",
        ),
        (lambda table: pd.concat([table, table.assign(fold=2)]), "tested in two folds"),
        (lambda table: table[1:], "sub-000 has no row"),
        (lambda table: table.replace("validation", "dev"), "a split other than"),
        (lambda table: table.assign(fold="a"), "no whole number"),
        (
            lambda table: table.replace("test", "train"),
            "test split of fold 1 holds no AD and no CN",
        ),
        (lambda table: table.drop(columns="split"), "train split of fold 1 holds no"),
        (lambda table: table[["participant_id"]], "needs the column"),
    ],
)
def test_complete_split_rejects_invalid_table(corrupt, message):
    with pytest.raises(BadDataError, match=f"mine.tsv.*{message}"):
        complete_user_split(
            corrupt(split_participants(make_participants(), BinaryTask(), folds=1, seed=0))
        )
