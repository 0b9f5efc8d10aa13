"""The properties of each imaging modality, collected in `MODALITIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bids_xai.core.input_spec import CLINICA, FMRIPREP, IN_MNI, InputSpec


@dataclass(frozen=True)
class CheckLimits:
    """The limits of the registration check for one modality."""

    contrast: str
    sign: int
    """The expected sign of the correlation with the T1w template."""
    min_correlation: float
    min_overlap: float
    min_coverage: float


@dataclass(frozen=True, kw_only=True)
class Modality:
    """The BIDS names, defaults and report text of one imaging modality."""

    suffix: str
    datatype: str
    """The BIDS datatype directory, such as "anat"."""
    title: str
    volume_suffix: str
    """The BIDS suffix of a single volume that represents the scan."""
    companion_extensions: tuple[str, ...] = ()
    """The extensions of the additional files that each image requires."""

    is_segmented: bool = False
    """Whether the `anatomy` package segments each scan and measures its volumes."""
    limits: CheckLimits
    default_input: InputSpec
    fields_of_view: tuple[str, ...]
    is_series: bool = False
    """A series can be corrected for motion, and its channels and resolution can be chosen."""
    worker_mb: int = 2000

    architectures: tuple[str, ...]
    """The first is the default."""
    paper_folds: int = 1
    explainers: tuple[str, ...]
    """The default explainers at participant level."""
    published_model: str | None = None
    """The model that is used if the user supplies none for this modality."""
    has_healthy_references: bool = False
    """Whether the public scans of healthy participants can be used as references."""

    display_gamma: float = 1.0
    methods: Mapping[str, str]
    """By preprocessor: the methods paragraph's first sentence, up to the template's name."""
    demo_settings: Mapping[str, float] = field(default_factory=dict)


T1W = Modality(
    suffix="T1w",
    datatype="anat",
    title="T1-weighted MRI",
    volume_suffix="T1w",
    is_segmented=True,
    limits=CheckLimits("T1-weighted", +1, min_correlation=0.3, min_overlap=0.85, min_coverage=0.9),
    default_input=InputSpec("cube", 1.0, intensity="even"),
    fields_of_view=("cube", "mtl", "brain"),
    architectures=("alexnet-2dc", "vgg16-2dc", "alexnet-3d", "vgg16-3d", "vggnet-3d", "resnet-3d"),
    explainers=("swap", "refined-swap"),
    published_model="qiu2022",
    has_healthy_references=True,
    methods={
        "builtin": "T1-weighted scans were skull-stripped with deepbet (Fisch et al. 2024), "
        "corrected for bias (Van Leemput et al. 1999) and registered by a 12-parameter affine to",
        "fsl": "T1-weighted scans were skull-stripped and corrected for bias with FSL's BET "
        "(Jenkinson et al. 2012), and registered by a 12-parameter affine with FLIRT (Jenkinson "
        "and Smith 2001) to",
        "none": "T1-weighted scans were taken as skull-stripped and aligned to",
        FMRIPREP: "T1-weighted scans took their brain mask, and the affine part of their "
        "registration, from fMRIPrep or sMRIPrep where it had them. Any others were skull-stripped "
        "with deepbet (Fisch et al. 2024), or BET with the FSL preprocessor, and registered by an "
        "affine. All were corrected for bias, and sampled in",
        CLINICA: "T1-weighted scans took their affine from Clinica's t1-linear where it had one, "
        "and any others were registered by an affine. They were skull-stripped with deepbet (Fisch "
        "et al. 2024), corrected for bias (Van Leemput et al. 1999) and sampled in",
        IN_MNI: "T1-weighted scans that another pipeline had moved to MNI space were not "
        "registered again, and any others were registered by an affine. They were skull-stripped "
        "with deepbet (Fisch et al. 2024), corrected for bias (Van Leemput et al. 1999) and "
        "sampled in",
    },
)

DWI = Modality(
    suffix="dwi",
    datatype="dwi",
    title="Diffusion MRI",
    volume_suffix="dwiref",
    companion_extensions=(".bval", ".bvec"),
    limits=CheckLimits("b=0", -1, min_correlation=0.15, min_overlap=0.8, min_coverage=0.6),
    default_input=InputSpec("brain", 3.0),
    fields_of_view=("cube", "brain", "native"),
    is_series=True,
    worker_mb=4000,
    architectures=("qdl",),
    paper_folds=5,
    explainers=("swap", "gradcam", "guided-backprop", "guided-gradcam"),
    display_gamma=0.45,  # at b=0, tissue is much darker than fluid
    methods={
        "builtin": "Diffusion series were masked and registered by an affine to",
        "fsl": "Diffusion series were masked with FSL's BET (Jenkinson et al. 2012) and "
        "registered by an affine with FLIRT (Jenkinson and Smith 2001) to",
        "none": "Diffusion series were taken as skull-stripped and aligned to",
        IN_MNI: "Diffusion series that another pipeline had moved to MNI space were not "
        "registered again, and any others were registered by an affine. They were masked and "
        "sampled in",
    },
    # The full network would take hours on a laptop's CPU.
    demo_settings={"width": 0.125, "dwi_resolution": 4.0},
)

MODALITIES = {modality.suffix: modality for modality in (T1W, DWI)}
