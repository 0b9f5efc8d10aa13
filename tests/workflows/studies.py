"""Small synthetic cohorts in template space, and helpers that run the CLI on them."""

import json
import subprocess
import sys
from functools import cache

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_xai.cli.main import main
from bids_xai.space.template_cache import EMBEDDED_SPACE as SPACE
from bids_xai.space.templates import load_template

LESION_MM = np.array([-20.0, -18.0, -16.0])
MODEL = "alexnet2dc"
PREPROCESS = ["--preprocessor", "none", "--template", "embedded"]
TRAIN = [*PREPROCESS, "--width", "0.25", "--epochs", "12", "--quality-scans", "3"]


@cache
def _load_template_brain():
    image = load_template(SPACE).brain.slicer[::2, ::2, ::2]
    points = apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    voxels = image.get_fdata(dtype="float32")
    return (
        200 * voxels / voxels.max(),
        image.affine,
        np.linalg.norm(points - LESION_MM, axis=-1) < 10,
    )


def write_scan(path, *, anatomy_seed, lesion, visit=0):
    """Write a scan to `path`. `anatomy_seed` seeds its texture, and `visit` its noise."""
    voxels, affine, lesion_mask = _load_template_brain()
    texture = ndimage.gaussian_filter(
        np.random.default_rng(anatomy_seed).normal(size=voxels.shape), 1.2
    )
    noise = np.random.default_rng([anatomy_seed, visit, 1]).normal(0, 0.02, voxels.shape)
    # A lesion darker than CSF would shift the intensity scale, and so change the whole image.
    tissue = np.where(lesion * lesion_mask, voxels.clip(max=70), voxels)
    scan = tissue * (1 + 0.1 * texture / texture.std() + noise)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(scan.clip(0, 255).astype("uint8"), affine).to_filename(path)


def get_scan_path(root, label):
    return root / f"sub-{label}/anat/sub-{label}_T1w.nii.gz"


def write_cohort(root, participant_count, *, seed_offset=0):
    """Write a BIDS dataset to `root`, and return `root`. Odd-numbered participants have AD."""
    rows = []
    for number in range(1, participant_count + 1):
        write_scan(
            get_scan_path(root, f"{number:02d}"),
            anatomy_seed=seed_offset + number,
            lesion=number % 2,
        )
        rows.append(
            (f"sub-{number:02d}", 60 + number // 2, "FM"[number // 2 % 2], ("CN", "AD")[number % 2])
        )
    write_participants(
        root, pd.DataFrame(rows, columns=["participant_id", "age", "sex", "diagnosis"])
    )
    (root / "dataset_description.json").write_text('{"Name": "Made up", "BIDSVersion": "1.10.0"}')
    return root


def write_participants(root, table):
    table.to_csv(root / "participants.tsv", sep="\t", index=False, na_rep="n/a")


def read_tsv(path):
    return pd.read_csv(path, sep="\t")


def read_json(path):
    return json.loads(path.read_text())


def run_cli(*arguments):
    return main([*map(str, arguments), "--nprocs", "1", "--device", "cpu"])


def start_cli(*arguments, **options):
    command = [sys.executable, "-m", "bids_xai", "--device", "cpu", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def assert_valid_bids(root):
    validator = [sys.executable, "-c", "from bids_validator_deno import cli; cli()"]
    result = subprocess.run([*validator, root, "--ignoreWarnings"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def read_prediction(output_dir, label, model=MODEL):
    return read_json(output_dir / f"sub-{label}/anat/sub-{label}_model-{model}_prediction.json")


def get_heatmap_path(output_dir, label, explainer="swap", *, space=SPACE, extension=".nii.gz"):
    space = f"_space-{space}" if space else ""
    return (
        output_dir
        / f"sub-{label}/anat/sub-{label}{space}_model-{MODEL}_desc-{explainer}_heatmap{extension}"
    )


def find_peak_mm(path):
    image = nib.load(path)
    values = image.get_fdata()
    return apply_affine(image.affine, np.argwhere(values == values.max()).mean(axis=0))


def _list_files(output_dir):
    return [
        path for path in output_dir.rglob("*") if path.is_file() and not path.name.endswith(".lock")
    ]


def read_contents(output_dir):
    return {
        str(path.relative_to(output_dir)): path.read_bytes() for path in _list_files(output_dir)
    }


def get_modification_times(output_dir):
    return {
        path.name: path.stat().st_mtime_ns
        for path in _list_files(output_dir)
        if "log" not in path.parts[-2:]
    }


def find_modified_files(output_dir, previous_times):
    return {
        name
        for name, mtime in get_modification_times(output_dir).items()
        if previous_times.get(name) != mtime
    }
