"""Mass-univariate comparison of two classes, with permutation control of the family-wise error."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from nilearn.mass_univariate import permuted_ols

PERMUTATION_COUNT = 2000
MIN_CLASS_SIZE = 5


@dataclass(frozen=True)
class Design:
    labels: np.ndarray
    nuisance: np.ndarray
    """The nuisance regressors, (participants, columns)."""
    covariates: list[str]


def make_design(participants: pd.DataFrame) -> Design | None:
    """Build the design from the columns `label`, `age`, `sex` and `site` of `participants`.

    A missing age or sex is imputed with the mean. Returns None if a class has fewer than
    `MIN_CLASS_SIZE` participants, or if the covariates leave no degree of freedom to test the
    label.
    """
    labels = participants.label.to_numpy(dtype=float)
    if min(labels.sum(), (1 - labels).sum()) < MIN_CLASS_SIZE:
        return None
    numeric_covariates = pd.DataFrame(
        {"age": participants.age, "sex": participants.sex.map({"F": 0, "M": 1})}, dtype=float
    )
    regressors = {
        name: numeric_covariates[[name]].fillna(numeric_covariates.mean())
        for name in numeric_covariates
        if numeric_covariates[name].nunique() > 1
    }
    if participants.site.nunique(dropna=False) > 1:
        regressors["site"] = pd.get_dummies(
            participants.site.fillna(""), drop_first=True, dtype=float
        )
    nuisance = np.column_stack([np.ones(len(labels)), *regressors.values()])
    rank = np.linalg.matrix_rank(nuisance)
    if rank + 2 > len(labels) or np.linalg.matrix_rank(np.c_[nuisance, labels]) == rank:
        return None
    return Design(labels, nuisance, list(regressors))


def compare_classes(
    values: np.ndarray, design: Design, *, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the t statistic and corrected p-value of each column of `values`.

    The test is two-sided, and uses the maximum t of each Freedman-Lane permutation.

    Args:
        values: The observations, (participants, columns).
        design: The labels and nuisance regressors.
        seed: The seed of the permutations.
    """
    t_values = np.zeros(values.shape[1])
    p_values = np.ones(values.shape[1])
    if (varying := np.ptp(values, axis=0) > 0).any():
        result = permuted_ols(
            design.labels[:, None],
            values[:, varying],
            confounding_vars=design.nuisance,
            model_intercept=False,
            n_perm=PERMUTATION_COUNT,
            random_state=seed,
            output_type="dict",
        )
        t_values[varying] = result["t"][0]
        p_values[varying] = 10 ** -result["logp_max_t"][0]
    return t_values, p_values
