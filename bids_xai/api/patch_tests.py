"""The Swap Test and occlusion, for any network."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from numpy.typing import ArrayLike
from torch import Tensor, nn

from bids_xai.api.orientation import adapt_network, reorients_input
from bids_xai.api.volumes import (
    Volume,
    Voxels,
    has_affine,
    is_image,
    read_labels,
    read_references,
    read_voxels,
)
from bids_xai.errors import UsageError
from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.input_validation import Reference, validate_covariates, validate_references
from bids_xai.explain.methods import QUANTITY
from bids_xai.explain.occlusion import run_occlusion_trials
from bids_xai.explain.partition import Partition, Regions
from bids_xai.explain.patch_evaluator import PatchEvaluator
from bids_xai.explain.patches import Patches, Size
from bids_xai.explain.refined_swap import refine_trials
from bids_xai.explain.swap import run_swap_trials
from bids_xai.models.imported import ImportedNetwork
from bids_xai.models.network import Ensemble, Network


def swap_test(
    model: nn.Module,
    image: Volume,
    references: Volume | Sequence[Volume],
    *,
    patch_size: Size = 20,
    patch_stride: Size | None = None,
    covariates: Tensor | ArrayLike | None = None,
    reference_covariates: Tensor | ArrayLike | None = None,
    scale: str | None = None,
    reverse: bool = False,
    target: int | None = None,
    output: int | str | None = None,
    refine_to: Size | None = None,
    regions: Volume | None = None,
) -> Heatmap:
    """Map how much each patch of `image` raises the references' target-class probability.

    A network that can be traced takes the engine's fast, exact path. Any other runs whole forward
    passes, and a warning says why. A terminal shows a progress bar on long work.

    A network trained on FSL's grid takes LAS images, so the axis order matters. `Heatmap.image`
    has the matching affine. The model gets its input in this order:

    | `image` or reference | Your own module | A module from `load_model` |
    |---|---|---|
    | An image or path from `preprocess_scan` | Its own order | RAS |
    | A tensor from `load_input` | Its own order | RAS |
    | Another image or path, such as the command's input file | As stored (1) | RAS |
    | Any other tensor or array, even a copy or stack from `load_input` | As given | As given (2) |

    (1) Its own order, if this process passed the module to `import_model` and the image is on that
    grid. (2) That must be RAS. If the imported network's order differs, a warning says so.

    Args:
        model: Maps images (N, C, X, Y, Z) to logits, to probabilities, to one logit or to a
            quantity. A final softmax or sigmoid is removed. It is run in evaluation mode, and left
            as it was.
        image: A NIfTI image, its path, or a tensor (C, X, Y, Z). For a `qdl` model, read it and
            the references with `load_input`.
        references: A list of the same, or a tensor (R, C, X, Y, Z). They are correctly classified
            scans of the other class, on the image's grid.
        patch_size: In voxels, whereas the command takes millimetres; one number or three. Patches
            start at the first voxel, and the last of each axis is cut at the border.
        patch_stride: By default the patch size. A voxel gets the mean of the patches over it.
        covariates: The image's age in years and sex (0 female, 1 male), (2,). They go to the model
            as its second argument, if it has one. Used only if `reverse`, because each pass uses
            the covariates of its background image.
        reference_covariates: The references' ages and sexes (R, 2).
        scale: "probability" (the default), "log-odds", or "quantity" for an output that is no
            logit, such as brain age.
        reverse: Measure instead how much the image loses when the patch comes from a reference.
            Positive is still evidence for the target class.
        target: The index of the class to explain: by default a stored model's own target, or 1
            of two classes. ClinicaDL makes AD class 0.
        output: The index or key of the logits, if the model returns a list, a tuple or a dict.
        refine_to: Split the strongest patches down to this size in voxels, as `refined-swap` does.
        regions: Swap these regions instead of patches, as `region-swap` does: a mask, or an image
            of labels. An image is sampled on the explained one's grid; a tensor is (X, Y, Z).

    Returns:
        The map, with its standard error over the references.

    Raises:
        UsageError: If an argument is invalid, the images are not on one grid, or more than one of
            `patch_stride`, `refine_to` and `regions` is given.
        NoInputError: If an image is a path that does not exist.
        BadDataError: If an image's file is damaged.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv3d(1, 2, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())
        >>> references = torch.zeros(2, 1, 16, 16, 16)
        >>> image = references[0].clone()
        >>> image[:, 4:8, 8:12, 4:8] = 1
        >>> swap_test(model, image, references, patch_size=4, target=0).peak
        (5, 9, 5)
        >>> swap_test(model, image, references, regions=image[0] > 0).trials.after.shape
        torch.Size([2, 1])
    """
    engine, (voxels, affine) = _prepare_engine(model, image, target, output)
    reference_volumes = [references] if is_image(references) else references
    warn_about_missing_affine(
        model,
        [image, *reference_volumes]
        if isinstance(reference_volumes, list | tuple)
        else [reference_volumes],
    )
    scan = Reference(None, voxels, validate_covariates(covariates))
    if sum(option is not None for option in (patch_stride, refine_to, regions)) > 1:
        raise UsageError(
            "Give only one of patch_stride, refine_to and regions; got "
            f"patch_stride={patch_stride!r}, refine_to={refine_to!r}."
        )
    patches: Partition = Patches(voxels.shape[1:], patch_size, patch_stride)
    if regions is not None:
        patches = Regions(read_labels(regions, patches.shape, affine))
    reference_scans = validate_references(
        read_references(references, affine, ras=expects_ras(model)), reference_covariates
    )
    trials = run_swap_trials(engine, scan, reference_scans, patches, reverse=reverse)
    if refine_to is not None:
        trials = refine_trials(engine, scan, reference_scans, trials, min_patch_size=refine_to)
    heatmap = Heatmap.from_trials(
        trials, scale=scale or _get_default_scale(model), note=engine.get_note()
    )
    return replace(heatmap, affine=affine)


def occlusion_test(
    model: nn.Module,
    image: Volume,
    *,
    patch_size: Size = 20,
    patch_stride: Size | None = None,
    covariates: Tensor | ArrayLike | None = None,
    scale: str | None = None,
    reverse: bool = False,
    target: int | None = None,
    output: int | str | None = None,
) -> Heatmap:
    """Map how much the target-class probability of `image` falls when each patch is zeroed.

    Args:
        model: As for `swap_test`.
        image: As for `swap_test`.
        patch_size: In voxels; one number or three.
        patch_stride: By default the patch size.
        covariates: The image's age and sex (2,).
        scale: "probability" (the default), "log-odds" or "quantity".
        reverse: Measure instead how much the patch alone raises the probability of an empty image.
            Positive is still evidence for the target class.
        target: As for `swap_test`.
        output: As for `swap_test`.

    Returns:
        The map.

    Raises:
        UsageError: If an argument is invalid.
        NoInputError: If `image` is a path that does not exist.
        BadDataError: If its file is damaged.

    Examples:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv3d(1, 2, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())
        >>> occlusion_test(model, torch.rand(1, 16, 16, 16), patch_size=4).values.shape
        torch.Size([16, 16, 16])
    """
    engine, (voxels, affine) = _prepare_engine(model, image, target, output)
    warn_about_missing_affine(model, [image])
    scan = Reference(None, voxels, validate_covariates(covariates))
    patches = Patches(voxels.shape[1:], patch_size, patch_stride)
    trials = run_occlusion_trials(engine, scan, (), patches, reverse=reverse)
    heatmap = Heatmap.from_trials(
        trials, scale=scale or _get_default_scale(model), note=engine.get_note()
    )
    return replace(heatmap, affine=affine)


def _prepare_engine(
    model: nn.Module, image: Volume, target: int | None, output: int | str | None
) -> tuple[PatchEvaluator, Voxels]:
    """Read `image`, and return it with an engine that takes voxels in its axis order."""
    voxels = read_voxels(image, ras=expects_ras(model))
    network = adapt_network(model, image, voxels.grid)
    return PatchEvaluator(network, target=target, output=output), voxels


def warn_about_missing_affine(model: nn.Module, volumes: Sequence[object]) -> None:
    """Warn if an array has no affine and `preprocess_scan`'s axis order is not the module's."""
    if reorients_input(model) and not all(map(has_affine, volumes)):
        warnings.warn(
            "The module from load_model reads an array without an affine in RAS order, whereas "
            "preprocess_scan gives this model's images in the axis order of the imported network. "
            "Pass the images themselves, or reorient them with nibabel.as_closest_canonical first.",
            stacklevel=3,
        )


def expects_ras(model: nn.Module) -> bool:
    """Whether `model` is from `load_model` or `build_model`, and so takes images in RAS order."""
    return isinstance(model, Network | Ensemble | ImportedNetwork)


def _get_default_scale(model: nn.Module) -> str:
    network = model.members[0] if isinstance(model, Ensemble) else model
    is_quantity = isinstance(network, Network | ImportedNetwork) and network.spec.output_count == 1
    return QUANTITY if is_quantity else "probability"
