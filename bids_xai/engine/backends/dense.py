"""Execute the dense part of a plan: the nodes from the first that needs a full feature map.

The graph was recorded for one image. Each value here has an extra leading axis with one row for
each trial, so a hard-coded batch size in the graph stays valid.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from bids_xai.engine.graph.fast_pass import build_fast_layer
from bids_xai.engine.graph.nodes import Node, find_last_uses
from bids_xai.engine.graph.operators import (
    ACTIVATIONS,
    RESHAPES,
    is_batch_norm,
    is_unary,
)
from bids_xai.torch_compat import apply_linear

Values = Mapping[Node, Tensor]
"""For each node, a tensor (rows, *node.shape)."""

DIM_OPERATORS = {"mean", "sum", "amax", "slice", "select", "_softmax", "_log_softmax"}
"""Operators that treat every axis except their `dim` as a batch axis."""


class DenseExecutor:
    """Computes `output` for a batch of trials by running `nodes` in order."""

    def __init__(self, nodes: Sequence[Node], output: Node) -> None:
        self.nodes = nodes
        self.output = output
        self.rules = list(map(_select_rule, nodes))
        self.nodes_to_free = find_last_uses([node.inputs for node in nodes], [output])

    def __call__(self, inputs: Values) -> Tensor:
        values = dict(inputs)
        for node, rule, nodes_to_free in zip(
            self.nodes, self.rules, self.nodes_to_free, strict=True
        ):
            values[node] = rule(values).to(node.dtype)
            for unused_node in nodes_to_free:
                del values[unused_node]
        return values[self.output]


def _select_rule(node: Node) -> Callable[[Values], Tensor]:
    """Return a function that computes all rows of `node`."""
    first_input = node.inputs[0]
    if node.name in RESHAPES and node.dtype == first_input.dtype:
        return lambda values: values[first_input].reshape(len(values[first_input]), *node.shape)
    if node.name in ACTIVATIONS or torch.Tag.pointwise in node.operator.tags:
        return partial(_run_pointwise, node)
    if node.name in ("cat", "stack") and all(
        operand.shape.numel() for operand in node.arguments["tensors"]
    ):
        return partial(_run_concatenation, node)
    is_unary_first_result = is_unary(node) and not node.result_index
    if is_unary_first_result and (layer := build_fast_layer(node.operator, node.arguments)):
        return partial(_run_as_batch, node, lambda values: layer(values[first_input]))
    if _is_linear_layer(node):
        return partial(_run_as_batch, node, partial(_run_linear_layer, node))
    if _has_batch_axis(node):
        return partial(_run_as_batch, node, node.call_operator)
    return partial(_run_row_by_row, node)


def _is_linear_layer(node: Node) -> bool:
    if node.name != "addmm" or len(node.arguments) > 3:
        return False
    bias, _, weight = node.arguments.values()
    return (
        isinstance(weight, Tensor) and isinstance(bias, Tensor) and bias.shape == weight.shape[1:]
    )


def _run_linear_layer(node: Node, values: Values) -> Tensor:
    bias, rows, weight = node.arguments.values()
    return apply_linear(values[rows], weight.T, bias)


def _has_batch_axis(node: Node) -> bool:
    """Return whether the operator processes each index of the first axis independently."""
    arguments = node.arguments
    rank = len(node.inputs[0].shape)
    if not (rank and is_unary(node)):
        return False
    if node.name in DIM_OPERATORS:
        reduced_axes = arguments.get("dim") or 0
        return all(
            axis % rank
            for axis in ([reduced_axes] if isinstance(reduced_axes, int) else reduced_axes)
        )
    if node.name == "constant_pad_nd":
        return len(arguments["pad"]) < 2 * rank
    return node.name == "mm" or is_batch_norm(node)


def _run_pointwise(node: Node, values: Values) -> Tensor:
    new_axes = {operand: [None] * (len(node.shape) - len(operand.shape)) for operand in node.inputs}
    return node.call_operator(
        {operand: values[operand][:, *axes] for operand, axes in new_axes.items()}
    )


def _run_concatenation(node: Node, values: Values) -> Tensor:
    row_count = len(values[node.inputs[0]])
    tensors = [
        values[operand] if isinstance(operand, Node) else operand.expand(row_count, *operand.shape)
        for operand in node.arguments["tensors"]
    ]
    dimension = 1 + node.arguments["dim"] % len(node.shape)
    if node.name == "cat" and dimension == 2:  # Channels stay last in memory.
        return torch.cat([operand.movedim(2, -1) for operand in tensors], dim=-1).movedim(-1, 2)
    return node.operator(tensors, dimension)


def _run_as_batch(node: Node, call: Callable[[Values], Tensor], values: Values) -> Tensor:
    result = call({operand: values[operand].flatten(0, 1) for operand in node.inputs})
    return result.unflatten(0, (-1, node.shape[0]))


def _run_row_by_row(node: Node, values: Values) -> Tensor:
    rows = zip(*(values[operand].contiguous() for operand in node.inputs), strict=True)
    return torch.stack(
        [node.call_operator(dict(zip(node.inputs, row, strict=True))) for row in rows]
    )
