"""Draws the slices of each brain figure, and encodes volumes for viewer.js."""

from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np
from scipy.ndimage import binary_dilation

from bids_xai.core.anatomy import HIPPOCAMPUS_LABELS, INFERIOR_HORN_LABELS, LATERAL_VENTRICLE_LABELS
from bids_xai.core.finding import Finding
from bids_xai.reports import colours
from bids_xai.reports.colours import Overlay
from bids_xai.reports.content import Images, Map, Point, Result, ScanSection, TemplateImage
from bids_xai.reports.slices import Slice, Tile, compute_bounds_mm, encode_webp, to_grey_levels
from bids_xai.reports.volume import AXIAL, CORONAL, SAGITTAL, Volume

MASK_COLOUR = (255, 214, 10)
TEMPLATE_COLOUR = (40, 230, 220)
FINDING_COLOUR = (255, 80, 80)
RING_MARGIN_MM = 4
VENTRICLE_LEVEL = 0.4
"""A template intensity between that of fluid and that of grey matter."""
QC_SLICES_MM = (
    *((SAGITTAL, -24), (SAGITTAL, 6), (CORONAL, -18)),
    *((CORONAL, -56), (AXIAL, -16), (AXIAL, 16)),
)
STRUCTURE_SLICES_MM = (
    *((SAGITTAL, -27), (CORONAL, -13), (CORONAL, -22)),
    *((CORONAL, -33), (SAGITTAL, 27), (AXIAL, 16)),
)
PRINT_PIXEL_MM = 0.5
TEMPLATE_CENTRE_MM = (0, -18, 6)
SAGITTAL_SLICE_COUNT = 10
MAX_SAGITTAL_OFFSET_MM = 65
"""A sagittal slice further from the midline contains almost no brain."""
BRAIN_DILATION_VOXELS = 4
MOSAIC_COLUMN_COUNT = 10
"""The number of axial slices in each row of a packed volume's image."""


@dataclass(frozen=True)
class DetailLevel:
    """The resolution and WebP quality of a report's embedded images."""

    pixel_mm: float
    quality: int
    viewer_mm: int
    """The resolution of the anatomy in the viewer."""
    labels_mm: int
    embeds_series: bool = True
    """False if the sagittal series is only linked."""


DETAIL_LEVELS = {
    3: DetailLevel(0.5, 80, 1, 2),
    5: DetailLevel(0.7, 65, 1, 2),
    9: DetailLevel(1, 55, 2, 2),
    np.inf: DetailLevel(1.5, 40, 2, 4, embeds_series=False),
}
"""By maximum load, to limit the size of a report with many sessions. A typical scan's load is 1."""
GROUP_DETAIL = DETAIL_LEVELS[5]

Scales = dict[tuple[str, str], tuple[float, float | None]]
"""The colour scale limits in the map's units and in log-odds, by model and explainer."""


def select_detail_level(scans: list[ScanSection]) -> DetailLevel:
    """Return the highest detail level that allows the images and maps of `scans`."""
    maps = [evidence for scan in scans for result in scan.results for evidence in result.maps]
    scan_images = [scan.images for scan in scans if scan.images]
    fine_voxel_count = sum(
        images.fine_anatomy.voxels.size for images in scan_images if images.fine_anatomy
    )
    load = 0.5 * len(scan_images) + fine_voxel_count / 8e6 + 0.2 * len(maps)
    return next(detail for max_load, detail in DETAIL_LEVELS.items() if load <= max_load)


def compute_shared_scales(scans: list[ScanSection]) -> Scales:
    """Return the maximum limits over `scans`, so that all visits share one colour scale."""
    scales: Scales = {}
    maps = (evidence for scan in scans for result in scan.results for evidence in result.maps)
    for evidence in maps:
        limit, log_odds_limit = scales.get(_get_scale_key(evidence), (0, 0))
        map_log_odds_limit = colours.compute_log_odds_limit(evidence)
        scales[_get_scale_key(evidence)] = (
            max(limit, colours.compute_scale_limit(evidence)),
            map_log_odds_limit and max(log_odds_limit or 0, map_log_odds_limit),
        )
    return scales


def _get_scale_key(evidence: Map) -> tuple[str, str]:
    return evidence.info.model, f"{evidence.info.explainer} {evidence.units}"


