"""The quality of the maps on a labelled cohort, after `bids_xai BIDS OUT group`.

Prints the paper's Table II from that run. Then explains the test scans twice, with the training
references and with the public healthy scans, and prints the agreement of the two maps.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from timing import COMMAND, get_data_directory, print_table

MODEL = "alexnet2dc"
METRICS = {
    "Continuity, L2": "continuity",
    "  between people": "continuity_baseline",
    "Continuity, L1 over L2": "continuity_ratio",
    "  between people ": "continuity_ratio_baseline",
    "Selectivity": "selectivity",
    "  under random weights": "selectivity_random_weights",
    "Deletion, gain over a random order": "deletion_gain",
    "Correlation with the random-weights map": "random_weights_correlation",
    "Share of evidence outside the brain": "outside_brain",
    "Peak hits the pathology": "pathology_hit_rate",
}


def format_cell(quality: dict, key: str) -> str:
    if quality[key] is None:
        return "n/a"
    low, high = quality["intervals"][key]
    return f"{quality[key]:.3g} ({low:.3g} to {high:.3g})"


def compute_swap_maps(
    bids_directory: Path, output_directory: Path, model: Path, participants: list[str]
) -> list[np.ndarray]:
    options = ["--model", model, "--explainer", "swap", "--participant-label", *participants]
    command = [*COMMAND, bids_directory, output_directory, "participant", *options]
    subprocess.run(command, check=True, capture_output=True)
    pattern = f"anat/*space-*_model-{MODEL}_desc-swap_heatmap.nii.gz"
    return [
        nib.load(next((output_directory / name).glob(pattern))).get_fdata("unchanged", "float32")
        for name in participants
    ]


def measure_agreement(bids_directory: Path, output_directory: Path):
    table = pd.read_csv(output_directory / f"group/model-{MODEL}_predictions.tsv", sep="\t")
    test = table[table.split == "test"].head(50)
    participants = list(test.participant_id)
    default_maps = compute_swap_maps(
        bids_directory, output_directory, output_directory / "models" / MODEL, participants
    )
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        standalone_model = shutil.copytree(output_directory / "models" / MODEL, scratch / "model")
        for participant in participants:
            shutil.copytree(output_directory / participant, scratch / "out" / participant)
        public_reference_maps = compute_swap_maps(
            bids_directory, scratch / "out", standalone_model, participants
        )
    pairs = list(zip(default_maps, public_reference_maps, strict=True))
    test = test.assign(
        correlation=[np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in pairs],
        same_peak=[np.abs(a).argmax() == np.abs(b).argmax() for a, b in pairs],
    )
    for diagnosis, rows in test.groupby("diagnosis"):
        yield (
            diagnosis,
            len(rows),
            rows.correlation.median(),
            rows.correlation.min(),
            rows.same_peak.sum(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bids_dir", type=Path)
    parser.add_argument("output_dir", type=Path)
    arguments = parser.parse_args()
    get_data_directory()
    metrics = json.loads((arguments.output_dir / f"group/model-{MODEL}_metrics.json").read_text())
    maps = metrics["explanations"]
    header = [f"{name} ({quality['scans']} scans)" for name, quality in maps.items()]
    table = (
        [title.strip(), *(format_cell(quality, key) for quality in maps.values())]
        for title, key in METRICS.items()
    )
    print_table([f"AUC {metrics['auc']:.3f}", *header], table)
    print()
    header = ["Class", "Scans", "Median correlation", "Lowest", "Same peak patch"]
    print_table(header, measure_agreement(arguments.bids_dir, arguments.output_dir))


if __name__ == "__main__":
    main()
