"""Classify ATen operators by name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bids_xai.engine.graph.nodes import Node, get_operator_name
from bids_xai.torch_compat import get_schema

aten = torch.ops.aten

RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "reshape", "squeeze", "unsqueeze"}
SELECTIONS = RESHAPES | {"slice", "select", "permute", "transpose", "flip"}
"""Operators that only select and rearrange voxels."""
MAX_POOLS = {"max_pool2d_with_indices", "max_pool3d_with_indices"}
AVERAGE_POOLS = {"avg_pool2d", "avg_pool3d"}
ACTIVATIONS = {
    *("relu", "leaky_relu", "_prelu_kernel", "elu", "celu", "gelu", "silu", "mish", "softplus"),
    *("sigmoid", "tanh", "hardtanh", "hardsigmoid", "hardswish", "clamp", "clamp_min", "clamp_max"),
}
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "maximum", "minimum"}
BATCH_NORMS = {
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
}


def canonicalize_call(operator: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Map the device- and exporter-specific variants of a layer to one operator."""
    name = get_operator_name(operator)
    if name == "_convolution":
        canonical_operator = aten.convolution.default
    elif name in BATCH_NORMS and not arguments.get("training"):
        canonical_operator = aten.native_batch_norm.default
        arguments = {
            "eps": arguments.get("epsilon"),
            "training": False,
            "momentum": 0.0,
        } | arguments
    else:
        return operator, arguments
    return canonical_operator, {
        argument.name: arguments[argument.name]
        for argument in get_schema(canonical_operator).arguments
    }


def is_identity(name: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a call returns the values of its tensor `self`, in the same shape."""
    tensor = arguments.get("self")
    if not isinstance(tensor, Tensor):
        return False
    if name == "_to_copy":
        requested = arguments.get("dtype") or tensor.dtype, arguments.get("device") or tensor.device
        return requested == (tensor.dtype, tensor.device)
    if name == "as_strided_":  # Global pooling of a channels-last tensor ends with this.
        strides = zip(tensor.shape, tensor.stride(), arguments["stride"], strict=False)
        is_same_region = (
            tuple(arguments["size"]) == tensor.shape and arguments["storage_offset"] is None
        )
        return is_same_region and all(
            length == 1 or old_stride == new_stride for length, old_stride, new_stride in strides
        )
    if name in ("view", "_unsafe_view"):
        return tuple(arguments.get("size", [-1])) == tensor.shape
    return name in ("alias", "detach", "clone")


def is_unary(node: Node) -> bool:
    """Return whether every argument except the first is a constant."""
    first, *others = node.arguments.values()
    return node.inputs == [first] and not any(isinstance(argument, Node) for argument in others)


def is_batch_norm(node: Node) -> bool:
    """Return whether `node` is batch normalisation with fixed statistics.

    Instance normalisation uses the same operator without them.
    """
    return (
        node.name == "native_batch_norm"
        and not (node.arguments["training"] or node.result_index)
        and is_unary(node)
    )


def is_continuous_pointwise(node: Node) -> bool:
    """Return whether `node` is a continuous elementwise operator.

    Step functions are excluded: rounding in background + delta could cross the discontinuity.
    """
    elementwise = node.name in ACTIVATIONS | ARITHMETIC and not node.arguments.get("rounding_mode")
    return elementwise or is_batch_norm(node)


def is_convolution(name: str, arguments: Mapping[str, Any]) -> bool:
    """Return whether the call is a 2D or 3D convolution that is not transposed."""
    return (
        name == "convolution"
        and not arguments["transposed"]
        and len(arguments["weight"].shape) in (4, 5)
    )


def is_pooling(name: str, arguments: Mapping[str, Any]) -> bool:
    """Return whether the call is max or average pooling of a batch of feature maps."""
    spatial_axis_count = 2 if "2d" in name else 3
    return (
        name in MAX_POOLS | AVERAGE_POOLS and len(arguments["self"].shape) == 2 + spatial_axis_count
    )
