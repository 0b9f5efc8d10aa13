"""The gradient explainers, for any network."""

from dataclasses import replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from bids_xai.api.orientation import ReorientedNetwork, adapt_network
from bids_xai.api.patch_tests import expects_ras, warn_about_missing_affine
from bids_xai.api.volumes import Volume, read_voxels
from bids_xai.errors import UsageError
from bids_xai.explain.classifier import Classifier
from bids_xai.explain.dispatch import load_gradient_function
from bids_xai.explain.gradients import Score, compute_gradient_heatmap
from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.input_validation import Reference, validate_covariates
from bids_xai.explain.methods import METHODS, Method
from bids_xai.explain.model_inspection import compute_field_of_view_mask
from bids_xai.models.imported import ImportedNetwork
from bids_xai.models.network import Network

GRADIENT_METHODS = {name: method for name, method in METHODS.items() if not method.by_patch}


def compute_gradient_map(
    model: nn.Module,
    image: Volume,
    explainer: str = "integrated-gradients",
    *,
    layer: nn.Module | str | None = None,
    covariates: Tensor | ArrayLike | None = None,
    target: int | None = None,
    output: int | str | None = None,
) -> Heatmap:
    """Explain the target class's log-odds with a gradient method, through Captum.

    Args:
        model: As for `swap_test`.
        image: As for `swap_test`.
        explainer: "integrated-gradients", "gradcam", "guided-gradcam" or "guided-backprop". The
            guided methods change the gradient of `torch.nn.ReLU` modules only, not that of calls
            to `torch.relu`.
        layer: For the two Grad-CAMs on your own network: the submodule, or its name, whose output
            is the last feature map (N, C, X, Y, Z). A module from `load_model` or `build_model`
            needs none.
        covariates: The image's age and sex (2,).
        target: As for `swap_test`.
        output: As for `swap_test`.

    Returns:
        The map. Its `note` says how the method can mislead.

    Raises:
        UsageError: If an argument is invalid, or `model` lacks the layers that `explainer` needs.
        NoInputError: If `image` is a path that does not exist.

    Examples:
        >>> model = nn.Sequential(nn.Conv3d(1, 2, 3), nn.ReLU(), nn.AdaptiveAvgPool3d(1))
        >>> image = torch.rand(1, 16, 16, 16)
        >>> compute_gradient_map(model, image, "gradcam", layer=model[1]).values.shape
        torch.Size([16, 16, 16])
    """
    if explainer not in GRADIENT_METHODS:
        raise UsageError(
            f"explainer must be one of {', '.join(GRADIENT_METHODS)}; got {explainer!r}. For the "
            "patch methods, call swap_test or occlusion_test."
        )
    method = GRADIENT_METHODS[explainer]
    function = load_gradient_function(explainer)
    voxels = read_voxels(image, ras=expects_ras(model))
    network = adapt_network(model, image, voxels.grid)
    warn_about_missing_affine(model, [image])
    scan = Reference(None, voxels.tensor, validate_covariates(covariates))
    if expects_ras(model) and layer is target is output is None:
        return replace(
            compute_gradient_heatmap(method, function, model, scan), affine=voxels.affine
        )
    classifier = Classifier(network, target=target, output=output)
    adapter = _GradientAdapter(classifier, _find_feature_layer(model, layer, method))
    if method.needs_relu and not any(isinstance(module, nn.ReLU) for module in model.modules()):
        raise UsageError(f"{method.title} needs torch.nn.ReLU modules, and model has none.")
    images = classifier.to_device(scan.image)[None].detach().requires_grad_()
    with classifier.use_evaluation_mode(), torch.enable_grad():
        score = Score(adapter, scan.covariates)  # type: ignore[arg-type]
        values = function(score, images).detach().float().cpu()
    seen = torch.ones_like(values, dtype=torch.bool)
    if method.uses_voxel_gradients:
        seen = compute_field_of_view_mask(network, scan.image.shape, output=output)
    return Heatmap(values, seen, note=method.caution, scale=method.units, affine=voxels.affine)


def _find_feature_layer(
    model: nn.Module, layer: nn.Module | str | None, method: Method
) -> nn.Module | None:
    """Return the submodule `layer` of `model`, or None if `method` uses no feature map."""
    if not method.uses_feature_maps:
        return None
    layer = getattr(model, "last_feature_layer", None) if layer is None else layer
    for name, module in model.named_modules():
        if layer is module or layer == name:
            return module
    raise UsageError(
        f"{method.title} needs layer=: the submodule of model, or its name, whose output is the "
        f"last feature map; got {layer!r}."
    )


class _GradientAdapter(nn.Module):
    """Gives a user's network the members of a built-in one that the gradient methods use."""

    def __init__(self, classifier: Classifier, last_feature_layer: nn.Module | None) -> None:
        super().__init__()
        self.classifier = classifier
        self.network = classifier.model
        self.last_feature_layer = last_feature_layer

    def forward(self, images: Tensor, covariates: Tensor | None = None) -> Tensor:
        return self.classifier(images, covariates)

    def to_image_axes(self, feature_map: Tensor) -> Tensor:
        """Return `feature_map` (N, C, ...) with its spatial axes in the image's order."""
        network = self.network
        if isinstance(network, Network | ImportedNetwork):
            return network.to_image_axes(feature_map)
        if feature_map.ndim != 5:
            raise UsageError(
                "layer must return a feature map with three spatial axes; got one with "
                f"{max(feature_map.ndim - 2, 0)}."
            )
        if not isinstance(network, ReorientedNetwork):
            return feature_map
        unflipped = feature_map.flip([2 + axis for axis in network.flipped])
        return unflipped.movedim((2, 3, 4), tuple(2 + axis for axis in network.axes))
