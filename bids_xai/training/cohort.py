"""Labelled scans, read once and then streamed from an uncompressed scratch file."""

import tempfile
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from bids_xai.core.task import BinaryTask, Task
from bids_xai.errors import BadDataError, CannotWriteError
from bids_xai.evaluation.weights import encode_sites

COVARIATES = ("age", "sex")
MIN_AGGREGATE_SIZE = 10
"""A shared model contains no statistic that is computed from fewer participants."""


class ArrayFile:
    """Float32 arrays of one shape, in an unlinked file that is freed even after SIGKILL."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.shape: tuple[int, ...] = ()

    def append(self, array: np.ndarray) -> None:
        self.shape = array.shape
        try:
            self.file.seek(0, 2)
            self.file.write(np.ascontiguousarray(array, dtype=np.float32).data)
            self.file.flush()
        except OSError as error:
            raise CannotWriteError(
                f"{self.directory}: {error.strerror}. Training keeps an uncompressed copy of every "
                "scan there; set --work-dir to a directory with more free space."
            ) from error

    def __getitem__(self, row: int) -> np.ndarray:
        return self.read_rows(int(row), int(row) + 1)[0]

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Map rows `start` to `stop`. Each call has its own mapping, released with the array."""
        offset = start * 4 * int(np.prod(self.shape))
        return np.asarray(
            np.memmap(self.file, np.float32, "c", offset, (stop - start, *self.shape))
        )


class Cohort:
    """Labelled scans, cached under `scratch`.

    Args:
        table: A row per scan: scan, participant_id, label (a class index), age, sex and
            optionally site. A regression has the label 0, and its target under value.
        read: Returns the image (C, X, Y, Z) for a row index.
        scratch: The directory for temporary files.
        template: The template (X, Y, Z) on the images' grid.
        task: What is predicted; by default two classes. Its own covariate is hidden from models.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        read: Callable[[int], np.ndarray],
        *,
        scratch: Path,
        template: np.ndarray | None = None,
        task: Task | None = None,
    ) -> None:
        self.task = task or BinaryTask()
        self.table = table.reset_index(drop=True)
        self.scratch = scratch
        self.template = template
        self.sites = encode_sites(self.table)
        self.labels = self.table.label.to_numpy(dtype=np.int64, copy=True)
        self.participants = self.table.participant_id.to_numpy(dtype=str)
        self.values = np.zeros(0) if self.task.classes else self.table.value.to_numpy(dtype=float)
        covariates = self.table[list(COVARIATES)].astype(float).to_numpy(np.float32, copy=True)
        covariates[:, [name == self.task.covariate for name in COVARIATES]] = np.nan
        self.covariates = covariates
        arrays = self.labels, self.values, self.covariates, self.sites
        self.checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays))
        self._images = ArrayFile(scratch)
        for row in tqdm(range(len(table)), "Reading scans", disable=None, leave=False):
            self._append_image(
                np.ascontiguousarray(read(row), dtype=np.float32), self.table.scan[row]
            )

    def _append_image(self, image: np.ndarray, scan: str) -> None:
        if self._images.shape not in ((), image.shape):
            raise BadDataError(
                f"{scan} has shape {image.shape}, but {self.table.scan[0]} has "
                f"{self._images.shape}. Training needs one grid: use one in template space."
            )
        if not np.isfinite(image).all():
            raise BadDataError(f"{scan} has NaN or infinite voxels. Preprocess it again.")
        self.checksum = zlib.crc32(image.data, self.checksum)
        self._images.append(image)

    def __len__(self) -> int:
        return len(self.table)

    def read_image(self, row: int) -> np.ndarray:
        """Return the image (C, X, Y, Z) at index `row`."""
        return self._images[row]

    def select_rows(self, split: pd.DataFrame, *split_names: str) -> np.ndarray:
        """Return the rows of the participants that `split` assigns to any of `split_names`."""
        participant_ids = split.participant_id[split.split.isin(split_names)]
        return np.flatnonzero(self.table.participant_id.isin(participant_ids))

    def find_usable_covariates(self, rows: np.ndarray) -> np.ndarray:
        """Return for age and sex whether it varies and is present in at least half of `rows`."""
        values = pd.DataFrame(self.covariates[rows])
        return np.array((values.notna().mean() >= 0.5) & (values.nunique() > 1))
