"""Training, validation and test splits. They are by participant, never by scan."""

import numpy as np
import pandas as pd

from bids_xai.core.task import Task, join_names
from bids_xai.errors import BadDataError
from bids_xai.evaluation.weights import encode_sites

SPLITS = ("train", "validation", "test")
COLUMNS = ["participant_id", "fold", "split"]
MIN_PARTICIPANTS_PER_CLASS = 8
MIN_TRAINING_PARTICIPANTS = 2
MAX_SITE_FOLDS = 20
PAPER_FOLDS = 5
"""Three parts train, one validates and one tests; a hold-out is the first of these five folds."""


def check_counts(participants: pd.DataFrame, task: Task, *, folds: int) -> None:
    """Raise `BadDataError` if `participants` has too few of a class of `task` for `folds` folds."""
    if not task.classes:
        _check_values(participants, task, folds)
        return
    min_count = max(MIN_PARTICIPANTS_PER_CLASS, folds)
    counts = np.bincount(participants.label.astype(int), minlength=len(task.classes))
    if counts.min() >= min_count:
        return
    found = [f"{count} {name}" for count, name in zip(counts, task.classes, strict=True)]
    options = "--ad-labels and --cn-labels" if len(counts) == 2 else "and --classes"
    hint = " Or ask for fewer --folds." if counts.min() >= MIN_PARTICIPANTS_PER_CLASS else ""
    if not counts.any():
        hint = " For other classes use --classes, and for a number --target-column."
    raise BadDataError(
        f"Training needs at least {min_count} people in each class; found "
        f"{join_names(found[::-1], 'and')}. Add participants, or check --diagnosis-column, "
        f"{options}.{hint}"
    )


def _check_values(participants: pd.DataFrame, task: Task, folds: int) -> None:
    """A regression needs as many participants as two classes, and more than one value."""
    min_count = 2 * max(MIN_PARTICIPANTS_PER_CLASS, folds)
    if len(participants) < min_count:
        raise BadDataError(
            f"Training needs at least {min_count} people with a number for {task.column}; found "
            f"{len(participants)}. Add participants or ask for fewer --folds. For a column of "
            "text, use --diagnosis-column with --classes."
        )
    if participants.value.nunique() < 2:
        raise BadDataError(
            f"Everyone has the same {task.column}, so there is nothing to learn. Check "
            "--target-column."
        )


def split_participants(
    participants: pd.DataFrame, task: Task, *, folds: int, seed: int
) -> pd.DataFrame:
    """Split `participants` at random, stratified by label, site, value, sex and age.

    Args:
        participants: A row for each, with participant_id, label, age, sex and optionally site
            and value.
        task: Names the classes in error messages.
        folds: The number of folds; 1 gives a single hold-out split.
        seed: The random seed.

    Returns:
        A table of `COLUMNS`, with a row for each participant and fold.
    """
    check_counts(participants, task, folds=folds)
    partition_count = PAPER_FOLDS if folds == 1 else folds
    partitions = _assign_partitions(participants, partition_count, seed)
    tables = []
    for fold in range(folds):
        split = pd.Series("train", index=partitions.index).mask(partitions == fold, "test")
        if partition_count >= PAPER_FOLDS:
            split = split.mask(partitions == (fold + 1) % partition_count, "validation")
        else:
            split = _hold_out_validation(split, participants, seed)
        tables.append(_build_fold_table(split, fold + 1))
    return pd.concat(tables, ignore_index=True)


def split_sites(
    participants: pd.DataFrame, task: Task, *, folds: int | None, seed: int
) -> pd.DataFrame:
    """As `split_participants`, but each fold tests whole sites, several if they exceed `folds`."""
    sites = encode_sites(participants)
    site_sizes = np.bincount(sites)
    if len(site_sizes) < 2:
        raise BadDataError(
            "--leave-one-site-out needs two sites or more, and found one. Add a column `site` to "
            "participants.tsv."
        )
    fold_by_site = np.zeros_like(site_sizes)
    fold_sizes = np.zeros(min(folds or MAX_SITE_FOLDS, len(site_sizes)))
    for site in np.argsort(-site_sizes, kind="stable"):
        fold_by_site[site] = fold_sizes.argmin()
        fold_sizes[fold_by_site[site]] += site_sizes[site]
    tables = []
    for fold in range(len(fold_sizes)):
        is_test = fold_by_site[sites] == fold
        class_sizes = np.bincount(participants.label[~is_test], minlength=len(task.groups))
        if class_sizes.min() < MIN_TRAINING_PARTICIPANTS:
            site_names = " and ".join(sorted(set(participants.site[is_test].fillna("n/a"))))
            raise BadDataError(
                f"Without the site {site_names}, too few participants remain to train {task}: "
                f"each class needs {MIN_TRAINING_PARTICIPANTS}. Add participants, or omit "
                "--leave-one-site-out."
            )
        split = pd.Series(np.where(is_test, "test", "train"), index=participants.participant_id)
        tables.append(_build_fold_table(_hold_out_validation(split, participants, seed), fold + 1))
    return pd.concat(tables, ignore_index=True)


