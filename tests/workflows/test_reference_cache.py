"""The cache of preprocessed healthy references, which output directories share."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import pytest
import studies
from filelock import FileLock, Timeout

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.dataset.scans import Scan
from bids_xai.execution.context import Context
from bids_xai.outputs import steps
from bids_xai.settings import Settings
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.workflows.planning.preprocessing import ScanPlan
from bids_xai.workflows.scan import reference_cache
from bids_xai.workflows.scan.preprocess import find_preprocessed, run_preprocessing
from bids_xai.workflows.scan.reference_cache import copy_from_cache

PLAN = ScanPlan(Preprocessing("T1w", "none", EMBEDDED_SPACE), InputSpec("cube", 2.0), None)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*")}


def make_context(directory):
    settings = Settings(
        bids_dir=directory, output_dir=directory, analysis_level="participant", device="cpu"
    )
    return Context(settings, directory)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    root = tmp_path_factory.mktemp("heads")
    studies.write_scan(root / "head_T1.nii.gz", anatomy_seed=1, lesion=0)
    return Scan(root, "head_T1.nii.gz", "head", None, "T1w")


@pytest.fixture(scope="module")
def expected(scan, tmp_path_factory):
    """The result of preprocessing `scan` without the cache."""
    directory = tmp_path_factory.mktemp("expected")
    result = run_preprocessing(scan, PLAN, make_context(directory), directory / "out")
    assert result.check.has_images
    return result


@pytest.fixture
def computed_scans(expected, monkeypatch):
    """Replace the cache's preprocessing by the precomputed result, and record each call."""
    scans = []

    def record_call(scan, *_):
        scans.append(scan)
        return expected

    monkeypatch.setattr(reference_cache, "run_preprocessing", record_call)
    return scans


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (directory := tmp_path / "home").mkdir()
    monkeypatch.delenv("BIDS_XAI_CACHE")
    monkeypatch.setenv("BIDS_XAI_HOME", str(directory))
    (tmp_path / "user").mkdir()
    monkeypatch.setattr(reference_cache, "user_cache_dir", lambda _: str(tmp_path / "user"))
    return directory


@pytest.fixture
def copy_head(scan, tmp_path):
    """Copy a head from the cache into the directory `name`, and return that directory's files."""

    def copy(name, scan=scan, plan=PLAN, timeout=-1):
        copy_from_cache(scan, plan, make_context(tmp_path), tmp_path / name, timeout=timeout)
        return read_files(tmp_path / name)

    return copy


def test_cached_files_equal_uncached_ones_and_are_up_to_date(scan, expected, copy_head, tmp_path):
    assert copy_head("first") == copy_head("second") == read_files(expected.files.directory)
    assert find_preprocessed(scan, PLAN, make_context(tmp_path).settings, tmp_path / "second")


def test_concurrent_jobs_compute_entry_once(expected, computed_scans, copy_head):
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(copy_head, "abcd"))
    assert copies == [read_files(expected.files.directory)] * 4
    assert len(computed_scans) == 1


def test_locked_entry_times_out_only_if_missing(computed_scans, copy_head, home):
    copy_head("first")
    (entry,) = home.glob("prepared/*.zip")
    with FileLock(entry.with_name(f".{entry.name}.lock")):
        assert copy_head("second", timeout=0)
        entry.unlink()
        with pytest.raises(Timeout):
            copy_head("third", timeout=0)


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped bit", "extra member"])
def test_damaged_entry_is_replaced(expected, computed_scans, copy_head, home, damage):
    copy_head("first")
    (entry,) = home.glob("prepared/*.zip")
    content = bytearray(entry.read_bytes())
    if damage == "extra member":
        with ZipFile(entry, "a") as archive:
            archive.writestr("other.json", "{}")
    elif damage == "flipped bit":
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)
    else:
        entry.write_bytes(content[: 0 if damage == "empty" else -100])
    assert copy_head("second") == copy_head("third") == read_files(expected.files.directory)
    assert len(computed_scans) == 2


def test_entry_is_keyed_by_content_options_and_versions(
    scan, computed_scans, copy_head, tmp_path, monkeypatch
):
    copy_head("out")
    moved_scan = replace(scan, root=shutil.copytree(scan.root, tmp_path / "moved"))
    copy_head("out", moved_scan)
    assert len(computed_scans) == 1
    moved_scan.path.write_bytes(b"other content")
    copy_head("out", moved_scan)
    copy_head("out", plan=replace(PLAN, input=replace(PLAN.input, resolution_mm=1.0)))
    builtin_preprocessing = replace(PLAN.preprocessing, preprocessor="builtin")
    copy_head("out", plan=replace(PLAN, preprocessing=builtin_preprocessing))
    assert len(computed_scans) == 4
    for step_name in ("align", "check", "input"):
        monkeypatch.setitem(steps.REVISIONS, step_name, 99)
        copy_head("out")
    monkeypatch.setattr(reference_cache, "_list_versions", lambda: ["99"])
    copy_head("out")
    assert len(computed_scans) == 8


def test_read_only_home_is_read_and_new_entries_go_to_user_cache(
    computed_scans, copy_head, home, tmp_path
):
    copy_head("first")
    original_files = read_files(home / "prepared")
    (home / "prepared").chmod(0o555)
    assert copy_head("second") and len(computed_scans) == 1
    for name in ("third", "fourth"):
        assert copy_head(name, plan=replace(PLAN, input=InputSpec("brain", 2.0)))
    assert len(computed_scans) == 2 and read_files(home / "prepared") == original_files
    assert len(list(tmp_path.glob("user/prepared/*.zip"))) == 1


def test_nothing_is_written_without_writable_directory(computed_scans, copy_head, home, tmp_path):
    for directory in (home, tmp_path / "user"):
        directory.chmod(0o555)
    assert copy_head("out") == {} and not computed_scans
    assert not list(tmp_path.glob("*/prepared"))


def test_variable_overrides_default_directories(computed_scans, copy_head, tmp_path, monkeypatch):
    monkeypatch.setenv("BIDS_XAI_CACHE", str(tmp_path / "shared"))
    copy_head("out")
    assert [path.parent for path in tmp_path.glob("**/*.zip")] == [tmp_path / "shared"]


def test_full_cache_directory_leaves_no_partial_entry(
    expected, computed_scans, copy_head, home, monkeypatch
):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ZipFile, "writestr", raise_no_space)
    assert copy_head("out") == read_files(expected.files.directory)
    assert not list(home.glob("prepared/*.zip"))


def test_failed_preprocessing_is_not_cached(scan, copy_head, home, tmp_path):
    Path(tmp_path, scan.name).write_bytes(b"not an image")
    assert copy_head("out", replace(scan, root=tmp_path)) == {}
    assert not list(home.glob("prepared/*.zip"))
