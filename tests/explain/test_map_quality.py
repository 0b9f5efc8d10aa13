"""The map quality metrics, on a model whose evidence is known to lie in one lesion."""

import json
import pickle
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.stats import binomtest, pearsonr
from torch import nn

from bids_xai import swap_test
from bids_xai.evaluation.map_quality import (
    ScanInputs,
    compute_mask_edge,
    make_randomised_copy,
    measure_scan,
)
from bids_xai.evaluation.map_summary import compute_mean_map
from bids_xai.evaluation.map_summary import summarise_map_quality as summarise_as_records
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.methods import METHODS
from bids_xai.files import to_builtins
from bids_xai.models.network import Ensemble

SHAPE = (1, 12, 12, 14)
BRAIN = torch.zeros(SHAPE[1:], dtype=torch.bool)
BRAIN[:, :, :8] = True
LESION = torch.zeros_like(BRAIN)
LESION[5:7, 5:7, 5:7] = True


class Linear(nn.Module):
    def __init__(self, weights, bias=0.0):
        super().__init__()
        self.weights = weights
        self.bias = bias

    def forward(self, images):
        return (images * self.weights).sum(dim=(1, 2, 3, 4)) + self.bias


def summarise_metrics(scans, *, seed):
    """Return the summary as built-in types, as stored in the metrics file."""
    return to_builtins(summarise_as_records(scans, seed=seed))


def make_brain_images(count, seed):
    noise = torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(seed))
    return (1 + 0.05 * noise) * BRAIN


def measure_scans(model, images, references, names=("swap", "occlusion"), untrained=None):
    untrained = untrained or Linear(0.01 * (make_brain_images(1, 9) - 1))
    explainers = [Explainer(network, patch_size=4) for network in (model, untrained)]
    references = [Reference(str(row), image) for row, image in enumerate(references)]
    masks = {"brain": BRAIN, "pathology": LESION}
    return [
        measure_scan(
            *explainers, names, ScanInputs(image=image, references=references, **masks), seed=seed
        )
        for seed, image in enumerate(images)
    ]


@pytest.fixture(scope="module")
def lesion_results():
    """The model predicts AD from a dark lesion, so zeroing the lesion only raises its score."""
    model = Linear(-1.0 * LESION, 6.0)
    images = make_brain_images(6, 0) * (1 - 0.5 * LESION)
    scans = pickle.loads(pickle.dumps(measure_scans(model, images, make_brain_images(3, 1))))
    maps = [
        swap_test(model, image, make_brain_images(3, 1), patch_size=4).values for image in images
    ]
    return scans, images, maps


def test_only_swap_localises_dark_lesion(lesion_results):
    summary = json.loads(json.dumps(summarise_metrics(lesion_results[0], seed=0), allow_nan=False))
    swap = summary["swap"]
    occlusion = summary["occlusion"]
    assert swap["selectivity"] == pytest.approx(-1)
    assert (swap["pathology_hit_rate"], occlusion["pathology_hit_rate"]) == (1, 0)
    assert swap["pathology_hit_chance"] == pytest.approx(1 / 18)
    wilson = binomtest(6, 6).proportion_ci(method="wilson")
    assert swap["intervals"]["pathology_hit_rate"] == pytest.approx(list(wilson), abs=1e-4)
    assert swap["deletion_gain"] > 0.1 > -0.1 > occlusion["deletion_gain"]
    curves = swap["deletion"]
    assert curves["by_relevance"][0] == curves["random"][0] > 0.8
    assert curves["by_relevance"][2] == pytest.approx(curves["random"][-1])
    assert swap["outside_brain"] == 0
    assert swap["outside_brain_volume"] == pytest.approx(6 / 14)
    assert swap["mask_edge"] == pytest.approx(0.5)
    low, high = swap["intervals"]["continuity"]
    assert 0 < low < swap["continuity"] < high


def test_baselines_and_mean_map_match_full_resolution_maps(lesion_results):
    scans, images, maps = lesion_results
    swap = summarise_metrics(scans, seed=0)["swap"]
    pairs = list(combinations(range(6), 2))
    distances = [(maps[a] - maps[b]).norm() for a, b in pairs]
    ratios = [(maps[a] - maps[b]).abs().sum() / (images[a] - images[b]).norm() for a, b in pairs]
    assert swap["continuity_baseline"] == pytest.approx(np.mean(distances), rel=1e-4)
    assert swap["continuity_ratio_baseline"] == pytest.approx(np.mean(ratios), rel=1e-4)
    torch.testing.assert_close(compute_mean_map(scans, "swap"), torch.stack(maps).mean(dim=0))
    assert compute_mean_map([], "swap") is None


def test_deletion_removes_negative_evidence_first_for_control():
    patients = make_brain_images(3, 1) * (1 - 0.5 * LESION)
    scans = measure_scans(
        Linear(-1.0 * LESION, 6.0), make_brain_images(2, 0), patients, names=["swap"]
    )
    assert summarise_metrics(scans, seed=0)["swap"]["deletion_gain"] > 0.1


def test_selectivity_is_correlation_of_raw_probabilities(build_random_network):
    model = build_random_network("qdl", SHAPE)
    (image, *references) = torch.rand(3, *SHAPE)
    (scan,) = measure_scans(model, [image], references, METHODS, make_randomised_copy(model, 0))
    standard, reverse = (
        swap_test(model, image, references, patch_size=4, reverse=reverse).trials.after.double()
        for reverse in (False, True)
    )
    expected = pearsonr(standard.sigmoid().mean(0).flatten(), reverse.sigmoid().mean(0).flatten())
    summary = summarise_metrics([scan], seed=0)
    assert list(summary) == [name for name in METHODS if name != "region-swap"]  # no atlas
    assert summary["swap"]["selectivity"] == pytest.approx(expected.statistic)
    assert summary["swap"]["intervals"]["selectivity"] is None
    assert summary["gradcam"]["selectivity"] is None
    json.dumps(summary, allow_nan=False)


def test_metrics_are_undefined_for_constant_map_or_no_references():
    constant_model = Linear(torch.zeros(SHAPE), 1.0)
    swap = summarise_metrics(
        measure_scans(constant_model, make_brain_images(3, 0), make_brain_images(1, 1)), seed=0
    )["swap"]
    for metric in ("selectivity", "outside_brain", "random_weights_correlation"):
        assert (swap[metric], swap["defined"][metric]) == (None, 0)
    assert swap["selectivity_random_weights"] == pytest.approx(-1, abs=0.01)
    summary = summarise_metrics(measure_scans(constant_model, make_brain_images(2, 0), []), seed=0)
    assert list(summary) == ["occlusion"]
    assert summary["occlusion"]["deletion"] is None


def test_randomised_copy_is_seeded_and_preserves_model(build_random_network):
    model = Ensemble(build_random_network("qdl", SHAPE, seed=seed) for seed in range(2))
    images = torch.rand(2, *SHAPE)
    before = model(images)
    random_state = torch.get_rng_state()
    first, repeated, other = (make_randomised_copy(model, seed) for seed in (5, 5, 6))
    assert torch.equal(first(images), repeated(images))
    assert not torch.allclose(first(images), other(images))
    assert torch.equal(first.members[1].input_scale, model.members[1].input_scale)
    assert torch.equal(model(images), before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_mask_edge_excludes_image_border():
    assert compute_mask_edge(BRAIN).nonzero()[:, 2].unique().tolist() == [6, 7, 8, 9]
