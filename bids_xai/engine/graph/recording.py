"""Trace a network by recording the operators of one real forward pass.

Hooks, subclasses, TorchScript and exported graphs all end in the same ATen operators, so none needs
special handling. The graph is valid for other images only if control flow is data-independent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from bids_xai.engine.graph.nodes import (
    Graph,
    Interceptor,
    Node,
    UnsupportedModelError,
    bind_arguments,
    convert_instances,
    find_instances,
    get_mutated_tensors,
    get_operator_name,
)
from bids_xai.engine.graph.operators import canonicalize_call, is_identity
from bids_xai.torch_compat import find_aten_operator, get_overload_name

SHAPE_ONLY = {
    *("sym_size", "sym_numel", "sym_stride", "size", "dim", "numel", "is_same_size"),
    *("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"),
}
"""These read no values, so their results are constants."""
EXPORT_METHODS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr"}
"""The methods that read a tensor's values without dispatching an operator."""


def record_graph(
    forward: Callable[[Tensor, Tensor | None], Tensor], image: Tensor, covariates: Tensor | None
) -> tuple[Graph, Tensor]:
    """Return the graph and the output of `forward` for a batch of one `image`, `covariates`.

    Raises:
        UnsupportedModelError: If another image might run different operators.
    """
    recorder = Recorder()
    image_node = recorder.bind_tensor(image, Node(image.shape, image.dtype))
    covariates_node = None
    if covariates is not None:
        covariates_node = recorder.bind_tensor(covariates, Node(covariates.shape, covariates.dtype))
    with recorder, ExportWatcher(recorder):
        result = forward(image, covariates)
    output = recorder.resolve_tensor(result)
    if recorder.error_message:  # The network may have caught the exception.
        raise UnsupportedModelError(recorder.error_message)
    if not isinstance(output, Node):
        raise UnsupportedModelError(
            "its output does not follow from the image by torch's operators"
        )
    required_nodes = {output}
    for node in reversed(recorder.nodes):
        if node in required_nodes:
            required_nodes.update(node.inputs)
    nodes = [node for node in recorder.nodes if node in required_nodes]
    return Graph(image_node, covariates_node, nodes, output), result


@dataclass
class StorageState:
    """The tracing state of a storage, which all views of a tensor share."""

    depends_on_input: bool = False
    """Whether it holds values that depend on the inputs."""
    is_graph_constant: bool = False
    """Whether the graph refers to it as a constant."""
    write_count: int = 0


class Binding(NamedTuple):
    node: Node
    write_count: int
    """The storage's `write_count` when the tensor was bound to `node`."""


class Recorder(Interceptor):
    """Records operators on the inputs as nodes, in-place ones in their out-of-place form."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.error_message = ""
        # Weak references, so that the pass still frees its activations.
        self.bindings = WeakIdKeyDictionary()
        self.storage_states = WeakIdKeyDictionary()

    def reject_model(self, reason: str) -> NoReturn:
        """Raise `UnsupportedModelError`, and store `reason` in case the network catches it."""
        self.error_message = self.error_message or reason
        raise UnsupportedModelError(reason)

    def get_storage_state(self, tensor: Tensor) -> StorageState:
        return self.storage_states.setdefault(tensor.untyped_storage(), StorageState())

    def bind_tensor(self, tensor: Tensor, node: Node) -> Node:
        state = self.get_storage_state(tensor)
        state.depends_on_input = True
        self.bindings[tensor] = Binding(node, state.write_count)
        return node

    def resolve_tensor(self, tensor: Tensor) -> Node | Tensor:
        """Return the node of `tensor`, or `tensor` itself if it is a constant."""
        state = self.get_storage_state(tensor)
        binding = self.bindings.get(tensor)
        if not state.depends_on_input:
            return tensor
        if binding is None or binding.write_count != state.write_count:
            self.reject_model("it changes a tensor in place and reads it through another view")
        return binding.node

    def intercept(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = get_operator_name(operator)
        call_arguments = bind_arguments(operator, args, kwargs)
        if name in SHAPE_ONLY or name.startswith("_assert"):
            return operator(*args, **kwargs)
        arguments = convert_instances(Tensor, self.resolve_tensor, call_arguments)
        mutated_tensors = get_mutated_tensors(operator, call_arguments)
        if any(self.get_storage_state(tensor).is_graph_constant for tensor in mutated_tensors):
            self.reject_model(f"it changes a constant in place, with {name}")
        if not any(find_instances(Node, arguments.values())):
            return operator(*args, **kwargs)
        if is_identity(name, call_arguments):
            result = operator(*args, **kwargs)
            self.bind_tensor(result, arguments["self"])
            return result
        recorded_operator = (
            self._find_out_of_place_operator(operator, call_arguments)
            if mutated_tensors
            else operator
        )
        if mutated_tensors and isinstance(arguments["self"], Tensor):
            arguments["self"] = arguments["self"].clone()
        for constant in find_instances(Tensor, arguments.values()):
            self.get_storage_state(constant).is_graph_constant = True
        results = operator(*args, **kwargs)
        for tensor in mutated_tensors:
            self.get_storage_state(tensor).write_count += 1
        self._add_nodes(*canonicalize_call(recorded_operator, arguments), results)
        return results

    def _add_nodes(self, operator: Any, arguments: dict[str, Any], results: Any) -> None:
        name = get_operator_name(operator)
        has_multiple_results = isinstance(results, list | tuple)
        if name == "as_strided":
            self.reject_model("it depends on a tensor's layout in memory, with as_strided")
        if _has_varying_shape(operator, arguments):
            self.reject_model(f"the shape of a tensor depends on the image, in {name}")
        for index, result in enumerate(results if has_multiple_results else [results]):
            if isinstance(result, Tensor):
                node = Node(
                    result.shape,
                    result.dtype,
                    operator,
                    arguments,
                    index if has_multiple_results else None,
                )
                self.nodes.append(self.bind_tensor(result, node))
            elif isinstance(result, bool | float) or not has_multiple_results:
                self.reject_model("its Python code reads values that depend on the image")

    def _find_out_of_place_operator(self, operator: Any, arguments: dict[str, Any]) -> Any:
        name = get_operator_name(operator)
        overload_name = get_overload_name(operator)
        out_of_place_operator = (
            find_aten_operator(name[:-1], overload_name) if name.endswith("_") else None
        )
        if out_of_place_operator is None or "self" not in arguments:
            self.reject_model(f"it works in place, with {name}")
        return out_of_place_operator


class ExportWatcher(TorchFunctionMode):
    """Rejects a pass that exports values from torch, which would be traced as constants."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in EXPORT_METHODS and self.recorder.get_storage_state(args[0]).depends_on_input:
            self.recorder.reject_model(f"it takes values out of torch, with {name}")
        return func(*args, **kwargs or {})


def _has_varying_shape(operator: Any, arguments: dict[str, Any]) -> bool:
    if get_operator_name(operator) == "index":  # Only a mask that depends on the image does.
        return any(
            index_node.dtype == torch.bool
            for index_node in find_instances(Node, arguments["indices"])
        )
    return torch.Tag.dynamic_output_shape in operator.tags
