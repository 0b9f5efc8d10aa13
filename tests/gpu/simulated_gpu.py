"""A stand-in for CUDA that computes on the CPU, and enforces CUDA's rules on placement."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

SIMULATED_DEVICE = "cuda:99"
"""No real GPU has this index, so caches keyed by device never mix real and simulated tensors."""
DEVICE_PROPERTIES = {"device": torch.device(SIMULATED_DEVICE), "is_cuda": True, "is_cpu": False}
HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
DATA_DEPENDENT_SHAPES = {"nonzero", "bincount", "unique", "masked_select"}
INDEXING = {"__getitem__", "__setitem__"}
METADATA_CALLS = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "view_as"}
DEVICE_STORAGES = WeakIdKeyDictionary()
"""Placement belongs to a storage, so views share it. It outlives a mode, as cached tensors do."""


def is_on_device(tensor):
    return tensor.untyped_storage() in DEVICE_STORAGES


def _mark_on_device(result):
    for tensor in _list_tensors(result):
        DEVICE_STORAGES[tensor.untyped_storage()] = True
    return result


def _list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class SimulatedGpu(TorchFunctionMode):
    """Within this mode, `SIMULATED_DEVICE` is a device.

    Mixing its tensors with the CPU's raises, as does converting one to NumPy.

    Attributes:
        calls: The number of calls on the device, by function name.
        cpu_calls: The same for the CPU.
        synchronisations: The calls at which the host would wait for the device, by function name.
    """

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.cpu_calls = Counter()
        self.synchronisations = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "__get__":
            return self._get_property(function, args[0])
        if name in METADATA_CALLS:
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._transfer(args[0], args[1:] if name == "to" else ("cpu",), kwargs)
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs)
        tensors = _list_tensors((args, kwargs))
        if not any(map(is_on_device, tensors)):
            self.cpu_calls[name] += 1
            return function(*args, **kwargs)
        self._check_call(name, args, tensors)
        self.calls[name] += 1
        result = function(*args, **kwargs)
        return result if _is_copy(name, args) else _mark_on_device(result)

    def _get_property(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if not is_on_device(tensor):
            return getter(tensor)
        if name in DEVICE_PROPERTIES:
            return DEVICE_PROPERTIES[name]
        return _mark_on_device(getter(tensor))  # Autograd allocates `grad` outside this mode.

    def _transfer(self, tensor, args, kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_device = is_on_device(tensor) if device is None else device.type == "cuda"
        if args and isinstance(args[0], Tensor):
            to_device = is_on_device(args[0])
        changes_device = to_device != is_on_device(tensor)
        if changes_device and not non_blocking:
            self.synchronisations["to"] += 1
        memory_format = kwargs.get("memory_format", torch.preserve_format)
        result = tensor.to(dtype or tensor.dtype, copy=changes_device, memory_format=memory_format)
        return _mark_on_device(result) if to_device else result

    def _create(self, function, args, kwargs):
        if function is torch.as_tensor:
            tensor = torch.as_tensor(*args, dtype=kwargs.get("dtype"))
            return self._transfer(tensor, (kwargs["device"],), {})
        if torch.device(kwargs["device"]).type != "cuda":
            return function(*args, **kwargs)
        if function is torch.tensor:
            self.synchronisations["tensor"] += 1
        return _mark_on_device(function(*args, **kwargs | {"device": "cpu"}))

    def _check_call(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert a {SIMULATED_DEVICE} tensor to numpy; call cpu() first")
        if name in HOST_READS | DATA_DEPENDENT_SHAPES:
            self.synchronisations[name] += 1
        # CUDA accepts a CPU tensor without dimensions, as a scalar.
        has_cpu_tensor = any(tensor.ndim and not is_on_device(tensor) for tensor in tensors)
        if _is_copy(name, args):
            self.synchronisations[name] += has_cpu_tensor
        elif name in INDEXING and is_on_device(args[0]) and _are_on_device(args[2:]):
            self.synchronisations[name] += _is_blocking_index(args[1])
        elif has_cpu_tensor or any(isinstance(value, np.ndarray) for value in args):
            raise RuntimeError(f"{name}: expected one device, got {SIMULATED_DEVICE} and cpu")


def _is_copy(name, args):
    """Return whether a call is `copy_` or an assignment to a slice, which may cross devices."""
    if name != "__setitem__":
        return name == "copy_"
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    return not any(isinstance(part, Tensor | list | np.ndarray) for part in parts)


def _are_on_device(values):
    return all(is_on_device(tensor) or not tensor.ndim for tensor in _list_tensors(values))


def _is_blocking_index(index):
    """Return whether `index` must be uploaded, or is a mask whose count must be downloaded."""
    return any(
        not is_on_device(part) or part.dtype == torch.bool
        if isinstance(part, Tensor)
        else isinstance(part, list | np.ndarray)
        for part in (index if isinstance(index, tuple) else (index,))
    )
