"""Each network trained to the end by its default recipe, on one hold-out: the result and its cost.

Run it on an output directory after group level: of T1w scans, or for `qdl` of DWI.

The manual's figures are at full width in bfloat16, with 24 test participants. Those of `qdl` are
for the demo's 50 participants, with 13 channels at 4 mm and 10 test participants.
"""

import argparse
import tempfile
import time
from pathlib import Path

from preprocessed import open_cohort
from sklearn.metrics import roc_auc_score
from timing import get_data_directory, print_table, restart_single_threaded

from bids_xai.core.task import BinaryTask
from bids_xai.models.spec import NetworkSpec
from bids_xai.training.fit import fit_fold
from bids_xai.training.recipes import get_recipe
from bids_xai.training.splits import split_participants


def train_network(output_directory: Path, name: str, seed: int, scratch: Path) -> tuple:
    cohort = open_cohort(
        output_directory, "preproc_dwi" if name == "qdl" else "preproc_T1w", scratch
    )
    split = split_participants(cohort.table, BinaryTask(), folds=1, seed=seed)
    spec = NetworkSpec(name, cohort.read_image(0).shape)
    recipe = get_recipe("default", name)
    start = time.process_time()
    fitted = fit_fold(
        spec, cohort, split, recipe, seed=seed, device="cpu", checkpoint=scratch / name
    )
    seconds = round(time.process_time() - start)
    test_rows = cohort.select_rows(split, "test")
    summary = fitted.summary
    test_auc = roc_auc_score(cohort.labels[test_rows], fitted.scores[test_rows])
    is_correct = (fitted.scores[test_rows] > 0) == cohort.labels[test_rows]
    correct_count = f"{is_correct.sum()} of {len(test_rows)}"
    epochs = f"{summary.best_epoch} of {len(summary.history)}"
    return (
        name,
        epochs,
        summary.history[-1]["train_loss"],
        summary.validation_auc,
        test_auc,
        correct_count,
        seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("architectures", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    restart_single_threaded()
    get_data_directory()
    header = "Network", "Epoch kept", "Last loss", "Validation AUC", "Test AUC", "Right", "CPU s"
    with tempfile.TemporaryDirectory() as scratch:
        names = options.architectures
        output_directory = options.output_dir
        print_table(
            header,
            (train_network(output_directory, name, options.seed, Path(scratch)) for name in names),
        )


if __name__ == "__main__":
    main()
