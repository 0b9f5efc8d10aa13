"""Each backend, compared with explicit full forward passes and with Captum."""

from copy import deepcopy
from itertools import product

import numpy as np
import pytest
import torch
from captum.attr import Occlusion
from torch import nn

from bids_xai import occlusion_test, swap_test
from bids_xai.core.modality import MODALITIES
from bids_xai.engine.backends import windowed
from bids_xai.engine.kernels import convolution
from bids_xai.explain.explainer import Explainer
from bids_xai.explain.input_validation import Reference
from bids_xai.explain.model_inspection import compute_field_of_view_mask
from bids_xai.models.network import Ensemble, Network
from bids_xai.models.spec import SLICE_AXES

pytestmark = pytest.mark.usefixtures("each_backend", "each_device")
MIN_INPUT_SIZE = {"vggnet-3d": 16, "resnet-3d": 9, "qdl": 4}
ARCHITECTURES = [name for modality in MODALITIES.values() for name in modality.architectures]


@pytest.fixture(autouse=True)
def no_fallback_warning(caplog):
    """Fail on any log record: the fallback to full passes would also pass these comparisons."""
    yield
    assert not caplog.get_records("call")


def compute_expected_maps(model, background, source_image, covariates, size, stride):
    """Return the maps of the change in probability and in log-odds, from full passes."""

    def compute_outputs(image):
        logits = model(image[None], None if covariates is None else covariates[None])[0].double()
        return torch.stack([logits.softmax(0)[1], logits[1] - logits[0]])

    starts = []
    for axis_length, length, step in zip(source_image.shape[1:], size, stride, strict=True):
        starts.append([0])
        while starts[-1][-1] + length < axis_length:
            starts[-1].append(starts[-1][-1] + step)
    total = torch.zeros(2, *source_image.shape[1:])
    count = torch.zeros(source_image.shape[1:])
    with torch.no_grad():
        before = compute_outputs(background)
        for corner in product(*starts):
            box = [slice(start, start + n) for start, n in zip(corner, size, strict=True)]
            swapped_image = background.clone()
            swapped_image[:, *box] = source_image[:, *box]
            total[:, *box] += (compute_outputs(swapped_image) - before)[:, None, None, None]
            count[*box] += 1
    return total / count


