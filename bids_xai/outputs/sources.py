"""Comparison of a scan's raw files with those from which its derivatives were computed."""

from enum import Enum, auto
from importlib.metadata import distribution
from pathlib import Path

from bids_xai.core.input_spec import OTHER_PIPELINES
from bids_xai.core.modality import MODALITIES
from bids_xai.dataset.scans import Scan
from bids_xai.files import compute_digest, get_sidecar_path, read_json, try_file_digest
from bids_xai.outputs.names import ScanFiles
from bids_xai.outputs.records import Check
from bids_xai.outputs.steps import compute_step_key
from bids_xai.outputs.storage import CacheRecord, read_record
from bids_xai.space.template_cache import (
    EMBEDDED_FILE,
    EMBEDDED_SPACE,
    TEMPLATE_FILES,
    find_matching_files,
)


class SourceStatus(Enum):
    UNCHANGED = auto()
    CHANGED = auto()
    POSSIBLY_CHANGED = auto()
    """No digest can be compared, and the raw image is newer than the QC record."""
    UNKNOWN = auto()
    """A raw file is unreadable (e.g. after `datalad drop`), or no digest can be compared."""

    @property
    def is_stale(self) -> bool:
        return self in (SourceStatus.CHANGED, SourceStatus.POSSIBLY_CHANGED)


def compute_source_digests(scan: Scan) -> dict[str, str]:
    """Hash the raw files of a scan, for `Check.source_digests`.

    Args:
        scan: The raw scan. It may be skipped or lack companion files.

    Returns:
        The SHA-256 of each readable file, by its path relative to the dataset root.
    """
    paths = [path for part in (scan, *scan.parts) for path in (part.path, *part.companions) if path]
    digests = {path.relative_to(scan.root).as_posix(): try_file_digest(path) for path in paths}
    return {name: value for name, value in digests.items() if value}


def get_source_status(files: ScanFiles, check: Check, bids_dir: Path) -> SourceStatus:
    """Compare the raw files in a dataset with those that a QC record was computed from.

    Args:
        files: The scan's derivatives.
        check: Its QC record, of any release.
        bids_dir: The dataset root.

    Returns:
        The result of the comparison.
    """
    if not check.source_digests:
        return _get_legacy_source_status(files, check, bids_dir)
    actual = {name: try_file_digest(bids_dir / name) for name in check.source_digests}
    if any(value not in (None, check.source_digests[name]) for name, value in actual.items()):
        return SourceStatus.CHANGED
    return SourceStatus.UNCHANGED if all(actual.values()) else SourceStatus.UNKNOWN


def _get_legacy_source_status(files: ScanFiles, check: Check, bids_dir: Path) -> SourceStatus:
    """Releases before 0.3.0 stored no source digests, but their cache keys depend on them."""
    image_path = bids_dir / check.scan
    if try_file_digest(image_path) is None:
        return SourceStatus.UNKNOWN
    extensions = MODALITIES[files.modality].companion_extensions
    paths = [
        image_path,
        *(get_sidecar_path(image_path).with_suffix(suffix) for suffix in extensions),
    ]
    keys = _get_legacy_keys(files, check, compute_digest([try_file_digest(path) for path in paths]))
    if keys and keys[0] == keys[1]:
        return SourceStatus.UNCHANGED
    # The key of a series may also cover further parts, or inherited companion files.
    if keys and not extensions:
        return SourceStatus.CHANGED
    is_newer = any(
        path.exists() and path.stat().st_mtime_ns > files.qc.stat().st_mtime_ns for path in paths
    )
    return SourceStatus.POSSIBLY_CHANGED if is_newer else SourceStatus.UNKNOWN


def _get_legacy_keys(files: ScanFiles, check: Check, content_digest: str) -> tuple[str, str] | None:
    """Return the stored cache key and the one expected for `content_digest`, if both are known."""
    qc_cache_record = read_record(files.qc, CacheRecord)
    if qc_cache_record and qc_cache_record.format_version == 1 and qc_cache_record.input_digest:
        return qc_cache_record.input_digest, compute_digest(
            content_digest, read_json(files.qc)["Preprocessing"]
        )
    space = check.preprocessing.space
    align_cache_record = read_record(get_sidecar_path(files.get_transform_path(space)), CacheRecord)
    templates = _find_template_files(space)
    uses_other_pipeline = check.preprocessing.preprocessor in OTHER_PIPELINES
    if (
        not (align_cache_record and align_cache_record.input_digest and templates)
        or uses_other_pipeline
    ):
        return None
    options = check.scan, content_digest, check.preprocessing
    return align_cache_record.input_digest, compute_step_key(
        "align", *options, input_paths=templates, revision=1
    )


def _find_template_files(space: str) -> list[Path]:
    """Unlike `template_source.template_files`, this imports no nibabel, which idle runs avoid."""
    if space == EMBEDDED_SPACE:
        return [Path(str(distribution("nilearn").locate_file(EMBEDDED_FILE)))]
    paths = find_matching_files(space, TEMPLATE_FILES)
    cached_paths = [path for path in paths if path.exists() and path.stat().st_size]
    return cached_paths if len(cached_paths) == len(TEMPLATE_FILES) else []
