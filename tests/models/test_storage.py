"""A stored model loads unchanged, or is rejected with an error that names the cause."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import bids_xai
from bids_xai.errors import BadDataError, NoInputError
from bids_xai.models.card import read_card
from bids_xai.models.storage import save_model
from bids_xai.outputs.records import ReportInfo
from bids_xai.outputs.steps import Step

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(FORMAT_1 / "alexnet2dc", tmp_path / "model")


@pytest.mark.parametrize("name", ["alexnet2dc", "qdl"])
def test_format_1_model_reproduces_recorded_logits(name):
    shape = torch.Size((2, *read_card(FORMAT_1 / name).network.input_shape))
    images = (
        (torch.arange(shape.numel(), dtype=torch.float64) / 7).sin().abs().float().reshape(shape)
    )
    logits = bids_xai.load_model(str(FORMAT_1 / name))(images, torch.tensor([[71.0, 0], [83.0, 1]]))
    expected = json.loads((FORMAT_1 / "logits.json").read_text())[name]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=1e-4, rtol=0)


def test_batch_norm_statistics_survive_round_trip(tmp_path):
    torch.manual_seed(0)
    network = bids_xai.build_model("resnet-3d", input_shape=(1, 56, 56, 56), width=0.05)
    images = torch.rand(2, 1, 56, 56, 56)
    network.train()(images)
    card = replace(read_card(FORMAT_1 / "alexnet2dc"), name="x", network=network.spec, folds=1)
    card = replace(card, input=replace(card.input, resolution_mm=100 / 56))
    assert save_model(tmp_path / "x", card, [network]) == read_card(tmp_path / "x")
    assert torch.equal(bids_xai.load_model(tmp_path / "x")(images), network.eval()(images))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda card: card.update(format_version=3), "format version 3.*upgrade"),
        (lambda card: card.pop("network"), "damaged.*network"),
        (lambda card: card.update(name="../x"), "letters and digits"),
        (lambda card: card.update(published="qiu2022"), "unknown network"),
        (lambda card: card.update(folds=3), "each fold"),
        (lambda card: card["checksums"].update({"../x.safetensors": ""}), "in the model directory"),
        (lambda card: card["network"].update(architecture="lenet"), "unknown network"),
        (lambda card: card["network"].update(width=1000), "size mismatch"),
    ],
)
def test_invalid_card_is_rejected(model_directory, change, cause):
    card = json.loads((model_directory / "model.json").read_text())
    change(card)
    (model_directory / "model.json").write_text(json.dumps(card))
    with pytest.raises(BadDataError, match=cause):
        bids_xai.load_model(model_directory)


@pytest.mark.parametrize("name", ["model.json", "fold-2.safetensors", "aggregates.safetensors"])
def test_truncated_or_missing_file_is_named_in_error(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:-8])
    with pytest.raises(BadDataError, match=name):
        bids_xai.load_model(model_directory)
    (model_directory / name).unlink()
    with pytest.raises((BadDataError, NoInputError), match=name):
        bids_xai.load_model(model_directory)


def test_newer_derivative_format_raises_instead_of_being_stale(tmp_path):
    step = Step(tmp_path / "a.json", ReportInfo, "x")
    record = ReportInfo(messages=[], figures=True)
    step.finish(record)
    assert (step.read_if_current(), replace(step, key="y").read_if_current()) == (record, None)
    step.path.write_text(json.dumps(json.loads(step.path.read_text()) | {"FormatVersion": 3}))
    with pytest.raises(BadDataError, match="Upgrade"):
        step.read_if_current()
