"""The parameters of a network's shape. Imports no torch, so the CLI can list the choices."""

from dataclasses import dataclass

SLICE_AXES = {"sagittal": 0, "coronal": 1, "axial": 2}
"""The RAS axis that is normal to each plane."""

IMPORTED = "imported"
"""The architecture name of every imported network."""

WITHOUT_RELU = ("qiu2022",)
"""Architectures to which the guided gradient methods do not apply."""


@dataclass(frozen=True)
class NetworkSpec:
    architecture: str
    input_shape: tuple[int, ...] = (1, 100, 100, 100)
    """(C, X, Y, Z)"""
    slice_plane: str = "sagittal"
    slice_step: int = 5
    width: float = 1.0
    """A factor on the number of filters and hidden units."""
    linear_head: bool = False
    """Whether one linear layer replaces the dense layers, as in a fine-tuned network."""
    output_count: int = 2
    """A logit for each class, or 1 for a quantity."""

    @property
    def score_count(self) -> int:
        """The number of independent outputs: each logit but the first, less the first."""
        return max(self.output_count - 1, 1)

    @property
    def slice_axis(self) -> int | None:
        """The image axis that a 2D+C network turns into channels; None for a 3D network."""
        return SLICE_AXES[self.slice_plane] if self.architecture.endswith("-2dc") else None

    @property
    def slices(self) -> slice:
        """The input slices along `slice_axis`: the central one of every `slice_step` slices."""
        return slice(self.slice_step // 2, None, self.slice_step)
