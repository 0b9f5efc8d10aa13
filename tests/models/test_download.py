"""Downloading public files, from a server on loopback."""

import errno
import hashlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bids_xai.cli.main import main
from bids_xai.core import downloads
from bids_xai.errors import DownloadFailedError, DownloadUnavailableError, NoInputError
from bids_xai.models import public_files
from bids_xai.models.healthy_heads import OPTIONAL_GROUPS
from bids_xai.models.public_files import PublicFiles
from bids_xai.models.published import PUBLIC_FILES
from bids_xai.workflows import fetch

CONTENT = {"fold/a.pth": b"weights" * 1000, "b.pth": b"more", "LICENSE": b"MIT"}
CHECKSUMS = {name: hashlib.sha256(content).hexdigest() for name, content in CONTENT.items()}


@pytest.fixture
def server():
    """Serves `content`, never responds for a value of None, and logs requests in `requests`.

    `failures` lists the first responses for b.pth: (status, Retry-After), "stall" or "truncate".
    """
    stop = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.requests.append(name := self.path[1:])
            if (body := http_server.content[name]) is None:
                stop.wait()
                return
            failure = (
                http_server.failures.pop(0) if name == "b.pth" and http_server.failures else None
            )
            if isinstance(failure, tuple):
                status, retry_after = failure
                self.send_response(status)
                if retry_after:
                    self.send_header("Retry-After", retry_after)
                self.end_headers()
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:1] if failure else body)
            if failure == "stall":
                stop.wait()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.content = dict(CONTENT)
        http_server.requests = []
        http_server.failures = []
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        stop.set()
        http_server.shutdown()


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """The seconds of each back-off, which is recorded and not slept."""
    recorded = []
    monkeypatch.setattr(downloads, "sleep", recorded.append)
    return recorded


@pytest.fixture
def closed_url():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}/"


@pytest.fixture
def files(server, tmp_path, monkeypatch):
    monkeypatch.setenv("BIDS_XAI_HOME", str(tmp_path / "home"))
    url = f"http://127.0.0.1:{server.server_port}/"
    checksums = dict(CHECKSUMS)
    licence = url + "LICENSE", checksums.pop("LICENSE")
    return PublicFiles(
        title="toys", name="toy", url=url, checksums=checksums, credit="By us.", licence=licence
    )


def read_stored_files(files):
    paths = (path for path in files.directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(files.directory)): path.read_bytes() for path in paths}


def test_concurrent_jobs_download_each_file_once_with_default_permissions(files, server, capsys):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(PublicFiles.fetch_files, [files] * 4)) == {files.directory}
    assert sorted(server.requests) == sorted(CONTENT)
    assert read_stored_files(files) == CONTENT | {"CREDIT": b"By us.\n"}
    assert (files.directory / "b.pth").stat().st_mode == (files.directory / "CREDIT").stat().st_mode
    assert "%|" in capsys.readouterr().err  # the progress bar


def test_complete_directory_skips_download(files, server, monkeypatch):
    files.fetch_files()
    monkeypatch.setattr(public_files, "_download", None)
    assert files.fetch_files() == files.directory


def test_damaged_file_is_replaced_or_rejected(files, server):
    (files.fetch_files() / "b.pth").write_bytes(b"mo")
    assert (files.fetch_files() / "b.pth").read_bytes() == b"more"
    (files.directory / "b.pth").write_bytes(b"mo")
    server.content["b.pth"] = b"something else"
    with pytest.raises(DownloadFailedError, match=r"b\.pth is damaged.*SHA256.*bids_xai --fetch"):
        files.fetch_files()
    assert set(read_stored_files(files)) == {*CONTENT, "CREDIT"}


def test_download_times_out_on_unresponsive_server(files, server, monkeypatch):
    monkeypatch.setattr(downloads, "READ_TIMEOUT_S", 0.2)
    server.content["b.pth"] = None
    with pytest.raises(DownloadFailedError, match=r"b\.pth is missing.*timed out"):
        files.fetch_files()


