"""A network as a graph of ATen operators, for one image of one shape."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bids_xai.errors import UsageError
from bids_xai.torch_compat import DispatchMode, get_schema


class UnsupportedModelError(Exception):
    """The windowed engine does not support this network. The message gives the reason."""


@contextmanager
def convert_errors_to_unsupported(activity: str) -> Iterator[None]:
    """Re-raise unexpected errors as `UnsupportedModelError`, citing `activity`.

    An error in the network itself is raised again by the fallback's full forward pass.
    """
    try:
        yield
    except (UsageError, UnsupportedModelError):
        raise
    except Exception as error:
        raise UnsupportedModelError(f"{activity} raised {error!r}") from error


@dataclass(eq=False)
class Node:
    """A tensor that depends on the image or the covariates, and the call that makes it."""

    shape: torch.Size
    dtype: torch.dtype
    operator: Any = None
    """None for an input of the graph."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Keyed by their names in the operator's schema. Weights and other constants are tensors."""
    result_index: int | None = None
    """The index among the operator's results, or None if it has only one."""

    def __post_init__(self) -> None:
        self.name = get_operator_name(self.operator) if self.operator else "input"
        self.inputs: list[Node] = list(dict.fromkeys(find_instances(Node, self.arguments.values())))

    def call_operator(self, values: Mapping["Node", Tensor], /, **constants: Tensor) -> Tensor:
        """Call the operator on the inputs' `values`; `constants` override arguments by name."""
        arguments = convert_instances(Node, values.__getitem__, self.arguments)
        results = self.operator(**arguments | constants)
        return results if self.result_index is None else results[self.result_index]


@dataclass(frozen=True)
class Graph:
    image: Node
    covariates: Node | None
    nodes: list[Node]
    """The calls that the output depends on, in the order in which they ran."""
    output: Node


def get_operator_name(operator: Any) -> str:
    return operator.overloadpacket.__name__


def bind_arguments(operator: Any, args: Sequence, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, with defaults for omitted positional arguments."""
    positional = [
        argument for argument in get_schema(operator).arguments if not argument.kwarg_only
    ]
    return {
        argument.name: args[index] if index < len(args) else argument.default_value
        for index, argument in enumerate(positional)
    } | dict(kwargs)


def get_mutated_tensors(operator: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors in `arguments` that `operator` modifies in place."""
    schema = get_schema(operator)
    if not schema.is_mutable:
        return []
    mutated_arguments = (
        argument
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    )
    return list(
        find_instances(Tensor, (arguments.get(argument.name) for argument in mutated_arguments))
    )


def find_instances(value_type: type, values: Iterable[Any]) -> Iterator[Any]:
    """Yield the instances of `value_type` in `values`, including those in nested lists."""
    for value in values:
        if isinstance(value, value_type):
            yield value
        elif isinstance(value, list | tuple):
            yield from find_instances(value_type, value)


def convert_instances(
    value_type: type, convert: Callable, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `arguments` with `convert` applied to each `value_type`, also inside lists."""
    converted = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, value_type):
            converted[name] = convert(value)
        elif type(value) in (list, tuple):
            converted[name] = [
                convert(item) if isinstance(item, value_type) else item for item in value
            ]
    return converted


def find_last_uses(inputs: Sequence[Iterable[Node]], keep: Iterable[Node]) -> list[list[Node]]:
    """Return for each step the `inputs` that can be freed after it, excluding `keep`."""
    last_use = {node: index for index, nodes in enumerate(inputs) for node in nodes}
    nodes_to_free: list[list[Node]] = [[] for _ in inputs]
    for node in last_use.keys() - set(keep):
        nodes_to_free[last_use[node]].append(node)
    return nodes_to_free


class Interceptor(DispatchMode):
    """Inside `with`, every operator that this thread runs goes through `intercept`."""

    def intercept(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return self.intercept(func, args, kwargs or {})
