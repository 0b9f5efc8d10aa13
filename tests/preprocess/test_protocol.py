import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from bids_xai.errors import BadDataError, UsageError
from bids_xai.preprocess.dwi.gradients import build_channel_table
from bids_xai.preprocess.dwi.protocol import (
    check_protocol,
    choose_channels,
    find_most_common_protocol,
    match_protocol,
)
from bids_xai.simulate.dwi import generate_hemisphere_directions

TENSOR = np.array([[1.5, 0.3, 0], [0.3, 0.5, 0.1], [0, 0.1, 0.4]]) * 1e-3


def make_protocol(*shells, rotation_degrees=0):
    """Build a table from `shells` of (b-value, direction count), rotated about the x axis."""
    bvals = np.concatenate([[bval] * count for bval, count in shells])
    vectors = np.concatenate([generate_hemisphere_directions(count) for _, count in shells])
    return build_channel_table(
        bvals, Rotation.from_euler("x", rotation_degrees, degrees=True).apply(vectors)
    )


def simulate_signal(table):
    vectors = np.array(table["bvecs"])
    decay = np.array(table["bvals"]) * np.einsum("ni,ij,nj->n", vectors, TENSOR, vectors)
    return np.exp(-decay).astype(np.float32).reshape(-1, 1, 1, 1)


def run_match(acquired, expected):
    return match_protocol(simulate_signal(acquired), acquired, expected, name="sub-1_dwi")


def test_match_respects_angle_and_b_value_tolerances():
    expected = make_protocol((1000, 12))
    assert run_match(make_protocol((1045, 12), rotation_degrees=9), expected)[1] == "identical"
    assert run_match(make_protocol((1000, 12), rotation_degrees=12), expected)[1] == "resampled"
    with pytest.raises(BadDataError, match=r"sub-1_dwi.*at b=1060.*12 directions at b=1000"):
        run_match(make_protocol((1060, 12)), expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.permutations(range(1, 21)), st.lists(st.sampled_from([-1, 1]), min_size=20, max_size=20))
def test_match_is_invariant_to_order_and_sign(order, signs):
    expected = make_protocol((1000, 10), (2000, 10))
    vectors = np.array(expected["bvecs"])[order] * np.c_[signs]
    image, match_type = run_match(
        build_channel_table(np.array(expected["bvals"])[order], vectors), expected
    )
    np.testing.assert_array_equal(image, simulate_signal(expected))
    assert match_type == ("identical" if order == sorted(order) else "reordered")


def test_repeated_directions_keep_their_order():
    table = make_protocol((1000, 6), (1000, 6))
    image = np.arange(13.0).reshape(-1, 1, 1, 1)
    np.testing.assert_array_equal(match_protocol(image, table, table, name="scan")[0], image)


@pytest.mark.parametrize("fixed", ["bvecs", "scanner_bvecs"])
def test_tilted_slices_match_as_identical(fixed):
    straight = make_protocol((1000, 6))
    tilted = make_protocol((1000, 6), rotation_degrees=25)
    expected = straight | {"scanner_bvecs": straight["bvecs"]}
    acquired = tilted | {"scanner_bvecs": tilted["bvecs"]} | {fixed: straight["bvecs"]}
    assert check_protocol(acquired, expected, name="scan") == "identical"


def test_resampling_matches_tensor_signal():
    expected = make_protocol((1000, 20), (2000, 30))
    image, match_type = run_match(
        make_protocol((2000, 45), (3000, 6), (1000, 30), rotation_degrees=40), expected
    )
    assert match_type == "resampled"
    assert image.dtype == np.float32
    np.testing.assert_allclose(image, simulate_signal(expected), atol=0.025)


def test_matching_shell_is_not_resampled():
    expected = make_protocol((1000, 12), (2000, 30))
    image, _ = run_match(make_protocol((1000, 12), (2000, 20)), expected)
    np.testing.assert_array_equal(image[:13], simulate_signal(expected)[:13])


def test_too_few_or_clustered_directions_are_rejected():
    with pytest.raises(BadDataError, match="needs 6 well-spread"):
        run_match(make_protocol((1000, 5)), make_protocol((1000, 30)))
    with pytest.raises(BadDataError, match="needs 15 well-spread"):
        run_match(make_protocol((2500, 12)), make_protocol((2500, 30)))
    clustered = build_channel_table(np.full(20, 1000), generate_hemisphere_directions(200)[-20:])
    with pytest.raises(BadDataError, match="well-spread"):
        run_match(clustered, make_protocol((1000, 30)))


@pytest.mark.parametrize("count", [1, 4, 23, 46])
def test_subset_is_taken_from_measured_channels(count):
    full = make_protocol((1200, 45))
    subset = json.loads(json.dumps(choose_channels(full, count, seed=3)))
    assert len(subset["bvals"]) == count
    assert subset["bvals"][0] == 0
    image, match_type = run_match(full, subset)
    assert match_type == "identical"
    np.testing.assert_array_equal(image, simulate_signal(subset))


def test_subset_is_taken_before_resampling():
    subset = choose_channels(make_protocol((1000, 30)), 16, seed=0)
    acquired = make_protocol((1000, 25), rotation_degrees=40)
    weights, match_type = match_protocol(np.eye(26), acquired, subset, name="scan")
    assert match_type == "resampled"
    assert weights.any(axis=0).sum() == 16


def test_subset_is_determined_by_seed():
    full = make_protocol((1000, 30))
    assert choose_channels(full, 7, seed=1) == choose_channels(full, 7, seed=1)
    assert choose_channels(full, 7, seed=1) != choose_channels(full, 7, seed=2)
    with pytest.raises(UsageError, match="from 1 to 31"):
        choose_channels(full, 46, seed=1)


def test_most_common_protocol_tolerates_jitter():
    jittered = [make_protocol((1000, 12), rotation_degrees=degrees) for degrees in (-2, 0, 3)]
    tables = [
        make_protocol((1000, 30)),
        make_protocol((1000, 30)),
        *jittered,
        make_protocol((2000, 12)),
    ]
    assert (
        find_most_common_protocol(tables) == find_most_common_protocol(tables[::-1]) == jittered[1]
    )
