"""Preprocess a scan: compute its mask and affine, run QC, and write the network inputs."""

import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from bids_xai.core.input_spec import OTHER_PIPELINES, InputSpec
from bids_xai.core.modality import DWI, MODALITIES, T1W
from bids_xai.dataset.scans import Scan
from bids_xai.errors import BadDataError, SkippedScanError
from bids_xai.execution.context import Context, describe_error
from bids_xai.files import get_sidecar_path, write_json
from bids_xai.outputs.migration import migrate_preprocessing
from bids_xai.outputs.names import ParticipantFiles, ScanFiles
from bids_xai.outputs.records import Check, ImageInfo, InputInfo, MapInfo, TransformInfo
from bids_xai.outputs.sources import SourceStatus, compute_source_digests, get_source_status
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.outputs.storage import read_record, write_record
from bids_xai.outputs.tables import write_table
from bids_xai.preprocess.interface import Alignment, Pipeline, SeriesPipeline
from bids_xai.preprocess.masks import extract_brain_with_margin
from bids_xai.preprocess.precomputed import PrecomputedAlignment
from bids_xai.settings import Settings
from bids_xai.space.nifti import read_derivative, write_image
from bids_xai.space.template_cache import are_spaces_compatible
from bids_xai.space.template_source import find_template_files
from bids_xai.space.transforms import Affine
from bids_xai.workflows.planning.preprocessing import ScanPlan
from bids_xai.workflows.scan.inputs import write_input
from bids_xai.workflows.scan.job import InputFile, PreprocessedScan
from bids_xai.workflows.scan.tensor import build_tensor_step, run_tensor_step


def find_preprocessed(
    scan: Scan, plan: ScanPlan, settings: Settings, output_dir: Path | None = None
) -> PreprocessedScan | None:
    """Return the derivatives of `scan` if up to date for `plan` and `settings`, else None.

    `output_dir` is the root of the derivatives; by default that of `settings`.
    """
    try:
        return PreprocessingSteps(
            scan, _adapt_plan_to_scan(scan, plan, settings), output_dir or settings.output_dir
        ).read_if_current()
    except BadDataError:
        return None


def list_step_keys(scan: Scan, plan: ScanPlan, settings: Settings) -> list[str]:
    """Return the cache keys that cover every file that `run_preprocessing` writes for `scan`."""
    steps = PreprocessingSteps(scan, _adapt_plan_to_scan(scan, plan, settings), settings.output_dir)
    return [steps.check.key, *(input_file.key for input_file in steps.inputs.values())]


def run_preprocessing(
    scan: Scan, plan: ScanPlan, context: Context, output_dir: Path
) -> PreprocessedScan:
    """Run the preprocessing steps whose outputs are missing or stale.

    Args:
        scan: The raw scan.
        plan: The preprocessing options and the network inputs to create.
        context: The run's settings, scratch directory and threads.
        output_dir: The root of the derivatives.

    Returns:
        The scan with its QC record. If preprocessing fails, `check.reason` gives the cause.
    """
    plan = _adapt_plan_to_scan(scan, plan, context.settings)
    files = ScanFiles.from_scan(scan, output_dir)
    previous_check = read_record(files.qc, Check)
    steps = None
    try:
        steps = PreprocessingSteps(scan, plan, output_dir)
        return steps.read_if_current() or steps.run(context)
    except Exception as error:
        # Use paths relative to the dataset root, because derivatives are moved and shared.
        reason = describe_error(error, scan.name).replace(f"{scan.root}/", "")
        check = Check(
            status="skipped" if isinstance(error, SkippedScanError) else "error",
            reason=reason if scan.stem in reason else f"{scan.name}: {reason}",
            scan=scan.name,
            preprocessing=plan.preprocessing,
            source_digests=compute_source_digests(scan),
        )
    # Keep existing derivatives if the source file is unreadable (e.g. after `datalad drop`).
    # Also keep the outputs of finished steps if only a later step failed.
    keep_derivatives = previous_check and previous_check.has_images and not scan.skip_reason
    if previous_check and keep_derivatives:
        keep_derivatives = (
            get_source_status(files, previous_check, scan.root) is not SourceStatus.CHANGED
        )
    if not keep_derivatives or (steps and not steps.check.read_if_current()):
        for path in [files.qc, *files.list_files()]:
            path.unlink(missing_ok=True)
        write_record(files.qc, check, key=None)
    return PreprocessedScan(scan, files, check)


