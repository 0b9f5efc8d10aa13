"""`train_models` runs the command's group level."""

import pickle
import shutil
import subprocess
import sys

import pytest
from studies import MODEL

import bids_xai
from bids_xai.api.options import parse_options
from bids_xai.cli.arguments import build_settings
from bids_xai.cli.parser import build_parser
from bids_xai.errors import UsageError
from bids_xai.outputs.storage import read_record
from bids_xai.outputs.tables import read_output_table

SCRIPT_WITHOUT_MAIN_GUARD = """
import logging, os, pickle, signal, sys
import torch
import bids_xai

def get_state():
    logger = logging.getLogger("bids_xai")
    return (
        dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist(),
        signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT),
        list(logger.handlers), logger.level, logger.propagate, list(logging.root.handlers),
    )

train_models = bids_xai.train_models
torch.set_num_threads(3)
state = get_state()
results = train_models(
    *sys.argv[1:], preprocessor="none", template="embedded", width=0.25, epochs=12,
    quality_scans=0, nprocs=1, device="cpu",
)
assert get_state() == state
sys.stdout.buffer.write(pickle.dumps(results))
"""


def test_script_trains_same_model_as_command(trained, tmp_path):
    bids_directory, expected_directory = trained
    output_directory = tmp_path / "out"
    ignored = shutil.ignore_patterns("models", "references", "group*", "*_model-*", "*.html")
    shutil.copytree(expected_directory, output_directory, ignore=ignored)
    (script := tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    process = subprocess.run(
        [sys.executable, script, bids_directory, output_directory], capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    assert b"sub-38" in process.stderr

    results = pickle.loads(process.stdout)
    result = results.models[MODEL]
    expected = read_record(
        expected_directory / f"group/model-{MODEL}_metrics.json", bids_xai.Evaluation
    )
    assert result.evaluation.model.digest == expected.model.digest
    assert (result.evaluation.auc, result.evaluation.intervals) == (
        expected.auc,
        expected.intervals,
    )
    assert result.scans.equals(
        read_output_table(expected_directory / f"group/model-{MODEL}_scans.tsv")
    )
    assert result.directory == output_directory / "models" / MODEL
    assert results.report.is_file()


def test_keywords_give_same_settings_as_command_line(tmp_path):
    directories = [str(tmp_path), str(tmp_path / "out")]
    command_line = (
        "group --architecture resnet-3d alexnet-2dc --folds 5 --leave-one-site-out --ad-labels -1 "
        "--participant-label 01 --quality-scans 0"
    )
    options = {
        "architecture": ["ResNet-3D", "alexnet-2dc"],
        "folds": 5,
        "leave_one_site_out": True,
        "ad_labels": -1,
        "participant_label": "01",
        "quality_scans": 0,
        "overwrite": False,
        "epochs": None,
    }
    arguments = build_parser().parse_intermixed_args(directories + command_line.split())
    assert parse_options(*directories, "group", options) == build_settings(vars(arguments))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold": 5}, "Did you mean folds"),
        ({"help": True}, "not an option"),
        ({"folds": 0}, "must be 1 to 20"),
        ({"participant_label": []}, "at least one"),
        ({"tune_layers": 2}, "needs --fine-tune"),
    ],
)
def test_invalid_option_is_rejected(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        bids_xai.train_models(tmp_path, tmp_path / "out", **options)
