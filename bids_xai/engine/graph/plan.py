"""Split a graph into voxel selections, windowed stages and the remaining dense nodes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bids_xai.engine.graph.fast_pass import FastKernelMode
from bids_xai.engine.graph.nodes import (
    Graph,
    Node,
    UnsupportedModelError,
    convert_errors_to_unsupported,
)
from bids_xai.engine.graph.operators import (
    SELECTIONS,
    is_continuous_pointwise,
    is_convolution,
    is_pooling,
    is_unary,
)
from bids_xai.engine.graph.recording import record_graph
from bids_xai.engine.graph.selection import Selection, find_selection
from bids_xai.engine.graph.stages.convolution import Convolution
from bids_xai.engine.graph.stages.linear import GlobalMean, Merge, Scale, Shift
from bids_xai.engine.graph.stages.nonlinear import Chain
from bids_xai.engine.graph.stages.stage import Stage


@dataclass(frozen=True)
class Plan:
    graph: Graph
    selections: list[Selection]
    stages: list[Stage]
    frontier: list[Node]
    """The selections and the stages' outputs that the dense part reads."""
    dense_nodes: list[Node]
    first_unsupported_node: Node | None
    """The first operator without a windowed form, if it forces later convolutions to be dense."""


class Margins(NamedTuple):
    """Along one axis, the maximum number of positions before and after any window."""

    before: int
    after: int


def make_plan(graph: Graph) -> Plan:
    """Assign each node of `graph` to a selection, a stage or the dense part."""
    selection_nodes, selections = _find_selections(graph)
    consumer_counts = Counter(input_node for node in graph.nodes for input_node in node.inputs)
    consumer_counts[graph.output] += 1
    feature_maps = {selection.node for selection in selections}
    stages: dict[Node, Stage] = {}
    margins = {
        node: [Margins(length - 1, length - 1) for length in node.shape[2:]]
        for node in feature_maps
    }
    dense_nodes: list[Node] = []
    for node in graph.nodes:
        if node in selection_nodes:
            continue
        source = node.inputs[0]
        is_windowed = feature_maps.issuperset(node.inputs) and _is_feature_map(node)
        # If every window covers the full map, a dense batch of full maps is cheaper.
        is_window_full = (
            is_windowed and node.name == "convolution" and _is_window_full(source, margins)
        )
        chain = (
            stages.get(source) if node.inputs == [source] and consumer_counts[source] == 1 else None
        )
        if (
            is_windowed
            and isinstance(chain, Chain)
            and _is_chainable(node)
            and chain.append_node(node)
        ):
            stages[node] = stages.pop(source)
        elif (
            source in feature_maps and node.dtype == source.dtype and GlobalMean.supports_node(node)
        ):
            stages[node] = GlobalMean(node)
            margins[node] = margins[source]
            continue
        elif is_windowed and not is_window_full and (stage := _build_stage(node)):
            stages[node] = stage
        else:
            dense_nodes.append(node)
            continue
        feature_maps.add(node)
        margins[node] = _propagate_margins(stages[node], margins)
    first_unsupported_node = _find_first_unsupported_node(dense_nodes, margins)
    consumed_nodes = dict.fromkeys(
        [*(input_node for node in dense_nodes for input_node in node.inputs), graph.output]
    )
    frontier = [node for node in consumed_nodes if node in feature_maps or node in stages]
    return Plan(
        graph, selections, list(stages.values()), frontier, dense_nodes, first_unsupported_node
    )


def _is_window_full(node: Node, margins: Mapping[Node, Sequence[Margins]]) -> bool:
    """Return whether every window of `node` covers its full feature map."""
    return not any(map(any, margins[node]))


def _find_first_unsupported_node(
    dense_nodes: Sequence[Node], margins: Mapping[Node, Sequence[Margins]]
) -> Node | None:
    causes: dict[Node, Node] = {}
    for node in dense_nodes:
        windowed_inputs = [input_node for input_node in node.inputs if input_node in margins]
        if inherited_causes := [
            causes[input_node] for input_node in node.inputs if input_node in causes
        ]:
            causes[node] = inherited_causes[0]
        elif windowed_inputs == node.inputs and not all(
            _is_window_full(input_node, margins) for input_node in windowed_inputs
        ):
            causes[node] = windowed_inputs[0] if windowed_inputs[0].name == "mean" else node
        if node in causes and node.name == "convolution" and node.shape[2:].numel() > 1:
            return causes[node]
    return None


