"""Finding the selected scans with pybids, and diagnosing why a participant has none."""

import logging
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bids.layout import BIDSLayout, BIDSLayoutIndexer, Query
from filelock import FileLock

from bids_xai.core.modality import MODALITIES
from bids_xai.dataset.acquisitions import group_acquisitions
from bids_xai.dataset.derivatives import add_prior_alignments
from bids_xai.dataset.description import read_json_object, require_description
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.symlink_tree import (
    create_symlink_tree,
    describe_ignored_images,
    find_participant_files,
    get_image_directories,
    is_caps,
    is_ignored,
)
from bids_xai.dataset.validation import validate_dataset
from bids_xai.errors import UsageError
from bids_xai.settings import Settings

logger = logging.getLogger(__name__)

QUERY_PATTERN = re.compile(r"<?Query\.(NONE|ANY|REQUIRED|OPTIONAL)(: \d+>)?")
"""A pybids Query value as fMRIPrep's saved settings and filter files serialise it."""
MP2RAGE_HINT = " To use an MP2RAGE's UNIT1 image, copy it to a name that ends in _T1w."


def find_scans(settings: Settings, participants: list[str], *, scratch: Path) -> list[Scan]:
    """Find the selected scans, after validating the dataset unless that is disabled.

    Args:
        settings: The options that give the dataset, modalities, sessions and filters.
        participants: The names of the `sub-` directories to search.
        scratch: A temporary directory, in which the symlink tree is created.

    Returns:
        The scans, sorted by name.
    """
    root = settings.bids_dir
    symlink_tree = scratch / "view"
    modalities = list(settings.modality or MODALITIES)
    filters = _read_filters(settings.bids_filter_file)
    create_symlink_tree(root, participants, modalities, symlink_tree)
    are_names_valid = True
    if not (settings.skip_bids_validator or is_caps(root)):
        require_description(root)
        are_names_valid = validate_dataset(symlink_tree, root=root)
    # pybids fails on a description that does not parse, and the query does not need one.
    (symlink_tree / "dataset_description.json").unlink(missing_ok=True)
    layout = _load_or_create_database(root, settings.bids_database_dir) or _build_layout(
        symlink_tree
    )

    selected_participants = set(participants)
    sessions = {f"ses-{label.removeprefix('ses-')}" for label in settings.session_label}
    companion_files = _index_companion_files(layout)
    scans = []
    ignored_names = []
    for modality in modalities:
        for name in _query_images(layout, modality, filters.get(modality.lower(), {}), settings):
            participant, *directories, _, _ = name.parts
            session = directories[0] if directories else None
            # BIDS execution specification: a label filters only the files that have that entity.
            is_selected = participant in selected_participants and (
                not sessions or session in (None, *sessions)
            )
            if is_selected and is_ignored(root, name.as_posix()):
                ignored_names.append(name.as_posix())
            elif is_selected:
                extensions = MODALITIES[modality].companion_extensions
                companions = tuple(
                    _find_inherited_file(companion_files, name, extension, root)
                    for extension in extensions
                )
                scans.append(
                    Scan(root, name.as_posix(), participant, session, modality, companions)
                )
    if ignored_names:
        logger.warning("%s", describe_ignored_images(ignored_names, root))
    scans = add_prior_alignments(sorted(scans, key=lambda scan: scan.name), settings)
    return group_acquisitions(
        _mark_name_collisions(scans if are_names_valid else _mark_misfiled(scans))
    )


def _build_layout(root: Path, database: Path | None = None) -> BIDSLayout:
    indexer = BIDSLayoutIndexer(validate=False, index_metadata=False)
    with warnings.catch_warnings(action="ignore"):  # the symlink tree has no description
        return BIDSLayout(root, validate=False, indexer=indexer, database_path=database)


def _load_or_create_database(root: Path, directory: Path | None) -> BIDSLayout | None:
    """Load the index of the whole dataset from `directory`. The first job to need it creates it."""
    if directory is None:
        return None
    database_path = directory / "layout_index.sqlite"
    if not database_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".lock"):
            if not database_path.exists():
                temporary_path = directory / ".draft" / database_path.name
                temporary_path.unlink(missing_ok=True)
                _build_layout(root, temporary_path.parent)
                temporary_path.rename(database_path)
    layout = BIDSLayout.load(directory)
    if Path(layout.root).resolve() != root:
        raise UsageError(
            f"{directory} is the index of {layout.root}, not of {root}. Give --bids-database-dir "
            "an empty directory."
        )
    return layout


def _read_filters(path: Path | None) -> dict[str, dict[str, Any]]:
    """Read fMRIPrep's filter format: entities by modality; null is absent and "*" is present."""
    if path is None:
        return {}
    filters = {key.lower(): entities for key, entities in read_json_object(path).items()}
    modality_filters = {
        key: value for key, value in filters.items() if key in map(str.lower, MODALITIES)
    }
    if not modality_filters or not all(
        isinstance(entities, dict) for entities in modality_filters.values()
    ):
        raise UsageError(
            f'{path}: expected filters such as {{"t1w": {{"acquisition": "mprage"}}}}.'
        )
    return {
        key: {entity: _parse_query_value(value) for entity, value in entities.items()}
        for key, entities in modality_filters.items()
    }


