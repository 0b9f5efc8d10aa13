"""The entry point: runs an analysis level, and converts its outcome to an exit code.

Each command imports its workflow when it runs, so that `--help` imports none.
"""

import io
import json
import logging
import signal
import sys
from collections.abc import Sequence

from bids_xai.cli.arguments import build_settings
from bids_xai.cli.boutiques import build_descriptor
from bids_xai.cli.parser import build_parser
from bids_xai.errors import UsageError, UserError
from bids_xai.execution.system_errors import translate_system_errors
from bids_xai.settings import Settings

logger = logging.getLogger("bids_xai")

INTERRUPTED_EXIT_CODE = 130


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + super().format(record)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments `argv` (default: `sys.argv`); return the exit code."""
    _configure_logging()
    # Slurm and `docker stop` send SIGTERM; handle it like SIGINT, so that cleanup runs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with translate_system_errors():
            _run_command(argv)
    except UserError as error:
        logger.error("%s", error)
        return error.exit_code
    except KeyboardInterrupt:
        logger.error("Interrupted. Run the same command to resume.")
        return INTERRUPTED_EXIT_CODE
    return 0


def _run_command(argv: Sequence[str] | None) -> None:
    parser = build_parser()
    arguments = vars(parser.parse_intermixed_args(argv))
    if arguments.pop("bids_exec_spec", False):
        print(json.dumps(build_descriptor(parser), indent=2))
    elif arguments.pop("fetch", False):
        from bids_xai.workflows.run import run_fetch  # noqa: PLC0415

        run_fetch(nprocs=arguments.get("nprocs"), work_directory=arguments.get("work_dir"))
    elif directories := arguments.pop("export_model", None):
        from bids_xai.workflows.export import export_model  # noqa: PLC0415

        export_model(
            *directories,
            device=arguments.get("device", "auto"),
            work_directory=arguments.get("work_dir"),
        )
    elif "rewrite_model" in arguments:
        raise UsageError(
            "--rewrite-model was removed, because its copy still revealed the training "
            "participants. Run `bids_xai --export-model OUT/models/NAME DIRECTORY`."
        )
    else:
        _run_level(build_settings(arguments))


def _run_level(settings: Settings) -> None:
    from bids_xai.workflows.run import run_group, run_participant, run_reports_only  # noqa: PLC0415

    if settings.reports_only:
        run_reports_only(settings)
    elif settings.analysis_level == "participant":
        run_participant(settings)
    elif settings.analysis_level == "group":
        run_group(settings)
    else:
        from bids_xai.workflows.demo import run_demo  # noqa: PLC0415

        run_demo(settings)


def _configure_logging() -> None:
    """Log progress and results to standard output, and warnings and errors to standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode table text
        sys.stdout.reconfigure(errors="backslashreplace")
    stdout_handler = logging.StreamHandler(sys.stdout)
    stderr_handler = logging.StreamHandler(sys.stderr)
    stdout_handler.addFilter(lambda record: record.levelno <= logging.INFO)
    stderr_handler.setLevel(logging.WARNING)
    stderr_handler.setFormatter(Formatter())
    logger.handlers = [stdout_handler, stderr_handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
