"""Finding reusable derivatives of fMRIPrep, sMRIPrep and Clinica's t1-linear."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bids_xai.core.input_spec import CLINICA, FMRIPREP, IN_MNI
from bids_xai.core.modality import T1W
from bids_xai.dataset.description import read_generator_names, read_json_object
from bids_xai.dataset.scans import PriorAlignment, Scan
from bids_xai.dataset.symlink_tree import CAPS_DIRECTORY, get_participants_directory, is_caps
from bids_xai.errors import BadDataError, NoInputError
from bids_xai.files import get_sidecar_path
from bids_xai.settings import Settings

logger = logging.getLogger(__name__)

MASK_SUFFIX = "_desc-brain_mask.nii"
TO_TEMPLATE_PATTERN = re.compile(r"_from-T1w_to-(MNI152[A-Za-z0-9]+)_mode-image_xfm\.(h5|txt|mat)$")
TO_REFERENCE_SUFFIX = "_from-orig_to-T1w_mode-image_xfm.txt"
INDEX_ENTITIES = {"run", "echo"}
OMITTED_ENTITIES = {"part", "echo"}
"""Entities of a raw scan that fMRIPrep may leave out of the names of its derivatives."""
CLINICA_SPACE = "MNI152NLin2009cSym"
DEFAULT_SPACE = "MNI152NLin2009cAsym"
"""fMRIPrep always registers to it."""


def find_derivatives_root(directory: Path) -> Path:
    """Return `directory`, or its subdirectory that contains the `sub-` directories.

    Old releases of fMRIPrep write to a subdirectory named after the pipeline.
    """
    for candidate in (
        get_participants_directory(directory),
        directory / "fmriprep",
        directory / "smriprep",
    ):
        if any(candidate.glob("sub-*/")):
            return candidate
    raise NoInputError(
        f"{directory}: found no sub- directories there. Give --derivatives the output directory of "
        "fMRIPrep or sMRIPrep, or a CAPS directory; in a container, mount it first."
    )


def list_derivatives_directories(settings: Settings) -> list[Path]:
    """Return the derivatives directories of `settings`, highest precedence first.

    As in fMRIPrep, the last --derivatives argument has the highest precedence.
    """
    root = settings.bids_dir
    is_derived = _is_from_smriprep(root)
    return [*reversed(settings.derivatives), *[root] * is_derived]


def find_reusable_files(participant_dir: Path) -> Iterator[Path]:
    """Yield the masks and transforms under `participant_dir`."""
    for directory_pattern in (T1W.datatype, f"ses-*/{T1W.datatype}", f"ses-*/{CAPS_DIRECTORY}"):
        paths = sorted(participant_dir.glob(f"{directory_pattern}/sub-*"))
        yield from (path for path in paths if re.search(r"_(mask|xfm|affine)\.", path.name))


def add_prior_alignments(scans: list[Scan], settings: Settings) -> list[Scan]:
    """Select one space for each scan, and find its mask and transforms from another pipeline.

    Args:
        scans: The discovered scans, which may include one image in several spaces.
        settings: The options that give the derivatives directories and the template.

    Returns:
        The selected scans, with `prior` and `source_sessions` set.
    """
    directories = _drop_foreign_directories(list_derivatives_directories(settings))
    updated_scans = []
    unmatched_stems = []
    for scan in _select_one_space_per_scan(scans):
        prior = _get_template_alignment(scan)
        if scan.modality == T1W.suffix and not scan.template_space:
            priors = (
                _find_fmriprep_alignment(scan, directory, settings.template)
                or _find_clinica_alignment(scan, directory)
                for directory in directories
            )
            if (prior := next(filter(None, priors), None)) is None and directories:
                unmatched_stems.append(scan.stem)
        updated_scans.append(
            replace(scan, prior=prior, source_sessions=_find_source_sessions(scan))
        )
    if unmatched_stems:
        logger.warning(
            "The derivatives hold no brain mask and transform to MNI space for these scans, so "
            "bids_xai finds its own: %s.",
            ", ".join(unmatched_stems),
        )
    return updated_scans


def _select_one_space_per_scan(scans: list[Scan]) -> list[Scan]:
    """Keep each scan's native-space image if there is one, else the preferred template space."""

    def get_preference_key(scan: Scan) -> tuple[bool, bool, bool, bool, str]:
        space = scan.template_space or ""
        resolution = (scan.get_entity("res") or "").lstrip("0")
        is_cropped = scan.get_entity("desc") == "Crop"
        return bool(space), space != DEFAULT_SPACE, "MNI152" not in space, is_cropped, resolution

    preferred_scans: dict[tuple[Path, str], Scan] = {}
    for scan in sorted(scans, key=get_preference_key):
        preferred_scans.setdefault((scan.path.parent, scan.stem), scan)
    native_keys = {key for key, scan in preferred_scans.items() if not scan.get_entity("space")}

    def is_selected(scan: Scan) -> bool:
        key = scan.path.parent, scan.stem
        if key in native_keys:
            return not scan.get_entity("space")
        return not scan.template_space or scan is preferred_scans[key]

    return list(filter(is_selected, scans))


