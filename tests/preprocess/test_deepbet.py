"""The expected values come from deepbet 1.0.2's own TorchScript, run under torch 2.13."""

import hashlib
import pickle
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

from bids_xai.models.legacy_weights import read_script_archive
from bids_xai.preprocess.t1w.deepbet import load_network, read_weights

STATE_DICT_DIGESTS = {
    "bbox_model": "87b197823dbaee5a72ff5cfe009ecc193625d60f05ecc44669d2375dde9e77ba",
    "model": "3addff5d3b65c8412bcd288c1def47d74f1689adff3c8d60f6d713a288d84238",
}
VOLUME = (torch.arange(32 * 48 * 32) ** 2 % 1009 / 1009).view(32, 48, 32)
SAMPLE_STRIDE = 4099
# For VOLUME with each voxel repeated 2 x 2 x 2 times, averaged over those blocks.
EXPECTED_LOG_ODDS = {
    "bbox_model": [
        *(-12.748, -17.796, -13.28, -15.303, -13.465, 22.288),
        *(-12.284, -24.96, -13.512, -17.573, -12.104, -16.876),
    ],
    "model": [
        *(-1.259, 10.283, 15.788, 13.936, -11.072, -8.871),
        *(9.534, -10.354, -9.01, -10.618, -11.436, 4.573),
    ],
}


@pytest.mark.parametrize("name", STATE_DICT_DIGESTS)
def test_weights_match_torchscript_state_dict_bit_for_bit(name):
    entries = sorted(read_weights(name).items())
    content = b"".join(key.encode() + tensor.numpy().tobytes() for key, tensor in entries)
    assert hashlib.sha256(content).hexdigest() == STATE_DICT_DIGESTS[name]


def test_archive_with_unlisted_global_is_rejected(tmp_path):
    with ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Path("weights")))
    with pytest.raises(pickle.UnpicklingError, match=r"model\.pt refers to pathlib"):
        read_script_archive(tmp_path / "model.pt")


@pytest.mark.parametrize("name", EXPECTED_LOG_ODDS)
@pytest.mark.parametrize("onednn", [True, False])
def test_folded_network_matches_torchscript_output(name, onednn, monkeypatch):
    if not onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    actual = load_network(name, "cpu")(VOLUME).flatten()[::SAMPLE_STRIDE]
    assert actual.tolist() == pytest.approx(EXPECTED_LOG_ODDS[name], abs=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_mask_matches_cpu_mask():
    volume = torch.rand(64, 64, 64, generator=torch.Generator().manual_seed(0))
    on_cpu, on_gpu = (
        load_network("model", device)(volume.to(device)).cpu() for device in ("cpu", "cuda")
    )
    assert ((on_cpu > 0) == (on_gpu > 0)).float().mean() > 0.999
