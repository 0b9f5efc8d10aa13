"""The limits on a model directory, and the checks on its files and card that need no torch."""

import math
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bids_xai.core.input_spec import FIELDS_OF_VIEW_MM, InputSpec
from bids_xai.errors import BadDataError
from bids_xai.models.spec import NetworkSpec

MIB = 2**20
GIB = 2**30
MAX_JSON_BYTES = 32 * MIB
MAX_DIRECTORY_BYTES = 8 * GIB
MAX_FOLD_COUNT = 100
MAX_VOXEL_COUNT = 384**3
MAX_INPUT_VALUE_COUNT = 2**31
"""Voxels times channels."""
MAX_COORDINATE_MM = 10_000
MAX_CALL_COUNT = 200_000
"""Summed over the folds."""
MAX_RANK = 16
FULL_LIMIT_VOXEL_COUNT = 128**3
MIN_LIMIT_FRACTION = 1 / 8


class Cost(NamedTuple):
    """The cost of one forward pass of one image through one fold."""

    memory_bytes: int = 0
    multiply_add_count: int = 0
    """In convolutions and matrix products."""
    element_operation_count: int = 0
    """Values read, written or compared. One takes far longer than a multiply-add."""


MAX_COST = Cost(16 * GIB, 10**13, 2 * 10**11)


def get_cost_limit(voxel_count: int) -> Cost:
    """Return the limit for an imported graph on `voxel_count` voxels: less for a small input."""
    fraction = min(max(voxel_count / FULL_LIMIT_VOXEL_COUNT, MIN_LIMIT_FRACTION), 1)
    return Cost(*(int(maximum * fraction) for maximum in MAX_COST))


def check_cost(cost: Cost, limit: Cost) -> None:
    """Raise ValueError if any part of `cost` exceeds that of `limit`."""
    units = (("GiB of memory", GIB), ("multiply-adds", 1), ("element operations", 1))
    for actual, maximum, (unit, divisor) in zip(cost, limit, units, strict=True):
        if actual > maximum:
            raise ValueError(
                f"a forward pass needs at least {actual / divisor:.3g} {unit}; "
                f"the limit is {maximum / divisor:.3g}"
            )


def make_model_error(path: Path, cause: object) -> BadDataError:
    """Return the error for the model file `path`, which was rejected because of `cause`."""
    text = " ".join(str(cause).split())[:400]
    return BadDataError(
        f"{path}: the model is invalid ({text}). Copy its directory again, or ask its author to "
        "create it again with this version of bids_xai."
    )


def check_file_sizes(paths: Iterable[Path]) -> None:
    """Raise BadDataError unless a model's `paths` are regular files within the size limits."""
    total_bytes = 0
    for path in paths:
        status = path.stat()
        total_bytes += status.st_size
        if not stat.S_ISREG(status.st_mode):
            raise make_model_error(path, "it is not a regular file")
        if path.suffix == ".json" and status.st_size > MAX_JSON_BYTES:
            cause = f"it has {status.st_size:,} bytes; the limit is {MAX_JSON_BYTES:,}"
            raise make_model_error(path, cause)
        if total_bytes > MAX_DIRECTORY_BYTES:
            cause = f"the files have {total_bytes:,} bytes; the limit is {MAX_DIRECTORY_BYTES:,}"
            raise make_model_error(path, cause)


def check_folds(fold_count: int, file_names: Iterable[str]) -> None:
    """Raise ValueError unless `file_names` has the weights of folds 1 to `fold_count`."""
    if not 1 <= fold_count <= MAX_FOLD_COUNT:
        raise ValueError(f"folds must be from 1 to {MAX_FOLD_COUNT}; got {fold_count}")
    expected = {f"fold-{fold}.safetensors" for fold in range(1, fold_count + 1)}
    if expected != {name for name in file_names if name.startswith("fold-")}:
        raise ValueError(f"checksums does not list the weights of each fold; folds={fold_count}")


def check_network_size(network: NetworkSpec, input_spec: InputSpec) -> None:
    """Raise ValueError if `network`, or the grid of `input_spec`, is invalid or oversized."""
    _check_input_shape("input_shape", network.input_shape)
    _check_input_shape("the input's grid", get_input_shape(network, input_spec))
    if not 0 < network.width < math.inf or network.slice_step < 1:
        raise ValueError(
            f"width and slice_step must be positive; got {network.width} and {network.slice_step}"
        )


def check_network_input(network: NetworkSpec, input_spec: InputSpec, channel_count: int) -> None:
    """Raise ValueError unless `network` takes `channel_count` channels on `input_spec`'s grid."""
    expected = (channel_count, *get_input_shape(network, input_spec)[1:])
    if network.input_shape != expected:
        raise ValueError(f"input_shape={network.input_shape} does not match the input, {expected}")


def get_input_shape(network: NetworkSpec, input_spec: InputSpec) -> tuple[int, ...]:
    """Return the shape (C, X, Y, Z) that preprocessing for `input_spec` gives to `network`."""
    if input_spec.is_native and not input_spec.box_mm:
        return network.input_shape
    return (network.input_shape[0], *_get_grid_shape(input_spec))


def _check_input_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 4 or min(shape) < 1:
        raise ValueError(f"{name} must have four positive lengths; got {shape}")
    if math.prod(shape[1:]) > MAX_VOXEL_COUNT or math.prod(shape) > MAX_INPUT_VALUE_COUNT:
        raise ValueError(
            f"{name} {shape} is too large; the limits are {MAX_VOXEL_COUNT:,} voxels and "
            f"{MAX_INPUT_VALUE_COUNT:,} values"
        )


def _get_grid_shape(input_spec: InputSpec) -> tuple[int, ...]:
    box_mm = input_spec.box_mm
    if not box_mm:
        if input_spec.field_of_view not in FIELDS_OF_VIEW_MM:
            raise ValueError(f"field_of_view={input_spec.field_of_view!r} is unknown")
        centre_mm, size_mm = FIELDS_OF_VIEW_MM[input_spec.field_of_view]
        box_mm = (*centre_mm, *size_mm)
    if len(box_mm) != 6 or not all(abs(value) <= MAX_COORDINATE_MM for value in box_mm):
        raise ValueError(f"box_mm must be six values within {MAX_COORDINATE_MM}; got {box_mm}")
    if not input_spec.resolution_mm > 0:
        raise ValueError(f"resolution_mm must be positive; got {input_spec.resolution_mm}")
    return tuple(round(size / input_spec.resolution_mm) for size in box_mm[3:])
