"""The types and argument checks that the rules of all operator families share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype
    stored: Tensor | None = None
    """The values, if the tensor comes from the weights file."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        """An empty dimension counts as 1, so that it cannot hide oversized other dimensions."""
        return math.prod(max(length, 1) for length in self.shape) * self.dtype.itemsize

    def with_shape(self, shape: Sequence[int]) -> "TensorInfo":
        return TensorInfo(tuple(shape), self.dtype)


class Inference(NamedTuple):
    """What a call returns, and its cost beyond reading its inputs and writing its results."""

    results: TensorInfo | list[TensorInfo]
    multiply_add_count: int = 0
    element_operation_count: int = 0
    workspace_bytes: int = 0


class Bound(int):
    """The annotation of a slice bound, which may take the whole int64 range."""


Dims = int | list[int]


def require(condition: object, message: str, *values: object) -> None:
    """Raise ValueError with `message`, formatted with `values`, unless `condition` is true."""
    if not condition:
        raise ValueError(message.format(*values))


def broadcast_shapes(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return the broadcast of `shapes`. Unlike torch's function, this imports no SymPy."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        lengths = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        require(len(lengths) <= 1, "shapes {} do not broadcast", shapes)
        result.append(lengths.pop() if lengths else 1)
    return tuple(result)


def wrap_dim(dim: int, rank: int) -> int:
    require(-rank <= dim < rank, "dim={} is out of range for rank {}", dim, rank)
    return dim % rank


def wrap_dims(dims: Dims, rank: int) -> list[int]:
    wrapped = [wrap_dim(dim, max(rank, 1)) for dim in ([dims] if isinstance(dims, int) else dims)]
    require(len(set(wrapped)) == len(wrapped), "dims={} has duplicates", dims)
    return wrapped


def replace_dim(tensor: TensorInfo, dim: int, *lengths: int) -> TensorInfo:
    return tensor.with_shape((*tensor.shape[:dim], *lengths, *tensor.shape[dim + 1 :]))


def expand_per_axis(name: str, values: Dims, axis_count: int, minimum: int) -> list[int]:
    listed = [values] if isinstance(values, int) else values
    is_valid = len(listed) in (1, axis_count) and min(listed) >= minimum
    require(is_valid, "{}={} must be {} integers >= {}", name, values, axis_count, minimum)
    return listed * (axis_count // len(listed))


def require_floats(*tensors: TensorInfo | None) -> None:
    present = [tensor for tensor in tensors if tensor is not None]
    dtypes = {tensor.dtype for tensor in present}
    is_float = len(dtypes) == 1 and present[0].dtype.is_floating_point
    require(is_float, "the tensors must share one floating-point dtype; got {}", dtypes)
    require(all(tensor.size for tensor in present), "a tensor is empty")


def require_shapes(shape: Sequence[int], **tensors: TensorInfo | None) -> None:
    expected = tuple(shape)
    for name, tensor in tensors.items():
        actual = expected if tensor is None else tensor.shape
        require(actual == expected, "{} must have shape {}; got {}", name, expected, actual)


def require_feature_map(tensor: TensorInfo, axis_count: int) -> None:
    require_floats(tensor)
    ranks = (axis_count + 1, axis_count + 2)
    require(tensor.rank in ranks, "self must have a rank in {}; got shape {}", ranks, tensor.shape)
