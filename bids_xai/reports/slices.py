"""Renders one slice as an image, with the participant's left on the left.

The templates add the orientation labels.
"""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import binary_erosion

from bids_xai.reports.colours import OUT_OF_VIEW_CODE, Overlay, build_palette
from bids_xai.reports.volume import Volume

FRAME_MARGIN_MM = 2
DASH_MM = 3
OUTLINE_COLOUR = (255, 255, 255)
LINE_MM = 1
PRINT_QUALITY = 92
# These keep white matter dark enough for overlays and white outlines to be visible on it.
MAX_GREY_LEVEL = 215
GAMMA = 1.3


@dataclass(frozen=True)
class Tile:
    """An encoded slice image and its position."""

    source: str
    """The WebP data URI that the report embeds."""
    print_source: str
    """The full-resolution JPEG data URI, for the figure's SVG file."""
    width: int
    height: int
    axis: int
    position_mm: float
    label: str = ""


def encode_data_uri(content: bytes, media_type: str) -> str:
    """Return `content` as a base64 data URI of `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_webp(pixels: np.ndarray, **options: Any) -> str:
    """Return `pixels` as a WebP data URI. `options` are passed to Pillow."""
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(buffer, "webp", **options)
    return encode_data_uri(buffer.getvalue(), "image/webp")


def to_grey_levels(voxels: np.ndarray) -> np.ndarray:
    """Convert `voxels` in the range 0 to 1 to gamma-corrected uint8 grey levels."""
    return (MAX_GREY_LEVEL * voxels.clip(0, 1) ** GAMMA).astype(np.uint8)


def compute_bounds_mm(volume: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners of `volume`, with a margin for the field of view's outline."""
    return volume.corner_mm - FRAME_MARGIN_MM, volume.far_corner_mm + FRAME_MARGIN_MM


class Slice:
    """An RGB canvas for the plane at `position_mm` along `axis`, within the bounds of `frame`.

    `pixels` has the two in-plane axes in RAS order, and `to_tile` rotates it for display. The
    `draw_*` methods modify it in place and return the slice.
    """

    def __init__(self, frame: Volume, axis: int, position_mm: float, pixel_mm: float) -> None:
        self.axis = axis
        self.position_mm = position_mm
        self.pixel_mm = pixel_mm
        self.in_plane_axes = [other_axis for other_axis in range(3) if other_axis != axis]
        self.positions_mm = [
            np.arange(low + pixel_mm / 2, high, pixel_mm)
            for low, high in zip(*compute_bounds_mm(frame), strict=True)
        ]
        self.positions_mm[axis] = np.array([position_mm])
        self.shape = tuple(len(self.positions_mm[plane_axis]) for plane_axis in self.in_plane_axes)
        self.pixels = np.zeros((*self.shape, 3), np.uint8)

    def interpolate_plane(self, volume: Volume) -> np.ndarray:
        """Return the nearest slice of `volume`, interpolated in-plane; NaN outside the volume."""
        sample_positions_mm = [volume.get_centres_mm(axis) for axis in range(3)]
        sample_positions_mm[self.axis] = self.positions_mm[self.axis]
        plane = volume.sample_nearest(sample_positions_mm).squeeze(self.axis)
        if not volume.corner_mm[self.axis] <= self.position_mm < volume.far_corner_mm[self.axis]:
            return np.full(self.shape, np.nan)
        (top, bottom), (left, right) = (
            (self.positions_mm[axis][[0, -1]] + [-self.pixel_mm / 2, self.pixel_mm / 2] - corner)
            / step
            for axis, corner, step in zip(
                self.in_plane_axes,
                volume.corner_mm[self.in_plane_axes],
                volume.spacing_mm[self.in_plane_axes],
                strict=True,
            )
        )
        image = Image.fromarray(np.ascontiguousarray(plane, np.float32)).transform(
            (self.shape[1], self.shape[0]),
            Image.Transform.EXTENT,
            (left, top, right, bottom),
            Image.Resampling.BICUBIC,
            fillcolor=np.nan,
        )
        return np.asarray(image)

    def draw_anatomy(self, layers: list[Volume]) -> "Slice":
        """Draw `layers` in greyscale. Each layer covers the preceding ones."""
        grey = np.zeros(self.shape, np.float32)
        for values in map(self.interpolate_plane, layers):
            grey = np.where(np.isnan(values), grey, values)
        self.pixels[:] = to_grey_levels(grey)[..., None]
        return self

    def draw_contour(
        self, volume: Volume, level: float, colour: tuple[int, int, int], line_mm: float = LINE_MM
    ) -> "Slice":
        """Draw the contour of `volume` at `level`, in `colour` and `line_mm` wide."""
        self.pixels[self._find_edge(self.interpolate_plane(volume) > level, line_mm)] = colour
        return self

    def draw_overlay(self, overlay: Overlay) -> "Slice":
        """Alpha-blend `overlay` onto the slice, and outline its field of view with dashes."""
        codes = overlay.codes.sample_nearest(
            self.positions_mm, fill_value=OUT_OF_VIEW_CODE
        ).squeeze(self.axis)
        rgba = build_palette()[codes].astype(np.uint16)
        opacity = rgba[..., 3:]
        self.pixels[:] = (self.pixels * (255 - opacity) + rgba[..., :3] * opacity) // 255
        dashes = np.indices(self.shape).sum(axis=0) // round(DASH_MM / self.pixel_mm) % 3 > 0
        self.pixels[self._find_edge(codes != OUT_OF_VIEW_CODE) & dashes] = OUTLINE_COLOUR
        return self

    def to_tile(self, *, quality: int, pixel_mm: float) -> Tile:
        """Encode the slice, with WebP `quality` and resolution `pixel_mm` for the embedded copy."""
        image = Image.fromarray(np.ascontiguousarray(np.rot90(self.pixels)))
        buffer = io.BytesIO()
        # JPEG, because vector graphics editors do not read WebP.
        image.save(buffer, "jpeg", quality=PRINT_QUALITY, subsampling=0)
        size = tuple(round(length * self.pixel_mm / pixel_mm) for length in image.size)
        resized = image.resize((size[0], size[1]), Image.Resampling.HAMMING)
        source = encode_webp(np.asarray(resized), quality=quality, method=2)
        return Tile(
            source,
            encode_data_uri(buffer.getvalue(), "image/jpeg"),
            *image.size,
            self.axis,
            self.position_mm,
        )

    def _find_edge(self, mask: np.ndarray, line_mm: float = LINE_MM) -> np.ndarray:
        """Return the inner border of `mask`, `line_mm` wide."""
        return mask & ~binary_erosion(mask, iterations=math.ceil(line_mm / self.pixel_mm))
