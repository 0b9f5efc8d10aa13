"""Datasets of placeholder scans, for tests of discovery and phenotype tables."""

import json
import logging
import tempfile
from pathlib import Path

import pytest

from bids_xai.dataset.task_options import build_task
from bids_xai.execution.context import Context
from bids_xai.settings import Settings


class Dataset:
    def __init__(self, root):
        self.root = root
        self.write_files({"dataset_description.json": {"Name": "x", "BIDSVersion": "1.10.0"}})

    def write_files(self, files):
        """Write `files`: names, or contents by name (text, a JSON dict, or table rows)."""
        for name in files:
            content = files[name] if isinstance(files, dict) else "0"
            if isinstance(content, list):
                content = "".join("\t".join(map(str, row)) + "\n" for row in content)
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(content) if isinstance(content, dict) else content
            (self.root / name).write_text(text)
        return self

    def add_sessions(self, *labels, participant="sub-01"):
        return self.write_files(
            [
                f"{participant}/ses-{label}/anat/{participant}_ses-{label}_T1w.nii"
                for label in labels
            ]
        )

    def build_settings(self, **options):
        defaults = {"bids_dir": self.root, "analysis_level": "group", "skip_bids_validator": True}
        return Settings(output_dir=self.root.with_name("out"), **defaults | options)

    def select_scans(self, **options):
        from bids_xai.dataset.symlink_tree import select_participants
        from bids_xai.workflows.planning.scans import select_scans

        settings = self.build_settings(**options)
        scratch = Path(tempfile.mkdtemp(dir=self.root.parent))
        participants = select_participants(settings.bids_dir, settings.participant_label)
        return select_scans(participants, Context(settings, scratch))

    def read_phenotypes(self, *fields, **options):
        """Return `fields` for each session, sorted by directory name, without using pybids."""
        from bids_xai.dataset.phenotypes import add_phenotypes
        from bids_xai.dataset.scans import Scan

        names = sorted(path.relative_to(self.root) for path in self.root.glob("sub-*/*/anat/*.nii"))
        scans = [Scan(self.root, str(name), *name.parts[:2], "T1w") for name in names]
        settings = self.build_settings(**options)
        phenotypes = [
            scan.phenotype for scan in add_phenotypes(scans, settings, build_task(settings))
        ]
        rows = [tuple(getattr(phenotype, field) for field in fields) for phenotype in phenotypes]
        return rows if len(fields) > 1 else [row[0] for row in rows]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bids_xai"), "propagate", True)
    return Dataset(tmp_path / "bids")
