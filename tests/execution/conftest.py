from contextlib import ExitStack

import pytest

from bids_xai.execution.context import Context
from bids_xai.execution.scratch import open_scratch_directory
from bids_xai.settings import Settings


@pytest.fixture
def settings(tmp_path):
    """Return a factory that builds `Settings` from keyword options."""
    directories = {"bids_dir": tmp_path / "bids", "output_dir": tmp_path / "out"}
    return lambda **options: Settings(analysis_level="participant", **directories | options)


@pytest.fixture
def context(settings, monkeypatch):
    """Return a `Context` factory. Scratch directories are closed before `monkeypatch` is undone."""
    with ExitStack() as stack:

        def make_context(**options):
            run_settings = settings(device="cpu", **{"mem_mb": 64_000} | options)
            return Context(run_settings, stack.enter_context(open_scratch_directory(run_settings)))

        yield make_context
