"""Provide the preprocessed public healthy reference scans in the output directory."""

from dataclasses import replace

from filelock import FileLock, Timeout

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.dataset.scans import Phenotype, Scan
from bids_xai.errors import BadDataError
from bids_xai.execution.context import Context
from bids_xai.files import remove_partial_files
from bids_xai.models.healthy_heads import HealthyGroup
from bids_xai.outputs.names import get_healthy_references_directory
from bids_xai.workflows.planning.preprocessing import ScanPlan
from bids_xai.workflows.scan.job import PreprocessedScan
from bids_xai.workflows.scan.preprocess import find_preprocessed, run_preprocessing
from bids_xai.workflows.scan.reference_cache import copy_from_cache


def preprocess_healthy_references(
    group: HealthyGroup, preprocessing: Preprocessing, spec: InputSpec, context: Context
) -> list[PreprocessedScan]:
    """Preprocess the healthy reference scans. Concurrent jobs divide them by file locks.

    Args:
        group: The heads, whose raw files are in the cache.
        preprocessing: The preprocessing options of the scan to explain.
        spec: The network input to create.
        context: The run's settings and threads.

    Returns:
        The preprocessed scans, in the order of `group.heads`.

    Raises:
        BadDataError: If a reference scan cannot be preprocessed.
    """
    if preprocessing.preprocessor == "none":
        # The reference scans are raw, so they need preprocessing.
        preprocessing = replace(preprocessing, preprocessor="builtin")
    if preprocessing.preprocessor == "fsl":
        context = replace(context, threads=1)  # nipype changes the working directory.
    # Without a main input, each file name carries the label of its `InputSpec`.
    plan = ScanPlan(preprocessing, spec, main_input=None)
    output_directory = get_healthy_references_directory(context.settings.output_dir)
    output_directory.mkdir(parents=True, exist_ok=True)
    reference_scans = [
        Scan(
            group.files.directory,
            head.file_name,
            head.participant_id,
            None,
            preprocessing.modality,
            (),
            Phenotype(head.age, head.sex),
        )
        for head in group.heads
    ]

    def preprocess_with_lock(scan: Scan, timeout: int) -> PreprocessedScan:
        with FileLock(output_directory / f".{scan.stem}.lock", timeout=timeout):
            remove_partial_files(output_directory, pattern=f"*-{scan.stem}_*")
            if not find_preprocessed(scan, plan, context.settings, output_directory):
                copy_from_cache(scan, plan, context, output_directory, timeout=timeout)
            result = run_preprocessing(scan, plan, context, output_directory)
        if not result.check.has_images:
            raise BadDataError(f"A healthy reference head cannot be used. {result.unusable_reason}")
        return result

    def preprocess_if_unlocked(scan: Scan) -> PreprocessedScan | None:
        try:
            return preprocess_with_lock(scan, timeout=0)
        except Timeout:
            return None

    first_pass = context.map(preprocess_if_unlocked, reference_scans)
    return [
        preprocessed or preprocess_with_lock(scan, timeout=-1)
        for scan, preprocessed in zip(reference_scans, first_pass, strict=True)
    ]
