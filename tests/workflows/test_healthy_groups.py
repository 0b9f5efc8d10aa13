"""The groups of healthy reference heads, and the conditions under which their norms apply."""

from dataclasses import replace
from pathlib import Path

import pytest
from studies import get_scan_path, read_tsv

from bids_xai.dataset.scans import Phenotype, Scan
from bids_xai.errors import DownloadFailedError, DownloadUnavailableError
from bids_xai.explain.methods import METHODS
from bids_xai.files import compute_file_digest
from bids_xai.models.healthy_heads import DEFAULT_GROUP, HEALTHY_GROUPS, OLDER_GROUP
from bids_xai.models.public_files import PublicFiles
from bids_xai.models.qiu2022 import QIU2022
from bids_xai.outputs.records import Visit
from bids_xai.settings import Settings
from bids_xai.workflows.planning.models import SelectedModel, attach_healthy_references
from bids_xai.workflows.scan.evidence_norms import choose_norm_age
from bids_xai.workflows.scan.explain import describe_map
from bids_xai.workflows.scan.job import PreprocessedScan
from bids_xai.workflows.scan.references import ReferenceSample, compute_reference_digest
from bids_xai.workflows.scan.visits import Anchor

MODEL = SelectedModel(
    directory=None, card=QIU2022.card, training=None, references=None, in_output=False
)
SETTINGS = Settings(bids_dir=Path(), output_dir=Path(), analysis_level="participant")
SAMPLE = ReferenceSample([], "healthy", "CN", [], DEFAULT_GROUP, is_whole_group=True)


def make_scan(age, **changes):
    scan = Scan(Path(), "sub-01_T1w.nii", "sub-01", None, "T1w", (), Phenotype(age, "F"))
    return replace(PreprocessedScan(scan, None, None, segmentation_key="key"), **changes)


def test_heads_match_ixi_dataset(data):
    participants = read_tsv(data / "ixi/participants.tsv").set_index("participant_id")
    for head in (head for group in HEALTHY_GROUPS for head in group.heads):
        assert compute_file_digest(get_scan_path(data / "ixi", head.participant_id)) == head.sha256
        row = participants.loc[f"sub-{head.participant_id}"]
        assert (head.age, head.sex) == (row.age, row.sex)


@pytest.fixture
def cached_names(tmp_path, monkeypatch):
    """The names of the files that count as cached; at first those of the default group."""
    names = set(DEFAULT_GROUP.files.checksums)
    monkeypatch.setenv("BIDS_XAI_HOME", str(tmp_path))
    monkeypatch.setattr(PublicFiles, "_has_checksum", lambda _, name, __: name in names)
    return names


def test_optional_groups_are_downloaded(cached_names, monkeypatch, caplog):
    monkeypatch.setattr(
        "bids_xai.models.public_files.download_files",
        lambda files: cached_names.update(files.checksums),
    )
    assert attach_healthy_references(MODEL).healthy_groups == HEALTHY_GROUPS
    assert "missing" not in caplog.text


@pytest.mark.parametrize("error_type", [DownloadUnavailableError, DownloadFailedError])
def test_failed_download_keeps_complete_groups(cached_names, monkeypatch, caplog, error_type):
    def fail_download(_):
        raise error_type("no network")

    monkeypatch.setattr("bids_xai.models.public_files.download_files", fail_download)
    assert attach_healthy_references(MODEL).healthy_groups == (DEFAULT_GROUP,)
    assert "aged 74-82 and 25-44 are missing" in caplog.text
    cached_names.update(OLDER_GROUP.files.checksums)
    assert attach_healthy_references(MODEL).healthy_groups == (DEFAULT_GROUP, OLDER_GROUP)


def test_read_only_directory_is_not_written(cached_names):
    DEFAULT_GROUP.files.directory.mkdir(mode=0o555)
    assert attach_healthy_references(MODEL).healthy_groups == (DEFAULT_GROUP,)
    assert not list(DEFAULT_GROUP.files.directory.iterdir())


@pytest.mark.parametrize(
    ("age", "first_age", "is_stale"),
    [(85, None, True), (30, None, True), (60, None, False), (None, None, False), (75, 66, False)],
)
def test_new_groups_invalidate_only_maps_that_would_use_them(age, first_age, is_stale):
    anchor = first_age and Anchor("first", Visit(modality="T1w", age=first_age))
    scan = make_scan(age, anchor=anchor)
    before, after = (
        compute_reference_digest(scan, replace(MODEL, healthy_groups=groups), SETTINGS)
        for groups in ((DEFAULT_GROUP,), HEALTHY_GROUPS)
    )
    assert (before != after) == is_stale


def find_norm_age(scan, *, explainer="swap", card=QIU2022.card, sample=SAMPLE, **options):
    info = describe_map(METHODS[explainer], card, replace(SETTINGS, **options))
    return choose_norm_age(scan, card, info, sample)


@pytest.mark.parametrize(("age", "expected"), [(81.5, 81.5), (None, 70), (99, 92), (12, 18)])
def test_norm_age_is_within_supported_range(age, expected):
    assert find_norm_age(make_scan(age)) == expected


def test_norms_apply_only_under_conditions_of_their_fit():
    scan = make_scan(70)
    assert find_norm_age(scan, explainer="refined-swap", patch_stride=10) == 70
    assert find_norm_age(scan, patch_stride=10) is None
    assert find_norm_age(scan, patch_size=30) is None
    assert find_norm_age(scan, explainer="region-swap") is None
    assert find_norm_age(scan, sample=replace(SAMPLE, is_whole_group=False)) is None
    assert find_norm_age(make_scan(70, segmentation_key="")) is None
