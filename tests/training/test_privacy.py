"""The images stored in a model directory must not reveal cohort membership."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy import ndimage
from sklearn.metrics import roc_auc_score
from toy_cohort import get_split_mask, make_split, make_toy_cohort

from bids_xai.core.input_spec import InputSpec
from bids_xai.models.card import ModelCard
from bids_xai.models.network import Network
from bids_xai.models.spec import NetworkSpec
from bids_xai.models.storage import save_model
from bids_xai.training.cohort import Cohort
from bids_xai.training.fit import fit_fold
from bids_xai.training.recipes import DEFAULT

SPEC_2DC = NetworkSpec("alexnet-2dc", (1, 20, 64, 64), width=0.25)
SHAPE = SPEC_2DC.input_shape
TEMPLATE = 1 + ndimage.gaussian_filter(np.random.default_rng(9).normal(size=SHAPE[1:]), 2)
TEMPLATE = TEMPLATE.astype(np.float32)
SELECTED_SHAPE = Network(SPEC_2DC).select_input(torch.zeros(1, *SHAPE)).shape[1:]


def make_cohort(participant_count, seed):
    table, images = make_toy_cohort(participant_count, shape=SHAPE, seed=seed)
    return table, images + TEMPLATE - 1


def train_network(table, images, directory):
    scans = Cohort(table, images.__getitem__, scratch=directory, template=TEMPLATE)
    recipe = replace(DEFAULT, epochs=4)
    checkpoint = directory / "checkpoint.safetensors"
    return fit_fold(
        SPEC_2DC, scans, make_split(table), recipe, seed=0, device="cpu", checkpoint=checkpoint
    )


def compute_best_attack_auc(stored, members, non_members):
    """Return the best membership AUC from any stored image, its inverse or a difference of two.

    Each high-pass-filtered scan, and its square, is correlated with the image. The attacker knows
    the population mean, and also tries each image with that mean subtracted.
    """
    stored = [*stored, *(1 / image for image in stored if image.min() > 0)]
    stored += [a / a.std() - b / b.std() for a, b in combinations(stored, 2)]
    scans = (
        Network(SPEC_2DC)
        .select_input(torch.from_numpy(np.concatenate([members, non_members])))
        .numpy()
    )
    population = Network(SPEC_2DC).select_input(torch.from_numpy(TEMPLATE)[None, None])[0].numpy()
    stored += [image - population for image in stored]
    residuals = scans - population
    is_member = np.arange(len(scans)) < len(members)

    def apply_high_pass(image):
        return (image - ndimage.gaussian_filter(image, (0, 2, 2))).ravel()

    features = [
        np.stack([apply_high_pass(residual) for residual in residuals**power]) for power in (1, 2)
    ]
    aucs = [
        roc_auc_score(is_member, feature_matrix @ apply_high_pass(image))
        for feature_matrix in features
        for image in stored
    ]
    return max(max(aucs), 1 - min(aucs))


def load_stored_images(directory):
    tensors = (
        tensor for path in directory.glob("*.safetensors") for tensor in load_file(path).values()
    )
    return [tensor for tensor in tensors if tensor.shape[-2:] == SELECTED_SHAPE[-2:]]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    table, images = make_cohort(400, seed=0)
    fitted = train_network(table, images, tmp_path_factory.mktemp("fit"))
    members = images[get_split_mask(table, make_split(table), "train") & (table.label == 0)]
    non_member_table, non_members = make_cohort(800, seed=1)
    return fitted.network, members, non_members[non_member_table.label == 0]


def test_stored_images_do_not_reveal_membership(study, tmp_path):
    network, members, non_members = study
    spec = InputSpec("cube", 1.0)
    card = ModelCard(
        name="m", modality="T1w", network=SPEC_2DC, folds=1, preprocessing=None, input=spec
    )
    save_model(tmp_path / "model", card, [network])
    stored = load_stored_images(tmp_path / "model")
    assert len(stored) == 2 and compute_best_attack_auc(stored, members, non_members) <= 0.6


@pytest.mark.parametrize("summary", [np.mean, np.std])
def test_attack_succeeds_on_cohort_mean_or_sd_image(study, summary):
    network, members, non_members = study
    image = network.select_input(torch.from_numpy(summary(members, axis=0))[None])[0].numpy()
    assert compute_best_attack_auc([image], members, non_members) > 0.9


def test_stored_images_are_identical_across_cohorts(study, tmp_path):
    other = train_network(*make_cohort(40, seed=2), tmp_path).network
    for name in ("input_offset", "input_scale"):
        assert torch.equal(other.get_buffer(name), study[0].get_buffer(name))
