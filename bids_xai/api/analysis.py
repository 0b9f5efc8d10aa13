"""Check, predict, measure and explain one scan, with the command's participant job."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from nibabel import Nifti1Image

from bids_xai.api.options import StrPath, parse_options, parse_phenotype
from bids_xai.api.scan_results import (
    DiffusionTensor,
    Explanation,
    Volumes,
    read_explanation,
    read_tensor,
    read_volumes,
)
from bids_xai.api.staging import GradientsLike, RawScan, read_raw_scan
from bids_xai.api.volumes import ImageLike
from bids_xai.api.volumetry import make_missing_atlas_error
from bids_xai.core.modality import MODALITIES
from bids_xai.dataset.description import NAME as DESCRIPTION_FILE
from bids_xai.dataset.scans import Phenotype
from bids_xai.errors import BadDataError, CannotWriteError, NoInputError, UsageError
from bids_xai.execution.child_process import call_in_child_process
from bids_xai.execution.system_errors import translate_system_errors
from bids_xai.explain.methods import METHODS
from bids_xai.outputs.names import ParticipantFiles
from bids_xai.outputs.records import SIMULATED, Check, Prediction
from bids_xai.settings import NO_EXPLAINER, Settings
from bids_xai.space.nifti import read_derivative
from bids_xai.space.template_source import find_atlas_files
from bids_xai.workflows.messages import log_score
from bids_xai.workflows.run import run_single_scan
from bids_xai.workflows.scan.job import ScanRequest
from bids_xai.workflows.single_scan import ScanOutcome

logger = logging.getLogger(__name__)

MAP_OPTIONS = (
    *("patch_size", "patch_stride", "heatmap_scale"),
    *("references", "n_references", "reference_draw", "random_seed"),
)
"""The options that can change between maps without invalidating the prediction."""


def analyse_scan(
    scan: ImageLike,
    model: StrPath | None = None,
    *,
    age: float | None = None,
    sex: str | None = None,
    site: str | None = None,
    first_visit: "ScanAnalysis | None" = None,
    bvals: GradientsLike | None = None,
    bvecs: GradientsLike | None = None,
    cache_directory: StrPath | None = None,
    **options: object,
) -> "ScanAnalysis":
    """Preprocess, check and score one raw scan, as the command's participant level does.

    The work runs in a child process, so the numbers equal the command's and the caller's threads,
    environment and random state are unchanged. Messages go to the `bids_xai` logger.

    Args:
        scan: A T1w scan or a diffusion series: a nibabel image, or the path of a NIfTI file.
        model: As for `--model`: a model directory, "qiu2022", or "none" to skip the prediction. By
            default `$BIDS_XAI_MODEL`, else qiu2022 for a T1w scan and none for a series.
        age: In years. Centiles need it, and references are matched to it. It is not read from
            the dataset's tables.
        sex: "F" or "M".
        site: The scan's site, to which a trained model's references are matched.
        first_visit: For a later visit: the analysis of the participant's first scan, with the same
            model. As in the command, the references are then of the negative class and matched to
            that visit, so that the maps of all later visits are comparable. It also enables the
            explainer "change".
        bvals: The b-values of a series: a path or an array. By default the `.bval` file with the
            image's name. A scan without gradients is taken as T1w.
        bvecs: Its gradient directions in the convention of a `.bvec` file, likewise.
        cache_directory: A directory in which a copy of the scan and its derivatives are kept, so
            that a later call reuses them. By default they are deleted with the result, so
            set it to use the result in another process.
        **options: Any option of the command, with underscores for hyphens, such as
            `include_qc_failures=True` or `nprocs=2`. The maps of `explainer=[...]` are computed at
            once, which is faster than one by one; by default there are none.

    Returns:
        The check and the prediction, with methods for the remaining steps. A scan that fails its
            checks is returned too, and `check.status` is then "fail".

    Raises:
        UsageError: If an argument is invalid, or does not fit the model.
        NoInputError: If a file is missing, or the model cannot be downloaded.
        BadDataError: If the scan cannot be read or processed.

    Examples:
        >>> raw = "BIDS/sub-01/anat/sub-01_T1w.nii.gz"
        >>> analysis = analyse_scan(raw, "OUT/models/alexnet2dc", age=60, sex="F")
        >>> analysis.check.status, analysis.prediction.prediction
        ('pass', 'AD')
    """
    phenotype = parse_phenotype(age, sex, site)
    raw_scan = read_raw_scan(scan, bvals, bvecs)
    if not isinstance(first_visit, ScanAnalysis | None):
        raise UsageError(f"first_visit must be a result of analyse_scan; got {first_visit!r}.")
    options["model"] = model
    return ScanAnalysis(raw_scan, phenotype, first_visit, cache_directory, options)


class ScanAnalysis:
    """The results of one scan. `analyse_scan` creates it.

    Its methods share one preprocessing and one segmentation. As in the command, a scan that fails
    its checks gets no prediction, volumes or maps, unless `include_qc_failures=True` was passed.

    Attributes:
        check: The registration check and the image check: `status`, `reason`, `measures` and
            `findings`.

    Examples:
        ```py
        analysis = bids_xai.analyse_scan("sub-01_T1w.nii.gz", age=74, sex="F")
        if analysis.check.status == "pass":
            print(analysis.prediction.age_centile, analysis.prediction.flags)
            print(analysis.measure_volumes().measures["hippocampi"].centile)
            print(analysis.explain_prediction("swap").headline_regions)
        ```
    """

    check: Check

    def __init__(
        self,
        raw_scan: RawScan,
        phenotype: Phenotype,
        first_visit: "ScanAnalysis | None",
        cache_directory: StrPath | None,
        options: Mapping[str, object],
    ) -> None:
        self._source = raw_scan.source
        # The reference keeps the first visit's temporary directory alive.
        self._first_visit = first_visit
        if first_visit:
            first_visit._require_usable_scan()
        self._volumes: tuple[Volumes, str | None] | None = None
        with translate_system_errors():
            if cache_directory is None:
                directory = Path(tempfile.mkdtemp(prefix="bids_xai-")).resolve()
                weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
            else:
                name = f"{raw_scan.stem}_{raw_scan.compute_digest()[:16]}"
                directory = Path(cache_directory).expanduser().resolve() / name
            self._scan = raw_scan.write_dataset(directory / "bids", phenotype)
        settings = parse_options(self._scan.root, directory / "out", "participant", options)
        explainers = [name for name in settings.explainer if name != NO_EXPLAINER]
        self._settings = replace(settings, explainer=(NO_EXPLAINER,))
        # The parsed paths are absolute, so they stay valid in another working directory.
        self._options = {name: getattr(settings, name) or None for name in options}
        outcome = self._run_steps(
            settings if explainers else self._settings, segment=bool(explainers)
        )
        self._preprocessed = outcome.scan
        self._prediction = outcome.prediction
        self.check = outcome.scan.check
        self._explanations = {
            name: explanation
            for name in explainers
            if outcome.prediction
            and (explanation := read_explanation(outcome.scan, outcome.prediction.model, name))
        }
        if outcome.prediction:
            log_score(self._source, outcome.prediction)
            if outcome.prediction.simulated:
                logger.warning("%s: %s", outcome.prediction.model, SIMULATED)

    def __repr__(self) -> str:
        return f"<ScanAnalysis of {self._source}: {self.check.status}>"

    @property
    def prediction(self) -> Prediction:
        """The model's score, class and age centile, with `flags` that say when not to trust them.

        Raises:
            BadDataError: If the scan failed its checks.
            UsageError: If there is no model.
        """
        self._require_usable_scan()
        if self._prediction is None:
            raise UsageError(
                f"{self._source} has no prediction, because no model was selected. Pass model= to "
                f"analyse_scan, with the directory of a model for {self._scan.modality} scans."
            )
        return self._prediction

    @property
    def anatomy(self) -> Nifti1Image:
        """The skull-stripped brain in template space at 2 mm: a background for `plot_map`."""
        scan = self._preprocessed
        return read_derivative(scan.files.get_anatomy_path(scan.space))

    @property
    def mask(self) -> Nifti1Image:
        """The brain mask, on the scan's grid."""
        return read_derivative(self._preprocessed.files.mask)

    @property
    def tensor(self) -> DiffusionTensor:
        """The FA and MD of a diffusion series. The command writes them whatever `check` says.

        Raises:
            UsageError: If the scan is not a diffusion series.
            BadDataError: If the series does not determine a tensor.
        """
        if not MODALITIES[self._scan.modality].is_series:
            raise UsageError(f"FA and MD need a diffusion series, and {self._source} is not one.")
        return read_tensor(self._preprocessed)

    def measure_volumes(self) -> Volumes:
        """Segment a T1w scan, and compare its regional volumes with healthy norms.

        Returns:
            The table of volumes, the measures by name, and the segmentation. There are no centiles
                without `age`, nor for a scan that failed its checks.

        Raises:
            UsageError: If the scan is not a T1w scan.
            NoInputError: If the atlas is not available for the template.
            BadDataError: If the scan failed its checks.

        Examples:
            ```py
            print(analysis.measure_volumes().measures["left_hippocampus"].centile)
            ```
        """
        if not MODALITIES[self._scan.modality].is_segmented:
            raise UsageError(f"Volumes need a T1w scan, and {self._source} is not one.")
        self._require_usable_scan()
        if not self.check.is_registered:
            raise BadDataError(f"{self._source} cannot be segmented. {self.check.reason}")
        if not find_atlas_files(self._preprocessed.space):
            raise make_missing_atlas_error(self._preprocessed.space)
        if self._volumes is None:
            self._run_steps(self._settings)
        assert self._volumes
        volumes, missing_norms_reason = self._volumes
        if missing_norms_reason and self._scan.phenotype.age is not None:
            logger.warning("%s: no centiles. %s", self._source, missing_norms_reason)
        return volumes

    def explain_prediction(
        self,
        explainer: str = "swap",
        **options: object,
    ) -> Explanation:
        """Map the evidence for the prediction.

        The references of a Swap Test are chosen as in the command: from the cohort of a trained
        model, and otherwise the public healthy heads of the scan's age group.

        Args:
            explainer: "swap", "refined-swap", "region-swap", "occlusion", "integrated-gradients",
                "gradcam", "guided-gradcam", "guided-backprop", or "change" if `first_visit` was
                passed to `analyse_scan`.
            **options: The command's options for this map, which override those of `analyse_scan`:
                `patch_size` and `patch_stride` (in mm), `heatmap_scale`, `references`,
                `n_references`, `reference_draw` and `random_seed`.

        Returns:
            The map in template space and on the scan, with its region table.

        Raises:
            UsageError: If there is no model, or the explainer does not apply to it.
            NoInputError: If the explainer needs references or the atlas, and they are missing.
            BadDataError: If the scan failed its checks.

        Examples:
            ```py
            explanation = analysis.explain_prediction("occlusion", patch_size=10)
            print(explanation.regions.head())
            ```
        """
        if not isinstance(explainer, str) or explainer not in METHODS:
            raise UsageError(f"explainer must be one of {', '.join(METHODS)}; got {explainer!r}.")
        if invalid_names := [name for name in options if name not in MAP_OPTIONS]:
            raise UsageError(
                f"The options of a map are {', '.join(MAP_OPTIONS)}; got {invalid_names[0]}. Pass "
                "any other option to analyse_scan."
            )
        if METHODS[explainer].against_first_visit and not self._first_visit:
            raise UsageError(
                f"explainer={explainer!r} compares two visits. Pass the analysis of the first to "
                "analyse_scan, as first_visit."
            )
        model_name = self.prediction.model
        if explainer in self._explanations and not options:
            return self._explanations[explainer]
        settings = parse_options(
            self._scan.root, self._settings.output_dir, "participant", self._options | options
        )
        outcome = self._run_steps(replace(settings, explainer=(explainer,)))
        explanation = read_explanation(outcome.scan, model_name, explainer)
        if explanation is None:
            raise NoInputError(f"{self._source}: {' '.join(outcome.notes)}")
        if not options:
            self._explanations[explainer] = explanation
        return explanation

    def write_report(self, output_directory: StrPath) -> Path:
        """Write the participant report and the derivatives, with the maps computed so far.

        Args:
            output_directory: The directory for `sub-<label>.html` and `sub-<label>/`. The label is
                that of a BIDS file name, else the file's name, else "image".

        Returns:
            The path of the report.

        Raises:
            CannotWriteError: If `output_directory` is not writable, or is a BIDS dataset.

        Examples:
            ```py
            analysis.explain_prediction("swap")
            print(analysis.write_report("reports"))
            ```
        """
        source = ParticipantFiles(self._settings.output_dir, self._scan.participant_id)
        target = replace(source, output_dir=Path(output_directory).expanduser())
        if (target.output_dir / DESCRIPTION_FILE).exists():
            raise CannotWriteError(
                f"output_directory={str(output_directory)!r} is a BIDS dataset, whose files must "
                "not be overwritten. Choose another directory."
            )
        self._run_steps(self._settings, write_report=True)
        with translate_system_errors():
            shutil.copytree(source.directory, target.directory, dirs_exist_ok=True)
            return shutil.copyfile(source.report, target.report)

    def _run_steps(
        self,
        settings: Settings,
        *,
        segment: bool = True,
        write_report: bool = False,
    ) -> ScanOutcome:
        first_visit = self._first_visit._preprocessed if self._first_visit else None
        request = ScanRequest(self._scan, segment, write_report, first_visit)
        try:
            outcome = call_in_child_process(
                partial(run_single_scan, request, settings), show_progress=False
            )
        except BadDataError as error:
            # The steps name the staged copy of the scan, which the user does not know.
            raise type(error)(str(error).replace(self._scan.name, self._source)) from None
        if outcome.scan.volumetry and self._volumes is None:
            self._volumes = read_volumes(outcome.scan)
        for note in outcome.notes:
            logger.warning("%s", note)
        return outcome

    def _require_usable_scan(self) -> None:
        if not self._preprocessed.is_usable(self._settings):
            raise BadDataError(
                f"{self._source} failed the {self.check.failed_part}. {self.check.reason} To use "
                "it regardless, pass include_qc_failures=True to analyse_scan."
            )
