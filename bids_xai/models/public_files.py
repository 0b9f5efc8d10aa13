"""Public files that are downloaded once and cached, such as the weights of a network."""

import logging
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_dir

from bids_xai.files import compute_file_digest, write_text

if TYPE_CHECKING:
    from bids_xai.core.downloads import Downloader

logger = logging.getLogger(__name__)

HOME_VARIABLE = "BIDS_XAI_HOME"
CACHE_VARIABLE = "BIDS_XAI_CACHE"
"""Overrides the directory of the preprocessed healthy references."""
LICENCE_FILE = "LICENSE"
CREDIT_FILE = "CREDIT"


def get_home_directory() -> Path:
    """Return the download cache: `BIDS_XAI_HOME`, or by default the user's cache directory."""
    return Path(os.environ.get(HOME_VARIABLE) or user_cache_dir("bids_xai")).expanduser()


@dataclass(frozen=True, kw_only=True, eq=False)
class PublicFiles:
    """A subdirectory of `BIDS_XAI_HOME`, with the source URL and checksums of its files."""

    title: str
    name: str
    url: str
    """The URL of the source directory, at a pinned commit."""
    checksums: Mapping[str, str]
    """SHA-256, by path relative to the directory."""
    credit: str
    """The attribution: the authors and the licence of the files."""
    licence: tuple[str, str] | None = None
    """The URL and SHA-256 of the licence's text, where the source has one."""

    @property
    def directory(self) -> Path:
        return get_home_directory() / self.name

    def list_missing(self) -> list[str]:
        """Return the names of the files that are absent or have a wrong checksum."""
        return [
            name for name, sha256 in self.checksums.items() if not self._has_checksum(name, sha256)
        ]

    def is_licence_missing(self) -> bool:
        """Return whether the source has a licence file that is absent or damaged here."""
        return self.licence is not None and not self._has_checksum(LICENCE_FILE, self.licence[1])

    def _has_checksum(self, name: str, sha256: str) -> bool:
        with suppress(OSError):
            return compute_file_digest(self.directory / name) == sha256
        return False

    def is_read_only(self) -> bool:
        """Return whether the directory exists without write permission, even for root."""
        with suppress(OSError):
            return not self.directory.stat().st_mode & stat.S_IWUSR
        return False

    def write_credit(self) -> None:
        write_text(self.directory / CREDIT_FILE, self.credit + "\n")

    def fetch_files(self) -> Path:
        """Return the directory with every file verified, after downloading any that are missing.

        Raises:
            DownloadUnavailableError: If there is no network, or the directory is not writable.
            DownloadFailedError: If a download began and failed.
        """
        if self.list_missing():
            download_files(self)
        return self.directory

    def fetch_with_licence(self) -> None:
        """Like `fetch_files`, with the licence required. A complete directory may be read-only."""
        if self.list_missing() or self.is_licence_missing():
            download_files(self)
        elif not (self.directory / CREDIT_FILE).exists():
            with suppress(OSError):
                self.write_credit()


def download_files(files: PublicFiles) -> None:
    """Download the licence and the missing or damaged files of `files`.

    Raises:
        DownloadUnavailableError: If there is no network, or the directory is not writable.
        DownloadFailedError: If a download began and failed.
    """
    # requests and pooch are slow to import, and `--help` imports this module.
    from bids_xai.core.downloads import run_download  # noqa: PLC0415

    run_download(partial(_download, files), partial(_format_error, files))


def _download(files: PublicFiles, downloader: "Downloader") -> None:
    from filelock import FileLock  # noqa: PLC0415

    files.directory.mkdir(parents=True, exist_ok=True)
    with FileLock(files.directory / ".lock"):
        # Another job may have downloaded them while this one waited for the lock.
        missing_names = files.list_missing()
        if missing_names:
            logger.info("Downloading %s to %s", files.title, files.directory)
        files.write_credit()
        # The licence comes first, so that no download leaves files without it.
        if files.licence and files.is_licence_missing():
            url, sha256 = files.licence
            downloader.download_file(url, files.directory / LICENCE_FILE, sha256)
        for name in missing_names:
            downloader.download_file(
                files.url + name, files.directory / name, files.checksums[name]
            )


def _format_error(files: PublicFiles, cause: str) -> str:
    path = files.directory / (files.list_missing() or [LICENCE_FILE])[0]
    state = "damaged" if path.exists() else "missing"
    return (
        f"Cannot get {files.title}: {path} is {state}, and {cause}. Check the network and that "
        f"the directory is writable, then run again. Or run `{HOME_VARIABLE}=DIR bids_xai --fetch` "
        f"on a machine with a network, copy DIR here, and set {HOME_VARIABLE} to it."
    )


HIPPODEEP_FILE = "hippodeep.pt"
HIPPODEEP_WEIGHTS = PublicFiles(
    title="the weights of hippodeep",
    name="hippodeep",
    url="https://raw.githubusercontent.com/bthyreau/hippodeep_pytorch/"
    "310305fe5a928b1da3e98e7c1384490881690593/torchparams/",
    credit="Weights of hippodeep, Thyreau et al. 2018; MIT licence.",
    checksums={HIPPODEEP_FILE: "38d9340ad960958618fd6235385a9a20f8d7c1840696e6180dac7598847e1846"},
)
HIPPODEEP_FALLBACK = "Until then, the hippocampi come from the atlas: less exact, with no centiles."
