"""Write the FA and MD maps of a diffusion series, and their regional means."""

from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.files import get_sidecar_path
from bids_xai.outputs.names import ScanFiles
from bids_xai.outputs.records import TENSOR_COLUMNS, ImageInfo, TensorInfo
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.outputs.tables import write_table
from bids_xai.preprocess.interface import SeriesPipeline, TensorMaps
from bids_xai.space.atlas import Atlas, load_atlas
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.nifti import read_derivative, write_image
from bids_xai.space.template_source import find_atlas_files
from bids_xai.space.templates import make_network_grid
from bids_xai.space.transforms import Affine

TEMPLATE_RESOLUTION_MM = 2
MAX_TISSUE_MD = 2.0
"""In µm²/ms. Tissue has about 0.8 and free water 3, so a voxel above this is mostly fluid."""
NO_TENSOR_DESCRIPTION = (
    "No tensor was fitted: the brain mask is empty, or the series lacks 6 well-spread directions."
)


def build_tensor_step(files: ScanFiles, space: str, align_key: str) -> Step[TensorInfo]:
    """Return the step that fits the tensor of the scan `files`, whose alignment has `align_key`."""
    key = compute_step_key("tensor", upstream_keys=[align_key], input_paths=find_atlas_files(space))
    return Step(get_sidecar_path(files.tensor_means), TensorInfo, key)


def run_tensor_step(
    step: Step[TensorInfo],
    pipeline: SeriesPipeline,
    files: ScanFiles,
    space: str,
    sources: list[str],
) -> None:
    """Write the maps in the scan's space and in the template `space`, unless they are up to date.

    Args:
        step: The result of `build_tensor_step`.
        pipeline: The preprocessing of the scan.
        files: The paths of its derivatives.
        space: The name of the template.
        sources: The BIDS URIs of the raw files.
    """
    if step.read_if_current():
        return
    step.discard([files.tensor_means])
    tensor = pipeline.fit_tensor()
    if tensor is None:
        step.finish(TensorInfo(sources=sources, description=NO_TENSOR_DESCRIPTION))
        return
    transform = pipeline.alignment.transform
    grid = make_network_grid("brain", TEMPLATE_RESOLUTION_MM)
    outputs: list[Path] = []
    for name, image in tensor.images.items():
        info = ImageInfo(sources=sources, description=TENSOR_COLUMNS[name]["Description"])
        template_image = transform.to_template(image, grid, order=1)
        outputs.append(write_image(files.get_tensor_map_path(name, None), image, info))
        outputs.append(write_image(files.get_tensor_map_path(name, space), template_image, info))
    if atlas := load_atlas(space):
        means = compute_regional_means(tensor, atlas, transform)
        outputs.append(write_table(files.tensor_means, means))
    record = TensorInfo(
        sources=sources,
        max_b_value=tensor.max_bval,
        direction_count=tensor.direction_count,
        fa=TENSOR_COLUMNS["fa"],
        md=TENSOR_COLUMNS["md"],
    )
    step.finish(record, outputs)


def compute_regional_means(tensor: TensorMaps, atlas: Atlas, transform: Affine) -> pd.DataFrame:
    """Return the mean of each map over the tissue of each region of `atlas` but the ventricles.

    `transform` places the atlas on the scan. An affine leaves fluid in the regions of an atrophic
    brain, so voxels with an MD above `MAX_TISSUE_MD` are excluded.
    """
    md_image = tensor.images["md"]
    md = get_voxels(md_image)
    is_tissue = (md > 0) & (md <= MAX_TISSUE_MD)
    labels = get_voxels(transform.to_scan(atlas.labels, Grid.from_image(md_image), order=0))
    voxels = pd.DataFrame(
        {name: get_voxels(image)[is_tissue] for name, image in tensor.images.items()}
    ).groupby(labels[is_tissue].astype(int))
    regions = atlas.regions[~atlas.regions.name.str.contains("Ventricle")]
    voxel_counts = voxels.size().reindex(regions.label, fill_value=0).to_numpy()
    table = regions[["label", "name", "side"]].assign(voxel_count=voxel_counts)
    return table.join(voxels.mean(), on="label")


def read_tensor_maps(files: ScanFiles, space: str) -> np.ndarray:
    """Return the FA and MD of the scan `files` in the template `space`, as (2, X, Y, Z)."""
    paths = (files.get_tensor_map_path(name, space) for name in TENSOR_COLUMNS)
    return np.stack([get_voxels(read_derivative(path)) for path in paths])
