"""The reports' CPU time and size, beside nilearn drawing the same brain figures.

python benchmarks/reports.py [OUT], where OUT is a finished `bids_xai --demo OUT`; without it the
demo is run first. The participant report is of a real 1 mm scan, explained by the demo's model.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from msgspec.structs import asdict, replace
from timing import get_data_directory, measure_cpu_seconds, print_table

from bids_xai.core.task import BinaryTask
from bids_xai.explain.methods import CHOICES
from bids_xai.files import read_json, write_json
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import GroupFiles, ParticipantFiles
from bids_xai.outputs.records import Evaluation, ReportInfo
from bids_xai.outputs.storage import read_record, write_record
from bids_xai.outputs.tables import read_output_table, write_table
from bids_xai.reports.group_report import write_group_report
from bids_xai.reports.participant_report import build_participant_report
from bids_xai.space.template_cache import EMBEDDED_SPACE

DEFAULT_EXPLAINERS = ("refined-swap", "swap")
EXPLAINERS = (*DEFAULT_EXPLAINERS, *(name for name in CHOICES if name not in DEFAULT_EXPLAINERS))
PARTICIPANT = "sub-philips"
SCAN_COUNT = 2000
NEW_PROCESS_SCRIPT = """
import pathlib, sys
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.records import ReportInfo
from bids_xai.reports.participant_report import build_participant_report
output = pathlib.Path(sys.argv[1])
info = ReportInfo(messages=[], figures=True)
results = Inventory(output, output / "raw").collect_results(sys.argv[2])
build_participant_report(results, info)
"""


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)


def explain_real_scan(demo: Path, work_directory: Path) -> ParticipantFiles:
    bids = work_directory / "bids"
    output = work_directory / "real"
    shutil.copytree(get_data_directory() / "scanners" / PARTICIPANT, bids / PARTICIPANT)
    write_json(bids / "dataset_description.json", {"Name": "One scan", "BIDSVersion": "1.10.0"})
    (bids / "participants.tsv").write_text(f"participant_id\tage\tsex\n{PARTICIPANT}\t70\tM\n")
    options = ["--model", demo / "models", "--skip-bids-validator", "--explainer", *EXPLAINERS]
    run_python("-m", "bids_xai", bids, output, "participant", *options)
    return ParticipantFiles(output, PARTICIPANT)


def copy_as_sessions(
    participant: ParticipantFiles, sessions: int, explainers: tuple[str, ...]
) -> ParticipantFiles:
    """Copy the scan's derivatives as `sessions` sessions, with only the maps of `explainers`."""
    scan = participant.list_scans()[0]
    model = read_json(next(scan.directory.glob("*_prediction.json")))["Model"]
    dropped = {
        path
        for name in EXPLAINERS
        if name not in explainers
        for path in scan.list_explainer_files(model, name)
    }
    copy = ParticipantFiles(
        participant.output_dir.with_name(f"{sessions}x{len(explainers)}"), PARTICIPANT
    )
    for session in (f"ses-{number}" for number in range(sessions)):
        (directory := copy.directory / session / "anat").mkdir(parents=True)
        for path in set(scan.list_files()) - dropped:
            target = directory / path.name.replace(PARTICIPANT, f"{PARTICIPANT}_{session}")
            shutil.copy(path, target)
            if path.suffix == ".json":  # a record names the scan's input
                target.write_text(
                    path.read_text().replace(f'"{PARTICIPANT}_', f'"{PARTICIPANT}_{session}_')
                )
    return copy


def draw_with_nilearn(participant: ParticipantFiles) -> int:
    """Draw the viewers, sagittal slices, cuts and overlays with nilearn; return their bytes."""
    from nilearn import plotting

    from bids_xai.space.templates import load_template

    scan = participant.list_scans()[0]
    anatomy = scan.get_anatomy_path(EMBEDDED_SPACE)
    maps = sorted(scan.directory.glob("*space*_heatmap.nii.gz"))
    size = sum(len(plotting.view_img(path, anatomy).get_standalone()) for path in maps)
    displays = [plotting.plot_stat_map(path, anatomy, display_mode="yz") for path in maps]
    cuts = np.arange(-45, 50, 10)
    displays.append(plotting.plot_stat_map(maps[-1], anatomy, display_mode="x", cut_coords=cuts))
    for image, contour in (
        (scan.margin, scan.mask),
        (anatomy, load_template(EMBEDDED_SPACE).brain),
    ):
        displays.append(plotting.plot_anat(image, display_mode="mosaic", cut_coords=2))
        displays[-1].add_contours(contour, levels=[0.4])
    for display in displays:
        display.frame_axes.figure.savefig(file := io.BytesIO(), format="png")
        size += file.tell() * 4 // 3
        display.close()
    return size


