"""The context that every step receives, and the result of a failed job."""

import operator
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from bids_xai.errors import UserError, is_gpu_memory_error, is_write_error
from bids_xai.execution.devices import resolve_device
from bids_xai.settings import Settings

PACKAGE = Path(__file__).parents[1]

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Context:
    """The settings, scratch directory and thread count of a run or job."""

    settings: Settings
    scratch: Path
    threads: int = 1
    """The thread count; greater than 1 if a run has more cores than jobs."""

    @cached_property
    def device(self) -> str:
        return resolve_device(self.settings.device)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return `function(item)` for each of `items`, in order, computed in `threads` threads.

        Unlike torch's intra-op parallelism, this gives bitwise identical results for any thread
        count.
        """
        if self.threads == 1:
            return list(map(function, items))
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(function, items))

    def run_concurrently(self, *tasks: Callable[[], Any]) -> list[Any]:
        """Call the independent `tasks` in `threads` threads, and return their results in order."""
        return self.map(operator.call, tasks)


@dataclass(frozen=True)
class JobError:
    """The result of a job that failed."""

    message: str


def describe_error(error: Exception, subject: object) -> str:
    """Return the message for an `error` that occurred while processing `subject`.

    A write error or GPU memory error is re-raised, because it is not specific to one scan.
    """
    if is_write_error(error) or is_gpu_memory_error(error):
        raise error
    if isinstance(error, UserError):
        return str(error)
    frames = [
        (Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)
    ]
    locations = [
        f"{path.name}:{line_number}" for path, line_number in frames if path.is_relative_to(PACKAGE)
    ]
    return (
        f"{subject}: unexpected {type(error).__name__}: {error} (at {' > '.join(locations[-4:])})"
    )
