"""Longitudinal visits, fine-tuning and the cohort's tables, through the CLI."""

import shutil

import nibabel as nib
import numpy as np
import pytest
import studies
from studies import LESION_MM, MODEL, SPACE, TRAIN, read_json, read_tsv, run_cli

VISITS = {"pre": ("2019-03-01", 0), "mid": ("2019-09-01", 0), "post": ("2022-03-01", 1)}


def get_visit_path(output_dir, session, suffix):
    return output_dir / f"sub-7/ses-{session}/anat/sub-7_ses-{session}_{suffix}"


def get_map_path(output_dir, session, desc, extension):
    return get_visit_path(
        output_dir, session, f"space-{SPACE}_model-{MODEL}_desc-{desc}_heatmap{extension}"
    )


def test_visits_share_references_and_get_change_map(model, tmp_path):
    bids_dir = studies.write_cohort(tmp_path / "bids", 1)
    output_dir = tmp_path / "out"
    for index, (session, (_, lesion)) in enumerate(VISITS.items()):
        studies.write_scan(
            get_visit_path(bids_dir, session, "T1w.nii.gz"),
            anatomy_seed=200,
            lesion=lesion,
            visit=index,
        )
    (bids_dir / "participants.tsv").write_text("participant_id\tage\tsex\nsub-7\t64\tF\n")
    rows = "".join(f"ses-{name}\t{date}\n" for name, (date, _) in sorted(VISITS.items()))
    (bids_dir / "sub-7/sub-7_sessions.tsv").write_text("session_id\tacq_time\n" + rows)
    command = (
        bids_dir,
        output_dir,
        "participant",
        "--model",
        model,
        "--explainer",
        "swap",
        "--participant-label",
        7,
    )
    assert run_cli(*command) == 0

    scores = [
        read_json(get_visit_path(output_dir, session, f"model-{MODEL}_prediction.json"))
        for session in VISITS
    ]
    assert [score["Prediction"] for score in scores] == ["CN", "CN", "AD"]
    assert [score["Age"] for score in scores] == pytest.approx([64, 64.5, 67], abs=0.05)
    maps = [read_json(get_map_path(output_dir, session, "swap", ".json")) for session in VISITS]
    assert {(map_info["ReferenceClass"], map_info["ReferenceSet"]) for map_info in maps} == {
        ("CN", maps[0]["ReferenceSet"])
    }
    unchanged, changed = (
        get_map_path(output_dir, session, "change", ".nii.gz") for session in ("mid", "post")
    )
    assert np.linalg.norm(studies.find_peak_mm(changed) - LESION_MM) < 10
    assert abs(nib.load(unchanged).get_fdata()).max() < 0.1 * nib.load(changed).get_fdata().max()
    assert not get_map_path(output_dir, "pre", "change", ".json").exists()
    report = (output_dir / "sub-7.html").read_text()
    assert sorted(
        VISITS, key=lambda session: report.index(f'id="sub-7_ses-{session}_T1w"')
    ) == list(VISITS)
    assert (
        "Years since the first visit"
        in (output_dir / "sub-7/figures/sub-7_desc-score.svg").read_text()
    )
    assert not any(b"2019-03" in content for content in studies.read_contents(output_dir).values())

    previous_times = studies.get_modification_times(output_dir)
    assert run_cli(*command, "--session-label", "post") == 0
    assert not any(
        "heatmap" in name for name in studies.find_modified_files(output_dir, previous_times)
    )
    shutil.rmtree(bids_dir / "sub-7/ses-pre")
    assert run_cli(*command, "--session-label", "post") == 0
    assert "Change since" not in (output_dir / "sub-7.html").read_text()


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    """Sixteen external participants, with a model fine-tuned on them and their maps."""
    root = tmp_path_factory.mktemp("tuned")
    bids_dir = studies.write_cohort(root / "bids", 16, seed_offset=300)
    output_dir = root / "out"
    group = (
        bids_dir,
        output_dir,
        "group",
        "--fine-tune",
        model,
        "--folds",
        2,
        "--explainer",
        "swap",
    )
    assert run_cli(*group, "--quality-scans", 0) == 0
    assert run_cli(bids_dir, output_dir, "participant", "--explainer", "swap") == 0
    assert run_cli(*group, "--quality-scans", 5) == 0
    return bids_dir, output_dir


