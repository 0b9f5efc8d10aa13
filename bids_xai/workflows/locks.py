"""File locks for the jobs and group-level runs that share an output directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bids_xai.errors import CannotWriteError
from bids_xai.files import remove_partial_files
from bids_xai.outputs.names import GROUP_DIRECTORIES, ParticipantFiles, ScanFiles
from bids_xai.outputs.storage import find_corrupt_records


@contextmanager
def lock_participant(files: ParticipantFiles) -> Iterator[None]:
    """Lock a participant's directory, and remove its partial files and corrupt records."""
    files.run_record.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(files.run_record.with_name(".lock")):
        for directory in [files.directory, *files.directory.glob("**/")]:
            remove_partial_files(directory)
        for scan_files in files.list_scans():
            _rename_legacy_segmentation(scan_files)
            # Without its record, a step is rerun, and no report reads its outputs until then.
            for path in find_corrupt_records(scan_files.list_files()):
                path.unlink()
        yield


def _rename_legacy_segmentation(files: ScanFiles) -> None:
    """Reorder the entities `res-source_seg-cerebra` of release 0.2.0, which are invalid BIDS."""
    for path in files.list_files():
        if "_res-source_seg-cerebra_" in path.name:
            name = path.name.replace("_res-source_seg-cerebra_", "_seg-cerebra_res-source_")
            path.replace(path.with_name(name))


@contextmanager
def lock_group(output_directory: Path) -> Iterator[None]:
    """Lock `output_directory` for group level, and remove the partial files of a killed run.

    Raises:
        CannotWriteError: If another group-level run holds the lock.
    """
    try:
        lock = FileLock(output_directory / ".group.lock").acquire(timeout=0)
    except Timeout:
        raise CannotWriteError(
            f"Another group-level run is writing to {output_directory}. Wait for it, or use "
            "another output directory."
        ) from None
    with lock:
        for name in GROUP_DIRECTORIES:
            remove_partial_files(output_directory / name)
        remove_partial_files(output_directory, pattern="*-group.html")
        yield
