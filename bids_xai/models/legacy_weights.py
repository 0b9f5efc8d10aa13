"""Read weights in the two formats that torch no longer loads safely, without running their code.

These are TorchScript archives, and the stream of pickles that `torch.save` wrote before torch 1.6.
"""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import torch
from torch import Tensor

HEADER_PICKLE_COUNT = 3
"""A magic number, a protocol version and a description of the system."""
STORAGE_HEADER_BYTES = 8


def read_script_archive(path: Path) -> dict[str, Tensor]:
    """Return the tensors of the TorchScript archive at `path`, keyed as in `state_dict`."""
    with ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as stream:
            unpickler = _RestrictedUnpickler(stream, path)
            module = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{root}/data/{key}") as stream:
                _fill_storage(storage, stream)
    return dict(_iterate_tensors(module, prefix=""))


def read_pickle_stream(path: Path) -> dict[str, Tensor]:
    """Return the state dict that torch 1.5 or earlier saved at `path`."""
    with path.open("rb") as stream:
        for _ in range(HEADER_PICKLE_COUNT):
            _RestrictedUnpickler(stream, path).load()
        unpickler = _RestrictedUnpickler(stream, path)
        state_dict = unpickler.load()
        for key in _RestrictedUnpickler(stream, path).load():
            stream.read(STORAGE_HEADER_BYTES)
            _fill_storage(unpickler.storages[key], stream)
    return dict(state_dict)


class _ModuleState:
    """Replaces every scripted class. Unpickling fills its `__dict__` with children and tensors."""


def _rebuild_tensor(
    storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> Tensor:
    return storage.as_strided(shape, strides, offset)


_ALLOWED_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "torch.FloatStorage": torch.float32,
    "torch.LongStorage": torch.int64,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds tensors as views of `storages`, which the caller then fills."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        super().__init__(stream)
        self.path = path
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return _ModuleState
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(
                f"{self.path} refers to {module}.{name}; only {', '.join(_ALLOWED_GLOBALS)} are "
                "allowed. Replace the file with its published version."
            )
        return _ALLOWED_GLOBALS[f"{module}.{name}"]

    def persistent_load(self, storage_id: Any) -> Tensor:
        _, dtype, key, _, element_count, *_ = storage_id
        return self.storages.setdefault(key, torch.empty(element_count, dtype=dtype))


def _fill_storage(storage: Tensor, stream: IO[bytes]) -> None:
    storage.copy_(torch.frombuffer(bytearray(stream.read(storage.nbytes)), dtype=storage.dtype))


def _iterate_tensors(module: _ModuleState, *, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            yield prefix + name, value
        elif isinstance(value, _ModuleState):
            yield from _iterate_tensors(value, prefix=f"{prefix}{name}.")
