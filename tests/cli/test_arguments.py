"""Options and exit codes."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from bids_xai.cli.arguments import build_settings
from bids_xai.cli.main import main
from bids_xai.cli.parser import build_parser
from bids_xai.settings import Settings

ROOT = Path(__file__).parents[2]


def parse_settings(*arguments):
    return build_settings(vars(build_parser().parse_intermixed_args(list(map(str, arguments)))))


def test_every_setting_has_option_with_underscore_alias():
    flags = {flag for action in build_parser()._actions for flag in action.option_strings}
    for field in fields(Settings)[3:]:
        assert {f"--{field.name}", f"--{field.name.replace('_', '-')}"} <= flags


def test_parser_accepts_aliases_from_other_bids_apps(tmp_path):
    positionals = (tmp_path, tmp_path / "derivatives/out", "participant")
    expected = parse_settings(
        *positionals, "--participant-label", "01", "02", "--nprocs", 3, "--skip-bids-validator"
    )
    actual = parse_settings(
        *positionals, "--participant_label", "01,02", "--n_cpus=3", "--skip_bids_validation"
    )
    assert expected == actual
    assert (expected.participant_label, expected.nprocs, expected.skip_bids_validator) == (
        ("01", "02"),
        3,
        True,
    )
    assert parse_settings(*positionals, "--modality", "t1w").modality == ("T1w",)


def test_parser_accepts_execution_specification_levels_and_labels(tmp_path):
    (labels_path := tmp_path / "people.txt").write_text("\ufeffparticipant_id\r\n01\r\nsub-02\r\n")
    positionals = (tmp_path, tmp_path / "out")
    settings = parse_settings(
        *positionals, "subject", "--subject-label", labels_path, tmp_path / "sub-03/"
    )
    assert settings.participant_label == ("01", "sub-02", "sub-03")
    assert (settings.analysis_level, parse_settings(*positionals, "dataset").analysis_level) == (
        "participant",
        "group",
    )


def test_derivatives_option_accepts_fmriprep_syntax(tmp_path):
    directories = tmp_path / "a", tmp_path / "old/fmriprep", tmp_path / "caps/subjects"
    for directory in directories:
        (directory / "sub-01").mkdir(parents=True)
    arguments = f"smriprep={directories[0]}", tmp_path / "old", tmp_path / "caps"
    assert (
        parse_settings(tmp_path, tmp_path / "out", "group", "--derivatives", *arguments).derivatives
        == directories
    )


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("", 64, "--demo"),
        ("raw out session", 17, "participant or group"),
        ("absent out group", 66, "absent"),
        ("raw raw participant", 64, "never written to"),
        ("raw link participant", 64, "never written to"),
        ("raw raw/sub-01/x participant", 64, "never written to"),
        ("raw out group --epochs 0", 64, "at least 1"),
        ("raw out group --patch-size nan", 64, "--patch-size"),
        ("raw out group --patch-stride 30", 64, "--patch-size"),
        ("raw out group --model-name a_b", 64, "letters and digits"),
        ("raw out participant --explainer none swap", 64, "give it alone"),
        ("raw out participant --explainer guided-backprop --template embedded", 64, "ReLU"),
        ("raw out group --class-names a A", 64, "--class-names"),
        ("raw out group --colour", 64, "--colour"),
        ("raw out participant --participant-label ,", 64, "empty"),
        ("raw out participant --participant-label 02", 18, "sub-02"),
        ("raw out participant --participant-label lists/a.txt", 66, "lists/a.txt: not found"),
        ("raw out participant --derivatives other", 66, "no sub- directories"),
        ("raw out participant --modality dwi", 18, "no dwi scan"),
        ("raw out participant --model absent", 66, "--model"),
        ("raw out participant --model raw", 66, "holds no model"),
        ("raw out participant --reports-only", 66, "no results"),
        ("raw/sub-01 out participant", 16, "dataset_description.json"),
        ("raw file/out participant --template embedded", 73, "file"),
        ("raw other participant --template embedded", 73, "did not write"),
        ("raw out group", 65, "found 0 AD and 0 CN"),
    ],
)
def test_invalid_input_returns_exit_code_and_message(
    tmp_path, monkeypatch, capsys, arguments, code, message
):
    monkeypatch.chdir(tmp_path)
    for name in (
        "raw/sub-01/anat/sub-01_T1w.nii",
        "raw/dataset_description.json",
        "other/dataset_description.json",
        "file",
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("{}")
    Path("link").symlink_to("raw")
    assert main(arguments.split()) == code
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_version_option_reads_version_file_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", str(ROOT / "run.py"), "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["bids_xai", (ROOT / "version").read_text().strip()]
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"numpy", "torch", "pandas", "nipype", "bids"}
