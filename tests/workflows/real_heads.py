"""Datasets with a known ground truth, derived from real IXI scans."""

import shutil

import nibabel as nib
import numpy as np
from scipy import ndimage, optimize
from studies import get_scan_path, read_tsv, write_participants

from bids_xai.simulate.atrophy import MUSE_LATERAL_VENTRICLES

MUSE_LEFT_HIPPOCAMPUS_AND_AMYGDALA = (48, 32)


def write_dataset(root, scans, participants=None):
    """Write a BIDS dataset to `root`. `scans` maps each label to an image or a file to copy."""
    for label, scan in scans.items():
        (path := get_scan_path(root, label)).parent.mkdir(parents=True)
        if isinstance(scan, nib.Nifti1Image):
            scan.to_filename(path)
        else:
            shutil.copyfile(scan, path)
    (root / "dataset_description.json").write_text('{"Name": "IXI", "BIDSVersion": "1.10.0"}')
    if participants is not None:
        write_participants(root, participants)
    return root


def simulate_tissue_loss(ixi, label, fraction):
    """Return scan `label` with `fraction` of its left hippocampus and amygdala replaced by CSF."""
    head = nib.load(get_scan_path(ixi, label))
    regions = nib.load(ixi / f"derivatives/dlmuse/sub-{label}/anat/sub-{label}_dseg.nii.gz")
    voxels = head.get_fdata(dtype="float32")
    regions = regions.get_fdata().round()
    fluid_level = np.quantile(voxels[np.isin(regions, MUSE_LATERAL_VENTRICLES)], 0.25)
    mask = np.isin(regions, MUSE_LEFT_HIPPOCAMPUS_AND_AMYGDALA).astype("float32")
    loss_fraction = fraction * ndimage.gaussian_filter(mask, sigma=0.5)
    return nib.Nifti1Image(
        voxels + loss_fraction * (fluid_level - voxels), head.affine, dtype="int16"
    )


def write_planted_cohort(ixi, root, count):
    """Write `count` participants. One of each pair matched by sex and age has AD and a lesion."""
    participants = (
        read_tsv(ixi / "participants.tsv")
        .head(count)
        .sort_values(["sex", "age"], ignore_index=True)
    )
    rng = np.random.default_rng(0)
    is_patient = (
        participants.index + rng.integers(2, size=len(participants))[participants.index // 2]
    ) % 2 == 1
    fractions = is_patient * rng.uniform(0.6, 1, len(participants))
    labels = participants.participant_id.str.removeprefix("sub-")
    scans = {
        label: simulate_tissue_loss(ixi, label, fraction)
        for label, fraction in zip(labels, fractions, strict=True)
    }
    return write_dataset(
        root, scans, participants.assign(diagnosis=np.where(is_patient, "AD", "CN"))
    )


# From CerebrA's label numbers to those of the IXI heads' segmentations.
HIPPOCAMPI = {99: 48, 48: 47}
VENTRICLES = {92: 52, 41: 51}
DEEP_STRUCTURES = HIPPOCAMPI | {70: 32, 19: 31, 91: 60, 40: 59, 100: 37, 49: 36, 72: 58, 21: 57}


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def shrink_hippocampi(head, labels, fraction):
    """Return `head` after a smooth warp that removes `fraction` of both hippocampi's volume."""
    mask = np.isin(labels, list(HIPPOCAMPI.values())).astype("float32")
    (box,) = ndimage.find_objects(ndimage.maximum_filter(mask, 21).astype(int))
    inward = np.array(np.gradient(ndimage.gaussian_filter(mask[box], 2)))

    def warp_voxels(voxels, strength, order):
        coordinates = np.indices(inward.shape[1:]) - strength * inward / abs(inward).max()
        return ndimage.map_coordinates(voxels[box], coordinates, order=order, mode="nearest")

    target_volume = (1 - fraction) * mask.sum(dtype=float)
    strength = optimize.brentq(
        lambda strength: warp_voxels(mask, strength, 1).sum(dtype=float) - target_volume, -1, 3
    )
    voxels = head.get_fdata(dtype="float32").copy()
    voxels[box] = warp_voxels(voxels, strength, 3).clip(0)
    return nib.Nifti1Image(voxels, head.affine)
