"""The names of the templates, and of their files in TemplateFlow's cache.

A populated cache is read by file name, because importing TemplateFlow's client writes to the home
directory and its first query indexes the whole archive.
"""

import os
import re
from pathlib import Path

from platformdirs import user_cache_dir

DEFAULT_SPACE = "MNI152NLin2009cAsym"
EMBEDDED_SPACE = "MNI152NLin2009aSym"
EMBEDDED_FILE = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
ATLAS_SPACE = "MNI152NLin2009cSym"

# What follows `tpl-<space>_` in each file's name; TemplateFlow spells both res-1 and res-01.
TEMPLATE_FILES = ("res-0?1_T1w.nii.gz", "res-0?1_desc-brain_mask.nii.gz")
ATLAS_FILES = ("res-0?1_atlas-CerebrA_dseg.nii.gz", "atlas-Cerebr?A_dseg.tsv")


def has_atlas(space: str) -> bool:
    """Return whether CerebrA is valid for `space`, as it is for all ICBM 2009 templates.

    Those templates average the same heads at the same scale.
    """
    return space.startswith("MNI152NLin2009")


def are_spaces_compatible(space: str, other: str) -> bool:
    """Return whether an affine to `space` is valid for `other`, as among ICBM 2009 templates."""
    return space == other or (has_atlas(space) and has_atlas(other))


def find_matching_files(space: str, patterns: tuple[str, ...]) -> list[Path]:
    """Return the cache entries of `space` that match `patterns`, including empty placeholders."""
    entries = sorted((get_templateflow_home() / f"tpl-{space}").glob("tpl-*"))
    return [
        path
        for pattern in patterns
        for path in entries
        if re.fullmatch(f"tpl-{space}_{pattern}", path.name)
    ]


def get_templateflow_home() -> Path:
    """Return TemplateFlow's cache directory: `TEMPLATEFLOW_HOME`, or else the user's cache."""
    return Path(os.environ.get("TEMPLATEFLOW_HOME") or user_cache_dir("templateflow"))


def list_cached_template_files() -> list[Path]:
    """Return the cache entries of every template and atlas that a run could use."""
    spaces = sorted(path.name[4:] for path in get_templateflow_home().glob("tpl-MNI152*"))
    return [
        path
        for space in spaces
        for path in find_matching_files(space, TEMPLATE_FILES + ATLAS_FILES)
    ]
