"""Volumes and centiles through the CLI and the API, on real scans."""

import pytest
from real_heads import write_dataset
from studies import get_scan_path, read_tsv, run_cli, write_participants

import bids_xai
from bids_xai.files import read_json
from bids_xai.models.public_files import HIPPODEEP_WEIGHTS

PARTICIPANT_COUNT = 6


def write_ixi_subset(data, root, count):
    participants = read_tsv(data / "ixi/participants.tsv").tail(count).reset_index(drop=True)
    labels = participants.participant_id.str.removeprefix("sub-")
    scans = {label: get_scan_path(data / "ixi", label) for label in labels}
    return write_dataset(root, scans, participants), participants


def get_volumes_path(output_directory, participant_id):
    return output_directory / f"{participant_id}/anat/{participant_id}_seg-cerebra_volumes.tsv"


def test_centiles_match_api_and_follow_controls_and_age(data, tmp_path):
    bids_dir, participants = write_ixi_subset(data, tmp_path / "bids", PARTICIPANT_COUNT)
    output_directory = tmp_path / "out"
    participant_id, age, sex = participants.iloc[0]
    path = get_volumes_path(output_directory, participant_id)

    def read_centile():
        assert run_cli(bids_dir, output_directory, "group", "--model", "none") == 0
        centile = read_tsv(path).set_index("label").centile[99]
        scans = read_tsv(output_directory / "group/scans.tsv").set_index("participant_id")
        assert scans.left_hippocampus_centile[participant_id] == centile
        return centile

    general_centile = read_centile()
    scan = get_scan_path(bids_dir, participant_id.removeprefix("sub-"))
    volumes = bids_xai.measure_volumes(scan, age=age, sex=sex)
    assert volumes.measures["left_hippocampus"].centile == pytest.approx(general_centile, abs=0.1)
    assert list(volumes.table) == list(read_tsv(path))
    assert "Hippocampal volume" in (output_directory / f"{participant_id}.html").read_text()

    write_participants(bids_dir, participants.assign(diagnosis="CN"))
    adapted_centile = read_centile()
    assert read_json(path.with_suffix(".json"))["ControlCount"] == PARTICIPANT_COUNT - 1
    assert adapted_centile != general_centile

    participants.loc[0, "age"] = 90
    write_participants(bids_dir, participants)
    assert read_centile() > general_centile
    assert not (output_directory / "group/controls.tsv").exists()


def test_atlas_hippocampus_is_replaced_once_weights_are_cached(data, tmp_path, monkeypatch, capfd):
    bids_dir, participants = write_ixi_subset(data, tmp_path / "bids", 1)
    path = get_volumes_path(tmp_path / "out", participants.participant_id[0])

    def read_method(home):
        monkeypatch.setenv("BIDS_XAI_HOME", str(home))
        assert run_cli(bids_dir, tmp_path / "out", "participant", "--model", "none") == 0
        return read_json(path.with_suffix(".json"))["HippocampusMethod"]

    assert read_method(tmp_path / "empty") == "atlas"
    assert HIPPODEEP_WEIGHTS.title in capfd.readouterr().err
    assert read_tsv(path).set_index("label").centile[[48, 99]].isna().all()
    assert read_method(data / "models") == "hippodeep"
    assert read_method(tmp_path / "empty") == "hippodeep"