def _propagate_margins(
    stage: Stage, input_margins: Mapping[Node, Sequence[Margins]]
) -> list[Margins]:
    """Return the margins of the stage's output, from the smallest margins of its inputs."""
    margins = []
    for index, axis in enumerate(stage.axes):
        before, after = map(
            min,
            zip(*(input_margins[input_node][index] for input_node in stage.inputs), strict=True),
        )
        start = axis.get_affected_outputs(slice(before, axis.input_size)).start
        stop = axis.get_affected_outputs(slice(0, axis.input_size - after)).stop
        margins.append(Margins(min(start, axis.output_size - 1), axis.output_size - max(stop, 1)))
    return margins


def _find_selections(graph: Graph) -> tuple[set[Node], list[Selection]]:
    """Return the nodes that only select voxels, and the `Selection`s that other nodes read."""
    selection_nodes = {graph.image}
    for node in graph.nodes:
        is_selection = node.name in SELECTIONS and node.dtype == graph.image.dtype
        if is_selection and node.inputs[0] in selection_nodes:
            selection_nodes.add(node)
    selections = []
    consumed_nodes = {graph.output}
    for node in reversed([graph.image, *graph.nodes]):
        if node in selection_nodes and node in consumed_nodes:
            if selection := find_selection(node, graph.image):
                selections.append(selection)
            else:
                selection_nodes.remove(node)
        if node not in selection_nodes:
            consumed_nodes.update(node.inputs)
    return selection_nodes, selections


def _is_feature_map(node: Node) -> bool:
    """Return whether `node` has batch size 1, and the dtype and rank of its inputs."""
    are_compatible = all(
        (input_node.dtype, len(input_node.shape)) == (node.dtype, len(node.shape))
        for input_node in node.inputs
    )
    return are_compatible and node.shape[0] == 1 and not node.result_index


def _preserves_spatial_shape(node: Node) -> bool:
    return all(input_node.shape[2:] == node.shape[2:] for input_node in node.inputs)


def _is_chainable(node: Node) -> bool:
    pointwise = is_continuous_pointwise(node) and _preserves_spatial_shape(node)
    return pointwise or is_pooling(node.name, node.arguments)


def _build_stage(node: Node) -> Stage | None:
    if is_convolution(node.name, node.arguments) and is_unary(node):
        return Convolution(node)
    if Shift.supports_node(node):
        return Shift(node)
    if Merge.supports_node(node):
        return Merge(node)
    if Scale.supports_node(node) and _preserves_spatial_shape(node):
        return Scale(node)
    return Chain(node) if _is_chainable(node) else None


class Trace(NamedTuple):
    plan: Plan
    logits: Tensor
    """The output (classes,) of the recorded pass."""


def trace_model(
    forward: Callable[[Tensor, Tensor | None], Tensor],
    image: Tensor,
    covariates: Tensor | None,
    *,
    to_device: Callable[[Tensor], Tensor],
) -> Trace:
    """Record one forward pass and build its plan.

    Args:
        forward: Maps a batch of images and their covariates to logits.
        image: One input (C, X, Y, Z), which `forward` may overwrite.
        covariates: The covariates of `image`, or None.
        to_device: Converts a tensor to the model's device and dtype.

    Returns:
        The plan, and the logits of the recorded pass.

    Raises:
        UnsupportedModelError: If the network cannot be traced, or windows would save nothing.
    """
    # In inference mode, torch does not decompose layers into the supported operators.
    with convert_errors_to_unsupported("tracing it"), torch.inference_mode(False), torch.no_grad():
        images = to_device(image)[None]
        images = images.clone() if images.is_inference() else images
        if covariates is not None:
            covariates = to_device(covariates)[None].clone()
        with FastKernelMode():
            graph, logits = record_graph(forward, images, covariates)
        plan = make_plan(graph)
    if not any(isinstance(stage, Convolution) for stage in plan.stages):
        raise UnsupportedModelError("it needs the whole image before any convolution")
    return Trace(plan, logits.flatten())
