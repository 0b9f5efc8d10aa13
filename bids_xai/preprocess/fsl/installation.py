"""Check that the FSL programs and files used by the fsl preprocessor are installed."""

import os
import shutil
from pathlib import Path

from bids_xai.errors import NoInputError
from bids_xai.files import compute_digest, try_file_digest

# `bet -B` is a shell script that returns a wrong result without error if a dependency is missing.
PROGRAMS = ("bet", "flirt", "dc")
INSTALLED_FILES = (
    *(f"bin/{name}" for name in ("bet2", "fast", "fslmaths", "fslstats", "standard_space_roi")),
    "data/standard/MNI152_T1_2mm.nii.gz",
    "data/standard/MNI152_T1_2mm_brain_mask_dil.nii.gz",
)


def is_fsl_available() -> bool:
    """Return whether all required FSL programs and files are installed."""
    return not _find_missing_dependencies()


def require_fsl() -> None:
    """Raise NoInputError, listing the missing dependencies, unless FSL is fully installed."""
    if missing := _find_missing_dependencies():
        raise NoInputError(
            f"The fsl preprocessor needs {', '.join(missing)}. Install FSL and dc and source "
            "$FSLDIR/etc/fslconf/fsl.sh, or use --preprocessor builtin."
        )


def compute_fsl_digest() -> str:
    """Return a digest of the installed FSL programs and files that preprocessing uses."""
    fsl_directory = Path(os.environ.get("FSLDIR", ""))
    names = ("bin/bet", "bin/flirt", *INSTALLED_FILES)
    return compute_digest([try_file_digest(fsl_directory / name) for name in names])


def _find_missing_dependencies() -> list[str]:
    if not (fsl_directory := os.environ.get("FSLDIR")):
        return ["FSLDIR to be set"]
    return [f"{name} on PATH" for name in PROGRAMS if not shutil.which(name)] + [
        str(Path(fsl_directory, name))
        for name in INSTALLED_FILES
        if not Path(fsl_directory, name).exists()
    ]
