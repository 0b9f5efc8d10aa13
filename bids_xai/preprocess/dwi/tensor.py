"""Fractional anisotropy (FA) and mean diffusivity (MD), from DIPY's diffusion tensor model.

Ordinary least squares is used because it is eight times as fast as DIPY's weighted fit.
"""

import numpy as np

from bids_xai.core.input_spec import GradientTable
from bids_xai.preprocess.dwi.protocol import HIGH_B, find_shells
from bids_xai.preprocess.interface import TensorMaps
from bids_xai.space.grid import Grid

MAX_CONDITION_NUMBER = 20
"""Of the directions' quadratic terms. Above it, noise dominates some element of the tensor."""
MD_SCALE = 1000
"""Converts mm²/s to µm²/ms."""


def select_tensor_channels(gradients: GradientTable) -> np.ndarray | None:
    """Return a mask of the channels to fit, or None if `gradients` do not determine a tensor.

    The signal departs from the tensor model above `HIGH_B`. Higher shells are added, lowest first,
    only until the directions determine the tensor.
    """
    bvals = np.array(gradients["bvals"])
    directions = np.array(gradients["bvecs"])
    rows, columns = np.triu_indices(3)
    for max_bval in [HIGH_B, *sorted(bvals[shell].max() for shell in find_shells(bvals))]:
        is_selected = bvals <= max(max_bval, HIGH_B)
        weighted = directions[is_selected & (bvals > 0)]
        terms = weighted[:, rows] * weighted[:, columns]
        if len(terms) >= len(rows) and np.linalg.cond(terms) <= MAX_CONDITION_NUMBER:
            return is_selected
    return None


def fit_tensor(channels: np.ndarray, gradients: GradientTable, grid: Grid) -> TensorMaps | None:
    """Fit a tensor to each voxel by ordinary least squares on the log signal.

    Args:
        channels: (X, Y, Z, channels), with b=0 first. They are zero outside the brain.
        gradients: The b-value and direction of each channel.
        grid: The grid of `channels`.

    Returns:
        The maps, or None if `gradients` do not determine a tensor or the brain is empty.
    """
    from dipy.core.gradients import gradient_table  # noqa: PLC0415 (T1w runs need no DIPY)
    from dipy.reconst.dti import TensorModel  # noqa: PLC0415

    is_selected = select_tensor_channels(gradients)
    mask = channels[..., 0] > 0
    if is_selected is None or not mask.any():
        return None
    bvals, bvecs = (np.array(gradients[key])[is_selected] for key in ("bvals", "bvecs"))
    model = TensorModel(gradient_table(bvals, bvecs=bvecs), fit_method="OLS")
    fit = model.fit(channels[mask][:, is_selected])
    maps = np.zeros((2, *grid.shape), np.float32)
    maps[:, mask] = fit.fa, MD_SCALE * fit.md
    return TensorMaps(
        {"fa": grid.make_image(maps[0]), "md": grid.make_image(maps[1])},
        max_bval=float(bvals.max()),
        direction_count=len(bvals) - 1,
    )
