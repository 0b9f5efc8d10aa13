"""Select the scans of a run."""

import logging
from functools import partial

from bids_xai.core.modality import MODALITIES
from bids_xai.core.task import Task
from bids_xai.dataset.averages import join_source_phenotypes
from bids_xai.dataset.discovery import describe_missing_scans, find_scans
from bids_xai.dataset.phenotypes import add_phenotypes
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.task_options import build_task
from bids_xai.errors import NothingSelectedError
from bids_xai.execution.context import Context
from bids_xai.settings import Settings

logger = logging.getLogger(__name__)


def select_scans(participants: list[str], context: Context) -> list[Scan]:
    """Return the scans of `participants` that `context` selects; log why any of them has none."""
    scans = find_scans(context.settings, participants, scratch=context.scratch)
    ids_without_scans = set(participants) - {scan.participant_id for scan in scans}
    for message in describe_missing_scans(sorted(ids_without_scans), context.settings):
        logger.warning("%s", message)
    return scans


def attach_phenotypes(
    scans: list[Scan], settings: Settings, task: Task | None = None
) -> list[Scan]:
    """Return `scans` with phenotypes, labelled for `task` (default: the task of `settings`)."""
    join_tables = partial(add_phenotypes, settings=settings, task=task or build_task(settings))
    return join_source_phenotypes(scans, join_tables)


def make_empty_selection_error(settings: Settings) -> NothingSelectedError:
    """Return the error for a run whose `settings` select no scan."""
    return NothingSelectedError(
        f"{settings.bids_dir} has no {' or '.join(settings.modality or MODALITIES)} scan that fits "
        "the selection. Scans are named like sub-01/anat/sub-01_T1w.nii.gz; check "
        "--participant-label, --session-label, --modality and --bids-filter-file."
    )
