"""Parse the YAML file of --use-plugin."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from bids_xai.errors import UsageError

SUBMIT_COMMANDS = {
    "SLURM": "sbatch",
    "SGE": "qsub",
    "PBS": "qsub",
    "LSF": "bsub",
    "OAR": "oarsub",
    "Condor": "condor_qsub",
}


@dataclass(frozen=True)
class Plugin:
    """A nipype plugin's name and arguments."""

    name: str = "MultiProc"
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def is_cluster(self) -> bool:
        return self.name in SUBMIT_COMMANDS


def read_plugin(path: Path) -> Plugin:
    """Return the plugin in `path`, a file in fMRIPrep's format: `plugin` and `plugin_args`.

    Raises:
        UsageError: If the file is invalid, or the plugin's submit command is not on PATH.
    """
    allowed_names = (*SUBMIT_COMMANDS, "MultiProc", "Linear")
    try:
        content = yaml.safe_load(path.read_bytes())
        name = {name.lower(): name for name in allowed_names}[content["plugin"].lower()]
        arguments = dict(content.get("plugin_args") or {})
    except (yaml.YAMLError, AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path}: expected YAML with `plugin:` one of {', '.join(allowed_names)}, and "
            f"optionally `plugin_args:` ({error})."
        ) from error
    for key in ("n_procs", "max_jobs"):
        if not (isinstance(count := arguments.get(key, 1), int) and count > 0):
            raise UsageError(f"{path}: {key} is a whole number above 0; got {count!r}.")
    if name in SUBMIT_COMMANDS and not shutil.which(SUBMIT_COMMANDS[name]):
        raise UsageError(
            f"{path}: the {name} plugin needs {SUBMIT_COMMANDS[name]}, which is not on PATH. Run "
            "where jobs are submitted, outside any container, or use a job array."
        )
    return Plugin(name, arguments)
