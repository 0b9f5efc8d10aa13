"""Select the models of a run, and locate their reference directories."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

from bids_xai.core.modality import MODALITIES
from bids_xai.errors import DownloadFailedError, DownloadUnavailableError, NoInputError, UsageError
from bids_xai.models.card import CARD_FILE, ModelCard, read_card
from bids_xai.models.healthy_heads import DEFAULT_GROUP, OPTIONAL_GROUPS, HealthyGroup
from bids_xai.models.published import PUBLISHED, find_published, parse_model_source
from bids_xai.outputs.inventory import read_runners_up
from bids_xai.outputs.references import ReferenceDirectory, open_references
from bids_xai.settings import NO_MODEL, Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SelectedModel:
    """A model's directory and card, with its private reference directories."""

    directory: Path | None
    """None for a published model."""
    card: ModelCard
    training: ReferenceDirectory | None
    """The training cohort; None if the model was distributed without it."""
    references: ReferenceDirectory | None
    """The references from the user's cohort."""
    healthy_groups: tuple[HealthyGroup, ...] = ()
    """The cached groups of public healthy heads, if they are the fallback for `references`."""
    in_output: bool
    """Whether the model is in the output directory's models/."""
    is_default: bool = False
    """Whether the model was selected by default, so that the run can continue without it."""

    def __hash__(self) -> int:
        return hash((self.directory, self.card.digest))


def find_models(settings: Settings) -> list[SelectedModel]:
    """Return the models from `settings.model`, else BIDS_XAI_MODEL, else the output directory.

    At participant level, a modality without a user's model gets its published model.
    """
    environment_value = os.environ.get("BIDS_XAI_MODEL")
    source = settings.model or (
        parse_model_source(environment_value) if environment_value else None
    )
    if source == NO_MODEL:
        return []
    if isinstance(source, str):
        return [open_model(None, PUBLISHED[source].card, settings, name=settings.model_name)]
    models = _find_stored_models(source, settings)
    if settings.analysis_level == "participant":
        for modality in settings.modality or MODALITIES:
            published_name = MODALITIES[modality].published_model
            if published_name and modality not in {model.card.modality for model in models}:
                # These options apply to the user's model of the other modality, if there is one.
                default_settings = (
                    replace(settings, references=None, target_class=None) if models else settings
                )
                default_model = open_model(None, PUBLISHED[published_name].card, default_settings)
                models.append(replace(default_model, is_default=True))
    return models


def find_fine_tune_source(settings: Settings) -> SelectedModel | None:
    """Return the model that `settings.fine_tune` names, or None if it is not set."""
    if (source := settings.fine_tune) is None:
        return None
    source_settings = replace(settings, references=None, target_class=None)
    if isinstance(source, str):
        return open_model(None, PUBLISHED[source].card, source_settings)
    directory = source.parent if source.name == CARD_FILE else source
    model = open_model(directory, read_card(directory), source_settings)
    if model.card.imported and model.card.covariates:
        raise UsageError(
            f"{directory} takes age and sex, so its features are not those of the image alone. "
            "Import the network without them to fine-tune it."
        )
    return model


def _find_stored_models(requested_path: Path | None, settings: Settings) -> list[SelectedModel]:
    root = requested_path or settings.output_dir / "models"
    if root.name == CARD_FILE:
        root = root.parent
    if _contains_model(root):
        return [open_model(root, read_card(root), settings, name=settings.model_name)]
    cards = {
        directory: read_card(directory)
        for directory in sorted(root.glob("[!.]*/"))
        if _contains_model(directory)
    }
    if requested_path and not cards:
        raise NoInputError(
            f"{root} holds no model. Pass --model a directory with a model.json, such as "
            f"OUT/models/alexnet2dc, a directory of such directories, or "
            f"{' or '.join(PUBLISHED)}."
        )
    return [
        open_model(directory, card, settings)
        for directory, card in _filter_cards(cards, root, settings).items()
    ]


def _contains_model(directory: Path) -> bool:
    """Return whether `directory` has any model file, so that an incomplete model is reported."""
    return (directory / CARD_FILE).exists() or any(directory.glob("*.safetensors"))


