"""What the whole command costs in CPU, memory and disk, and two workers against one.

The speed-up is in elapsed time, so it needs two idle cores. The model is trained on IXI's older
half against its younger half; only its cost matters here.
"""

import argparse
import csv
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from timing import COMMAND, get_data_directory, print_table

EPOCHS = 15
"""Too few for early stopping to cut short."""


class Cost(NamedTuple):
    cpu_s: float
    elapsed_s: float
    peak_mb: int
    """The peak memory of the largest process."""
    disk_mb: float
    """What the run added to its output directory."""


def measure_command(bids_directory: Path, output_directory: Path, *arguments: object) -> Cost:
    command = [*COMMAND, bids_directory, output_directory, *map(str, arguments)]
    before = get_size_mb(output_directory)
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([*command, "--device", "cpu"], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    cpu = usage.ru_utime + usage.ru_stime
    return Cost(cpu, elapsed, usage.ru_maxrss // 1024, get_size_mb(output_directory) - before)


def get_size_mb(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 2**20


def write_cohort(ixi: Path, bids_directory: Path, participant_count: int) -> list[str]:
    """Without age and sex, so that the model also takes the scans that have neither."""
    with (ixi / "participants.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))[:participant_count]
    names = [row["participant_id"] for row in sorted(rows, key=lambda row: float(row["age"]))]
    lines = ["participant_id\tdiagnosis\n"]
    for rank, name in enumerate(names):
        lines.append(f"{name}\t{'CN' if rank < len(names) / 2 else 'AD'}\n")
        scan = Path(name, "anat", f"{name}_T1w.nii.gz")
        (bids_directory / scan).parent.mkdir(parents=True)
        (bids_directory / scan).symlink_to(ixi / scan)
    (bids_directory / "participants.tsv").write_text("".join(lines))
    shutil.copyfile(ixi / "dataset_description.json", bids_directory / "dataset_description.json")
    return names


def main(participant_count: int, work_directory: Path) -> None:
    data = get_data_directory()
    bids_directory = work_directory / "bids"
    names = write_cohort(data / "ixi", bids_directory, participant_count)
    participant_count = len(names)
    builtin = ("--preprocessor", "builtin")

    def measure_training(epochs: int, name: str) -> Cost:
        options = ("--epochs", epochs, "--model-name", name, "--quality-scans", 0, "--nprocs", 1)
        return measure_command(
            bids_directory, work_directory / "group", "group", *builtin, *options
        )

    def measure_classification(source: Path, output_directory: str, *options: object) -> Cost:
        model = ("--model", work_directory / "group" / "models" / "long", "--modality", "T1w")
        return measure_command(
            source, work_directory / output_directory, "participant", *model, *options
        )

    raw = measure_training(1, "raw")
    short = measure_training(1, "short")
    long = measure_training(EPOCHS, "long")
    first = measure_classification(bids_directory, "first", "--participant-label", names[0])
    one_worker, two_workers = (
        measure_classification(bids_directory, f"workers{n}", "--nprocs", n) for n in (1, 2)
    )
    high_resolution = measure_classification(
        data / "scanners", "fine", "--participant-label", "philips"
    )
    only_dwi = ("--participant-label", "dir32", "--modality", "dwi")
    dwi = measure_command(
        data / "scanners",
        work_directory / "dwi",
        "participant",
        "--model",
        "none",
        *builtin,
        *only_dwi,
    )
    print_table(
        ["Job", "CPU s", "Elapsed s", "Largest process, MB", "Written, MB"],
        [
            [f"group, {participant_count} T1w at 2 mm, 1 epoch", *raw],
            ["group, the same already preprocessed", *short],
            [f"group, the same for {EPOCHS} epochs", *long],
            ["participant, 1 T1w at 2 mm", *first],
            ["participant, 1 T1w at 1 mm", *high_resolution],
            ["participant, 1 DWI of 33 volumes, no model", *dwi],
            [f"participant, {participant_count} T1w at 2 mm, one worker", *one_worker],
            [f"participant, {participant_count} T1w at 2 mm, two workers", *two_workers],
        ],
    )
    seconds_per_scan = (one_worker.cpu_s - first.cpu_s) / (participant_count - 1)
    start_up = first.elapsed_s - (one_worker.elapsed_s - first.elapsed_s) / (participant_count - 1)
    steady_speedup = (one_worker.elapsed_s - start_up) / (two_workers.elapsed_s - start_up)
    print(
        f"\nCPU s a scan: {(raw.cpu_s - short.cpu_s) / participant_count:.2f} to preprocess, "
        f"{(long.cpu_s - short.cpu_s) / (EPOCHS - 1) / participant_count:.3f} for an epoch, "
        f"{seconds_per_scan:.2f} for all of participant level.\nTwo workers give "
        f"{one_worker.elapsed_s / two_workers.elapsed_s:.2f}x the throughput of one, "
        f"start-up included; {steady_speedup:.2f}x without its {start_up:.1f} s."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=60, help="16 to 121 (default: 60)")
    with tempfile.TemporaryDirectory() as directory:
        main(parser.parse_args().people, Path(directory))