def test_fine_tuned_model_is_evaluated_and_reported(tuned):
    metrics = read_json(tuned[1] / f"group/model-{MODEL}tuned_metrics.json")
    assert (metrics["auc"], metrics["model"]["tuned_from"]) == (1, MODEL)
    assert metrics["explanations"]["swap"]["fold_agreement"] > 0.5
    assert "ridge regression" in (tuned[1] / "group.html").read_text()


def test_fine_tuning_rejects_source_training_participants(study, model, capsys):
    assert run_cli(*study, "group", *TRAIN, "--fine-tune", model) == 65
    assert "would be no fair test" in capsys.readouterr().err


def test_tables_list_every_scan_and_class_difference_peaks_at_lesion(tuned):
    output_dir = tuned[1]
    name = f"{MODEL}tuned"
    scans, evidence = (
        read_tsv(output_dir / f"group/{table}.tsv") for table in ("scans", "evidence")
    )
    assert scans.log_odds.tolist() == pytest.approx(
        [
            studies.read_prediction(output_dir, label[4:], name)["LogOddsAD"]
            for label in scans.participant_id
        ]
    )
    participant_regions = read_tsv(
        output_dir / f"sub-03/anat/sub-03_model-{name}_desc-swap_regions.tsv"
    )
    assert (
        evidence.query("participant_id == 'sub-03'").evidence.tolist()
        == participant_regions.evidence.tolist()
    )
    assert len(scans) == evidence.scan.nunique() == 16
    t_map_path, p_map_path = (
        output_dir / f"group/model-{name}_space-{SPACE}_stat-{statistic}_desc-swap_statmap.nii.gz"
        for statistic in "tp"
    )
    assert np.linalg.norm(studies.find_peak_mm(t_map_path) - LESION_MM) < 20
    assert 0 < (nib.load(p_map_path).get_fdata() < 0.05).mean() < 0.1


def test_unlabelled_cohort_is_summarised(external_dataset, model, tmp_path):
    output_dir = tmp_path / "out"
    studies.write_participants(
        external_dataset, read_tsv(external_dataset / "participants.tsv").drop(columns="diagnosis")
    )
    assert run_cli(external_dataset, output_dir, "group") == 65
    assert (
        run_cli(
            external_dataset, output_dir, "participant", "--model", model, "--explainer", "swap"
        )
        == 0
    )
    assert "group.html" not in (output_dir / "sub-01.html").read_text()
    for options in ((), ("--model", model)):
        assert run_cli(external_dataset, output_dir, "group", *options) == 0
        report = (output_dir / "group.html").read_text()
        assert (
            "a summary of 2 scans" in report and "Left out" not in report and "No AUC" not in report
        )
        assert read_tsv(output_dir / "group/scans.tsv").prediction.tolist() == ["AD", "CN"]
    assert 'href="group.html"' in (output_dir / "sub-01.html").read_text()


def test_model_none_summarises_qc_despite_corrupt_scan(external_dataset, tmp_path):
    output_dir = tmp_path / "out"
    scan = external_dataset / "sub-02/anat/sub-02_T1w.nii.gz"
    truncated_content = scan.read_bytes()[:2000]
    scan.unlink()
    scan.write_bytes(truncated_content)
    assert (
        run_cli(external_dataset, output_dir, "group", "--model", "none", *studies.PREPROCESS) == 65
    )
    assert (
        read_tsv(output_dir / "group/scans.tsv").set_index("participant_id").qc["sub-01"] == "pass"
    )


def test_model_none_rerun_is_skipped_until_phenotypes_change(external_dataset, tmp_path):
    command = external_dataset, tmp_path / "out", "group", "--model", "none", *studies.PREPROCESS
    table = tmp_path / "out/group/scans.tsv"
    assert run_cli(*command) == 0
    expected_mtime = table.stat().st_mtime_ns
    assert run_cli(*command) == 0
    assert table.stat().st_mtime_ns == expected_mtime
    studies.write_participants(
        external_dataset, read_tsv(external_dataset / "participants.tsv").assign(age=[81, 82])
    )
    assert run_cli(*command) == 0
    assert read_tsv(table).age.tolist() == [81, 82]


def test_groups_table_includes_other_diagnoses(trained):
    groups = read_tsv(trained[1] / f"group/model-{MODEL}_groups.tsv").set_index("diagnosis")
    assert groups["median"]["MCI"] == pytest.approx(
        studies.read_prediction(trained[1], "37")["ProbabilityAD"]
    )