def _get_template_alignment(scan: Scan) -> PriorAlignment | None:
    if not (space := scan.template_space or "").startswith("MNI152"):
        return None
    return PriorAlignment(CLINICA if scan.path.parent.name == CAPS_DIRECTORY else IN_MNI, space)


def _find_clinica_alignment(scan: Scan, directory: Path) -> PriorAlignment | None:
    caps_directory = (directory / scan.directory).with_name(CAPS_DIRECTORY)
    # Older releases keep the suffix within the name.
    for prefix in (scan.stem, f"{scan.stem}_{scan.modality}"):
        if (
            path := caps_directory / f"{prefix}_space-{CLINICA_SPACE}_res-1x1x1_affine.mat"
        ).exists():
            return PriorAlignment(CLINICA, CLINICA_SPACE, path)
    return None


def _find_fmriprep_alignment(
    scan: Scan, directory: Path, template: str | None
) -> PriorAlignment | None:
    """Return the mask and transforms of `scan` in `directory`, or None if there are none.

    sMRIPrep merges a participant's scans into one reference, which it masks and registers.
    """
    files = list(find_reusable_files(directory / scan.participant_id))
    # If the pipeline's output is the input dataset, the scan is the reference.
    reference_transforms = [] if directory == scan.root else _find_reference_transforms(scan, files)
    masks = [path for path in files if MASK_SUFFIX in path.name and "_space-" not in path.name]
    for mask in sorted(masks, key=lambda path: -len(path.name)):
        mask_stem = mask.name.split(MASK_SUFFIX)[0]
        if (
            not reference_transforms
            and mask_stem != scan.stem
            and _is_reference_of_other_scans(mask_stem, files)
        ):
            continue
        if not _is_mask_of_scan(
            scan,
            mask,
            mask_stem,
            is_merged=bool(reference_transforms),
            is_input_dataset=directory == scan.root,
        ):
            continue
        transforms = {
            match[1]: path
            for path in files
            if path.parent == mask.parent
            and (match := TO_TEMPLATE_PATTERN.fullmatch(path.name.removeprefix(mask_stem)))
        }
        for space in (template, DEFAULT_SPACE, *transforms):
            if space and space in transforms:
                return PriorAlignment(
                    FMRIPREP, space, transforms[space], mask, *reference_transforms[:1]
                )
    return None


def _find_reference_transforms(scan: Scan, paths: list[Path]) -> list[Path]:
    """Return those of `paths` that map `scan` to the reference, the most specific name first."""
    stems = {
        path: path.name.removesuffix(TO_REFERENCE_SUFFIX)
        for path in paths
        if path.name.endswith(TO_REFERENCE_SUFFIX)
    }
    matches = [path for path, stem in stems.items() if _is_stem_of(stem, scan)]
    return sorted(matches, key=lambda path: (stems[path] != scan.stem, -len(path.name)))


def _is_reference_of_other_scans(stem: str, paths: list[Path]) -> bool:
    """Return whether one of `paths` maps a raw scan into the reference that is named `stem`."""
    entities = _parse_entities(stem).items()
    names = (path.name for path in paths if path.name.endswith(TO_REFERENCE_SUFFIX))
    return any(entities <= _parse_entities(name).items() for name in names)


