"""Read JSON records in any released format, and write them in the current format."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from bids_xai.core.task import Task, decode_task
from bids_xai.errors import BadDataError, UsageError
from bids_xai.files import get_sidecar_path, is_intact, read_json, to_builtins, write_json
from bids_xai.models.card import upgrade_card
from bids_xai.outputs.records import Evaluation

FORMAT_VERSION = 2


class CacheRecord(Struct, frozen=True, kw_only=True, rename="pascal"):
    """The cache fields that a step adds to its JSON record."""

    format_version: int
    input_digest: str | None
    """The step's cache key; None if the step must be rerun."""
    outputs: dict[str, int]
    """The size in bytes of each file that the step wrote."""

    def has_intact_outputs(self, directory: Path) -> bool:
        """Return whether every output is intact in `directory`, with its recorded size."""
        return all(is_intact(directory / name, size) for name, size in self.outputs.items())


def read_record[Record: Struct](path: Path, record_type: type[Record]) -> Record | None:
    """Read a JSON record.

    Args:
        path: The JSON file.
        record_type: The type to validate and convert it to.

    Returns:
        The record, or None if the file is missing or is not a valid `record_type`.

    Raises:
        BadDataError: If the file's format version is newer than `FORMAT_VERSION`.
    """
    try:
        content = read_json(path)
        version = content.get("FormatVersion", FORMAT_VERSION)
    except (FileNotFoundError, ValueError, AttributeError, RecursionError):
        return None
    if not isinstance(version, int) or version < 1:
        return None
    if version > FORMAT_VERSION:
        raise BadDataError(
            f"{path} has format {version}, and this bids_xai knows formats up to {FORMAT_VERSION}. "
            "Upgrade bids_xai, or use another output directory."
        )
    try:
        if version == 1 and record_type is Evaluation:
            content = _upgrade_evaluation(content)
        if "task" in record_type.__struct_fields__:
            content = _rename_keys(content, decode_task(Task, content.get("Task", {})).input_names)
        return msgspec.convert(content, record_type, dec_hook=decode_task)
    except (msgspec.ValidationError, KeyError, TypeError, UsageError):
        return None


def find_corrupt_records(paths: Iterable[Path]) -> list[Path]:
    """Find the records that cannot be trusted.

    Args:
        paths: Files in the output directory. Only JSON files are examined.

    Returns:
        Those that do not parse, or that list a corrupt output or a missing table. A missing image
        does not count, since users delete large files to save space.
    """
    return [path for path in paths if path.suffix == ".json" and _is_corrupt_record(path)]


def _is_corrupt_record(path: Path) -> bool:
    if not is_intact(path):
        return True
    cache_record = read_record(path, CacheRecord)
    sizes = (
        {path.with_name(name): size for name, size in cache_record.outputs.items()}
        if cache_record
        else {}
    )
    return any(
        not is_intact(output, size)
        for output, size in sizes.items()
        if output.suffix == ".tsv" or output.exists()
    )


def write_record(
    path: Path, record: Struct, *, key: str | None, outputs: Iterable[Path] = ()
) -> None:
    """Write a step's JSON record.

    Args:
        path: The JSON file.
        record: The content.
        key: The step's cache key; None if the step must be rerun.
        outputs: The files that the step wrote. Their sizes and their sidecars' sizes are recorded.
    """
    files = {
        file for output in outputs for file in (output, get_sidecar_path(output)) if file.exists()
    }
    sizes = {file.name: file.stat().st_size for file in sorted(files - {path})}
    cache_record = CacheRecord(format_version=FORMAT_VERSION, input_digest=key, outputs=sizes)
    content = to_builtins(record)
    if task := getattr(record, "task", None):
        content = _rename_keys(content, task.output_names)
    if "_res-source_" in path.name:  # BIDS requires this key wherever a file name has `res-`.
        content["Resolution"] = "The voxel grid of the source image."
    write_json(path, content | to_builtins(cache_record))


def _rename_keys(content: Any, names: dict[str, str]) -> Any:
    """Return `content` with its keys replaced recursively according to `names`."""
    if not isinstance(content, dict):
        return content
    return {names.get(key, key): _rename_keys(value, names) for key, value in content.items()}


def _upgrade_evaluation(content: dict[str, Any]) -> dict[str, Any]:
    return content | {
        "model": upgrade_card(content["model"]),
        "preprocessing": content["model"]["preprocessing"],
        "model_in_output": not content["external"],
    }
