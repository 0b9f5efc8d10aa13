"""Training against a plain PyTorch loop, elastic deformation against MONAI, and peak memory.

    python benchmarks/training.py [speed] [3d] [elastic] [memory] [steps] [two-threads]
    python benchmarks/training.py --device DEVICE [--steps N] [NETWORK ...]

With ONEDNN_MAX_CPU_ISA=AVX2, ATEN_CPU_CAPABILITY=avx2 and MKL_ENABLE_INSTRUCTIONS=AVX2 it runs as
on a CPU without AVX-512. The plain loop gets the huge pages that our command asks for.
Cost does not depend on what the scans show, so they are synthetic. `elastic` needs `monai`, which
imports under torch 2.13 and not under 2.16.

With `--device`, it times steps of each 3D network on that device. Ours include augmentation. The
plain loop has torch's defaults (float32, which cuDNN computes in TF32), and reads no file.

The plain loop reads NIfTI files through a DataLoader on a CPU. A 2D+C network trains on 108
participants for 40 epochs. A 3D network takes one step: of 8 scans for AlexNet, 4 for VGGNet, and 2
for VGG16 and ResNet. `two-threads` compares wall time. `elastic` deforms 128 x 128 x 48 x 46
values, and `memory` uses the paper's batch of 64 for VGG16 3D.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from timeit import timeit

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from timing import (
    describe_device,
    get_peak_memory_mb,
    measure_cpu_seconds,
    measure_wall_seconds,
    print_table,
    restart_single_threaded,
)
from torch.utils.data import DataLoader, Dataset, TensorDataset

from bids_xai.core.task import BinaryTask
from bids_xai.models.network import PAPER_SHAPES, Network
from bids_xai.models.spec import NetworkSpec
from bids_xai.training.baselines import fit_baselines
from bids_xai.training.batches import deform_image, draw_displacement_field
from bids_xai.training.cohort import Cohort
from bids_xai.training.fit import fit_fold
from bids_xai.training.recipes import DEFAULT, get_recipe
from bids_xai.training.splits import split_participants
from bids_xai.training.trainer import Trainer

CUBE = NetworkSpec.input_shape
NETWORKS_3D = ("alexnet-3d", "vggnet-3d", "resnet-3d", "vgg16-3d", "qdl")
PARTICIPANT_COUNT = 108
"""64 of them train: the fewest for which our epoch has no more steps than the plain loop's."""


def measure_seconds(job):
    """CPU time on one thread. Several threads spin while they wait, so they get the wall clock."""
    return measure_cpu_seconds(job) if torch.get_num_threads() == 1 else timeit(job, number=1)


def measure_best_seconds(job):
    """Return the best of three, as the first call includes kernel compilation and allocation."""
    return min(measure_seconds(job) for _ in range(3))


def make_participant_table(count):
    names = [f"sub-{index:04}" for index in range(count)]
    labels = np.arange(count) % 2
    table = pd.DataFrame({"scan": names, "participant_id": names, "label": labels})
    return table.assign(diagnosis=np.where(labels, "AD", "CN"), age=70.0, sex=0.0)


def make_random_image(row, shape=CUBE):
    return np.random.default_rng(row).random(shape, dtype=np.float32)


class NiftiScans(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return np.ascontiguousarray(nib.load(self.paths[row]).get_fdata(dtype="f4"))[None], row % 2


def write_scans(directory, count):
    path = directory / "scan.nii.gz"
    nib.Nifti1Image(make_random_image(0)[0], np.eye(4)).to_filename(path)
    return [path] * count


def run_baseline_epoch(network, optimiser, train, validation, batch_size):
    for images, labels in DataLoader(NiftiScans(train), batch_size, shuffle=True):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network.train()(images), labels).backward()
        optimiser.step()
    with torch.no_grad():
        for images, _ in DataLoader(NiftiScans(validation), batch_size):
            network.eval()(images)


def time_baseline_epoch(name, train, validation, batch_size):
    network = Network(NetworkSpec(name))
    optimiser = torch.optim.Adam(network.parameters(), 1e-4)
    return measure_best_seconds(
        lambda: run_baseline_epoch(network, optimiser, train, validation, batch_size)
    )


