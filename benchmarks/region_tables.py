"""Read the published model's region tables from an output directory, for the benchmarks."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_xai.models.qiu2022 import QIU2022
from bids_xai.outputs.records import MapInfo, Prediction
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import read_output_table

MODEL = QIU2022.card.name


@dataclass(frozen=True, eq=False)
class RegionMap:
    """One participant's map against healthy reference heads."""

    participant_id: str
    directory: Path
    prediction: Prediction
    info: MapInfo
    table: pd.DataFrame

    @property
    def age(self) -> float:
        return self.prediction.age

    @property
    def group(self) -> str:
        return self.info.reference_group

    @property
    def totals(self) -> dict[int, float]:
        """`total_log_odds` by label."""
        return self.table.set_index("label").total_log_odds.dropna().to_dict()


def read_region_maps(output_directory: Path, explainer: str) -> list[RegionMap]:
    """Return the maps of `explainer` in `output_directory`, which has one scan per participant."""
    suffix = f"_model-{MODEL}_desc-{explainer.replace('-', '')}_regions.tsv"
    return [
        RegionMap(
            path.parents[1].name,
            path.parent,
            read_record(next(path.parent.glob(f"*_model-{MODEL}_prediction.json")), Prediction),
            read_record(path.with_suffix(".json"), MapInfo),
            read_output_table(path),
        )
        for path in sorted(output_directory.glob(f"sub-*/anat/*{suffix}"))
    ]
