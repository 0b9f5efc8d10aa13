"""Test the difference between the two classes' maps, by region and by voxel."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_xai.dataset.scans import Scan
from bids_xai.evaluation.statistics import PERMUTATION_COUNT, Design, compare_classes, make_design
from bids_xai.explain.methods import METHODS
from bids_xai.files import get_sidecar_path, write_json
from bids_xai.outputs.inventory import ScanResults
from bids_xai.outputs.names import GroupFiles
from bids_xai.outputs.records import TRAINED_ON, ClassDifference, MapInfo, Prediction
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import write_table
from bids_xai.space.grid import Grid, get_voxels
from bids_xai.space.nifti import read_derivative, write_image
from bids_xai.space.resample import downsample_image
from bids_xai.workflows.scan.visits import get_rank_sort_key

MIN_BLOCK_SIZE_MM = 5
MAX_VALUE_COUNT = 5 * 10**7
"""The voxel count of all participants' maps together, above which a coarser grid is used."""


@dataclass(frozen=True)
class MappedScan:
    scan: Scan
    results: ScanResults
    prediction: Prediction
    explainer: str
    regions: pd.DataFrame

    @property
    def label(self) -> int | None:
        """1 or 0 for the two classes that the task contrasts, and otherwise None."""
        contrast = self.prediction.task.contrast
        return contrast.get_label(self.scan.phenotype.diagnosis) if contrast else None

    @property
    def map_file(self) -> Path:
        """The log-odds map if it exists, because it does not saturate; otherwise the heatmap."""
        files = self.results.files
        space = self.results.check.preprocessing.space
        entities = self.prediction.model, self.explainer, space
        return (
            files.get_log_odds_path(*entities)
            if files.get_log_odds_path(*entities).exists()
            else files.get_heatmap_path(*entities)
        )


def find_differences(
    mapped_scans: list[MappedScan], output_directory: Path, *, seed: int
) -> list[ClassDifference]:
    """Test each model's and explainer's maps for class differences, and write the statistics.

    Only the first scan of each participant is used. Training participants are excluded.

    Args:
        mapped_scans: One entry per scan, model and explainer.
        output_directory: The output directory. Its previous test results are deleted.
        seed: The random seed of the permutation tests.

    Returns:
        A description of each test that could be run.
    """
    for pattern in ("*_regiontests.*", "*_statmap.*"):
        for path in output_directory.glob(f"group/{pattern}"):
            path.unlink()
    groups: dict[tuple[str, str], dict[str, MappedScan]] = defaultdict(dict)
    for mapped_scan in sorted(
        mapped_scans, key=lambda mapped_scan: get_rank_sort_key(mapped_scan.scan.phenotype.visit)
    ):
        is_held_out_and_passed = (
            mapped_scan.prediction.split not in TRAINED_ON
            and mapped_scan.results.check.status == "pass"
        )
        if (
            is_held_out_and_passed
            and mapped_scan.label is not None
            and not METHODS[mapped_scan.explainer].against_first_visit
        ):
            groups[mapped_scan.prediction.model, mapped_scan.explainer].setdefault(
                mapped_scan.scan.participant_id, mapped_scan
            )
    sorted_keys = sorted(groups, key=lambda key: (key[0], list(METHODS).index(key[1])))
    differences = (
        _test_class_difference(
            _select_comparable_scans(list(groups[key].values())), output_directory, seed
        )
        for key in sorted_keys
    )
    return list(filter(None, differences))


def _select_comparable_scans(scans: list[MappedScan]) -> list[MappedScan]:
    """Return the largest subset of `scans` with equal patch size, patch stride and units."""
    scans_by_options = defaultdict(list)
    for mapped_scan in scans:
        info = read_record(get_sidecar_path(mapped_scan.map_file), MapInfo)
        scans_by_options[info and (info.patch_size, info.patch_stride, info.units)].append(
            mapped_scan
        )
    return max(scans_by_options.values(), key=len)


def _test_class_difference(
    scans: list[MappedScan], output_directory: Path, seed: int
) -> ClassDifference | None:
    phenotypes = [mapped_scan.scan.phenotype for mapped_scan in scans]
    participants = pd.DataFrame(
        {"label": scan.label, "age": phenotype.age, "sex": phenotype.sex, "site": phenotype.site}
        for scan, phenotype in zip(scans, phenotypes, strict=True)
    )
    if (design := make_design(participants)) is None:
        return None
    first_scan = scans[0]
    positive_count = int(design.labels.sum())
    method = METHODS[first_scan.explainer]
    prediction = first_scan.prediction
    info = ClassDifference(
        model=prediction.model,
        explainer=method.name,
        task=prediction.task.contrast or prediction.task,
        space=first_scan.results.check.preprocessing.space,
        positives=positive_count,
        negatives=len(scans) - positive_count,
        covariates=design.covariates,
        permutations=PERMUTATION_COUNT,
        units="log-odds" if method.by_patch else method.units,
    )
    files = GroupFiles(output_directory, info.model)
    if all(mapped_scan.regions.name.notna().any() for mapped_scan in scans):
        path = files.get_region_tests_path(method.name)
        table = _test_regions(scans, design, seed)
        write_json(get_sidecar_path(write_table(path, table, simulated=prediction.simulated)), info)
    if not method.by_region:
        grid, values = _read_maps(scans)
        for statistic, flat_values in zip(
            "tp", compare_classes(values, design, seed=seed), strict=True
        ):
            image = grid.make_image(flat_values.reshape(grid.shape).astype(np.float32))
            write_image(
                files.get_statistic_map_path(method.name, statistic, info.space), image, info
            )
    return info


def _test_regions(scans: list[MappedScan], design: Design, seed: int) -> pd.DataFrame:
    """Test the regions that are in the network's field of view for all `scans`."""
    tables = (mapped_scan.regions.set_index(["label", "name", "side"]) for mapped_scan in scans)
    values = pd.concat(
        [regions.log_odds.fillna(regions.evidence) for regions in tables], axis=1, join="inner"
    )
    t_values, p_values = compare_classes(values.to_numpy().T, design, seed=seed)
    means = {
        f"mean_{name}": values.to_numpy()[:, design.labels == label].mean(axis=1)
        for name, label in (("positive", 1), ("negative", 0))
    }
    table = pd.DataFrame(means | {"t": t_values, "p_corrected": p_values}, index=values.index)
    return table.sort_values("t", key=abs, ascending=False).reset_index().round(6)


def _read_maps(scans: list[MappedScan]) -> tuple[Grid, np.ndarray]:
    """Return the downsampled grid, and the block means with shape (participants, voxels)."""
    full_grid = Grid.from_image(read_derivative(scans[0].map_file))
    volume_mm3 = np.prod(full_grid.shape) * full_grid.voxel_volume_mm3
    block_mm = max(MIN_BLOCK_SIZE_MM, (volume_mm3 * len(scans) / MAX_VALUE_COUNT) ** (1 / 3))
    images = [
        downsample_image(read_derivative(mapped_scan.map_file), block_mm) for mapped_scan in scans
    ]
    return Grid.from_image(images[0]), np.stack([get_voxels(image).ravel() for image in images])
