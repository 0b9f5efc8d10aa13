"""Shared code of the gradient methods, each a function from a `Score` and images to a map."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from bids_xai.errors import UsageError
from bids_xai.explain.classifier import Classifier
from bids_xai.explain.heatmap import Heatmap
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.methods import Method
from bids_xai.explain.model_inspection import compute_field_of_view_mask, get_builtin_networks
from bids_xai.models.imported import ImportedNetwork
from bids_xai.models.storage import AnyNetwork


class Score(nn.Module):
    """A network's log-odds at fixed `covariates`, as a module on which Captum registers hooks."""

    def __init__(self, network: AnyNetwork, covariates: Tensor | None) -> None:
        super().__init__()
        self.network = network
        self.covariates = covariates
        self.classifier = Classifier(network)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(images, self.covariates)


def compute_gradient_heatmap(
    method: Method, function: Callable[..., Tensor], model: nn.Module, scan: Reference
) -> Heatmap:
    """Apply `function` to the log-odds of `scan`; for an ensemble, average the members' maps."""
    networks: Sequence[AnyNetwork]
    networks = [model] if isinstance(model, ImportedNetwork) else get_builtin_networks(model)
    if not networks:
        raise UsageError(f"{method.name} needs a model's directory. Make one with import_model.")
    classifier = Classifier(model)
    images = classifier.to_device(scan.image)[None].detach().requires_grad_()
    with classifier.use_evaluation_mode(), torch.enable_grad():
        maps = [function(Score(network, scan.covariates), images).detach() for network in networks]
    values = torch.stack(maps).mean(dim=0).float().cpu()
    full_mask = torch.ones_like(values, dtype=torch.bool)
    return Heatmap(
        values,
        seen=compute_field_of_view_mask(model, scan.image.shape)
        if method.uses_voxel_gradients
        else full_mask,
        note=" ".join([method.caution, *_get_slice_notes(method, networks[0])]),
        scale=method.units,
    )


def _get_slice_notes(method: Method, network: AnyNetwork) -> list[str]:
    """Return the limitations of `method` on a 2D+C `network`; none for a 3D network."""
    spec = network.spec
    notes = []
    if spec.slice_axis is None:
        return []
    if method.uses_feature_maps:
        hemisphere_clause = ", nor left from right" if spec.slice_plane == "sagittal" else ""
        notes.append(
            f"The network mixes its {spec.slice_plane} slices in its first layer, so Grad-CAM is "
            f"the same on each: it cannot tell one slice from another{hemisphere_clause}."
        )
    if method.uses_voxel_gradients and spec.slice_step > 1:
        notes.append(
            f"The network sees one {spec.slice_plane} slice in {spec.slice_step}: "
            "the others have no gradient, and are not seen."
        )
    return notes
