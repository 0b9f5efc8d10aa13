"""Group level's time and memory on a large cohort whose scans are preprocessed already.

One real head is preprocessed. Its files are linked under many names, each with a unique texture
so that none is detected as a duplicate. Training takes one epoch, and no map is measured.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import COMMAND, get_data_directory, measure_cpu_seconds, print_table

from bids_xai.dataset.scans import Scan
from bids_xai.evaluation.duplicate_detection import compute_signature, find_duplicate_scans
from bids_xai.files import read_json, write_json
from bids_xai.outputs.names import ScanFiles
from bids_xai.settings import Settings
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.nifti import read_derivative, write_image
from bids_xai.workflows.planning.preprocessing import plan_preprocessing
from bids_xai.workflows.scan import preprocess, segment

SOURCE_PARTICIPANT = "sub-IXI012"


def make_scan(bids_directory: Path, name: str) -> Scan:
    return Scan(bids_directory, f"{name}/anat/{name}_T1w.nii.gz", name, None, "T1w", ())


def add_participant(
    name: str, source: ScanFiles, settings: Settings, generator: np.random.Generator
) -> None:
    scan = make_scan(settings.bids_dir, name)
    plan = plan_preprocessing("T1w", [], settings)
    scan.path.parent.mkdir(parents=True)
    os.link(make_scan(settings.bids_dir, SOURCE_PARTICIPANT).path, scan.path)
    steps = preprocess.PreprocessingSteps(scan, plan, settings.output_dir)
    files = steps.files
    space = plan.preprocessing.space
    files.directory.mkdir(parents=True)
    for path in source.list_files():
        copy = files.directory / path.name.replace(SOURCE_PARTICIPANT, name)
        if path.suffix == ".json":
            copy.write_text(path.read_text().replace(SOURCE_PARTICIPANT, name))
        elif path != source.get_anatomy_path(space):
            os.link(path, copy)
    anatomy = read_derivative(source.get_anatomy_path(space))
    coarse = generator.integers(0, 9, np.array(anatomy.shape) // 2, np.uint8)
    texture = np.kron(coarse, np.ones((2, 2, 2), np.uint8)) * (get_voxels(anatomy) > 0)
    write_image(files.get_anatomy_path(space), Grid.from_image(anatomy).make_image(texture), None)
    for step in (steps.align, steps.check, *map(steps.build_input_step, steps.inputs)):
        update_cache_record(step)
    update_cache_record(segment.build_step(steps.read_if_current(), uses_hippodeep=True))


def update_cache_record(step) -> None:
    record = read_json(step.path)
    sizes = {name: step.path.with_name(name).stat().st_size for name in record["Outputs"]}
    write_json(step.path, record | {"InputDigest": step.key, "Outputs": sizes})


def measure_group_level(scan_count: int, root: Path) -> tuple[int, float, float, float]:
    bids_directory = root / "bids"
    output_directory = root / "out"
    shutil.copytree(
        get_data_directory() / "ixi" / SOURCE_PARTICIPANT,
        bids_directory / SOURCE_PARTICIPANT,
        copy_function=shutil.copyfile,
    )
    write_json(
        bids_directory / "dataset_description.json", {"Name": "Copies", "BIDSVersion": "1.10.0"}
    )
    subprocess.run(
        [*COMMAND, bids_directory, output_directory, "participant", "--model", "none"],
        check=True,
        capture_output=True,
    )
    settings = Settings(
        bids_dir=bids_directory, output_dir=output_directory, analysis_level="group"
    )
    source = ScanFiles.from_scan(make_scan(bids_directory, SOURCE_PARTICIPANT), output_directory)
    generator = np.random.default_rng(0)
    rows = ["participant_id\tdiagnosis\tage\n"]
    for number in range(1, scan_count):
        add_participant(f"sub-{number}", source, settings, generator)
        rows.append(f"sub-{number}\t{('CN', 'AD')[number % 2]}\t{generator.integers(55, 90)}\n")
    (bids_directory / "participants.tsv").write_text("".join(rows))
    options = ["--epochs", "1", "--quality-scans", "0", "--nprocs", "1"]
    start = time.monotonic()
    process = subprocess.Popen(
        [*COMMAND, bids_directory, output_directory, "group", *options], stdout=sys.stderr
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return (
        scan_count,
        time.monotonic() - start,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / 1e6,
    )


def time_duplicate_search(scan_count: int) -> tuple[int, float]:
    """Time the only superlinear step, the duplicate search, on synthetic signatures."""
    generator = np.random.default_rng(0)
    length = len(compute_signature(np.zeros((97, 115, 97))))
    signatures = generator.standard_normal((scan_count, length), np.float32)
    signatures += generator.standard_normal(length, np.float32)
    signatures /= np.linalg.norm(signatures, axis=1, keepdims=True)
    return scan_count, measure_cpu_seconds(
        lambda: find_duplicate_scans(signatures, np.arange(scan_count))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[500, 5000])
    with tempfile.TemporaryDirectory() as directory:
        rows = (
            measure_group_level(size, Path(directory, str(size)))
            for size in parser.parse_args().sizes
        )
        print_table(["Scans", "Wall s", "CPU s", "Peak GB"], rows)
    print_table(
        ["Scans", "Duplicate search, CPU s"], map(time_duplicate_search, (500, 5000, 50_000))
    )
