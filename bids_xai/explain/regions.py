"""A heatmap as a table: the evidence in each atlas region, or around each peak."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from nibabel.affines import apply_affine, voxel_sizes
from scipy.special import stdtrit
from torch import Tensor

from bids_xai.errors import UsageError
from bids_xai.explain.headline import NEGLIGIBLE_FRACTION, NEGLIGIBLE_LOG_ODDS
from bids_xai.explain.heatmap import Heatmap, Trials, find_central_voxel
from bids_xai.explain.methods import QUANTITY
from bids_xai.explain.patches import Patches
from bids_xai.explain.refined_swap import RefinedTrials

PEAK_COLUMNS = ("peak_evidence", "peak_x", "peak_y", "peak_z")
COLUMNS = (
    *("label", "name", "side", "coverage", "evidence", "standard_error"),
    *("log_odds", "log_odds_standard_error", "share", "clear"),
    *PEAK_COLUMNS,
    *("total_log_odds", "z_score", "explained_fraction"),
)
MEASURED_COLUMNS = ("label", "voxels", "evidence", "share", *PEAK_COLUMNS)
MAX_PEAK_COUNT = 10
PEAK_BOX_MM = 20


def build_region_table(
    heatmap: Heatmap,
    affine: np.ndarray,
    *,
    atlas_on_grid: np.ndarray | None,
    regions: pd.DataFrame | None,
    negligible_log_odds: float = NEGLIGIBLE_LOG_ODDS,
) -> pd.DataFrame:
    """Summarise a heatmap by atlas region, or by peak if there is no atlas.

    Args:
        heatmap: The map to summarise.
        affine: Its voxel-to-millimetre affine.
        atlas_on_grid: The atlas labels on the heatmap's grid, or None.
        regions: The columns label, name, side and volume_mm3 for each region, or None.
        negligible_log_odds: Evidence below this is not marked as clear.

    Returns:
        A table with `COLUMNS`, in descending order of `explained_fraction`: the fraction of the
            map's sum of squares that the region's mean explains. A map of whole regions has NaN
            there, and is sorted by the magnitude of `evidence`. Regions outside the field of view
            are last, with NaN. `z_score` is NaN: see `rank_by_z_score`.
    """
    if atlas_on_grid is None or regions is None:
        labels = _label_peak_boxes(heatmap, affine)
        table = pd.DataFrame({"label": np.arange(1, int(labels.max()) + 1)})
    elif atlas_on_grid.shape != heatmap.values.shape:
        raise UsageError(
            f"The atlas must be on the heatmap's grid, {tuple(heatmap.values.shape)}; "
            f"got {atlas_on_grid.shape}."
        )
    else:
        labels = torch.from_numpy(atlas_on_grid.astype(np.int64))
        table = regions
    labels = labels * heatmap.seen
    measured = pd.DataFrame(
        _measure_regions(heatmap, labels, affine), columns=MEASURED_COLUMNS, dtype=float
    )
    measured = measured.astype({"label": int})
    if heatmap.trials is not None:
        measured = measured.join(
            _aggregate_over_references(heatmap.trials, heatmap.scale, labels), "label"
        )
    table = table.merge(measured, on="label", how="left")
    if "volume_mm3" in table:
        covered_volume_mm3 = table["voxels"].fillna(0) * abs(np.linalg.det(affine[:3, :3]))
        table["coverage"] = (covered_volume_mm3 / table["volume_mm3"]).clip(upper=1)
    # Rank by the sum of squares that the region's mean explains. The mean would favour the
    # smallest region in a high-evidence patch, and the sum the largest region of the brain.
    table["fit"] = table["voxels"] * table["evidence"] ** 2
    if heatmap.regions:  # Each value is already the evidence of the entire region.
        table["fit"] = table["evidence"].abs()
        table["share"] = table["fit"] / (table["fit"].sum() or np.nan)
    else:
        sum_of_squares = np.square(heatmap.values.numpy()).sum(dtype=float)
        table["explained_fraction"] = table["fit"] / (sum_of_squares or np.nan)
    table = table.sort_values("fit", ascending=False, kind="stable", ignore_index=True)
    if heatmap.trials is not None:
        table["total_log_odds"] = table["log_odds"] * _count_patches(
            table["voxels"], heatmap.trials
        )
    table["clear"] = _is_clear(table, heatmap, negligible_log_odds)
    if heatmap.scale == QUANTITY:
        table[["log_odds", "log_odds_standard_error", "total_log_odds"]] = np.nan
    return table.reindex(columns=COLUMNS)


def _measure_regions(
    heatmap: Heatmap, labels: Tensor, affine: np.ndarray
) -> Iterator[dict[str, float]]:
    """Yield the values of `MEASURED_COLUMNS` for each nonzero label in `labels`."""
    labelled_indices = labels.flatten().nonzero()[:, 0]
    sorted_labels, order = labels.flatten()[labelled_indices].sort(stable=True)
    present_labels, counts = sorted_labels.unique_consecutive(return_counts=True)
    values = heatmap.values.flatten()
    total_magnitude = float(np.abs(values.numpy()).sum(dtype=float))
    for label, voxel_indices in zip(
        present_labels.tolist(), labelled_indices[order].split(counts.tolist()), strict=False
    ):
        region_values = values[voxel_indices].double()
        peak_value = region_values.max() if region_values.mean() >= 0 else region_values.min()
        plateau = np.stack(
            np.unravel_index(voxel_indices[region_values == peak_value].numpy(), labels.shape),
            axis=1,
        )
        x, y, z = apply_affine(affine, find_central_voxel(torch.from_numpy(plateau)))
        yield {
            "label": label,
            "voxels": len(voxel_indices),
            "evidence": float(region_values.mean()),
            "share": float(region_values.abs().sum() / total_magnitude),
            "peak_evidence": float(peak_value),
            **{"peak_x": x, "peak_y": y, "peak_z": z},
        }


def _aggregate_over_references(trials: Trials, scale: str, labels: Tensor) -> pd.DataFrame:
    """Return each label's mean log-odds and standard errors over references.

    A region is averaged for each reference first, because its voxels' errors are correlated.
    """
    patches = trials.patches
    cell_indices = patches.get_cell_indices()
    cell_count = len(patches.compute_cell_values(trials.in_field_of_view))
    # Store only the (region, cell) pairs that occur.
    is_labelled = labels > 0
    pairs, voxel_counts = np.unique(
        (labels[is_labelled] * cell_count + cell_indices[is_labelled]).numpy(), return_counts=True
    )
    pair_labels, pair_cell_indices = np.divmod(pairs, cell_count)

    def compute_region_means(scale: str) -> pd.DataFrame:
        maps = [
            patches.compute_cell_values(effects)[pair_cell_indices]
            for effects in trials.compute_effects(scale)
        ]
        sums = pd.DataFrame(np.transpose(maps) * voxel_counts[:, None]).groupby(pair_labels).sum()
        return sums.div(pd.Series(voxel_counts).groupby(pair_labels).sum(), axis=0)

    log_odds = compute_region_means("log-odds")
    return pd.DataFrame(
        {
            "standard_error": compute_region_means(scale).sem(axis=1),
            "log_odds": log_odds.mean(axis=1),
            "log_odds_standard_error": log_odds.sem(axis=1),
        }
    )


def _count_patches(voxel_counts: pd.Series, trials: Trials) -> pd.Series | float:
    """Return the volume of each region, as a multiple of that which one trial swaps."""
    if isinstance(trials, RefinedTrials):
        return voxel_counts / trials.patch_voxel_count
    if isinstance(trials.patches, Patches):
        return voxel_counts / math.prod(trials.patches.size)
    return 1.0


def _is_clear(table: pd.DataFrame, heatmap: Heatmap, negligible_log_odds: float) -> pd.Series:
    """Return whether each row's evidence is non-negligible and significant over references."""
    magnitude = table["evidence"].abs()
    is_clear = (magnitude > 0) & (magnitude >= NEGLIGIBLE_FRACTION * magnitude.head(1).sum())
    if heatmap.trials is None:
        return is_clear
    # Use log-odds, since a change in probability also depends on the reference's probability.
    log_odds = table["log_odds"] * np.sign(table["evidence"])
    if isinstance(heatmap.trials, RefinedTrials):
        # A small region can have a high density, so also apply the threshold to its total.
        is_clear &= table["total_log_odds"].abs() >= negligible_log_odds
    is_clear &= log_odds >= negligible_log_odds
    if (reference_count := len(heatmap.trials.before)) > 1:
        is_clear &= (
            log_odds > stdtrit(reference_count - 1, 0.975) * table["log_odds_standard_error"]
        )
    return is_clear


