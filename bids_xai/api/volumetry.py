"""The regional volumes of one raw T1w scan, with their centiles."""

import warnings

from bids_xai.anatomy.segmentation import segment_scan
from bids_xai.anatomy.volumes import assess_volumes, tabulate_volumes
from bids_xai.api.options import parse_phenotype
from bids_xai.api.preprocessing import open_pipeline
from bids_xai.api.scan_results import Volumes
from bids_xai.api.volumes import ImageLike
from bids_xai.core.input_spec import Preprocessing
from bids_xai.core.modality import T1W
from bids_xai.errors import NoInputError
from bids_xai.models.public_files import HIPPODEEP_FALLBACK, HIPPODEEP_FILE, HIPPODEEP_WEIGHTS
from bids_xai.space.atlas import load_atlas
from bids_xai.space.template_source import resolve_space


def measure_volumes(
    scan: ImageLike,
    *,
    age: float | None = None,
    sex: str | None = None,
    template: str | None = None,
    allow_failure: bool = False,
) -> Volumes:
    """Segment a raw T1w scan and compare its volumes with healthy norms, as the command does.

    It uses the general norms, without a cohort's controls. To also predict or explain the scan,
    use `ScanAnalysis.measure_volumes`, which shares the preprocessing with those steps.

    Args:
        scan: A NIfTI image, or its path.
        age: In years. Without it there are no centiles.
        sex: "F" or "M". Without it the norm is midway between the two.
        template: As for `--template`.
        allow_failure: Measure a scan that fails quality control instead of raising an error.
            It gets no centiles.

    Returns:
        The table of volumes, the measures by name, and the segmentation.

    Raises:
        UsageError: If `age` or `sex` is invalid.
        NoInputError: If the atlas is not available for the template.
        BadDataError: If the scan cannot be read, or fails its checks.

    Examples:
        ```py
        volumes = bids_xai.measure_volumes("sub-01_T1w.nii.gz", age=74, sex="F")
        print(volumes.measures["hippocampi"].centile)
        print(volumes.measures["hippocampal_occupancy"].value)
        ```
    """
    phenotype = parse_phenotype(age, sex)
    space = resolve_space(template)
    if (atlas := load_atlas(space)) is None:
        raise make_missing_atlas_error(space)
    hippodeep_path = None
    try:
        hippodeep_path = HIPPODEEP_WEIGHTS.fetch_files() / HIPPODEEP_FILE
    except NoInputError as error:
        warnings.warn(f"{error} {HIPPODEEP_FALLBACK}", stacklevel=2)
    preprocessing = Preprocessing(T1W.suffix, "builtin", space)
    with open_pipeline(scan, preprocessing, allow_failure=allow_failure) as (pipeline, qc_result):
        result = segment_scan(pipeline, atlas, mask_source="builtin", hippodeep_path=hippodeep_path)
    assessment = assess_volumes(
        result.volumetry,
        age=phenotype.age,
        sex=phenotype.sex,
        preprocessor=preprocessing.preprocessor,
        passed_qc=qc_result.passed,
    )
    if phenotype.age is not None and assessment.missing_norms_reason:
        warnings.warn(f"No centiles. {assessment.missing_norms_reason}", stacklevel=2)
    table = tabulate_volumes(result.volumetry, assessment)
    return Volumes(table, assessment.measurements, result.labels)


def make_missing_atlas_error(space: str) -> NoInputError:
    """Return the error for a segmentation in the template `space`, which has no atlas."""
    return NoInputError(
        f"The CerebrA atlas is not available for the template {space}. Use an ICBM 2009 "
        "template, and run `bids_xai --fetch` with a network."
    )
