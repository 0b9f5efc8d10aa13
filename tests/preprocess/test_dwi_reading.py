"""Tests of reading multi-part series and series with scanner-derived maps."""

from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bids_xai.preprocess.dwi.reading import read_series
from bids_xai.workflows.cohort import sample

RNG = np.random.default_rng(0)
B0 = np.pad(RNG.uniform(600, 1400, (18, 18, 18)), 6)
VECTORS = RNG.normal(size=(12, 3))
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)


def make_shell(bval):
    return [
        (B0 * np.exp(-bval * (7e-4 + 4e-4 * vector[0] ** 2)), bval, vector) for vector in VECTORS
    ]


def make_b0_rows(volume=B0):
    return [(volume, 0, np.zeros(3))]


def save_series(stem, rows, *, flipped=False):
    volumes, bvals, bvecs = map(np.array, zip(*rows, strict=True))
    image = nib.Nifti1Image(np.moveaxis(volumes, 0, -1).astype("f4"), np.diag([-4.0, 4, 4, 1]))
    files = [stem.with_suffix(suffix) for suffix in (".nii", ".bval", ".bvec")]
    (image.as_reoriented([[0, 1], [1, -1], [2, 1]]) if flipped else image).to_filename(files[0])
    np.savetxt(files[1], [bvals])
    np.savetxt(files[2], bvecs.T)
    return files


@pytest.mark.parametrize("is_trace_first", [False, True])
def test_trace_map_is_excluded_and_moved_b0_is_retained(tmp_path, is_trace_first):
    trace = make_b0_rows(
        np.exp(np.mean([np.log(volume.clip(1)) for volume, *_ in make_shell(1000)], axis=0))
    )
    rows = make_b0_rows() + make_b0_rows(0.95 * np.roll(B0, 4, axis=1)) + make_shell(1000)
    series = read_series(
        *save_series(tmp_path / "a", trace + rows if is_trace_first else rows + trace)
    )
    assert list(np.flatnonzero(series.unweighted)) == ([1, 2] if is_trace_first else [0, 1])


def test_parts_are_concatenated_with_common_grid_and_gain(tmp_path):
    low = make_b0_rows() + make_shell(1000)
    high = make_b0_rows() + make_shell(2000)
    expected = read_series(*save_series(tmp_path / "whole", low + high + make_b0_rows()))
    amplified = [(3 * volume, bval, vector) for volume, bval, vector in high]
    files = [*save_series(tmp_path / "a", low), *save_series(tmp_path / "b", amplified)]
    actual = read_series(*files, *save_series(tmp_path / "c", make_b0_rows(), flipped=True))
    np.testing.assert_allclose(actual.volumes, expected.volumes, atol=0.05)
    np.testing.assert_allclose(actual.gradients.directions, expected.gradients.directions)
    np.testing.assert_array_equal(actual.unweighted, expected.unweighted)


def test_protocol_selection_counts_longest_series_per_session(monkeypatch):
    def make_table(count):
        return {"bvals": [0, *[1000] * count], "bvecs": [[0, 0, 0], *VECTORS[:count].tolist()]}

    counts = {"1 AP": 12, "1 PA": 10, "2 AP": 12, "2 PA": 10, "3 PA": 10}
    usable = {
        name: SimpleNamespace(
            scan=SimpleNamespace(participant_id=name[0], session_id=None),
            inputs={None: SimpleNamespace(path=count)},
        )
        for name, count in counts.items()
    }
    monkeypatch.setattr(sample, "read_acquired_gradients", make_table)
    cohort = sample.Sample(
        None, pd.DataFrame({"scan": list(counts), "left_out": ""}), usable, {}, None
    )
    assert cohort.select_protocol(None) == make_table(12)
