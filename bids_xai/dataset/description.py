"""Reading a dataset's dataset_description.json."""

from pathlib import Path
from typing import Any

from bids_xai.errors import BadDataError, InvalidBidsError
from bids_xai.files import read_json

NAME = "dataset_description.json"
SIMULATOR = "bids_xai simulation"


def read_json_object(path: Path) -> dict[str, Any]:
    """A JSON file that a user wrote."""
    try:
        content = read_json(path)
    except (OSError, ValueError, RecursionError) as error:
        raise BadDataError(f"{path}: cannot be read as JSON ({error}). Mend the file.") from error
    if not isinstance(content, dict):
        raise BadDataError(f"{path}: must hold a JSON object, in braces.")
    return content


def require_description(root: Path) -> None:
    if not (root / NAME).exists():
        raise InvalidBidsError(
            f"{root / NAME} is missing. Give the BIDS dataset's top folder, or add that file with "
            '{"Name": "My cohort", "BIDSVersion": "1.10.0"}.'
        )
    try:
        read_json_object(root / NAME)
    except BadDataError as error:
        raise InvalidBidsError(str(error)) from error


def read_generator_names(root: Path) -> list[str]:
    """Return the names of the pipelines that wrote the dataset at `root`; empty if unknown."""
    try:
        description = read_json_object(root / NAME)
        # BIDS 1.4 replaced the draft's PipelineDescription by GeneratedBy.
        generators = description.get("GeneratedBy") or [description["PipelineDescription"]]
        return [str(generator["Name"]) for generator in generators]
    except (BadDataError, KeyError, TypeError):
        return []


def is_generated_by(root: Path, name: str) -> bool:
    return name in read_generator_names(root)


def is_simulated(root: Path) -> bool:
    return is_generated_by(root, SIMULATOR)
