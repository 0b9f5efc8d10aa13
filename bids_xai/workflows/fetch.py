"""`--fetch`: download every file that a run can need, for use on an offline machine."""

import logging
import tempfile
from pathlib import Path

from bids_xai.core.input_spec import Preprocessing
from bids_xai.execution.context import Context
from bids_xai.execution.devices import get_core_count
from bids_xai.execution.jobs import MAX_THREADS
from bids_xai.execution.scratch import SCRATCH_PREFIX
from bids_xai.models.healthy_heads import HEALTHY_GROUPS
from bids_xai.models.public_files import HOME_VARIABLE, get_home_directory
from bids_xai.models.published import PUBLIC_FILES, PUBLISHED
from bids_xai.settings import Settings
from bids_xai.space.template_cache import DEFAULT_SPACE, get_templateflow_home
from bids_xai.space.template_source import fetch_templates
from bids_xai.workflows.scan.healthy_references import preprocess_healthy_references
from bids_xai.workflows.scan.reference_cache import list_writable_directories

logger = logging.getLogger(__name__)


def fetch_public_files(*, nprocs: int | None = None, work_directory: Path | None = None) -> None:
    """Download the public files and the templates, and preprocess the healthy reference scans.

    Args:
        nprocs: The number of scans to preprocess concurrently; by default the core count.
        work_directory: The parent of the scratch directory; by default the temporary directory.
    """
    for files in PUBLIC_FILES:
        files.fetch_with_licence()
        logger.info("%s: %s", files.directory, files.credit)
    fetch_templates()
    fill_reference_cache(nprocs, work_directory)
    logger.info(
        "All files are cached. A machine without a network needs these directories:\n"
        "  export %s=%s\n  export TEMPLATEFLOW_HOME=%s",
        HOME_VARIABLE,
        get_home_directory(),
        get_templateflow_home(),
    )


def fill_reference_cache(nprocs: int | None, work_directory: Path | None) -> None:
    """Cache the healthy references as a default run of each published model preprocesses them."""
    if not (cache_directories := list_writable_directories()):
        logger.info("No cache directory is writable, so no healthy reference head is prepared.")
        return
    logger.info("Preparing the healthy reference heads in %s", cache_directories[0])
    if work_directory:
        work_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=work_directory) as directory_name:
        scratch = Path(directory_name)
        settings = Settings(
            bids_dir=scratch,
            output_dir=scratch,
            analysis_level="participant",
            nprocs=nprocs,
            device="cpu",
        )
        context = Context(settings, scratch, min(get_core_count(settings), MAX_THREADS))
        for model in PUBLISHED.values():
            preprocessing = Preprocessing(model.card.modality, "builtin", DEFAULT_SPACE)
            for group in HEALTHY_GROUPS:
                if not group.files.list_missing():
                    preprocess_healthy_references(group, preprocessing, model.card.input, context)
