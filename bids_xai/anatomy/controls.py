"""A cohort's table of healthy controls, and the norms that it adapts to each site."""

import numpy as np
import pandas as pd

from bids_xai.anatomy.norms import ControlSums, Covariates, Norm, build_design, load_norms
from bids_xai.anatomy.volumes import estimate_head_size, select_normed_measures
from bids_xai.core.volumes import Volumetry

MIN_CONTROL_COUNT = 5


def describe_control(
    participant_id: str, *, site: str | None, age: float, sex: str | None, volumetry: Volumetry
) -> dict[str, object]:
    """Return one row of the table of controls: the arguments, and each measure with a norm."""
    return {
        "participant_id": participant_id,
        "site": site,
        "age": age,
        "sex": sex,
        "head_size_mm3": estimate_head_size(volumetry),
        **select_normed_measures(volumetry),
    }


class SiteControls:
    """The controls of one site, given as their rows of the table."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.norms = load_norms().volumes
        self.row_indices = {name: index for index, name in enumerate(rows.participant_id)}
        self.values = rows.reindex(columns=list(self.norms)).to_numpy(float)
        covariates = zip(rows.age, rows.sex.fillna(""), rows.head_size_mm3, strict=True)
        self.design = build_design([Covariates(*row) for row in covariates])
        self.totals = self._sum_rows(np.arange(len(rows)))

    def count_others(self, participant_id: str) -> int:
        """Return how many controls adapt the norms for this participant: 0 if too few would."""
        count = len(self.row_indices) - (participant_id in self.row_indices)
        return count if count >= MIN_CONTROL_COUNT else 0

    def adapt_norms(self, participant_id: str) -> dict[str, Norm]:
        """Return the site's norms for a participant, who is never among their own controls."""
        if not self.count_others(participant_id):
            return self.norms
        index = self.row_indices.get(participant_id)
        excluded = self._sum_rows(np.array([] if index is None else [index], int))
        return {
            name: norm.adapt(self.totals[name] - excluded[name])
            for name, norm in self.norms.items()
        }

    def _sum_rows(self, indices: np.ndarray) -> dict[str, ControlSums]:
        return {
            name: norm.sum_controls(self.values[indices, column], self.design[indices])
            for column, (name, norm) in enumerate(self.norms.items())
        }
