"""T1w preprocessing: skull stripping, bias correction, registration and resampling."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image

from bids_xai.core.input_spec import OTHER_PIPELINES, InputSpec, Preprocessing
from bids_xai.core.modality import T1W
from bids_xai.preprocess.bias import estimate_bias_field, standardise_intensities
from bids_xai.preprocess.check import check_registration, resample_anatomy
from bids_xai.preprocess.fsl.programs import run_bet, run_flirt
from bids_xai.preprocess.interface import Alignment, Inspection, NetworkInput, QcResult
from bids_xai.preprocess.masks import compute_foreground_mask, dilate_mask, is_stripped
from bids_xai.preprocess.precomputed import PrecomputedAlignment
from bids_xai.preprocess.registration.affine import build_template_target, register_affine
from bids_xai.preprocess.t1w.artefacts import check_header, check_image
from bids_xai.preprocess.t1w.intensity_rules import INTENSITY_RULES
from bids_xai.preprocess.t1w.mp2rage import BACKGROUND_CLEARED_MEASURE, clear_background
from bids_xai.preprocess.t1w.skull_strip import is_mostly_brain, locate_brain, segment_brain
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_header, read_image
from bids_xai.space.resample import resample_image
from bids_xai.space.templates import load_template, make_input_grid
from bids_xai.space.transforms import Affine

PASSED_REASON = (
    "The brain matches the template, and the image shows no artefact or lesion that we look for."
)
NOT_STRIPPED_REASON = (
    "The scan is not skull-stripped, as --preprocessor none needs: leave that option out."
)
NEAR_BRAIN_MM = 6


class T1wPipeline:
    """The `Pipeline` of a T1w scan."""

    def __init__(
        self,
        files: Sequence[Path],
        preprocessing: Preprocessing,
        *,
        device: str,
        scratch: Path,
        precomputed: PrecomputedAlignment | None = None,
    ) -> None:
        self.head = read_image(files[0])
        self._stored_header = read_header(files[0])
        self.is_repaired = clear_background(self.head)
        _shift_negative_background(get_voxels(self.head))
        self.grid = Grid.from_image(self.head)
        self.space = preprocessing.space
        self.device = device
        self.scratch = scratch
        self.precomputed = precomputed
        self._is_blank = bool(np.ptp(get_voxels(self.head)) == 0)  # BET fails on a constant image
        self.preprocessor = "none" if self._is_blank else preprocessing.preprocessor
        if self.preprocessor in OTHER_PIPELINES:
            self.preprocessor = "builtin"  # for the steps that are not precomputed

    @cached_property
    def alignment(self) -> Alignment:
        if self.precomputed:
            template_to_scan = self.precomputed.template_to_scan
        elif self.preprocessor == "none":
            template_to_scan = np.eye(4)
        elif self.preprocessor == "fsl":
            template = load_template(self.space).brain
            template_to_scan = run_flirt(
                self.brain, template, scratch=self.scratch, dof=12, cost="corratio"
            )
        else:
            initial_pose = self._initial_pose if self._has_skull else None
            template_to_scan = register_affine(
                self.brain,
                build_template_target(self.space),
                initial_pose=initial_pose,
                device=self.device,
            )
        return Alignment(self.grid.make_image(self.mask), Affine(template_to_scan))

    def reuse_alignment(self, alignment: Alignment) -> bool:
        """Use a previous run's `alignment` unless its mask includes the skull; return if used."""
        mask = get_voxels(alignment.mask) > 0
        # Format 1 could misclassify a whole head as a skull-stripped brain.
        skips_stripping = self.preprocessor == "none" or is_stripped(self.head)
        if skips_stripping and np.array_equal(mask, self._foreground) and self._has_skull:
            return False
        self.alignment = alignment
        self.mask = mask
        return True

    def inspect_scan(self) -> Inspection:
        """Run the registration check and, if it passes, the header and image checks."""
        mask = self.alignment.mask
        template_to_scan = self.alignment.transform.template_to_scan
        anatomy = resample_anatomy(self.brain, template_to_scan)
        qc_result = check_registration(
            anatomy, mask, template_to_scan, space=self.space, limits=T1W.limits
        )
        if self.preprocessor == "none" and self._has_skull:
            qc_result = QcResult(False, NOT_STRIPPED_REASON, qc_result.measures)
        if not qc_result.passed:
            return self._build_defaced_inspection(qc_result)
        image_check = check_image(self.head, self.mask, template_to_scan, space=self.space)
        mask_voxel_count = int(np.count_nonzero(self.mask))
        header_check = check_header(self._stored_header, self.grid.affine, mask_voxel_count)
        findings = header_check.findings + image_check.findings
        reason = findings[0].reason if findings else PASSED_REASON
        measures = qc_result.measures | header_check.measures | image_check.measures
        if self.is_repaired:
            measures[BACKGROUND_CLEARED_MEASURE] = 1.0
        return Inspection(QcResult(not findings, reason, measures, findings), anatomy, self.head)

    def _build_defaced_inspection(self, qc_result: QcResult) -> Inspection:
        """Restrict the QC images to deepbet's dilated mask; a failed mask may include the face."""
        dilated_mask = dilate_mask(self._deepbet_mask, self.grid, NEAR_BRAIN_MM)
        brain, head = (
            self.grid.make_image(get_voxels(image) * dilated_mask)
            for image in (self.brain, self.head)
        )
        anatomy = resample_anatomy(brain, self.alignment.transform.template_to_scan)
        return Inspection(qc_result, anatomy, head)

    def build_network_input(self, spec: InputSpec) -> NetworkInput:
        """Return the image on the grid of `spec`, normalised by its intensity rule."""
        grid = make_input_grid(spec)
        return NetworkInput(
            grid.make_image(INTENSITY_RULES[spec.intensity, spec.revision](self, grid))
        )

    @cached_property
    def mask(self) -> np.ndarray:
        if (
            self.precomputed
            and (precomputed_mask := self.precomputed.resample_mask(self.grid)) is not None
        ):
            return precomputed_mask
        if not self._has_skull:
            return self._foreground
        return self._bet_output[1] if self.preprocessor == "fsl" else self._deepbet_mask

    @cached_property
    def bias_corrected(self) -> np.ndarray:
        """The head divided by a cubic bias field."""
        field = estimate_bias_field(get_voxels(self.head), self.mask)
        return np.divide(get_voxels(self.head), field, out=field)

    @cached_property
    def brain(self) -> Nifti1Image:
        """The skull-stripped image, bias-corrected by the preprocessor and scaled to [0, 1]."""
        if self.preprocessor == "builtin":
            voxels = self.bias_corrected
        elif self.preprocessor == "fsl" and self._has_skull:
            voxels = self._bet_output[0]
        else:
            voxels = get_voxels(self.head)
        return self.grid.make_image(standardise_intensities(voxels, self.mask))

    def resample_to_template(self, image: Nifti1Image, grid: Grid) -> np.ndarray:
        """Resample the scan-space `image` linearly to the template-space `grid`."""
        template_to_scan = self.alignment.transform.template_to_scan
        return resample_image(image, grid, template_to_scan, order=1, device=self.device)

    @cached_property
    def _has_skull(self) -> bool:
        if self.preprocessor != "none" and not is_stripped(self.head):
            return True
        return not (
            self._is_blank or is_mostly_brain(self.head, self._foreground, device=self.device)
        )

    @cached_property
    def _foreground(self) -> np.ndarray:
        return compute_foreground_mask(self.head)

    @cached_property
    def _initial_pose(self) -> np.ndarray:
        return locate_brain(self.head, build_template_target(self.space), device=self.device)

    @cached_property
    def _deepbet_mask(self) -> np.ndarray:
        if self._is_blank:
            return np.zeros(self.grid.shape, bool)
        return segment_brain(self.head, self._initial_pose, device=self.device)

    @cached_property
    def _bet_output(self) -> tuple[np.ndarray, np.ndarray]:
        return run_bet(self.head, scratch=self.scratch, reduce_bias=True)


def _shift_negative_background(voxels: np.ndarray) -> None:
    """Shift a negative background (e.g. z-scored) to 0 in place, as bias is multiplicative."""
    if (background := np.percentile(voxels[::4, ::4, ::4], 5)) < 0:
        voxels -= background
