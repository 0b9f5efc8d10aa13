"""Loads derivative images and tables as the types that the reports use."""

from functools import cache
from pathlib import Path

import numpy as np

from bids_xai.core.task import Task
from bids_xai.errors import NoInputError
from bids_xai.outputs.tables import read_output_table
from bids_xai.reports.content import Table, TemplateImage
from bids_xai.reports.volume import Volume
from bids_xai.space.nifti import read_derivative
from bids_xai.space.template_cache import EMBEDDED_SPACE
from bids_xai.space.templates import load_template, make_network_grid


def read_volume(path: Path, dtype: type = np.float32) -> Volume:
    """Read the RAS-aligned image at `path` as a `Volume` of `dtype`."""
    image = read_derivative(path)
    return Volume.from_affine(np.asarray(image.dataobj).astype(dtype, copy=False), image.affine)


def read_report_table(path: Path, output_dir: Path, task: Task | None = None) -> Table:
    """Read the TSV file at `path`, with the columns of `task` and a link from `output_dir`."""
    table = read_output_table(path, task=task).astype(object)
    rows = table.where(table.notna(), None).to_dict("records")
    return Table(rows, path.relative_to(output_dir).as_posix())


@cache
def load_template_image(space: str) -> TemplateImage:
    """Return the template of `space`, or that of `EMBEDDED_SPACE` if it is unavailable.

    Reports may be regenerated on a machine without the template. Each names the one that it shows.
    """
    try:
        image = load_template(space).brain
    except NoInputError:
        return load_template_image(EMBEDDED_SPACE)
    grid = make_network_grid("brain", 1)
    grid_volume = Volume.from_affine(np.empty(grid.shape, bool), grid.affine)
    template = Volume.from_affine(np.asarray(image.dataobj), image.affine)
    return TemplateImage(space, grid_volume.with_voxels(template.resample_to(grid_volume)))