def write_large_cohort(demo: Path, output: Path) -> None:
    """Write the demo's group results to `output`, with repeated scans and random scores."""
    from bids_xai.evaluation.metrics import evaluate_predictions

    shutil.copytree(demo / "group", output / "group")
    files = GroupFiles.find_all(output)[0]
    rng = np.random.default_rng(0)
    scans = read_output_table(files.get_table_path("scans"), task=BinaryTask()).sample(
        SCAN_COUNT, replace=True, random_state=0
    )
    names = pd.Series([f"sub-{number:04}" for number in range(SCAN_COUNT)], index=scans.index)
    label = (scans.diagnosis == "AD").astype(int)
    scores = {
        name: 0.3 * label + 0.7 * rng.random(SCAN_COUNT)
        for name in ("probability", "uncalibrated", "voxels", "covariates")
    }
    scans = scans.assign(
        participant_id=names,
        scan=names + "/anat/" + names + "_T1w.nii.gz",
        split="test",
        fold=rng.integers(1, 6, SCAN_COUNT),
        site=rng.choice(list("ABCDEFGHIJ"), SCAN_COUNT),
        probability=scores["probability"],
    )
    write_table(files.get_table_path("scans"), scans, task=BinaryTask())
    rows = scans.assign(label=label, sex=(scans.sex == "M").astype(float), **scores)
    evaluation = replace(
        read_record(files.metrics, Evaluation), **asdict(evaluate_predictions(rows, seed=0))
    )
    write_record(files.metrics, replace(evaluation, model_in_output=False), key=None)


def measure_reports(demo: Path, work_directory: Path) -> list[tuple[str, float, float]]:
    def measure_report(
        title: str, participant: ParticipantFiles, *, figures: bool = True
    ) -> tuple[str, float, float]:
        def render_html() -> str:
            results = Inventory(participant.output_dir, work_directory / "raw").collect_results(
                PARTICIPANT
            )
            return build_participant_report(results, ReportInfo(messages=[], figures=figures)).html

        size_mb = len(render_html().encode()) / 1e6
        return title, measure_cpu_seconds(render_html), size_mb

    real = explain_real_scan(demo, work_directory)
    default_files = copy_as_sessions(real, 1, EXPLAINERS[:2])
    rows = [measure_report("Person: one scan, the two default maps", default_files)]
    new_process_seconds = measure_cpu_seconds(
        lambda: run_python("-c", NEW_PROCESS_SCRIPT, default_files.output_dir, PARTICIPANT)
    )
    rows.append(("The same in a new process, imports included", new_process_seconds, rows[0][2]))
    size_mb = draw_with_nilearn(default_files) / 1e6
    seconds = measure_cpu_seconds(lambda: draw_with_nilearn(default_files))
    rows.append((f"Its brain figures by nilearn ({seconds / rows[0][1]:.0f}x)", seconds, size_mb))
    rows.append(
        measure_report("Person: text only, as group level writes it", default_files, figures=False)
    )
    for sessions, names in (
        (1, EXPLAINERS),
        (5, EXPLAINERS),
        (5, EXPLAINERS[:2]),
        (16, EXPLAINERS[:2]),
    ):
        title = f"Person: sessions {sessions}, explainers {len(names)}"
        rows.append(measure_report(title, copy_as_sessions(real, sessions, names)))
    write_large_cohort(demo, output := work_directory / "large")
    seconds = measure_cpu_seconds(
        lambda: write_group_report(Inventory(output, work_directory / "raw"))
    )
    return [
        *rows,
        (f"Group: {SCAN_COUNT:,} scans", seconds, (output / "group.html").stat().st_size / 1e6),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        demo = Path(sys.argv[1] if sys.argv[1:] else f"{directory}/demo")
        if not sys.argv[1:]:
            run_python("-m", "bids_xai", "--demo", demo)
        print_table(["Page", "CPU seconds", "MB"], measure_reports(demo, Path(directory)))
