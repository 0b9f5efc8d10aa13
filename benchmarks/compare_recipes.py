"""Cross-validated AUC of networks, inputs and recipes, each beside the linear model on its voxels.

Give it a BIDS dataset with the diagnoses AD and CN, such as that of `atrophy_cohort.py`. A case is
a list of changes to the default, such as `field_of_view=mtl,slice_step=2,learning_rate=1e-3`. Each
name is a field of `InputSpec`, `NetworkSpec` or `Recipe`. `default` changes nothing.
Age and sex are withheld, so only the image is predictive.
"""

import argparse
import tempfile
import time
from ast import literal_eval
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from timing import get_data_directory, print_table, restart_single_threaded

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.core.modality import T1W
from bids_xai.core.task import BinaryTask
from bids_xai.models.spec import NetworkSpec
from bids_xai.preprocess.interface import Alignment
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.grid import get_voxels
from bids_xai.space.template_cache import DEFAULT_SPACE
from bids_xai.space.templates import make_input_grid
from bids_xai.space.transforms import Affine
from bids_xai.training.baselines import fit_baselines
from bids_xai.training.cohort import Cohort
from bids_xai.training.fit import fit_fold
from bids_xai.training.recipes import DEFAULT, Recipe
from bids_xai.training.scaling import resample_template
from bids_xai.training.splits import split_participants

FOLD_COUNT = 5
BOOTSTRAP_COUNT = 500


def parse_case(case: str) -> tuple[InputSpec, NetworkSpec, Recipe]:
    records = [T1W.default_input, NetworkSpec(T1W.architectures[0]), DEFAULT]
    for change in () if case == "default" else case.split(","):
        name, value = change.split("=")
        with suppress(ValueError, SyntaxError):
            value = literal_eval(value)
        (index,) = (index for index, record in enumerate(records) if name in vars(record))
        records[index] = replace(records[index], **{name: value})
    input_spec, network_spec, recipe = records
    input_shape = (1, *make_input_grid(input_spec).shape)
    return input_spec, replace(network_spec, input_shape=input_shape), recipe


def open_pipeline(dataset: Path, participant_id: str, cache_directory: Path) -> T1wPipeline:
    """Return the pipeline of `participant_id`, whose alignment is kept in `cache_directory`."""
    pipeline = T1wPipeline(
        [dataset / participant_id / f"anat/{participant_id}_T1w.nii.gz"],
        Preprocessing("T1w", "builtin", DEFAULT_SPACE),
        device="cpu",
        scratch=cache_directory,
    )
    path = cache_directory / f"{participant_id}_alignment.npz"
    if path.exists():
        stored = np.load(path)
        mask = pipeline.grid.make_image(stored["mask"])
        pipeline.reuse_alignment(Alignment(mask, Affine(stored["matrix"])))
    else:
        cache_directory.mkdir(parents=True, exist_ok=True)
        matrix = pipeline.alignment.transform.template_to_scan
        np.savez_compressed(path, mask=pipeline.mask, matrix=matrix)
    return pipeline


def open_cohort(dataset: Path, spec: InputSpec, cache_directory: Path) -> Cohort:
    table = pd.read_csv(dataset / "participants.tsv", sep="\t")
    labels = (table.diagnosis == "AD").astype(int)
    table = table.assign(scan=table.participant_id, label=labels, age=np.nan, sex=np.nan)

    def read_image(row: int) -> np.ndarray:
        path = cache_directory / f"{table.scan[row]}_{spec.label}.npy"
        if not path.exists():
            pipeline = open_pipeline(dataset, table.scan[row], cache_directory)
            np.save(path, get_voxels(pipeline.build_network_input(spec).image))
        return np.load(path)[None]

    template = resample_template(DEFAULT_SPACE, spec)
    return Cohort(table, read_image, scratch=cache_directory, template=template)


def predict_test_scans(
    cohort: Cohort, split: pd.DataFrame, spec: NetworkSpec, recipe: Recipe, seed: int
) -> np.ndarray:
    """Return each scan's log-odds from the network of the fold that tests it."""
    log_odds = np.zeros(len(cohort))
    for _, fold in split.groupby("fold"):
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = Path(scratch, "checkpoint")
            result = fit_fold(
                spec, cohort, fold, recipe, seed=seed, device="cpu", checkpoint=checkpoint
            )
        rows = cohort.select_rows(fold, "test")
        log_odds[rows] = result.scores[rows]
    return log_odds


def format_auc_difference(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> str:
    """Return the AUC of `first` minus that of `second`, with a paired 95% bootstrap interval."""

    def compute_difference(rows: np.ndarray) -> float:
        return roc_auc_score(labels[rows], first[rows]) - roc_auc_score(labels[rows], second[rows])

    samples = np.random.default_rng(0).integers(len(labels), size=(BOOTSTRAP_COUNT, len(labels)))
    low, high = np.percentile(list(map(compute_difference, samples)), (2.5, 97.5))
    return f"{compute_difference(np.arange(len(labels))):+.3f} ({low:+.3f} to {high:+.3f})"


def generate_rows(
    dataset: Path, cache_directory: Path, cases: list[str], seed: int
) -> Iterator[tuple[object, ...]]:
    for case in cases:
        input_spec, network_spec, recipe = parse_case(case)
        cohort = open_cohort(dataset, input_spec, cache_directory)
        split = split_participants(cohort.table, BinaryTask(), folds=FOLD_COUNT, seed=seed)
        linear_scores = fit_baselines(cohort, split).voxels.to_numpy()
        start_seconds = time.process_time()
        network_scores = predict_test_scans(cohort, split, network_spec, recipe, seed)
        fold_seconds = (time.process_time() - start_seconds) / FOLD_COUNT
        yield (
            case,
            roc_auc_score(cohort.labels, network_scores),
            roc_auc_score(cohort.labels, linear_scores),
            format_auc_difference(cohort.labels, network_scores, linear_scores),
            fold_seconds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bids_dir", type=Path)
    parser.add_argument("cache_dir", type=Path, help="keeps this dataset's alignments and inputs")
    parser.add_argument("cases", nargs="*", default=["default"])
    parser.add_argument("--seed", type=int, default=0, help="of the split and the training")
    arguments = parser.parse_args()
    restart_single_threaded()
    get_data_directory()
    rows = generate_rows(arguments.bids_dir, arguments.cache_dir, arguments.cases, arguments.seed)
    print_table(["Case", "Network", "Linear on voxels", "Difference", "CPU s a fold"], rows)


if __name__ == "__main__":
    main()
