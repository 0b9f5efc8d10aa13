"""Validate the images and covariates of an explanation, and convert them to tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from bids_xai.errors import UsageError


@dataclass(frozen=True)
class Reference:
    """An image (C, X, Y, Z) with its age and sex (2,)."""

    key: str | None
    """The cache key of the image's activations; None disables caching."""
    image: Tensor
    covariates: Tensor | None = None


def validate_image(image: Tensor | ArrayLike, name: str = "The image") -> Tensor:
    """Return `image` as a finite tensor (C, X, Y, Z), or raise `UsageError` citing `name`."""
    image = _to_tensor(image, name)
    if image.ndim != 4 or not image.numel():
        raise UsageError(f"{name} must have the shape (C, X, Y, Z); got {tuple(image.shape)}.")
    if not (image.amin().isfinite() and image.amax().isfinite()):
        raise UsageError(f"{name} holds NaN or infinite voxels. Replace them, with 0 for one.")
    return image


def validate_covariates(
    covariates: Tensor | ArrayLike | None, name: str = "covariates"
) -> Tensor | None:
    """Return `covariates` as a tensor (2,) or None, or raise `UsageError` citing `name`."""
    if covariates is None:
        return None
    covariates = _to_tensor(covariates, name)
    if covariates.shape not in ((2,), (1, 2)):
        raise UsageError(f"{name} are age and sex, of shape (2,); got {tuple(covariates.shape)}.")
    return covariates.flatten()


def validate_references(
    images: Tensor | ArrayLike | Sequence[Tensor], covariates: Tensor | ArrayLike | None
) -> list[Reference]:
    """Return a `Reference` for each of `images` (R, C, X, Y, Z) and `covariates` (R, 2)."""
    if not isinstance(images, list | tuple):
        images = _to_tensor(images, "references")
        if images.ndim != 5:
            raise UsageError(
                f"references must have the shape (R, C, X, Y, Z); got {tuple(images.shape)}."
            )
    validated_images = [validate_image(image, "Each reference") for image in images]
    if covariates is None:
        return [Reference(None, image) for image in validated_images]
    covariate_rows = _to_tensor(covariates, "reference_covariates")
    if covariate_rows.shape != (len(validated_images), 2):
        raise UsageError(
            f"reference_covariates are each reference's age and sex, of shape "
            f"({len(validated_images)}, 2); got {tuple(covariate_rows.shape)}."
        )
    return [
        Reference(None, image, row)
        for image, row in zip(validated_images, covariate_rows, strict=True)
    ]


def _to_tensor(values: object, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        # torch.from_numpy supports neither negative strides nor read-only arrays.
        return torch.from_numpy(np.require(values, np.float32, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} must be a tensor or an array of numbers; got {type(values).__name__}."
        ) from error
