"""Map each entry of `METHODS` to its implementation, so that `methods` need not import torch."""

from collections.abc import Callable

from torch import Tensor

from bids_xai.explain.heatmap import Trials
from bids_xai.explain.occlusion import run_occlusion_trials
from bids_xai.explain.refined_swap import refine_trials
from bids_xai.explain.swap import run_swap_trials

PATCH_FUNCTIONS: dict[str, Callable[..., Trials]] = {
    "refined-swap": refine_trials,
    "region-swap": run_swap_trials,
    "swap": run_swap_trials,
    "occlusion": run_occlusion_trials,
    "change": run_swap_trials,
}
"""Method name to implementation, for the methods with `by_patch`."""


def load_gradient_function(name: str) -> Callable[..., Tensor]:
    """Return the function from a `Score` and images to a map, for the gradient method `name`."""
    # Captum is slow to import, and the patch tests do not need it.
    from bids_xai.explain import gradcam, guided_backprop, integrated_gradients  # noqa: PLC0415

    functions: dict[str, Callable[..., Tensor]] = {
        "integrated-gradients": integrated_gradients.compute_integrated_gradients,
        "gradcam": gradcam.compute_gradcam,
        "guided-gradcam": gradcam.compute_guided_gradcam,
        "guided-backprop": guided_backprop.compute_guided_backprop,
    }
    return functions[name]
