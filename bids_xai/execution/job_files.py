"""Store a job as files in the scratch directory, so that a process on any node can run it."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bids_xai.execution.context import Context, JobError, describe_error
from bids_xai.execution.devices import retain_freed_memory
from bids_xai.files import write_atomically


@dataclass(frozen=True, order=True)
class JobFile:
    """A pickled job at `path`, with a `.started` marker and a `.result` file next to it."""

    path: Path

    def write(self, function: Callable[[Any, Context], Any], job: object, context: Context) -> None:
        """Pickle the call `function(job, context)` to `path`."""
        self.path.write_bytes(pickle.dumps((function, job, context)))

    def run(self) -> None:
        """Run the job and write its result, which is a `JobError` if the job fails."""
        self.path.with_suffix(".started").touch()
        retain_freed_memory()
        function, job, context = pickle.loads(self.path.read_bytes())
        try:
            result = function(job, context)
        except Exception as error:
            result = JobError(describe_error(error, job))
        self.write_result(result)

    def write_result(self, result: object) -> None:
        with write_atomically(self.path.with_suffix(".result")) as temporary_path:
            temporary_path.write_bytes(pickle.dumps(result))

    @property
    def is_started(self) -> bool:
        return self.path.with_suffix(".started").exists()

    @property
    def is_finished(self) -> bool:
        return self.path.with_suffix(".result").exists()

    def read_result(self) -> Any:
        return pickle.loads(self.path.with_suffix(".result").read_bytes())


OnFinished = Callable[[JobFile], None]
