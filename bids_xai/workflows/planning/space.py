"""Keep an output directory in one template space, whichever node writes to it."""

import re
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from bids_xai.errors import CannotWriteError, UsageError
from bids_xai.files import read_valid_text, write_text
from bids_xai.settings import Settings
from bids_xai.space.template_source import resolve_space
from bids_xai.workflows.planning.models import SelectedModel


class SpaceConflictError(CannotWriteError):
    """Another job recorded a different space while this job was planning."""


def _get_space_record_path(output_dir: Path) -> Path:
    return output_dir / ".space"


def _read_recorded_space(output_dir: Path) -> str | None:
    space = (read_valid_text(_get_space_record_path(output_dir)) or "").strip()
    return space if re.fullmatch("MNI152[A-Za-z0-9]+", space) else None


def _get_required_space(models: Iterable[SelectedModel], settings: Settings) -> str | None:
    """Return the space that `models` or `settings.template` require, or None."""
    spaces = {
        model.card.preprocessing.space: model.card.name
        for model in models
        if model.card.preprocessing
    }
    if len(spaces) > 1:
        requirements = " and ".join(f"{name} needs {space}" for space, name in spaces.items())
        raise UsageError(
            f"An output directory has one space, but {requirements}. Give each model a separate "
            "output directory."
        )
    return next(iter(spaces), None) or (settings.template and resolve_space(settings.template))


def _selects_all_scans(settings: Settings) -> bool:
    filters = settings.participant_label, settings.session_label, settings.modality
    return not (any(filters) or settings.bids_filter_file)


def choose_space(
    models: list[SelectedModel], settings: Settings, *, existing_space: str | None
) -> str:
    """Choose the run's template space.

    Args:
        models: The run's models. Their space takes precedence.
        settings: Its `template` applies next, then the space recorded in its `output_dir`.
        existing_space: The space of existing derivatives, used if no space is recorded.

    Returns:
        The space, which is the default if none of these specifies one.

    Raises:
        UsageError: If a run on a subset of the scans would change the space.
    """
    current_space = _read_recorded_space(settings.output_dir) or existing_space
    required_space = _get_required_space(models, settings)
    if (
        required_space
        and current_space
        and required_space != current_space
        and not _selects_all_scans(settings)
    ):
        raise UsageError(
            f"{settings.output_dir} is in the space {current_space}, and the model or --template "
            f"asks for {required_space}. Use another output directory, or reprocess every scan in "
            "a run without --participant-label, --session-label, --modality and --bids-filter-file."
        )
    return resolve_space(required_space or current_space)


def claim_space(spaces: Iterable[str], models: list[SelectedModel], settings: Settings) -> None:
    """Record the run's space under a lock, so that the first of several concurrent jobs sets it.

    Args:
        spaces: The space of each preprocessing plan.
        models: The run's models.
        settings: The run's settings.

    Raises:
        SpaceConflictError: If another job has recorded a different space.
    """
    output_dir = settings.output_dir
    is_space_required = settings.template or any(model.card.preprocessing for model in models)
    with FileLock(output_dir / ".space.lock"):
        for space in spaces:
            if (current_space := _read_recorded_space(output_dir)) == space:
                continue
            if current_space and not (is_space_required and _selects_all_scans(settings)):
                raise SpaceConflictError(
                    f"Another job has started writing to {output_dir} in the space "
                    f"{current_space}, and this one had chosen {space}. Run the same command again."
                )
            write_text(_get_space_record_path(output_dir), f"{space}\n")
