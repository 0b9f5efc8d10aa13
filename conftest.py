"""Fixtures for every test and doctest."""

import os
import socket
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

TEST_DATA_DIRECTORY = os.environ.get("BIDS_XAI_TEST_DATA")
EMPTY_TEMPLATE_DIRECTORY = tempfile.TemporaryDirectory()
SLOW_FIXTURES = {"data", "trained"}
SLOW_NODE_PREFIXES = (
    "bids_xai/api/",
    "tests/api/",
    "tests/engine/test_backends.py",
    "tests/models/test_validation.py::test_mutated_graphs",
    "tests/preprocess/test_artefacts.py",
    "tests/preprocess/test_dwi.py",
    "tests/preprocess/test_t1w.py",
    "tests/reports/test_in_",
    "tests/simulate/",
    "tests/training/test_export.py",
    "tests/training/test_fit.py",
    "tests/training/test_tasks.py",
    "tests/training/test_torchrun.py",
    "tests/workflows/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark tests as `slow` by fixture and by node id, before `-m` selects among them."""
    for item in items:
        uses_slow_fixture = not SLOW_FIXTURES.isdisjoint(item.fixturenames)
        if uses_slow_fixture or item.nodeid.startswith(SLOW_NODE_PREFIXES):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Provide the atlas only to tests of real data, because it makes every scan get warped."""
    uses_real_data = TEST_DATA_DIRECTORY and "data" in item.fixturenames
    home = (
        Path(TEST_DATA_DIRECTORY, "templateflow").resolve()
        if uses_real_data
        else EMPTY_TEMPLATE_DIRECTORY.name
    )
    os.environ["TEMPLATEFLOW_HOME"] = str(home)


@pytest.fixture(scope="session")
def data():
    """The directory of real scans."""
    if not TEST_DATA_DIRECTORY:
        pytest.skip("needs real scans: set BIDS_XAI_TEST_DATA")
    return Path(TEST_DATA_DIRECTORY).resolve()


@pytest.fixture(scope="session", autouse=True)
def _block_network(tmp_path_factory):
    """Isolate tests from the network and the user's models; the proxy is a closed local port."""
    home = (
        Path(TEST_DATA_DIRECTORY, "models").resolve()
        if TEST_DATA_DIRECTORY
        else tmp_path_factory.mktemp("home")
    )
    with socket.socket() as closed_socket, pytest.MonkeyPatch.context() as patch:
        closed_socket.bind(("127.0.0.1", 0))
        patch.setenv("https_proxy", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("BIDS_XAI_HOME", str(home))
        patch.setenv("BIDS_XAI_CACHE", str(_get_shared_directory(tmp_path_factory) / "prepared"))
        patch.delenv("BIDS_XAI_MODEL", raising=False)
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A dataset and its group-level output directory, which tests must not modify.

    There are 36 regular participants. In addition, sub-37 has MCI, the scan of sub-38 is truncated,
    and sub-39 and sub-40 have the same anatomy.
    """
    root = _get_shared_directory(tmp_path_factory) / "trained"
    with FileLock(root.with_suffix(".lock")):
        if not (root / "done").exists():
            _write_and_train(root)
            (root / "done").touch()
    return root / "bids", root / "out"


def _get_shared_directory(tmp_path_factory):
    """Return the temporary directory that all xdist workers of a run share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


def _write_and_train(root):
    import studies

    bids_dir = studies.write_cohort(root / "bids", 40)
    participants = studies.read_tsv(bids_dir / "participants.tsv")
    participants.loc[36, "diagnosis"] = "MCI"
    studies.write_participants(bids_dir, participants)
    truncated_path = studies.get_scan_path(bids_dir, "38")
    truncated_path.write_bytes(truncated_path.read_bytes()[:5000])
    studies.write_scan(studies.get_scan_path(bids_dir, "40"), anatomy_seed=39, lesion=1, visit=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEMPLATEFLOW_HOME", EMPTY_TEMPLATE_DIRECTORY.name)
        assert studies.run_cli(bids_dir, root / "out", "group", *studies.TRAIN) == 0


@pytest.fixture(autouse=True)
def _doctest_directories(request, monkeypatch):
    """Link BIDS and OUT, which the doctests of `bids_xai.api` read, to the `trained` fixture."""
    if request.node.name.startswith("bids_xai.api."):
        directory = request.getfixturevalue("tmp_path")
        for name, target in zip(("BIDS", "OUT"), request.getfixturevalue("trained"), strict=True):
            (directory / name).symlink_to(target)
        monkeypatch.chdir(directory)
