"""Matrices that registration and motion correction share: Gaussian kernels, affine generators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Entries = dict[tuple[int, int], int]
"""The nonzero values of a 4 x 4 matrix, by row and column."""

TRANSLATIONS: list[Entries] = [{(axis, 3): 1} for axis in range(3)]
SCALINGS: list[Entries] = [{(axis, axis): 1} for axis in range(3)]
SHEARS: list[Entries] = [{(a, b): 1, (b, a): 1} for a, b in ((1, 2), (2, 0), (0, 1))]
UNIFORM_SCALING: Entries = {(0, 0): 1, (1, 1): 1, (2, 2): 1}


def make_rotations(*planes: tuple[int, int]) -> list[Entries]:
    """Return for each of `planes` the generator that turns its second axis toward its first."""
    return [{(a, b): 1, (b, a): -1} for a, b in planes]


def build_generators(entries: Sequence[Entries], dtype: torch.dtype) -> Tensor:
    """Return the (K, 4, 4) generators of affine transforms with the K `entries`, in `dtype`.

    >>> build_generators(TRANSLATIONS, torch.float32)[0, 0].tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    generators = torch.zeros(len(entries), 4, 4, dtype=dtype)
    for generator, values in zip(generators, entries, strict=True):
        for index, value in values.items():
            generator[index] = value
    return generators


def build_gaussian_matrix[Array: (Tensor, np.ndarray)](
    centres: Array, positions: Array, sigma: float, *, min_weight: float
) -> Array:
    """Return the matrix that smooths along one axis. It is computed in the arguments' library.

    Args:
        centres: The M output coordinates.
        positions: The N input coordinates.
        sigma: The standard deviation, in the unit of the coordinates.
        min_weight: Weights below this fraction of the peak become 0, since denormals are slow.

    Returns:
        (M, N) weights, of which each row sums to 1.
    """
    exponents = -0.5 * ((centres[:, None] - positions) / sigma) ** 2
    exponential: Callable[..., Any] = torch.exp if torch.is_tensor(exponents) else np.exp
    weights = exponential(exponents)
    weights[weights < min_weight] = 0
    return weights / weights.sum(1)[:, None]
