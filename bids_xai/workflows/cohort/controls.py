"""The table of a cohort's healthy controls, used to adapt the volume norms to each site."""

import pandas as pd

from bids_xai.anatomy.controls import MIN_CONTROL_COUNT, describe_control
from bids_xai.anatomy.volumes import explain_missing_norms
from bids_xai.core.task import BinaryTask
from bids_xai.dataset.scans import Scan
from bids_xai.files import get_sidecar_path
from bids_xai.outputs.inventory import Inventory
from bids_xai.outputs.names import get_controls_table_path
from bids_xai.outputs.records import SegmentationInfo
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import write_table
from bids_xai.workflows.scan.visits import get_rank_sort_key


def write_controls(scans: list[Scan], inventory: Inventory) -> None:
    """Write the controls table: one row per cognitively normal participant who never converts.

    The row describes the participant's first scan to which the norms apply. Other negative classes,
    such as stable MCI, are not healthy and are excluded.

    Args:
        scans: The selected scans, with their phenotypes.
        inventory: The results in the output directory.
    """
    path = get_controls_table_path(inventory.output_dir)
    path.parent.mkdir(exist_ok=True)
    results = {
        result.check.scan: result
        for participant_id in {scan.participant_id for scan in scans}
        for result in inventory.collect_results(participant_id).scans
        if get_sidecar_path(result.files.segmentation).exists()
    }
    if not results:  # such as a run on diffusion scans alone
        return
    rows = {}
    for scan in sorted(
        scans, key=lambda scan: (scan.participant_id, get_rank_sort_key(scan.phenotype.visit))
    ):
        phenotype = scan.phenotype
        is_control = phenotype.diagnosis == BinaryTask().negative and not phenotype.converts
        if not is_control or scan.participant_id in rows or scan.name not in results:
            continue
        check = results[scan.name].check
        segmentation = read_record(
            get_sidecar_path(results[scan.name].files.segmentation), SegmentationInfo
        )
        missing_norms_reason = explain_missing_norms(
            age=phenotype.age,
            preprocessor=check.preprocessing.preprocessor,
            passed_qc=check.status == "pass",
        )
        if segmentation and phenotype.age is not None and not missing_norms_reason:
            rows[scan.participant_id] = describe_control(
                scan.participant_id,
                site=phenotype.site,
                age=phenotype.age,
                sex=phenotype.sex,
                volumetry=segmentation.volumetry,
            )
    if len(rows) >= MIN_CONTROL_COUNT:
        write_table(path, pd.DataFrame(rows.values()))
    else:
        path.unlink(missing_ok=True)
