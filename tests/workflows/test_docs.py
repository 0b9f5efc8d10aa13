"""The documentation's commands parse, its examples run, and its links and quotes are valid."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import studies

from bids_xai.cli.parser import build_parser

ROOT = Path(__file__).parents[2]
DOC_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"(?:^|`)(?:\.venv/bin/)?bids_xai ((?:BIDS|--demo|/)[^`#\n]*)", re.MULTILINE)


def read_document(name):
    return (ROOT / "docs" / name).read_text()


def find_code_blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read_document(name), re.DOTALL)


def iterate_source_strings():
    """Yield the package's string literals and f-strings, without docstrings."""
    for path in (ROOT / "bids_xai").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                yield "".join(
                    part.value if isinstance(part, ast.Constant) else "{}" for part in node.values
                )
            elif isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_documented_commands_parse():
    text = "".join(document.read_text() for document in DOC_PATHS)
    commands = COMMAND.findall(text.replace("\\\n", " "))
    assert len(commands) > 10
    for command in commands:
        arguments = build_parser().parse_intermixed_args(shlex.split(command))
        assert "demo" in arguments or arguments.analysis_level in ("participant", "group"), command


def test_troubleshooting_messages_occur_in_source():
    source_strings = list(iterate_source_strings())
    messages = re.findall(r"^### `(.+?)`", read_document("troubleshooting.md"), re.MULTILINE)
    assert len(messages) == read_document("troubleshooting.md").count("\n### ") > 10
    for message in messages:
        pattern = re.compile(".*".join(map(re.escape, message.split("…"))), re.DOTALL)
        assert any(map(pattern.search, source_strings)), message


def test_walkthrough_runs(trained, tmp_path, monkeypatch):
    """The page's code runs in order, with the `trained` study in place of minutes of training."""
    monkeypatch.chdir(tmp_path)
    simulation, *commands = (
        shlex.split(line)
        for block in find_code_blocks("walkthrough.md", "sh")
        for line in block.splitlines()
    )
    _, script, *script_arguments = simulation
    subprocess.run(
        [sys.executable, ROOT / script, *script_arguments, "--participant-count", "1"], check=True
    )
    shutil.copytree(trained[0], "BIDS", dirs_exist_ok=True)
    shutil.copytree(trained[1], "OUT")
    overrides = {
        "participant": ["--preprocessor", "none", "--participant-label", "01", "02"],
        "group": [*studies.TRAIN, "--folds", "1"],
    }
    for _, bids_directory, output_directory, level, *options in commands:
        options += overrides[level]
        assert studies.run_cli(bids_directory, output_directory, level, *options) == 0
    namespace = {}
    exec("\n".join(find_code_blocks("walkthrough.md", "python")), namespace)
    assert namespace["scores"].AD.mean() > namespace["scores"].CN.mean()
    pictures = re.findall(r"\]\(images/(.+?)\)", read_document("walkthrough.md"))
    assert sorted(path.name for path in tmp_path.glob("*.png")) == sorted(pictures)


def test_api_examples_run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("BIDS").symlink_to(trained[0])
    Path("OUT").symlink_to(trained[1])
    namespace = {}
    exec("\n".join(find_code_blocks("api.md", "python")), namespace)
    assert namespace["score"] > 0.5


@pytest.mark.parametrize("document", DOC_PATHS, ids=lambda document: document.name)
def test_relative_links_resolve(document):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", document.read_text())
    assert [target for target in targets if not (document.parent / target).exists()] == []
