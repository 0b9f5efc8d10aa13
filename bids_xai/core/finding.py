"""An artefact or anomaly that quality control (QC) detected in an image."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One finding of the image check. `centre_mm` and `radius_mm` are None unless it is localised.

    Examples:
        ```py
        for finding in analysis.check.findings:
            print(finding.kind, finding.reason)
        ```
    """

    kind: str
    """One of "header", "field of view", "thick slices", "blur", "saturation", "lost slices",
    "motion", "ghosting", "noise", "bright lesion", "cavity", "mass", "signal loss" and
    "enhancement"."""
    reason: str
    """One sentence that states the problem, the measured value, its limit and the remedy."""
    centre_mm: tuple[float, float, float] | None = None
    """In template coordinates."""
    radius_mm: float | None = None
