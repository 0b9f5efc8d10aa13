"""Measure the published model's headline, and its medial temporal evidence.

    python benchmarks/headline.py OUT [--forms FORMS_OUT] [--spare SPARE.csv] [--pair sub-A sub-B]

OUT is the result of participant level. FORMS_OUT is that for altered copies of its scans, named
sub-<label>x<form>. SPARE.csv has a subject's name, which ends in its number, and its SPARE-AD.

The altered copies have another pose, noise, shading, two other contrasts or a local signal loss.
Medial temporal evidence is the sum of `total_log_odds` over `MEDIAL_TEMPORAL_NAMES`, and the
correlations are Pearson's.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from region_tables import MODEL, RegionMap, read_region_maps
from scipy.stats import pearsonr
from timing import print_table

from bids_xai.anatomy.volumes import HIPPOCAMPI, OCCUPANCY, compute_measures
from bids_xai.outputs.records import SegmentationInfo
from bids_xai.outputs.storage import read_record
from bids_xai.space.nifti import read_derivative

MEDIAL_TEMPORAL_NAMES = (
    *("Hippocampus", "Amygdala", "Entorhinal", "Parahippocampal"),
    "Inferior Lateral Ventricle",
)


def measure_participant(item: RegionMap) -> dict[str, float]:
    path = next(item.directory.glob(f"{item.participant_id}_seg-cerebra_dseg.json"))
    volumetry = read_record(path, SegmentationInfo).volumetry
    volume_mm3 = compute_measures(volumetry)[HIPPOCAMPI]
    return {
        "evidence": item.table.total_log_odds[item.table.name.isin(MEDIAL_TEMPORAL_NAMES)].sum(),
        "hippocampal volume": volume_mm3,
        "hippocampal volume / ICV": volume_mm3 / volumetry.intracranial_mm3,
        "hippocampal occupancy": compute_measures(volumetry)[OCCUPANCY],
    }


def print_correlations(maps: dict[str, RegionMap], spare_path: Path | None) -> None:
    table = pd.DataFrame([measure_participant(item) for item in maps.values()], index=list(maps))
    if spare_path:
        spare = pd.read_csv(spare_path, index_col=0).iloc[:, 0]
        spare.index = spare.index.str.extract(r"(\d+)$", expand=False).astype(int)
        table["SPARE-AD"] = [spare[int(name.removeprefix("sub-"))] for name in maps]
    results = {name: pearsonr(table.evidence, table[name]) for name in table.columns[1:]}
    print_table(
        ["Medial temporal evidence with", "People", "r", "95% interval from", "to"],
        (
            [name, len(table), result.statistic, *result.confidence_interval()]
            for name, result in results.items()
        ),
    )


def print_stability(maps: dict[str, RegionMap], altered_maps: list[RegionMap]) -> None:
    changes: dict[str, dict[str, list[int] | None]] = {}
    for item in altered_maps:
        participant_id, form = item.participant_id.rsplit("x", 1)
        is_same = item.info.headline_regions == maps[participant_id].info.headline_regions
        changes.setdefault(participant_id, {})[form] = (
            None if is_same else item.info.headline_regions
        )
    print_table(
        ["Participant", "Forms", "Forms with another headline"],
        (
            [name, len(forms), {form: new for form, new in forms.items() if new is not None}]
            for name, forms in changes.items()
        ),
    )


def correlate_maps(pair: list[RegionMap]) -> float:
    """Return the correlation of two log-odds maps, over the voxels where either is nonzero."""
    pattern = f"*_model-{MODEL}_desc-{pair[0].info.explainer.replace('-', '')}_logodds.nii.gz"
    values = np.stack(
        [read_derivative(next(item.directory.glob(pattern))).get_fdata().ravel() for item in pair]
    )
    return np.corrcoef(values[:, values.any(axis=0)])[0, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--explainer", default="refined-swap")
    parser.add_argument("--forms", type=Path)
    parser.add_argument("--spare", type=Path)
    parser.add_argument("--pair", nargs=2, help="two participants whose maps to correlate")
    options = parser.parse_args()
    maps = {
        item.participant_id: item
        for item in read_region_maps(options.output_directory, options.explainer)
    }
    print_table(
        ["Participant", "Score", "References", "Headline", "Largest z"],
        (
            [
                name,
                item.prediction.score,
                item.group,
                item.info.headline_regions,
                item.table.z_score.max(),
            ]
            for name, item in maps.items()
        ),
    )
    print_correlations(maps, options.spare)
    if options.forms:
        print_stability(maps, read_region_maps(options.forms, options.explainer))
    if options.pair:
        print(f"The maps correlate at {correlate_maps([maps[name] for name in options.pair]):.2f}.")


if __name__ == "__main__":
    main()