@pytest.mark.parametrize(
    ("failures", "expected_delays"),
    [
        ([(429, "17")], [17]),
        ([(503, None), (500, None), (429, "invalid")], [1, 2, 4]),
        (["truncate"], [1]),
        (["stall"], [1]),
    ],
)
def test_transient_error_is_retried(files, server, delays, monkeypatch, failures, expected_delays):
    if "stall" in failures:
        monkeypatch.setattr(downloads, "READ_TIMEOUT_S", 2)
    server.failures = list(failures)
    files.fetch_files()
    assert read_stored_files(files) == CONTENT | {"CREDIT": b"By us.\n"}
    assert delays == expected_delays
    assert server.requests.count("fold/a.pth") == 1


def test_retry_after_may_be_a_date(files, server, delays):
    server.failures = [(503, formatdate(time.time() + 100, usegmt=True))]
    files.fetch_files()
    assert len(delays) == 1
    assert max(downloads.RETRY_DELAYS_S) < delays[0] <= 100


@pytest.mark.parametrize(
    ("failure", "message", "expected_delays"),
    [
        ((429, None), "429", [1, 2, 4, 8]),
        ((404, None), "404", []),
        ((429, "3600"), "Retry-After is 3600 s", []),
    ],
)
def test_persistent_error_fails_download(files, server, delays, failure, message, expected_delays):
    server.failures = [failure] * 10
    with pytest.raises(DownloadFailedError, match=rf"b\.pth is missing.*{message}") as raised:
        files.fetch_files()
    assert not isinstance(raised.value, NoInputError)
    assert delays == expected_delays


def test_missing_network_is_reported_without_retries(files, closed_url, delays):
    with pytest.raises(DownloadUnavailableError, match=r"could not start.*bids_xai --fetch"):
        replace(files, url=closed_url, licence=None).fetch_files()
    assert delays == []


def test_network_loss_after_first_file_fails_download(files, closed_url, delays):
    with pytest.raises(DownloadFailedError):
        replace(files, url=closed_url).fetch_files()
    assert delays == [1, 2, 4, 8]


@pytest.fixture
def registered_files(files, monkeypatch):
    monkeypatch.setattr(fetch, "PUBLIC_FILES", [files])
    monkeypatch.setattr(fetch, "fetch_templates", lambda: None)
    monkeypatch.setattr(fetch, "fill_reference_cache", lambda *_: None)
    return files


def test_fetch_fails_if_licence_download_fails(registered_files, server, capsys):
    (registered_files.fetch_files() / "LICENSE").unlink()
    server.content["LICENSE"] = b"an error page"
    assert main(["--fetch"]) == 66
    assert "LICENSE is missing" in capsys.readouterr().err


def test_fetch_accepts_complete_read_only_directory(registered_files, server, monkeypatch):
    def raise_read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    (registered_files.fetch_files() / "CREDIT").unlink()
    server.requests.clear()
    # Permission bits do not restrict root, so each write is mocked.
    monkeypatch.setattr("filelock.FileLock", raise_read_only)
    monkeypatch.setattr(PublicFiles, "write_credit", raise_read_only)
    assert main(["--fetch"]) == 0
    assert server.requests == []


def test_uncreatable_directory_error_names_home_variable(files):
    os.close(os.open(files.directory.parent, os.O_CREAT))
    with pytest.raises(DownloadUnavailableError, match="set BIDS_XAI_HOME"):
        files.fetch_files()


def test_fetch_downloads_all_files_and_templates(files, monkeypatch, capsys):
    fetched = []
    monkeypatch.setattr(fetch, "PUBLIC_FILES", [files, replace(files, name="other")])
    monkeypatch.setattr(fetch, "fetch_templates", lambda: fetched.append("templates"))
    monkeypatch.setattr(fetch, "fill_reference_cache", lambda *_: fetched.append("references"))
    assert main(["--fetch"]) == 0
    assert fetched == ["templates", "references"]
    assert (files.directory.with_name("other") / "LICENSE").exists()
    assert f"export BIDS_XAI_HOME={files.directory.parent}" in capsys.readouterr().out


def test_fetch_without_network_names_missing_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BIDS_XAI_HOME", str(tmp_path))
    assert main(["--fetch"]) == 66
    assert "the weights of qiu2022" in capsys.readouterr().err


def test_checksums_match_published_files(data):
    missing_names = {name for files in PUBLIC_FILES for name in files.list_missing()}
    assert missing_names <= {head.file_name for group in OPTIONAL_GROUPS for head in group.heads}
