from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from toy_cohort import make_toy_cohort

from bids_xai.models.network import build_model
from bids_xai.training.batches import (
    augment_input,
    deform_image,
    draw_displacement_field,
    draw_epoch,
    select_shifted,
)
from bids_xai.training.cohort import Cohort
from bids_xai.training.recipes import get_recipe

SHAPE = (2, 32, 33, 34)


def test_deform_image_matches_scipy():
    rng = np.random.default_rng(0)
    image = rng.random((3, 12, 9, 7), dtype=np.float32)
    field = draw_displacement_field((12, 9, 7), 3, rng)
    coordinates = np.indices(image.shape[1:]) + field.numpy()
    expected = [
        ndimage.map_coordinates(channel, coordinates, order=1, mode="nearest") for channel in image
    ]
    np.testing.assert_allclose(deform_image(torch.from_numpy(image), field), expected, atol=1e-5)


def test_displacement_field_has_requested_sd_on_coarse_grid():
    nodes = draw_displacement_field((71, 71, 31), 1, np.random.default_rng(0))[:, ::10, ::10, ::10]
    assert nodes.shape == (3, 8, 8, 4)
    assert nodes.std().item() == pytest.approx(1, abs=0.07)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["sagittal", "coronal", "axial"]),
    st.sampled_from(["alexnet-2dc", "alexnet-3d"]),
    st.lists(st.integers(-4, 4), min_size=3, max_size=3),
)
def test_select_shifted_matches_shift_then_select(plane, name, offsets):
    network = build_model(name, input_shape=SHAPE, slice_plane=plane, width=0.01)
    image = np.random.default_rng(0).random(SHAPE, dtype=np.float32)
    shifted = ndimage.shift(image, [0, *-np.array(offsets)], order=0, mode="nearest")
    expected = network.select_input(torch.from_numpy(shifted)[None])[0]
    assert torch.equal(select_shifted(network, torch.from_numpy(image), offsets), expected)


def test_age_recipe_mirrors_about_half_of_the_draws():
    network = build_model("alexnet-2dc", input_shape=(1, 40, 33, 34), width=0.01)
    image = np.zeros((1, 40, 33, 34), dtype=np.float32)
    image[:, :10] = 1
    recipe = get_recipe("default", "alexnet-2dc", estimates_age=True)
    rngs = map(np.random.default_rng, range(60))
    draws = [augment_input(network, image, recipe, rng) for rng in rngs]
    assert 20 <= sum(draw[-1].mean() > draw[0].mean() for draw in draws) <= 40


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("name", ["alexnet-2dc", "alexnet-3d", "qdl"])
def test_augmentation_never_flips_left_and_right(name, recipe):
    network = build_model(name, input_shape=(1, *SHAPE[1:]), width=0.01)
    image = np.zeros((1, *SHAPE[1:]), dtype=np.float32)
    rng = np.random.default_rng(0)
    image[:, :10] = 1
    for _ in range(12):
        augmented = augment_input(network, image, get_recipe(recipe, name), rng)
        left, right = (augmented if name.endswith("2dc") else augmented[0]).chunk(2)
        assert left.mean() > right.mean()
    assert image[:, :10].all(), "the source is untouched"


def test_epoch_balances_classes_and_participants(tmp_path):
    table, images = make_toy_cohort(20, shape=(1, 2, 2, 2), n_ad=5)
    row_indices = [*range(20), *[19] * 30, 18]
    table = table.iloc[row_indices].reset_index(drop=True)
    table.loc[50, "label"] = 1  # sub-018 converts
    cohort = Cohort(table, images[row_indices].__getitem__, scratch=tmp_path)
    rows = np.arange(len(table))
    rng = np.random.default_rng(0)
    recipe = get_recipe("default", "alexnet-2dc")
    drawn_rows = np.concatenate(
        [batch for _ in range(300) for batch in draw_epoch(cohort, rows, recipe, rng)]
    )
    assert cohort.labels[drawn_rows].mean() == 0.5
    assert set(drawn_rows) == set(rows)
    control_counts = Counter(
        cohort.participants[drawn_rows[cohort.labels[drawn_rows] == 0]]
    ).values()
    assert max(control_counts) < 1.3 * min(control_counts)
    unbalanced_batches = draw_epoch(cohort, rows, get_recipe("paper", "vggnet-3d"), rng)
    assert sorted(np.concatenate(unbalanced_batches)) == rows.tolist()
