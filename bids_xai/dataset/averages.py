"""Images that another pipeline averaged over sessions, as sMRIPrep does."""

import logging
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from bids_xai.dataset.scans import Phenotype, Scan, ValueSource

logger = logging.getLogger(__name__)


def join_source_phenotypes(
    scans: list[Scan], add_phenotypes: Callable[[list[Scan]], list[Scan]]
) -> list[Scan]:
    """Give each scan the phenotype of the sessions in which its raw images were acquired.

    Args:
        scans: The scans, of which some may have `source_sessions`.
        add_phenotypes: Returns its argument's scans, in order, each with its session's phenotype.

    Returns:
        `scans` with phenotypes. An average has a diagnosis only if all its sessions agree.
    """
    groups = [
        [replace(scan, session_id=session) for session in dict.fromkeys(scan.source_sessions)]
        or [scan]
        for scan in scans
    ]
    sources = iter(add_phenotypes([source for group in groups for source in group]))
    result = []
    for scan, group in zip(scans, groups, strict=True):
        phenotypes = [next(sources).phenotype for _ in group]
        result.append(replace(scan, phenotype=_merge_phenotypes(phenotypes)))
        if len(phenotypes) > 1:
            _log_average(scan, phenotypes)
    return result


def _merge_phenotypes(phenotypes: list[Phenotype]) -> Phenotype:
    if len(phenotypes) == 1:
        return phenotypes[0]

    def get_common_value(field_name: str) -> Any:
        values = {getattr(phenotype, field_name) for phenotype in phenotypes}
        return values.pop() if len(values) == 1 else None

    def compute_mean(field_name: str) -> float | None:
        values = [getattr(phenotype, field_name) for phenotype in phenotypes]
        return None if None in values else fmean(values)

    def annotate_source(source: ValueSource | None, rule: str) -> ValueSource | None:
        suffix = f"; first of {len(phenotypes)} averaged sessions, {rule}"
        return replace(source, method=source.method + suffix) if source else None

    messages = (message for phenotype in phenotypes for message in phenotype.unreadable)
    return replace(
        phenotypes[0],
        age=compute_mean("age"),
        sex=get_common_value("sex"),
        diagnosis=get_common_value("diagnosis"),
        label=get_common_value("label"),
        site=get_common_value("site"),
        value=compute_mean("value"),
        days=compute_mean("days"),
        visit=None,
        diagnosis_source=annotate_source(phenotypes[0].diagnosis_source, "which must agree"),
        age_source=annotate_source(phenotypes[0].age_source, "whose mean is used"),
        unreadable=tuple(dict.fromkeys(messages)),
    )


def _log_average(scan: Scan, phenotypes: list[Phenotype]) -> None:
    diagnoses = dict.fromkeys(phenotype.diagnosis or "n/a" for phenotype in phenotypes)
    conflict = f" Their diagnoses differ ({', '.join(diagnoses)}), so it has no label."
    logger.warning(
        "%s: %s%s To score each session, give the raw dataset, and this one as --derivatives.",
        scan.name,
        scan.describe_average(),
        conflict if len(diagnoses) > 1 else "",
    )
