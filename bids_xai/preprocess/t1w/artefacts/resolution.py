"""Thick slices and blur. A network interprets either as atrophy.

The header gives the voxel spacing, but not the resolution of a filtered or resampled scan. That is
estimated from the brain's power spectrum. Anatomy follows a power law, and a Gaussian point spread
function with covariance C multiplies the power at frequency f by exp(-4 pi^2 f' C f). So C is a
linear regression on the log spectrum, for slices in any orientation.
"""

from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import from_matvec
from scipy import fft, ndimage

from bids_xai.core.finding import Finding
from bids_xai.core.limits import MAX_BLUR_MM, MAX_DIRECTIONAL_BLUR_MM, MAX_VOXEL_SPACING_MM
from bids_xai.preprocess.t1w.artefacts.findings import ImageCheck
from bids_xai.space.grid import Grid
from bids_xai.space.resample import resample_image

SAMPLE_MM = 1.5
# The cerebrum in template space, with side lengths that suit the FFT.
SPECTRUM_GRID = Grid((96, 112, 80), from_matvec(SAMPLE_MM * np.eye(3), (-71.25, -101, -44)))
# In cycles per mm. Lower frequencies vary with anatomy, and noise dominates higher ones.
FREQUENCY_BAND = (0.05, 0.18)
POWER_LAW_EXPONENT = 3
FWHM_PER_SIGMA = 2.355
UPPER_TRIANGLE = tuple(combinations_with_replacement(range(3), 2))
CONSEQUENCE = "which a model mistakes for atrophy"


def check_resolution(
    head: Nifti1Image, mask: np.ndarray, template_to_scan: np.ndarray
) -> ImageCheck:
    """Measure the voxel spacing, and the blur in excess of what that spacing explains.

    Blur is a full width at half maximum in template millimetres. At most one finding is returned.
    """
    grid = Grid.from_image(head)
    spacing_mm = round(float(grid.spacing_mm.max()), 2)
    voxel_axes = np.linalg.solve(template_to_scan[:3, :3], grid.affine[:3, :3])
    # A voxel of side h has a variance of h^2 / 12, and linear interpolation adds h^2 / 6.
    grid_covariance = voxel_axes @ voxel_axes.T / 4
    covariance = _estimate_blur_covariance(head, mask, template_to_scan) - grid_covariance
    variances = np.linalg.eigvalsh(covariance)
    blur_mm = _convert_to_fwhm(variances.mean())
    directional_blur_mm = _convert_to_fwhm(variances.max())
    measures = {
        "VoxelSpacingMm": spacing_mm,
        "BlurMm": blur_mm,
        "DirectionalBlurMm": directional_blur_mm,
    }
    # Thick slices leave the other two directions sharp.
    is_directional = variances[2] > 2 * variances[1]
    if spacing_mm > MAX_VOXEL_SPACING_MM:
        finding = Finding(
            "thick slices",
            f"The slices are too thick ({spacing_mm:g} mm apart, limit {MAX_VOXEL_SPACING_MM:g} "
            f"mm), {CONSEQUENCE}: use a 3D T1w scan with voxels of about 1 mm.",
        )
    elif directional_blur_mm > MAX_DIRECTIONAL_BLUR_MM and (
        is_directional or blur_mm <= MAX_BLUR_MM
    ):
        finding = Finding(
            "blur",
            "The image is blurred along one direction, like thick slices resampled to a finer "
            f"grid ({directional_blur_mm:.2f} mm, limit {MAX_DIRECTIONAL_BLUR_MM:g} mm), "
            f"{CONSEQUENCE}: use a 3D T1w scan acquired with voxels of about 1 mm.",
        )
    elif blur_mm > MAX_BLUR_MM:
        finding = Finding(
            "blur",
            f"The image is blurred ({blur_mm:.2f} mm, limit {MAX_BLUR_MM:g} mm), {CONSEQUENCE}: "
            "use the original scan without smoothing or resampling, or one of higher resolution.",
        )
    else:
        return ImageCheck(measures, ())
    return ImageCheck(measures, (finding,))


def _convert_to_fwhm(variance_mm2: float) -> float:
    return round(FWHM_PER_SIGMA * float(np.sqrt(max(variance_mm2, 0))), 2)


def _estimate_blur_covariance(
    head: Nifti1Image, mask: np.ndarray, template_to_scan: np.ndarray
) -> np.ndarray:
    """The 3 x 3 covariance of the point spread function in mm^2; zero for a blank brain."""
    in_band, radii, estimator = _build_regression()
    spectrum = fft.rfftn(_extract_windowed_contrast(head, mask, template_to_scan))
    power = np.abs(spectrum[in_band]) ** 2
    covariance = np.zeros((3, 3))
    if power.all():
        coefficients = estimator @ np.log(power * radii**POWER_LAW_EXPONENT)
        for (row, column), value in zip(UPPER_TRIANGLE, coefficients, strict=True):
            covariance[row, column] = covariance[column, row] = value
    return covariance


def _extract_windowed_contrast(
    head: Nifti1Image, mask: np.ndarray, template_to_scan: np.ndarray
) -> np.ndarray:
    """Intensity relative to its local mean, tapered to zero inside the edge of `mask`.

    The taper excludes the edge of a skull-stripped or cropped brain, which is always sharp.
    """
    voxels = resample_image(head, SPECTRUM_GRID, template_to_scan, order=1).T
    brain = resample_image(
        Grid.from_image(head).make_image(mask), SPECTRUM_GRID, template_to_scan, order=0
    ).T
    interior = ndimage.minimum_filter(brain, 5, mode="constant").astype(np.float32)
    window = (2 * ndimage.gaussian_filter(interior, 2, mode="constant") - 1).clip(0) ** 2
    local_sum = ndimage.uniform_filter(voxels * interior, 21)
    local_mean = local_sum / (ndimage.uniform_filter(interior, 21) + 1e-6)
    if local_mean.max() <= 0:
        return np.zeros(SPECTRUM_GRID.shape, np.float32)
    return ((voxels / (local_mean + 1e-3 * local_mean.max()) - 1) * window).T


@cache
def _build_regression() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mask of `FREQUENCY_BAND`, its frequency norms, and the least-squares operator."""
    *full_sizes, last_size = SPECTRUM_GRID.shape
    axes = [fft.fftfreq(size, SAMPLE_MM) for size in full_sizes]
    axes.append(fft.rfftfreq(last_size, SAMPLE_MM))
    frequencies = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    radii = np.linalg.norm(frequencies, axis=-1)
    in_band = (radii > FREQUENCY_BAND[0]) & (radii < FREQUENCY_BAND[1])
    frequencies = frequencies[in_band]
    columns = [
        -4 * np.pi**2 * (1 if row == column else 2) * frequencies[:, row] * frequencies[:, column]
        for row, column in UPPER_TRIANGLE
    ]
    design = np.column_stack([np.ones(len(frequencies)), *columns])
    # Every spherical shell gets the same total weight.
    weights = 1 / radii[in_band]
    estimator = np.linalg.pinv(design * weights[:, None]) * weights
    return in_band, radii[in_band], estimator[1:]
