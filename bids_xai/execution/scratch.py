"""A run's scratch directory, and the environment variables that confine libraries to it."""

import os
import pwd
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bids_xai.models.public_files import CACHE_VARIABLE, HOME_VARIABLE, get_home_directory
from bids_xai.settings import Settings
from bids_xai.space.template_cache import get_templateflow_home

SCRATCH_PREFIX = ".bids_xai-scratch-"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
NIPYPE_CONFIG = """\
[logging]
workflow_level = CRITICAL
interface_level = CRITICAL
utils_level = CRITICAL
"""
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@contextmanager
def open_scratch_directory(settings: Settings) -> Iterator[Path]:
    """Yield a temporary directory, located by `settings`, that is deleted on exit.

    Within the context, environment variables redirect the files that libraries write to it.
    """
    parent = _choose_scratch_parent(settings)
    parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_directories(parent)
    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory(
        prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as directory_name:
        scratch = Path(directory_name)
        with FileLock(scratch / "alive"):
            (scratch / "claimed").write_text("\n".join(_get_host_identifiers()))
            (scratch / "nipype.cfg").write_text(NIPYPE_CONFIG)
            os.environ.update(_build_environment(scratch))
            tempfile.tempdir = None  # Make tempfile read TMPDIR again.
            try:
                yield scratch
            finally:
                os.environ.clear()
                os.environ.update(original_environment)
                tempfile.tempdir = None


def _choose_scratch_parent(settings: Settings) -> Path:
    if settings.work_dir:
        return settings.work_dir
    temporary_directory = Path(os.environ.get("TMPDIR") or "/tmp")
    # Cluster nodes do not share their temporary directories.
    is_usable = os.access(temporary_directory, os.W_OK) and not settings.use_plugin
    return temporary_directory.resolve() if is_usable else settings.output_dir


def _get_host_identifiers() -> list[str]:
    """Return the host name, which survives a reboot, and the boot ID, which containers share."""
    return [os.uname().nodename, *(BOOT_ID.read_text().split() if BOOT_ID.exists() else [])]


def _remove_stale_directories(parent: Path) -> None:
    """Delete the scratch directories of killed runs in `parent`; they contain copies of scans."""
    for directory in parent.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(Timeout, OSError):
            # A lock is unreliable across nodes, so each host deletes only its own directories.
            if set((directory / "claimed").read_text().splitlines()) & set(_get_host_identifiers()):
                with FileLock(directory / "alive", timeout=0):
                    shutil.rmtree(directory)


def _build_environment(scratch: Path) -> dict[str, str]:
    huge_pages = "1" if Path("/sys/kernel/mm/transparent_hugepage").exists() else "0"
    cache_directory = os.environ.get(CACHE_VARIABLE, "")
    # One thread per worker respects --nprocs, and makes results bitwise independent of the worker
    # count.
    return dict.fromkeys(THREAD_VARIABLES, "1") | {
        CACHE_VARIABLE: cache_directory and str(Path(cache_directory).expanduser().absolute()),
        # torch and nipype fail without a user name.
        "LOGNAME": os.environ.get("LOGNAME") or _get_user_name(),
        "MPLCONFIGDIR": str(_prepare_matplotlib_directory(scratch) or ""),
        "NIPYPE_CONFIG_DIR": str(scratch),
        "NIPYPE_NO_ET": "1",
        "NO_ET": "1",
        **_build_cache_variable("TEMPLATEFLOW_HOME", get_templateflow_home(), scratch),
        **_build_cache_variable(HOME_VARIABLE, get_home_directory(), scratch),
        # Huge pages avoid a page fault for every 4 kB of a newly allocated tensor.
        "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", huge_pages),
        "TMPDIR": str(scratch),
    }


def _get_user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return "bids_xai"


def _has_writable_home() -> bool:
    return os.access(os.environ.get("HOME", ""), os.W_OK)


def _prepare_matplotlib_directory(scratch: Path) -> Path | None:
    """Return the directory for MPLCONFIGDIR, or None for matplotlib's default.

    matplotlib ignores a font cache in a read-only directory, so such a cache is copied to
    `scratch`.
    """
    if not (configured_directory := os.environ.get("MPLCONFIGDIR")):
        return None if _has_writable_home() else scratch
    if os.access(configured_directory, os.W_OK):
        return Path(configured_directory).absolute()
    for font_cache_path in Path(configured_directory).glob("fontlist-*.json"):
        shutil.copyfile(font_cache_path, scratch / font_cache_path.name)
    return scratch


def _build_cache_variable(name: str, directory: Path, scratch: Path) -> dict[str, str]:
    """Return the variable `name`, set to `directory` if usable, else to a path in `scratch`.

    The path is absolute, because nipype runs each batch in its own working directory.
    """
    is_usable = os.environ.get(name) or _has_writable_home() or os.access(directory, os.R_OK)
    return {name: str(directory.absolute() if is_usable else scratch / name.lower())}
