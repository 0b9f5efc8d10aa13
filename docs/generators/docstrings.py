"""Converts the Markdown of Google-style docstrings to the reStructuredText that autodoc parses."""

import re
import textwrap

from sphinx.application import Sphinx

FENCE_PATTERN = re.compile(r"^( *)```(\w+)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
TABLE_PATTERN = re.compile(r"(?:^\|.*\|\n)+", re.MULTILINE)
RETURNS_PATTERN = re.compile(r"^Returns:\n(?: +.*\n)+", re.MULTILINE)


def convert_docstring(
    app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """Convert `lines` in place. The parameters are those of `autodoc-process-docstring`."""
    text = "\n".join(lines) + "\n"
    text = FENCE_PATTERN.sub(_convert_fence, text)
    text = TABLE_PATTERN.sub(_convert_table, text)
    text = RETURNS_PATTERN.sub(_remove_hanging_indent, text)
    if kind in ("attribute", "property") and text.strip():
        # Without this empty type, napoleon would parse the text before a colon as the type.
        text = f": {text}"
    lines[:] = text.splitlines()


def _convert_fence(match: re.Match[str]) -> str:
    indent, language, code = match.groups()
    return f"{indent}.. code-block:: {language}\n\n{textwrap.indent(code, '    ')}"


def _convert_table(match: re.Match[str]) -> str:
    header, _, *rows = match[0].splitlines()
    lines = [".. list-table::", "   :header-rows: 1", ""]
    for row in (header, *rows):
        cells = [cell.strip() for cell in row.strip("|").split("|")]
        lines.append("   * - " + "\n     - ".join(cells))
    return "\n".join(lines) + "\n"


def _remove_hanging_indent(match: re.Match[str]) -> str:
    """Align the lines of a Returns section, which would otherwise parse as a definition list."""
    return re.sub(r"(?m)^ +", "    ", match[0])
