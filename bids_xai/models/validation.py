"""Check a stored network's tensors, shapes and cost before it runs.

Memory is estimated for the CPU, from the live tensors and the kernels' buffers. The limits do not
depend on the machine. `tests/models/fuzz_graphs.py` tests these checks on mutated graphs.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bids_xai.models.imported import COVARIATES, DTYPES, IMAGE, Call, StoredGraph, get_input_keys
from bids_xai.models.limits import (
    MAX_CALL_COUNT,
    MAX_COST,
    MAX_RANK,
    Cost,
    check_cost,
    get_cost_limit,
)
from bids_xai.models.network import Network
from bids_xai.models.operators import RESHAPE, VIEW_RULES, infer_call
from bids_xai.models.shape_rules.common import Inference, TensorInfo, require
from bids_xai.models.shape_rules.views import MAX_RESULT_COUNT
from bids_xai.models.spec import NetworkSpec

TENSOR_NAME = re.compile(r"(weight|constant)\w*")
ValueKey = int | str


def check_graph_tensors(tensors: Mapping[str, Tensor]) -> None:
    """Raise ValueError if an imported network's `tensors` have an invalid name, dtype or value."""
    for name, tensor in tensors.items():
        require(TENSOR_NAME.fullmatch(name), "tensor {!r} is neither weight nor constant", name)
        require(str(tensor.dtype) in DTYPES, "tensor {} has dtype {}", name, tensor.dtype)
        require(tensor.ndim <= MAX_RANK, "tensor {} has rank {}", name, tensor.ndim)
        if name.startswith("weight"):  # A constant may be infinite, as in an attention mask.
            _check_finite(name, tensor)


def check_state_dict(network: Network, tensors: Mapping[str, Tensor]) -> None:
    """Raise ValueError unless `tensors` are finite, and have the dtypes of `network`'s."""
    for name, expected in network.state_dict().items():
        require(name in tensors, "tensor {} is missing", name)
        dtype = tensors[name].dtype
        require(dtype == expected.dtype, "tensor {} is {}, not {}", name, dtype, expected.dtype)
        _check_finite(name, tensors[name])
    require(tensors["temperature"].all(), "temperature is 0")


def _check_finite(name: str, tensor: Tensor) -> None:
    is_finite = not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))
    require(is_finite, "tensor {} holds NaN or infinity", name)