def _label_peak_boxes(heatmap: Heatmap, affine: np.ndarray) -> Tensor:
    """Return a label map of boxes 1, 2, ..., each around the strongest unlabelled voxel."""
    size = np.maximum(np.round(PEAK_BOX_MM / voxel_sizes(affine)), 1).astype(int).tolist()
    has_constant_patches = heatmap.trials is not None and not isinstance(
        heatmap.trials, RefinedTrials
    )
    if has_constant_patches and heatmap.trials and isinstance(heatmap.trials.patches, Patches):
        size = heatmap.trials.patches.size
    labels = torch.zeros(heatmap.values.shape, dtype=torch.long)
    remaining_values = heatmap.values.clone()
    for label in range(1, MAX_PEAK_COUNT + 1):
        if not remaining_values.any():
            break
        peak = Heatmap(remaining_values, heatmap.seen).peak
        box = tuple(
            slice(max(centre - (length - 1) // 2, 0), centre + length // 2 + 1)
            for centre, length in zip(peak, size, strict=True)
        )
        # The box of a patch clipped at the border must exclude neighbouring patches.
        belongs_to_peak = (
            remaining_values[box] == remaining_values[peak]
            if has_constant_patches
            else labels[box] == 0
        )
        labels[box][belongs_to_peak & (labels[box] == 0)] = label
        remaining_values[box][belongs_to_peak] = 0
    return labels
