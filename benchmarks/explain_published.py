"""The published model from a raw 1 mm scan to its report, against full forward passes.

    python benchmarks/explain_published.py [--device DEVICE]

The command runs at its defaults on one core, as a new process with a new output directory. The
first run also fills the cache of healthy scans. The peers run on one thread, and make only the
20 mm map, with no preprocessing. They are timed on some patches, and scaled to those that changed
the score, as if they too skipped the rest.

With `--device`, it times only the ensemble's 20 mm map on that device, in float32 without TF32,
from inputs in host memory to the map in host memory. Captum runs at its defaults and torch's, with
its inputs on the device. It is timed on some patches, and scaled.

The manual's run has 2,185 trials that change the score; the peers are timed on eight patches.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import nibabel as nib
import numpy as np
import torch
from explain import make_captum_job, make_loop_job
from timing import (
    COMMAND,
    describe_device,
    get_data_directory,
    measure_cpu_seconds,
    measure_wall_seconds,
    print_table,
)
from torch import nn

from bids_xai import build_model
from bids_xai.core.input_spec import Preprocessing
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.input_validation import Reference
from bids_xai.models.healthy_heads import DEFAULT_GROUP
from bids_xai.models.predictor import Predictor
from bids_xai.models.qiu2022 import QIU2022
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.grid import get_voxels
from bids_xai.space.template_cache import DEFAULT_SPACE

FOLDS = 5
PATCH_SIZE = 20
PEER_PATCHES = 8
GPU_PEER_PATCHES = 180
PARTICIPANT = "sub-philips"


def run_command(bids_directory: Path, output_directory: Path) -> float:
    """Run participant level on one CPU core, and return its CPU seconds."""
    command = [*COMMAND, bids_directory, output_directory, "participant"]
    options = ["--participant-label", PARTICIPANT, "--nprocs", "1", "--device", "cpu"]
    return measure_cpu_seconds(
        partial(subprocess.run, [*command, *options], capture_output=True, check=True)
    )


@torch.no_grad()
def measure_seconds_per_trial() -> dict[str, float]:
    """Return each peer's CPU seconds per trial, which do not depend on the weights."""
    torch.set_num_threads(1)
    network = build_model("qiu2022")
    (image, reference) = torch.rand(2, 1, 182, 218, 182)
    # As its authors run it: on the full grid, and in torch's default memory layout.
    unoptimised = nn.Sequential(network.features, nn.Flatten(), network.dense)
    jobs = {
        "A plain pass": (
            lambda: [unoptimised(image[None]) for _ in range(PEER_PATCHES)],
            PEER_PATCHES,
        ),
        "Captum": (make_captum_job(network, image, reference, 1, PEER_PATCHES), PEER_PATCHES + 1),
        "A tuned loop": (make_loop_job(network, image, reference, 1, PEER_PATCHES), PEER_PATCHES),
    }
    return {
        name: min(measure_cpu_seconds(job) for _ in range(2)) / pass_count
        for name, (job, pass_count) in jobs.items()
    }


def build_input(path: Path, device: str) -> torch.Tensor:
    """Return the published model's input (1, X, Y, Z) for the raw scan at `path`."""
    preprocessing = Preprocessing("T1w", "builtin", DEFAULT_SPACE)
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = T1wPipeline([path], preprocessing, device=device, scratch=Path(scratch))
        image = pipeline.build_network_input(QIU2022.card.input).image
    return torch.from_numpy(np.ascontiguousarray(get_voxels(image)))[None]


