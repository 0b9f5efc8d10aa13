"""Baseline models: site, age and sex, and linear models on voxels, volumes, and FA and MD.

Each is fitted to a fold's training and validation participants, the same data as the network.
"""

from collections.abc import Iterable
from itertools import compress

import numpy as np
import pandas as pd
import torch

from bids_xai.training.cohort import COVARIATES, ArrayFile, Cohort
from bids_xai.training.objectives import Objective, create_objective
from bids_xai.training.ridge import fit_ridge

COARSE_VOXELS = 25**3
"""The voxel count of the paper's cubic field of view at 4 mm."""


def fit_baselines(
    cohort: Cohort,
    split: pd.DataFrame,
    volumes: np.ndarray | None = None,
    tensor_maps: Iterable[np.ndarray] = (),
) -> pd.DataFrame:
    """Fit the baselines in each fold and predict that fold's test scans.

    Args:
        cohort: The scans of all folds.
        split: A row for each fold and participant: `fold`, `participant_id` and `split`.
        volumes: Features of the regional volumes (scans, features), if every scan is segmented.
        tensor_maps: Each scan's FA and MD (2, X, Y, Z), if every scan has them.

    Returns:
        A row for each test scan, with each baseline's scores under the task's `get_score_columns`
        (NaN if it is unavailable).
    """
    features = {name: ArrayFile(cohort.scratch) for name in ("voxels", "volumes", "tensor")}
    for row in range(len(cohort)):
        features["voxels"].append(compute_coarse_voxels(cohort.read_image(row)))
    for scan_volumes in () if volumes is None else volumes:
        features["volumes"].append(scan_volumes)
    for maps in tensor_maps:  # Not normalised, because their scale is physical.
        features["tensor"].append(compute_block_means(maps).ravel())
    tables = []
    for _, fold in split.groupby("fold"):
        objective = create_objective(cohort, cohort.select_rows(fold, "train", "validation"))
        test_rows = cohort.select_rows(fold, "test")
        usable_covariates = cohort.find_usable_covariates(objective.training_rows)
        scores = {
            "covariates": _predict_from_covariates(objective, usable_covariates, test_rows),
            "site_alone": _predict_from_site(objective, test_rows),
        }
        for name, baseline_features in features.items():
            scores[name] = _predict_from_features(objective, baseline_features, test_rows)
        table = cohort.table.loc[test_rows, ["scan"]]
        table["covariates_used"] = " and ".join(compress(COVARIATES, usable_covariates))
        for name, values in scores.items():
            table[cohort.task.get_score_columns(name)] = np.nan if values is None else values
        tables.append(table)
    return pd.concat(tables).sort_index()


def _predict_from_site(objective: Objective, test_rows: np.ndarray) -> np.ndarray | None:
    """Return each site's mean label or value, smoothed by one participant at the cohort's mean."""
    sites = objective.cohort.sites
    training_sites = sites[objective.training_rows]
    if not set(training_sites) & set(sites[test_rows]) or not np.ptp(sites):
        return None
    true_scores = objective.get_true_scores()[objective.training_rows]
    weights = objective.training_weights
    site_weights = (np.arange(sites.max() + 1)[:, None] == training_sites) * weights
    totals = site_weights @ true_scores + np.average(true_scores, axis=0, weights=weights)
    return (totals / (site_weights.sum(axis=1, keepdims=True) + 1))[sites[test_rows]]


def _predict_from_covariates(
    objective: Objective, usable_covariates: np.ndarray, test_rows: np.ndarray
) -> np.ndarray | None:
    values = objective.cohort.covariates[:, usable_covariates].astype(float)
    if not values.size:
        return None
    training_values = values[objective.training_rows]
    values = (values - np.nanmean(training_values, 0)) / np.nanstd(training_values, 0)
    return objective.predict_from_covariates(np.nan_to_num(values), test_rows)


def _predict_from_features(
    objective: Objective, features: ArrayFile, test_rows: np.ndarray
) -> np.ndarray | None:
    if not features.shape:
        return None
    ridge = fit_ridge(objective.cohort, features, objective.training_rows, scaled=True)
    prior = objective.get_prior(objective.compute_prevalence())
    return objective.convert_scores(ridge(features, test_rows) + prior)


def compute_volume_features(volumes: pd.DataFrame, z_scores: pd.DataFrame) -> np.ndarray:
    """Return each scan's log `volumes` relative to its median region, and its `z_scores`.

    The division removes head size. A missing value is imputed with the median, and a column without
    values is dropped.
    """
    log_volumes = np.log(volumes.fillna(volumes.median()).clip(lower=1))
    relative_volumes = log_volumes.sub(log_volumes.median(axis=1), axis=0)
    table = pd.concat([relative_volumes, z_scores.astype(float)], axis=1, ignore_index=True)
    return table.fillna(table.median()).dropna(axis="columns").to_numpy()


def compute_block_means(image: np.ndarray) -> np.ndarray:
    """Downsample `image` (C, X, Y, Z) to about `COARSE_VOXELS` voxels. This is idempotent."""
    block_size = round((image[0].size / COARSE_VOXELS) ** (1 / 3))
    block_size = int(np.clip(block_size, 1, min(image.shape[1:])))
    return torch.nn.functional.avg_pool3d(torch.from_numpy(image), block_size).numpy()


def compute_coarse_voxels(image: np.ndarray) -> np.ndarray:
    """Return the flat block means of `image`, with each channel divided by its mean magnitude.

    The normalisation removes the intensity scale, which differs between scanners.
    """
    coarse = torch.from_numpy(compute_block_means(image)).flatten(1)
    return (coarse / coarse.abs().mean(dim=1, keepdim=True).clamp(min=1e-6)).flatten().numpy()
