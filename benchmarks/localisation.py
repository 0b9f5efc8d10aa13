"""How closely each Swap Test localises a simulated lesion in the left hippocampus and amygdala.

Run it after `bids_xai BIDS OUT group` on such a cohort of IXI heads. It explains the patients whom
the model was not trained on, and times the three tests and a full grid of 5 mm on one thread.
"""

import argparse
import subprocess
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from scipy import ndimage
from timing import COMMAND, get_data_directory, measure_cpu_seconds, print_table

import bids_xai

MODEL = "alexnet2dc"
EXPLAINERS = ("swap", "refined-swap", "region-swap")
LESION_IN_TRUTH = (48, 32)
LESION_IN_ATLAS = (99, 70)
NEAR_MM = 4


def measure_localisation(anat_directory: Path, name: str) -> dict:
    participant = anat_directory.parent.name
    desc = name.replace("-", "")
    truth = nib.load(
        get_data_directory()
        / f"ixi/derivatives/dlmuse/{participant}/anat/{participant}_dseg.nii.gz"
    )
    lesion = np.isin(truth.get_fdata().round(), LESION_IN_TRUTH)
    distance_mm = ndimage.distance_transform_edt(~lesion, truth.header.get_zooms())
    stem = f"{participant}_model-{MODEL}_desc-{desc}"
    positive = nib.load(anat_directory / f"{stem}_heatmap.nii.gz").get_fdata().clip(0)
    table = pd.read_csv(anat_directory / f"{stem}_regions.tsv", sep="\t")
    other_regions = table[table.clear & ~table.label.isin(LESION_IN_ATLAS)]
    return {
        "near": positive[distance_mm <= NEAR_MM].sum() / positive.sum(),
        "first": table.label[0] in LESION_IN_ATLAS,
        "others": len(other_regions) > 0,
        "names": [f"{row.side} {row.name}" for row in other_regions.itertuples()],
    }


def measure_costs(output_directory: Path, patients: list[str], controls: list[str]):
    model_directory = output_directory / "models" / MODEL
    model = bids_xai.load_model(model_directory)

    def read_input(participant: str):
        return bids_xai.load_input(
            next((output_directory / participant).glob("anat/*desc-preproc*.nii.gz")),
            model_directory,
        )

    run_swap_test = partial(
        bids_xai.swap_test,
        model,
        references=[read_input(participant) for participant in controls[:5]],
    )
    images = [read_input(participant) for participant in patients[:6]]
    for title, options, count in (
        ("swap", {}, 6),
        ("refined-swap", {"refine_to": 5}, 6),
        ("A full grid of 5 mm", {"patch_size": 5}, 2),
    ):
        times = [
            measure_cpu_seconds(partial(run_swap_test, image, **options))
            for image in images[:count]
        ]
        yield title, float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bids_dir", type=Path)
    parser.add_argument("output_dir", type=Path)
    bids_directory, output_directory = vars(parser.parse_args()).values()
    get_data_directory()
    torch.set_num_threads(1)
    table = pd.read_csv(output_directory / f"group/model-{MODEL}_predictions.tsv", sep="\t")
    held_out = table[table.split != "train"]
    patients, controls = (
        list(held_out.participant_id[held_out.diagnosis == diagnosis]) for diagnosis in ("AD", "CN")
    )
    options = ["--nprocs", "1", "--explainer", *EXPLAINERS, "--participant-label", *patients]
    subprocess.run(
        [*COMMAND, bids_directory, output_directory, "participant", *options],
        check=True,
    )
    rows = []
    for name in EXPLAINERS:
        results = pd.DataFrame(
            measure_localisation(output_directory / participant / "anat", name)
            for participant in patients
        )
        frequent_regions = results.names.explode().value_counts().head(3).to_dict()
        rows.append(
            [
                name,
                len(results),
                results.near.mean(),
                results["first"].sum(),
                results.others.sum(),
                frequent_regions,
            ]
        )
    header = ["Evidence near it", "Ranks first", "Another region stands out", "Most often"]
    print_table(["Explainer", "Patients", *header], rows)
    print_table(["Test", "CPU s"], measure_costs(output_directory, patients, controls))


if __name__ == "__main__":
    main()
