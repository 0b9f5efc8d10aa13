"""The sidebar, generated from the lists of links in index.md."""

import re

SECTION_PATTERN = re.compile(r"^## (.+)\n((?:(?!## ).*\n)*)", re.MULTILINE)
ENTRY_PATTERN = re.compile(r"^- \[(.+?)\]\(([\w-]+)\.md\)", re.MULTILINE)


def generate_navigation(index_text: str) -> str:
    """Return a hidden toctree for each section of `index_text`, with the pages that it lists."""
    lines = []
    for caption, section_text in SECTION_PATTERN.findall(index_text):
        entries = [f"{title} <{name}>" for title, name in ENTRY_PATTERN.findall(section_text)]
        lines += ["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *entries, "```"]
    return "\n".join(lines)
