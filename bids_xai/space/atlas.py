"""The CerebrA atlas (Manera et al. 2020), which provides the region labels."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel import Nifti1Image

from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.images import read_image
from bids_xai.space.template_source import find_atlas_files


@dataclass(frozen=True)
class Atlas:
    labels: Nifti1Image
    regions: pd.DataFrame
    """Columns label, name, side ("left" or "right") and volume_mm3."""


def load_atlas(space: str) -> Atlas | None:
    """Return CerebrA if it is valid for `space` and cached, otherwise None. Never downloads."""
    return _read_atlas(*files) if (files := find_atlas_files(space)) else None


@lru_cache(maxsize=1)
def _read_atlas(image_path: Path, table_path: Path) -> Atlas:
    image = read_image(image_path)
    table = pd.read_csv(table_path, sep="\t")
    grid = Grid.from_image(image)
    labels = np.rint(get_voxels(image)).astype(np.int16)
    table["side"] = table["hemi"].map({"L": "left", "R": "right"})
    table["volume_mm3"] = np.bincount(labels.ravel("K"))[table["label"]] * grid.voxel_volume_mm3
    regions = table[["label", "name", "side", "volume_mm3"]].sort_values("label", ignore_index=True)
    return Atlas(grid.make_image(labels), regions)
