"""The chronological order of a participant's scans."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bids_xai.dataset.scans import Scan
from bids_xai.outputs.names import ParticipantFiles
from bids_xai.outputs.records import ReportInfo, Visit
from bids_xai.outputs.storage import read_record


class Anchor(NamedTuple):
    """The first of a participant's several scans of a modality, to which references are matched."""

    name: str
    visit: Visit


def collect_visits(
    files: ParticipantFiles, scans: Iterable[Scan], bids_dir: Path
) -> dict[str, Visit]:
    """Collect the visits of this run, and those of earlier runs whose scans still exist.

    Args:
        files: The participant's output files.
        scans: The participant's scans in this run.
        bids_dir: The dataset root.

    Returns:
        The visits by scan name, in chronological order.
    """
    report_info = read_record(files.report_record, ReportInfo)
    previous_visits = report_info.visits.items() if report_info else ()
    visits = {
        scan_name: visit
        for scan_name, visit in previous_visits
        if os.path.lexists(bids_dir / scan_name)
    }
    for scan in scans:
        if not scan.skip_reason:
            phenotype = scan.phenotype
            visits[scan.name] = Visit(
                modality=scan.modality,
                age=phenotype.age,
                sex=phenotype.sex,
                site=phenotype.site,
                days=phenotype.days,
                rank=phenotype.visit,
            )
    return dict(sorted(visits.items(), key=lambda item: (get_rank_sort_key(item[1].rank), item[0])))


def get_rank_sort_key(rank: int | None) -> float:
    """Return a sort key for `rank` that puts an unknown rank (None) last."""
    return math.inf if rank is None else rank


def find_anchor(visits: dict[str, Visit], modality: str) -> Anchor | None:
    """Return the first of the `visits` of `modality`, or None if there are fewer than two."""
    candidates = [Anchor(*item) for item in visits.items() if item[1].modality == modality]
    return candidates[0] if len(candidates) > 1 else None
