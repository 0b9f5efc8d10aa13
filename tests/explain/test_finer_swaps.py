"""The refined and the region Swap Test, against Captum and models with known answers."""

import nibabel as nib
import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation
from torch import nn

from bids_xai import region_table, swap_test
from bids_xai.errors import UsageError
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.patches import Patches

NETWORKS = [
    ("alexnet-2dc", (1, 20, 40, 36)),
    ("alexnet-3d", (1, 36, 40, 37)),
    ("qdl", (3, 14, 12, 15)),
]


class Untraceable(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images) if images.max() > -1 else None


def make_irregular_labels(shape, seed):
    """Labels 3, 6, ... of irregular shapes, some in several pieces, with gaps between them."""
    coarse = torch.randn(1, 7, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return 3 * nn.functional.interpolate(coarse, shape, mode="trilinear")[0].argmax(dim=0)


@pytest.mark.parametrize("wrap", [lambda network: network, Untraceable])
@pytest.mark.parametrize(("architecture", "shape"), NETWORKS)
def test_region_swap_matches_captum_ablation(build_random_network, architecture, shape, wrap):
    network = build_random_network(architecture, shape)
    (image, reference) = torch.rand(2, *shape)
    labels = make_irregular_labels(shape[1:], seed=len(architecture))
    actual = swap_test(wrap(network), image, reference[None], regions=labels, scale="log-odds")
    oracle = FeatureAblation(lambda images: network(images).diff()[:, 0])
    with torch.no_grad():
        expected = -oracle.attribute(reference[None], image[None], feature_mask=labels[None, None])
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(actual.values, expected[0, 0] * (labels > 0), atol=1e-5, rtol=0)
    table = region_table(actual)
    assert set(table.label) == set(labels.unique().tolist()) - {0}
    assert table.evidence.abs().dropna().is_monotonic_decreasing


def test_region_mask_is_resampled_to_image_grid():
    model = nn.Sequential(nn.Conv3d(1, 1, 1, bias=False), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    nn.init.ones_(model[0].weight)
    image, empty = (nib.Nifti1Image(np.full((8, 8, 8), v, "f4"), np.eye(4)) for v in (1, 0))
    mask = np.zeros((4, 4, 4), "u1")
    mask[0] = 1
    mirrored = np.array([[-2, 0, 0, 6.5], [0, 2, 0, 0.5], [0, 0, 2, 0.5], [0, 0, 0, 1]])
    heatmap = swap_test(
        model, image, [empty], regions=nib.Nifti1Image(mask, mirrored), scale="log-odds"
    )
    assert heatmap.values[:, 0, 0].tolist() == [0] * 6 + [0.25] * 2
    for invalid_regions in (np.zeros((8, 8, 8)), np.full((8, 8, 8), 0.4), np.ones((3, 3, 3))):
        with pytest.raises(UsageError, match=r"[Rr]egions"):
            swap_test(model, image, [empty], regions=invalid_regions)


@pytest.mark.parametrize("scale", ["probability", "log-odds"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("architecture", "shape"), NETWORKS)
def test_refinement_preserves_patch_means(
    build_random_network, architecture, shape, reverse, scale
):
    network = build_random_network(architecture, shape)
    (image, *references) = torch.rand(3, *shape)
    options = {"patch_size": 13, "scale": scale, "reverse": reverse}
    coarse, fine = (
        swap_test(network, image, references, refine_to=n, **options) for n in (None, 3)
    )
    patches = Patches(shape[1:], 13)
    torch.testing.assert_close(
        patches.compute_means(fine.values),
        patches.compute_means(coarse.values),
        atol=1e-6,
        rtol=1e-4,
    )
    assert len(fine.values.unique()) > 3 * len(coarse.values.unique())


@pytest.mark.parametrize("wrap", [lambda network: network, Untraceable])
def test_refined_map_of_additive_model_matches_fine_grid(wrap):
    model = nn.Sequential(nn.Conv3d(1, 1, 1), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    image = torch.zeros(1, 16, 16, 16)
    empty = torch.zeros(1, 1, 16, 16, 16)
    image[0, 2:6, 6:10, 12:14] = 100 * (0.5 + torch.rand(4, 4, 2))
    fine = swap_test(model, image, empty, patch_size=2, scale="log-odds")
    refined = swap_test(wrap(model), image, empty, patch_size=8, refine_to=2, scale="log-odds")
    torch.testing.assert_close(refined.values, 4**3 * fine.values, atol=1e-4, rtol=1e-3)


def test_refined_swap_reuses_cached_swap_trials(build_random_network, monkeypatch):
    shape = NETWORKS[0][1]
    explainer = Explainer(build_random_network("alexnet-2dc", shape), patch_size=20)
    first, second, reference_image = torch.rand(3, *shape)
    references = [Reference("a", reference_image)]
    sizes = []
    run_trials = explainer.evaluator.run_trials

    def record_patch_size(backgrounds, source_images, patches, **options):
        sizes.append(patches.size[0])
        return run_trials(backgrounds, source_images, patches, **options)

    monkeypatch.setattr(explainer.evaluator, "run_trials", record_patch_size)
    for name, image in (("swap", first), ("refined-swap", first), ("swap", second)):
        explainer.explain(name, image, None, references)
    assert sizes == [20, 10, 5, 20]
