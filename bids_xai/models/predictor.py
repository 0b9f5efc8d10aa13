"""A loaded model: the common interface of trained, published and imported models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

from torch import Tensor

from bids_xai.core.input_spec import InputSpec
from bids_xai.core.task import Task
from bids_xai.models.card import ModelCard, read_card
from bids_xai.models.network import Ensemble
from bids_xai.models.published import PUBLISHED
from bids_xai.models.storage import AnyNetwork, load_networks


def open_card(model: str | PathLike[str]) -> ModelCard:
    """Return the card of `model`, which is a published model's name or a model directory."""
    if isinstance(model, str) and model in PUBLISHED:
        return PUBLISHED[model].card
    return read_card(Path(model))


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model's card and the network of each fold."""

    card: ModelCard
    networks: list[AnyNetwork]

    @classmethod
    def load(cls, model_directory: Path | None, card: ModelCard, *, device: str = "cpu") -> Self:
        """Load the networks that `card` describes.

        Args:
            model_directory: None for a published model, whose missing files are downloaded.
            card: The model's card.
            device: The torch device to move the networks to.

        Returns:
            The loaded model.
        """
        networks: Sequence[AnyNetwork]
        if model_directory is None:
            networks = PUBLISHED[card.published or card.name].load_networks()
        else:
            networks = load_networks(model_directory, card)
        for network in networks:
            network.target_index = card.task.target_index if card.task.classes else None
        return cls(card, [network.to(device) for network in networks])

    @classmethod
    def open(cls, model: str | PathLike[str]) -> Self:
        """Load `model`, which is a published model's name or a model directory, on the CPU."""
        card = open_card(model)
        return cls.load(Path(model) if card.has_directory else None, card)

    @property
    def input(self) -> InputSpec:
        return self.card.input

    @property
    def task(self) -> Task:
        return self.card.task

    def get_module(self, fold: int | None = None) -> AnyNetwork | Ensemble:
        """Return the network of `fold` (1-based), or by default the ensemble of all folds."""
        return self._ensemble if fold is None else self.networks[fold - 1]

    def scale_image(self, image: Tensor, fold: int | None = None) -> Tensor:
        """Return `image` (C, X, Y, Z) scaled for `get_module(fold)`.

        Only the q-space network changes the values.
        """
        return self.get_module(fold).scale_scans(image[None])[0]

    @cached_property
    def _ensemble(self) -> AnyNetwork | Ensemble:
        return self.networks[0] if len(self.networks) == 1 else Ensemble(self.networks).eval()
