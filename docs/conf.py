"""The Sphinx configuration of the manual. `make docs` builds it, and fails on any warning."""

import sys
from pathlib import Path

from bids_xai.core.version import VERSION

sys.path.insert(0, str(Path(__file__).parent))

project = "bids_xai"
release = VERSION
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generators"]

# Links use GitHub's heading anchors, so that they also resolve in the repository.
myst_heading_anchors = 6
# The conversion would replace the two hyphens of an option with a dash.
smartquotes = False

# Docstrings mark code with single backticks.
default_role = "literal"
# A second pass for NumPy style would parse the text before a colon as a type.
napoleon_numpy_docstring = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
