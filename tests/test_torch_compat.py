"""Only `torch_compat` uses torch's private API, and each use has a working fallback."""

import ast
import re
from pathlib import Path

import pytest
import torch
from engine_checks import assert_matches_full_forward, get_backend, randomize_weights
from torch import nn
from torch.nn import functional

from bids_xai import torch_compat
from bids_xai.explain.classifier import Classifier
from bids_xai.preprocess.t1w.deepbet import load_network
from bids_xai.training.fast_layers import Convolution

COMPAT_PATH = Path(torch_compat.__file__)
RESTRICTED_PATH = re.compile(
    r"torch(\.\w+)*\.(_(?!_)|\w*(mkldnn|onednn))|torch\.(backends|jit|Script|ops\.(?!aten\b))"
)
PRIVATE_ATTRIBUTES = {"_schema", "_overloadname", "_orig_mod", "_should_skip_dynamo"}
ONEDNN_SYMBOLS = ("mkldnn_convolution", "ops.mkldnn._linear_pointwise")
DISPATCH_STACK_SYMBOLS = ("_C._push_on_torch_dispatch_stack", "_C._pop_torch_dispatch_stack")
BFLOAT16_SYMBOLS = ("cpu._is_avx512_bf16_supported", "ops.mkldnn._is_mkldnn_bf16_supported")
PRECISION_SYMBOLS = ("backends.mkldnn.conv", "backends.mkldnn.matmul", "backends.cuda.matmul")


def find_restricted_names(source):
    """Return the private or backend-specific names of torch that `source` imports or accesses."""
    nodes = list(ast.walk(ast.parse(source)))
    aliases = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            aliases |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            aliases |= {
                alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names
            }
    paths = set(aliases.values())
    attributes = set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            attributes.add(node.attr)
            root, _, remainder = ast.unparse(node).partition(".")
            paths.add(f"{aliases.get(root, root)}.{remainder}")
        elif isinstance(node, ast.Constant):
            attributes.add(node.value)
    return set(filter(RESTRICTED_PATH.match, paths)) | (attributes & PRIVATE_ATTRIBUTES)


def test_no_other_module_uses_private_torch_api():
    paths = set(COMPAT_PATH.parent.rglob("*.py")) - {COMPAT_PATH}
    violations = {path: find_restricted_names(path.read_text()) for path in paths}
    assert {path: names for path, names in violations.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch.mkldnn_convolution(features)",
        "torch.ops.quantized.linear(rows)",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch import cpu as processor; processor._is_avx2_supported()",
        "import torch.jit",
        "operator._schema",
        "getattr(model, '_orig_mod')",
    ],
)
def test_layout_check_detects_private_call(source):
    assert find_restricted_names(source)


def test_torch_compat_imports_nothing_from_bids_xai():
    nodes = ast.walk(ast.parse(COMPAT_PATH.read_text()))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert not [node for node in imports if "bids_xai" in ast.unparse(node)]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_installed_torch_has_every_fast_path():
    """A fallback would otherwise hide that an upgrade of torch made runs slower."""
    paths = ONEDNN_SYMBOLS + DISPATCH_STACK_SYMBOLS + BFLOAT16_SYMBOLS + PRECISION_SYMBOLS
    assert [path for path in paths if torch_compat.find_symbol(path) is None] == []
    assert torch_compat.find_symbol("ops.mkldnn.no_such_operator") is None


@pytest.fixture
def remove_symbols(monkeypatch):
    """Return a function that hides dotted paths of torch, as a release without them would."""
    torch.manual_seed(0)
    find_symbol = torch_compat.find_symbol

    def remove(*paths):
        monkeypatch.setattr(
            torch_compat, "find_symbol", lambda path: None if path in paths else find_symbol(path)
        )

    return remove


def build_wide_network():
    """On 20 x 20 x 20 inputs, its second convolution takes the Toom-Cook and Winograd kernels."""
    layers = [nn.Conv3d(1, 24, 3, padding=1), nn.ReLU(), nn.Conv3d(24, 24, 3), nn.ReLU()]
    return randomize_weights(
        nn.Sequential(*layers, nn.AvgPool3d(9), nn.Flatten(), nn.Linear(192, 2))
    )


