"""The options reference, generated from the parser and the phenotype tables' vocabulary."""

import argparse
import math
import re
from collections.abc import Iterable, Mapping

from bids_xai.cli.option_types import BoundedNumber
from bids_xai.cli.parser import build_parser
from bids_xai.dataset import phenotype_columns, phenotype_parsing

FLAG_PATTERN = re.compile(r"(--[a-z][a-z-]*[a-z])")
MARKUP_PATTERN = re.compile(r"[\\`*_<\[]")


def generate_options() -> str:
    """Return the usage, and a section for each argument group of the parser."""
    parser = build_parser()
    usage_lines = [line.strip() for line in parser.usage.splitlines()]
    lines = ["```text", *usage_lines, "```"]
    for group in parser._action_groups:
        lines.append(f"## {group.title.capitalize()}")
        lines += [
            _format_option(action, _find_aliases(action, group._group_actions))
            for action in group._group_actions
            if action.help != argparse.SUPPRESS
        ]
    return "\n".join(lines)


def generate_columns() -> str:
    """Return a table of the column names that are recognised in phenotype tables."""
    names = {
        field.capitalize(): columns for field, columns in phenotype_columns.DEFAULT_COLUMNS.items()
    }
    names["Date"] = phenotype_columns.DATE_COLUMNS
    names["Time since baseline"] = phenotype_columns.OFFSET_COLUMNS
    return _format_table("Column names", names)


def generate_labels() -> str:
    """Return a table of the default labels of each diagnosis and sex."""
    labels = {
        "AD": phenotype_parsing.AD_LABELS,
        "CN": phenotype_parsing.CN_LABELS,
        "Female": phenotype_parsing.FEMALE_LABELS,
        "Male": phenotype_parsing.MALE_LABELS,
    }
    return _format_table("Default labels", labels)


def _find_aliases(action: argparse.Action, actions: Iterable[argparse.Action]) -> list[str]:
    """Return the hidden flags of `action` among `actions`, without their underscore spellings."""
    return [
        flag
        for candidate in actions
        if candidate.dest == action.dest and candidate is not action
        for flag in candidate.option_strings
        if "_" not in flag
    ]


def _format_option(action: argparse.Action, aliases: list[str]) -> str:
    """Return the `option` directive of `action`: its flags, help, bounds and `aliases`."""
    signature = ", ".join(action.option_strings) or action.dest
    if action.option_strings and action.nargs != 0:
        signature += " " + argparse.HelpFormatter("")._format_args(action, action.dest.upper())
    sentences = [action.help]
    if isinstance(bounds := action.type, BoundedNumber):
        is_unbounded = math.isinf(bounds.high)
        sentences.append(
            f"At least {bounds.low}" if is_unbounded else f"From {bounds.low} to {bounds.high}"
        )
    if aliases:
        sentences.append(f"Also spelt {', '.join(aliases)}")
    escaped_text = MARKUP_PATTERN.sub(r"\\\g<0>", ". ".join(sentences))
    description = FLAG_PATTERN.sub(r"`\1`", escaped_text)
    # A main index entry ranks the option first in a search for its flag.
    index_entries = [f"```{{index}} ! {flag}\n```" for flag in action.option_strings]
    return "\n".join([*index_entries, f"```{{option}} {signature}", "", f"{description}.", "```"])


def _format_table(heading: str, rows: Mapping[str, Iterable[str]]) -> str:
    """Return a Markdown table of `rows`, with each row's values as code under `heading`."""
    lines = [f"| Value | {heading} |", "|---|---|"]
    lines += [f"| {name} | `{'`, `'.join(values)}` |" for name, values in rows.items()]
    return "\n".join(lines)
