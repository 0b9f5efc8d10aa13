"""Rules for operators that reshape, index, split, join or cast tensors."""

import math

import torch

from bids_xai.models.shape_rules.common import (
    Bound,
    Inference,
    TensorInfo,
    broadcast_shapes,
    replace_dim,
    require,
    require_shapes,
    wrap_dim,
    wrap_dims,
)

MAX_RESULT_COUNT = 4096
"""Of one `split` or `unbind`."""
RESULT_COST = 1000
"""Element operations that take as long as the creation of one tensor object."""


def infer_reshape(self: TensorInfo, shape: list[int]) -> Inference:
    known_size = math.prod(length for length in shape if length != -1)
    resolved = [self.size // max(known_size, 1) if length == -1 else length for length in shape]
    is_valid = min(resolved, default=0) >= 0 and shape.count(-1) <= (known_size > 0)
    is_valid = is_valid and math.prod(resolved) == self.size
    require(is_valid, "shape={} does not match shape {}", shape, self.shape)
    return Inference(self.with_shape(resolved))


def infer_squeeze(self: TensorInfo, dim: list[int]) -> Inference:
    dims = wrap_dims(dim, self.rank)
    shape = [length for axis, length in enumerate(self.shape) if length != 1 or axis not in dims]
    return Inference(self.with_shape(shape))


def infer_single_squeeze(self: TensorInfo, dim: int) -> Inference:
    return infer_squeeze(self, [dim])


def infer_full_squeeze(self: TensorInfo) -> Inference:
    return infer_squeeze(self, list(range(self.rank)))


def infer_unsqueeze(self: TensorInfo, dim: int) -> Inference:
    dim = wrap_dim(dim, self.rank + 1)
    return Inference(self.with_shape((*self.shape[:dim], 1, *self.shape[dim:])))


def infer_expand(self: TensorInfo, size: list[int], implicit: bool = False) -> Inference:
    new_count = len(size) - self.rank
    require(new_count >= 0, "size={} is shorter than shape {}", size, self.shape)
    shape = size[:new_count]
    for length, requested in zip(self.shape, size[new_count:], strict=True):
        is_valid = length == 1 or requested in (-1, length)
        require(is_valid, "shape {} does not expand to size={}", self.shape, size)
        shape.append(length if requested == -1 else requested)
    require(min(shape, default=0) >= 0, "size={} has a negative length", size)
    return Inference(self.with_shape(shape))


def infer_repeat(self: TensorInfo, repeats: list[int]) -> Inference:
    is_valid = len(repeats) >= self.rank and min(repeats, default=0) >= 0
    require(is_valid, "repeats={} does not match shape {}", repeats, self.shape)
    shape = (1,) * (len(repeats) - self.rank) + self.shape
    pairs = zip(shape, repeats, strict=True)
    return Inference(self.with_shape([length * count for length, count in pairs]))


def infer_slice(
    self: TensorInfo, dim: int, start: Bound | None, end: Bound | None, step: int
) -> Inference:
    dim = wrap_dim(dim, self.rank)
    require(step >= 1, "step must be >= 1; got {}", step)
    return Inference(replace_dim(self, dim, len(range(self.shape[dim])[start:end:step])))


def infer_select(self: TensorInfo, dim: int, index: int) -> Inference:
    dim = wrap_dim(dim, self.rank)
    is_valid = -self.shape[dim] <= index < self.shape[dim]
    require(is_valid, "index={} is out of range for dim={} of shape {}", index, dim, self.shape)
    return Inference(replace_dim(self, dim))


def infer_split_with_sizes(self: TensorInfo, split_sizes: list[int], dim: int) -> Inference:
    dim = wrap_dim(dim, self.rank)
    is_valid = min(split_sizes, default=-1) >= 0 and sum(split_sizes) == self.shape[dim]
    require(is_valid, "split_sizes={} do not sum to {}", split_sizes, self.shape[dim])
    parts = {length: replace_dim(self, dim, length) for length in set(split_sizes)}
    results = [parts[length] for length in split_sizes]
    return Inference(results, element_operation_count=RESULT_COST * len(results))


def infer_split(self: TensorInfo, split_size: int, dim: int) -> Inference:
    length = self.shape[wrap_dim(dim, self.rank)]
    is_valid = split_size >= 1 and length <= split_size * MAX_RESULT_COUNT
    require(is_valid, "split_size={} must give 1 to {} parts", split_size, MAX_RESULT_COUNT)
    count, remainder = divmod(length, split_size)
    return infer_split_with_sizes(self, [split_size] * count + [remainder] * (remainder > 0), dim)


def infer_unbind(self: TensorInfo, dim: int) -> Inference:
    dim = wrap_dim(dim, self.rank)
    count = self.shape[dim]
    require(
        count <= MAX_RESULT_COUNT, "it has {} results; the limit is {}", count, MAX_RESULT_COUNT
    )
    return Inference([replace_dim(self, dim)] * count, element_operation_count=RESULT_COST * count)


def _check_index(index: TensorInfo, length: int, minimum: int) -> None:
    """Computed indices have no values yet. torch checks their bounds when it uses them."""
    is_integer = index.dtype in (torch.int64, torch.int32)
    require(is_integer, "an index must be int64 or int32; got {}", index.dtype)
    if index.stored is not None and index.size:
        low, high = map(int, index.stored.aminmax())
        is_valid = minimum <= low and high < length
        require(is_valid, "indices {} to {} are out of range for length {}", low, high, length)


def infer_index_select(self: TensorInfo, dim: int, index: TensorInfo) -> Inference:
    dim = wrap_dim(dim, self.rank)
    require(index.rank <= 1, "index must be a vector; got shape {}", index.shape)
    _check_index(index, self.shape[dim], 0)
    return Inference(replace_dim(self, dim, index.size))


def infer_index(self: TensorInfo, indices: list[TensorInfo | None]) -> Inference:
    index_shapes: dict[int, tuple[int, ...]] = {}
    axis = 0
    for index in indices:
        require(axis < self.rank, "too many indices for shape {}", self.shape)
        axis_count = 1
        if index is not None and index.dtype == torch.bool and index.stored is not None:
            axis_count = max(index.rank, 1)
            require_shapes(self.shape[axis : axis + axis_count], mask=index)
            selected = (int(index.stored.count_nonzero()),)
            index_shapes |= dict.fromkeys(range(axis, axis + axis_count), selected)
        elif index is not None:
            _check_index(index, self.shape[axis], -self.shape[axis])
            index_shapes[axis] = index.shape
        axis += axis_count
    require(index_shapes, "indices holds no tensor")
    remaining = [length for axis, length in enumerate(self.shape) if axis not in index_shapes]
    are_adjacent = max(index_shapes) - min(index_shapes) < len(index_shapes)
    position = min(index_shapes) if are_adjacent else 0
    remaining[position:position] = broadcast_shapes(list(index_shapes.values()))
    return Inference(self.with_shape(remaining))


def infer_permute(self: TensorInfo, dims: list[int]) -> Inference:
    require(len(dims) == self.rank, "dims={} does not match shape {}", dims, self.shape)
    return Inference(self.with_shape([self.shape[dim] for dim in wrap_dims(dims, self.rank)]))


def infer_transpose(self: TensorInfo, dim0: int, dim1: int) -> Inference:
    dims = list(range(self.rank))
    dims[wrap_dim(dim0, self.rank)] = dim1
    dims[wrap_dim(dim1, self.rank)] = dim0
    return infer_permute(self, dims)


def infer_matrix_transpose(self: TensorInfo) -> Inference:
    require(self.rank <= 2, "self must have rank <= 2; got shape {}", self.shape)
    return Inference(self.with_shape(self.shape[::-1]))


def infer_flip(self: TensorInfo, dims: list[int]) -> Inference:
    wrap_dims(dims, self.rank)
    return Inference(self.with_shape(self.shape))


def infer_roll(self: TensorInfo, shifts: list[int], dims: list[int]) -> Inference:
    require(len(shifts) == max(len(dims), 1), "shifts={} does not match dims={}", shifts, dims)
    for dim in dims:
        wrap_dim(dim, self.rank)
    return Inference(self.with_shape(self.shape), 0, self.size * len(shifts), self.byte_count)


def infer_cat(tensors: list[TensorInfo], dim: int) -> Inference:
    require(tensors, "tensors is empty")
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    # torch skips tensors of shape (0,), whatever the rank of the others.
    parts = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors
    dim = wrap_dim(dim, parts[0].rank)
    remainders = {(part.rank, replace_dim(part, dim).shape) for part in parts}
    require(len(remainders) == 1, "the shapes of tensors differ outside dim={}", dim)
    output = replace_dim(parts[0], dim, sum(part.shape[dim] for part in parts))
    return Inference(TensorInfo(output.shape, dtype))


def infer_stack(tensors: list[TensorInfo], dim: int) -> Inference:
    require(tensors, "tensors is empty")
    dim = wrap_dim(dim, tensors[0].rank + 1)
    parts = [part.with_shape((*part.shape[:dim], 1, *part.shape[dim:])) for part in tensors]
    require(len({tensor.shape for tensor in tensors}) == 1, "the shapes of tensors differ")
    return infer_cat(parts, dim)


def infer_cast(self: TensorInfo, dtype: torch.dtype | None = None) -> Inference:
    return Inference(TensorInfo(self.shape, dtype or self.dtype))
