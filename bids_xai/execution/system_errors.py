"""Convert the system errors that a user can correct to the classes of `errors`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bids_xai.errors import CannotWriteError, UserError, is_gpu_memory_error, is_write_error


@contextmanager
def translate_system_errors() -> Iterator[None]:
    """Raise `CannotWriteError` for a full or read-only disk, and `UserError` for a full GPU."""
    try:
        yield
    except OSError as error:
        if not is_write_error(error):
            raise
        failed_path = error.filename or "the output or scratch directory"
        raise CannotWriteError(
            f"Cannot write to {failed_path}: {os.strerror(error.errno or 0)}. Free some space or "
            "choose another directory, then run the same command: finished work is kept."
        ) from error
    except RuntimeError as error:
        if not is_gpu_memory_error(error):
            raise
        raise UserError(
            "The GPU ran out of memory; no scan is at fault. Free it, or pass --nprocs 1 or "
            "--device cpu, then run the same command: finished work is kept."
        ) from error
