"""A scan's metadata and site, from the JSON sidecars that it inherits."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bids_xai.dataset.description import read_json_object
from bids_xai.dataset.scans import Scan
from bids_xai.errors import BadDataError

logger = logging.getLogger(__name__)

SITE_KEYS = ("InstitutionName", "Manufacturer", "ManufacturersModelName")
GAUSS_PER_TESLA = 10_000


class Sites:
    """Derives site names from sidecars. Names that differ only in case are merged."""

    def __init__(self) -> None:
        self.sidecars = Sidecars((*SITE_KEYS, "MagneticFieldStrength"))
        self.canonical_names: dict[str, str] = {}

    def get_site(self, scan: Scan) -> str | None:
        """Return the site of `scan`, such as "Guy's Hospital, Philips, Intera, 1.5 T", or None."""
        metadata = self.sidecars.get_metadata(scan)
        while self.sidecars.errors:
            logger.warning("%s It is not used to determine the site.", self.sidecars.errors.pop())
        parts = [
            " ".join(str(metadata.get(name) or "").replace("_", " ").split()) for name in SITE_KEYS
        ]
        name = ", ".join(filter(None, [*parts, _format_field_strength(metadata)]))
        return self.canonical_names.setdefault(name.casefold(), name) or None


def _format_field_strength(metadata: dict[str, Any]) -> str:
    """Round to 0.5 T: one scanner may report 2.89 or 3, and old scanners report gauss."""
    try:
        tesla = float(str(metadata["MagneticFieldStrength"]).rstrip("Tt "))
        return f"{round(2 * (tesla / GAUSS_PER_TESLA if tesla > 100 else tesla)) / 2:g} T"
    except (KeyError, ValueError, OverflowError):
        return ""


class Sidecars:
    """Caches each directory listing and sidecar, keeping only `keys`. pybids indexes every key."""

    def __init__(self, keys: Collection[str]) -> None:
        self.keys = keys
        self.paths_by_directory: dict[tuple[Path, str], list[Path]] = {}
        self.contents: dict[Path, dict[str, Any]] = {}
        self.errors: list[str] = []

    def get_metadata(self, scan: Scan) -> dict[str, Any]:
        """Return the sidecars of `scan`, merged from the root down (BIDS inheritance)."""
        scan_entities = set(scan.path.name.split(".")[0].split("_"))
        metadata = dict[str, Any]()
        for parent in reversed(Path(scan.name).parents):
            key = scan.root / parent, scan.modality
            if key not in self.paths_by_directory:
                paths = key[0].glob(f"*{scan.modality}.json")
                self.paths_by_directory[key] = sorted(paths, key=lambda path: path.name.count("_"))
            for path in self.paths_by_directory[key]:
                if set(path.stem.split("_")) <= scan_entities:
                    metadata |= self._read_sidecar(path)
        return metadata

    def _read_sidecar(self, path: Path) -> dict[str, Any]:
        if path not in self.contents:
            try:
                content = read_json_object(path)
            except BadDataError as error:
                self.errors.append(str(error))
                content = {}
            self.contents[path] = {key: content[key] for key in self.keys if key in content}
        return self.contents[path]
