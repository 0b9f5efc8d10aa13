"""Models and derivatives that release 0.2.0 wrote open without loss or needless recomputation."""

import hashlib
import json
import tarfile
from fnmatch import fnmatch
from pathlib import Path

import format_2_study
import pytest
import studies
import torch

import bids_xai
from bids_xai.explain.methods import METHODS
from bids_xai.files import to_builtins
from bids_xai.models.card import read_card
from bids_xai.models.storage import read_graph
from bids_xai.outputs import records
from bids_xai.outputs.steps import REVISIONS
from bids_xai.outputs.storage import CacheRecord, read_record, write_record

ARCHIVE = Path(__file__).with_name("format-2") / "study.tar.xz"
ARCHIVE_SHA256 = "284ce667ccc4c8d525d29b64f75786499c955fc5bb5d4750a680327d092e39d2"
MODEL_PATHS = ("imported", "out/models/alexnet2dc")
RELEASED_REVISIONS = {
    "align": 1,
    "check": 2,
    "input": 1,
    "segment": 1,
    "repair": 1,
    "predict": 1,
    "explain": 1,
    "field-of-view": 1,
    "evaluate": 2,
}
RELEASED_OCCLUSION_REVISION = 1
DEPENDENCIES = {
    "align": [],
    "input": ["align"],
    "check": ["align"],
    "repair": ["check"],
    "segment": ["check"],
    "predict": ["check", "input"],
    "explain": ["predict", "segment"],
    "field-of-view": ["explain"],
    "evaluate": ["predict", "segment", "explain"],
}
"""The steps whose keys or revisions enter each step's key, in topological order."""
RECORD_FILES = {
    "*_xfm.json": (records.TransformInfo, "align"),
    "*_desc-qc_T1w.json": (records.Check, "repair"),
    "*_desc-preproc_T1w.json": (records.InputInfo, "input"),
    "*_desc-grid*_T1w.json": (records.InputInfo, "input"),
    "*_prediction.json": (records.Prediction, "predict"),
    "*_space-*_heatmap.json": (records.MapInfo, "explain"),
    "*_desc-occlusion_fov.json": (records.ImageInfo, None),
    "*_fov.json": (records.ImageInfo, "field-of-view"),
    "*_metrics.json": (records.Evaluation, "evaluate"),
    "*_desc-occlusion_*.json": (records.MapInfo, None),
    "sub-*.json": (records.ImageInfo, None),
    "model-*.json": (records.ModelInfo, None),
    "scans.json": (records.CohortSummary, None),
    "references.json": (records.ReferencesInfo, None),
    "page.json": (records.ReportInfo, None),
    "run.json": (records.RunInfo, None),
}
"""The first matching pattern gives a file's record type, and the step whose key it holds.

The keys of "page" and "run" digest the templates and the version, so every release changes them.
"""


@pytest.fixture
def root(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "study", filter="data")
    return tmp_path / "study"


def list_records(root):
    """Return the path, record type and step of each JSON record in the output directory."""
    return [
        (path, *next(entry for glob, entry in RECORD_FILES.items() if fnmatch(path.name, glob)))
        for path in sorted(root.glob("out/**/*.json"))
        if path.name not in ("model.json", "dataset_description.json")
    ]


def find_stale_steps():
    stale_steps = {step for step, number in RELEASED_REVISIONS.items() if REVISIONS[step] != number}
    if METHODS["occlusion"].revision != RELEASED_OCCLUSION_REVISION:
        stale_steps.add("explain")
    for step, dependencies in DEPENDENCIES.items():
        if stale_steps.intersection(dependencies):
            stale_steps.add(step)
    if any(method.revision != 1 for method in METHODS.values()):
        stale_steps.add("evaluate")
    return stale_steps


def assert_contains(actual, expected, location):
    """`actual` has every key and value of `expected`. A later release may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location}: {key} is lost"
            assert_contains(actual[key], value, f"{location}/{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{location}/{index}")
    else:
        assert actual == expected, location


def test_archive_is_unchanged():
    assert hashlib.sha256(ARCHIVE.read_bytes()).hexdigest() == ARCHIVE_SHA256


@pytest.mark.parametrize("name", MODEL_PATHS)
def test_model_gives_recorded_logits(root, name):
    model = bids_xai.load_model(root / name)
    actual = model(format_2_study.make_test_images(model.spec.input_shape[1:]))
    expected = torch.tensor(studies.read_json(root / "logits.json")[name])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_cards_and_graph_decode_with_every_key(root):
    for name in MODEL_PATHS:
        stored = studies.read_json(root / name / "model.json")
        assert stored.pop("format_version") == 2
        assert_contains(to_builtins(read_card(root / name)), stored, name)
    stored = json.loads((root / "imported/graph.json").read_text())
    assert_contains(to_builtins(read_graph(root / "imported")), stored, "graph.json")


def test_records_decode_with_every_key(root, tmp_path):
    entries = list_records(root)
    assert {entry[1:] for entry in entries} == set(RECORD_FILES.values())
    for path, record_type, _ in entries:
        stored = studies.read_json(path)
        record = read_record(path, record_type)
        assert record is not None, path
        if "InputDigest" in stored:
            cache_record = {
                key: stored.pop(key) for key in ("FormatVersion", "InputDigest", "Outputs")
            }
            assert_contains(to_builtins(read_record(path, CacheRecord)), cache_record, path)
        write_record(tmp_path / "rewritten.json", record, key=None)
        assert_contains(studies.read_json(tmp_path / "rewritten.json"), stored, path)


def test_rerun_recomputes_only_steps_with_raised_revision(root):
    """A step whose images the archive omits must run again, but must arrive at its stored key."""
    format_2_study.write_dataset(root / "bids")
    stale_steps = find_stale_steps()
    expected_keys = {}
    unchanged_paths = [path for name in MODEL_PATHS for path in (root / name).iterdir()]
    unchanged_paths += root.glob("out/references/*/*")
    for path, _, step in list_records(root):
        if step and step not in stale_steps:
            cache_record = read_record(path, CacheRecord)
            expected_keys[path] = cache_record.input_digest
            outputs = [path.with_name(name) for name in cache_record.outputs]
            if not any(map(format_2_study.is_omitted, outputs)):
                unchanged_paths += [path, *outputs]
    expected_times = {path: path.stat().st_mtime_ns for path in unchanged_paths}

    for command in format_2_study.list_commands(root):
        assert studies.run_cli(*command) == 0

    assert {
        path: read_record(path, CacheRecord).input_digest for path in expected_keys
    } == expected_keys
    assert {path: path.stat().st_mtime_ns for path in expected_times} == expected_times
    assert (root / "out/group.html").exists()
    assert all(
        name in (root / "out/sub-01.html").read_text() for name in ("imported", "alexnet2dc")
    )
