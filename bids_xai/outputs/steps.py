"""Cache invalidation for the steps of a run.

A step's cache key is a digest of its revision, its options, the keys of its upstream steps, and the
content of every other file that it reads. A step is up to date if its record has that key and all
its outputs exist with their recorded sizes. A step deletes its record first and writes it last, so
an interrupted step is never considered up to date.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from bids_xai.files import compute_digest, compute_file_digest
from bids_xai.outputs.storage import CacheRecord, read_record, write_record

REVISIONS = {
    "align": 1,
    "check": 3,
    "input": 1,
    "tensor": 1,
    "segment": 2,
    "volumes": 1,
    "repair": 1,
    "predict": 1,
    "explain": 3,
    "field-of-view": 1,
    "evaluate": 3,
    "page": 5,
    "run": 1,
}
"""Increment a step's revision when its outputs change, to rerun it and all downstream steps."""


def compute_step_key(
    name: str,
    *options: object,
    upstream_keys: Iterable[str] = (),
    input_paths: Iterable[Path] = (),
    revision: int | None = None,
) -> str:
    """Compute a step's cache key.

    Args:
        name: The step's name, a key of `REVISIONS`.
        options: The built-in values and records that affect its outputs.
        upstream_keys: The keys of the steps whose outputs it reads.
        input_paths: The other files that it reads.
        revision: The revision of an earlier release; by default `REVISIONS[name]`.

    Returns:
        A SHA-256 hex digest.
    """
    file_digests = [compute_file_digest(path) for path in input_paths]
    return compute_digest(
        name, revision or REVISIONS[name], options, list(upstream_keys), file_digests
    )


@dataclass(frozen=True)
class Step[Record: Struct]:
    """A cached step: the path and type of its record, and its expected cache key."""

    path: Path
    """The path of the step's JSON record."""
    record_type: type[Record]
    key: str

    def read_if_current(self) -> Record | None:
        """Return the record if the step is up to date, else None."""
        cache_record = read_record(self.path, CacheRecord)
        if (
            cache_record
            and cache_record.input_digest == self.key
            and cache_record.has_intact_outputs(self.path.parent)
        ):
            return read_record(self.path, self.record_type)
        return None

    def discard(self, outputs: Iterable[Path] = ()) -> None:
        """Delete the record, then `outputs`: the files of this step and of downstream steps."""
        for path in [self.path, *outputs]:
            path.unlink(missing_ok=True)

    def finish(self, record: Record, outputs: Iterable[Path] = ()) -> Record:
        """Write `record` with the cache key and the sizes of `outputs`, and return it."""
        write_record(self.path, record, key=self.key, outputs=outputs)
        return record
