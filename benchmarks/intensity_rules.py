"""How much atrophy each T1w intensity rule preserves, and how much the scanner changes its output.

DATASET has elderly heads with DLMUSE labels, laid out as the IXI heads of the test data are.
The signal is the mean intensity of the template's hippocampi, amygdalae and inferior horns, which
falls with atrophy. Differences are in units of its fall for a simulated hippocampal loss of 20%.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from atrophy_cohort import load_labelled_head
from compare_recipes import open_pipeline
from timing import get_data_directory, print_table, restart_single_threaded

from bids_xai.core.anatomy import REPORTED_STRUCTURES
from bids_xai.core.input_spec import InputSpec
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.simulate.atrophy import MUSE_HIPPOCAMPI, simulate_alzheimers_atrophy
from bids_xai.simulate.scanner import sample_smooth_field
from bids_xai.space.atlas import load_atlas
from bids_xai.space.grid import get_voxels
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import DEFAULT_SPACE
from bids_xai.space.templates import make_input_grid

RULES = {
    "standard": InputSpec("mtl", 2.0),
    "even 1": InputSpec("mtl", 2.0, "even", 1),
    "even 2": InputSpec("mtl", 2.0, "even", 2),
}
MUSE_INFERIOR_HORNS = (49, 50)
OTHER_SCANNERS = ("sub-philips", "sub-biased", "sub-neck", "sub-conformed")
"""The T1w scans of `scanners` that pass the image check."""
SHADING_SD = 0.08


def build_inputs(pipeline: T1wPipeline) -> np.ndarray:
    """Return the input of each rule: (rules, X, Y, Z)."""
    return np.stack([get_voxels(pipeline.build_network_input(x).image) for x in RULES.values()])


def build_region_mask() -> np.ndarray:
    grid = make_input_grid(RULES["standard"])
    labels = resample_image(load_atlas(DEFAULT_SPACE).labels, grid, np.eye(4), order=0)
    names = ("Hippocampus", "Amygdala", "Inferior horn")
    return np.isin(labels, [REPORTED_STRUCTURES[name] for name in names])


def measure_simulated_atrophy(ixi: Path, cache: Path, count: int, region: np.ndarray) -> np.ndarray:
    """Return the signal of `count` heads before and after atrophy: (2, heads, rules)."""
    signals = []
    for path in sorted(ixi.glob("sub-*"))[:count]:
        original = open_pipeline(ixi, path.name, cache)
        atrophic = open_pipeline(ixi, path.name, cache)
        atrophic.head = simulate_alzheimers_atrophy(*load_labelled_head(ixi, path.name), 0.2)
        signals.append([build_inputs(x)[:, region].mean(axis=1) for x in (original, atrophic)])
    return np.swapaxes(signals, 0, 1)


def measure_elderly_heads(dataset: Path, cache: Path, region: np.ndarray) -> pd.DataFrame:
    """Return a row for each head and rule: its signal, occupancy and RMS change on a rescan."""
    rng = np.random.default_rng(0)
    tables = []
    for index, path in enumerate(sorted(dataset.glob("sub-*"))):
        inputs = build_inputs(open_pipeline(dataset, path.name, cache))
        rescan = open_pipeline(dataset, path.name, cache)
        shading = np.exp(SHADING_SD * sample_smooth_field(rng, rescan.grid.shape, knot_count=7))
        voxels = get_voxels(rescan.head).clip(0) ** (0.7, 1.4)[index % 2] * shading
        rescan.head = rescan.grid.make_image(voxels)
        differences = (build_inputs(rescan) - inputs)[:, region]
        _, labels = load_labelled_head(dataset, path.name)
        hippocampal_count = np.isin(labels, list(MUSE_HIPPOCAMPI.values())).sum()
        horn_count = np.isin(labels, MUSE_INFERIOR_HORNS).sum()
        columns = {
            "participant_id": path.name,
            "rule": list(RULES),
            "signal": inputs[:, region].mean(axis=1),
            "occupancy": hippocampal_count / (hippocampal_count + horn_count),
            "rescan_rms": np.sqrt((differences**2).mean(axis=1)),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("cache_dir", type=Path, help="keeps the alignments")
    parser.add_argument("--scores", type=Path, help="a TSV of participant_id and score (SPARE-AD)")
    parser.add_argument("--count", type=int, default=20, help="the number of IXI heads")
    arguments = parser.parse_args()
    restart_single_threaded()
    data_directory = get_data_directory()
    cache = arguments.cache_dir
    region = build_region_mask()
    elderly = measure_elderly_heads(arguments.dataset, cache, region).assign(score=np.nan)
    if arguments.scores:
        scores = pd.read_csv(arguments.scores, sep="\t", index_col="participant_id").score
        elderly["score"] = elderly.participant_id.map(scores)
    before, after = measure_simulated_atrophy(
        data_directory / "ixi", cache, arguments.count, region
    )
    effects = (before - after).mean(axis=0)
    scanner_signals = [
        build_inputs(open_pipeline(data_directory / "scanners", name, cache))[:, region].mean(1)
        for name in OTHER_SCANNERS
    ]
    rows = [
        (
            name,
            group.signal.corr(group.score),
            group.signal.corr(group.occupancy),
            float(effects[index] / before[:, index].std(ddof=1)),
            float(group.rescan_rms.mean() / effects[index]),
            float(np.std(scanner_signals, axis=0, ddof=1)[index] / effects[index]),
        )
        for index, (name, group) in enumerate(elderly.groupby("rule", sort=False))
    ]
    header = ["Rule", "Elderly: r with the score", "r with occupancy", "Simulated: Cohen's d"]
    print_table([*header, "RMS change on a rescan", "SD over four scanners"], rows)


if __name__ == "__main__":
    main()
