"""Run a full forward pass of any network with the engine's convolution and pooling kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bids_xai.engine.graph.nodes import (
    Interceptor,
    UnsupportedModelError,
    bind_arguments,
    get_mutated_tensors,
    get_operator_name,
)
from bids_xai.engine.graph.operators import canonicalize_call, is_convolution, is_pooling
from bids_xai.engine.graph.pooling import Pooling
from bids_xai.engine.kernels.convolution import ConvolutionKernel
from bids_xai.engine.memory import shares_memory


def build_fast_layer(
    operator: Any, arguments: Mapping[str, Any]
) -> Callable[[Tensor], Tensor] | None:
    """Return the engine's kernel for a call, as a function of its first argument, or None."""
    name = get_operator_name(operator)
    if is_convolution(name, arguments):
        return ConvolutionKernel(arguments)
    return Pooling(operator, arguments) if is_pooling(name, arguments) else None


class FastKernelMode(Interceptor):
    """Replaces operators with the kernels of `build_fast_layer`, without gradients.

    A network that needs an unsupported feature raises, and must be run outside this mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self.copied_storages = WeakIdKeyDictionary()

    def intercept(self, operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        arguments = bind_arguments(operator, args, kwargs)
        if any(
            value.untyped_storage() in self.copied_storages
            for value in get_mutated_tensors(operator, arguments)
        ):
            raise UnsupportedModelError("it changes a tensor in place after reshaping it")
        if layer := build_fast_layer(*canonicalize_call(operator, arguments)):
            output = layer(args[0])
            if isinstance(layer, Pooling) and layer.is_maximum:
                # Return the indices as a meta tensor, so that any use of them raises.
                return output, torch.empty(output.shape, dtype=torch.long, device="meta")
            return output
        if str(operator) in ("aten.view.default", "aten._unsafe_view.default"):
            return self._view_or_copy(*args)
        if any(isinstance(value, Tensor) and value.is_meta for value in arguments.values()):
            raise UnsupportedModelError("it uses the indices of max pooling")
        return operator(*args, **kwargs)

    def _view_or_copy(self, tensor: Tensor, shape: list[int]) -> Tensor:
        """Reshape `tensor`, and record it if the channels-last layout forced a copy."""
        reshaped = tensor.reshape(shape)
        if not shares_memory(reshaped, tensor):
            self.copied_storages[tensor.untyped_storage()] = self.copied_storages[
                reshaped.untyped_storage()
            ] = True
        return reshaped
