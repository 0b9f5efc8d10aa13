"""Rules for operators that reduce dimensions."""

import torch

from bids_xai.models.shape_rules.common import (
    Dims,
    Inference,
    TensorInfo,
    require,
    require_floats,
    wrap_dims,
)


def _reduce_shape(tensor: TensorInfo, dim: Dims | None, keepdim: bool) -> tuple[int, ...]:
    require(tensor.size, "self is empty")
    dims = range(tensor.rank) if dim is None or dim == [] else wrap_dims(dim, tensor.rank)
    if keepdim:
        return tuple(1 if axis in dims else length for axis, length in enumerate(tensor.shape))
    return tuple(length for axis, length in enumerate(tensor.shape) if axis not in dims)


def infer_sum(
    self: TensorInfo, dim: Dims | None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Inference:
    dtype = dtype or (self.dtype if self.dtype.is_floating_point else torch.int64)
    return Inference(TensorInfo(_reduce_shape(self, dim, keepdim), dtype))


def infer_full_sum(self: TensorInfo, dtype: torch.dtype | None = None) -> Inference:
    return infer_sum(self, None, dtype=dtype)


def infer_mean(
    self: TensorInfo, dim: Dims | None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Inference:
    output = TensorInfo(_reduce_shape(self, dim, keepdim), dtype or self.dtype)
    require_floats(output)
    return Inference(output)


def infer_full_mean(self: TensorInfo, dtype: torch.dtype | None = None) -> Inference:
    return infer_mean(self, None, dtype=dtype)


def infer_logsumexp(self: TensorInfo, dim: Dims, keepdim: bool = False) -> Inference:
    require(dim != [], "dim must not be empty")
    return infer_mean(self, dim, keepdim)._replace(workspace_bytes=self.byte_count)


def infer_vector_norm(
    self: TensorInfo,
    ord: float = 2,
    dim: Dims | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Inference:
    require_floats(self)
    return infer_mean(self, dim, keepdim, dtype)


def infer_variance(
    self: TensorInfo,
    dim: Dims | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Inference:
    return infer_mean(self, dim, keepdim)


def infer_variance_and_mean(
    self: TensorInfo,
    dim: Dims | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Inference:
    require_floats(self)
    return Inference([self.with_shape(_reduce_shape(self, dim, keepdim))] * 2)


def infer_extremum(self: TensorInfo, dim: Dims = [], keepdim: bool = False) -> Inference:  # noqa: B006
    return Inference(self.with_shape(_reduce_shape(self, dim, keepdim)))


def infer_full_extremum(self: TensorInfo) -> Inference:
    return infer_extremum(self)


def infer_extremum_with_indices(self: TensorInfo, dim: int, keepdim: bool = False) -> Inference:
    shape = _reduce_shape(self, dim, keepdim)
    return Inference([self.with_shape(shape), TensorInfo(shape, torch.int64)])
