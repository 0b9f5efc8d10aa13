"""The explainers that each kind of model gets without --explainer."""

from dataclasses import replace
from pathlib import Path

import pytest

from bids_xai.models.qiu2022 import QIU2022
from bids_xai.models.spec import NetworkSpec
from bids_xai.settings import Settings
from bids_xai.workflows.planning.explainers import choose_explainers

SETTINGS = Settings(bids_dir=Path("bids"), output_dir=Path("out"), analysis_level="participant")
FINE_TUNED_CARD = replace(QIU2022.card, published=None, tuned_from="qiu2022")
TRAINED_CARD = replace(
    QIU2022.card, published=None, network=NetworkSpec("alexnet-2dc", (1, 100, 100, 100))
)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (QIU2022.card, ("swap", "refined-swap")),
        (replace(QIU2022.card, name="renamed"), ("swap", "refined-swap")),
        (TRAINED_CARD, ("swap", "refined-swap")),
        (FINE_TUNED_CARD, ("swap",)),
    ],
)
def test_default_explainers_follow_card(card, expected):
    assert choose_explainers(card, SETTINGS) == expected


def test_requested_explainers_replace_defaults():
    assert choose_explainers(QIU2022.card, replace(SETTINGS, explainer=("swap",))) == ("swap",)
