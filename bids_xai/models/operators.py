"""The allow-list of operators for a stored graph. None reads a file, runs code or has state."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import UnionType
from typing import Any, get_args, get_origin

import torch

from bids_xai.models.shape_rules import layers, reductions, spatial, views
from bids_xai.models.shape_rules.common import (
    Bound,
    Inference,
    TensorInfo,
    broadcast_shapes,
    require,
)
from bids_xai.torch_compat import find_aten_operator

Rule = Callable[..., Inference]
MAX_INTEGER_ARGUMENT = 2**31 - 1
"""Several kernels narrow their integer arguments to 32 bits."""

LAYER_RULES: dict[str, Rule] = {
    "convolution.default": layers.infer_convolution,
    "addmm.default": layers.infer_addmm,
    "addmv.default": layers.infer_addmv,
    "baddbmm.default": layers.infer_baddbmm,
    "bmm.default": layers.infer_bmm,
    "dot.default": layers.infer_dot,
    "mm.default": layers.infer_mm,
    "mv.default": layers.infer_mv,
    "native_batch_norm.default": layers.infer_batch_norm,
    "native_group_norm.default": layers.infer_group_norm,
    "native_layer_norm.default": layers.infer_layer_norm,
    "_softmax.default": layers.infer_softmax,
    "_log_softmax.default": layers.infer_softmax,
    "_safe_softmax.default": layers.infer_safe_softmax,
    "glu.default": layers.infer_glu,
    "log_sigmoid_forward.default": layers.infer_log_sigmoid,
    "amax.default": reductions.infer_extremum,
    "amin.default": reductions.infer_extremum,
    "linalg_vector_norm.default": reductions.infer_vector_norm,
    "logsumexp.default": reductions.infer_logsumexp,
    "max.default": reductions.infer_full_extremum,
    "max.dim": reductions.infer_extremum_with_indices,
    "mean.default": reductions.infer_full_mean,
    "mean.dim": reductions.infer_mean,
    "min.default": reductions.infer_full_extremum,
    "min.dim": reductions.infer_extremum_with_indices,
    "std.correction": reductions.infer_variance,
    "sum.default": reductions.infer_full_sum,
    "sum.dim_IntList": reductions.infer_sum,
    "var.correction": reductions.infer_variance,
    "var_mean.correction": reductions.infer_variance_and_mean,
}
POOL_RULES: dict[str, Rule] = {
    f"{pattern.format(axis_count)}.default": partial(rule, axis_count)
    for axis_count in (2, 3)
    for pattern, rule in (
        ("max_pool{}d_with_indices", spatial.infer_max_pool),
        ("avg_pool{}d", spatial.infer_average_pool),
        ("adaptive_max_pool{}d", spatial.infer_adaptive_max_pool),
        ("adaptive_avg_pool{}d", spatial.infer_adaptive_average_pool),
        ("_adaptive_avg_pool{}d", spatial.infer_adaptive_average_pool),
    )
}
VIEW_RULES: dict[str, Rule] = {
    "expand.default": views.infer_expand,
    "permute.default": views.infer_permute,
    "select.int": views.infer_select,
    "slice.Tensor": views.infer_slice,
    "split.Tensor": views.infer_split,
    "split_with_sizes.default": views.infer_split_with_sizes,
    "squeeze.default": views.infer_full_squeeze,
    "squeeze.dim": views.infer_single_squeeze,
    "squeeze.dims": views.infer_squeeze,
    "t.default": views.infer_matrix_transpose,
    "transpose.int": views.infer_transpose,
    "unbind.int": views.infer_unbind,
    "unsqueeze.default": views.infer_unsqueeze,
}
"""The result shares the memory of `self`."""
RESHAPE = "reshape.default"
"""A view or a copy, depending on the strides of `self`."""
COPY_RULES: dict[str, Rule] = {
    RESHAPE: views.infer_reshape,
    "_to_copy.default": views.infer_cast,
    "cat.default": views.infer_cat,
    "constant_pad_nd.default": spatial.infer_constant_pad,
    "flip.default": views.infer_flip,
    "index.Tensor": views.infer_index,
    "index_select.default": views.infer_index_select,
    "reflection_pad2d.default": partial(spatial.infer_reflection_pad, 2),
    "reflection_pad3d.default": partial(spatial.infer_reflection_pad, 3),
    "repeat.default": views.infer_repeat,
    "replication_pad2d.default": partial(spatial.infer_replication_pad, 2),
    "replication_pad3d.default": partial(spatial.infer_replication_pad, 3),
    "roll.default": views.infer_roll,
    "stack.default": views.infer_stack,
    "upsample_bilinear2d.default": spatial.infer_bilinear,
    "upsample_nearest2d.default": spatial.infer_nearest_2d,
    "upsample_nearest3d.default": spatial.infer_nearest_3d,
    "upsample_trilinear3d.default": spatial.infer_trilinear,
}
RULES = LAYER_RULES | POOL_RULES | VIEW_RULES | COPY_RULES

_POINTWISE_BY_OVERLOAD = {
    "default": """
        relu leaky_relu _prelu_kernel elu celu gelu silu mish softplus sigmoid tanh threshold
        hardtanh hardsigmoid hardswish hardshrink softshrink clamp clamp_min clamp_max
        abs neg sign sgn reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit
        logaddexp logaddexp2 erf erfc erfinv lgamma digamma special_entr
        sin cos tan sinh cosh sinc asin acos atan atan2 asinh acosh atanh hypot deg2rad rad2deg
        floor ceil round trunc frac maximum minimum fmax fmin addcmul addcdiv heaviside
        isnan isinf isposinf isneginf nan_to_num signbit
        logical_and logical_or logical_xor logical_not bitwise_not
    """,
    "Tensor": """
        add sub mul div remainder fmod eq ne lt le gt ge clamp clamp_min clamp_max lerp xlogy
        copysign bitwise_and bitwise_or bitwise_xor
    """,
    "Scalar": """
        add sub rsub mul div remainder fmod eq ne lt le gt ge pow lerp masked_fill copysign
        bitwise_and bitwise_or bitwise_xor
    """,
    "Tensor_Scalar": "pow",
    "Tensor_Tensor": "pow",
    "Tensor_mode": "div",
    "Scalar_mode": "div",
    "decimals": "round",
    "self": "where",
}
POINTWISE = {
    f"{name}.{overload}"
    for overload, names in _POINTWISE_BY_OVERLOAD.items()
    for name in names.split()
}
"""Each takes constant time for an element, whatever its arguments."""
DIVISIONS = ("div.", "remainder.", "fmod.")
"""On integers, the processor traps if the lowest value is divided by -1."""

POOLS = {name.partition(".")[0] for name in POOL_RULES}
DATA_MOVEMENT_OPERATORS = {name.partition(".")[0] for name in VIEW_RULES | COPY_RULES} | {
    "view",
    "_unsafe_view",
}


@cache
def find_operator(name: str) -> Any:
    """Return the ATen operator for a `name` such as "add.Tensor".

    Raises:
        ValueError: If the operator is not on the allow-list.
    """
    is_allowed = name in RULES or name in POINTWISE
    require(is_allowed, "the operator {} is not among those that a model may use", name)
    packet, _, overload = name.partition(".")
    return find_aten_operator(packet, overload)


def infer_call(name: str, arguments: Mapping[str, Any]) -> Inference:
    """Check one call, and return its results and cost.

    Args:
        name: The operator, such as "add.Tensor".
        arguments: By ATen name, with a `TensorInfo` for each tensor.

    Raises:
        ValueError: If the operator is not allowed, or its arguments are invalid.
    """
    operator = find_operator(name)
    if name in POINTWISE:
        return _infer_pointwise(name, operator, arguments)
    parameters = _get_parameters(name)
    for key, value in arguments.items():
        require(key in parameters, "it has no argument {!r}", key)
        require(_has_type(value, parameters[key].annotation), "{}={} is invalid", key, value)
    for key, parameter in parameters.items():
        require(key in arguments or parameter.default is not parameter.empty, "{} is missing", key)
    return RULES[name](**arguments)


@cache
def _get_parameters(name: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(RULES[name]).parameters


def _has_type(value: object, annotation: Any) -> bool:
    if annotation is int:
        return type(value) is int and abs(value) <= MAX_INTEGER_ARGUMENT
    if annotation is Bound:
        return type(value) is int and -(2**63) <= value < 2**63
    if annotation is float:
        return isinstance(value, float | bool) or _has_type(value, Bound)
    if isinstance(annotation, UnionType):
        return any(_has_type(value, option) for option in get_args(annotation))
    if get_origin(annotation) is list:
        (item_type,) = get_args(annotation)
        return isinstance(value, list) and all(_has_type(item, item_type) for item in value)
    return isinstance(value, annotation)


def _infer_pointwise(name: str, operator: Any, arguments: Mapping[str, Any]) -> Inference:
    """torch checks the arguments and promotes the dtypes, on tensors of one element."""
    tensors = {key: value for key, value in arguments.items() if isinstance(value, TensorInfo)}
    require(tensors, "it has no tensor argument")
    shape = broadcast_shapes([tensor.shape for tensor in tensors.values()])
    if name.startswith(DIVISIONS) and (arguments.get("rounding_mode") or "div" not in name):
        has_float = any(tensor.dtype.is_floating_point for tensor in tensors.values())
        require(has_float, "integer division is not allowed")
    samples = {
        key: torch.ones((1,) * min(tensor.rank, 1), dtype=tensor.dtype, device="cpu")
        for key, tensor in tensors.items()
    }
    try:
        sample = operator(**{**arguments, **samples})
    except (RuntimeError, TypeError, OverflowError) as error:
        raise ValueError(str(error).partition("\n")[0]) from error
    return Inference(TensorInfo(shape, sample.dtype))
