"""Select the explainers of a run."""

from bids_xai.core.input_spec import InputSpec
from bids_xai.core.modality import MODALITIES
from bids_xai.errors import UsageError
from bids_xai.explain.methods import METHODS
from bids_xai.models.card import ModelCard
from bids_xai.settings import NO_EXPLAINER, Settings

PAPER_COMPARISON = ("occlusion",)
"""The baselines of the Swap Test in Nigri et al., which group level also evaluates."""


def get_applicable_explainers(
    modality: str, spec: InputSpec, settings: Settings
) -> tuple[str, ...]:
    """Return the requested explainers, or the defaults that apply to an input.

    Args:
        modality: The BIDS suffix of the scans.
        spec: The network input.
        settings: The run's settings.

    Returns:
        The explainer names.

    Raises:
        UsageError: If a requested explainer needs references and `spec` is in native space.
    """
    if NO_EXPLAINER in settings.explainer:
        return ()
    names = settings.explainer or MODALITIES[modality].explainers
    if not settings.explainer and settings.analysis_level == "group":
        names = (names[0], *PAPER_COMPARISON, *names[1:])
    applicable_names = tuple(
        name for name in names if not (spec.is_native and METHODS[name].needs_references)
    )
    if settings.explainer and applicable_names != names:
        raise UsageError(
            "The Swap Test needs registered scans, and this model works on the native grid. "
            "Choose another --explainer, or train with --field-of-view brain."
        )
    return applicable_names


def choose_explainers(card: ModelCard, settings: Settings) -> tuple[str, ...]:
    """Return the explainer names that `settings` selects for the model `card`.

    Raises:
        UsageError: If an explainer does not apply to the model's input or architecture.
    """
    names = get_applicable_explainers(card.modality, card.input, settings)
    if not (settings.explainer or card.refines_by_default):
        names = tuple(name for name in names if not METHODS[name].refines)
    for name in names:
        if METHODS[name].needs_relu and not card.has_relu:
            raise UsageError(
                f"{METHODS[name].title} is defined for networks with ReLUs, and {card.name} has "
                "none. Choose another --explainer."
            )
        if METHODS[name].uses_feature_maps and not card.has_feature_maps:
            raise UsageError(
                f"{METHODS[name].title} needs a 3D feature map that lies over the whole image, and "
                f"{card.name} has none. Choose another --explainer."
            )
    return names


def uses_references(names: tuple[str, ...]) -> bool:
    """Return whether any explainer in `names` needs reference scans."""
    return any(METHODS[name].needs_references for name in names)
