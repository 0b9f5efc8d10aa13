"""The share of a region in the field of view, which region tables show as "Seen"."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from factories import CUBE, SPACE, make_map_info, write_scan

from bids_xai.core.input_spec import InputSpec
from bids_xai.explain.heatmap import Heatmap
from bids_xai.space.grid import Grid
from bids_xai.space.nifti import write_image
from bids_xai.space.transforms import Affine
from bids_xai.workflows.scan import map_files


def test_coverage_is_relative_to_scan_space_segmentation(tmp_path, monkeypatch):
    """The scan has 5 mm slices, and is half the template's size along x."""
    files = write_scan(tmp_path)
    Affine(np.diag([0.5, 1, 1, 1])).write(files.get_transform_path(SPACE))
    labels = np.zeros((40, 20, 4), np.uint8)
    labels[:10] = 1
    labels[10:] = 2  # from x = 10 to 40 mm, which is 20 to 80 in the template; the cube ends at 50
    write_image(
        files.segmentation, Grid(labels.shape, np.diag([1, 1, 5, 1])).make_image(labels), {}
    )
    regions = pd.DataFrame({"label": [1, 2], "name": ["Inside", "Half"], "side": "right"})
    monkeypatch.setattr(map_files, "load_atlas", lambda space: SimpleNamespace(regions=regions))
    spec = InputSpec("cube", 2.0)
    inputs = {spec: SimpleNamespace(path=files.get_input_path(SPACE))}
    scan = SimpleNamespace(files=files, space=SPACE, segmentation_key="key", inputs=inputs)
    heatmap = Heatmap(torch.ones(CUBE.shape), torch.ones(CUBE.shape, dtype=torch.bool))
    table = map_files.InputSpace(scan, spec).tabulate_regions(heatmap, make_map_info("gradcam"))
    coverage = dict(zip(table["name"], table["coverage"], strict=True))
    assert coverage == pytest.approx({"Inside": 1, "Half": 0.5}, abs=0.01)
