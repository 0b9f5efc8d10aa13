"""An imported model directory reproduces the module's outputs without its code."""

import json

import foreign_networks
import nibabel as nib
import numpy as np
import pytest
import torch
from captum.attr import LayerGradCam
from nibabel.affines import from_matvec
from optional_libraries import requires_torchscript
from torch import nn

import bids_xai
from bids_xai.errors import BadDataError, CannotWriteError, UsageError
from bids_xai.evaluation.map_quality import make_randomised_copy
from bids_xai.explain.explainer import Explainer
from bids_xai.files import compute_file_digest
from bids_xai.models.card import read_card
from bids_xai.space.templates import make_input_grid

SPATIAL_SHAPE = (36, 40, 32)
BINARY_TASK = {"classes": ["AD", "CN"], "target": "AD"}


def make_training_image(codes="RAS"):
    ras = nib.Nifti1Image(
        np.zeros(SPATIAL_SHAPE, "f4"), from_matvec(4 * np.eye(3), (-70, -98, -50))
    )
    orientations = nib.orientations
    return ras.as_reoriented(
        orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RAS", codes)))
    )


def import_and_load(module, directory, codes="RAS", **task):
    grid = {"input": make_training_image(codes), "intensity": "min-max", "skull_stripped": True}
    return bids_xai.load_model(
        bids_xai.import_model(module, directory / "m", **grid, **task or BINARY_TASK)
    )


def build_small_network(output_count=2, *output_activations):
    torch.manual_seed(0)
    layers = [nn.Conv3d(1, 4, 3, 2), nn.BatchNorm3d(4), nn.ReLU(inplace=True), nn.MaxPool3d(2)]
    return nn.Sequential(
        *layers,
        nn.AdaptiveAvgPool3d(2),
        nn.Flatten(),
        nn.Linear(32, output_count),
        *output_activations,
    )


def make_noise_images(count=2):
    return torch.rand(count, 1, *SPATIAL_SHAPE, generator=torch.Generator().manual_seed(1))


class AttentionNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv3d(1, 16, 8, 8)
        self.head = nn.Linear(16, 2)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, images):
        tokens = self.encoder(self.embed(images).flatten(2).transpose(1, 2))
        return self.head(tokens.mean(dim=1)), tokens


