"""Convert keyword arguments to settings, with the command's parser and validation."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from os import PathLike
from pathlib import Path

from bids_xai.cli.arguments import build_settings
from bids_xai.cli.parser import build_parser
from bids_xai.dataset.phenotype_parsing import FEMALE_LABELS, MALE_LABELS, MAX_AGE_YEARS
from bids_xai.dataset.scans import Phenotype
from bids_xai.errors import UsageError
from bids_xai.settings import Settings

StrPath = str | PathLike[str]

OPTION_NAMES = {field.name for field in fields(Settings)} - {
    *("bids_dir", "output_dir", "analysis_level", "reports_only")
}
SEX_SPELLINGS = {
    label.lower(): labels[0] for labels in (FEMALE_LABELS, MALE_LABELS) for label in labels
}


def parse_options(
    bids_directory: StrPath, output_directory: StrPath, level: str, options: Mapping[str, object]
) -> Settings:
    """Return the settings of the command with these three arguments and `options`.

    Args:
        bids_directory: The input dataset.
        output_directory: The directory for derivatives.
        level: "participant" or "group".
        options: The values by option name, with underscores for hyphens. True sets a flag, an
            iterable gives several values, and None or False leaves the default.

    Raises:
        UserError: If the command would reject the arguments.
    """
    arguments = [_format_value(Path(bids_directory)), _format_value(Path(output_directory)), level]
    for name, value in options.items():
        if name not in OPTION_NAMES:
            matches = difflib.get_close_matches(name, sorted(OPTION_NAMES), n=1)
            advice = f"Did you mean {matches[0]}?" if matches else "See bids_xai --help."
            raise UsageError(f"{name} is not an option of a run. {advice}")
        arguments += _format_option(f"--{name.replace('_', '-')}", value)
    return build_settings(vars(build_parser().parse_intermixed_args(arguments)))


def _format_option(flag: str, value: object) -> list[str]:
    if value is None or value is False:
        return []
    if value is True:
        return [flag]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [flag, *map(_format_value, value)]
    return [f"{flag}={_format_value(value)}"]


def _format_value(value: object) -> str:
    # An absolute path is never parsed as an option or as a published model's name.
    return str(Path(value).expanduser().absolute() if isinstance(value, PathLike) else value)


def parse_phenotype(age: float | None, sex: str | None, site: str | None = None) -> Phenotype:
    """Return the phenotype of `age`, `sex` and `site`, or raise `UsageError`.

    NaN, which pandas uses for an empty cell, counts as None.
    """
    age_text, sex_text, site_text = (
        None if value is None or str(value) in ("nan", "<NA>") else str(value)
        for value in (age, sex, site)
    )
    if sex_text is not None and sex_text.lower() not in SEX_SPELLINGS:
        raise UsageError(f'sex must be "F", "M" or None; got {sex!r}.')
    if age_text is not None and not _is_valid_age(age_text):
        raise UsageError(f"age must be a number of years up to {MAX_AGE_YEARS}; got {age!r}.")
    return Phenotype(
        age=None if age_text is None else float(age_text),
        sex=None if sex_text is None else SEX_SPELLINGS[sex_text.lower()],
        site=site_text,
    )


def _is_valid_age(text: str) -> bool:
    try:
        return 0 < float(text) <= MAX_AGE_YEARS
    except ValueError:
        return False
