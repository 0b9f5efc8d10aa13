"""Prevent a second dataset from writing to an output directory."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from bids_xai.dataset.acquisitions import read_header_grid
from bids_xai.dataset.description import NAME, is_simulated, read_json_object
from bids_xai.errors import BadDataError, CannotWriteError
from bids_xai.files import try_file_digest, write_json
from bids_xai.outputs.names import ParticipantFiles, ScanFiles, get_source_record_path
from bids_xai.outputs.records import Check, Sidecar
from bids_xai.outputs.sources import SourceStatus, get_source_status
from bids_xai.outputs.storage import read_record

MAX_COMPARED_PARTICIPANTS = 20
"""Bounds the hashing that each job of a cluster array does."""


class SourceDataset(Sidecar, frozen=True, kw_only=True):
    """The dataset that last wrote to an output directory."""

    uri: str | None = None
    name: str | None = None
    """`Name` in its dataset_description.json. Releases before 0.3.0 did not record it."""


@dataclass
class _Comparison:
    """Participant IDs of the output directory, by how their scans compare with the dataset's."""

    matching: list[str] = field(default_factory=list)
    conflicting: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    new_grid_count: int = 0
    """The number of conflicting participants with a scan whose voxel grid differs too."""


def require_same_dataset(output_dir: Path, bids_dir: Path) -> None:
    """Reject a dataset other than the one whose results an output directory holds.

    The scans' content decides. Paths cannot: a dataset may move, and containers mount different
    datasets at one path.

    Args:
        output_dir: The output directory, which need not exist.
        bids_dir: The dataset root.

    Raises:
        CannotWriteError: If `bids_dir` is another dataset.
    """
    recorded = _read_source_dataset(output_dir)
    current = _describe_dataset(bids_dir)
    is_moved = recorded.uri != current.uri
    is_renamed = bool(recorded.name and current.name and recorded.name != current.name)
    comparison = _compare_participants(
        output_dir, bids_dir, stop_at_match=not (is_moved or is_renamed)
    )
    if is_renamed and not (comparison.matching or comparison.unverified):
        is_other_dataset = bool(comparison.conflicting or comparison.absent)
    elif is_renamed and is_moved:
        is_other_dataset = bool(comparison.conflicting)
    elif is_renamed or is_moved:
        is_other_dataset = len(comparison.conflicting) > len(comparison.matching)
    else:
        # Every scan may have been converted again or defaced, which keeps participants and grids.
        has_other_grids = comparison.new_grid_count > 1 and not is_simulated(bids_dir)
        has_other_participants = bool(comparison.absent) or has_other_grids
        is_other_dataset = (
            bool(comparison.conflicting) and has_other_participants and not comparison.matching
        )
    if not is_other_dataset:
        return
    cause = f"its Name is {current.name!r}, not {recorded.name!r}"
    alternative = "restore the Name in its dataset_description.json"
    if comparison.conflicting:
        participants = ", ".join(comparison.conflicting)
        cause = f"the scans of {participants} differ from those that the results were computed from"
        alternative = f"delete those participants' directories in {output_dir}"
    raise CannotWriteError(
        f"{output_dir} holds the results of {recorded.uri or 'a dataset'}, and {bids_dir} is "
        f"another dataset: {cause}. Use another output directory. If it is the same study, "
        f"{alternative} and run again."
    )


def record_source_dataset(output_dir: Path, bids_dir: Path) -> None:
    """Store the location and name of a dataset that passed `require_same_dataset`.

    Args:
        output_dir: The output directory.
        bids_dir: The dataset root.
    """
    path = get_source_record_path(output_dir)
    current = _describe_dataset(bids_dir)
    if read_record(path, SourceDataset) != current:
        write_json(path, current)


def _describe_dataset(bids_dir: Path) -> SourceDataset:
    try:
        name = read_json_object(bids_dir / NAME).get("Name")
    except BadDataError:
        name = None
    return SourceDataset(uri=bids_dir.as_uri(), name=str(name) if name else None)


def _read_source_dataset(output_dir: Path) -> SourceDataset:
    if recorded := read_record(get_source_record_path(output_dir), SourceDataset):
        return recorded
    try:
        return SourceDataset(uri=str(read_json_object(output_dir / NAME)["DatasetLinks"]["raw"]))
    except (BadDataError, KeyError, TypeError):
        return SourceDataset()


def _compare_participants(output_dir: Path, bids_dir: Path, *, stop_at_match: bool) -> _Comparison:
    comparison = _Comparison()
    for participant in ParticipantFiles.find_all(output_dir):
        participant_id = participant.participant_id
        if not (bids_dir / participant_id).exists():
            comparison.absent.append(participant_id)
            continue
        statuses = set(_get_scan_statuses(participant, bids_dir))
        if SourceStatus.UNCHANGED in statuses:
            comparison.matching.append(participant_id)
        elif statuses == {SourceStatus.CHANGED}:
            comparison.conflicting.append(participant_id)
            comparison.new_grid_count += any(
                _have_different_grids(files.mask, bids_dir / check.scan)
                for files, check in _read_checks(participant)
            )
        elif statuses:
            comparison.unverified.append(participant_id)
        if stop_at_match and comparison.matching:
            break
        if (
            len(comparison.matching + comparison.conflicting + comparison.unverified)
            >= MAX_COMPARED_PARTICIPANTS
        ):
            break
    return comparison


def _read_checks(participant: ParticipantFiles) -> Iterable[tuple[ScanFiles, Check]]:
    for files in participant.list_scans():
        check = read_record(files.qc, Check)
        if check and check.has_images:
            yield files, check


def _get_scan_statuses(participant: ParticipantFiles, bids_dir: Path) -> Iterable[SourceStatus]:
    """Yield a status for each scan with results. One that the dataset lacks counts as changed."""
    for files, check in _read_checks(participant):
        if not os.path.lexists(bids_dir / check.scan):
            yield _find_renamed_scan(check, bids_dir / participant.participant_id)
            continue
        status = get_source_status(files, check, bids_dir)
        is_verified = status in (SourceStatus.UNCHANGED, SourceStatus.CHANGED)
        if not is_verified and _have_different_grids(files.mask, bids_dir / check.scan):
            status = SourceStatus.CHANGED
        yield status


def _find_renamed_scan(check: Check, participant_dir: Path) -> SourceStatus:
    """Return UNCHANGED if an image in `participant_dir` has the content of the recorded scan."""
    expected = check.source_digests.get(check.scan)
    images = participant_dir.glob(f"**/*_{check.preprocessing.modality}.nii*")
    if expected and any(try_file_digest(path) == expected for path in images):
        return SourceStatus.UNCHANGED
    return SourceStatus.CHANGED


def _have_different_grids(mask_path: Path, image_path: Path) -> bool:
    """Compare headers, for records without a digest. The mask is on the grid of its raw scan."""
    mask_grid = read_header_grid(mask_path)
    image_grid = read_header_grid(image_path)
    if not (mask_grid and image_grid):
        return False
    if sorted(mask_grid.shape[:3]) != sorted(image_grid.shape[:3]):
        return True
    mask_center_mm, image_center_mm = (
        apply_affine(grid.affine, (np.array(grid.shape[:3]) - 1) / 2)
        for grid in (mask_grid, image_grid)
    )
    return not np.allclose(mask_center_mm, image_center_mm, atol=1)