def _adapt_plan_to_scan(scan: Scan, plan: ScanPlan, settings: Settings) -> ScanPlan:
    """Return `plan` adjusted for the precomputed alignment and motion correction of `scan`."""
    preprocessing = plan.preprocessing
    precomputed = scan.prior
    is_compatible = precomputed and (
        precomputed.to_template is None
        or are_spaces_compatible(precomputed.space, preprocessing.space)
    )
    # Preprocessor "none" uses the image unchanged, so it needs no transform.
    if precomputed and is_compatible and preprocessing.preprocessor != "none":
        preprocessing = replace(preprocessing, preprocessor=precomputed.preprocessor)
    elif preprocessing.preprocessor in OTHER_PIPELINES:
        preprocessing = replace(preprocessing, preprocessor="builtin")
    if (settings.skip_motion_correction or scan.is_corrected) and MODALITIES[
        scan.modality
    ].is_series:
        preprocessing = replace(preprocessing, correct_motion=False)
    return replace(plan, preprocessing=preprocessing)


class PreprocessingSteps:
    """The align, QC, input and tensor steps of one scan, with their cache keys."""

    def __init__(self, scan: Scan, plan: ScanPlan, output_dir: Path) -> None:
        self.scan = scan
        self.preprocessing = plan.preprocessing
        self.files = ScanFiles.from_scan(scan, output_dir)
        self.space = plan.preprocessing.space
        self.part_files = [ScanFiles.from_scan(part, output_dir) for part in scan.parts]
        self.sources = [f"bids:raw:{source.name}" for source in (scan, *scan.parts)]
        self.content_digest = scan.compute_content_digest()
        self.precomputed = None
        if (precomputed_files := scan.prior) and self.preprocessing.preprocessor in OTHER_PIPELINES:
            self.precomputed = PrecomputedAlignment.from_files(
                precomputed_files.to_template,
                precomputed_files.to_reference,
                precomputed_files.mask,
            )
        align_key = self._compute_align_key()
        self.align = Step(
            get_sidecar_path(self.files.get_transform_path(self.space)), TransformInfo, align_key
        )
        # Incrementing REVISIONS["repair"] reruns QC for all scans, but invalidates downstream
        # outputs only if `pipeline.is_repaired`.
        self.key = compute_step_key("check", upstream_keys=[align_key])
        self.source_digests = compute_source_digests(scan)
        check_key = compute_step_key("repair", self.source_digests, upstream_keys=[self.key])
        self.check = Step(self.files.qc, Check, check_key)
        self.tensor = None
        if MODALITIES[scan.modality].is_series:
            self.tensor = build_tensor_step(self.files, self.space, align_key)
        self.participant_files = ParticipantFiles(output_dir, scan.participant_id)
        self.inputs = {
            spec: InputFile(
                self.files.get_input_path(None if spec.is_native else self.space, desc),
                # Without asdict, a spec read from format 1 would be hashed without its defaults.
                compute_step_key("input", asdict(spec), upstream_keys=[align_key]),
            )
            for spec, desc in plan.inputs.items()
        }

    def _compute_align_key(self, revision: int | None = None) -> str:
        options: list[object] = [self.scan.name, self.content_digest, self.preprocessing]
        if self.precomputed:
            options.append(self.precomputed.template_to_scan.round(6).tolist())
        return compute_step_key(
            "align", *options, input_paths=find_template_files(self.space), revision=revision
        )

    def build_input_step(self, spec: InputSpec) -> Step[InputInfo]:
        return Step(get_sidecar_path(self.inputs[spec].path), InputInfo, self.inputs[spec].key)

    def read_if_current(self) -> PreprocessedScan | None:
        """Return the preprocessed scan if every step is up to date, else None."""
        steps: list[Step] = [self.align, *map(self.build_input_step, self.inputs)]
        if self.tensor:
            steps.append(self.tensor)
        if (check := self.check.read_if_current()) and all(
            step.read_if_current() for step in steps
        ):
            return PreprocessedScan(self.scan, self.files, check, self.key, self.inputs)
        return None

    def run(self, context: Context) -> PreprocessedScan:
        """Run the stale steps and return the preprocessed scan."""
        migrate_preprocessing(
            self.files,
            self.preprocessing,
            content_digest=self.content_digest,
            align_key=self._compute_align_key(1),
        )
        with tempfile.TemporaryDirectory(dir=context.scratch) as scratch:
            pipeline = load_pipeline_class(self.scan.modality)(
                self.scan.list_files(),
                self.preprocessing,
                device=context.device,
                scratch=Path(scratch),
                precomputed=self.precomputed,
            )
            is_alignment_current = self.align.read_if_current() and (
                self.check.read_if_current() or not pipeline.is_repaired
            )
            if not (is_alignment_current and pipeline.reuse_alignment(self._read_alignment())):
                self._write_alignment(pipeline.alignment)
            tasks = [partial(self._write_input, pipeline, spec) for spec in self.inputs]
            if self.tensor and isinstance(pipeline, SeriesPipeline):
                arguments = self.tensor, pipeline, self.files, self.space, self.sources
                tasks.append(partial(run_tensor_step, *arguments))
            check, *_ = context.run_concurrently(partial(self._run_qc, pipeline), *tasks)
        return PreprocessedScan(self.scan, self.files, check, self.key, self.inputs)

    def _write_input(self, pipeline: Pipeline, spec: InputSpec) -> None:
        if not (step := self.build_input_step(spec)).read_if_current():
            step.discard()
            path = self.inputs[spec].path
            step.finish(*write_input(path, pipeline.build_network_input(spec), spec, self.sources))

    def _read_alignment(self) -> Alignment:
        transform = Affine.read(self.files.get_transform_path(self.space))
        return Alignment(read_derivative(self.files.mask), transform)

    def _write_alignment(self, alignment: Alignment) -> None:
        files = self.files
        # The parts of a series may have separate results from before they were concatenated.
        self.align.discard(
            path for scan_files in (files, *self.part_files) for path in scan_files.list_files()
        )
        self._discard_change_maps()
        outputs = [
            alignment.transform.write(files.get_transform_path(self.space)),
            write_image(files.mask, alignment.mask, ImageInfo(sources=self.sources, type="Brain")),
        ]
        info = TransformInfo(
            sources=self.sources,
            source_space=files.source_space or files.modality,
            target_space=self.space,
        )
        self.align.finish(info, outputs)

    def _discard_change_maps(self) -> None:
        """Delete the maps of other sessions that were computed against this scan."""
        for files in self.participant_files.list_scans():
            for path in files.list_files():
                is_map_record = path.name.endswith("_heatmap.json")
                info = read_record(path, MapInfo) if is_map_record else None
                if info and info.reference_scan == self.scan.name:
                    for output in files.list_explainer_files(info.model, info.explainer):
                        output.unlink()

    def _describe_reused_files(self) -> str:
        """Return a sentence for a QC failure that another pipeline's files may have caused."""
        if not (
            self.precomputed
            and (precomputed_files := self.scan.prior)
            and precomputed_files.to_template
        ):
            return ""
        paths = filter(
            None,
            (precomputed_files.to_template, precomputed_files.to_reference, precomputed_files.mask),
        )
        return (
            f" The alignment was reused from {', '.join(path.name for path in paths)}. If it does "
            "not fit this scan, run on the raw dataset without --derivatives."
        )

    def _run_qc(self, pipeline: Pipeline) -> Check:
        if cached_check := self.check.read_if_current():
            return cached_check
        files = self.files
        inspection = pipeline.inspect_scan()
        self.check.discard()
        margin_info = ImageInfo(
            sources=self.sources,
            skull_stripped=False,
            description="The brain and what lies just around it",
        )
        margin = extract_brain_with_margin(inspection.head, pipeline.alignment.mask)
        anatomy_info = ImageInfo(sources=self.sources, skull_stripped=True)
        outputs = [
            write_image(files.margin, margin, margin_info),
            write_image(files.get_anatomy_path(self.space), inspection.anatomy, anatomy_info),
        ]
        if inspection.motion is not None:
            outputs.append(write_table(files.motion, inspection.motion))
            write_json(
                get_sidecar_path(files.motion), {"Description": "Motion of each acquired volume."}
            )
        qc_result = inspection.qc_result
        check = Check(
            status="pass" if qc_result.passed else "fail",
            reason=qc_result.reason + ("" if qc_result.passed else self._describe_reused_files()),
            scan=self.scan.name,
            preprocessing=self.preprocessing,
            measures=qc_result.measures,
            findings=qc_result.findings,
            source_digests=self.source_digests,
        )
        return self.check.finish(check, outputs)


def load_pipeline_class(modality: str) -> type[Pipeline]:
    """Import and return the pipeline for the BIDS suffix `modality`, and no other."""
    if modality == T1W.suffix:
        from bids_xai.preprocess.t1w.pipeline import T1wPipeline  # noqa: PLC0415

        return T1wPipeline
    if modality == DWI.suffix:
        from bids_xai.preprocess.dwi.pipeline import DwiPipeline  # noqa: PLC0415

        return DwiPipeline
    raise ValueError(f"No pipeline exists for modality={modality!r}.")
