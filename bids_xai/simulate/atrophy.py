"""Simulated Alzheimer's atrophy in a real T1-weighted head that has a MUSE segmentation.

No function resamples the head, so interpolation cannot reveal how much atrophy it received.
"""

import numpy as np
from nibabel import Nifti1Image
from nibabel.affines import voxel_sizes
from scipy import ndimage

MUSE_HIPPOCAMPI = {"right": 47, "left": 48}
MUSE_LATERAL_VENTRICLES = (51, 52)
MUSE_WHITE_MATTER = tuple(range(81, 89))
MUSE_MEDIAL_TEMPORAL = (31, 32, 116, 117, 170, 171)
"""The amygdala, the entorhinal cortex and the parahippocampal gyrus."""
MUSE_LATERAL_TEMPORAL = (122, 123, 132, 133, 154, 155, 202, 203)
"""The fusiform, inferior temporal and middle temporal gyri, and the temporal pole."""
MUSE_PARIETAL = (106, 107, 166, 167, 168, 169, 194, 195)
"""The angular, posterior cingulate and supramarginal gyri, and the precuneus."""
EROSION_MM = {
    MUSE_MEDIAL_TEMPORAL: 3.0,
    MUSE_LATERAL_TEMPORAL: 1.5,
    MUSE_PARIETAL: 1.0,
    MUSE_LATERAL_VENTRICLES: 2.0,
}
"""The displacement of tissue boundaries per unit of hippocampal volume fraction lost.

A loss of 20% moves the surface of the medial temporal cortex, which is 3 mm thick, by 0.6 mm.
"""
HORN_OFFSET_MM = {"right": (2, 0, 1.5), "left": (-2, 0, 1.5)}
"""The direction of the inferior horn from the hippocampus: lateral and superior."""
PARTIAL_VOLUME_SIGMA_MM = 0.8
EROSION_SIGMA_MM = 2.0


def simulate_hippocampal_atrophy(
    head: Nifti1Image, labels: np.ndarray, fraction: float
) -> tuple[Nifti1Image, float]:
    """Thin both hippocampi from the side of the inferior horn, and widen the horn outward too.

    Args:
        head: A T1-weighted image.
        labels: Its MUSE labels, on the same grid.
        fraction: The fraction of each hippocampus that becomes fluid. So does an equal volume of
            the adjacent white matter.

    Returns:
        The changed head, and the volume of the added fluid in mm³.
    """
    voxels = head.get_fdata(dtype=np.float32)
    spacing_mm = voxel_sizes(head.affine)
    is_white_matter = np.isin(labels, MUSE_WHITE_MATTER)
    converted = np.zeros_like(voxels)
    for side, label in MUSE_HIPPOCAMPI.items():
        mask = labels == label
        offset = np.linalg.solve(head.affine[:3, :3], HORN_OFFSET_MM[side])
        density = ndimage.gaussian_filter(mask.astype(np.float32), 2 / spacing_mm)
        horn_proximity = ndimage.shift(density, offset, order=1) - density
        voxel_count = round(fraction * mask.sum())
        for tissue in (mask, is_white_matter):
            indices = np.flatnonzero(tissue)
            converted.flat[indices[np.argsort(-horn_proximity.flat[indices])[:voxel_count]]] = 1
    converted = ndimage.gaussian_filter(converted, PARTIAL_VOLUME_SIGMA_MM / spacing_mm)
    fluid_level = np.median(voxels[np.isin(labels, MUSE_LATERAL_VENTRICLES)])
    image = Nifti1Image(voxels + converted * (fluid_level - voxels), head.affine)
    return image, float(converted.sum() * spacing_mm.prod())


def erode_tissue(head: Nifti1Image, distance_mm: np.ndarray) -> Nifti1Image:
    """Move each intensity boundary toward its brighter side, which widens sulci and ventricles.

    This is one upwind step of a greyscale erosion, so it is exact for a planar boundary.

    Args:
        head: A T1-weighted image.
        distance_mm: The displacement at each voxel, at most the voxel size.
    """
    voxels = head.get_fdata(dtype=np.float32)
    squared_gradient = np.zeros_like(voxels)
    for axis, spacing_mm in enumerate(voxel_sizes(head.affine)):
        squared_gradient += ((voxels - ndimage.minimum_filter1d(voxels, 3, axis)) / spacing_mm) ** 2
    eroded = voxels - distance_mm * np.sqrt(squared_gradient)
    return Nifti1Image(np.maximum(eroded, ndimage.minimum_filter(voxels, 3)), head.affine)


def simulate_alzheimers_atrophy(
    head: Nifti1Image, labels: np.ndarray, fraction: float
) -> Nifti1Image:
    """Return `head` with hippocampal atrophy, and the regions of `EROSION_MM` eroded in proportion.

    Args:
        head: A T1-weighted image.
        labels: Its MUSE labels, on the same grid.
        fraction: The fraction of each hippocampus that is lost.
    """
    distance_mm = np.zeros(labels.shape, np.float32)
    for region_labels, erosion_mm in EROSION_MM.items():
        # The dilation includes the partial-volume voxels on both sides of the region's boundary.
        mask = ndimage.binary_dilation(np.isin(labels, region_labels))
        distance_mm[mask] = np.maximum(distance_mm[mask], fraction * erosion_mm)
    distance_mm = ndimage.gaussian_filter(distance_mm, EROSION_SIGMA_MM / voxel_sizes(head.affine))
    image, _ = simulate_hippocampal_atrophy(erode_tissue(head, distance_mm), labels, fraction)
    return image
