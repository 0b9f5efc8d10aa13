"""Joining rows to sessions, and each visit's time, order, age and diagnosis."""

from datetime import date, datetime

import pytest

from bids_xai.dataset.dates import parse_dates
from bids_xai.dataset.phenotypes import add_phenotypes
from bids_xai.dataset.task_options import build_task

SESSIONS = "sub-01/sub-01_sessions.tsv"
PARTICIPANT_FILES = {
    "participants.tsv": [("participant_id", "age", "sex", "dx"), ("sub-01", 70, "F", "CN")]
}


@pytest.mark.parametrize(
    ("session_labels", "labels"),
    [
        (("M000", "M048"), ("ses-M00", "ses-M48")),
        (("M000", "M048"), ("bl", "m48")),
        (("M000", "M048"), ("sc", "y4")),
        (("bl", "m48"), ("Baseline", "Month 48")),
        (("01", "02"), ("V1", "visit 2")),
    ],
)
def test_row_is_joined_to_unique_matching_session(dataset, session_labels, labels):
    rows = [("session_id", "age", "dx"), (labels[0], 70, "CN"), (labels[1], 74, "AD")]
    dataset.add_sessions(*session_labels).write_files(PARTICIPANT_FILES | {SESSIONS: rows})
    assert dataset.read_phenotypes("age", "diagnosis") == [(70, "CN"), (74, "AD")]


def test_unmatched_rows_are_logged_and_not_used(dataset, caplog):
    rows = [("session_id", "dx"), ("baseline", "CN"), ("followup", "AD")]
    dataset.add_sessions("1", "2").write_files(PARTICIPANT_FILES | {SESSIONS: rows})
    assert dataset.read_phenotypes("diagnosis", "sex") == [(None, "F")] * 2
    assert "sub-01 baseline, sub-01 followup" in caplog.text


@pytest.mark.parametrize("middle_diagnosis", ["AD", "CN"])
@pytest.mark.parametrize("last_rows", [[("ses-M048", "n/a")], []])
def test_follow_up_does_not_inherit_participant_diagnosis(dataset, middle_diagnosis, last_rows):
    rows = [("session_id", "dx"), ("ses-M000", "CN"), ("ses-M024", middle_diagnosis), *last_rows]
    dataset.add_sessions("M000", "M048").write_files(PARTICIPANT_FILES | {SESSIONS: rows})
    assert dataset.read_phenotypes("diagnosis", "converts") == [
        ("CN", middle_diagnosis == "AD"),
        (None, middle_diagnosis == "AD"),
    ]


def test_participant_diagnosis_applies_if_no_visit_has_one(dataset):
    assert dataset.add_sessions("M000", "M048").write_files(PARTICIPANT_FILES).read_phenotypes(
        "diagnosis"
    ) == ["CN", "CN"]


def test_adnimerge_ages_are_derived_from_baseline_age_and_dates(dataset):
    rows = [
        ("RID", "PTID", "VISCODE", "EXAMDATE", "AGE", "PTGENDER", "DX_bl", "DX"),
        (295, "002_S_0295", "bl", "2006-05-09", 74.3, "Male", "LMCI", "MCI"),
        (295, "002_S_0295", "m06", "2006-11-02", 74.3, "Male", "LMCI", ""),
        (295, "002_S_0295", "m24", "2008-07-23", 74.3, "Male", "LMCI", "Dementia"),
    ]
    dataset.add_sessions("M006", "M024", participant="sub-ADNI002S0295").write_files(
        {"participants.tsv": rows}
    )
    elapsed_days = (date(2008, 7, 23) - date(2006, 11, 2)).days
    assert dataset.read_phenotypes("sex", "diagnosis", "age", "days", "visit") == [
        ("M", None, 74.78, 0, 0),
        ("M", "AD", 76.51, elapsed_days, 1),
    ]


@pytest.mark.parametrize(
    ("labels", "days", "ranks"),
    [
        (("M00", "M06", "M120"), [0, 182.62, 3652.5], [0, 1, 2]),
        (("bl", "m12", "y2"), [0, 365.25, 730.5], [0, 1, 2]),
        (("d0129", "d1000"), [0, 871], [0, 1]),
        (("20190301", "20200301"), [0, 366], [0, 1]),
        (("post", "pre"), [None, 0], [1, 0]),
        (("baseline", "followup", "followup2"), [0, None, None], [0, 1, 2]),
        (("1", "10", "2"), [0, None, None], [0, 2, 1]),
        (("retest", "test"), [None, 0], [1, 0]),
        (("3T", "7T"), [None, None], [None, None]),
        (("010220", "030119"), [None, None], [None, None]),
        (("only",), [0], [0]),
    ],
)
def test_session_labels_determine_days_and_ranks(dataset, labels, days, ranks):
    dataset.add_sessions(*labels)
    assert dataset.read_phenotypes("days", "visit") == list(zip(days, ranks, strict=True))


@pytest.mark.parametrize(
    ("column", "late", "early"),
    [
        ("acq_time", "2021-03-25T08:00:00", "2020-03-25T17:30:00.000Z"),
        ("EXAMDATE", "25/03/2021", "25/03/2020"),
        ("Scan date", "3/25/21", "3/25/20"),
        ("date", "25 March 2021", "25-Mar-20"),
        ("examination_date", "44280", "43915"),
        ("days_since_baseline", "375", "10"),
    ],
)
def test_dates_override_labels_and_determine_ages(dataset, column, late, early):
    rows = [("session_id", column), ("ses-1", late), ("ses-2", early)]
    dataset.add_sessions("1", "2").write_files(PARTICIPANT_FILES | {SESSIONS: rows})
    assert dataset.read_phenotypes("days", "visit", "age") == [(365, 1, 71), (0, 0, 70)]


