"""HTTP downloads with retries and timeouts. Distinguishes no connection from a failed transfer."""

import logging
import shutil
import threading
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from time import sleep

import pooch
import requests
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

from bids_xai.errors import DownloadFailedError, DownloadUnavailableError
from bids_xai.files import PARTIAL_PREFIX, remove_path, write_atomically

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 30
TOTAL_TIMEOUT_S = 900
RETRY_DELAYS_S = (1, 2, 4, 8)
MAX_RETRY_AFTER_S = 120
RETRYABLE_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Downloader:
    """Makes the requests of one download, and records whether a server was reached."""

    def __init__(self) -> None:
        self.has_connected = False

    def probe_server(self, url: str) -> None:
        """Raise if the server of `url` is unreachable. Any HTTP status counts as a response."""
        timeout = (CONNECT_TIMEOUT_S, READ_TIMEOUT_S)
        self.call_with_retries(url, partial(requests.head, url, timeout=timeout))

    def download_file(self, url: str, path: Path, sha256: str | None = None) -> None:
        """Replace `path` atomically with the content of `url`, verified against `sha256` if given.

        The caller holds a lock on `path`.
        """
        pooch.get_logger().setLevel(logging.WARNING)
        timeout = (CONNECT_TIMEOUT_S, READ_TIMEOUT_S)
        client = pooch.HTTPDownloader(progressbar=True, timeout=timeout)
        temporary_path = path.with_name(PARTIAL_PREFIX + path.name)
        retrieve = partial(
            pooch.retrieve, url, sha256, temporary_path.name, path.parent, downloader=client
        )
        remove_path(temporary_path)  # Without a checksum, pooch would accept an existing file.
        try:
            self.call_with_retries(url, retrieve)
            # Only its owner can read pooch's file. A copy gets the default permissions.
            with write_atomically(path) as copy:
                shutil.copyfile(temporary_path, copy)
        finally:
            remove_path(temporary_path)

    def call_with_retries(self, url: str, request: Callable[[], object]) -> None:
        """Call `request`, which accesses `url` through `requests`, and retry transient errors.

        A connection failure is retried only after an earlier connection has succeeded.
        """
        for backoff_s in (*RETRY_DELAYS_S, None):
            try:
                request()
            except requests.RequestException as error:
                self.has_connected |= not _is_connect_error(error)
                if backoff_s is None or not self.has_connected or not _is_transient(error):
                    raise
                delay_s = max(backoff_s, _parse_retry_after(error))
                if delay_s > MAX_RETRY_AFTER_S:
                    raise TimeoutError(f"{error}; Retry-After is {delay_s:.0f} s") from error
                logger.warning("%s: %s. Retrying in %.0f s.", url, error, delay_s)
                sleep(delay_s)
            except ValueError:  # pooch received the file, and its checksum differs.
                self.has_connected = True
                raise
            else:
                self.has_connected = True
                return


def run_download(
    download: Callable[[Downloader], object], format_error: Callable[[str], str]
) -> None:
    """Run a download for at most `TOTAL_TIMEOUT_S`.

    Args:
        download: Makes all its requests through the `Downloader` that it is passed.
        format_error: Builds the error message from the cause of a failure.

    Raises:
        DownloadUnavailableError: If it failed before any server was reached.
        DownloadFailedError: If it failed after that, or timed out.
    """
    downloader = Downloader()
    errors: list[Exception] = []

    def capture_error() -> None:
        try:
            download(downloader)
        except Exception as error:  # An exception does not propagate out of a thread.
            errors.append(error)

    # A socket timeout does not limit the duration of a slow transfer.
    worker = threading.Thread(target=capture_error, daemon=True)
    worker.start()
    worker.join(TOTAL_TIMEOUT_S)
    if worker.is_alive():
        raise DownloadFailedError(format_error(f"the download took more than {TOTAL_TIMEOUT_S} s"))
    if not errors:
        return
    cause = f"{type(errors[0]).__name__}: {errors[0]}"
    if downloader.has_connected:
        raise DownloadFailedError(format_error(f"the download failed: {cause}"))
    raise DownloadUnavailableError(format_error(f"the download could not start: {cause}"))


def _is_connect_error(error: requests.RequestException) -> bool:
    """requests wraps DNS, TCP, proxy and certificate failures in urllib3's MaxRetryError."""
    return bool(error.args) and isinstance(error.args[0], MaxRetryError)


def _is_transient(error: requests.RequestException) -> bool:
    """Return whether `error` has no HTTP response, or a status that a retry may resolve."""
    if error.response is None:
        return True
    status = error.response.status_code
    return status in RETRYABLE_CLIENT_ERRORS or status >= HTTPStatus.INTERNAL_SERVER_ERROR


def _parse_retry_after(error: requests.RequestException) -> float:
    """Return the seconds in the response's Retry-After header; 0 if it is absent or invalid."""
    if error.response is None:
        return 0
    try:
        return Retry().parse_retry_after(error.response.headers.get("Retry-After", "0"))
    except InvalidHeader:
        return 0