def run_training(name, table, read_image, directory, epochs):
    cohort = Cohort(table, read_image, scratch=directory)
    split = split_participants(table, BinaryTask(), folds=1, seed=0)
    spec = NetworkSpec(name)
    recipe = replace(get_recipe("default", name, epochs=epochs), patience=None)
    fitted = fit_fold(
        spec, cohort, split, recipe, seed=0, device="cpu", checkpoint=directory / name
    )
    assert len(fitted.summary.history) == epochs
    return cohort, split


def benchmark_speed(directory, epochs=DEFAULT.epochs):
    """Compare a full run, from reading to calibration, with `epochs` times one baseline epoch."""
    table = make_participant_table(PARTICIPANT_COUNT)
    paths = write_scans(directory, PARTICIPANT_COUNT)
    sizes = split_participants(table, BinaryTask(), folds=1, seed=0).split.value_counts()

    def measure_row(name):
        baseline_seconds = epochs * time_baseline_epoch(
            name, paths[: sizes.train], paths[: sizes.validation], 8
        )
        scans = NiftiScans(paths)
        app_seconds = measure_seconds(
            lambda: run_training(name, table, lambda i: scans[i][0], directory, epochs)
        )
        return name, baseline_seconds, app_seconds, baseline_seconds / app_seconds

    header = [
        f"Whole run, {PARTICIPANT_COUNT} people, {epochs} epochs",
        "Plain, s",
        "Ours, s",
        "Ratio",
    ]
    print_table(header, map(measure_row, ["alexnet-2dc", "vgg16-2dc"]))


def time_training_step(spec, recipe, scans, directory, timer=measure_cpu_seconds):
    cohort = Cohort(
        make_participant_table(2),
        lambda row: make_random_image(row, spec.input_shape),
        scratch=directory,
    )
    trainer = Trainer(Network(spec), cohort, recipe, "cpu")
    rows = np.arange(scans)
    trainer.model.train()
    return timer(lambda: trainer.step(rows % 2, rows))


def benchmark_speed_3d(directory):
    def measure_row(name, scans):
        baseline_seconds = time_baseline_epoch(name, write_scans(directory, scans), [], scans)
        app_seconds = time_training_step(
            NetworkSpec(name), get_recipe("default", name), scans, directory, measure_best_seconds
        )
        return name, scans, baseline_seconds, app_seconds, baseline_seconds / app_seconds

    jobs = {"alexnet-3d": 8, "vggnet-3d": 4, "vgg16-3d": 2, "resnet-3d": 2}
    print_table(
        ["One step", "Scans", "Plain, s", "Ours, s", "Ratio"], map(measure_row, jobs, jobs.values())
    )


def time_device_step(run_step, device, step_count):
    """Return the wall seconds per call of `run_step`, after a warm-up of up to two calls."""
    for _ in range(min(step_count, 2)):
        run_step()
    return (
        measure_wall_seconds(lambda: [run_step() for _ in range(step_count)], device) / step_count
    )


def time_plain_device_step(spec, images, device, step_count):
    network = Network(spec).to(device).train()
    optimiser = torch.optim.Adam(network.parameters(), 1e-4)
    labels = torch.arange(len(images), device=images.device) % 2
    loader = DataLoader(TensorDataset(images, labels), len(images), shuffle=True)

    def run_step():
        for batch, batch_labels in loader:
            optimiser.zero_grad()
            logits = network(batch.to(device))
            torch.nn.functional.cross_entropy(logits, batch_labels.to(device)).backward()
            optimiser.step()

    return time_device_step(run_step, device, step_count)