def test_timeline_uses_scan_dates_of_unselected_sessions(dataset):
    for label, day in (("a", "2022-01-01"), ("b", "2020-01-01"), ("c", "2021-01-01")):
        rows = [("filename", "acq_time"), ("anat/x.nii", f"{day}T09:00:00"), ("anat/y.nii", "n/a")]
        dataset.add_sessions(label).write_files(
            {f"sub-01/ses-{label}/sub-01_ses-{label}_scans.tsv": rows}
        )
    dataset.write_files({SESSIONS: [("session_id", "age"), ("ses-c", 80)]})
    settings = dataset.build_settings()
    scans = dataset.select_scans(session_label=("a",))
    (scan,) = add_phenotypes(scans, settings, build_task(settings))
    assert (scan.phenotype.days, scan.phenotype.visit, scan.phenotype.age) == (731, 2, 81)


def test_ambiguous_date_is_treated_as_missing(dataset, caplog):
    rows = [("session_id", "date"), ("ses-a", "01/02/2020"), ("ses-b", "02/01/2020")]
    dataset.add_sessions("a", "b").write_files(PARTICIPANT_FILES | {SESSIONS: rows})
    assert dataset.read_phenotypes("days", "visit", "age") == [(None, None, None)] * 2
    assert "line 2: '01/02/2020'" in caplog.text
    assert dataset.read_phenotypes("unreadable") == [(), ()]  # these messages appear in reports


def test_date_order_is_inferred_from_consistent_column():
    assert parse_dates(["01/02/2020", "12/25/2020"])["01/02/2020"] == datetime(2020, 1, 2)
    assert "01/02/2020" not in parse_dates(["01/02/2020", "12/25/2020", "25/12/2020"])
    assert parse_dates(["05/05/2020", "soon", "01022020"]) == {"05/05/2020": datetime(2020, 5, 5)}


def test_times_are_derived_from_ages_and_missing_age_is_estimated(dataset):
    rows = [("session_id", "age"), ("ses-M00", 70), ("ses-M12", 71.5), ("ses-M24", "n/a")]
    dataset.add_sessions("M00", "M12", "M24").write_files(PARTICIPANT_FILES | {SESSIONS: rows})
    assert dataset.read_phenotypes("days", "age") == [(0, 70), (547.88, 71.5), (913.12, 72.5)]


def test_participant_age_applies_only_to_first_undated_visit(dataset):
    assert dataset.add_sessions("post", "pre").write_files(PARTICIPANT_FILES).read_phenotypes(
        "age"
    ) == [None, 70]


def test_same_day_sessions_are_ordered_by_time(dataset):
    rows = [("session_id", "acq_time"), ("a", "2020-01-01T15:00:00"), ("b", "2020-01-01T09:00:00")]
    dataset.add_sessions("a", "b").write_files({SESSIONS: rows})
    assert dataset.read_phenotypes("days", "visit") == [(0, 1), (0, 0)]


@pytest.mark.parametrize(
    "levels",
    [
        ("Alzheimer's Disease Group", "Healthy Control Group", "Frontotemporal Dementia Group"),
        ("PATIENTS WITH ALZHEIMER'S DISEASE", "healthy controls (HC)", "Patients"),
    ],
)
def test_level_descriptions_are_case_insensitive(dataset, levels):
    rows = [("participant_id", "Group"), *((f"sub-{code}", code) for code in "ACF")]
    sidecar = {"Group": {"Levels": dict(zip("ACF", levels, strict=True))}}
    for code in "ACF":
        dataset.add_sessions("1", participant=f"sub-{code}")
    dataset.write_files({"participants.tsv": rows, "participants.json": sidecar})
    assert dataset.read_phenotypes("diagnosis") == ["AD", "CN", "F"]


def test_invalid_phenotype_table_is_skipped_with_warning(dataset, caplog):
    rows = [("participant_id", "session_id", "diagnosis"), ("01", "1", "CON"), ("01", "2", "7")]
    files = {
        "phenotype/clinical.tsv": rows,
        "phenotype/clinical.json": {"diagnosis": {"Levels": {"7": "Probable AD"}}},
        "phenotype/notes.tsv": "no header",
    }
    assert dataset.add_sessions("1", "2").write_files(files).read_phenotypes("diagnosis") == [
        "CN",
        "AD",
    ]
    assert "notes.tsv" in caplog.text


def test_oasis_3_columns_are_logged_but_not_selected(dataset, caplog):
    header = ("session_id", "source_session_id", "cdr", "dx1", "sumbox")
    dataset.add_sessions("M000").write_files(
        {SESSIONS: [header, ("ses-M000", "d0129", 1, "AD Dementia", 5)]}
    )
    assert dataset.read_phenotypes("diagnosis") == [None]
    assert "No diagnosis column was found" in caplog.text
    assert ", ".join(header) in caplog.text
    caplog.clear()
    assert dataset.read_phenotypes("diagnosis", diagnosis_column="dx1") == ["AD"]
    assert "someone else's dx1" in caplog.text