def _is_mask_of_scan(
    scan: Scan, mask: Path, mask_stem: str, *, is_merged: bool, is_input_dataset: bool
) -> bool:
    """Return whether `mask` derives from `scan`. QC would not detect a mask from another visit."""
    if is_input_dataset:
        return mask_stem == scan.stem
    if sources := _read_source_stems(get_sidecar_path(mask)):
        is_source = any(_is_stem_of(source, scan) for source in sources)
        return is_source and (is_merged or all(_is_stem_of(source, scan) for source in sources))
    has_entity_subset = _parse_entities(mask_stem).items() <= _parse_entities(scan.stem).items()
    return _is_stem_of(mask_stem, scan) or (is_merged and has_entity_subset)


def _parse_entities(stem: str) -> dict[str, str]:
    """Return the entities of a file name, with indices unpadded: fMRIPrep 20.2 drops the zeros."""
    pairs = (word.split("-", 1) for word in stem.split("_") if "-" in word)
    return {key: label.lstrip("0") if key in INDEX_ENTITIES else label for key, label in pairs}


def _is_stem_of(stem: str, scan: Scan) -> bool:
    """Return whether `stem` is a name that fMRIPrep may give to the derivatives of `scan`."""
    actual = _parse_entities(stem)
    expected = _parse_entities(scan.stem)
    omitted_keys = OMITTED_ENTITIES - actual.keys()
    return actual == {key: label for key, label in expected.items() if key not in omitted_keys}


def _read_source_stems(path: Path) -> list[str]:
    """Return the raw T1w files that the sidecar at `path` lists, without their extensions."""
    with suppress(BadDataError, TypeError):
        metadata = read_json_object(path)
        sources = metadata.get("RawSources") or metadata.get("Sources") or []
        stems = [Path(source).name.split(":")[-1].split(".")[0] for source in sources]
        return [stem for stem in stems if stem.endswith(f"_{T1W.suffix}") and "_desc-" not in stem]
    return []


def _find_source_sessions(scan: Scan) -> tuple[str | None, ...]:
    """Return the session of each raw scan from which sMRIPrep computed the image `scan`."""
    if scan.modality != T1W.suffix or not (scan.is_corrected or scan.template_space):
        return ()
    mask_sidecar = scan.path.with_name(f"{scan.stem}_desc-brain_mask.json")
    stems = _read_source_stems(get_sidecar_path(scan.path)) or _read_source_stems(mask_sidecar)
    if not stems and scan.session_id is None:
        # Without a sidecar, the transforms into the average show which scans it was made from.
        paths = (scan.root / scan.participant_id).glob(
            f"ses-*/{T1W.datatype}/*{TO_REFERENCE_SUFFIX}"
        )
        stems = [path.name for path in sorted(paths)]
    labels = (_parse_entities(stem).get("ses") for stem in stems)
    return tuple(f"ses-{label}" if label else None for label in labels)


def _is_from_smriprep(directory: Path) -> bool:
    names = (name.casefold() for name in read_generator_names(directory))
    return any(name.startswith(("fmriprep", "smriprep")) for name in names)


def _find_foreign_generator(directory: Path) -> str | None:
    """Return the pipeline that wrote `directory`, if sMRIPrep's file names mean nothing there.

    QSIPrep, for one, gives those names to files in ACPC space, not in that of the raw scan.
    """
    names = read_generator_names(directory)
    if is_caps(directory) or _is_from_smriprep(directory):
        return None
    if names:
        return names[0]
    participant_dir = next(directory.glob("sub-*/"), None)
    has_acpc_files = participant_dir and any(participant_dir.glob("**/sub-*-*ACPC_*"))
    return "QSIPrep" if has_acpc_files else None


def _drop_foreign_directories(directories: list[Path]) -> list[Path]:
    usable = []
    for directory in directories:
        if generator := _find_foreign_generator(directory):
            logger.warning(
                "%s is not used as --derivatives: it was generated by %s, whose masks and "
                "transforms may not be in the space of the raw scans. Give the output of fMRIPrep "
                "or sMRIPrep, or a CAPS directory.",
                directory,
                generator,
            )
        else:
            usable.append(directory)
    return usable
