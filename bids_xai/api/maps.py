"""Tabulate and plot a heatmap."""

from os import PathLike

import numpy as np
import pandas as pd
from nibabel import squeeze_image
from nibabel.affines import apply_affine
from nilearn import plotting
from nilearn.plotting.displays import OrthoSlicer

from bids_xai.api.volumes import ImageLike, load_image, read_voxels
from bids_xai.errors import UsageError
from bids_xai.explain import regions
from bids_xai.explain.heatmap import Heatmap
from bids_xai.reports.colours import MAX_OPACITY, TRANSPARENCY_THRESHOLD
from bids_xai.space.atlas import load_atlas
from bids_xai.space.grid import Grid
from bids_xai.space.resample import resample_image
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.template_source import resolve_space
from bids_xai.space.templates import load_template


def region_table(heatmap: Heatmap | ImageLike, *, template: str | None = None) -> pd.DataFrame:
    """Tabulate the evidence in each region of the CerebrA atlas, as in the command's region tables.

    Args:
        heatmap: A map in template space: from an explainer, an image or its path.
        template: As for `--template`. Without an atlas for it, the rows are the map's peaks.

    Returns:
        A row for each region, with the one that accounts for most of the map first. A map of
        your own `regions` has a row for each of their labels.

    Raises:
        UsageError: If `heatmap` is not a 3D image, or is a map of patches without an affine.
        NoInputError: If `heatmap` is a path that does not exist.

    Examples:
        >>> from nibabel import Nifti1Image
        >>> values = np.zeros((40, 40, 40), np.float32)
        >>> values[4:8, 20:24, 10:14] = 0.3
        >>> affine = np.diag([2.0, 2, 2, 1]) - 40 * np.eye(4, k=3)
        >>> table = region_table(Nifti1Image(values, affine), template="embedded")
        >>> bool(table.peak_x[0] < 0)
        True
    """
    heatmap = _as_heatmap(heatmap)
    if user_regions := heatmap.regions:
        return regions.build_region_table(
            heatmap,
            np.eye(4) if heatmap.affine is None else heatmap.affine,
            atlas_on_grid=np.array([0, *user_regions.labels])[user_regions.label_map],
            regions=pd.DataFrame({"label": user_regions.labels}),
        )
    grid = Grid.from_image(heatmap.image)
    atlas = load_atlas(resolve_space(template))
    return regions.build_region_table(
        heatmap,
        grid.affine,
        atlas_on_grid=resample_image(atlas.labels, grid, np.eye(4), order=0) if atlas else None,
        regions=atlas.regions if atlas else None,
    )


def plot_map(
    heatmap: Heatmap | ImageLike,
    background: ImageLike | None = None,
    *,
    output_file: str | PathLike[str] | None = None,
    **options: object,
) -> OrthoSlicer | None:
    """Draw a map with nilearn, cut at its peak.

    Args:
        heatmap: From an explainer, an image or its path.
        background: The anatomical underlay; by default the template.
        output_file: The path to save the figure to.
        **options: For `nilearn.plotting.plot_stat_map`. Use the same `vmax` to compare maps.

    Returns:
        nilearn's display, or None if the figure was saved.

    Raises:
        UsageError: If `heatmap` is not a 3D image, or has no affine.
        NoInputError: If `heatmap` or `background` is a path that does not exist.

    Examples:
        >>> from nibabel import Nifti1Image
        >>> values = np.zeros((40, 40, 40), np.float32)
        >>> values[4:8, 20:24, 10:14] = 0.3
        >>> plot_map(Nifti1Image(values, np.eye(4)), title="Swap Test").close()
    """
    heatmap = _as_heatmap(heatmap)
    image = heatmap.image
    max_magnitude = float(heatmap.values.abs().max())
    anatomy = load_image(background) if background else load_template(EMBEDDED_SPACE).brain
    defaults = {
        "cut_coords": apply_affine(image.affine, heatmap.peak).tolist(),
        "threshold": TRANSPARENCY_THRESHOLD * max_magnitude,
        "transparency": MAX_OPACITY,
        "symmetric_cbar": True,
        "resampling_interpolation": "nearest",
        "draw_cross": False,
        "black_bg": True,
        "dim": 0,
    }
    return plotting.plot_stat_map(
        image, squeeze_image(anatomy), output_file=output_file, **defaults | options
    )


def _as_heatmap(heatmap: Heatmap | ImageLike) -> Heatmap:
    if isinstance(heatmap, Heatmap):
        return heatmap
    voxels, affine = read_voxels(heatmap, ras=False)
    if len(voxels) != 1 or affine is None:
        raise UsageError(
            "heatmap must be a Heatmap, or a 3D image with an affine; "
            f"got shape {tuple(voxels.shape)}."
        )
    return Heatmap(voxels[0], seen=voxels[0].isfinite(), affine=affine)
