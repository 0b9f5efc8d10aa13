"""Determine whether a model is built in, and which voxels are in its field of view."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bids_xai.engine import FieldOfView, UnsupportedModelError, trace_model
from bids_xai.explain.classifier import Classifier
from bids_xai.models.network import Ensemble, Network


def get_builtin_networks(model: nn.Module) -> list[Network]:
    """Return the built-in networks that `model` averages.

    The list is empty for any other model, including a subclass, which may override `forward`.
    """
    members = list(model.members) if type(model) is Ensemble else [model]
    networks = [member for member in members if type(member) is Network]
    return networks if len(networks) == len(members) else []


def is_unmodified_builtin_model(model: nn.Module) -> bool:
    """Return whether `model` is built in, without hooks, patched methods or external layers."""
    module_registry = nn.modules.module
    has_hooks = module_registry._global_forward_hooks or module_registry._global_forward_pre_hooks
    return (
        bool(get_builtin_networks(model))
        and not has_hooks
        and not any(map(_is_modified, model.modules()))
    )


def _is_modified(module: nn.Module) -> bool:
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    is_external = not type(module).__module__.startswith(("torch.nn.modules.", "bids_xai.models."))
    return bool(has_hooks) or is_external or any(map(callable, vars(module).values()))


def compute_field_of_view_mask(
    model: nn.Module, shape: Sequence[int], *, output: int | str | None = None
) -> Tensor:
    """Find the voxels that can affect the output, with one forward pass.

    Args:
        model: Any network.
        shape: The image's (C, X, Y, Z). If C is omitted, it is the built-in network's, or 1.
        output: Which of several outputs holds the logits, as in `Classifier`.

    Returns:
        A mask (X, Y, Z): False on the slices that a 2D+C network skips and the rows that pooling
            drops. All True for a model that cannot be traced.
    """
    if len(shape) == 3:
        shape = (
            next((network.spec.input_shape[0] for network in get_builtin_networks(model)), 1),
            *shape,
        )
    classifier = Classifier(model, output=output)
    try:
        with classifier.use_evaluation_mode():
            image = torch.zeros(tuple(shape))
            trace = trace_model(
                classifier.compute_logits, image, None, to_device=classifier.to_device
            )
            return FieldOfView(trace.plan).compute_voxel_mask()
    except UnsupportedModelError:
        return torch.ones(tuple(shape[1:]), dtype=torch.bool)
