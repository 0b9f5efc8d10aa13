"""Scratch directories and resource limits.

Root can write anywhere, so a read-only file system is simulated by mocking `os.access`.
"""

import getpass
import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bids_xai.execution.devices import get_core_count, get_memory_limit_mb
from bids_xai.execution.scratch import open_scratch_directory
from bids_xai.models.public_files import get_home_directory
from bids_xai.space.template_cache import get_templateflow_home


@pytest.fixture
def read_only_home(tmp_path, monkeypatch):
    """Make only the output directory writable and the user ID nameless; return the home path."""
    access = os.access

    def check_access(path, mode, **options):
        in_output = Path(path).is_relative_to(tmp_path / "out")
        return access(path, mode, **options) and (in_output or not mode & os.W_OK)

    monkeypatch.setattr(os, "access", check_access)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    cache_variables = ("MPLCONFIGDIR", "TEMPLATEFLOW_HOME", "BIDS_XAI_HOME", "XDG_CACHE_HOME")
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME", *cache_variables):
        monkeypatch.delenv(name, raising=False)
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


@pytest.mark.usefixtures("read_only_home")
def test_scratch_and_caches_fall_back_to_output_directory(settings, tmp_path):
    original_environment = dict(os.environ)
    with open_scratch_directory(settings()) as scratch:
        assert scratch.parent == tmp_path / "out"
        for directory in (
            tempfile.gettempdir(),
            os.environ["MPLCONFIGDIR"],
            get_templateflow_home(),
            get_home_directory(),
        ):
            assert Path(directory).is_relative_to(scratch)
        assert getpass.getuser()
    assert not list((tmp_path / "out").iterdir())
    assert dict(os.environ) == original_environment


def test_template_cache_in_read_only_home_is_used(settings, read_only_home):
    (cache := get_templateflow_home()).mkdir(parents=True)
    assert cache.is_relative_to(read_only_home)
    with open_scratch_directory(settings()):
        assert get_templateflow_home() == cache


def test_read_only_font_cache_is_copied(settings, read_only_home, monkeypatch):
    (read_only_home / "fontlist-v1.json").write_text("fonts")
    monkeypatch.setenv("MPLCONFIGDIR", str(read_only_home))
    with open_scratch_directory(settings()):
        copy = Path(os.environ["MPLCONFIGDIR"], "fontlist-v1.json")
        assert os.access(copy, os.W_OK)
        assert copy.read_text() == "fonts"


def test_relative_templateflow_home_is_made_absolute(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEMPLATEFLOW_HOME", "templates")
    with open_scratch_directory(settings()):
        assert get_templateflow_home() == tmp_path / "templates"


def create_stale_scratch_directory(parent):
    program = f"""
import os, pathlib
from bids_xai.settings import Settings
from bids_xai.execution.scratch import open_scratch_directory
root = pathlib.Path({str(parent)!r})
settings = Settings(bids_dir=root, output_dir=root, analysis_level="", work_dir=root)
with open_scratch_directory(settings):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    return next(parent.iterdir())


@pytest.mark.parametrize(
    ("identifier_slice", "is_deleted"),
    [(slice(0, 1), True), (slice(-1, None), True), (slice(0, 0), False)],
)
def test_cleanup_deletes_stale_scratch_directory_of_same_host(
    settings, tmp_path, identifier_slice, is_deleted
):
    """The host name matches after a reboot; the boot ID matches in another container."""
    stale_directory = create_stale_scratch_directory(tmp_path)
    host_file = stale_directory / "claimed"
    host_file.write_text(
        "\n".join(["elsewhere", *host_file.read_text().splitlines()[identifier_slice]])
    )
    with open_scratch_directory(settings(work_dir=tmp_path)):
        assert stale_directory.exists() != is_deleted


def test_cleanup_skips_scratch_directory_of_running_process(settings, tmp_path):
    run_settings = settings(work_dir=tmp_path)
    with (
        open_scratch_directory(run_settings) as first_scratch,
        open_scratch_directory(run_settings),
    ):
        assert (first_scratch / "claimed").exists()


@pytest.mark.parametrize("variable", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_resource_limits_follow_slurm_allocation(settings, monkeypatch, variable):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv(variable, "300")
    assert (get_core_count(settings()), get_memory_limit_mb(settings())) == (1, 300)
    assert (get_core_count(settings(nprocs=3)), get_memory_limit_mb(settings(mem_mb=500))) == (
        3,
        500,
    )


def test_entry_points_do_not_import_numpy_or_torch_before_thread_limit():
    modules = "bids_xai.cli.main, bids_xai.workflows.run, bids_xai.workflows.demo"
    program = f"import sys, {modules}; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "bids_xai.execution.scratch" in process.stdout.split()
    assert not {"numpy", "torch"} & set(process.stdout.split())
