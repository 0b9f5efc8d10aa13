"""Segment a T1w scan into CerebrA's regions, and measure their volumes.

The warped atlas names the regions, and the scan's intensities set their borders with the fluid.
hippodeep outlines the hippocampi where its weights are given.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel import Nifti1Image

from bids_xai.anatomy.hippocampus import (
    check_hippocampus,
    convert_probabilities,
    find_outline_level,
    trim_atlas_label,
)
from bids_xai.anatomy.hippodeep import predict_hippocampi
from bids_xai.anatomy.label_maps import (
    EXTERNAL_FLUID_BIT,
    GRID,
    VENTRICLE_BOX,
    prepare_atlas,
    select_labels,
)
from bids_xai.anatomy.quality import MAX_BRAIN_OUTSIDE_FRACTION, check_region, count_outside_voxels
from bids_xai.anatomy.tissue import (
    compute_fluid_fractions,
    compute_tissue_fractions,
    estimate_fluid_level,
)
from bids_xai.anatomy.ventricles import segment_ventricles
from bids_xai.core.anatomy import HIPPOCAMPUS_LABELS, LATERAL_VENTRICLE_LABELS, VENTRICLE_LABELS
from bids_xai.core.volumes import RegionVolume, Volumetry
from bids_xai.preprocess.bias import estimate_bias_field
from bids_xai.preprocess.masks import is_stripped
from bids_xai.preprocess.registration.nonlinear import register_nonlinear
from bids_xai.preprocess.t1w.intensity_rules import compute_even_intensities
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.preprocess.t1w.skull_strip import segment_brain
from bids_xai.space.atlas import Atlas
from bids_xai.space.grid import Grid, compute_bounding_box, crop_image, get_voxels
from bids_xai.space.resample import resample_image
from bids_xai.space.transforms import Affine
from bids_xai.space.warp import Warp

MARGIN_MM = 4
MAX_REGISTERED_INTENSITY = 1.1
"""Relative to white matter; vessels and fat would pull on the warp."""


@dataclass(frozen=True)
class Segmentation:
    warp: Warp
    labels: Nifti1Image
    """On the scan's own grid."""
    template_labels: Nifti1Image
    """The same at 1 mm in template space, where the affine puts the scan."""
    volumetry: Volumetry


@dataclass(frozen=True)
class _LabelMap:
    labels: np.ndarray
    """On `GRID`."""
    volumes_mm3: np.ndarray
    """In template space, indexed by label."""
    fluid_level: float
    hippocampus_fractions: dict[int, np.ndarray]
    """By label, on `VENTRICLE_BOX`."""
    hippocampus_rejections: dict[int, str | None]


def segment_scan(
    pipeline: T1wPipeline, atlas: Atlas, *, mask_source: str, hippodeep_path: Path | None
) -> Segmentation:
    """Segment one scan.

    Args:
        pipeline: The scan, with its mask and affine.
        atlas: CerebrA.
        mask_source: The preprocessor that made the mask.
        hippodeep_path: hippodeep's weights. With None, the hippocampi come from the atlas.

    Returns:
        The warp, the labels and the volumes.
    """
    affine = pipeline.alignment.transform
    device = pipeline.device
    brain = normalise_brain(pipeline.head, pipeline.mask, affine, device=device)
    warp = register_brain(brain, affine, pipeline.space, device=device)
    atlas_labels = prepare_atlas(atlas.labels, pipeline.space)
    probabilities = None
    if hippodeep_path:
        probabilities = predict_hippocampi(pipeline.head, affine, hippodeep_path, device=device)
    label_map = _label_brain(brain, warp, atlas_labels, probabilities, device)

    outside_counts, total_counts = count_outside_voxels(
        atlas_labels & ~np.uint8(EXTERNAL_FLUID_BIT), affine, pipeline.grid
    )
    is_complete = outside_counts.sum() <= MAX_BRAIN_OUTSIDE_FRACTION * total_counts.sum()
    scale = abs(float(np.linalg.det(affine.template_to_scan)))
    volumetry = Volumetry(
        regions=_measure_regions(label_map, atlas, outside_counts / total_counts.clip(1), scale),
        hippocampus_method="hippodeep" if hippodeep_path else "atlas",
        intracranial_mm3=_measure_intracranial(pipeline, mask_source) if is_complete else None,
        affine_scale=round(scale, 5),
    )
    labels = _resample_to_scan(label_map, affine, pipeline.grid)
    return Segmentation(warp, labels, GRID.make_image(label_map.labels), volumetry)


def normalise_brain(
    head: Nifti1Image, mask: np.ndarray, affine: Affine, *, device: str = "cpu"
) -> Nifti1Image:
    """Return the masked brain on the scan's own voxels, without bias and with white matter at 1."""
    box = compute_bounding_box(mask, margin=MARGIN_MM / Grid.from_image(head).spacing_mm)
    grid = Grid.from_image(head).crop_to_box(box)
    voxels = get_voxels(head)[box] * mask[box]
    brain = grid.make_image(voxels / estimate_bias_field(voxels, mask[box]))
    even = compute_even_intensities(
        brain, grid.make_image(mask[box]), affine, grid, in_template=False, device=device
    )
    return grid.make_image(even)


