"""Grouping image files into acquisitions, and marking those that must be skipped."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.wrapstruct import WrapStructError

from bids_xai.core.input_spec import B0_THRESHOLD
from bids_xai.core.modality import MODALITIES
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.sidecars import Sidecars
from bids_xai.dataset.tables import simplify_text

CONTRAST_KEYS = ("ContrastBolusIngredient", "ContrastBolusAgent")
NO_CONTRAST = re.compile(
    r"|n|0|na|nil|off|false|native|plain|unenhanced|(no|non|none|pre|without|wo)"
    r"(contrast|con|ce|gd|gad\w*|agent|enhanced)?"
)
CONTRAST_IN_ACQ = re.compile(r"(post|with)?(gd|gad|gado|gadolinium)|(post|with)contrast")
DERIVED_MAP_TYPES = {"ADC", "EADC", "EXP", "TRACE", "TRACEW", "ISOTROPIC", "FA", "COLFA", "TENSOR"}
"""Values of a derived image's ImageType that mean a parameter map."""
MAX_SHORT_SERIES_VOLUMES = 6
MAX_SHORT_SERIES_FRACTION = 0.75
SHELL_TOLERANCE = 0.1
HEADER_ERRORS = (
    *(OSError, EOFError, ValueError, zlib.error),
    *(ImageFileError, HeaderDataError, WrapStructError),
)


class HeaderGrid(NamedTuple):
    shape: tuple[int, ...]
    affine: np.ndarray


def read_header_grid(path: Path) -> HeaderGrid | None:
    """Return the shape and affine of the image at `path`, or None if its header is unreadable."""
    try:
        image = nib.load(path)
    except HEADER_ERRORS:
        return None
    return HeaderGrid(image.shape, image.affine) if isinstance(image, SpatialImage) else None


def group_acquisitions(scans: list[Scan]) -> list[Scan]:
    """Return `scans` sorted by name, with multipart series joined and `skip_reason` set."""
    sidecars = Sidecars((*CONTRAST_KEYS, "MultipartID", "PhaseEncodingDirection", "ImageType"))
    acquisitions = []
    for session_scans in _group_scans(scans, lambda scan: (scan.path.parent, scan.modality)):
        if MODALITIES[session_scans[0].modality].is_series:
            session_scans = _skip_derived_maps(_skip_chunks(session_scans), sidecars)
            acquisitions += _skip_short_series(_join_parts(session_scans, sidecars), sidecars)
        else:
            session_scans = [_skip_contrast(scan, sidecars) for scan in session_scans]
            acquisitions += _skip_later_echoes(_skip_chunks(session_scans))
    return sorted(acquisitions, key=lambda scan: scan.name)


def _group_scans(scans: Iterable[Scan], key: Callable[[Scan], Hashable]) -> list[list[Scan]]:
    groups = defaultdict(list)
    for scan in scans:
        groups[key(scan)].append(scan)
    return list(groups.values())


def _strip_entity(entity: str, scan: Scan) -> str:
    return re.sub(rf"_({entity}-[^_]+|part-mag)", "", scan.stem)


def _mark_skipped(scan: Scan, reason: str) -> Scan:
    return replace(scan, skip_reason=scan.skip_reason or reason)


def _skip_contrast(scan: Scan, sidecars: Sidecars) -> Scan:
    metadata = sidecars.get_metadata(scan)
    contrast_values = {
        f"{key} in its sidecar": str(metadata.get(key) or "") for key in CONTRAST_KEYS
    }
    # A label such as ce-none takes precedence over a session-level sidecar.
    if label := scan.get_entity("ce"):
        contrast_values = {f"ce-{label}": label}
    evidence = [
        source
        for source, text in contrast_values.items()
        if not NO_CONTRAST.fullmatch(simplify_text(text))
    ]
    if CONTRAST_IN_ACQ.fullmatch((scan.get_entity("acq") or "").casefold()):
        evidence.append(f"acq-{scan.get_entity('acq')}")
    if not evidence:
        return scan
    return _mark_skipped(
        scan,
        f"It was acquired with a contrast agent ({evidence[0]}), whose bright vessels mislead the "
        "networks. Use the scan from before the injection.",
    )


def _skip_chunks(scans: list[Scan]) -> list[Scan]:
    reason = (
        "It is one of several chunks, each with a part of the field of view. Stitch them into one "
        "image without chunk- in its name."
    )
    return [
        _mark_skipped(scan, reason) if len(group) > 1 and scan.get_entity("chunk") else scan
        for group in _group_scans(scans, lambda scan: _strip_entity("chunk", scan))
        for scan in group
    ]


