"""A Sphinx extension that replaces each `<!-- generate: NAME -->` line with generated Markdown.

The marker is an HTML comment, so a page also renders as plain Markdown in the repository.
"""

import re

from sphinx.application import Sphinx

from generators.api import generate_api
from generators.docstrings import convert_docstring
from generators.navigation import generate_navigation
from generators.options import generate_columns, generate_labels, generate_options

MARKER_PATTERN = re.compile(r"^<!-- generate: (.*) -->$", re.MULTILINE)
GENERATORS = {
    "api": generate_api,
    "columns": generate_columns,
    "labels": generate_labels,
    "options": generate_options,
}


def expand_markers(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Replace the markers in `source[0]`, and append the navigation to the root document."""
    source[0] = MARKER_PATTERN.sub(lambda marker: GENERATORS[marker[1]](), source[0])
    if document_name == app.config.root_doc:
        source[0] += generate_navigation(source[0])


def setup(app: Sphinx) -> None:
    """Register the extension with `app`."""
    app.connect("source-read", expand_markers)
    # A priority below the default of 500 runs the conversion before napoleon.
    app.connect("autodoc-process-docstring", convert_docstring, priority=400)
