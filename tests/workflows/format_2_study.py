"""The study in format-2/, which release 0.2.0 wrote. Neither it nor its raw data may change.

The archive was created by `python format_2_study.py DIRECTORY ARCHIVE`, with release 0.2.0
installed and no atlas cached. To stay small it omits the raw scans, which `write_dataset` recreates
byte for byte, and the files of `is_omitted`.
"""

import hashlib
import io
import json
import sys
import tarfile
from pathlib import Path

import nibabel as nib
import numpy as np
from nilearn.datasets import MNI152_FILE_PATH

PARTICIPANT_COUNT = 16
COMMON_OPTIONS = ("--preprocessor", "none", "--template", "embedded")
TRAINING_OPTIONS = (
    "--width",
    "0.05",
    "--slice-step",
    "50",
    "--epochs",
    "2",
    "--quality-scans",
    "0",
)
PARTICIPANT_OPTIONS = ("--participant-label", "01", "--explainer", "occlusion")
IMPORTED_SHAPE = (20, 24, 22)
"""In RAS order."""


def list_commands(root):
    """Return the arguments of the runs that wrote `root`/out, in order."""
    start = (root / "bids", root / "out")
    return [
        (*start, "group", *COMMON_OPTIONS, *TRAINING_OPTIONS),
        (*start, "participant", *PARTICIPANT_OPTIONS),
        (
            *start,
            "participant",
            *PARTICIPANT_OPTIONS,
            *COMMON_OPTIONS,
            "--model",
            root / "imported",
        ),
    ]


def write_dataset(bids_directory):
    """Integer arithmetic and uncompressed files make the bytes the same on every platform."""
    template = nib.load(MNI152_FILE_PATH)
    brain = template.dataobj.get_unscaled()[::2, ::2, ::2].astype(np.int64)
    brain = 200 * brain // brain.max()
    brain[brain < 40] = 0
    affine = template.affine @ np.diag([2, 2, 2, 1])
    rows = ["participant_id\tage\tsex\tdiagnosis"]
    for number in range(1, PARTICIPANT_COUNT + 1):
        name = f"sub-{number:02d}"
        noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(brain.size), np.uint8)
        blocks = noise.reshape(brain.shape)[np.ix_(*(np.arange(n) // 3 for n in brain.shape))]
        voxels = brain * (896 + blocks.astype(np.int64)) // 1024
        if number % 2:
            voxels[35:43, 54:62, 24:32] = voxels[35:43, 54:62, 24:32].clip(max=70)
        path = bids_directory / name / "anat" / f"{name}_T1w.nii"
        path.parent.mkdir(parents=True)
        nib.Nifti1Image(voxels.astype(np.uint8), affine).to_filename(path)
        diagnosis = ("CN", "AD")[number % 2]
        rows.append(f"{name}\t{60 + number // 2}\t{'FM'[number // 2 % 2]}\t{diagnosis}")
    (bids_directory / "participants.tsv").write_text("\n".join(rows) + "\n")
    description = '{"Name": "Simulated", "BIDSVersion": "1.10.0"}'
    (bids_directory / "dataset_description.json").write_text(description)


def make_test_images(shape):
    """Return two fixed images (2, 1, *shape), on which the models' logits were recorded."""
    import torch

    values = torch.arange(2 * np.prod(shape), dtype=torch.float64)
    return (values / 7).sin().abs().float().reshape(2, 1, *shape)


def is_omitted(path):
    """Whether `path` is one of the large files: a report, a figure or an image of a head."""
    names = tuple(f"_desc-{name}_T1w.nii.gz" for name in ("preproc", "brain", "margin"))
    is_head = path.name.endswith(names) or path.parent.name == "images"
    return is_head or path.suffix in (".html", ".png", ".svg", ".pdf", ".webp", ".lock", ".log")


def create_study(root):
    import torch
    from torch import nn

    import bids_xai
    from bids_xai.cli.main import main

    write_dataset(root / "bids")
    torch.manual_seed(0)
    layers = [nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.ReLU(), nn.MaxPool3d(2), nn.Conv3d(4, 4, 3)]
    layers += [nn.InstanceNorm3d(4), nn.AdaptiveAvgPool3d(2), nn.Flatten(), nn.Linear(32, 2)]
    las_affine = nib.affines.from_matvec(np.diag([-8.0, 8, 8]), (76, -110, -74))
    bids_xai.import_model(
        nn.Sequential(*layers),
        root / "imported",
        input=nib.Nifti1Image(np.zeros(IMPORTED_SHAPE, "f4"), las_affine),
        intensity="min-max",
        skull_stripped=True,
        classes=["AD", "CN"],
        target="AD",
    )
    for command in list_commands(root):
        assert main([*map(str, command), "--nprocs", "1", "--device", "cpu"]) == 0
    logits = {}
    for name in ("imported", "out/models/alexnet2dc"):
        model = bids_xai.load_model(root / name)
        logits[name] = model(make_test_images(model.spec.input_shape[1:])).tolist()
    (root / "logits.json").write_text(json.dumps(logits))


def write_archive(root, archive_path):
    """The entries have no owner or time, and `root` in a JSON file is replaced by /data."""
    paths = [*root.glob("out/**/*"), *root.glob("imported/*"), root / "logits.json"]
    with tarfile.open(archive_path, "x:xz") as archive:
        for path in sorted(path for path in paths if path.is_file() and not is_omitted(path)):
            content = path.read_bytes()
            if path.suffix == ".json":
                content = content.replace(bytes(root), b"/data")
            entry = tarfile.TarInfo(path.relative_to(root).as_posix())
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    create_study(Path(sys.argv[1]).resolve())
    write_archive(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