def _parse_query_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_query_value(item) for item in value]
    if isinstance(value, str) and (match := QUERY_PATTERN.fullmatch(value)):
        return Query[match[1]]
    return Query.NONE if value is None else Query.ANY if value == "*" else value


def _query_images(
    layout: BIDSLayout, modality: str, filters: dict[str, Any], settings: Settings
) -> list[Path]:
    fixed_filters = {"suffix": modality, "extension": [".nii", ".nii.gz"]}
    filters = {entity: value for entity, value in filters.items() if entity != "datatype"}
    try:
        names = _query_relative_paths(
            layout, {"part": [Query.NONE, "mag"]} | filters | fixed_filters
        )
    except (ValueError, TypeError) as error:
        raise UsageError(f"{settings.bids_filter_file}: {error}") from error
    return [
        name
        for name in names
        if len(name.parts) >= 3 and name.parent.name in get_image_directories(modality)
    ]


def _query_relative_paths(layout: BIDSLayout, entities: dict[str, Any]) -> list[Path]:
    paths = layout.get(return_type="filename", **entities)
    return [Path(path).relative_to(layout.root) for path in paths]


def _index_companion_files(layout: BIDSLayout) -> dict[Path, list[Path]]:
    files_by_directory = defaultdict(list)
    extensions = [
        extension for modality in MODALITIES.values() for extension in modality.companion_extensions
    ]
    for name in _query_relative_paths(layout, {"extension": extensions}):
        files_by_directory[name.parent].append(name)
    return files_by_directory


def _find_inherited_file(
    companion_files: dict[Path, list[Path]], image: Path, extension: str, root: Path
) -> Path | None:
    """Return the nearest file whose entities and suffix `image` also has (BIDS inheritance).

    pybids' `get_bval` runs one query per image, and can return the file of a sibling run.
    """
    image_entities = set(image.name.split(".")[0].split("_"))
    for directory in image.parents:
        matches = [
            path
            for path in companion_files.get(directory, [])
            if path.suffix == extension and set(path.stem.split("_")) <= image_entities
        ]
        if matches:
            return root / max(matches, key=lambda path: len(path.stem.split("_")))
    return None


def _mark_misfiled(scans: list[Scan]) -> list[Scan]:
    """Set `error` on scans whose file name and directory disagree.

    This replaces the validator's check, without which a scan could get the wrong diagnosis.
    """

    def is_misfiled(scan: Scan) -> bool:
        prefix = "_".join(filter(None, (scan.participant_id, scan.session_id)))
        return not scan.path.name.startswith(f"{prefix}_")

    message = "its name and its directory disagree on the person or session. Rename or move it."
    return [replace(scan, error=message) if is_misfiled(scan) else scan for scan in scans]


def _mark_name_collisions(scans: list[Scan]) -> list[Scan]:
    """Set `error` on scans that would write the same derivatives, such as .nii and .nii.gz."""
    counts = Counter((scan.path.parent, scan.stem) for scan in scans)
    message = (
        "another image in its directory has the same entities. Keep one of them, or choose with "
        "--bids-filter-file."
    )
    return [
        replace(scan, error=message) if counts[scan.path.parent, scan.stem] > 1 else scan
        for scan in scans
    ]


def describe_missing_scans(participants: Iterable[str], settings: Settings) -> list[str]:
    """Return one message for each reason why `participants` have no scan that `settings` select."""
    participants_by_reason = defaultdict(list)
    for participant in participants:
        participants_by_reason[
            _diagnose_missing_scans(settings.bids_dir / participant, settings)
        ].append(participant)
    return [
        f"{', '.join(names)}: no usable scan. {reason}"
        for reason, names in participants_by_reason.items()
    ]


def _diagnose_missing_scans(participant_dir: Path, settings: Settings) -> str:
    modalities = settings.modality or tuple(MODALITIES)
    root = settings.bids_dir
    modality_names = " or ".join(modalities)
    images = [
        path
        for path in find_participant_files(participant_dir, modalities)
        if ".nii" in path.suffixes
    ]
    if images and all(is_ignored(root, path.relative_to(root).as_posix()) for path in images):
        return f"Every {modality_names} image is listed in .bidsignore."
    if images:
        return (
            f"No {modality_names} image is a magnitude image in its datatype directory that fits "
            "the selection. Check --session-label, --bids-filter-file and --bids-database-dir."
        )
    suffixes = {
        path.name.split(".")[0].split("_")[-1] for path in participant_dir.rglob("[!.]*.nii*")
    }
    if not suffixes:
        return "The directory holds no NIfTI image."
    available_suffixes = ", ".join(sorted(suffixes))
    qualifier = "in anat/ or dwi/" if suffixes & set(modalities) else "image"
    hint = MP2RAGE_HINT if "UNIT1" in suffixes else ""
    return f"There is no {modality_names} {qualifier}, only {available_suffixes}.{hint}"