@pytest.mark.parametrize(
    "paths",
    [
        ONEDNN_SYMBOLS,
        ("backends.mkldnn.is_available",),
        DISPATCH_STACK_SYMBOLS,
        ("jit.optimized_execution", "ScriptMethod"),
        PRECISION_SYMBOLS,
    ],
    ids=lambda paths: paths[0],
)
def test_engine_is_exact_without_private_symbols(paths, remove_symbols, caplog):
    remove_symbols(*paths)
    assert get_backend(
        assert_matches_full_forward(build_wide_network(), (1, 20, 20, 20), 10, background_count=1)
    )
    assert not caplog.records


@pytest.mark.parametrize("path", torch_compat.INTERCEPTION_SYMBOLS)
def test_engine_uses_full_passes_without_dispatch_modes(path, remove_symbols, caplog):
    remove_symbols(path)
    torch_compat.warn_no_interception.cache_clear()
    evaluator = assert_matches_full_forward(
        build_wide_network(), (1, 20, 20, 20), 10, background_count=1
    )
    assert get_backend(evaluator) is None
    assert caplog.text.count("has no dispatch modes") == 1


def test_brain_extraction_is_unchanged_without_onednn_convolution(remove_symbols):
    volume = torch.rand(32, 32, 32)
    expected = load_network("model", "cpu")(volume)
    remove_symbols(*ONEDNN_SYMBOLS)
    torch.testing.assert_close(load_network("model", "cpu")(volume), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("layer_type", [nn.Conv2d, nn.Conv3d])
def test_training_gradients_are_unchanged_without_onednn_convolution(layer_type, remove_symbols):
    remove_symbols(*ONEDNN_SYMBOLS)
    layer = layer_type(64, 64, 3, padding=1)
    features = torch.randn(2, 64, *[16] * (layer.weight.ndim - 2), requires_grad=True)
    actual, expected = (
        torch.autograd.grad(module(features).square().mean(), [features, layer.weight])
        for module in (Convolution(layer), layer)
    )
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("paths", [(), ONEDNN_SYMBOLS], ids=["onednn", "fallback"])
def test_convolve_matches_conv2d(paths, remove_symbols):
    remove_symbols(*paths)
    features = torch.randn(1, 4, 9, 11)
    weight = torch.randn(6, 2, 3, 3).contiguous(memory_format=torch.channels_last)
    bias = torch.randn(6)
    options = {"padding": [1, 0], "stride": [2, 1], "dilation": [1, 2], "groups": 2}
    actual = torch_compat.convolve(features, weight, bias, **options)
    torch.testing.assert_close(actual, functional.conv2d(features, weight, bias, **options))
    assert actual.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("path", BFLOAT16_SYMBOLS)
def test_bfloat16_is_disabled_without_capability_check(path, remove_symbols):
    remove_symbols(path)
    assert not torch_compat.supports_cpu_bfloat16()


def test_public_dispatch_fallback_leaves_no_mode_active(remove_symbols):
    remove_symbols(*DISPATCH_STACK_SYMBOLS)
    layer = nn.Linear(4, 2)
    image = torch.randn(1, 1, 1, 2, 2)
    classifier = Classifier(nn.Sequential(nn.Flatten(), layer, nn.Softmax(1)))
    torch.testing.assert_close(classifier.compute_logits(image, None), layer(image.flatten(1)))
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize(("name", "overload_name"), [("add", "Tensor"), ("relu", "default")])
def test_operator_lookup_round_trips(name, overload_name):
    operator = torch_compat.find_aten_operator(name, overload_name)
    assert operator is getattr(getattr(torch.ops.aten, name), overload_name)
    assert torch_compat.get_overload_name(operator) == overload_name


@pytest.mark.parametrize("name", ["add.overloads", "add.", "no_such.default", "__class__.mro"])
def test_operator_lookup_rejects_other_attributes(name):
    assert torch_compat.find_aten_operator(*name.split(".")) is None
