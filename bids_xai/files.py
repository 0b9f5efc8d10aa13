"""Atomic file writes, and digests of files and values."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from bids_xai.errors import BadDataError

PARTIAL_PREFIX = ".partial-"
TEXT_SUFFIXES = (".json", ".tsv", ".txt", ".bval", ".bvec")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path in the directory of `path`, and rename it to `path` on exit.

    The temporary name has the suffix of `path`, because writers select the format by suffix. The
    caller may create a file or a directory there.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path, backup_path = (
        path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}-{path.name}") for _ in range(2)
    )
    try:
        yield temporary_path
        if temporary_path.is_dir() and path.exists():
            path.replace(backup_path)
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)
        remove_path(backup_path)


def remove_partial_files(directory: Path, *, pattern: str = "*") -> None:
    """Remove the temporary files that a killed run left. The caller must hold their lock.

    Args:
        directory: The directory to search.
        pattern: A glob for the part of the name after PARTIAL_PREFIX.
    """
    for path in list(directory.glob(PARTIAL_PREFIX + pattern)):
        remove_path(path)


def remove_path(path: Path) -> None:
    """Remove the file, symlink or directory tree at `path`, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_content(path: Path) -> None:
    """Raise BadDataError if `path` does not exist, as for a DataLad symlink without content."""
    if not path.exists():
        raise BadDataError(
            f"{path}: this is a link without content. In a DataLad dataset, fetch it with "
            f"`datalad get {path}`."
        )


def get_sidecar_path(path: Path) -> Path:
    """Return the path of the JSON sidecar of `path`."""
    return path.with_name(path.name.split(".")[0] + ".json")


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` as strict JSON: an undefined number must be None, not NaN."""
    write_text(path, json.dumps(to_builtins(content), indent=2, allow_nan=False) + "\n")


def to_builtins(content: Any) -> Any:
    """Return `content` with records, paths and NumPy scalars converted to JSON types."""
    return msgspec.to_builtins(
        content, enc_hook=lambda value: str(value) if isinstance(value, Path) else value.item()
    )


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file at `path`."""
    return json.loads(path.read_bytes())


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, cached until its size or timestamps change."""
    return _compute_cached_digest(path, get_file_state(path))


def try_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of the file at `path`, or None if it is missing or unreadable."""
    try:
        return compute_file_digest(path)
    except OSError:
        return None


def read_valid_text(path: Path) -> str | None:
    """Return the text at `path`, or None if the file is missing, not UTF-8, or has NUL bytes."""
    try:
        text = path.read_text(encoding="utf-8")
    except (FileNotFoundError, UnicodeDecodeError):
        return None
    return None if "\0" in text else text


def is_intact(path: Path, expected_size: int | None = None) -> bool:
    """Check a file that this package wrote.

    Args:
        path: The file.
        expected_size: Its recorded size in bytes, if there is one.

    Returns:
        Whether it exists and has that size, a text file decodes, and a JSON file parses.
    """
    if not path.exists() or expected_size not in (None, path.stat().st_size):
        return False
    if path.suffix not in (*TEXT_SUFFIXES, ".html"):
        return True
    if not (text := read_valid_text(path)):
        return False
    if path.suffix != ".json":
        return True
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def get_file_state(path: Path) -> tuple[int, int, int]:
    """Return the size, mtime and ctime of `path`. One of them changes if the content does."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@lru_cache(maxsize=2**17)
def _compute_cached_digest(path: Path, state: tuple[int, int, int]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(*values: Any) -> str:
    """Return the SHA-256 of the JSON encoding of `values`, which are builtins or records."""
    return hashlib.sha256(json.dumps(to_builtins(values), sort_keys=True).encode()).hexdigest()
