"""Read the labelled scans of a group-level output directory, for the benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.core.modality import T1W
from bids_xai.space.nifti import read_derivative, to_channels_first
from bids_xai.space.template_cache import DEFAULT_SPACE
from bids_xai.training.cohort import Cohort
from bids_xai.training.scaling import resample_template


def read_scans(output_directory: Path) -> pd.DataFrame:
    """Return one scan per participant, without age and sex, so only the image is predictive."""
    scans = pd.read_csv(output_directory / "group/scans.tsv", sep="\t")
    scans = scans.drop_duplicates("participant_id", ignore_index=True).copy()
    return scans.assign(label=(scans.diagnosis == "AD").astype(int), age=np.nan, sex=np.nan)


def open_cohort(output_directory: Path, suffix: str, scratch: Path) -> Cohort:
    """Return the cohort of the images whose names end in `suffix`, such as "preproc_T1w"."""
    table = read_scans(output_directory)[["participant_id", "scan", "label", "age", "sex"]]

    def read_image(row: int) -> np.ndarray:
        path = next(
            (output_directory / table.participant_id[row]).glob(f"*/*_desc-{suffix}.nii.gz")
        )
        return to_channels_first(read_derivative(path))

    is_on_cube_grid = suffix == "preproc_T1w"
    template = resample_template(DEFAULT_SPACE, T1W.default_input) if is_on_cube_grid else None
    return Cohort(table, read_image, scratch=scratch, template=template)