NETWORKS = {
    "densenet": lambda: foreign_networks.DenseNet(8, growth_rate=4, block_depths=(2, 2)),
    "resnet": lambda: foreign_networks.ResNet((8, 16, 32, 64), stage_depth=1),
    "instance norm": foreign_networks.build_instance_norm_network,
    "squeeze and excite": foreign_networks.SqueezeExcitationNetwork,
    "attention": AttentionNetwork,
    "traced": lambda: torch.jit.trace(build_small_network().eval(), make_noise_images(1)),
    "parallel": lambda: nn.DataParallel(build_small_network()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=requires_torchscript if name == "traced" else ())
        for name in NETWORKS
    ],
)
def test_imported_model_matches_module_log_odds(name, tmp_path):
    torch.manual_seed(0)
    module = NETWORKS[name]()
    output = 0 if name == "attention" else None
    imported_model = import_and_load(module, tmp_path, **BINARY_TASK, output=output)
    with torch.no_grad():
        logits = module.eval()(make_noise_images())
        expected = -(logits if output is None else logits[0]).diff()
        assert torch.allclose(imported_model(make_noise_images()).diff(), expected, atol=1e-5)
    assert {path.suffix for path in (tmp_path / "m").iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize("codes", ["RAS", "LAS", "PIL", "SRA"])
def test_maps_match_module_for_every_axis_order(codes, tmp_path, caplog):
    module = build_small_network().eval()
    imported_model = import_and_load(module, tmp_path, codes)
    training_grid_image = make_training_image(codes)
    assert np.allclose(
        make_input_grid(read_card(tmp_path / "m").input).affine, make_training_image().affine
    )
    scan, reference = (
        nib.Nifti1Image(torch.rand(training_grid_image.shape).numpy(), training_grid_image.affine)
        for _ in "12"
    )
    actual_map = bids_xai.swap_test(imported_model, scan, reference, patch_size=4).image
    expected_map = bids_xai.swap_test(module, scan, reference, patch_size=4, target=0).image
    assert np.allclose(expected_map.affine, training_grid_image.affine) and not caplog.records
    np.testing.assert_allclose(
        actual_map.dataobj, nib.as_closest_canonical(expected_map).dataobj, atol=1e-6
    )

    images = torch.from_numpy(scan.get_fdata(dtype="f4"))[None, None]
    coarse = LayerGradCam(lambda x: -module(x).diff()[:, 0], module[2]).attribute(images)
    cam = (
        nn.functional.interpolate(coarse, training_grid_image.shape, mode="trilinear")[0, 0]
        .detach()
        .numpy()
    )
    ras = torch.from_numpy(nib.as_closest_canonical(scan).get_fdata(dtype="f4").copy())[None]
    actual = Explainer(imported_model, patch_size=4).explain("gradcam", ras, None, []).values
    expected = nib.as_closest_canonical(
        nib.Nifti1Image(cam, training_grid_image.affine)
    ).get_fdata()
    np.testing.assert_allclose(actual, expected, atol=1e-3 * abs(expected).max())


@torch.no_grad()
def test_import_supports_multiclass_binned_and_bounded_outputs(tmp_path):
    logits = build_small_network(3).eval()(make_noise_images())
    multiclass_model = import_and_load(
        build_small_network(3, nn.Softmax(1)),
        tmp_path / "a",
        classes=["CN", "MCI", "AD"],
        target="AD",
    )
    assert torch.allclose(
        multiclass_model(make_noise_images()).softmax(1), logits.softmax(1), atol=1e-6
    )
    assert read_card(tmp_path / "a/m").task.classes == ("CN", "MCI", "AD")
    age_task = {"quantity": "brain age", "unit": "years"}
    binned = import_and_load(
        build_small_network(3), tmp_path / "b", **age_task, bin_centres=[50, 60, 70]
    )
    assert torch.allclose(
        binned(make_noise_images())[:, 0], logits.softmax(1) @ torch.tensor([50.0, 60, 70])
    )
    bounded = build_small_network(1, nn.Sigmoid()).eval()
    assert torch.allclose(
        import_and_load(bounded, tmp_path / "c", **age_task)(make_noise_images()),
        bounded(make_noise_images()),
    )


class CovariateNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = build_small_network(1)

    def forward(self, images, covariates):
        return self.body(images) + covariates[:, :1] / 10 - covariates[:, 1:]


def test_covariates_are_passed_to_network(tmp_path):
    imported_model = import_and_load(
        CovariateNetwork(), tmp_path, classes=["CN", "AD"], target="AD", covariates=True
    )
    covariates = torch.tensor([[60.0, 0], [80, 1]])
    assert float(
        imported_model(make_noise_images(1).expand(2, -1, -1, -1, -1), covariates)[:, 1].diff()
    ) == pytest.approx(1)


class BranchingNetwork(nn.Sequential):
    def forward(self, images):
        return super().forward(images / 2 if images.max() > 1 else images)


class StochasticNetwork(nn.Sequential):
    def forward(self, images):
        return super().forward(images) + torch.rand(2)


@pytest.mark.parametrize(
    ("module", "task", "message"),
    [
        (build_small_network(40), BINARY_TASK, "40 outputs"),
        (build_small_network(), {"classes": ["AD", "CN"]}, "target="),
        (build_small_network(), {"quantity": "age"}, "unit="),
        (BranchingNetwork(*build_small_network()), BINARY_TASK, "without its code"),
        (StochasticNetwork(*build_small_network()), BINARY_TASK, "random numbers"),
        (nn.Sequential(nn.Flatten(), nn.Linear(5, 2)), BINARY_TASK, "Check input="),
    ],
)
def test_invalid_import_is_rejected_and_writes_no_files(module, task, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        import_and_load(module, tmp_path, **task)
    assert list(tmp_path.iterdir()) == []


def test_medial_temporal_preset_takes_revision_2_of_even(tmp_path):
    directory = bids_xai.import_model(
        build_small_network(), tmp_path / "m", input="mtl", intensity="even-2", **BINARY_TASK
    )
    spec = read_card(directory).input
    assert (make_input_grid(spec).shape, spec.intensity, spec.revision) == ((96, 64, 64), "even", 2)


def test_import_keeps_existing_directory_and_training_mode(tmp_path):
    import_and_load(module := build_small_network(), tmp_path)
    assert module.training
    with pytest.raises(CannotWriteError):
        import_and_load(module, tmp_path)


@pytest.mark.parametrize("operator", ["from_file.default", "save.default", "__class__.__call__"])
def test_disallowed_operator_is_rejected(operator, tmp_path):
    import_and_load(build_small_network(), tmp_path)
    graph = tmp_path / "m/graph.json"
    card = tmp_path / "m/model.json"
    graph.write_text(graph.read_text().replace("relu.default", operator))
    content = json.loads(card.read_text())
    content["checksums"]["graph.json"] = compute_file_digest(graph)
    card.write_text(json.dumps(content))
    with pytest.raises(BadDataError, match="not among those"):
        bids_xai.load_model(tmp_path / "m")


@torch.no_grad()
def test_weight_randomisation_supports_plain_and_imported_networks(tmp_path):
    for module in (build_small_network().eval(), import_and_load(build_small_network(), tmp_path)):
        before = module(make_noise_images())
        untrained = make_randomised_copy(module, seed=0)
        pairs = zip(module.parameters(), untrained.parameters(), strict=True)
        assert [
            original.equal(randomised) for original, randomised in pairs if original.ndim > 1
        ] == [False, False]
        assert module(make_noise_images()).equal(before) and not untrained(
            make_noise_images()
        ).allclose(before)


@pytest.mark.parametrize(
    ("name", "shape", "origin"),
    [
        ("t1-linear", (169, 208, 179), (-84, -119, -78)),
        ("fsl-2mm", (91, 109, 91), (-90, -126, -72)),
    ],
)
def test_input_preset_has_expected_grid(name, shape, origin, tmp_path):
    directory = bids_xai.import_model(
        build_small_network(), tmp_path / "m", input=name, intensity="mean", **BINARY_TASK
    )
    grid = make_input_grid(read_card(directory).input)
    assert (grid.shape, tuple(grid.affine[:3, 3])) == (shape, origin)
