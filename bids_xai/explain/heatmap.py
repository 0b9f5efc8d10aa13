"""The result types of all explainers: `Trials` and `Heatmap`."""

from dataclasses import dataclass, field
from os import PathLike

import numpy as np
import torch
from nibabel import Nifti1Image
from torch import Tensor

from bids_xai.errors import UsageError
from bids_xai.explain.methods import QUANTITY, SCALES
from bids_xai.explain.partition import Partition, Regions
from bids_xai.explain.patches import Blocks


@dataclass(frozen=True)
class Trials:
    """The log-odds of each background, before and after each patch was replaced."""

    patches: Partition
    before: Tensor
    """(references,)"""
    after: Tensor
    """(references, patches along X, Y, Z), or (references, regions)"""
    in_field_of_view: Tensor
    """False for each patch that has no voxel in the network's field of view."""
    removes: bool
    """True if a trial removes the patch from the explained scan; False if it inserts it."""

    def compute_effects(self, scale: str) -> Tensor:
        """Return the evidence of each patch against each reference, in the unit `scale`."""
        if scale not in (*SCALES, QUANTITY):
            raise UsageError(f"The scale is one of {', '.join(SCALES)}, {QUANTITY}; got {scale!r}.")
        before = self.before.double().view(-1, *[1] * self.in_field_of_view.ndim)
        after = self.after.double()
        if scale == "probability":
            # sigmoid(after) - sigmoid(before), in a form without cancellation near 1.
            delta = after.sigmoid() * (-before).sigmoid() - before.sigmoid() * (-after).sigmoid()
        else:
            delta = after - before
        return -delta if self.removes else delta


@dataclass(frozen=True)
class Heatmap:
    """Evidence at each voxel: positive for the target class. Maps are (X, Y, Z), on the CPU.

    Examples:
        >>> values = torch.zeros(4, 4, 4)
        >>> values[1, 2, 3] = -0.5
        >>> heatmap = Heatmap(values, seen=torch.ones(4, 4, 4, dtype=torch.bool), affine=np.eye(4))
        >>> heatmap.peak, heatmap.image.shape
        ((1, 2, 3), (4, 4, 4))
    """

    values: Tensor
    """Where patches overlap, the mean of those that cover the voxel."""
    seen: Tensor
    """False outside the network's field of view, where a value of 0 carries no information."""
    note: str = ""
    """What this map cannot resolve."""
    scale: str = "arbitrary"
    """The unit of `values`: "probability", "log-odds", "quantity" or "arbitrary"."""
    standard_error: Tensor | None = None
    """The standard error of `values` over references; None with fewer than two."""
    log_odds: Tensor | None = None
    """A patch test's map in log-odds, which stays informative when the probability saturates."""
    trials: Trials | None = field(default=None, repr=False)
    affine: np.ndarray | None = field(default=None, repr=False)
    """The voxel-to-millimetre affine, if the input was an image or a file."""

    @property
    def image(self) -> Nifti1Image:
        """`values` as an image."""
        return self.to_image()

    def to_image(self, name: str = "values") -> Nifti1Image:
        """Return one volume of this map as an image.

        Args:
            name: "values", "seen", "standard_error" or "log_odds".

        Returns:
            The volume, with `affine`.

        Raises:
            UsageError: If a tensor without an affine was explained, or that volume is None.
        """
        if self.affine is None:
            raise UsageError("This map is of a tensor, which has no affine. Explain an image.")
        if not isinstance(volume := getattr(self, name, None), Tensor):
            raise UsageError(f"This map has no volume {name!r}.")
        return Nifti1Image(volume.numpy().astype(np.uint8 if name == "seen" else "f4"), self.affine)

    def to_filename(self, path: str | PathLike[str]) -> None:
        """Save `values` as a NIfTI file at `path`."""
        self.image.to_filename(path)

    @classmethod
    def from_trials(cls, trials: Trials, *, scale: str, note: str) -> "Heatmap":
        """Return the mean of `trials` over references, in the unit `scale`, with `note`."""
        patches = trials.patches
        effects = trials.compute_effects(scale)
        return cls(
            values=patches.to_voxel_map(effects.mean(dim=0)),
            seen=patches.to_voxel_map(trials.in_field_of_view) > 0,
            note=note,
            scale=scale,
            standard_error=_compute_standard_error(patches, effects) if len(effects) > 1 else None,
            log_odds=None
            if scale == QUANTITY
            else patches.to_voxel_map(trials.compute_effects("log-odds").mean(dim=0)),
            trials=trials,
        )

    @property
    def regions(self) -> Regions | None:
        """The regions that were swapped, or None for other methods."""
        partition = self.trials and self.trials.patches
        return partition if isinstance(partition, Regions) else None

    @property
    def peak(self) -> tuple[int, ...]:
        """The voxel with the largest absolute value; for a plateau, its central voxel.

        `argmax` would give a corner of the patch.
        """
        magnitude = self.values.abs()
        is_peak = self.values == self.values.flatten()[magnitude.argmax()]
        return find_central_voxel(is_peak.nonzero())

    def to_blocks(self) -> Blocks:
        """Return `values` in compact form, with one value for each constant cell."""
        if self.trials is None:
            return Blocks.from_voxels(self.values)
        return self.trials.patches.to_blocks(self.trials.compute_effects(self.scale).mean(dim=0))


def find_central_voxel(voxels: Tensor) -> tuple[int, ...]:
    """Return the row of `voxels` (N, 3) that is nearest to their mean."""
    offsets = voxels - voxels.double().mean(dim=0)
    return tuple(voxels[offsets.square().sum(dim=1).argmin()].tolist())


def _compute_standard_error(patches: Partition, effects: Tensor) -> Tensor:
    if isinstance(patches, Regions):
        return patches.to_voxel_map(effects.std(dim=0) / len(effects) ** 0.5)
    # Overlapping patches are averaged first: their errors are not independent.
    maps = [patches.to_blocks(effect) for effect in effects]
    standard_deviation = torch.stack([blocks.values for blocks in maps]).double().std(dim=0)
    return Blocks((standard_deviation / len(maps) ** 0.5).float(), maps[0].lengths).to_voxel_map()
