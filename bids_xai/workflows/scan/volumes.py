"""Write a scan's volume table, with centiles for its age, sex and site controls."""

from functools import lru_cache
from pathlib import Path

from bids_xai.anatomy.controls import SiteControls
from bids_xai.anatomy.norms import NORMS_PATH
from bids_xai.anatomy.volumes import assess_volumes, tabulate_volumes
from bids_xai.files import get_sidecar_path
from bids_xai.outputs.inventory import ScanResults, get_group_state
from bids_xai.outputs.names import get_controls_table_path
from bids_xai.outputs.records import VOLUME_COLUMNS, SegmentationInfo, Visit, VolumesInfo
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import escape_formula, read_output_table, write_table


def write_volumes(
    scan: ScanResults, visit: Visit | None, participant_id: str, output_dir: Path
) -> None:
    """Write `*_volumes.tsv` for a segmented scan, unless it is up to date."""
    segmentation = read_record(get_sidecar_path(scan.files.segmentation), SegmentationInfo)
    if segmentation is None or visit is None:
        return
    _, controls_digest = get_group_state(output_dir)
    options = segmentation, scan.check, visit.age, visit.sex, visit.site, controls_digest
    key = compute_step_key("volumes", *options, input_paths=[NORMS_PATH])
    step = Step(get_sidecar_path(scan.files.volumes), VolumesInfo, key)
    if step.read_if_current():
        return
    step.discard()
    site = escape_formula(visit.site or "")
    controls = _read_controls(get_controls_table_path(output_dir), controls_digest).get(site)
    assessment = assess_volumes(
        segmentation.volumetry,
        age=visit.age,
        sex=visit.sex,
        preprocessor=scan.check.preprocessing.preprocessor,
        passed_qc=scan.check.status == "pass",
        site_norms=controls.adapt_norms(participant_id) if controls else None,
    )
    info = VolumesInfo(
        **VOLUME_COLUMNS,
        hippocampus_method=segmentation.volumetry.hippocampus_method,
        control_count=controls.count_others(participant_id) if controls else 0,
        assessment=assessment,
    )
    table = tabulate_volumes(segmentation.volumetry, assessment)
    step.finish(info, [write_table(scan.files.volumes, table)])


@lru_cache(maxsize=1)
def _read_controls(path: Path, digest: str | None) -> dict[str, SiteControls]:
    """Return the controls by site; the key is "" for scans without a site."""
    if digest is None:
        return {}
    table = read_output_table(path)
    if "head_size_mm3" not in table:  # Written by release 0.2.0, whose volumes have no norms.
        return {}
    return {site: SiteControls(rows) for site, rows in table.groupby(table.site.fillna(""))}