def check_network_cost(network: Network, input_shape: tuple[int, ...]) -> None:
    """Raise ValueError if a built-in `network` exceeds `MAX_COST` on `input_shape` (C, X, Y, Z)."""
    images = torch.empty(1, *input_shape, device="meta")
    lengths = list(network.select_input(images).shape[2:])
    memory_bytes = 0
    multiply_add_count = 0
    for layer in network.features.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            input_size = layer.in_channels * math.prod(lengths)
            lengths = [-(-length // layer.stride[0]) for length in lengths]
            output_size = layer.out_channels * math.prod(lengths)
            # The kernel holds a second copy of each, in its own layout.
            memory_bytes = max(memory_bytes, 2 * (input_size + output_size) * images.itemsize)
            multiply_add_count += layer.weight.numel() * math.prod(lengths)
        elif isinstance(layer, nn.MaxPool2d | nn.MaxPool3d) and isinstance(layer.stride, int):
            lengths = [-(-length // layer.stride) for length in lengths]
    check_cost(Cost(memory_bytes, multiply_add_count), MAX_COST)


def check_graph(
    graph: StoredGraph, spec: NetworkSpec, tensors: Mapping[str, Tensor], *, fold_count: int = 1
) -> Cost:
    """Check every call of an imported graph, and estimate its cost.

    Args:
        graph: The calls.
        spec: Gives the shape of the input.
        tensors: The weights and constants of one fold.
        fold_count: The number of folds that share the graph.

    Returns:
        The cost of one forward pass.

    Raises:
        ValueError: If a call is invalid, or the cost exceeds the limit.
    """
    call_count = len(graph.calls) * fold_count
    is_valid = 1 <= call_count <= MAX_CALL_COUNT
    require(is_valid, "it has {} calls; the limit is 1 to {}", call_count, MAX_CALL_COUNT)
    check_axes(graph.axes, graph.flipped)
    channel_count, *lengths = spec.input_shape
    image_shape = (1, channel_count, *(lengths[axis] for axis in graph.axes))
    values: dict[ValueKey, TensorInfo] = {
        IMAGE: TensorInfo(image_shape, torch.float32),
        COVARIATES: TensorInfo((1, 2), torch.float32),
    }
    limit = get_cost_limit(math.prod(lengths))
    total = Cost()
    temporary_bytes = []
    for index, call in enumerate(graph.calls):
        try:
            values[index], cost = _check_call(call, values, tensors, graph)
            total = Cost(
                max(total.memory_bytes, cost.memory_bytes + values[index].byte_count),
                total.multiply_add_count + cost.multiply_add_count,
                total.element_operation_count + cost.element_operation_count,
            )
            check_cost(total, limit)
        except ValueError as error:
            raise ValueError(f"call {index}, {call.operator}: {error}") from error
        temporary_bytes.append(cost.memory_bytes)
    _check_outputs(graph, values, spec.score_count)
    total = total._replace(memory_bytes=_estimate_peak_memory(graph, values, temporary_bytes))
    check_cost(total, limit)
    return total


def check_axes(axes: tuple[int, ...], flipped: tuple[int, ...]) -> None:
    """Raise ValueError unless `axes` permutes (0, 1, 2) and `flipped` is a subset of them."""
    require(sorted(axes) == [0, 1, 2], "axes={} must permute (0, 1, 2)", axes)
    is_subset = len(set(flipped) & {0, 1, 2}) == len(flipped)
    require(is_subset, "flipped={} must be distinct axes from 0 to 2", flipped)


def _check_outputs(graph: StoredGraph, values: Mapping[ValueKey, TensorInfo], size: int) -> None:
    output = values[len(graph.calls) - 1]
    is_score = output.size == size and output.dtype.is_floating_point
    expected = "one float" if size == 1 else f"{size} floats"
    require(is_score, "the last call must give {}; got {} {}", expected, output.dtype, output.shape)
    if (index := graph.last_feature_map) is not None:
        is_feature_map = index in values and values[index].rank == 5
        require(is_feature_map, "last_feature_map={} is not a call with a result of rank 5", index)


def _check_call(
    call: Call,
    values: Mapping[ValueKey, TensorInfo],
    tensors: Mapping[str, Tensor],
    graph: StoredGraph,
) -> tuple[TensorInfo, Cost]:
    """Return the call's value and cost. The memory is what it needs beside inputs and value."""
    inputs: list[TensorInfo] = []

    def decode_item(item: Any) -> Any:
        decoded = _decode_item(item, values, tensors)
        if isinstance(decoded, TensorInfo):
            inputs.append(decoded)
        return decoded

    arguments = {}
    for name, argument in call.arguments.items():
        if isinstance(argument, list):
            max_length = MAX_RESULT_COUNT if name in ("tensors", "split_sizes") else MAX_RANK
            is_valid = len(argument) <= max_length
            require(is_valid, "{} has {} items; the limit is {}", name, len(argument), max_length)
            arguments[name] = [decode_item(item) for item in argument]
        else:
            arguments[name] = decode_item(argument)
    inference = infer_call(call.operator, arguments)
    value = _select_result(inference, call.result)
    require(value.rank <= MAX_RANK, "its result has rank {}; the limit is {}", value.rank, MAX_RANK)
    if call.operator in VIEW_RULES:
        return value, Cost(element_operation_count=inference.element_operation_count)
    results = inference.results if isinstance(inference.results, list) else [value]
    memory_bytes = sum(result.byte_count for result in results) - value.byte_count
    # A kernel may make a contiguous copy of a view.
    views = (values[key] for key in get_input_keys(call) if _is_view(graph, key))
    memory_bytes += inference.workspace_bytes + sum(view.byte_count for view in views)
    element_count = sum(tensor.size for tensor in (*inputs, *results))
    element_count += inference.element_operation_count
    return value, Cost(memory_bytes, inference.multiply_add_count, element_count)


def _is_view(graph: StoredGraph, key: ValueKey) -> bool:
    return isinstance(key, int) and graph.calls[key].operator in VIEW_RULES


def _decode_item(
    item: Any, values: Mapping[ValueKey, TensorInfo], tensors: Mapping[str, Tensor]
) -> Any:
    if not isinstance(item, dict | list):
        return item
    if isinstance(item, list) or len(item) != 1:
        raise ValueError("an argument is a nested list, or an object without exactly one key")
    ((kind, key),) = item.items()
    require(type(key) in (int, str), "the {} reference must be an integer or a string", kind)
    if kind == "value":
        require(key in values, "value {!r} is neither an input nor an earlier call", key)
        return values[key]
    if kind in ("weight", "constant"):
        require(key in tensors and key.startswith(kind), "the weights have no {} {!r}", kind, key)
        return TensorInfo(tuple(tensors[key].shape), tensors[key].dtype, tensors[key])
    if kind == "dtype":
        require(key in DTYPES, "dtype {!r} is not allowed", key)
        return DTYPES[key]
    require(kind == "number" and key in ("inf", "-inf", "nan"), "argument {} is invalid", item)
    return float(key)


def _select_result(inference: Inference, index: int | None) -> TensorInfo:
    results = inference.results
    if isinstance(results, TensorInfo):
        require(index is None, "result={}, but the operator has one result", index)
        return results
    if index is None or not 0 <= index < len(results):
        raise ValueError(f"result must be from 0 to {len(results) - 1}; got {index}")
    return results[index]


def _estimate_peak_memory(
    graph: StoredGraph, values: Mapping[ValueKey, TensorInfo], temporary_bytes: list[int]
) -> int:
    """Follow `ImportedNetwork`: it frees a value after its last use, and never an unused one."""
    call_count = len(graph.calls)
    last_uses = {
        key: index for index, call in enumerate(graph.calls) for key in get_input_keys(call)
    }
    for index, call in reversed(list(enumerate(graph.calls))):
        last_use = last_uses.setdefault(index, call_count)
        if call.operator in VIEW_RULES or call.operator == RESHAPE:
            for base in get_input_keys(call):
                last_uses[base] = max(last_uses[base], last_use)
    freed_bytes = [0] * (call_count + 1)
    live_bytes = values[IMAGE].byte_count
    peak_bytes = 0
    for index in range(call_count):
        if not _is_view(graph, index):
            live_bytes += values[index].byte_count
            freed_bytes[last_uses[index]] += values[index].byte_count
        peak_bytes = max(peak_bytes, live_bytes + temporary_bytes[index])
        live_bytes -= freed_bytes[index]
    return peak_bytes
