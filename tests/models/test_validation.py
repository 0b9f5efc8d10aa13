"""A model directory is validated before any of it runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from stored_graphs import (
    NETWORK_CLASSES,
    SHAPE,
    ConvolutionNetwork,
    edit_json,
    import_network,
    update_checksum,
)
from torch import nn

import bids_xai
from bids_xai.core.input_spec import InputSpec
from bids_xai.errors import BadDataError, UsageError
from bids_xai.models.card import ModelCard
from bids_xai.models.limits import MAX_DIRECTORY_BYTES, MAX_JSON_BYTES
from bids_xai.models.operators import POINTWISE, RULES, find_operator
from bids_xai.models.storage import save_model

IMAGE = {"value": "image"}
PREVIOUS = {"value": 0}
FOUR_VALUES = {"constant": "constant1"}


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    return import_network(ConvolutionNetwork(), tmp_path_factory.mktemp("imported") / "model")


@pytest.fixture
def imported_directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "model")


@pytest.fixture
def builtin_directory(tmp_path):
    return save_builtin(tmp_path / "model", "alexnet-2dc", InputSpec("cube", 2.5), 40, 0.05)


def save_builtin(model_directory, architecture, input_spec, length, width):
    network = bids_xai.build_model(architecture, input_shape=(1, *[length] * 3), width=width)
    card = ModelCard(
        name="x",
        modality="T1w",
        network=network.spec,
        folds=1,
        preprocessing=None,
        input=input_spec,
    )
    save_model(model_directory, card, [network])
    return model_directory


def make_call(operator, result=None, /, **arguments):
    return {"operator": operator, "arguments": arguments, "result": result}


def make_batch_norm(statistic, *, training):
    arguments = {"input": IMAGE, "weight": None, "bias": None, "momentum": 0.1, "eps": 1e-5}
    arguments |= {"running_mean": statistic, "running_var": statistic, "training": training}
    return make_call("native_batch_norm.default", 0, **arguments)


def make_repeat(count):
    return make_call("repeat.default", self=IMAGE, repeats=[1, count, 1, 1, 1])


def make_matrix(row_count, column_count):
    scalar = make_call("mean.default", self=IMAGE)
    return [scalar, make_call("expand.default", self=PREVIOUS, size=[row_count, column_count])]


def assert_rejected(path, cause):
    with pytest.raises(BadDataError, match=cause) as error:
        bids_xai.load_model(path.parent)
    assert str(error.value).startswith(f"{path}: ")
    assert "Copy its" in str(error.value)


@pytest.mark.parametrize("network_class", NETWORK_CLASSES)
@torch.no_grad()
def test_valid_graph_gives_log_odds_of_network(network_class, tmp_path):
    torch.manual_seed(0)
    network = network_class().eval()
    model = bids_xai.load_model(import_network(network, tmp_path / "model"))
    images = torch.rand(1, 1, *SHAPE)
    logits = network(images)
    expected = logits if logits.numel() == 1 else logits.diff()
    torch.testing.assert_close(model(images).diff(), expected, atol=1e-4, rtol=1e-4)


def test_every_allowed_operator_exists():
    assert all(callable(find_operator(name)) for name in [*RULES, *POINTWISE])


INVALID_CALLS = {
    "training mode": ([make_batch_norm(FOUR_VALUES, training=True)], "training=True"),
    "no statistics": ([make_batch_norm(None, training=False)], "training=False"),
    "statistics length": ([make_batch_norm(FOUR_VALUES, training=False)], r"shape \(1,\); got"),
    "32 GB repeat": ([make_repeat(4_800_000)], "30 GiB of memory; the limit is 2"),
    "expand to 1e15": (make_matrix(10**8, 10**7), "GiB of memory"),
    "many live tensors": ([make_repeat(100_000)] * 4, "GiB of memory"),
    "view keeps its base": (
        [
            call
            for index in range(0, 8, 2)
            for call in (
                make_repeat(100_000),
                make_call("select.int", self={"value": index}, dim=1, index=0),
            )
        ],
        "GiB of memory",
    ),
    "matrix products": (
        [
            *make_matrix(5000, 5000),
            *[make_call("mm.default", self={"value": 1}, mat2={"value": 1})] * 11,
        ],
        "multiply-adds",
    ),
    "reductions": (
        [*make_matrix(10**4, 10**4), *[make_call("sum.default", self={"value": 1})] * 300],
        "element operations",
    ),
    "unbind": (
        [*make_matrix(10**7, 1), make_call("unbind.int", 0, self={"value": 1}, dim=0)],
        "10000000 results",
    ),
    "unbounded loop": (
        [make_call("special_legendre_polynomial_p.n_scalar", x=IMAGE, n=2**30)],
        "not among those",
    ),
    "integer division": (
        [
            make_call("_to_copy.default", self=IMAGE, dtype={"dtype": "torch.int64"}),
            make_call("div.Tensor_mode", self=PREVIOUS, other=-1, rounding_mode="trunc"),
        ],
        "integer division",
    ),
    "device": ([make_call("_to_copy.default", self=IMAGE, device="meta")], "no argument 'device'"),
    "cycle": ([make_call("relu.default", self=PREVIOUS)], "nor an earlier call"),
    "missing tensor": ([make_call("relu.default", self={"weight": "weight99"})], "weight99"),
}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_invalid_call_is_rejected(imported_directory, name):
    calls, cause = INVALID_CALLS[name]
    calls = [*calls, make_call("mean.default", self={"value": len(calls) - 1})]
    path = imported_directory / "graph.json"
    edit_json(path, lambda graph: graph.update(calls=calls, last_feature_map=None))
    assert_rejected(path, cause)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"calls": []}, "0 calls"),
        ({"calls": [make_call("relu.default", self=IMAGE)]}, "one float"),
        ({"axes": [0, 0, 1]}, "axes="),
        ({"flipped": [3]}, "flipped="),
        ({"last_feature_map": 999}, "last_feature_map=999"),
    ],
)
def test_invalid_graph_field_is_rejected(imported_directory, fields, cause):
    edit_json(imported_directory / "graph.json", lambda graph: graph.update(fields))
    assert_rejected(imported_directory / "graph.json", cause)


@pytest.mark.parametrize(
    ("section", "fields", "cause"),
    [
        ("input", {"resolution_mm": 0.01}, "too large"),
        ("input", {"resolution_mm": 0}, "resolution_mm must be positive"),
        ("input", {"resolution_mm": 2}, r"does not match the input, \(1, 50, 50, 50\)"),
        ("input", {"field_of_view": "neck"}, "'neck' is unknown"),
        ("input", {"box_mm": [0, 0, 1e30, 100, 100, 100]}, "box_mm"),
        ("network", {"input_shape": [1, 5000, 5000, 5000]}, "too large"),
        ("network", {"input_shape": [2, 40, 40, 40]}, "does not match"),
        ("network", {"input_shape": [40, 40]}, "four positive"),
        ("network", {"slice_step": 0}, "must be positive"),
        ("network", {"width": -1}, "must be positive"),
        ("network", {"width": 1e30}, "invalid"),
        (None, {"folds": 10**9}, "folds must be from 1"),
        (None, {"checksums": {"fold-7.safetensors": ""}}, "each fold"),
    ],
)
def test_invalid_card_is_rejected(builtin_directory, section, fields, cause):
    path = builtin_directory / "model.json"
    edit_json(path, lambda card: card.get(section, card).update(fields))
    assert_rejected(path, cause)


def test_builtin_network_over_memory_limit_is_rejected(tmp_path):
    save_builtin(tmp_path / "model", "vggnet-3d", InputSpec("cube", 100 / 384), 16, 3)
    path = tmp_path / "model/model.json"
    # Format 1 is exempt from the comparison of input_shape with the grid.
    steps = {"modality": "T1w", "preprocessor": "builtin", "space": "X"}
    edit_json(
        path,
        lambda card: card.update(format_version=1, typical={}, preprocessing=card["input"] | steps),
    )
    assert_rejected(path, "GiB of memory; the limit is 16")


@pytest.mark.parametrize(
    ("fixture_name", "tensor_name", "convert", "cause"),
    [
        ("builtin_directory", "features.0.weight", torch.Tensor.double, "is torch.float64"),
        ("builtin_directory", "features.0.bias", lambda tensor: tensor / 0, "NaN or infinity"),
        ("builtin_directory", "temperature", torch.zeros_like, "temperature is 0"),
        ("builtin_directory", "input_scale", torch.flatten, "size mismatch"),
        ("imported_directory", "weight0", lambda tensor: tensor / 0, "NaN or infinity"),
        ("imported_directory", "weight0", lambda tensor: tensor.to(torch.float8_e5m2), "dtype"),
    ],
)
def test_invalid_tensor_is_rejected(request, fixture_name, tensor_name, convert, cause):
    path = request.getfixturevalue(fixture_name) / "fold-1.safetensors"
    tensors = load_file(path)
    path.write_bytes(save(tensors | {tensor_name: convert(tensors[tensor_name])}))
    update_checksum(path)
    assert_rejected(path, cause)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("model.json", MAX_JSON_BYTES),
        ("graph.json", MAX_JSON_BYTES),
        ("fold-1.safetensors", MAX_DIRECTORY_BYTES),
    ],
)
def test_oversized_file_is_rejected(imported_directory, name, limit):
    os.truncate(imported_directory / name, limit + 1)  # A sparse file uses no disk space.
    assert_rejected(imported_directory / name, f"the limit is {limit:,}")


def test_named_pipe_is_rejected(imported_directory):
    path = imported_directory / "graph.json"
    path.unlink()
    os.mkfifo(path)
    assert_rejected(path, "not a regular file")


@pytest.mark.parametrize("name", ["model.json", "graph.json"])
def test_deeply_nested_json_is_rejected(imported_directory, name):
    path = imported_directory / name
    path.write_text('{"calls": [{"arguments": {"self": ' + "[" * 10**6)
    if name != "model.json":
        update_checksum(path)
    assert_rejected(path, "nested too deeply|recursion|Stack overflow")


class ExpandingNetwork(nn.Module):
    def forward(self, images):
        return images.expand(1, 10**6, *SHAPE)[:, :2].mean(dim=(2, 3, 4))


def test_import_rejects_graph_that_would_not_load(tmp_path):
    with pytest.raises(UsageError, match="GiB of memory"):
        import_network(ExpandingNetwork(), tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_mutated_graphs_are_rejected_or_run_within_limits(tmp_path):
    script = Path(__file__).with_name("fuzz_graphs.py")
    command = [sys.executable, script, tmp_path, "0", "1000"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    outcomes = json.loads(process.stdout)
    assert outcomes["ran"] > 100
    assert outcomes["rejected"] > 100
