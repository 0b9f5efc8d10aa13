"""Write a BIDS dataset of the IXI heads with simulated atrophy whose severities overlap.

Of each pair of participants that is matched by sex and age, a random one is labelled AD. Every
head receives atrophy by the same operations, and only the distribution of the severity depends on
the label. No label is a diagnosis.

The cohort is a fixed benchmark: a change to it or to `bids_xai.simulate.atrophy` invalidates the
results that were measured on it.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from timing import get_data_directory

from bids_xai.files import write_json
from bids_xai.simulate.atrophy import simulate_alzheimers_atrophy

MEAN_HIPPOCAMPAL_LOSS = {"CN": 0.05, "AD": 0.15}
GAMMA_SHAPE = {"CN": 2.5, "AD": 6.0}
"""The loss is gamma-distributed, so it is positive in every head."""


def sample_diagnoses(participants: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Return `participants` with the columns `diagnosis` and `hippocampal_loss`."""
    rng = np.random.default_rng(seed)
    table = participants.sort_values(["sex", "age"])
    pairs = [rng.permutation(["AD", "CN"]) for _ in range(0, len(table), 2)]
    table = table.assign(diagnosis=np.concatenate(pairs)[: len(table)])
    shape = table.diagnosis.map(GAMMA_SHAPE)
    loss = rng.gamma(shape, table.diagnosis.map(MEAN_HIPPOCAMPAL_LOSS) / shape)
    return table.assign(hippocampal_loss=loss.round(4)).sort_index()


def load_labelled_head(dataset: Path, participant_id: str) -> tuple[nib.Nifti1Image, np.ndarray]:
    """Return the T1w image of `participant_id` in `dataset`, and its DLMUSE labels."""
    stem = Path(participant_id, "anat", participant_id)
    labels = nib.load(dataset / "derivatives/dlmuse" / f"{stem}_dseg.nii.gz")
    return nib.load(dataset / f"{stem}_T1w.nii.gz"), labels.get_fdata().round()


def write_cohort(source_directory: Path, output_directory: Path, seed: int) -> None:
    participants = pd.read_csv(source_directory / "participants.tsv", sep="\t")
    participants = sample_diagnoses(participants, seed)
    for participant in participants.itertuples():
        name = participant.participant_id
        head, labels = load_labelled_head(source_directory, name)
        image = simulate_alzheimers_atrophy(head, labels, participant.hippocampal_loss)
        image.set_data_dtype(np.int16)
        directory = output_directory / name / "anat"
        directory.mkdir(parents=True, exist_ok=True)
        image.to_filename(directory / f"{name}_T1w.nii.gz")
    participants.to_csv(output_directory / "participants.tsv", sep="\t", index=False)
    description = {"Name": "IXI heads with simulated atrophy", "BIDSVersion": "1.10.0"}
    write_json(output_directory / "dataset_description.json", description)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="draws the labels and the severities")
    arguments = parser.parse_args()
    write_cohort(get_data_directory() / "ixi", arguments.output_dir, arguments.seed)


if __name__ == "__main__":
    main()
