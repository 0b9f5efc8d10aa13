"""Raw 1 mm scans to their reports with the default command, in wall seconds per scan.

    python benchmarks/throughput.py BIDS [--device DEVICE] [--scans N] [OPTION ...]

The T1w scans of BIDS are repeated under new labels, with their ages, to make N participants.
Nothing computed for one participant is reused for another. The time is that of the whole command,
including its start and the healthy references. Further options are passed to the command, whose own
messages go to standard error.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import pandas as pd
from timing import COMMAND, describe_device, measure_cpu_seconds, print_table


def write_dataset(source_directory: Path, bids_directory: Path, scan_count: int) -> None:
    """Write `scan_count` participants to `bids_directory`, with the scans of `source_directory`."""
    paths = sorted(source_directory.glob("sub-*/anat/*_T1w.nii.gz"))
    if not paths:
        raise SystemExit(f"{source_directory} has no file sub-*/anat/*_T1w.nii.gz.")
    source_ids = {}
    for index, path in zip(range(scan_count), cycle(paths)):
        participant_id = f"sub-{index:04}"
        source_ids[participant_id] = path.parents[1].name
        anatomy_directory = bids_directory / participant_id / "anat"
        anatomy_directory.mkdir(parents=True)
        shutil.copyfile(path, anatomy_directory / f"{participant_id}_T1w.nii.gz")
    description = {"Name": "Throughput benchmark", "BIDSVersion": "1.10.0"}
    (bids_directory / "dataset_description.json").write_text(json.dumps(description))
    if (table_path := source_directory / "participants.tsv").exists():
        table = pd.read_csv(table_path, sep="\t", index_col="participant_id")
        table = table.reindex(source_ids.values()).set_axis(list(source_ids))
        table.to_csv(
            bids_directory / table_path.name, sep="\t", na_rep="n/a", index_label="participant_id"
        )


def run_command(command: list, timeout: float | None) -> str:
    """Run `command` for at most `timeout` seconds, and return a description of how it ended."""
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        with suppress(subprocess.TimeoutExpired):
            return f"exit code {process.wait(timeout)}"
        process.kill()  # Its workers exit with it.
    return f"killed after {timeout:g} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("bids_dir", type=Path)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--scans", type=int, default=100)
    parser.add_argument("--timeout", type=float, help="stop after this many seconds")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        bids_directory = Path(scratch, "bids")
        output_directory = Path(scratch, "out")
        write_dataset(arguments.bids_dir, bids_directory, arguments.scans)
        command = [*COMMAND, bids_directory, output_directory]
        command += ["participant", "--device", arguments.device, *options]
        statuses = []
        start = time.time()  # The clock of the files' modification times.
        cpu_seconds = measure_cpu_seconds(
            lambda: statuses.append(run_command(command, arguments.timeout))
        )
        wall_seconds = time.time() - start
        # A scan that failed has a report too, but no map.
        report_seconds = [
            path.stat().st_mtime - start
            for path in output_directory.glob("sub-*.html")
            if any(output_directory.glob(f"{path.stem}/anat/*_heatmap.nii.gz"))
        ]
    core_count = len(os.sched_getaffinity(0))
    print(f"{describe_device(arguments.device)}, {core_count} cores; {statuses[0]}.")
    if not report_seconds:
        raise SystemExit("The command wrote no report with a map.")
    count = len(report_seconds)
    header = ["Scans", "Reports with a map", "First report, s", "Wall s", "CPU s", "Wall s a scan"]
    row = [arguments.scans, count, min(report_seconds), wall_seconds, cpu_seconds]
    print_table(header, [[*row, wall_seconds / count]])


if __name__ == "__main__":
    main()
