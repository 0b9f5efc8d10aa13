"""The description of a published model. Each model's module defines one `Published`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bids_xai.models.card import ModelCard
from bids_xai.models.public_files import PublicFiles

if TYPE_CHECKING:
    from bids_xai.models.network import Network


@dataclass(frozen=True)
class Distribution:
    """The scores of one diagnostic group."""

    group: str
    scans: int
    centiles: tuple[float, float, float, float, float]
    """The 5th, 25th, 50th, 75th and 95th."""


@dataclass(frozen=True, kw_only=True)
class Published:
    """A published model's metadata.

    The AUCs and distributions are those that the authors reported, with their own preprocessing.
    """

    card: ModelCard
    files: PublicFiles
    load_folds: Callable[[Path], "Sequence[Network]"]
    """Loads the network of each fold from the directory of `files`."""
    citation: str
    trained_on: str
    is_trained_on_mp2rage: bool
    """If not, the score of an MP2RAGE scan is flagged."""
    score_title: str
    """The heading of its score in the participant report."""
    meaning: str
    """The interpretation of a high score, and its limits."""
    log_odds_slope: float
    log_odds_intercept: float
    """log_odds = slope * score + intercept, with the classes weighted equally."""
    aucs: dict[str, float]
    """By test cohort. None of these cohorts was used for training."""
    distributions: tuple[Distribution, ...]
    healthy_evidence: float
    """The log-odds that a healthy brain's strongest region rarely exceeds, with 20 mm patches.

    Measured with bids_xai, not by the authors.
    """
    healthy_region_evidence: float
    """The same limit for a swap of a full atlas region."""
    quality_scans: int
    """The default of --quality-scans."""

    def convert_to_score(self, log_odds: float) -> float:
        """Return the score on the authors' scale that corresponds to `log_odds`."""
        return (log_odds - self.log_odds_intercept) / self.log_odds_slope

    def get_healthy_limit(self, patch_mm: float, *, by_region: bool = False) -> float:
        """Return the healthy limit for patches of `patch_mm`, or for whole regions."""
        if by_region:
            return self.healthy_region_evidence
        return round(self.healthy_evidence * (patch_mm / 20) ** 2, 4)

    def load_networks(self) -> "Sequence[Network]":
        """Return the network of each fold, after downloading any missing files."""
        return self.load_folds(self.files.fetch_files())
