"""The `Pipeline` protocol that each modality implements, and its result types."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import pandas as pd
from nibabel import Nifti1Image

from bids_xai.core.finding import Finding
from bids_xai.core.input_spec import GradientTable, InputSpec, Preprocessing
from bids_xai.preprocess.precomputed import PrecomputedAlignment
from bids_xai.space.transforms import Affine


@dataclass(frozen=True)
class Alignment:
    """The brain mask and template affine of a scan, shared by all of its network inputs."""

    mask: Nifti1Image
    """On the scan's native grid, in its stored axis order."""
    transform: Affine


@dataclass(frozen=True)
class QcResult:
    """The outcome of the quality checks of one scan.

    Examples:
        ```py
        check = bids_xai.preprocess_scan("sub-01_T1w.nii.gz", allow_failure=True).check
        print(check.passed, check.reason)
        ```
    """

    passed: bool
    reason: str
    """A one-sentence message. On failure it states the problem and what to check."""
    measures: dict[str, float]
    """The measured values, by name."""
    findings: tuple[Finding, ...] = ()
    """Findings of the image check, which runs only if the registration check passes."""


@dataclass(frozen=True)
class Inspection:
    """The QC result of a scan, and the images for visual QC."""

    qc_result: QcResult
    anatomy: Nifti1Image
    """The whole skull-stripped brain (for DWI, at b=0) in template space at 2 mm, in [0, 1]."""
    head: Nifti1Image
    """The scan as one 3D volume (for DWI, the mean b=0)."""
    motion: pd.DataFrame | None = None
    """Motion parameters, one row per volume of a series."""


@dataclass(frozen=True)
class Channels:
    """Provenance of the channels of a diffusion input."""

    acquired_gradients: GradientTable
    rotated_gradients: GradientTable
    """Along the world axes of the input."""
    b0_volumes: list[int]
    unused_volumes: list[int]
    motion_corrected: bool


@dataclass(frozen=True)
class NetworkInput:
    image: Nifti1Image
    """(X, Y, Z), or (X, Y, Z, channels)."""
    channels: Channels | None = None


@dataclass(frozen=True)
class TensorMaps:
    """The maps of a diffusion tensor fit, on the scan's grid. They are zero outside the brain."""

    images: dict[str, Nifti1Image]
    """The fractional anisotropy "fa", and the mean diffusivity "md" in µm²/ms."""
    max_bval: float
    direction_count: int


class Pipeline(Protocol):
    """The preprocessing of one raw scan. Each stage is computed lazily.

    An unreadable file raises BadDataError. A readable image with invalid content fails QC.
    """

    is_repaired: bool
    """Whether the image was corrected on loading, e.g. by clearing its background."""

    def __init__(
        self,
        files: Sequence[Path],
        preprocessing: Preprocessing,
        *,
        device: str,
        scratch: Path,
        precomputed: PrecomputedAlignment | None = None,
    ) -> None: ...

    @property
    def alignment(self) -> Alignment: ...

    def reuse_alignment(self, alignment: Alignment) -> bool:
        """Use a previous run's `alignment` if it is valid, and return whether it was used."""

    def inspect_scan(self) -> Inspection:
        """Run the quality checks and return their result with the QC images."""

    def build_network_input(self, spec: InputSpec) -> NetworkInput:
        """Return the image on the grid and with the intensity scaling that `spec` defines."""


@runtime_checkable
class SeriesPipeline(Pipeline, Protocol):
    """The `Pipeline` of a modality that is a series."""

    def fit_tensor(self) -> TensorMaps | None:
        """Return FA and MD, or None if the series does not determine a diffusion tensor."""
