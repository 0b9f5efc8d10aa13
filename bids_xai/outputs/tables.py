"""Read and write the BIDS TSV tables of the output directory."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from bids_xai.core.task import Task
from bids_xai.files import write_text

TEXT_COLUMNS = {"diagnosis": str, "site": str, "prediction": str}


def write_table(
    path: Path, table: pd.DataFrame, *, task: Task | None = None, simulated: bool = False
) -> Path:
    """Write a TSV file.

    Args:
        path: The file to write.
        table: The rows.
        task: Renames the class-specific columns, such as `probability`.
        simulated: Add a `simulated` column, because a table may be shared without its sidecar.

    Returns:
        `path`.
    """
    table = table.rename(columns=task.output_names if task else {})
    if simulated:
        table = table.assign(simulated=True)
    text_columns = table.select_dtypes(exclude=["number", "bool"]).map(escape_formula)
    write_text(path, table.assign(**text_columns).to_csv(sep="\t", index=False, na_rep="n/a"))
    return path


def escape_formula(cell: Any) -> Any:
    """Return `cell`, prefixed with a quote if a spreadsheet would evaluate it as a formula."""
    if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell):
        return f"'{cell}"
    return cell


def read_output_table(path: Path, *, task: Task | None = None) -> pd.DataFrame:
    """Read the table that `write_table` wrote to `path`, undoing the column renaming of `task`."""
    table = pd.read_csv(
        path, sep="\t", na_values=["n/a"], keep_default_na=False, dtype=TEXT_COLUMNS
    )
    return table.rename(columns=task.input_names if task else {})


def list_task_columns(task: Task) -> list[str]:
    """Return the keys that `Prediction.get_task_columns` can have for `task`."""
    if len(task.classes) > 2:
        return [*task.get_score_columns(), "prediction"]
    return ["age_gap", "corrected_age_gap"] if task.covariate == "age" else []


def is_labelled(scans: pd.DataFrame, task: Task) -> pd.Series:
    """Return a mask of the rows of `scans` that have a class of `task`, or a regression target."""
    return scans.diagnosis.isin(task.classes) if task.classes else scans.value.notna()