class ScanFigures:
    """Draws the figures of one scan's `images`, at a `detail` level and on shared `scales`."""

    def __init__(self, images: Images, detail: DetailLevel, scales: Scales) -> None:
        self.images = images
        self.detail = detail
        self.scales = scales
        self.layers = [layer for layer in (images.anatomy, images.fine_anatomy) if layer]
        self._overlays: dict[Map, Overlay] = {}

    def get_overlay(self, evidence: Map) -> Overlay:
        """Return the cached overlay of `evidence`, on its shared scale."""
        if evidence not in self._overlays:
            limit = self.scales[_get_scale_key(evidence)][0]
            self._overlays[evidence] = colours.build_overlay(evidence, limit=limit)
        return self._overlays[evidence]

    def build_log_odds_overlay(self, evidence: Map) -> Overlay | None:
        """Return the overlay of `evidence.log_odds` on its shared scale, or None."""
        return colours.build_log_odds_overlay(evidence, self.scales[_get_scale_key(evidence)][1])

    def draw_slices(
        self, overlay: Overlay, point_mm: Point, axes: list[int], label: str = ""
    ) -> list[Tile]:
        """Return a tile of `overlay` through `point_mm` for each of `axes`, with `label`."""
        tiles = (
            self._encode_tile(
                self._create_anatomy_slice(axis, point_mm[axis]).draw_overlay(overlay)
            )
            for axis in axes
        )
        return [replace(tile, label=label) for tile in tiles]

    def draw_sagittal_series(self, result: Result) -> list[Tile]:
        """Return equally spaced slices across the field of view, one through `result.focus_mm`.

        After Nigri et al. 2020, Figure 3.
        """
        evidence = result.maps[0]
        low, high = np.clip(
            evidence.field_of_view_mask.find_extent_mm(SAGITTAL),
            -MAX_SAGITTAL_OFFSET_MM,
            MAX_SAGITTAL_OFFSET_MM,
        )
        step = (high - low) / SAGITTAL_SLICE_COUNT
        positions = low + (result.focus_mm[0] - low) % step + step * np.arange(SAGITTAL_SLICE_COUNT)
        return [
            tile
            for x in positions
            for tile in self.draw_slices(self.get_overlay(evidence), (x,), [SAGITTAL])
        ]

    def draw_mask(self) -> list[Tile]:
        """Return the QC slices in scan space, with the brain mask outlined."""
        margin = self.images.margin
        mask = self.images.mask
        shift_mm = (margin.corner_mm + margin.far_corner_mm) / 2 - TEMPLATE_CENTRE_MM
        planes = (
            Slice(margin, axis, position_mm + shift_mm[axis], PRINT_PIXEL_MM)
            for axis, position_mm in QC_SLICES_MM
        )
        return [
            self._encode_tile(plane.draw_anatomy([margin]).draw_contour(mask, 0.5, MASK_COLOUR))
            for plane in planes
        ]

    def draw_registration(self) -> list[Tile]:
        """Return the QC slices in template space, with the template's contours."""
        template = self.images.template.brain
        planes = starmap(self._create_anatomy_slice, QC_SLICES_MM)
        return [
            self._encode_tile(plane.draw_contour(template, VENTRICLE_LEVEL, TEMPLATE_COLOUR))
            for plane in planes
        ]

    def draw_structures(self) -> list[Tile]:
        """Return slices with the hippocampi and the lateral ventricles outlined."""
        assert self.images.labels
        labels = self.images.labels
        planes = list(starmap(self._create_anatomy_slice, STRUCTURE_SLICES_MM))
        ventricle_labels = LATERAL_VENTRICLE_LABELS + INFERIOR_HORN_LABELS
        for structure_labels, colour in (
            (ventricle_labels, TEMPLATE_COLOUR),
            (HIPPOCAMPUS_LABELS, MASK_COLOUR),
        ):
            structure_mask = labels.with_voxels(
                np.isin(np.arange(256), structure_labels)[labels.voxels]
            )
            for plane in planes:
                plane.draw_contour(structure_mask, 0.5, colour, PRINT_PIXEL_MM)
        return list(map(self._encode_tile, planes))

    def draw_finding(self, finding: Finding) -> list[Tile]:
        """Return three orthogonal slices through `finding`, with a ring around it."""
        anatomy = self.images.anatomy
        centre_mm = finding.centre_mm or TEMPLATE_CENTRE_MM
        x, y, z = np.ix_(*(anatomy.get_centres_mm(axis) - centre_mm[axis] for axis in range(3)))
        sphere = anatomy.with_voxels(
            (finding.radius_mm or 0) + RING_MARGIN_MM - np.sqrt(x**2 + y**2 + z**2)
        )
        planes = starmap(self._create_anatomy_slice, enumerate(centre_mm))
        return [
            self._encode_tile(plane.draw_contour(sphere, 0, FINDING_COLOUR)) for plane in planes
        ]

    def build_viewer(self, results: list[Result], region_names: dict[int, str]) -> dict[str, Any]:
        """Return the viewer of `results`: `layers` for the template and `data` for viewer.js.

        `region_names` maps each atlas label to the name that the viewer displays.
        """
        layers: list[dict[str, Any]] = [
            {"result": result, "map": evidence, "overlay": overlay}
            for result in results
            for evidence in result.maps
            for overlay in (
                self.get_overlay(evidence),
                self.build_log_odds_overlay(evidence),
            )
            if overlay
        ]
        brain_mask = _dilate_template_mask(self.images.template, self.images.anatomy)
        # Mask by the template's brain, so that no face is embedded even if skull stripping failed.
        anatomy_layers = self.layers if self.detail.viewer_mm == 1 else self.layers[:1]
        masked_layers = [
            volume.with_voxels(volume.voxels * brain_mask.resample_to(volume))
            for volume in anatomy_layers
        ]
        data = pack_anatomy(masked_layers, quality=self.detail.quality)
        data["maps"] = [pack_overlay(layer["overlay"]) for layer in layers]
        for packed, layer in zip(data["maps"], layers, strict=True):
            task = layer["map"].info.task
            packed["classes"] = task.negative, task.positive
        if labels := self.images.labels:
            step = round(self.detail.labels_mm / labels.spacing_mm[0])
            data["labels"] = pack_codes(labels.downsample_by_step(step)) | {"names": region_names}
        data["start"] = list(layers[0]["result"].focus_mm)
        return {"layers": layers, "data": data}

    def _create_anatomy_slice(self, axis: int, position_mm: float) -> Slice:
        return Slice(self.images.anatomy, axis, position_mm, PRINT_PIXEL_MM).draw_anatomy(
            self.layers
        )

    def _encode_tile(self, plane: Slice) -> Tile:
        return plane.to_tile(quality=self.detail.quality, pixel_mm=self.detail.pixel_mm)