def complete_split(
    table: pd.DataFrame, participants: pd.DataFrame, task: Task, *, seed: int, name: str
) -> pd.DataFrame:
    """Validate a user-supplied split and fill in its missing assignments.

    Args:
        table: Has participant_id, and split, fold or both. With `fold` alone, each participant is
            tested in that fold.
        participants: The cohort. Other rows of `table` are ignored, so it stays valid if scans are
            excluded.
        task: Names the classes in error messages.
        seed: The seed for choosing validation participants.
        name: The table's file name, for error messages.

    Returns:
        A table of `COLUMNS`, with a row for each participant and fold.
    """
    table = _normalise_table(table, participants, name)
    if "split" not in table:
        table = pd.concat(
            table.assign(fold=fold, split=np.where(table.fold == fold, "test", "train"))
            for fold in table.fold.unique()
        )
    _reject_rows(
        table[table.duplicated(["participant_id", "fold"])], name, "is in two splits or folds"
    )
    test_rows = table[table.split == "test"]
    _reject_rows(test_rows[test_rows.duplicated("participant_id")], name, "is tested in two folds")
    diagnosis = participants.set_index("participant_id").label.map(task.groups.__getitem__)
    tables = []
    for number, (fold, rows) in enumerate(table.groupby("fold"), start=1):
        unassigned = participants[~participants.participant_id.isin(rows.participant_id)]
        _reject_rows(unassigned, name, f"has no row in fold {fold}")
        split = rows.set_index("participant_id").split
        if not (split == "validation").any():
            split = _hold_out_validation(split, participants, seed)
        for split_name in SPLITS:
            if missing_classes := set(task.groups) - set(
                diagnosis[split.index[split == split_name]]
            ):
                missing_names = " and no ".join(sorted(missing_classes))
                needed = "both classes" if len(task.classes) == 2 else "every class"
                problem = f"holds no {missing_names}. Every split needs {needed}"
                raise BadDataError(
                    f"{name}: the {split_name} split of fold {fold} "
                    f"{problem if task.classes else 'is empty'}."
                )
        tables.append(_build_fold_table(split, number))
    return pd.concat(tables, ignore_index=True)


def _normalise_table(table: pd.DataFrame, participants: pd.DataFrame, name: str) -> pd.DataFrame:
    present_columns = [column for column in COLUMNS if column in table]
    if "participant_id" not in present_columns or len(present_columns) < 2:
        raise BadDataError(
            f"{name} needs the column participant_id, with split, fold or both; "
            f"it has {', '.join(map(str, table.columns))}."
        )
    table = table[present_columns].fillna("").astype(str).apply(lambda column: column.str.strip())
    participant_ids = {
        participant_id.removeprefix("sub-"): participant_id
        for participant_id in participants.participant_id
    }
    table["participant_id"] = table.participant_id.str.removeprefix("sub-").map(participant_ids)
    table = table.dropna(subset="participant_id")
    _reject_rows(
        participants[~participants.participant_id.isin(table.participant_id)], name, "has no row"
    )
    if "split" in table:
        table["split"] = table.split.str.lower()
        _reject_rows(table[~table.split.isin(SPLITS)], name, f"has a split other than {SPLITS}")
    if "fold" not in table:
        table["fold"] = "1"
    _reject_rows(
        table[~table.fold.str.fullmatch("[0-9]{1,9}")], name, "has no whole number as fold"
    )
    return table.astype({"fold": int}).drop_duplicates()


def _reject_rows(rows: pd.DataFrame, name: str, problem: str) -> None:
    if len(rows):
        first_id, *other_ids = sorted(set(rows.participant_id))
        suffix = f", as with {len(other_ids)} more" if other_ids else ""
        raise BadDataError(
            f"{name}: {first_id} {problem}{suffix}. Assign each participant one split per fold, "
            "and the test split at most once."
        )


def _assign_partitions(participants: pd.DataFrame, partition_count: int, seed: int) -> pd.Series:
    """Assign each participant a partition: sort by stratum and age, then permute each block."""
    rng = np.random.default_rng(seed)
    shuffled = participants.sort_values("participant_id").iloc[rng.permutation(len(participants))]
    keys = ["label", "site", *["value"] * ("value" in shuffled), "sex", "age"]
    ordered = shuffled.assign(site=encode_sites(shuffled)).sort_values(
        keys, ascending=[key != "label" for key in keys], kind="stable"
    )
    assignments: list[int] = []
    for count in ordered.groupby("label", sort=False).size():
        # The remainder of each class goes to the smallest partitions.
        sizes = np.bincount(
            np.array(assignments, dtype=int), minlength=partition_count
        ) + rng.random(partition_count)
        for _ in range(count // partition_count):
            assignments += rng.permutation(partition_count).tolist()
        assignments += np.argsort(sizes)[: count % partition_count].tolist()
    return pd.Series(assignments, index=ordered.participant_id, dtype=int)


def _hold_out_validation(split: pd.Series, participants: pd.DataFrame, seed: int) -> pd.Series:
    """Move a quarter of the training participants to the validation split."""
    training = participants[participants.participant_id.isin(split.index[split == "train"])]
    min_class_size = training.groupby("label").size().min() if len(training) else 0
    partitions = _assign_partitions(
        training, int(np.clip(min_class_size, 2, PAPER_FOLDS - 1)), seed
    )
    return split.mask(split.index.isin(partitions.index[partitions == 0]), "validation")


def _build_fold_table(split: pd.Series, fold: int) -> pd.DataFrame:
    return split.sort_index().rename("split").reset_index().assign(fold=fold)[COLUMNS]
