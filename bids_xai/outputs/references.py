"""references/<model>/: participant-level data, stored separately from the weights.

references.json     the digest of the directory's model, and whether training or evaluation wrote it
cohort.tsv          each scan's participant, digest, fold and split
signatures.npy      an anatomical signature for each row of cohort.tsv, to identify participants
references.tsv      each fold's true negatives and true positives, with their images/
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from bids_xai.errors import BadDataError
from bids_xai.outputs.records import ReferencesInfo
from bids_xai.outputs.storage import CacheRecord, read_record

RECORD = "references.json"


@dataclass(frozen=True)
class ReferenceDirectory:
    """A model's private directory of references, with its cache key as `digest`."""

    directory: Path
    digest: str
    info: ReferencesInfo = field(compare=False)

    def get_table_path(self, name: str) -> Path:
        """Return the path of the table `name`, such as "cohort" or "references"."""
        return self.directory / f"{name}.tsv"

    @property
    def signatures(self) -> Path:
        return self.directory / "signatures.npy"

    def get_image_path(self, name: str) -> Path:
        """Return the path in images/ for the last component of `name`."""
        return self.directory / "images" / Path(name).name


def open_references(directory: Path) -> ReferenceDirectory | None:
    """Open the references in `directory`; return None if they are absent or not readable.

    Raises:
        BadDataError: If the record of a training cohort is corrupt, or a listed file is missing.
    """
    path = directory / RECORD
    if not os.access(path, os.R_OK):
        return None
    cache_record = read_record(path, CacheRecord)
    info = read_record(path, ReferencesInfo)
    if not (cache_record and info) and (directory / "splits.tsv").exists():
        # Ignoring it would report the scores of training participants as if they were unseen.
        raise BadDataError(
            f"{path} is corrupt, so the model's training participants are unknown. Restore it, or "
            f"delete {directory} and train the model again with --overwrite."
        )
    if not (cache_record and cache_record.input_digest and info):
        return None
    if missing_names := [name for name in cache_record.outputs if not (directory / name).exists()]:
        raise BadDataError(
            f"{directory / missing_names[0]} is missing. Copy its whole directory again."
        )
    return ReferenceDirectory(directory, cache_record.input_digest, info)
