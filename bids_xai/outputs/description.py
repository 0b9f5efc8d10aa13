"""Initialise the output directory as a BIDS derivatives dataset."""

from pathlib import Path

from bids_xai.core.version import VERSION
from bids_xai.dataset.description import NAME, is_generated_by
from bids_xai.errors import CannotWriteError
from bids_xai.files import is_intact, read_valid_text, write_json, write_text
from bids_xai.outputs.names import get_source_record_path
from bids_xai.outputs.source_dataset import record_source_dataset, require_same_dataset

# The reports, and the kinds of file for which BIDS has no rule yet.
BIDSIGNORE = """\
*.html
log
figures
/group
/models
/references
/stale
*_xfm.*
*_heatmap.*
*_prediction.json
*_regions.*
*_stderr.*
*_fov.*
*_logodds.*
*_dwimap.*
*_means.*
*_desc-qc_T1w.json
*_desc-qc_dwi.json
*_dwiref.*
*_timeseries.*
*_dwi.bval
*_dwi.bvec
*_volumes.*
"""


def prepare_output(output_dir: Path, *, source: Path) -> None:
    """Make a directory a derivatives dataset, and restore its top-level files if they are corrupt.

    Args:
        output_dir: The output directory, which need not exist.
        source: The root of the input dataset.

    Raises:
        CannotWriteError: If it holds another program's dataset, or another dataset's results.
    """
    description_path = output_dir / NAME
    has_run_records = (
        get_source_record_path(output_dir).exists() or (output_dir / ".space").exists()
    )
    needs_description = not description_path.exists() or (
        has_run_records and not is_intact(description_path)
    )
    if not (needs_description or is_generated_by(output_dir, "bids_xai")):
        raise CannotWriteError(
            f"{output_dir} holds a dataset that bids_xai did not write. Use a separate output "
            "directory, such as derivatives/bids_xai."
        )
    require_same_dataset(output_dir, source)
    ignore_path = output_dir / ".bidsignore"
    lines = (read_valid_text(ignore_path) or "").splitlines()
    if missing_lines := [line for line in BIDSIGNORE.splitlines() if line not in lines]:
        write_text(ignore_path, "\n".join([*lines, *missing_lines, ""]))
    if needs_description:
        description = {
            "Name": "bids_xai outputs",
            "BIDSVersion": "1.10.0",
            "DatasetType": "derivative",
            "GeneratedBy": [{"Name": "bids_xai", "Version": VERSION}],
            "DatasetLinks": {"raw": source.as_uri()},
        }
        write_json(description_path, description)
    record_source_dataset(output_dir, source)
