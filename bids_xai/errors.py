"""Errors that the user can correct, with exit codes from the BIDS execution specification.

A message names the file, the cause and the fix.
"""

import errno


class UserError(Exception):
    """An error that is reported by its message alone, without a traceback."""

    exit_code = 1


class InvalidBidsError(UserError):
    exit_code = 16


class UnknownLevelError(UserError):
    exit_code = 17


class NothingSelectedError(UserError):
    exit_code = 18


class UsageError(UserError, ValueError):
    exit_code = 64


class BadDataError(UserError, ValueError):
    exit_code = 65


class SkippedScanError(BadDataError):
    """A valid scan that is not applicable. It is skipped, and the run still succeeds."""


class NoInputError(UserError):
    exit_code = 66


class DownloadUnavailableError(NoInputError):
    """No download could start: there is no network, or the cache is not writable.

    A caller that has a fallback logs a warning and uses it.
    """


class DownloadFailedError(UserError):
    """A download began and failed. It is not a `NoInputError`, so it usually ends the run."""

    exit_code = NoInputError.exit_code


class CannotWriteError(UserError):
    exit_code = 73


def is_write_error(error: BaseException) -> bool:
    """Return whether `error` indicates a full or read-only disk, which aborts the whole run.

    Functions that read inputs convert their permission errors to BadDataError first.
    """
    error_codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
    return isinstance(error, OSError) and error.errno in error_codes


def is_gpu_memory_error(error: BaseException) -> bool:
    """Return whether `error` is a GPU out-of-memory error, which aborts the whole run.

    It is matched by its message, so that torch need not be imported.
    """
    patterns = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(pattern in str(error) for pattern in patterns)
