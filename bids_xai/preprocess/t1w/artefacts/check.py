"""Run every part of the image check on one scan.

The check uses neither the background nor an atlas, so it runs on skull-stripped and defaced scans
and with the embedded template. Artefacts and lesions, except lost slices, are detected at about 2
mm.
"""

import numpy as np
from nibabel import Nifti1Image
from scipy import ndimage

from bids_xai.preprocess.t1w.artefacts.enhancement import check_enhancement
from bids_xai.preprocess.t1w.artefacts.field_of_view import check_field_of_view
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.preprocess.t1w.artefacts.ghosts import check_ghosts
from bids_xai.preprocess.t1w.artefacts.lesions import check_lesions
from bids_xai.preprocess.t1w.artefacts.noise import check_noise
from bids_xai.preprocess.t1w.artefacts.priors import VOXEL_MM, load_priors
from bids_xai.preprocess.t1w.artefacts.resolution import check_resolution
from bids_xai.preprocess.t1w.artefacts.saturation import check_saturation
from bids_xai.preprocess.t1w.artefacts.slices import check_slices
from bids_xai.preprocess.t1w.artefacts.tissue import normalise_tissue
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.resample import downsample_image

# A stronger blur removes the detail that the motion and ghost indices measure, and inflates them.
MAX_BLUR_FOR_GHOSTS_MM = 4.5


def check_image(
    head: Nifti1Image, mask: np.ndarray, template_to_scan: np.ndarray, *, space: str
) -> ImageCheck:
    """Look for artefacts and lesions in a T1w scan that passed the registration check.

    Args:
        head: The raw scan as float32, on its own grid. It may be defaced or skull-stripped.
        mask: Its boolean brain mask, on the same grid.
        template_to_scan: The 4 x 4 affine from the template's millimetres to the scan's.
        space: The template's name.

    Returns:
        Every measure, and the findings in order of severity. An artefact of the whole image can
        imitate a lesion, and a bright lesion can imitate enhancement, so only the first of these
        three groups that has a finding is reported.
    """
    priors = load_priors(space)
    # Resample all scans to one resolution, so that the same thresholds apply.
    coarse = downsample_image(head, VOXEL_MM)
    brain = get_voxels(downsample_image(Grid.from_image(head).make_image(mask), VOXEL_MM)) > 0.5
    interior = ndimage.minimum_filter(brain, 5)
    tissue = normalise_tissue(coarse, brain, template_to_scan, priors)

    resolution = check_resolution(head, mask, template_to_scan)
    ghosts = check_ghosts(coarse, interior)
    if resolution.measures["DirectionalBlurMm"] > MAX_BLUR_FOR_GHOSTS_MM:
        ghosts = ImageCheck({}, ())
    artefacts = (
        check_field_of_view(tissue, priors),
        check_slices(head, template_to_scan, priors),
        check_saturation(get_voxels(head)[::2, ::2, ::2][mask[::2, ::2, ::2]]),
        ghosts,
        resolution,
        check_noise(coarse, interior),
    )
    lesions = check_lesions(tissue, priors)
    enhancement = check_enhancement(tissue, priors)
    measures = {
        name: round(value, 4)
        for result in (*artefacts, lesions, enhancement)
        for name, value in result.measures.items()
    }
    findings = tuple(finding for result in artefacts for finding in result.findings)
    return ImageCheck(measures, findings or lesions.findings or enhancement.findings)
