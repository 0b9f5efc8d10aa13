"""Every private or backend-specific call into torch, with a public fallback.

Each symbol is looked up when it is used, so a release of torch that removes one costs speed and
does not stop a run. This module imports nothing from bids_xai.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:
    TorchDispatchMode = object  # type: ignore[assignment, misc]

logger = logging.getLogger(__name__)

INTERCEPTION_SYMBOLS = ("utils._python_dispatch.TorchDispatchMode", "ops.aten.add.Tensor._schema")
"""Dispatch modes and operator schemas. Without either, `DispatchMode` intercepts nothing."""


def find_symbol(path: str) -> Any:
    """Return the attribute of `torch` at the dotted `path`, or None if this release lacks it."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return None


def supports_onednn(weight: Tensor) -> bool:
    """Return whether oneDNN is available for a layer with `weight`: float32, on the CPU."""
    if not weight.is_cpu or weight.dtype != torch.float32:
        return False
    is_available = find_symbol("backends.mkldnn.is_available")
    return is_available is not None and is_available()


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Compute a 2D or 3D convolution, by oneDNN where that is possible.

    For a small batch, `conv2d` and `conv3d` select a kernel that is several times slower.

    Args:
        features: The input, (batch, channels, *spatial axes).
        weight, bias, groups: As for `conv3d`.
        padding, stride, dilation: One value for each spatial axis.

    Returns:
        The output, which is channels-last if `weight` is.
    """
    onednn_convolution = find_symbol("mkldnn_convolution")
    if onednn_convolution is not None and supports_onednn(weight):
        return onednn_convolution(features, weight, bias, padding, stride, dilation, groups)
    convolution = functional.conv2d if features.ndim == 4 else functional.conv3d
    output = convolution(features, weight, bias, stride, padding, dilation, groups)
    memory_format = torch.channels_last if features.ndim == 4 else torch.channels_last_3d
    if weight.is_contiguous(memory_format=memory_format):
        return output.contiguous(memory_format=memory_format)
    return output


def apply_linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `rows @ weight.T + bias`. On AMD processors, oneDNN takes half the time of MKL."""
    onednn_linear = find_symbol("ops.mkldnn._linear_pointwise")
    if onednn_linear is not None and supports_onednn(weight):
        return onednn_linear(rows, weight, bias, "none", [], "")
    return functional.linear(rows, weight, bias)


def supports_cpu_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16, and ONEDNN_MAX_CPU_ISA lets oneDNN use it.

    If torch cannot tell, the result is False: float32 is correct on any CPU.
    """
    paths = ("cpu._is_avx512_bf16_supported", "ops.mkldnn._is_mkldnn_bf16_supported")
    return all(check is not None and check() for check in map(find_symbol, paths))


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 shortcuts, and make cuDNN deterministic, for the whole process.

    A backend without an `fp32_precision` setting is left to `set_float32_matmul_precision`.
    """
    paths = ["backends.mkldnn.conv", "backends.mkldnn.matmul", "backends.cuda.matmul"]
    if torch.cuda.is_available():
        paths.append("backends.cudnn.conv")
    backends = [
        backend for backend in map(find_symbol, paths) if hasattr(backend, "fp32_precision")
    ]
    saved_precisions = [(backend, backend.fp32_precision) for backend in backends]
    saved_deterministic = torch.backends.cudnn.deterministic
    saved_matmul_precision = "highest"
    # The getter raises if the global setting and a backend's setting disagree.
    with suppress(RuntimeError):
        saved_matmul_precision = torch.get_float32_matmul_precision()
    if saved_matmul_precision != "highest":
        torch.set_float32_matmul_precision("highest")
    for backend, precision in saved_precisions:
        if precision != "none":
            backend.fp32_precision = "ieee"
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = saved_deterministic
        if saved_matmul_precision != "highest":
            torch.set_float32_matmul_precision(saved_matmul_precision)
        for backend, precision in saved_precisions:
            # A backend that inherited its setting must continue to inherit it.
            backend.fp32_precision = "none"
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that is safe in threads, and sees the operators of TorchScript modules.

    Without `INTERCEPTION_SYMBOLS` it sees no operator, so tracing fails and full passes are used.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler at the first operator, which takes seconds."""
        return False

    def __enter__(self) -> Self:
        push = find_symbol("_C._push_on_torch_dispatch_stack")
        pop = find_symbol("_C._pop_torch_dispatch_stack")
        with ExitStack() as stack:
            stack.enter_context(_disable_script_fusion())
            if any(find_symbol(path) is None for path in INTERCEPTION_SYMBOLS):
                warn_no_interception()
            elif push is None or pop is None:
                super().__enter__()
                stack.push(super().__exit__)
            else:
                # The inherited method also sets global flags, which two threads would leave set.
                push(self)
                stack.callback(pop, None)
            self.exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self.exit_stack.close()


@cache
def warn_no_interception() -> None:
    """Log the warning once in each process."""
    logger.warning(
        "torch %s has no dispatch modes or no operator schemas. Explanations use full forward "
        "passes, and a network must return logits, not probabilities. Install the version of torch "
        "in constraints.txt.",
        torch.__version__,
    )


def _disable_script_fusion() -> AbstractContextManager:
    """TorchScript's fused kernels bypass dispatch modes."""
    optimized_execution = find_symbol("jit.optimized_execution")
    return nullcontext() if optimized_execution is None else optimized_execution(False)


def get_script_arguments(forward: Callable) -> list[Any] | None:
    """Return the schema arguments, without `self`, if `forward` is TorchScript; otherwise None."""
    script_method_type = find_symbol("ScriptMethod")
    if script_method_type is not None and isinstance(forward, script_method_type):
        return forward.schema.arguments[1:]
    return None


def unwrap_compiled_module(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that `torch.compile` wrapped in `module`, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def get_schema(operator: Any) -> Any:
    """Return the schema of the ATen overload `operator`, with `arguments` and `is_mutable`."""
    return operator._schema


def get_overload_name(operator: Any) -> str:
    """Return the overload name of the ATen `operator`: "Tensor" for `aten.add.Tensor`."""
    return str(operator).rpartition(".")[2]


def find_aten_operator(name: str, overload_name: str) -> Any:
    """Return `torch.ops.aten.<name>.<overload_name>`, or None if that is not an operator."""
    packet: Any = getattr(torch.ops.aten, name, None)
    if hasattr(packet, "overloads") and overload_name in packet.overloads():
        return getattr(packet, overload_name, None)
    return None


class FullPrecision:
    """A context manager that disables TF32 and bfloat16 shortcuts and makes cuDNN deterministic.

    torch's settings are process-wide, so they are reference-counted: the first thread to enter sets
    them, and the last to exit restores them.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.exit_stack.enter_context(use_full_precision())
            self.reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if not self.reference_count:
                self.exit_stack.close()


FULL_PRECISION = FullPrecision()
