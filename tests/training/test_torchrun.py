"""Run as a script, this file is the job that torchrun starts."""

import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from toy_cohort import SPEC_QDL, fit_toy_cohort, make_toy_cohort

from bids_xai.models.spec import NetworkSpec
from bids_xai.training import distributed
from bids_xai.training.recipes import get_recipe

BASE_RECIPE = replace(
    get_recipe("default", "qdl", epochs=3),
    mixed_precision=False,
    shift_voxels=0,
    intensity_range=0,
    elastic_voxels=0,
)
JOBS = {
    "uneven shares": (SPEC_QDL, replace(BASE_RECIPE, batch_size=7)),
    "an idle process": (SPEC_QDL, replace(BASE_RECIPE, batch_size=1, epochs=1)),
}
BATCH_NORM_SPEC = NetworkSpec("vggnet-3d", (1, 16, 16, 16), width=0.25)


def train_network(spec, recipe, directory):
    fitted = fit_toy_cohort(*make_toy_cohort(shape=spec.input_shape), recipe, directory, spec=spec)
    return fitted.network.state_dict() | {"log_odds": torch.from_numpy(fitted.scores)}


def test_two_process_training_matches_single_process(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", __file__, tmp_path]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, check=True, env=environment, timeout=600)
    for name, job in JOBS.items():
        expected = train_network(*job, tmp_path / "alone")
        for rank in (0, 1):
            torch.testing.assert_close(
                load_file(tmp_path / f"{name}-{rank}"), expected, rtol=1e-4, atol=1e-4
            )
    first, second = (load_file(tmp_path / f"normalised-{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    batch_norm_job = (BATCH_NORM_SPEC, get_recipe("paper", "resnet-3d", epochs=2))
    with distributed.join_process_group("cpu"):
        for name, job in (JOBS | {"normalised": batch_norm_job}).items():
            save_file(
                train_network(*job, output_directory / name),
                output_directory / f"{name}-{distributed.get_rank()}",
            )
