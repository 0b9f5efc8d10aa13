"""A call in a child process passes on its result, errors and log records, and can be cancelled."""

import logging
import os
from functools import partial
from pathlib import Path

import pytest

from bids_xai.errors import CannotWriteError, UserError
from bids_xai.execution.child_process import call_in_child_process

INTERRUPTED_CODE = """
import logging, pathlib, time
try:
    logging.getLogger("bids_xai.test").warning("started")
    time.sleep(60)
finally:
    pathlib.Path(marker).touch()
"""


def call_function(function, *arguments):
    return call_in_child_process(partial(function, *arguments), show_progress=False)


def test_child_has_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert call_function(os.getenv, "OMP_NUM_THREADS") == "1"
    assert os.environ["OMP_NUM_THREADS"] == "4"


def test_unexpected_error_keeps_class_and_traceback():
    with pytest.raises(ValueError, match="In the worker process"):
        call_function(int, "text")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_raises_cannot_write_error():
    with pytest.raises(CannotWriteError, match="No space left"):
        call_function(Path("/dev/full").write_text, "text")


def test_exit_without_result_raises():
    with pytest.raises(UserError, match="exited with code 3"):
        call_function(os._exit, 3)


def test_interrupt_of_caller_lets_child_clean_up(tmp_path, monkeypatch):
    def raise_interrupt(record):
        assert record.getMessage() == "started"
        raise KeyboardInterrupt

    monkeypatch.setattr(logging.getLogger("bids_xai.test"), "filters", [raise_interrupt])
    with pytest.raises(KeyboardInterrupt):
        call_function(exec, INTERRUPTED_CODE, {"marker": tmp_path / "cleaned"})
    assert (tmp_path / "cleaned").exists()