def register_brain(brain: Nifti1Image, affine: Affine, space: str, *, device: str = "cpu") -> Warp:
    """Find the warp between the result of `normalise_brain` and the template `space`."""
    clipped = Grid.from_image(brain).make_image(
        get_voxels(brain).clip(max=MAX_REGISTERED_INTENSITY)
    )
    return register_nonlinear(clipped, affine, space, device=device)


def _label_brain(
    brain: Nifti1Image,
    warp: Warp,
    atlas_labels: np.ndarray,
    probabilities: np.ndarray | None,
    device: str,
) -> _LabelMap:
    intensities = resample_image(brain, GRID, warp.affine.template_to_scan, order=1, device=device)
    intensities = np.ascontiguousarray(intensities)
    labels = warp.deform_labels(atlas_labels, GRID, intensities > 0)
    external_fluid_mask = labels[VENTRICLE_BOX] >= EXTERNAL_FLUID_BIT
    labels &= ~np.uint8(EXTERNAL_FLUID_BIT)
    central_labels = labels[VENTRICLE_BOX].copy()
    central = intensities[VENTRICLE_BOX].copy()
    lateral_ventricles = select_labels(central_labels, LATERAL_VENTRICLE_LABELS)
    fluid_level = estimate_fluid_level(central, lateral_ventricles)

    # The hippocampi take their part of each voxel first, then the ventricles, then the rest.
    volumes = np.zeros(256)
    overlay = np.zeros_like(central_labels)
    available = np.ones_like(central)
    hippocampi = {}
    rejections = {}
    for index, label in enumerate(HIPPOCAMPUS_LABELS):
        atlas_mask = central_labels == label
        if probabilities is None:
            fractions = trim_atlas_label(atlas_mask, central, fluid_level)
        else:
            fractions = convert_probabilities(probabilities[index])
        hippocampi[label] = fractions
        mask = fractions > find_outline_level(fractions)
        rejections[label] = check_hippocampus(mask, atlas_mask, central, fluid_level)
        volumes[label] = fractions.sum(dtype=float)
        overlay[mask] = label
        available -= fractions

    fluid_fractions = np.minimum(compute_fluid_fractions(central, fluid_level), available)
    ventricles, fractions = segment_ventricles(
        central, fluid_fractions, central_labels, external_fluid_mask
    )
    volumes += _sum_by_label(ventricles, fractions)
    overlay += ventricles * ((fractions > 0.5) & (overlay == 0))
    available -= fractions

    labels[VENTRICLE_BOX] *= ~select_labels(central_labels, HIPPOCAMPUS_LABELS + VENTRICLE_LABELS)
    fractions = compute_tissue_fractions(intensities, fluid_level)
    fractions[VENTRICLE_BOX] = np.minimum(fractions[VENTRICLE_BOX], available.clip(0))
    volumes += _sum_by_label(labels, fractions)
    labels *= fractions > 0.5
    np.copyto(labels[VENTRICLE_BOX], overlay, where=overlay > 0)
    return _LabelMap(labels, volumes, fluid_level, hippocampi, rejections)


def _resample_to_scan(label_map: _LabelMap, affine: Affine, grid: Grid) -> Nifti1Image:
    """By nearest neighbour, except that the hippocampi's outlines are interpolated."""
    labels = get_voxels(affine.to_scan(GRID.make_image(label_map.labels), grid, order=0))
    for label, fractions in label_map.hippocampus_fractions.items():
        image = crop_image(
            GRID.crop_to_box(VENTRICLE_BOX).make_image(fractions),
            compute_bounding_box(fractions, margin=1),
        )
        labels[labels == label] = 0
        interpolated = get_voxels(affine.to_scan(image, grid, order=1))
        labels[interpolated > find_outline_level(fractions)] = label
    return grid.make_image(labels)


def _sum_by_label(labels: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    is_labelled = labels > 0
    return np.bincount(labels[is_labelled], fractions[is_labelled], 256)


def _measure_regions(
    label_map: _LabelMap, atlas: Atlas, outside_fractions: np.ndarray, scale: float
) -> list[RegionVolume]:
    regions = []
    for label, name, side, atlas_volume_mm3 in atlas.regions.itertuples(index=False):
        volume_mm3 = float(label_map.volumes_mm3[label])
        rejection = check_region(
            label,
            volume_mm3=volume_mm3,
            atlas_volume_mm3=atlas_volume_mm3,
            outside_fraction=outside_fractions[label],
            fluid_level=label_map.fluid_level,
        ) or label_map.hippocampus_rejections.get(label)
        regions.append(
            RegionVolume(
                label=label,
                name=name,
                side=side,
                volume_mm3=None if rejection else round(volume_mm3 * scale, 1),
                rejection=rejection,
            )
        )
    return regions


def _measure_intracranial(pipeline: T1wPipeline, mask_source: str) -> float | None:
    if pipeline.preprocessor == "none" or is_stripped(pipeline.head):
        return None
    mask = pipeline.mask
    if mask_source != "builtin":  # the others' masks leave out the fluid around the brain
        template_to_scan = pipeline.alignment.transform.template_to_scan
        mask = segment_brain(pipeline.head, template_to_scan, device=pipeline.device)
    return round(np.count_nonzero(mask) * pipeline.grid.voxel_volume_mm3, 1)
