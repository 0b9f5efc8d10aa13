"""Warp a scan to the template, segment it, and measure its regional volumes."""

import tempfile
from dataclasses import replace
from pathlib import Path

from bids_xai.anatomy.segmentation import Segmentation, segment_scan
from bids_xai.core.modality import MODALITIES
from bids_xai.core.volumes import Volumetry
from bids_xai.execution.context import Context
from bids_xai.files import get_sidecar_path, write_json
from bids_xai.models.public_files import HIPPODEEP_FILE, HIPPODEEP_WEIGHTS
from bids_xai.outputs.records import ImageInfo, SegmentationInfo, TransformInfo
from bids_xai.outputs.steps import Step, compute_step_key
from bids_xai.outputs.tables import write_table
from bids_xai.preprocess.interface import Alignment
from bids_xai.preprocess.t1w.pipeline import T1wPipeline
from bids_xai.space.atlas import Atlas, load_atlas
from bids_xai.space.nifti import read_derivative, write_image
from bids_xai.space.template_source import find_atlas_files
from bids_xai.space.templates import make_network_grid
from bids_xai.space.transforms import IDENTITY, Affine
from bids_xai.workflows.scan.job import PreprocessedScan

DESCRIPTION = "CerebrA (Manera et al. 2020), warped onto this scan and fitted to its tissue."


def find_segmented(scan: PreprocessedScan) -> PreprocessedScan | None:
    """Return `scan` with its stored segmentation, unchanged if it needs none, or None if stale."""
    if not (MODALITIES[scan.scan.modality].is_segmented and scan.check.is_registered):
        return scan
    if not find_atlas_files(scan.space):
        return scan
    steps = [build_step(scan, uses_hippodeep=True)]
    # A result computed with the weights stays valid after they are deleted.
    if HIPPODEEP_WEIGHTS.list_missing():
        steps.append(build_step(scan, uses_hippodeep=False))
    for step in steps:
        if info := step.read_if_current():
            return replace(scan, segmentation_key=step.key, volumetry=info.volumetry)
    return None


def run_segmentation(scan: PreprocessedScan, context: Context) -> PreprocessedScan:
    """Return `scan` with its segmentation, computed in `context` unless it is up to date."""
    if segmented := find_segmented(scan):
        return segmented
    files = scan.files
    atlas = load_atlas(scan.space)
    assert atlas
    uses_hippodeep = not HIPPODEEP_WEIGHTS.list_missing()
    step = build_step(scan, uses_hippodeep=uses_hippodeep)
    step.discard([get_sidecar_path(files.volumes), files.volumes])
    preprocessing = scan.check.preprocessing
    with tempfile.TemporaryDirectory(dir=context.scratch) as scratch:
        pipeline = T1wPipeline(
            scan.scan.list_files(), preprocessing, device=context.device, scratch=Path(scratch)
        )
        affine = Affine.read(files.get_transform_path(scan.space))
        pipeline.reuse_alignment(Alignment(read_derivative(files.mask), affine))
        result = segment_scan(
            pipeline,
            atlas,
            mask_source=preprocessing.preprocessor,
            hippodeep_path=HIPPODEEP_WEIGHTS.directory / HIPPODEEP_FILE if uses_hippodeep else None,
        )
    sources = [f"bids:raw:{scan.scan.name}"]
    info = SegmentationInfo(sources=sources, description=DESCRIPTION, volumetry=result.volumetry)
    step.finish(info, _write_outputs(scan, result, atlas, sources))
    return replace(scan, segmentation_key=step.key, volumetry=result.volumetry)


def build_step(scan: PreprocessedScan, *, uses_hippodeep: bool) -> Step[SegmentationInfo]:
    """Return the step that segments `scan`, with or without hippodeep's weights."""
    checksums = HIPPODEEP_WEIGHTS.checksums if uses_hippodeep else None
    key = compute_step_key(
        "segment", checksums, upstream_keys=[scan.key], input_paths=find_atlas_files(scan.space)
    )
    return Step(get_sidecar_path(scan.files.segmentation), SegmentationInfo, key)


def describe_rejections(scan_name: str, volumetry: Volumetry) -> str | None:
    """Return a message naming `scan_name` and the rejected regions of `volumetry`, or None."""
    rejected = [region for region in volumetry.regions if region.rejection]
    if not rejected:
        return None
    reported_region = min(rejected, key=lambda region: region.name != "Hippocampus")
    count_suffix = f", nor for {len(rejected) - 1} other regions" if len(rejected) > 1 else ""
    return (
        f"{scan_name}: no volume for the {reported_region.side} "
        f"{reported_region.name.lower()}{count_suffix}. {reported_region.rejection} "
        "See the outlines in the participant's report."
    )


def _write_outputs(
    scan: PreprocessedScan, result: Segmentation, atlas: Atlas, sources: list[str]
) -> list[Path]:
    files = scan.files
    to_template, to_scan = result.warp.write(*files.get_warp_paths(scan.space))
    scan_space = files.source_space or files.modality
    info = TransformInfo(sources=sources, source_space=scan.space, target_space=scan_space)
    write_json(get_sidecar_path(to_scan), info)
    regions = atlas.regions
    label_table = regions.assign(
        index=regions.label, name=regions.side.str.title() + " " + regions.name
    )
    template_labels = IDENTITY.to_template(
        result.template_labels, make_network_grid("brain", 1), order=0
    )
    image_info = ImageInfo(sources=sources, description=DESCRIPTION)
    return [
        to_template,
        to_scan,
        write_image(files.get_segmentation_path(scan.space), template_labels, image_info),
        write_image(files.segmentation, result.labels, None),
        write_table(files.label_names, label_table[["index", "name"]]),
    ]
