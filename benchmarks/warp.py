"""The warp against ANTs' SyN, on IXI heads with automatic DLMUSE segmentations.

Both start from our mask and affine, on one thread. SyN needs `pip install antspyx`, and runs with
its defaults: against the template as it comes, and against a copy at 2 mm, which is quicker.

It uses the last 14 heads. r is the correlation of the regions' volumes with the segmentations'.
"""

import os

os.environ.update(
    OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1"
)

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from timing import get_data_directory, print_table

from bids_xai.anatomy.segmentation import normalise_brain, register_brain
from bids_xai.core.input_spec import Preprocessing
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.atlas import load_atlas
from bids_xai.space.fields import compute_determinant, compute_jacobian
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.resample import downsample_image
from bids_xai.space.template_cache import DEFAULT_SPACE as SPACE
from bids_xai.space.templates import load_template

sys.path.append(str(Path(__file__).parents[1] / "tests/workflows"))
from real_heads import DEEP_STRUCTURES, HIPPOCAMPI, VENTRICLES, compute_dice


def open_scan(directory: Path, scratch: Path):
    scan = next(directory.glob("anat/*_T1w.nii.gz"))
    truth = next(
        (directory.parent / "derivatives/dlmuse" / directory.name).glob("anat/*_dseg.nii.gz")
    )
    preprocessing = Preprocessing("T1w", "builtin", SPACE)
    pipeline = T1wPipeline([scan], preprocessing, device="cpu", scratch=scratch)
    return pipeline, get_voxels(read_image(truth)).round()


def run_affine_only(pipeline, scratch):
    atlas = load_atlas(SPACE).labels
    return pipeline.alignment.transform.to_scan(atlas, pipeline.grid, order=0), 0.0


def run_builtin_warp(pipeline, scratch):
    affine = pipeline.alignment.transform
    start = time.process_time()
    warp = register_brain(normalise_brain(pipeline.head, pipeline.mask, affine), affine, SPACE)
    seconds = time.process_time() - start
    assert compute_determinant(compute_jacobian(warp.forward, warp.grid)).min() > 0, "a fold"
    return warp.to_scan(load_atlas(SPACE).labels, pipeline.grid, order=0), seconds


def run_syn(voxel_mm, pipeline, scratch):
    import ants

    def to_ants_image(image):
        image.to_filename(scratch / "image.nii")
        return ants.image_read(str(scratch / "image.nii"))

    fixed = to_ants_image(downsample_image(load_template(SPACE).brain, voxel_mm))
    moving = to_ants_image(pipeline.brain)
    affine = str(pipeline.alignment.transform.write(scratch / "a.txt"))
    start = time.process_time()
    result = ants.registration(fixed, moving, "SyNOnly", [affine], outprefix=str(scratch / "syn"))
    seconds = time.process_time() - start
    atlas = to_ants_image(load_atlas(SPACE).labels)
    inverse_transforms = result["invtransforms"]
    labels = ants.apply_transforms(moving, atlas, inverse_transforms, "nearestNeighbor")
    return pipeline.grid.make_image(labels.numpy()), seconds


def measure_accuracy(directories, methods, scratch):
    results = defaultdict(list)
    for directory in directories:
        pipeline, truth = open_scan(directory, scratch)
        for name, method in methods.items():
            image, seconds = method(pipeline, scratch)
            labels = get_voxels(image)
            overlap = np.mean(
                [
                    compute_dice(labels == atlas_label, truth == true_label)
                    for atlas_label, true_label in DEEP_STRUCTURES.items()
                ]
            )
            counts = [
                np.isin(volume, list(numbers)).sum() * Grid.from_image(image).voxel_volume_mm3
                for pairs in (HIPPOCAMPI, VENTRICLES)
                for volume, numbers in ((labels, pairs), (truth, pairs.values()))
            ]
            results[name].append([seconds, overlap, *counts])
    for name, rows in results.items():
        seconds, overlaps, *volumes = np.transpose(rows)
        correlations = np.corrcoef(volumes)
        yield (
            name,
            np.median(seconds),
            overlaps.mean(),
            overlaps.min(),
            correlations[0, 1],
            correlations[2, 3],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--heads", type=int, default=14, help="the number of scans, taken from the end"
    )
    parser.add_argument("--no-syn", action="store_true")
    options = parser.parse_args()
    directories = sorted((get_data_directory() / "ixi").glob("sub-*/"))[-options.heads :]
    methods = {"The affine alone": run_affine_only, "Ours": run_builtin_warp}
    if find_spec("ants") and not options.no_syn:
        methods |= {f"SyN, template at {mm} mm": partial(run_syn, mm) for mm in (1, 2)}
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            ["Method", "CPU s", "Deep Dice", "Worst", "r, hippocampi", "r, ventricles"],
            measure_accuracy(directories, methods, Path(scratch)),
        )


if __name__ == "__main__":
    main()
