"""The Boutiques descriptor, generated from the parser so that the two stay consistent."""

import argparse
import math
from pathlib import Path
from typing import Any

from bids_xai import errors
from bids_xai.cli.option_types import BoundedNumber
from bids_xai.cli.parser import LEVEL_SYNONYMS, LEVELS
from bids_xai.core.version import VERSION

# The latest version in the changelog of the BIDS execution specification.
SPEC_VERSION = "0.1.0.dev"
EXCLUDED_OPTIONS = ("demo", "fetch", "export_model", "rewrite_model", "bids_exec_spec")
# The ids that the BIDS execution specification reserves.
RESERVED_IDS = {
    "help": "Help",
    "version": "ToolVersion",
    "bids_dir": "InputDataset",
    "output_dir": "OutputLocation",
    "analysis_level": "AnalysisLevel",
    "participant_label": "SubjectLabel",
    "session_label": "SessionLabel",
}
# Boutiques requires a File to exist before the run, and these directories need not.
CREATED_DIRECTORIES = ("output_dir", "work_dir", "bids_database_dir")
# Their values may be NAME=DIR, which is not a path.
NAMED_PATHS = ("derivatives",)
ERROR_DESCRIPTIONS = {
    errors.InvalidBidsError: "The dataset is not valid BIDS",
    errors.UnknownLevelError: "Unknown analysis level",
    errors.NothingSelectedError: "No scan fits the selection",
    errors.UsageError: "Wrong options",
    errors.BadDataError: "A scan, table or model cannot be used",
    errors.NoInputError: "An input is missing",
    errors.CannotWriteError: "The output cannot be written",
}


def build_descriptor(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Return the Boutiques descriptor of the options of `parser`."""
    inputs = [
        _describe_input(action)
        for action in parser._actions
        if action.help != argparse.SUPPRESS and action.dest not in EXCLUDED_OPTIONS
    ]
    return {
        "name": parser.prog,
        "description": parser.description,
        "tool-version": VERSION,
        "schema-version": "0.5",
        "custom": {"BIDSAppSpecVersion": SPEC_VERSION},
        "command-line": " ".join([parser.prog, *(item["value-key"] for item in inputs)]),
        "inputs": inputs,
        "output-files": [
            {"id": "Outputs", "name": "BIDS derivatives", "path-template": "[OutputLocation]"}
        ],
        "error-codes": [
            {"code": error_type.exit_code, "description": description}
            for error_type, description in ERROR_DESCRIPTIONS.items()
        ],
        "tags": {"domain": ["neuroinformatics", "mri"], "application-type": "bids"},
    }


def _describe_input(action: argparse.Action) -> dict[str, Any]:
    input_id = RESERVED_IDS.get(action.dest) or action.dest.title().replace("_", "")
    item: dict[str, Any] = {
        "id": input_id,
        "name": action.dest.replace("_", " "),
        "description": action.help,
        "value-key": f"[{input_id}]",
        "optional": bool(action.option_strings),
    }
    if action.option_strings:
        item["command-line-flag"] = action.option_strings[-1]
    if action.dest == "bids_dir":  # the specification's form for a positional dataset
        item |= {"list": True, "min-list-entries": 1, "max-list-entries": 1}
        item["description"] += ". A list of one, so its order does not matter"
    elif action.nargs == "+":
        item |= {"list": True, "min-list-entries": 1}
    elif action.nargs == 2:
        item |= {"list": True, "min-list-entries": 2, "max-list-entries": 2}
    return item | _describe_value_type(action)


def _describe_value_type(action: argparse.Action) -> dict[str, Any]:
    if action.nargs == 0:
        return {"type": "Flag"}
    if isinstance(bounds := action.type, BoundedNumber):
        number = {"type": "Number", "integer": bounds.kind is int, "minimum": bounds.low}
        return number if math.isinf(bounds.high) else number | {"maximum": bounds.high}
    levels = (*LEVEL_SYNONYMS, *LEVELS)
    if choices := levels if action.dest == "analysis_level" else action.choices:
        return {"type": "String", "value-choices": list(choices)}
    is_file = action.type is Path and action.dest not in (*CREATED_DIRECTORIES, *NAMED_PATHS)
    return {"type": "File" if is_file else "String"}
