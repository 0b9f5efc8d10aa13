"""`--demo`: run both levels on a simulated cohort, with the regular code and no network access."""

import logging
from dataclasses import replace
from typing import Any

from bids_xai.core.modality import MODALITIES, T1W
from bids_xai.execution.scratch import open_scratch_directory
from bids_xai.files import read_json, write_json
from bids_xai.outputs.names import get_group_report_path
from bids_xai.settings import Settings
from bids_xai.workflows.run import run_group, run_participant

logger = logging.getLogger(__name__)

PARTICIPANT_COUNT = 50
SIMULATION_REVISION = 2
"""Increment it when the simulated scans change, so that an existing cohort is regenerated."""


def run_demo(settings: Settings) -> None:
    """Simulate a cohort in `settings.bids_dir`, then run group level and participant level."""
    modalities = settings.modality or (T1W.suffix,)
    settings = replace(settings, modality=modalities, preprocessor="builtin", template="embedded")
    with open_scratch_directory(settings):
        # NumPy reads the environment variables of `open_scratch_directory` on import.
        from bids_xai.outputs.description import prepare_output  # noqa: PLC0415
        from bids_xai.simulate.cohort import get_ground_truth_mask_path  # noqa: PLC0415

        prepare_output(settings.output_dir, source=settings.bids_dir)
        _simulate_dataset(settings)
        mask_paths = {
            name: get_ground_truth_mask_path(settings.bids_dir, name) for name in modalities
        }
    for modality, mask_path in mask_paths.items():
        overrides: dict[str, Any] = dict(MODALITIES[modality].demo_settings)
        group_settings = replace(
            settings, analysis_level="group", modality=(modality,), **overrides
        )
        # Train on all participants; --participant-label only selects those who get maps.
        run_group(replace(group_settings, participant_label=(), pathology_mask=mask_path))
    model_path = settings.model or settings.output_dir / "models"
    run_participant(replace(settings, analysis_level="participant", model=model_path))
    logger.info(
        "\nThe demo is done; every scan and diagnosis in it is simulated.\nOpen %s, and from its "
        "table of scans, any participant's report.",
        get_group_report_path(settings.output_dir),
    )


def _simulate_dataset(settings: Settings) -> None:
    """Write the simulated cohort, unless it exists with the same parameters."""
    seed = settings.random_seed
    parameters = {
        "modalities": list(settings.modality),
        "people": PARTICIPANT_COUNT,
        "seed": seed,
        "revision": SIMULATION_REVISION,
    }
    record_path = settings.bids_dir / "code" / "simulation.json"
    if record_path.exists() and read_json(record_path) == parameters:
        return
    from bids_xai.execution.devices import get_core_count  # noqa: PLC0415
    from bids_xai.simulate.cohort import simulate_cohort  # noqa: PLC0415

    logger.info("Simulating %d participants in %s", PARTICIPANT_COUNT, settings.bids_dir)
    simulate_cohort(
        settings.bids_dir,
        settings.modality,
        participant_count=PARTICIPANT_COUNT,
        seed=seed,
        workers=get_core_count(settings),
    )
    write_json(record_path, parameters)