def _filter_cards(
    cards: dict[Path, ModelCard], root: Path, settings: Settings
) -> dict[Path, ModelCard]:
    names = [card.name for card in cards.values()]
    if duplicate_names := sorted({name for name in names if names.count(name) > 1}):
        raise UsageError(
            f"{root} holds two models named {duplicate_names[0]}. Give --model one of them."
        )
    if not (settings.model_name or settings.architecture):
        best_model_names = read_runners_up(root)
        return {
            directory: card
            for directory, card in cards.items()
            if best_model_names.get(card.name) not in names
        }
    selected_cards = {
        directory: card
        for directory, card in cards.items()
        if settings.model_name in (None, card.name)
        and (not settings.architecture or card.network.architecture in settings.architecture)
    }
    if not selected_cards:
        raise NoInputError(
            f"No model in {root} matches --model-name ({settings.model_name or 'not set'}) and "
            f"--architecture ({' '.join(settings.architecture) or 'not set'}). It holds: "
            f"{', '.join(names) or 'none'}."
        )
    return selected_cards


def open_model(
    directory: Path | None, card: ModelCard, settings: Settings, *, name: str | None = None
) -> SelectedModel:
    """Locate the private reference directories of a model.

    Args:
        directory: The model's directory; None for a published model.
        card: The model's card.
        settings: The run's settings.
        name: Overrides `card.name` in this run's outputs.

    Returns:
        The model with its reference directories.

    Raises:
        UsageError: If `settings.references` contains no references of this model.
    """
    original_name = card.name
    card = replace(card, name=name or card.name).with_target(settings.target_class)
    search_paths = (
        [
            directory.parent.parent / "references" / directory_name
            for directory_name in (original_name, directory.name)
        ]
        if directory
        else []
    )
    search_paths.append(settings.output_dir / "references" / card.name)
    if requested_directory := settings.references:
        search_paths = [
            requested_directory,
            requested_directory / card.name,
            requested_directory / original_name,
            *search_paths,
        ]
    matches = [
        references
        for path in search_paths
        if (references := open_references(path)) and references.info.model == card.digest
    ]
    if requested_directory and not (
        matches and matches[0].directory.is_relative_to(requested_directory)
    ):
        raise UsageError(
            f"{requested_directory} holds no references of the model {original_name}. Training "
            f"writes them to OUT/references/{original_name}, and so does `group --model` on a "
            "labelled cohort."
        )
    return SelectedModel(
        directory=directory,
        card=card,
        training=next((match for match in matches if match.info.kind == "training"), None),
        references=matches[0] if matches else None,
        in_output=directory is not None and directory.parent == settings.output_dir / "models",
    )


def fetch_weights(model: SelectedModel) -> None:
    """Download the missing files of `model` if it is published. Raises NoInputError on failure."""
    if published := find_published(model.card.published):
        published.files.fetch_files()


def attach_healthy_references(model: SelectedModel) -> SelectedModel:
    """Return `model` with `healthy_groups` set, if it may need those references.

    Raises:
        NoInputError: If the references are needed and the default group cannot be downloaded.
    """
    is_needed = model.card.always_needs_public_heads or model.references is None
    if is_needed and MODALITIES[model.card.modality].has_healthy_references:
        DEFAULT_GROUP.files.fetch_files()
        return replace(model, healthy_groups=(DEFAULT_GROUP, *_fetch_optional_groups()))
    return model


def _fetch_optional_groups() -> list[HealthyGroup]:
    """Download the optional groups if possible, and return those that are complete."""
    try:
        for group in OPTIONAL_GROUPS:
            if not group.files.is_read_only():
                group.files.fetch_files()
    except (DownloadUnavailableError, DownloadFailedError) as error:
        logger.info("%s", error)
    missing_groups = [group for group in OPTIONAL_GROUPS if group.files.list_missing()]
    if missing_groups:
        logger.warning(
            "The healthy reference heads aged %s are missing from %s, so those aged %s are used "
            "instead. Get them with `bids_xai --fetch`.",
            " and ".join(group.name for group in missing_groups),
            DEFAULT_GROUP.files.directory,
            DEFAULT_GROUP.name,
        )
    return [group for group in OPTIONAL_GROUPS if group not in missing_groups]
