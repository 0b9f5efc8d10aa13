"""FA and MD against the closed form for known tensors, and against the values of a real brain."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from bids_xai.core.input_spec import Preprocessing
from bids_xai.preprocess.dwi.gradients import build_channel_table
from bids_xai.preprocess.dwi.pipeline import DwiPipeline
from bids_xai.preprocess.dwi.tensor import fit_tensor, select_tensor_channels
from bids_xai.preprocess.interface import TensorMaps
from bids_xai.simulate.dwi import generate_hemisphere_directions
from bids_xai.space.atlas import Atlas, load_atlas
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.transforms import Affine
from bids_xai.workflows.scan.tensor import compute_regional_means

GRID = Grid((4, 3, 2), np.eye(4))


def build_gradients(*shells):
    """Return a table with `count` well-spread directions for each (b-value, count) of `shells`."""
    bvals = np.concatenate([np.full(count, float(bval)) for bval, count in shells])
    directions = np.vstack([generate_hemisphere_directions(count) for _, count in shells])
    return build_channel_table(bvals, directions)


@pytest.mark.parametrize("seed", range(5))
def test_maps_match_closed_form(seed):
    rng = np.random.default_rng(seed)
    gradients = build_gradients((1000, 12), (3000, 20))
    bvals, bvecs = np.array(gradients["bvals"]), np.array(gradients["bvecs"])
    eigenvalues = rng.uniform(0.2, 2.5, (*GRID.shape, 3))
    projections = (bvecs @ Rotation.random(rng=rng).as_matrix()) ** 2
    channels = np.exp(-bvals / 1000 * (eigenvalues @ projections.T))
    channels[..., bvals > 1500] += 0.1  # The high shell departs from the model.
    channels[0] = 0
    tensor = fit_tensor(channels, gradients, GRID)
    md = eigenvalues.mean(axis=-1)
    fa = np.sqrt(1.5 * ((eigenvalues - md[..., None]) ** 2).sum(-1) / (eigenvalues**2).sum(-1))
    for name, expected in (("fa", fa), ("md", md)):
        expected[0] = 0
        np.testing.assert_allclose(get_voxels(tensor.images[name]), expected, atol=1e-4)
    assert (tensor.max_bval, tensor.direction_count) == (1000, 12)


@pytest.mark.parametrize(
    ("shells", "expected_count"),
    [
        ([(300, 3), (1000, 12), (2000, 30)], 16),
        ([(2500, 20)], 21),
        ([(1000, 3), (2000, 12), (3000, 12)], 16),
        ([(1000, 5)], None),
        ([(500, 3), (1000, 3)], None),
    ],
)
def test_lowest_shells_that_determine_the_tensor_are_selected(shells, expected_count):
    is_selected = select_tensor_channels(build_gradients(*shells))
    assert expected_count == (None if is_selected is None else is_selected.sum())


def test_regional_means_follow_the_affine_and_exclude_fluid():
    grid = Grid((6, 1, 1), np.eye(4))

    def make_image(values):
        return grid.make_image(np.float32(values).reshape(grid.shape))

    images = {"fa": make_image([9, 0.2, 0.4, 0.1, 0, 0]), "md": make_image([1, 0.7, 0.9, 3, 1, 0])}
    names = ["Hippocampus", "Lateral Ventricle", "Amygdala"]
    regions = pd.DataFrame({"label": [1, 2, 3], "name": names, "side": "left"})
    atlas = Atlas(make_image([1, 1, 1, 2, 3, 3]), regions)
    one_voxel_shift = Affine(np.eye(4) + np.eye(4, k=3))
    table = compute_regional_means(TensorMaps(images, 1000, 6), atlas, one_voxel_shift)
    assert table.label.tolist() == [1, 3]
    assert table.voxel_count.tolist() == [2, 0]
    np.testing.assert_allclose(table[["fa", "md"]], [[0.3, 0.8], [np.nan, np.nan]], rtol=1e-6)


def test_real_series_has_physiological_values(data):
    stem = data / "scanners/sub-dir32/dwi/sub-dir32_dwi"
    files = [stem.with_suffix(extension) for extension in (".nii.gz", ".bval", ".bvec")]
    space = "MNI152NLin2009cAsym"
    preprocessing = Preprocessing("dwi", "builtin", space, correct_motion=False)
    pipeline = DwiPipeline(files, preprocessing, device="cpu", scratch=None)
    table = compute_regional_means(
        pipeline.fit_tensor(), load_atlas(space), pipeline.alignment.transform
    )
    means = table.groupby("name")[["fa", "md"]].mean()
    assert 0.6 < means.md["Putamen"] < 0.9 and 0.6 < means.md["Thalamus"] < 1.0
    assert means.fa["Brainstem"] > 0.35 > means.fa["Superior Frontal"]
