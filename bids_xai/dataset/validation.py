"""Running the BIDS validator, and deciding which of its errors are fatal."""

import json
import logging
import os
import re
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from bids_xai.core.modality import MODALITIES
from bids_xai.errors import InvalidBidsError

logger = logging.getLogger(__name__)

FIX_HINT = "Correct the dataset, or pass --skip-bids-validator."
IMAGE_PATTERN = re.compile(rf"_({'|'.join(MODALITIES)})\.nii(\.gz)?$")
# These errors make a file's participant or session ambiguous. Errors within a scan or table are
# left to this package's readers, which fail only that scan and accept spreadsheet exports.
NAMING_ERRORS = {
    "ALL_FILENAME_RULES_HAVE_ISSUES",
    "DATATYPE_MISMATCH",
    "ENTITY_WITH_NO_LABEL",
    "FILENAME_MISMATCH",
    "INVALID_ENTITY_LABEL",
    "INVALID_LOCATION",
    "MISSING_REQUIRED_ENTITY",
    "NOT_INCLUDED",
}


def validate_dataset(symlink_tree: Path, *, root: Path) -> bool:
    """Validate the files that this run reads, and raise InvalidBidsError on a naming error.

    Args:
        symlink_tree: The directory of symlinks to those files.
        root: The dataset's root, for the paths in messages.

    Returns:
        Whether the validator ran. A validator crash is not an error in the dataset.
    """
    if (issues := _run_validator(symlink_tree)) is None:
        return False
    errors = [issue for issue in issues if issue.get("severity") == "error"]
    if fatal_issues := [issue for issue in errors if _is_fatal(issue)]:
        lines = [_format_issue(issue, root) for issue in fatal_issues[:20]]
        raise InvalidBidsError(
            "\n  ".join([f"{root} is not valid BIDS:", *lines]) + f"\n{FIX_HINT}"
        )
    # The symlink tree omits participants and data types, so dataset-level errors do not apply.
    if counts := Counter(
        error["code"] for error in errors if error.get("location", "").startswith("/sub-")
    ):
        summary = ", ".join(f"{code} ({count})" for code, count in sorted(counts.items()))
        logger.info("The BIDS validator found errors that need not stop this run: %s.", summary)
    return True


def _run_validator(symlink_tree: Path) -> list[dict[str, Any]] | None:
    report_path = symlink_tree.with_name("validation.json")
    command = [
        sys.executable,
        "-c",
        "from bids_validator_deno import cli; cli()",
        str(symlink_tree),
    ]
    options = ["--format", "json", "--ignoreWarnings", "--ignoreNiftiHeaders", "--max-rows", "0"]
    environment = os.environ | {
        "DENO_NO_UPDATE_CHECK": "1",
        "DENO_DIR": str(symlink_tree.parent / "deno"),
    }
    command += [*options, "--outfile", str(report_path)]
    # Set cwd, because a core dump is written to the working directory.
    process = subprocess.run(command, capture_output=True, env=environment, cwd=symlink_tree.parent)
    try:
        return json.loads(report_path.read_bytes())["issues"]["issues"]
    except (OSError, ValueError):
        stderr_text = process.stderr.decode(errors="replace").split("====")[0].replace("#", "")
        has_address_space_limit = (
            resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        )
        logger.warning(
            "The BIDS validator could not run (%s), so the run continues without it.%s",
            " ".join(stderr_text.split())[-300:] or f"exit code {process.returncode}",
            " It reserves more address space than `ulimit -v` allows here."
            * has_address_space_limit,
        )
        return None


def _is_fatal(issue: dict[str, Any]) -> bool:
    return issue["code"] in NAMING_ERRORS and bool(IMAGE_PATTERN.search(issue.get("location", "")))


def _format_issue(issue: dict[str, Any], root: Path) -> str:
    detail = " ".join(issue.get("issueMessage", "").split())
    return f"{root}{issue['location']}: {issue['code']} {detail}".rstrip()
