"""One Swap Test heatmap as a user would make it without bids_xai: deepbet, ANTs and Captum.

command.py times this as a separate process. Arguments: scan, model directory, scratch directory.
"""

import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from captum.attr import FeatureAblation
from deepbet import run_bet
from nibabel.processing import resample_from_to

import bids_xai
from bids_xai.space.template_cache import DEFAULT_SPACE
from bids_xai.space.templates import load_template

REFERENCE_COUNT = 5


def main(scan: Path, model_directory: Path, scratch: Path) -> None:
    template = scratch / "template.nii"
    brain = scratch / "brain.nii"
    load_template(DEFAULT_SPACE).brain.to_filename(template)
    run_bet([str(scan)], [str(brain)], no_gpu=True)
    ants = ["antsRegistrationSyNQuick.sh", "-d", "3", "-t", "a", "-n", str(os.cpu_count())]
    subprocess.run([*ants, "-f", template, "-m", brain, "-o", "ants"], cwd=scratch, check=True)

    paths = sorted(
        (model_directory.parents[1] / "references" / model_directory.name / "images").iterdir()
    )
    references = [nib.load(path) for path in paths[:REFERENCE_COUNT]]
    grid = (references[0].shape[:3], references[0].affine)
    cube = resample_from_to(nib.load(scratch / "antsWarped.nii.gz"), grid, order=1).get_fdata()
    image = torch.from_numpy((cube / np.percentile(cube, 99.8)).clip(0, 1)).float()[None, None]

    model = bids_xai.load_model(model_directory)
    ablation = FeatureAblation(lambda images: model(images).softmax(dim=1))
    patches = torch.arange(125).reshape(5, 5, 5).kron(torch.ones(20, 20, 20, dtype=torch.long))
    maps = [
        -ablation.attribute(
            torch.from_numpy(reference.get_fdata(dtype="float32")[None, None, ..., 0]),
            baselines=image,
            target=1,
            feature_mask=patches[None, None],
        )
        for reference in references
    ]
    heatmap = torch.cat(maps).mean(dim=0)[0].numpy()
    nib.Nifti1Image(heatmap, grid[1]).to_filename(scratch / "heatmap.nii.gz")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