def benchmark_map(data: Path, device: str, *, fold_count: int, repeats: int) -> None:
    """Time the map of `fold_count` folds on `device`: a first scan, then `repeats` later ones."""
    image = build_input(next((data / "scanners" / PARTICIPANT).glob("anat/*_T1w.nii.gz")), device)
    references = [
        Reference(name, build_input(DEFAULT_GROUP.files.directory / name, device))
        for name in list(DEFAULT_GROUP.files.checksums)[:fold_count]
    ]
    networks = Predictor.load(None, QIU2022.card, device=device).networks[:fold_count]
    module = Predictor(QIU2022.card, networks).get_module()
    explainer = Explainer(module, patch_size=PATCH_SIZE, pair_folds=True)
    heatmaps = []

    def time_map() -> float:
        scan = image.clone()  # The explainer caches its trials by the address of the image.
        return measure_wall_seconds(
            lambda: heatmaps.append(explainer.explain("swap", scan, None, references)), device
        )

    seconds = {"First scan, with tracing": time_map()}
    seconds[f"Later scans, median of {repeats}"] = float(
        np.median([time_map() for _ in range(repeats)])
    )
    patch_values = heatmaps[-1].values[::PATCH_SIZE, ::PATCH_SIZE, ::PATCH_SIZE]
    trial_counts = [
        fold_count * patch_values.numel(),
        fold_count * int(patch_values.count_nonzero()),
    ]

    patch_count = PEER_PATCHES if device == "cpu" else GPU_PEER_PATCHES
    captum_job = make_captum_job(
        networks[0], image.to(device), references[0].image.to(device), 1, patch_count
    )
    pass_seconds = min(measure_wall_seconds(captum_job, device) for _ in range(2)) / (
        patch_count + 1
    )
    print(f"{describe_device(device)}; Captum takes {1000 * pass_seconds:.1f} ms a trial.")
    peer_columns = [
        f"Captum, {count} {kind}: {count * pass_seconds:.1f} s"
        for count, kind in zip(trial_counts, ("trials", "nonzero trials"), strict=True)
    ]
    print_table(
        ["20 mm map", "Wall s", *peer_columns],
        (
            [case, wall, *(f"{count * pass_seconds / wall:.1f}x" for count in trial_counts)]
            for case, wall in seconds.items()
        ),
    )


def benchmark_command(data: Path, *, repeats: int) -> None:
    """Time a run with an empty cache of references, then `repeats` runs with the filled cache."""
    # The peers are timed between the runs, so that both meet the same load on the machine.
    peer_samples = []
    runs = []
    with tempfile.TemporaryDirectory() as name:
        os.environ["BIDS_XAI_CACHE"] = str(Path(name, "cache"))
        output_directory = Path(name, "out")
        for _ in range(1 + repeats):
            shutil.rmtree(output_directory, ignore_errors=True)
            runs.append(run_command(data / "scanners", output_directory))
            peer_samples.append(measure_seconds_per_trial())
        (path,) = output_directory.glob(f"{PARTICIPANT}/anat/*_desc-swap_logodds.nii.gz")
        log_odds = nib.load(path).get_fdata()
    trial_count = FOLDS * np.count_nonzero(log_odds[::PATCH_SIZE, ::PATCH_SIZE, ::PATCH_SIZE])
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    peers = {
        name: trial_count * median(sample[name] for sample in peer_samples)
        for name in peer_samples[0]
    }
    cpu_seconds = {
        f"The first person in an output directory, median of {repeats}": median(runs[1:]),
        "The same with an empty cache of healthy heads": runs[0],
    }
    print(f"{trial_count} trials; {peak_gb:.1f} GB at the peak; runs: {np.round(runs, 1)} CPU s.")
    print_table(
        ["Case", "CPU s", *(f"{name}: {total:.0f} s" for name, total in peers.items())],
        (
            [case, seconds, *(f"{total / seconds:.0f}x" for total in peers.values())]
            for case, seconds in cpu_seconds.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="time only the map, on cpu, cuda or cuda:N")
    parser.add_argument("--folds", type=int, default=FOLDS, help="with --device: the fold count")
    parser.add_argument("--repeats", type=int, default=5, help="the later scans or runs")
    arguments = parser.parse_args()
    data = get_data_directory()
    os.environ["BIDS_XAI_HOME"] = str(data / "models")
    if arguments.device:
        benchmark_map(data, arguments.device, fold_count=arguments.folds, repeats=arguments.repeats)
    else:
        benchmark_command(data, repeats=arguments.repeats)


if __name__ == "__main__":
    main()