def benchmark_device(directory, device, names, step_count):
    def measure_row(name):
        spec = NetworkSpec(name, PAPER_SHAPES.get(name, CUBE))
        recipe = get_recipe("default", name)
        rows = np.arange(recipe.batch_size)
        images = np.stack([make_random_image(row, spec.input_shape) for row in rows])
        plain_seconds = [
            time_plain_device_step(spec, torch.from_numpy(images).to(storage), device, step_count)
            for storage in ("cpu", device)
        ]
        cohort = Cohort(make_participant_table(len(rows)), images.__getitem__, scratch=directory)
        trainer = Trainer(Network(spec), cohort, recipe, device)
        trainer.model.train()
        app_seconds = time_device_step(lambda: trainer.step(rows, rows), device, step_count)
        ratios = [seconds / app_seconds for seconds in plain_seconds]
        return name, len(rows), trainer.dtype, *plain_seconds, app_seconds, *ratios

    print(describe_device(device))
    header = ["One step", "Scans", "Our dtype", "Plain, s", "Plain with scans on the device, s"]
    print_table(
        [*header, "Ours, s", "Ratio", "Ratio with scans on the device"], map(measure_row, names)
    )


def benchmark_elastic(_directory):
    try:
        from monai.transforms import Rand3DElastic
    except (ImportError, AttributeError) as error:
        print(f"Skipping `elastic`: MONAI does not import under torch {torch.__version__}: {error}")
        return

    image = torch.from_numpy(make_random_image(0, PAPER_SHAPES["qdl"]))
    rng = np.random.default_rng(0)
    peer = Rand3DElastic((5, 5), (50, 50), prob=1, padding_mode="border")
    peer_seconds = measure_best_seconds(lambda: peer(image))
    app_seconds = measure_best_seconds(
        lambda: deform_image(image, draw_displacement_field(image.shape[1:], 1, rng))
    )
    row = ("128 x 128 x 48 x 46", peer_seconds, app_seconds, peer_seconds / app_seconds)
    print_table(["Elastic deformation", "MONAI, s", "Ours, s", "Ratio"], [row])


def measure_run_memory(count, directory):
    fit_baselines(
        *run_training(
            "alexnet-2dc", make_participant_table(count), make_random_image, directory, epochs=1
        )
    )
    return get_peak_memory_mb()


def measure_step_memory(spec, scans, directory):
    time_training_step(spec, get_recipe("paper", spec.architecture), scans, directory)
    return get_peak_memory_mb()


def run_in_subprocess(job, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return round(pool.submit(job, *arguments).result())


def benchmark_memory(directory):
    """Needs 8 GB of scratch space."""
    small_cohort_mb, large_cohort_mb = (
        run_in_subprocess(measure_run_memory, count, directory) for count in (200, 2000)
    )
    row = (
        "alexnet-2dc and baselines",
        small_cohort_mb,
        large_cohort_mb,
        large_cohort_mb / small_cohort_mb,
    )
    print_table(["Peak memory", "200 scans, MB", "2,000 scans, MB", "Ratio"], [row])


def benchmark_step_memory(directory):
    jobs = [(NetworkSpec("qdl", PAPER_SHAPES["qdl"]), 1), (NetworkSpec("vgg16-3d"), 64)]
    rows = (
        (
            spec.architecture,
            scan_count,
            run_in_subprocess(measure_step_memory, spec, scan_count, directory),
        )
        for spec, scan_count in jobs
    )
    print_table(["One step of the paper's recipe", "Scans", "Peak memory, MB"], rows)


def benchmark_two_threads(directory):
    torch.set_num_threads(2)
    benchmark_speed(directory)
    benchmark_speed_3d(directory)
    torch.set_num_threads(1)


PARTS = {
    "speed": benchmark_speed,
    "3d": benchmark_speed_3d,
    "elastic": benchmark_elastic,
    "memory": benchmark_memory,
    "steps": benchmark_step_memory,
    "two-threads": benchmark_two_threads,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the parts, or with --device the networks")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--steps", type=int, default=8, help="with --device: the timed steps")
    arguments = parser.parse_args()
    if arguments.device:
        with tempfile.TemporaryDirectory() as scratch:
            names = arguments.names or NETWORKS_3D
            benchmark_device(Path(scratch), arguments.device, names, arguments.steps)
        return
    restart_single_threaded()
    torch.optim.Adam([torch.zeros(1)])  # Its first use imports for a second, on whichever side.
    for part in arguments.names or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))
        print()


if __name__ == "__main__":
    main()