def _skip_later_echoes(scans: list[Scan]) -> list[Scan]:
    """Keep the image that combines the echoes, or else the first echo, which has most signal."""

    def get_acquisition_key(scan: Scan) -> str:
        return re.sub("_rec-rms", "", _strip_entity("echo", scan), flags=re.IGNORECASE)

    marked_scans = []
    for group in _group_scans(scans, get_acquisition_key):
        primary_scan = min(group, key=lambda scan: (scan.get_entity("echo") or "").zfill(9))
        reason = f"It is an echo of the acquisition for which {primary_scan.path.name} stands."
        marked_scans += [
            _mark_skipped(scan, reason)
            if scan.get_entity("echo") and scan is not primary_scan
            else scan
            for scan in group
        ]
    return marked_scans


def _skip_derived_maps(scans: list[Scan], sidecars: Sidecars) -> list[Scan]:
    """Skip the maps that a scanner saves beside a series, such as ADC, trace and FA."""
    if len(scans) == 1:
        return scans
    causes = [_detect_derived_map(scan, sidecars) for scan in scans]
    if all(causes):  # The series itself is missing, which preprocessing reports as an error.
        return scans
    reason = "It is not a diffusion series but a single volume or a scanner's derived map ({})."
    return [
        _mark_skipped(scan, reason.format(cause)) if cause else scan
        for scan, cause in zip(scans, causes, strict=True)
    ]


def _detect_derived_map(scan: Scan, sidecars: Sidecars) -> str | None:
    """Return the evidence that `scan` is no series, or None."""
    metadata = sidecars.get_metadata(scan)
    image_types = set(re.findall(r"[A-Z]+", str(metadata.get("ImageType", "")).upper()))
    if "DERIVED" in image_types and (map_types := image_types & DERIVED_MAP_TYPES):
        return f"ImageType has {min(map_types)}"
    if metadata.get("MultipartID") and None not in scan.companions:
        return None
    if (grid := read_header_grid(scan.path)) is None:
        return None
    volume_count = math.prod(grid.shape[3:])
    if volume_count == 1:
        return "the image is 3D"
    # A color FA map has three volumes, and a trace image one for each b-value.
    labels = {(scan.get_entity(key) or "").upper() for key in ("acq", "rec")}
    if volume_count <= MAX_SHORT_SERIES_VOLUMES and (map_types := labels & DERIVED_MAP_TYPES):
        return f"its name has {min(map_types)}"
    return None


def _get_phase_encoding(scan: Scan, sidecars: Sidecars) -> str:
    return str(sidecars.get_metadata(scan).get("PhaseEncodingDirection") or scan.get_entity("dir"))


def _join_parts(scans: list[Scan], sidecars: Sidecars) -> list[Scan]:
    """Join the scans that have the same MultipartID and phase encoding.

    Opposite phase encodings are not joined: their distortions differ, and are not corrected.
    """

    def get_series_key(scan: Scan) -> Hashable:
        multipart_id = None if scan.skip_reason else sidecars.get_metadata(scan).get("MultipartID")
        return (
            (str(multipart_id), _get_phase_encoding(scan, sidecars)) if multipart_id else scan.name
        )

    if len(scans) == 1:
        return scans
    return [
        replace(first_part, parts=tuple(other_parts))
        for first_part, *other_parts in _group_scans(scans, get_series_key)
    ]


def _skip_short_series(scans: list[Scan], sidecars: Sidecars) -> list[Scan]:
    """Skip short series, such as reverse phase-encoded volumes for distortion correction."""
    if len(scans) == 1:
        return scans
    bvals_by_name = {scan.name: _read_weighted_bvals(scan) for scan in scans}
    longest_scan = max(scans, key=lambda scan: len(bvals_by_name[scan.name]))
    longest_bvals = bvals_by_name[longest_scan.name]

    def is_short(scan: Scan) -> bool:
        scan_bvals = bvals_by_name[scan.name]
        if not 0 < len(scan_bvals) <= MAX_SHORT_SERIES_FRACTION * len(longest_bvals):
            return False
        is_reversed = _get_phase_encoding(scan, sidecars) != _get_phase_encoding(
            longest_scan, sidecars
        )
        has_no_new_shell = all(
            any(abs(bval - shell) <= SHELL_TOLERANCE * shell for shell in longest_bvals)
            for bval in set(scan_bvals)
        )
        return len(scan_bvals) <= MAX_SHORT_SERIES_VOLUMES or (is_reversed and has_no_new_shell)

    def format_reason(scan: Scan) -> str:
        return (
            f"It is a short series beside {longest_scan.path.name} "
            f"({len(bvals_by_name[scan.name])} weighted volumes against {len(longest_bvals)}). "
            "To use it, select it alone with --bids-filter-file."
        )

    return [_mark_skipped(scan, format_reason(scan)) if is_short(scan) else scan for scan in scans]


def _read_weighted_bvals(scan: Scan) -> list[float]:
    """Return the b-values above B0_THRESHOLD; [] on a read error, which preprocessing reports."""
    with suppress(OSError, ValueError):
        texts = (
            path.read_text("utf-8-sig") for path in scan.list_files() if path.suffix == ".bval"
        )
        tokens = " ".join(texts).replace(",", " ").split()
        return [bval for bval in map(float, tokens) if bval > B0_THRESHOLD]
    return []
