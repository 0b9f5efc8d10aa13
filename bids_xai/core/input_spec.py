"""The parameters that determine a network's input. They are stored with each model."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

PREPROCESSORS = ("fsl", "builtin", "none")
FMRIPREP = "fmriprep"
CLINICA = "clinica"
IN_MNI = "mni"
OTHER_PIPELINES = {
    FMRIPREP: "the brain mask and affine of fMRIPrep or sMRIPrep",
    CLINICA: "the affine of Clinica's t1-linear",
    IN_MNI: "another pipeline's registration to MNI space, which may have warped away atrophy",
}
"""Description of each `preprocessor` value that denotes another pipeline's alignment."""
B0_THRESHOLD = 50
"""In s/mm². Scanners record the b-value of unweighted volumes as 0, 5 or 10."""
FIELDS_OF_VIEW = ("cube", "mtl", "brain", "native")
# Centre and size in MNI millimetres. The cube contains the whole medial temporal lobe.
FIELDS_OF_VIEW_MM = {
    "cube": ((0, -18, 4), (100, 100, 100)),
    "mtl": ((0, -18, -18), (96, 64, 64)),  # both medial temporal lobes
    "brain": ((0, -18, 6), (160, 192, 160)),
    "qiu2022": ((0, -17, 19), (182, 218, 182)),  # the voxels of FSL's MNI152 template
}


class GradientTable(TypedDict):
    """A diffusion protocol: a row for each channel, with b=0 first."""

    bvals: list[float]
    bvecs: list[list[float]]
    """Along the image's axes, in RAS order."""
    scanner_bvecs: NotRequired[list[list[float]]]
    subset: NotRequired[bool]
    """True if the table has only a subset of the cohort's channels."""


@dataclass(frozen=True)
class Preprocessing:
    """How a scan's brain mask and affine are computed. All inputs of a scan share them."""

    modality: str
    preprocessor: str
    space: str
    """The template name, as in the BIDS `space-` entity."""
    correct_motion: bool = True
    """False for a diffusion series that is already motion-corrected."""

    def describe_mismatch(self, training_preprocessing: "Preprocessing | None") -> str | None:
        """Return a warning if this scan's alignment differs from `training_preprocessing`.

        Returns None if the preprocessors are equal, or if neither is in `OTHER_PIPELINES`.

        >>> builtin = Preprocessing("T1w", "builtin", "MNI152NLin2009cAsym")
        >>> builtin.describe_mismatch(builtin), builtin.describe_mismatch(None)
        (None, None)
        """
        training_preprocessor = (
            training_preprocessing.preprocessor if training_preprocessing else None
        )
        if self.preprocessor == training_preprocessor or not {
            self.preprocessor,
            training_preprocessor,
        } & set(OTHER_PIPELINES):
            return None
        builtin_description = "the brain mask and affine of bids_xai"
        expected_description = OTHER_PIPELINES.get(training_preprocessor or "", builtin_description)
        return (
            f"This scan has {OTHER_PIPELINES.get(self.preprocessor, builtin_description)}, "
            f"whereas the model expects {expected_description}; the score may not hold."
        )


@dataclass(frozen=True)
class InputSpec:
    """How a masked and registered scan is converted to a network's input.

    >>> InputSpec("cube", 1.0).label, InputSpec("brain", 2.5).label
    ('cube1mm', 'brain2p5mm')
    """

    field_of_view: str
    """A key of `FIELDS_OF_VIEW_MM`, or "native" for the acquisition grid."""
    resolution_mm: float
    intensity: str = "standard"
    """The name of the modality's intensity rule (bias correction and scaling)."""
    revision: int = 1
    """The revision of the intensity rule.

    A stored model must always receive identical voxels, so a rule is never modified: an improved
    rule gets the next revision.
    """
    box_mm: tuple[float, ...] = ()
    """The centre and size of an imported network's grid, which `field_of_view` then names."""

    @property
    def is_stripped(self) -> bool:
        return not self.intensity.startswith("head")

    @property
    def is_native(self) -> bool:
        return self.field_of_view == "native"

    @property
    def label(self) -> str:
        """The file name label that distinguishes this input from the scan's other inputs."""
        rule = "" if self.intensity == "standard" else self.intensity
        revision = f"v{self.revision}" if self.revision > 1 else ""
        if rule == self.field_of_view:  # a published model's own grid and rule
            return rule + revision
        return f"{self.field_of_view}{self.resolution_mm:g}mm{rule}{revision}".replace(".", "p")
