"""The registry of the published models that bids_xai can run."""

from pathlib import Path

from bids_xai.models.public_files import HEALTHY_REFERENCES, HIPPODEEP_WEIGHTS
from bids_xai.models.publication import Published
from bids_xai.models.qiu2022 import QIU2022
from bids_xai.settings import NO_MODEL

PUBLISHED = {model.card.name: model for model in (QIU2022,)}
PUBLIC_FILES = (
    *(model.files for model in PUBLISHED.values()),
    HEALTHY_REFERENCES,
    HIPPODEEP_WEIGHTS,
)
"""The files that `--fetch` downloads."""


def find_published(name: str | None) -> Published | None:
    """Return the entry for the `published` field of a card or a record; None for other models."""
    return PUBLISHED.get(name or "")


def parse_model_source(text: str) -> Path | str:
    """Parse --model's `text` as a published model's name, "none", or otherwise a directory.

    >>> parse_model_source("Qiu2022"), parse_model_source("./qiu2022").name
    ('qiu2022', 'qiu2022')
    """
    if text.lower() in (*PUBLISHED, NO_MODEL):
        return text.lower()
    return Path(text).expanduser().resolve()
