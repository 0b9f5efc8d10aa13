"""Wall time of the command as a new process, with a cold start, on all cores.

Give it a T1w model that was trained with `builtin`, in its original output directory.

Each scan gets its checks, its volumes, two maps, a report and its figures. With ANTs' programs on
PATH, deepbet, ANTs and Captum are also timed from the raw scan to the heatmap.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from timing import get_data_directory, print_table

COMMAND = Path(sys.executable).with_name("bids_xai")
PEER = Path(__file__).with_name("peer_pipeline.py")


def measure_wall_seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - start


def measure_startup_seconds(*arguments: object) -> float:
    """Return the time until the scans are discovered, validated and joined to their tables."""
    start = time.perf_counter()
    command = [COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert any(b"scans:" in line for line in run.stdout)
        seconds = time.perf_counter() - start
        run.terminate()
    return seconds


def link_dataset(root: Path, scans: list[Path], participant_count: int) -> Path:
    lines = ["participant_id\tage\tsex"]
    for number, scan in zip(range(participant_count), cycle(scans)):
        name = f"sub-{number}"
        (root / name / "anat").mkdir(parents=True)
        (root / name / "anat" / f"{name}_T1w.nii.gz").symlink_to(scan)
        lines.append(f"{name}\t{50 + number % 30}\t{'FM'[number % 2]}")
    (root / "participants.tsv").write_text("\n".join(lines) + "\n")
    (root / "dataset_description.json").write_text(
        json.dumps({"Name": "x", "BIDSVersion": "1.10.0"})
    )
    return root


def generate_rows(scratch: Path, model: Path, sizes: list[int]):
    scan_paths = sorted(get_data_directory().glob("ixi/sub-*/anat/*_T1w.nii.gz"))
    level_arguments = ("participant", "--model", model)
    for flag in ("--help", "--version"):
        yield flag, statistics.median(measure_wall_seconds(COMMAND, flag) for _ in range(5)), "", ""

    startup_seconds = []
    for participant_count in (10, 10_000):
        bids_directory = link_dataset(
            scratch / f"of{participant_count}", scan_paths, participant_count
        )
        arguments = (
            bids_directory,
            scratch / "started",
            *level_arguments,
            "--participant-label",
            7,
        )
        startup_seconds.append(
            statistics.median(measure_startup_seconds(*arguments) for _ in range(5))
        )
    yield (
        "Start on one person of 10,000; of 10",
        startup_seconds[1],
        startup_seconds[0],
        startup_seconds[1] / startup_seconds[0],
    )

    for size in sizes:
        run = (
            COMMAND,
            link_dataset(scratch / f"all{size}", scan_paths, size),
            scratch / "out",
            *level_arguments,
        )
        first_seconds = measure_wall_seconds(*run)
        rerun_seconds = measure_wall_seconds(*run)
        shutil.rmtree(scratch / "out")
        yield (
            f"{size} scans: nothing to do; the first run",
            rerun_seconds,
            first_seconds,
            rerun_seconds / first_seconds,
        )

    scan = get_data_directory() / "scanners/sub-philips/anat/sub-philips_T1w.nii.gz"
    app_seconds = measure_wall_seconds(
        COMMAND, link_dataset(scratch / "fine", [scan], 1), scratch / "out", *level_arguments
    )
    if shutil.which("antsRegistrationSyNQuick.sh"):
        peer_seconds = measure_wall_seconds(sys.executable, PEER, scan, model, scratch)
        yield (
            "A 1 mm T1w to its page; deepbet, ANTs and Captum",
            app_seconds,
            peer_seconds,
            app_seconds / peer_seconds,
        )
    else:
        yield "A 1 mm T1w to its page (no ANTs on PATH)", app_seconds, "", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--sizes", type=int, nargs="*", default=[1, 100])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measured = generate_rows(Path(scratch), arguments.model.resolve(), arguments.sizes)
        print_table(["Case; compared with", "Seconds", "Compared with", "Ratio"], measured)


if __name__ == "__main__":
    main()
