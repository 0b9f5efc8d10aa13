"""Convert a traced forward pass to the serialisable graph of an `ImportedNetwork`."""

import math
from typing import Any

import torch
from torch import Tensor

from bids_xai.api.inputs import ImportedInput
from bids_xai.engine import Graph, Node
from bids_xai.models.imported import COVARIATES, IMAGE, Call, StoredGraph
from bids_xai.models.operators import DATA_MOVEMENT_OPERATORS, POOLS
from bids_xai.torch_compat import get_overload_name

WEIGHT_ARGUMENTS = {"convolution": "weight", "addmm": "mat2", "mm": "mat2"}
"""The arguments that the random-weights sanity check reinitialises."""
PLACEMENT_ARGUMENTS = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
"""Arguments that affect a tensor's device or memory layout, but not its values."""
ALIGNMENT_PRESERVING_OPERATORS = {
    "cat",
    "constant_pad_nd",
    "_to_copy",
    "reflection_pad3d",
    "replication_pad3d",
}


def export_graph(
    graph: Graph, imported_input: ImportedInput
) -> tuple[StoredGraph, dict[str, Tensor]]:
    """Return the traced `graph` as JSON-serialisable calls, and its tensors by name.

    `imported_input` gives the axis order of the network.
    """
    value_keys: dict[Node | None, int | str] = {graph.image: IMAGE, graph.covariates: COVARIATES}
    value_keys |= {node: index for index, node in enumerate(graph.nodes)}
    tensors: dict[str, Tensor] = {}
    tensor_references: dict[int, dict[str, str]] = {}

    def encode_argument(value: Any, kind: str) -> Any:
        match value:
            case list() | tuple():
                return [encode_argument(item, kind) for item in value]
            case Node():
                return {"value": value_keys[value]}
            case Tensor():
                if id(value) not in tensor_references:
                    tensor_references[id(value)] = {kind: (name := f"{kind}{len(tensors)}")}
                    tensors[name] = value.detach().clone(memory_format=torch.contiguous_format)
                return tensor_references[id(value)]
            case torch.dtype():
                return {"dtype": str(value)}
            case float() if not math.isfinite(value):
                return {"number": str(value)}
        return value

    calls = []
    for node in graph.nodes:
        operator, arguments = _make_portable_call(node)
        kinds = {WEIGHT_ARGUMENTS.get(node.name): "weight"}
        encoded = {
            key: encode_argument(item, kinds.get(key, "constant"))
            for key, item in arguments.items()
        }
        calls.append(Call(operator, encoded, node.result_index))
    feature_map_index = _find_last_feature_map(graph)
    return StoredGraph(
        axes=imported_input.axes,
        flipped=imported_input.flipped,
        calls=calls,
        last_feature_map=feature_map_index,
    ), tensors


def _make_portable_call(node: Node) -> tuple[str, dict[str, Any]]:
    """Return the operator name and arguments of `node`, independent of device and layout."""
    if node.name in ("view", "_unsafe_view", "_reshape_alias") and "size" in node.arguments:
        return "reshape.default", {"self": node.arguments["self"], "shape": node.arguments["size"]}
    arguments = {
        key: item for key, item in node.arguments.items() if key not in PLACEMENT_ARGUMENTS
    }
    return f"{node.name}.{get_overload_name(node.operator)}", arguments


def _find_last_feature_map(graph: Graph) -> int | None:
    """Return the index of the last feature map before pooling.

    Return None if a feature map may be cropped or reoriented relative to the image.
    """
    if any(
        node.name in DATA_MOVEMENT_OPERATORS - ALIGNMENT_PRESERVING_OPERATORS
        and _is_feature_map(node)
        for node in graph.nodes
    ):
        return None
    indices = [
        index
        for index, node in enumerate(graph.nodes)
        if _is_feature_map(node) and node.name not in POOLS
    ]
    return indices[-1] if indices else None


def _is_feature_map(node: Node) -> bool:
    return len(node.shape) == 5 and math.prod(node.shape[2:]) > 1
