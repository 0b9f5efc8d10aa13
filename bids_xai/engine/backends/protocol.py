"""The interface of a backend, and the types of its arguments."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from bids_xai.engine.graph.field_of_view import FieldOfView
from bids_xai.engine.patch_layout import PatchLayout

ProgressCallback = Callable[[int], object]
"""Receives the number of trials that have finished since its previous call."""


class Background(Protocol):
    """A model input in which patches are replaced."""

    @property
    def key(self) -> str | None:
        """The cache key of its activations; None disables caching."""

    @property
    def image(self) -> Tensor:
        """(C, X, Y, Z)"""

    @property
    def covariates(self) -> Tensor | None:
        """The model's second argument, as a vector."""


class ImagePair(NamedTuple):
    """A background, and the image (C, X, Y, Z) from which its patches are copied."""

    background: Background
    source_image: Tensor


class Backend(Protocol):
    """Executes the plan of one model for one input shape."""

    field_of_view: FieldOfView

    def evaluate_patches(
        self, pairs: Sequence[ImagePair], patches: PatchLayout, progress: ProgressCallback
    ) -> Tensor:
        """Evaluate the model on each background with one patch replaced at a time.

        Args:
            pairs: The backgrounds and their source images.
            patches: The patches to replace.
            progress: Called as trials finish; the counts sum to `len(pairs) * len(patches)`.

        Returns:
            The outputs (pairs, 1 + patches, ...). Index 0 of axis 1 is the unmodified background.
        """


def stack_covariates(backgrounds: Sequence[Background]) -> Tensor | None:
    """Return one row a background, NaN where it has no covariates; None if none has any."""
    vectors = [background.covariates for background in backgrounds]
    lengths = [vector.numel() for vector in vectors if vector is not None]
    if not lengths:
        return None
    rows = torch.full((len(vectors), lengths[0]), torch.nan, dtype=torch.float64)
    for row, vector in zip(rows, vectors, strict=True):
        if vector is not None:
            row.copy_(vector)
    return rows
