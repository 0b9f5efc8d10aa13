"""Selection of a run's template, and download of its files if they are not cached."""

import logging
import math
import os
import re
import warnings
import zlib
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import cast
from urllib.parse import quote

from filelock import FileLock
from nibabel import Nifti1Image
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from bids_xai.core.downloads import READ_TIMEOUT_S, Downloader, run_download
from bids_xai.errors import NoInputError, UsageError
from bids_xai.space.template_cache import (
    ATLAS_FILES,
    ATLAS_SPACE,
    DEFAULT_SPACE,
    EMBEDDED_FILE,
    EMBEDDED_SPACE,
    TEMPLATE_FILES,
    find_matching_files,
    get_templateflow_home,
    has_atlas,
)

logger = logging.getLogger(__name__)


def resolve_space(requested: str | None) -> str:
    """Return the space for the `--template` value `requested`, after downloading its files.

    Only the default (None) falls back to the embedded template, and only if no download can start.
    """
    if requested in ("embedded", EMBEDDED_SPACE):
        return EMBEDDED_SPACE
    space = requested or DEFAULT_SPACE
    if not re.fullmatch("MNI152[A-Za-z0-9]+", space):
        raise UsageError(
            f"--template must be 'embedded' or one of TemplateFlow's MNI152 spaces, such as "
            f"{DEFAULT_SPACE}; got {space!r}."
        )
    try:
        _ensure_cached(space, TEMPLATE_FILES)
    except NoInputError as error:
        if requested:
            raise
        logger.warning(
            "%s Using nilearn's %s instead. The output directory keeps that space, and regions "
            "have no names until the atlas is fetched.",
            error,
            EMBEDDED_SPACE,
        )
        return EMBEDDED_SPACE
    if has_atlas(space):
        try:
            _ensure_cached(ATLAS_SPACE, ATLAS_FILES)
        except NoInputError as error:
            logger.warning("%s Regions will not be named.", error)
    return space


def fetch_templates() -> None:
    """Download the default template and the atlas unless they are cached."""
    _ensure_cached(DEFAULT_SPACE, TEMPLATE_FILES)
    _ensure_cached(ATLAS_SPACE, ATLAS_FILES)


def find_template_files(space: str) -> list[Path]:
    """Return the T1w and brain mask paths of `space`. The embedded template has no mask."""
    if space == EMBEDDED_SPACE:
        return [Path(str(distribution("nilearn").locate_file(EMBEDDED_FILE)))]
    if files := find_cached_files(space, TEMPLATE_FILES):
        return files
    raise NoInputError(_format_missing_message(space, "a file is absent, empty or truncated"))


def find_atlas_files(space: str) -> list[Path]:
    """Return the paths of the label image and table, or [] if no atlas for `space` is cached."""
    return find_cached_files(ATLAS_SPACE, ATLAS_FILES) if has_atlas(space) else []


def find_cached_files(space: str, patterns: tuple[str, ...]) -> list[Path]:
    """Return one complete file of `space` for each of `patterns`, or [] if any is missing."""
    files = [path for path in find_matching_files(space, patterns) if _is_complete(path)]
    return files if len(files) == len(patterns) else []


def _is_complete(path: Path) -> bool:
    """Return False if `path` is a placeholder or is truncated, without decompressing it."""
    try:
        if path.suffix != ".gz":
            return path.stat().st_size > 0
        proxy = cast(ArrayProxy, Nifti1Image.from_filename(path).dataobj)
        with path.open("rb") as stream:
            stream.seek(-4, os.SEEK_END)  # gzip ends with the uncompressed size
            uncompressed_size = int.from_bytes(stream.read(), "little")
    except (OSError, EOFError, zlib.error, ImageFileError, HeaderDataError, WrapStructError):
        return False
    return uncompressed_size == proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize


def _ensure_cached(space: str, patterns: tuple[str, ...]) -> None:
    """Download the files that match `patterns` unless they are cached."""
    if find_cached_files(space, patterns):
        return
    run_download(partial(_download_files, space, patterns), partial(_format_missing_message, space))
    if not find_cached_files(space, patterns):
        raise NoInputError(_format_missing_message(space, "TemplateFlow has no such files at 1 mm"))


def _format_missing_message(space: str, cause: str) -> str:
    return (
        f"Template {space} is not in {get_templateflow_home()} ({cause}). Set TEMPLATEFLOW_HOME "
        "to a writable directory and run `bids_xai --fetch` with a network, or to a copy of such a "
        "directory."
    )


def _download_files(space: str, patterns: tuple[str, ...], downloader: Downloader) -> None:
    home = get_templateflow_home()
    if home.parts[:1] == ("~",):
        raise OSError("this user has no home directory")
    home.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        import templateflow  # noqa: PLC0415 (importing it writes to the cache)

    client = templateflow.TemplateFlowClient(home, timeout=READ_TIMEOUT_S)
    config = client.cache.config
    downloader.probe_server(config.s3_root)
    client.cache.update(local=True, overwrite=False, silent=True)  # adds missing placeholders
    with FileLock(home / ".bids_xai.lock"):  # jobs of an array share the cache
        for path in find_matching_files(space, patterns):
            if _is_complete(path):
                continue
            url = f"{config.s3_root}/{quote(path.relative_to(home).as_posix())}"
            if config.use_datalad and not path.exists():  # an annexed file without content
                entities = client.cache.layout.get_file(str(path)).get_entities(metadata=False)
                query = {"desc": None, "atlas": None, **entities}
                downloader.call_with_retries(url, partial(client.get, **query))
            else:
                # The client's own download discards the response headers, and so Retry-After.
                downloader.download_file(url, path)
            if not _is_complete(path):
                raise ValueError(f"{url} returned an empty or invalid file")
