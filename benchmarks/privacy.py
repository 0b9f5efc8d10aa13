"""What a model's directory reveals of its training participants, after `bids_xai BIDS OUT group`.

    python benchmarks/privacy.py OUT [--exported DIRECTORY]

The attacker holds a participant's scan and label, and knows the population's mean. Each figure is
the AUC for telling a fold's training participants from its test participants, averaged over folds.
0.5 is no leak. The attacks on the weights are those that `bids_xai --export-model` runs.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from timing import print_table

from bids_xai.evaluation.membership import apply_high_pass, compute_attack_auc
from bids_xai.models.card import read_card
from bids_xai.models.network import Network
from bids_xai.models.predictor import Predictor
from bids_xai.training.cohort import Cohort
from bids_xai.workflows.cohort.training_cohort import find_training_cohort
from bids_xai.workflows.export import audit_networks


def score_stored_images(network: Network, cohort: Cohort) -> dict[str, np.ndarray]:
    """Correlate each scan's fine detail with that of the stored offset and scale images."""

    def read_voxels(index: int) -> torch.Tensor:
        return network.select_input(torch.from_numpy(cohort.read_image(index))[None])[0]

    mean = sum(map(read_voxels, range(len(cohort)))) / len(cohort)
    offset_detail = apply_high_pass(network.input_offset)
    scale_detail = apply_high_pass(1 / network.input_scale)
    offset_scores = []
    scale_scores = []
    for index in range(len(cohort)):
        deviation = read_voxels(index) - mean
        offset_scores.append(np.sum(apply_high_pass(deviation) * offset_detail))
        scale_scores.append(np.sum(apply_high_pass(deviation**2) * scale_detail))
    return {"stored offset": np.array(offset_scores), "stored scale": np.array(scale_scores)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--model", default="alexnet2dc")
    parser.add_argument("--exported", type=Path, help="attack this exported copy of the model")
    arguments = parser.parse_args()
    model_directory = arguments.output_dir / "models" / arguments.model
    training = find_training_cohort(model_directory, read_card(model_directory))
    predictor = Predictor.open(arguments.exported or model_directory)
    card = predictor.card
    with tempfile.TemporaryDirectory() as scratch_directory:
        cohort = training.load_images(card, Path(scratch_directory))
        audit = audit_networks(card, predictor.networks, cohort, training.splits)
        attacks = audit.attacks
        accuracy = audit.accuracy
        tables = [
            cohort.table.assign(**score_stored_images(network, cohort)).merge(split)
            for network, (_, split) in zip(
                predictor.networks, training.splits.groupby("fold"), strict=True
            )
            if isinstance(network, Network) and cohort.template is not None
        ]
    for name in ("stored offset", "stored scale") if tables else ():
        attacks[name] = compute_attack_auc(pd.concat(tables), name)
    rows = [(f"Attack: {name}", attack.auc) for name, attack in attacks.items()]
    print_table(["Measurement", "AUC"], [*rows, ("Test participants' labels", accuracy.auc)])


if __name__ == "__main__":
    main()