def assert_maps_match(heatmap, expected):
    assert expected[0].max() - expected[0].min() > 3e-4, "too flat to prove anything"
    torch.testing.assert_close(heatmap.values, expected[0], atol=2e-6, rtol=0)
    torch.testing.assert_close(heatmap.log_odds, expected[1], atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_maps_match_full_forward_for_random_geometry(
    build_random_network, architecture, seed, monkeypatch
):
    if seed >= 2:  # Force the kernels for wide layers.
        monkeypatch.setattr(convolution, "MIN_TOOM_COOK_PRODUCTS", 0)
        monkeypatch.setattr(convolution, "MIN_WINOGRAD_PLANE_SIZE", 0)
    rng = np.random.default_rng([seed, ARCHITECTURES.index(architecture)])
    spatial_shape = MIN_INPUT_SIZE.get(architecture, 32) + rng.integers(0, 14, 3)
    shape = (int(rng.integers(1, 4)), *spatial_shape.tolist())
    size = [int(rng.integers(axis_length // 3 + 1, axis_length)) for axis_length in spatial_shape]
    stride = [int(rng.integers(max(2 * n // 3, 1), n + 1)) for n in size]
    options = {"slice_plane": list(SLICE_AXES)[seed % 3], "slice_step": int(rng.integers(1, 7))}
    model = build_random_network(architecture, shape, seed=seed, width=0.25, **options)
    image = torch.rand(shape)
    references = torch.rand(2, *shape)
    scan_covariates = torch.tensor([81.0, 1])
    reference_covariates = torch.tensor([[64.0, 0], [torch.nan, 1]])
    settings = {"patch_size": size, "patch_stride": stride, "covariates": scan_covariates}
    settings["reverse"] = reverse = seed % 2 == 1

    def compute_expected(background, source_image, covariates):
        return compute_expected_maps(model, background, source_image, covariates, size, stride)

    if reverse:
        swap = [-compute_expected(image, reference, scan_covariates) for reference in references]
        occlusion = compute_expected(0 * image, image, scan_covariates)
    else:
        swap = [
            compute_expected(references[row], image, reference_covariates[row]) for row in range(2)
        ]
        occlusion = -compute_expected(image, 0 * image, scan_covariates)
    heatmap = swap_test(
        model, image, references, reference_covariates=reference_covariates, **settings
    )
    assert_maps_match(heatmap, (swap[0] + swap[1]) / 2)
    torch.testing.assert_close(
        heatmap.standard_error, (swap[0][0] - swap[1][0]).abs() / 2, atol=2e-6, rtol=0
    )
    assert_maps_match(occlusion_test(model, image, **settings), occlusion)


@pytest.mark.parametrize(
    ("architecture", "shape", "size"),
    [
        ("alexnet-2dc", (1, 11, 100, 35), (11, 7, 33)),
        ("alexnet-2dc", (1, 40, 33, 33), (2, 20, 40)),
        ("alexnet-3d", (1, 36, 32, 71), (35, 32, 3)),
        ("vgg16-2dc", (1, 5, 75, 33), (5, 1, 40)),
        ("resnet-3d", (1, 100, 9, 9), (6, 9, 8)),
        ("qdl", (12, 27, 5, 7), (1, 5, 6)),
    ],
)
def test_thin_patches_match_full_forward(build_random_network, architecture, shape, size):
    model = build_random_network(architecture, shape, width=0.25)
    image, reference = torch.rand(2, *shape)
    heatmap = swap_test(model, image, reference[None], patch_size=size)
    assert_maps_match(heatmap, compute_expected_maps(model, reference, image, None, size, size))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_maps_match_captum(build_random_network, architecture):
    axis_length = MIN_INPUT_SIZE.get(architecture, 32) + 3
    model = build_random_network(
        architecture, (2, axis_length, axis_length, axis_length), width=0.25
    )
    image, reference = torch.rand(2, 1, 2, axis_length, axis_length, axis_length)
    size = axis_length // 2 + 1
    stride = axis_length // 3 + 1

    # In float64, so that the tolerance bounds our rounding error and not the reference's too.
    double_model = deepcopy(model).double()

    def run_captum_occlusion(inputs, baselines):
        return Occlusion(lambda images: double_model(images.double()).softmax(1)[:, 1]).attribute(
            inputs, (2, size, size, size), (2, stride, stride, stride), baselines
        )[0, 0]

    settings = {"patch_size": size, "patch_stride": stride}
    for actual, expected in (
        (
            swap_test(model, image[0], reference, **settings),
            -run_captum_occlusion(reference, image),
        ),
        (occlusion_test(model, image[0], **settings), run_captum_occlusion(image, 0)),
    ):
        assert expected.std() > 1e-4
        torch.testing.assert_close(actual.values, expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "shape"), [("alexnet-2dc", (1, 100, 100, 100)), ("qdl", (3, 12, 12, 12))]
)
def test_full_width_network_matches_full_forward(build_random_network, architecture, shape):
    model = build_random_network(architecture, shape, width=1)
    size = [shape[1] // 2 + 1] * 3
    image, reference = torch.rand(2, *shape)
    heatmap = swap_test(model, 2 * image, reference[None], patch_size=size)
    assert_maps_match(heatmap, compute_expected_maps(model, reference, 2 * image, None, size, size))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ensemble_matches_full_forward(build_random_network, dtype):
    shape = (1, 34, 33, 35)
    size = (20, 20, 20)
    members = [build_random_network(name, shape) for name in ("alexnet-2dc", "alexnet-3d")]
    model = Ensemble(members).to(dtype).eval()
    image, reference = torch.rand(2, *shape, dtype=dtype)
    heatmap = swap_test(model, image.float(), reference[None])
    assert_maps_match(heatmap, compute_expected_maps(model, reference, image, None, size, size))


@pytest.mark.parametrize("architecture", ["alexnet-2dc", "resnet-3d", "qdl"])
@torch.no_grad()
def test_regions_match_full_forward(build_random_network, architecture):
    shape = (1, 68, 70, 72) if "alexnet" in architecture else (1, 20, 22, 24)
    model = build_random_network(architecture, shape)
    image, reference = torch.rand(2, *shape)
    labels = torch.zeros(shape[1:], dtype=torch.int64)
    labels[:9, 3:15, -11:] = torch.randint(3, (9, 12, 11))  # two interleaved regions at a corner
    labels[10:, 8:19, 2:6] = 5
    heatmap = swap_test(model, image, reference[None], regions=labels)
    swapped = torch.stack([image.where(labels == label, reference) for label in (1, 2, 5)])
    expected = model(swapped).diff()[:, 0]
    assert expected.std() > 1e-4, "too flat to prove anything"
    torch.testing.assert_close(heatmap.trials.after[0], expected, atol=1e-5, rtol=0)


def test_result_is_independent_of_batch_size(build_random_network, monkeypatch):
    model = build_random_network("qdl", (2, 8, 8, 8))
    image = torch.rand(2, 8, 8, 8)
    references = torch.rand(5, 2, 8, 8, 8)
    for reverse in (False, True):
        single_batch = swap_test(model, image, references, patch_size=4, reverse=reverse)
        with monkeypatch.context() as patch:
            patch.setattr(windowed, "MAX_BATCH_PAIRS", 2)
            patch.setattr(windowed, "MAX_DENSE_ROWS", 5)
            multiple_batches = swap_test(model, image, references, patch_size=4, reverse=reverse)
        torch.testing.assert_close(multiple_batches.trials.after, single_batch.trials.after)


class Normalising(Network):
    def forward(self, images, covariates=None):
        return super().forward(images / images.mean(dim=(1, 2, 3, 4), keepdim=True), covariates)


def apply_subclass(model):
    model.__class__ = Normalising


def add_hook(model):
    model.features[0].register_forward_hook(lambda layer, inputs, output: output.flip(2))


def patch_method(model):
    model.standardise_input = lambda images: images**2


def insert_unsupported_layer(model):
    model.features[1] = nn.InstanceNorm3d(model.features[0].out_channels)


def set_circular_padding(model):
    model.features[0].padding_mode = "circular"


@pytest.mark.parametrize(
    "alter",
    [apply_subclass, add_hook, patch_method, insert_unsupported_layer, set_circular_padding],
)
def test_modified_network_matches_full_forward(build_random_network, alter, caplog):
    model = build_random_network("qdl", (2, 8, 8, 8))
    size = (4, 4, 4)
    alter(model)
    image, reference = torch.rand(2, 2, 8, 8, 8)
    heatmap = swap_test(model, image, reference[None], patch_size=size)
    assert_maps_match(heatmap, compute_expected_maps(model, reference, image, None, size, size))
    assert bool(caplog.records) == (alter is not patch_method)
    assert "differ by" not in caplog.text
    caplog.clear()


def test_references_may_partly_lack_covariates(build_random_network):
    shape = (1, 16, 16, 16)
    size = (8, 8, 8)
    model = build_random_network("vggnet-3d", shape, width=0.5)
    image, *reference_images = torch.rand(4, *shape)
    covariates = [torch.tensor([90.0, 1]), None, torch.tensor([55.0, 0])]
    references = [
        Reference(None, *fields) for fields in zip(reference_images, covariates, strict=True)
    ]
    heatmap = Explainer(model, patch_size=size).explain("swap", image, None, references)
    maps = [
        compute_expected_maps(model, r.image, image, r.covariates, size, size) for r in references
    ]
    assert_maps_match(heatmap, sum(maps) / 3)


def test_identical_patches_have_zero_effect(build_random_network):
    model = build_random_network("alexnet-3d", (1, 40, 40, 40))
    reference = torch.rand(1, 40, 40, 40)
    image = reference.clone()
    image[:, 25:30, 5:10, 25:30] += 1
    heatmap = swap_test(model, image, reference[None])
    assert heatmap.values.count_nonzero() == 20**3
    assert heatmap.peak == (29, 9, 29)


def test_patch_in_skipped_slices_is_outside_field_of_view(build_random_network):
    model = build_random_network("alexnet-2dc", (1, 10, 32, 32))
    heatmap = occlusion_test(model, torch.rand(1, 10, 32, 32), patch_size=(2, 16, 16))
    assert heatmap.seen[:, 0, 0].nonzero().flatten().tolist() == [2, 3, 6, 7]
    assert torch.equal(heatmap.values != 0, heatmap.seen)
    assert "one sagittal slice in 5" in heatmap.note


@pytest.mark.parametrize("architecture", ["alexnet-2dc", "alexnet-3d", "vgg16-2dc"])
def test_only_field_of_view_affects_output(build_random_network, architecture):
    shape = (1, 36, 35, 100)
    model = build_random_network(architecture, shape)
    field_of_view_mask = compute_field_of_view_mask(model, shape[1:])
    image = torch.rand(1, *shape)
    with torch.no_grad():
        assert torch.equal(model(image + 100 * ~field_of_view_mask), model(image))
        last = int(field_of_view_mask.any(dim=(0, 1)).nonzero().max())
        brighter = image.clone()
        brighter[..., last] += 100
        assert not torch.equal(model(brighter), model(image))
    assert last == (99 if architecture == "vgg16-2dc" else 97)


def test_activation_cache_is_bounded_and_preserves_map(build_random_network):
    model = build_random_network("qdl", (2, 8, 8, 8))
    images = torch.rand(8, 2, 8, 8, 8)
    references = [Reference(str(row), image) for row, image in enumerate(images)]
    explainer = Explainer(model, patch_size=4)
    explainer.explain("swap", images[7], None, references[:1])
    (backend,) = explainer.evaluator.backends.values()
    backend.cache_bytes = 3 * windowed.count_bytes(backend.cache["0"])
    for start, stop, expected_keys in ((0, 5, "012"), (0, 5, "012"), (2, 5, "234")):
        heatmap = explainer.explain("swap", images[7], None, references[start:stop])
        uncached = swap_test(model, images[7], images[start:stop], patch_size=4)
        assert torch.equal(heatmap.values, uncached.values)
        assert "".join(backend.cache) == expected_keys
