"""Test AUC against participants per class: fine-tuning, training from scratch and baselines.

Run it on an output directory after `group` and `group --fine-tune qiu2022`. Each draw samples
`--sizes` participants per class for training and validation together, and tests on the rest.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from preprocessed import open_cohort, read_scans
from sklearn.metrics import roc_auc_score
from timing import get_data_directory, print_table, restart_single_threaded

from bids_xai.core.task import BinaryTask
from bids_xai.models.predictor import Predictor
from bids_xai.models.spec import NetworkSpec
from bids_xai.settings import ALL_LAYERS
from bids_xai.training.baselines import compute_volume_features, fit_baselines
from bids_xai.training.fine_tuning import FineTuner
from bids_xai.training.fit import fit_fold
from bids_xai.training.recipes import get_recipe
from bids_xai.training.splits import complete_split

TUNED_LAYERS = {"head": 0, "last2": 2, "all": ALL_LAYERS}
METHODS = "head:20", "voxels:20", "volumes:20", "scratch:10", "head:2", "last2:2", "all:2"
"""Each with its number of draws. The first draws are the same for all."""


def parse_method(text: str) -> tuple[str, int]:
    method, draw_count = text.split(":")
    return method, int(draw_count)


def sample_split(table: pd.DataFrame, size: int, seed: int) -> pd.DataFrame:
    training_index = table.groupby("label").sample(size, random_state=seed).index
    assignments = table.assign(split=np.where(table.index.isin(training_index), "train", "test"))
    return complete_split(
        assignments[["participant_id", "split"]], table, BinaryTask(), seed=seed, name=""
    )


def compute_curves(
    output_directory: Path, methods: list[tuple[str, int]], sizes: list[int], scratch: Path
):
    scans = read_scans(output_directory)
    volumes = compute_volume_features(
        scans.filter(regex="^(left|right)_.*_mm3"), scans.filter(regex="_z_score$")
    )
    cube, published = (
        open_cohort(output_directory, f"{desc}_T1w", scratch) for desc in ("preproc", "qiu2022")
    )
    tuner = FineTuner(Predictor.open("qiu2022").networks, published, "cpu")

    def compute_scores(method: str, split: pd.DataFrame, seed: int) -> np.ndarray:
        test = cube.select_rows(split, "test")
        checkpoint_path = Path(tempfile.mkdtemp(dir=scratch), "checkpoint")
        if method in ("voxels", "volumes"):
            return fit_baselines(cube, split, volumes)[method].to_numpy()
        recipe = get_recipe("default", "alexnet-2dc", tuned_layers=TUNED_LAYERS.get(method))
        if method == "scratch":
            spec = NetworkSpec("alexnet-2dc")
            return fit_fold(
                spec, cube, split, recipe, seed=seed, device="cpu", checkpoint=checkpoint_path
            ).scores[test]
        return tuner.fit_fold(
            split, recipe, seed=seed, checkpoint=checkpoint_path, prevalence=0.5
        ).scores[test]

    for method, draw_count in methods:
        aucs = defaultdict(list)
        start = time.process_time()
        for size in sizes:
            for seed in range(draw_count):
                split = sample_split(cube.table, size, seed)
                labels = cube.labels[cube.select_rows(split, "test")]
                aucs[size].append(roc_auc_score(labels, compute_scores(method, split, seed)))
        cells = (
            f"{np.mean(values):.3f} ({min(values):.2f} to {max(values):.2f})"
            for values in aucs.values()
        )
        yield method, draw_count, *cells, (time.process_time() - start) / (draw_count * len(sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument(
        "--methods", nargs="+", type=parse_method, default=list(map(parse_method, METHODS))
    )
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 20, 40])
    options = parser.parse_args()
    restart_single_threaded()
    get_data_directory()
    with tempfile.TemporaryDirectory() as scratch:
        rows = compute_curves(options.output_dir, options.methods, options.sizes, Path(scratch))
        print_table(["Method", "Draws", *map(str, options.sizes), "CPU s a fit"], rows)


if __name__ == "__main__":
    main()
