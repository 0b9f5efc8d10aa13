"""The result type of the image check."""

from dataclasses import dataclass

from bids_xai.core.finding import Finding


@dataclass(frozen=True)
class ImageCheck:
    """The measures of one scan and its findings, most severe first. It passes if there are none."""

    measures: dict[str, float]
    findings: tuple[Finding, ...]
