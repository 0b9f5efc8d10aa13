"""Call a function in a new interpreter, so that it cannot change the state of the caller.

A run sets environment variables, thread counts and random seeds, and its results are bitwise
reproducible only if NumPy and torch are imported with one thread. Unlike `multiprocessing`, this
module never imports the caller's `__main__`, so a script needs no guard.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from typing import Any, cast

from bids_xai.errors import UserError
from bids_xai.execution.scratch import THREAD_VARIABLES
from bids_xai.execution.system_errors import translate_system_errors

CLEANUP_TIMEOUT_SECONDS = 30


def call_in_child_process[Result](function: Callable[[], Result], *, show_progress: bool) -> Result:
    """Call `function` in a child process, and return its result or raise its exception.

    The child's log records are passed to the caller's loggers. If the caller is interrupted or
    killed, the child removes its scratch files and exits.

    Args:
        function: A picklable callable that is not defined in `__main__`.
        show_progress: Whether the child writes the progress bars of its jobs to standard error.

    Raises:
        UserError: If the child exits without a result.
    """
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if not show_progress:
        environment["TQDM_DISABLE"] = "1"
    connection, child_connection = Pipe()
    with child_connection:
        # In a new session, the child does not receive the terminal's SIGINT as a second signal.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(child_connection.fileno())],
            stdin=subprocess.DEVNULL,
            env=environment,
            pass_fds=[child_connection.fileno()],
            start_new_session=True,
        )
    try:
        connection.send(function)
        while isinstance(message := connection.recv(), logging.LogRecord):
            if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                logger.handle(message)
    except (EOFError, ConnectionError):
        raise UserError(
            f"The worker process exited with code {process.wait()} and no result. Code -9 means "
            "that it was killed, usually for lack of memory: allow more, or set mem_mb."
        ) from None
    finally:
        connection.close()
        _wait_or_kill(process)
    if isinstance(message, Exception):
        raise message
    return cast(Result, message)


def _wait_or_kill(process: subprocess.Popen[bytes]) -> None:
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(CLEANUP_TIMEOUT_SECONDS)
    finally:
        process.kill()
        process.wait()


class _ConnectionHandler(QueueHandler):
    """Sends each log record through a `Connection`."""

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(ConnectionError):
            cast(Connection, self.queue).send(record)


def _terminate_on_disconnect(connection: Connection) -> None:
    connection.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve_call(connection: Connection) -> None:
    """Receive one function from `connection`, and send its log records and then its result."""
    logger = logging.getLogger("bids_xai")
    logger.handlers = [_ConnectionHandler(cast(Any, connection))]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        function = connection.recv()
        threading.Thread(target=_terminate_on_disconnect, args=[connection], daemon=True).start()
        with translate_system_errors():
            result = function()
    except Exception as error:
        if not isinstance(error, UserError):
            error.add_note(f"In the worker process:\n{traceback.format_exc()}")
        result = error
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection.send(result)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, ConnectionError):
        _serve_call(Connection(int(sys.argv[1])))
