"""A cache of preprocessed public reference scans, shared by all output directories.

An entry is one ZIP archive with the derivatives of one scan for one `ScanPlan`. It is written by an
atomic rename and verified by its CRCs on every read, so readers need no lock and the directory may
be read-only. Entries are computed from the raw scan in a scratch directory. They are never copied
from an output directory, so no file of a user's cohort can enter the cache.
"""

import os
import stat
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from bids_xai.dataset.scans import Scan
from bids_xai.execution.context import Context
from bids_xai.files import compute_digest, remove_partial_files, write_atomically
from bids_xai.models.public_files import CACHE_VARIABLE, get_home_directory
from bids_xai.outputs.names import ScanFiles
from bids_xai.preprocess.fsl.installation import compute_fsl_digest
from bids_xai.workflows.planning.preprocessing import ScanPlan
from bids_xai.workflows.scan.preprocess import list_step_keys, run_preprocessing

SUBDIRECTORY = "prepared"
KEYED_DISTRIBUTIONS = ("bids_xai", "deepbet", "nibabel", "numpy", "scipy", "torch")
"""The distributions whose version can change the content of an entry."""

FileContents = dict[str, bytes]
"""The bytes of each derivative, by file name."""


def list_cache_directories() -> list[Path]:
    """Return the directories to search, in order. They need not exist."""
    if configured_directory := os.environ.get(CACHE_VARIABLE):
        return [Path(configured_directory).expanduser()]
    directories = [get_home_directory() / SUBDIRECTORY]
    # The path starts with "~" if the user has no home directory.
    if (user_directory := Path(user_cache_dir("bids_xai"))).is_absolute():
        directories.append(user_directory / SUBDIRECTORY)
    return list(dict.fromkeys(directories))


def list_writable_directories() -> list[Path]:
    """Return the cache directories that can be written or created, in order."""
    return [directory for directory in list_cache_directories() if _is_writable(directory)]


def _is_writable(directory: Path) -> bool:
    directory = directory.absolute()
    existing = next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))
    # `os.access` ignores the permission bits for root, who must respect them too.
    return os.access(existing, os.W_OK) and bool(existing.stat().st_mode & stat.S_IWUSR)


def copy_from_cache(
    scan: Scan, plan: ScanPlan, context: Context, output_directory: Path, *, timeout: float
) -> None:
    """Write the derivatives of a public scan from its cache entry, which is created if needed.

    Nothing is written if there is neither an entry nor a writable cache directory, or if
    preprocessing fails. Call `run_preprocessing` afterwards: it computes whatever is missing.

    Args:
        scan: The raw scan. It must be public, because other users may share the cache.
        plan: The preprocessing options and the network inputs to create.
        context: The run's settings, scratch directory and threads.
        output_directory: The root of the derivatives. The caller must hold the scan's lock there.
        timeout: The seconds to wait for another process that creates the entry; -1 for no limit.

    Raises:
        Timeout: If `timeout` expires.
    """
    entry_name = _get_entry_name(scan, plan, context)
    contents = _find_entry(entry_name) or _create_entry(entry_name, scan, plan, context, timeout)
    directory = ScanFiles.from_scan(scan, output_directory).directory
    # As in a `Step`, the records are deleted first and written last.
    record_names = [name for name in contents if name.endswith(".json")]
    for name in record_names:
        (directory / name).unlink(missing_ok=True)
    for name in sorted(contents, key=record_names.__contains__):
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(contents[name])


def _get_entry_name(scan: Scan, plan: ScanPlan, context: Context) -> str:
    key = compute_digest(
        list_step_keys(scan, plan, context.settings),
        list(plan.inputs.values()),
        _list_versions(),
        compute_fsl_digest() if plan.preprocessing.preprocessor == "fsl" else None,
    )
    return f"{scan.stem}_{key[:32]}.zip"


@cache
def _list_versions() -> list[str]:
    return [version(name) for name in KEYED_DISTRIBUTIONS]


def _find_entry(entry_name: str) -> FileContents:
    """Return the files of the first intact entry named `entry_name`, or {} if there is none."""
    for directory in list_cache_directories():
        # Depending on the damaged byte, zipfile raises errors of many unrelated types.
        with suppress(Exception), ZipFile(directory / entry_name) as archive:
            names = archive.namelist()
            has_plain_names = all(name == Path(name).name for name in names)
            if has_plain_names and archive.comment == _compute_index_digest(entry_name, names):
                return {name: archive.read(name) for name in names}
    return {}


def _compute_index_digest(entry_name: str, file_names: list[str]) -> bytes:
    """Hash the names of an archive and of its members, which the CRCs do not cover."""
    return compute_digest(entry_name, sorted(file_names)).encode()


def _create_entry(
    entry_name: str, scan: Scan, plan: ScanPlan, context: Context, timeout: float
) -> FileContents:
    """Preprocess `scan`, store it in the first directory that can be locked, and return it."""
    for directory in list_writable_directories():
        with ExitStack() as stack:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(directory / f".{entry_name}.lock", timeout=timeout))
            except Timeout:
                raise
            except (OSError, NotImplementedError):  # The file system may not support locks.
                continue
            # Another process may have created the entry while this one waited for the lock.
            if contents := _find_entry(entry_name):
                return contents
            if contents := _preprocess_in_scratch(scan, plan, context):
                with suppress(OSError):  # A full cache directory must not fail the run.
                    _write_entry(directory / entry_name, contents)
            return contents
    return {}


def _preprocess_in_scratch(scan: Scan, plan: ScanPlan, context: Context) -> FileContents:
    """Return the derivatives of `scan`, or {} if preprocessing fails."""
    # A GPU rounds differently, and an entry must not depend on the run that created it.
    context = replace(context, settings=replace(context.settings, device="cpu"))
    with tempfile.TemporaryDirectory(dir=context.scratch) as directory_name:
        result = run_preprocessing(scan, plan, context, Path(directory_name))
        paths = result.files.list_files() if result.check.has_images else []
        return {path.name: path.read_bytes() for path in paths}


def _write_entry(path: Path, contents: FileContents) -> None:
    remove_partial_files(path.parent, pattern=f"*-{path.name}")
    with write_atomically(path) as temporary_path, ZipFile(temporary_path, "w") as archive:
        archive.comment = _compute_index_digest(path.name, list(contents))
        for name, content in contents.items():
            archive.writestr(name, content)
