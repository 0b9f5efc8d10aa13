"""Copy the template and the atlas, and nothing else of TemplateFlow, into a directory.

Files that TEMPLATEFLOW_HOME lacks are downloaded first. The directory then serves as
TEMPLATEFLOW_HOME wherever there is no network.
"""

import argparse
import shutil
from pathlib import Path

from bids_xai.errors import UserError
from bids_xai.space import template_cache as cache
from bids_xai.space.template_source import fetch_templates, find_cached_files

PATTERNS_BY_SPACE = {
    cache.DEFAULT_SPACE: cache.TEMPLATE_FILES,
    cache.ATLAS_SPACE: cache.ATLAS_FILES,
}
NOTICES = ("LICENSE", "template_description.json")


def copy_templates(destination: Path) -> None:
    fetch_templates()
    for space, patterns in PATTERNS_BY_SPACE.items():
        files = find_cached_files(space, patterns)
        source = files[0].parent
        (destination / source.name).mkdir(parents=True, exist_ok=True)
        for path in [*files, *(source / name for name in NOTICES if (source / name).exists())]:
            shutil.copyfile(path, destination / source.name / path.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path)
    try:
        copy_templates(parser.parse_args().destination)
    except UserError as error:
        raise SystemExit(str(error)) from None
