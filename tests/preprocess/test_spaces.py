import gzip
import shutil
import ssl
import subprocess
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import nibabel as nib
import numpy as np
import pytest
import requests

from bids_xai.core import downloads
from bids_xai.errors import DownloadFailedError, NoInputError, UsageError
from bids_xai.space import template_source
from bids_xai.space.atlas import load_atlas
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import DEFAULT_SPACE, EMBEDDED_SPACE
from bids_xai.space.template_source import find_atlas_files, resolve_space
from bids_xai.space.templates import load_template, make_network_grid

NOISE = np.random.default_rng(0).random((9, 9, 9), np.float32)
IMAGE = gzip.compress(nib.Nifti1Image(NOISE, np.eye(4)).to_bytes())
HEAD = f"tpl-{DEFAULT_SPACE}/tpl-{DEFAULT_SPACE}_res-01_T1w.nii.gz"
MASK = HEAD.replace("T1w", "desc-brain_mask")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def offline(cache_directory, monkeypatch):
    def raise_network_error(*_):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(template_source, "_download_files", raise_network_error)


@pytest.fixture
def error_statuses():
    """The statuses with which `archive` answers its first GET requests."""
    return []


@pytest.fixture
def archive(cache_directory, monkeypatch, error_statuses):
    """Point TemplateFlow's client at a local server, and yield the requested paths."""
    import templateflow

    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path[1:])
            self.send_response(error_statuses.pop(0) if error_statuses else 200)
            self.send_header("Retry-After", "17")
            self.end_headers()
            self.wfile.write(IMAGE)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    client = partial(templateflow.TemplateFlowClient, s3_root=url, use_datalad=False)
    monkeypatch.setattr(templateflow, "TemplateFlowClient", client)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield requested_paths
    server.shutdown()
    server.server_close()


def populate_cache(cache_directory, head):
    (cache_directory / HEAD).parent.mkdir(parents=True)
    (cache_directory / HEAD).write_bytes(head)
    (cache_directory / MASK).write_bytes(IMAGE)


@pytest.mark.parametrize("head", [b"", IMAGE[:-100], b"<?xml"], ids=["empty", "cut", "xml"])
def test_only_default_space_falls_back_to_embedded(cache_directory, offline, caplog, head):
    populate_cache(cache_directory, head)
    assert resolve_space(None) == EMBEDDED_SPACE
    assert f"{EMBEDDED_SPACE} instead" in caplog.text
    with pytest.raises(NoInputError, match=r"unreachable.*Set TEMPLATEFLOW_HOME"):
        resolve_space(DEFAULT_SPACE)


def test_cached_template_resolves_offline(cache_directory, offline, caplog):
    populate_cache(cache_directory, IMAGE)
    assert resolve_space(None) == DEFAULT_SPACE
    assert "Regions will not be named" in caplog.text


def test_embedded_template_does_not_create_cache(cache_directory, offline):
    assert resolve_space("embedded") == EMBEDDED_SPACE
    assert not cache_directory.exists()


def test_unwritable_cache_falls_back_to_embedded(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path / "file/cache"))
    assert resolve_space(None) == EMBEDDED_SPACE


def test_stalled_download_times_out(cache_directory, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(template_source, "_download_files", lambda *_: release.wait())
    monkeypatch.setattr(downloads, "TOTAL_TIMEOUT_S", 0.01)
    with pytest.raises(DownloadFailedError, match="took more than"):
        resolve_space(DEFAULT_SPACE)
    release.set()


def test_missing_and_truncated_files_are_downloaded_once(cache_directory, archive):
    (cache_directory / HEAD).parent.mkdir(parents=True, exist_ok=True)
    (cache_directory / HEAD).write_bytes(IMAGE[:-100])
    assert resolve_space(None) == resolve_space(DEFAULT_SPACE) == DEFAULT_SPACE
    assert (cache_directory / HEAD).read_bytes() == IMAGE
    assert find_atlas_files(DEFAULT_SPACE)
    assert archive[:2] == [HEAD, MASK]
    assert len(archive) == len(set(archive))


def test_template_download_honours_retry_after(archive, error_statuses, monkeypatch):
    delays = []
    monkeypatch.setattr(downloads, "sleep", delays.append)
    error_statuses.append(429)
    assert resolve_space(None) == DEFAULT_SPACE
    assert archive[:3] == [HEAD, HEAD, MASK]
    assert delays == [17]


def test_failed_template_download_does_not_fall_back(archive, error_statuses):
    error_statuses.append(404)
    with pytest.raises(DownloadFailedError, match="404"):
        resolve_space(None)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_probe_honours_requests_ca_bundle(tmp_path, monkeypatch):
    certificate = tmp_path / "certificate.pem"
    key = tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}"
        downloader = downloads.Downloader()
        with pytest.raises(requests.exceptions.SSLError):
            downloader.probe_server(url)
        assert not downloader.has_connected
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        downloader.probe_server(url)
        server.shutdown()
    assert downloader.has_connected


def test_non_mni_space_is_rejected(offline):
    with pytest.raises(UsageError, match="OASIS30ANTs"):
        resolve_space("OASIS30ANTs")


def test_embedded_mask_matches_nilearn():
    from nilearn.datasets import load_mni152_brain_mask

    mask = load_template(EMBEDDED_SPACE).mask
    expected = load_mni152_brain_mask()
    np.testing.assert_array_equal(mask.affine, expected.affine)
    assert np.mean(mask.dataobj != np.asarray(expected.dataobj)) < 1e-3


def test_cube_grid_has_documented_centre():
    grid = make_network_grid("cube", 1)
    assert grid.shape == (100, 100, 100)
    assert list(grid.affine @ [50, 50, 50, 1]) == [0, -18, 4, 1]


def test_fields_of_view_contain_documented_regions(data):
    atlas = load_atlas(DEFAULT_SPACE)
    cube, brain = (
        resample_image(atlas.labels, make_network_grid(name, 1), np.eye(4), order=0)
        for name in ("cube", "brain")
    )
    assert np.count_nonzero(brain) > 0.999 * np.count_nonzero(atlas.labels.dataobj)
    temporal = atlas.regions[atlas.regions.name.isin(["Hippocampus", "Amygdala", "Entorhinal"])]
    assert len(temporal) == 6
    for region in temporal.itertuples():
        half = cube[:50] if region.side == "left" else cube[50:]
        assert (half == region.label).sum() >= 0.99 * (brain == region.label).sum()
