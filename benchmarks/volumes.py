"""Regional volumes against reference labels, their repeatability, and their cost.

DATASET is a BIDS dataset with a segmentation in MUSE's numbers for each T1w scan, as
derivatives/*/sub-X/anat/*_dseg.nii.gz. By default it is the IXI heads of the test data.

`accuracy` compares the sum of both sides' volumes. `rescan` simulates another pose, contrast,
shading and noise. `cost` times the segmentation without the warp; the manual's ratios are from
three scans on a busy machine.

The MICCAI 2012 set is that challenge's 15 training scans, which are skull-stripped, at 1 mm.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial.transform import Rotation
from timing import get_data_directory, measure_cpu_seconds, print_table, restart_single_threaded

from bids_xai.anatomy import segmentation
from bids_xai.anatomy.label_maps import compute_dice
from bids_xai.core.anatomy import REPORTED_STRUCTURES
from bids_xai.core.input_spec import Preprocessing
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.atlas import load_atlas
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.template_cache import DEFAULT_SPACE

MUSE_LABELS = {
    "Hippocampus": (47, 48),
    "Inferior horn": (49, 50),
    "Amygdala": (31, 32),
    "Lateral ventricle": (51, 52),
    "Thalamus": (59, 60),
}


def open_scan(path: Path) -> T1wPipeline:
    preprocessing = Preprocessing("T1w", "builtin", DEFAULT_SPACE)
    return T1wPipeline([path], preprocessing, device="cpu", scratch=Path(tempfile.gettempdir()))


def segment(pipeline: T1wPipeline, weights_path: Path | None) -> segmentation.Segmentation:
    atlas = load_atlas(DEFAULT_SPACE)
    return segmentation.segment_scan(
        pipeline, atlas, mask_source="builtin", hippodeep_path=weights_path
    )


def sum_structures(result: segmentation.Segmentation) -> pd.Series:
    volumes = result.volumetry.get_volumes()
    return pd.Series({name: sum(map(volumes.get, x)) for name, x in REPORTED_STRUCTURES.items()})


def measure_accuracy(paths: list[Path], weights_path: Path | None):
    rows = []
    for path in paths:
        participant = path.parents[1]
        pattern = f"derivatives/*/{participant.name}/anat/*_dseg.nii.gz"
        reference = read_image(next(participant.parent.glob(pattern)))
        result = segment(open_scan(path), weights_path)
        for name, volume_mm3 in sum_structures(result).items():
            expected = np.isin(get_voxels(reference).round(), MUSE_LABELS[name])
            actual = np.isin(get_voxels(result.labels), REPORTED_STRUCTURES[name])
            expected_mm3 = expected.sum() * Grid.from_image(reference).voxel_volume_mm3
            rows.append((name, volume_mm3, expected_mm3, compute_dice(actual, expected)))
    table = pd.DataFrame(rows, columns=["name", "actual", "expected", "dice"]).dropna()
    for name, group in table.groupby("name", sort=False):
        ratios = group.actual / group.expected
        slope = np.polyfit(group.expected, group.actual, 1)[0]
        correlation = group.actual.corr(group.expected)
        yield name, len(group), group.dice.mean(), correlation, slope, ratios.min(), ratios.max()


def simulate_rescan(path: Path, destination: Path, random: np.random.Generator) -> Path:
    """Write the head in another pose, with another contrast, shading and more noise."""
    head = read_image(path)
    voxels = get_voxels(head).clip(0)
    rotation = Rotation.from_rotvec(random.uniform(-4, 4, 3), degrees=True).as_matrix()
    centre = (np.array(voxels.shape) - 1) / 2
    offset = centre - rotation @ centre + random.uniform(-1, 1, 3)
    voxels = ndimage.affine_transform(voxels, rotation, offset).clip(0)
    voxels = (voxels / np.percentile(voxels, 95)) ** random.uniform(0.85, 1.15)
    voxels *= np.linspace(0.9, 1.1, len(voxels))[:, None, None]
    voxels = np.hypot(voxels + random.normal(0, 0.015, voxels.shape), 0.015)
    Grid.from_image(head).make_image(voxels.astype(np.float32)).to_filename(destination)
    return destination


def measure_repeatability(paths: list[Path], weights_path: Path | None, scratch: Path):
    random = np.random.default_rng(0)
    differences = []
    for path in paths:
        rescan = simulate_rescan(path, scratch / "rescan.nii", random)
        first, second = (
            sum_structures(segment(open_scan(x), weights_path)) for x in (path, rescan)
        )
        differences.append(200 * abs(first - second) / (first + second))
    for name, percentages in pd.DataFrame(differences).items():
        yield name, percentages.mean(), percentages.max()


def measure_cost(path: Path, weights_path: Path | None, peer_command: str, scratch: Path):
    """Time the peer and our segmentation, without the warp that the hippocampus does not need."""
    pipeline = open_scan(path)
    segment(pipeline, weights_path)  # reads the template and the weights
    affine = pipeline.alignment.transform

    def register() -> None:
        brain = segmentation.normalise_brain(pipeline.head, pipeline.mask, affine)
        segmentation.register_brain(brain, affine, DEFAULT_SPACE)

    def run_peer(scan_count: int) -> None:
        copies = [shutil.copyfile(path, scratch / f"{i}.nii.gz") for i in range(scan_count)]
        subprocess.run([*shlex.split(peer_command), *copies], check=True, capture_output=True)

    total_seconds = min(
        measure_cpu_seconds(lambda: segment(pipeline, weights_path)) for _ in range(3)
    )
    seconds = total_seconds - min(measure_cpu_seconds(register) for _ in range(3))
    first_seconds = measure_cpu_seconds(lambda: run_peer(1))
    further_seconds = (measure_cpu_seconds(lambda: run_peer(4)) - first_seconds) / 3
    return path.name, seconds, first_seconds, further_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "rescan", "cost"])
    parser.add_argument("dataset", nargs="?", type=Path)
    parser.add_argument("--heads", type=int, default=sys.maxsize, help="the last so many")
    parser.add_argument("--no-hippodeep", action="store_true", help="as without its weights")
    parser.add_argument("--peer", help="for cost: the command of hippodeep's own program")
    options = parser.parse_args()
    data = get_data_directory()
    weights_path = None if options.no_hippodeep else data / "models/hippodeep/hippodeep.pt"
    paths = sorted((options.dataset or data / "ixi").glob("sub-*/anat/*_T1w.nii.gz"))
    paths = paths[-options.heads :]
    with tempfile.TemporaryDirectory() as scratch:
        if options.measure == "accuracy":
            header = ["Structure", "Heads", "Dice", "r", "Slope", "Lowest ratio", "Highest ratio"]
            rows = measure_accuracy(paths, weights_path)
        elif options.measure == "rescan":
            header = ["Structure", "Mean difference, %", "Largest, %"]
            rows = measure_repeatability(paths, weights_path, Path(scratch))
        else:
            header = ["Scan", "Ours, CPU s", "hippodeep, one scan", "hippodeep, each further scan"]
            rows = (measure_cost(x, weights_path, options.peer, Path(scratch)) for x in paths)
        print_table(header, rows)


if __name__ == "__main__":
    restart_single_threaded()
    main()