def draw_group_figures(maps: list[Map], template: TemplateImage) -> list[dict[str, Any]]:
    """Return the overlay and tiles of each of `maps` on `template`, at one scale and position."""
    strongest_map = max(maps, key=colours.compute_scale_limit)
    limit = colours.compute_scale_limit(strongest_map)
    point_mm = strongest_map.values.find_peak_mm()
    figures = []
    for evidence in maps:
        overlay = colours.build_overlay(evidence, limit=limit)
        tiles = [
            Slice(template.brain, axis, position_mm, PRINT_PIXEL_MM / 2)
            .draw_anatomy([template.brain])
            .draw_overlay(overlay)
            .to_tile(quality=GROUP_DETAIL.quality, pixel_mm=GROUP_DETAIL.pixel_mm)
            for axis, position_mm in enumerate(point_mm)
        ]
        figures.append({"map": evidence, "overlay": overlay, "tiles": tiles})
    return figures


def _dilate_template_mask(template: TemplateImage, grid: Volume) -> Volume:
    """Return the template's brain mask on `grid`, dilated by `BRAIN_DILATION_VOXELS`."""
    brain = template.brain.resample_to(grid) > 0
    return grid.with_voxels(binary_dilation(brain, iterations=BRAIN_DILATION_VOXELS))


def build_colour_key() -> dict[str, Any]:
    """Return the palette and the constants that viewer.js needs to decode an overlay."""
    codes = {
        "levels": colours.LEVEL_COUNT,
        "doubtful": colours.UNCERTAIN_OFFSET,
        "unseen": colours.OUT_OF_VIEW_CODE,
    }
    codes["excessSteps"] = colours.EXCESS_STEPS
    return codes | {"palette": colours.build_palette().ravel().tolist()}


def pack_anatomy(layers: list[Volume], *, quality: int) -> dict[str, Any]:
    """Return `layers` as lossy images of WebP `quality`, with their bounds, for viewer.js."""
    low, high = compute_bounds_mm(layers[0])
    packed = [
        _pack_volume(layer.with_voxels(to_grey_levels(layer.voxels)), quality=quality, method=2)
        for layer in layers
    ]
    return {"low": low.tolist(), "high": high.tolist(), "anatomy": packed}


def pack_overlay(overlay: Overlay) -> dict[str, Any]:
    """Return the codes, limit and excess of `overlay`, for viewer.js."""
    excess = overlay.excess and pack_codes(overlay.excess)
    return pack_codes(overlay.codes) | {"limit": overlay.limit, "excess": excess}


def pack_codes(volume: Volume) -> dict[str, Any]:
    """Return the uint8 `volume` as a lossless image, for viewer.js."""
    return _pack_volume(volume.downsample_losslessly(), lossless=True, quality=20, method=1)


def _pack_volume(volume: Volume, **options: Any) -> dict[str, Any]:
    """Return the geometry of `volume` and a mosaic of its axial slices, with WebP `options`."""
    x, y, z = volume.voxels.shape
    slices = np.pad(volume.voxels.T, ((0, -z % MOSAIC_COLUMN_COUNT), (0, 0), (0, 0)))
    mosaic = (
        slices.reshape(-1, MOSAIC_COLUMN_COUNT, y, x)
        .swapaxes(1, 2)
        .reshape(-1, MOSAIC_COLUMN_COUNT * x)
    )
    return {
        "source": encode_webp(mosaic, **options),
        "shape": [x, y, z],
        "corner": volume.corner_mm.tolist(),
        "spacing": volume.spacing_mm.tolist(),
    }
