import dataclasses

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bids_xai.errors import CannotWriteError
from bids_xai.files import read_json
from bids_xai.simulate.cohort import simulate_cohort
from bids_xai.simulate.dwi import DwiSimulator
from bids_xai.simulate.participants import sample_participants
from bids_xai.simulate.t1w import T1wSimulator

PARTICIPANT = sample_participants(2, seed=0)[0]


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("simulated") / "bids"
    simulate_cohort(root, ["T1w", "dwi"], participant_count=2, seed=0, workers=2)
    return root


def compute_signal_loss(simulator, severity):
    """Return the signal loss at `severity` relative to severity 0, and each voxel's position."""
    control, patient = (
        simulator.simulate_scan(dataclasses.replace(PARTICIPANT, severity=value))
        for value in (0.0, severity)
    )
    world_mm = nib.affines.apply_affine(
        patient.affine, np.moveaxis(np.indices(patient.shape[:3]), 0, -1)
    )
    return control.get_fdata() - patient.get_fdata(), world_mm


def test_groups_are_matched_on_age_and_sex():
    participants = pd.DataFrame(sample_participants(48, seed=5))
    patients, controls = (
        sorted(zip(group.age, group.sex, strict=True))
        for _, group in participants.groupby("diagnosis")
    )
    assert patients == controls
    assert participants.participant_id.is_unique
    assert ((participants.severity >= 0.5) == (participants.diagnosis == "AD")).all()


def test_dataset_has_all_bids_files(cohort):
    participants = pd.read_csv(cohort / "participants.tsv", sep="\t")
    assert list(participants) == ["participant_id", "age", "sex", "diagnosis"]
    for participant_id in participants.participant_id:
        assert nib.load(cohort / participant_id / f"anat/{participant_id}_T1w.nii.gz").ndim == 3
        volume_count = nib.load(cohort / participant_id / f"dwi/{participant_id}_dwi.nii.gz").shape[
            3
        ]
        assert np.loadtxt(cohort / participant_id / f"dwi/{participant_id}_dwi.bvec").shape == (
            3,
            volume_count,
        )
    assert len(list(cohort.glob("derivatives/simulation/*_mask.nii.gz"))) == 2
    assert "simulation" in read_json(cohort / "dataset_description.json")["GeneratedBy"][0]["Name"]
    assert list(cohort.parent.iterdir()) == [cohort]


def test_scans_depend_only_on_seed(cohort, tmp_path):
    simulate_cohort(tmp_path, ["dwi"], participant_count=2, seed=0, workers=1)
    scan = "sub-02/dwi/sub-02_dwi.nii.gz"
    assert (tmp_path / scan).read_bytes() == (cohort / scan).read_bytes()


def test_simulation_does_not_overwrite_other_files(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(CannotWriteError, match="not a simulated cohort"):
        simulate_cohort(tmp_path, ["T1w"], participant_count=2, seed=0, workers=1)
    assert (tmp_path / "thesis.tex").exists()


def test_atrophy_is_graded_local_and_bilateral():
    simulator = T1wSimulator()
    (mild, _) = compute_signal_loss(simulator, 0.5)
    (severe, world_mm) = compute_signal_loss(simulator, 1.0)
    assert severe.sum() > 1.5 * mild.sum() > 0
    changed = world_mm[severe > 0.1 * severe.max()]
    assert 0.4 < (changed[:, 0] < changed[:, 0].mean()).mean() < 0.6
    assert 10_000 < len(changed) * 2**3 < 40_000


def test_diffusivity_change_is_left_sided_and_absent_at_b0():
    simulator = DwiSimulator()
    signal_loss, world_mm = compute_signal_loss(simulator, 1.0)
    assert not signal_loss[..., simulator.bvals == 0].any()
    mean = signal_loss.mean(axis=-1)
    assert (world_mm[mean > 0.5 * mean.max()][:, 0] < 0).all()
