"""Migrate derivatives of format 1, in which one record covered all preprocessing steps."""

from dataclasses import asdict
from pathlib import Path

import msgspec

from bids_xai.core.input_spec import InputSpec, Preprocessing
from bids_xai.core.task import decode_task
from bids_xai.files import compute_digest, get_sidecar_path, read_json
from bids_xai.outputs.names import ScanFiles
from bids_xai.outputs.records import Check, InputInfo, TransformInfo
from bids_xai.outputs.steps import compute_step_key
from bids_xai.outputs.storage import CacheRecord, read_record, write_record


def read_format_1_input(files: ScanFiles) -> InputSpec | None:
    """Return the only input spec of `files` if they are in format 1, else None."""
    cache_record = read_record(files.qc, CacheRecord)
    if cache_record is None or cache_record.format_version != 1 or not cache_record.input_digest:
        return None
    return msgspec.convert(read_json(files.qc)["Preprocessing"], InputSpec)


def migrate_preprocessing(
    files: ScanFiles, preprocessing: Preprocessing, *, content_digest: str, align_key: str
) -> None:
    """Write current cache keys for a format 1 mask, affine and input, if they are up to date.

    Args:
        files: The scan's derivatives.
        preprocessing: The preprocessing options of this run.
        content_digest: The digest of the raw files.
        align_key: The key of the align step at revision 1, which produced format 1.
    """
    spec = read_format_1_input(files)
    cache_record = read_record(files.qc, CacheRecord)
    check = read_record(files.qc, Check)
    if not (spec and cache_record and check and check.preprocessing == preprocessing):
        return
    expected_key = compute_digest(content_digest, read_json(files.qc)["Preprocessing"])
    if cache_record.input_digest != expected_key or not cache_record.has_intact_outputs(
        files.directory
    ):
        return
    image_path = files.get_input_path(None if spec.is_native else preprocessing.space)
    transform_path = files.get_transform_path(preprocessing.space)
    input_info = msgspec.structs.replace(_read_sidecar(image_path, InputInfo), input=spec)
    gradient_paths = [
        image_path.with_name(name)
        for name in cache_record.outputs
        if name.endswith((".bval", ".bvec"))
    ]
    input_key = compute_step_key("input", asdict(spec), upstream_keys=[align_key], revision=1)
    write_record(
        get_sidecar_path(image_path),
        input_info,
        key=input_key,
        outputs=[image_path, *gradient_paths],
    )
    transform_info = _read_sidecar(transform_path, TransformInfo)
    write_record(
        get_sidecar_path(transform_path),
        transform_info,
        key=align_key,
        outputs=[transform_path, files.mask],
    )


def _read_sidecar[Record: msgspec.Struct](path: Path, record_type: type[Record]) -> Record:
    return msgspec.convert(read_json(get_sidecar_path(path)), record_type, dec_hook=decode_task)
