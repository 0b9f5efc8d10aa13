"""Builds one participant's report from their derivatives."""

from dataclasses import replace
from pathlib import Path

from bids_xai.files import get_sidecar_path
from bids_xai.outputs.inventory import ParticipantResults, ScanResults, get_group_state
from bids_xai.outputs.records import ReportInfo, VolumesInfo
from bids_xai.outputs.storage import read_record
from bids_xai.reports.content import ParticipantReport, Result, ScanSection, Volumes
from bids_xai.reports.loaders import read_report_table
from bids_xai.reports.participant_images import load_scan_images
from bids_xai.reports.rendering import RenderedReport, render_participant_report
from bids_xai.reports.visits import sort_scans


def build_participant_report(results: ParticipantResults, info: ReportInfo) -> RenderedReport:
    """Return the rendered report of one participant.

    Args:
        results: The participant's stored QC records and predictions.
        info: The messages, visits and date. If `info.figures` is false, the report has text only
            and renders about ten times faster.
    """
    participant_files = results.files
    sections = []
    has_group_report, _ = get_group_state(participant_files.output_dir)
    existing_scans = {scan.check.scan for scan in results.scans}
    for scan in results.scans:
        files = scan.files
        visit = info.visits.get(scan.check.scan)
        section = ScanSection(
            stem=files.stem,
            modality=files.modality,
            check=scan.check,
            results=[Result(prediction) for prediction in scan.predictions],
            visit=visit,
            volumes=_read_volumes(scan, participant_files.output_dir),
        )
        if info.figures and scan.check.has_images:
            section = _drop_orphaned_change_maps(
                load_scan_images(section, files, participant_files.output_dir), existing_scans
            )
        sections.append(section)
    report = ParticipantReport(
        participant_files.participant_id,
        sort_scans(sections),
        info.messages,
        info.date or "",
        has_group_report,
    )
    return render_participant_report(report)


def _drop_orphaned_change_maps(scan: ScanSection, existing_scans: set[str]) -> ScanSection:
    """Return `scan` without the change maps whose reference scan is not in `existing_scans`."""
    results = [
        replace(
            result,
            maps=[
                evidence
                for evidence in result.maps
                if evidence.info.reference_scan in {None, *existing_scans}
            ],
        )
        for result in scan.results
    ]
    return replace(scan, results=results)


def _read_volumes(scan: ScanResults, output_dir: Path) -> Volumes | None:
    """Return the volumes of `scan`, or None if its table or segmentation sidecar is missing."""
    path = scan.files.volumes
    if not (get_sidecar_path(scan.files.segmentation).exists() and path.exists()):
        return None
    return Volumes(
        read_report_table(path, output_dir), read_record(get_sidecar_path(path), VolumesInfo)
    )
