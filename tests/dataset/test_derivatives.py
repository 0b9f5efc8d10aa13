"""Finding other pipelines' masks, transforms and images, under the names that they write."""

from bids_xai.dataset.view import people_folder
from bids_xai.outputs.names import ScanFiles

MNI = "MNI152NLin2009cAsym"


def smriprep(start):
    endings = (
        "desc-preproc_T1w.nii.gz",
        "desc-brain_mask.nii.gz",
        f"from-T1w_to-{MNI}_mode-image_xfm.h5",
        f"from-{MNI}_to-T1w_mode-image_xfm.h5",
        "from-T1w_to-MNI152NLin6Asym_mode-image_xfm.h5",
        f"space-{MNI}_res-2_desc-preproc_T1w.nii.gz",
        f"space-{MNI}_res-2_desc-brain_mask.nii.gz",
    )
    return [f"{start}_{ending}" for ending in endings]


def test_a_reference_serves_only_the_scans_that_were_merged_into_it(dataset, caplog):
    to_reference = "d/sub-01/ses-a/anat/sub-01_ses-a_from-orig_to-T1w_mode-image_xfm.txt"
    dataset.visits("a", "b").write([*smriprep("d/sub-01/anat/sub-01"), to_reference])
    merged, later = dataset.scans(derivatives=(dataset.root / "d",))
    assert merged.prior.to_template.name == f"sub-01_from-T1w_to-{MNI}_mode-image_xfm.h5"
    assert merged.prior.mask.name == "sub-01_desc-brain_mask.nii.gz"
    assert merged.prior.to_reference == dataset.root / to_reference
    assert later.prior is None
    assert "finds its own: sub-01_ses-b" in caplog.text


def test_a_masks_sidecar_says_whose_it_is(dataset):
    sources = {"RawSources": ["sub-01/ses-b/anat/sub-01_ses-b_T1w.nii"]}
    dataset.visits("a", "b").write(smriprep("d/sub-01/anat/sub-01"))
    dataset.write({"d/sub-01/anat/sub-01_desc-brain_mask.json": sources})
    assert [bool(s.prior) for s in dataset.scans(derivatives=(dataset.root / "d",))] == [
        False,
        True,
    ]


def test_an_fmriprep_folder_as_the_dataset(dataset, tmp_path):
    dataset.write([*smriprep("sub-01/anat/sub-01"), *smriprep("sub-02/anat/sub-02")[-2:]])
    dataset.write({"dataset_description.json": {"GeneratedBy": [{"Name": "fMRIPrep"}]}})
    native, moved = dataset.scans()
    assert native.path.name == "sub-01_desc-preproc_T1w.nii.gz"
    assert [scan.prior.preprocessor for scan in (native, moved)] == ["fmriprep", "mni"]

    files = ScanFiles.of(moved, tmp_path / "out")
    maps = files.heatmap("m", "swap", None), files.heatmap("m", "swap", MNI)
    assert all(f"_space-{MNI}_" in path.name for path in (files.mask, files.margin, *maps))
    assert maps[0] != maps[1]
    files.folder.mkdir(parents=True)
    files.qc.touch()
    assert ScanFiles.in_output(tmp_path / "out/sub-02") == [files]
    assert files.existing() == [files.qc]


def test_caps_as_the_dataset_and_as_derivatives(dataset, tmp_path):
    start = "caps/subjects/sub-01/ses-M000/t1_linear/sub-01_ses-M000_T1w_space-MNI152NLin2009cSym"
    endings = ("desc-Crop_res-1x1x1_T1w.nii.gz", "res-1x1x1_T1w.nii.gz", "res-1x1x1_affine.mat")
    dataset.visits("M000").write([f"{start}_{ending}" for ending in endings])
    caps = people_folder(dataset.root / "caps")
    (scan,) = dataset.scans(bids_dir=caps, skip_bids_validator=False)
    assert scan.path == dataset.root / f"{start}_{endings[1]}"
    assert (scan.stem, str(scan.folder)) == ("sub-01_ses-M000", "sub-01/ses-M000/anat")
    assert (scan.prior.preprocessor, scan.prior.to_template) == ("clinica", None)
    (raw,) = dataset.scans(derivatives=(caps,))
    assert raw.prior.to_template == dataset.root / f"{start}_{endings[2]}"
