"""Which table, row and column give a scan its diagnosis and age."""

import tempfile
from datetime import date, timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bids_xai.core.task import RegressionTask
from bids_xai.dataset.phenotype_parsing import CellParser
from bids_xai.dataset.phenotypes import Phenotypes
from bids_xai.dataset.task_options import build_task
from bids_xai.errors import UsageError

SESSIONS = "sub-01/sub-01_sessions.tsv"
deterministic_settings = settings(
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def add_dated_sessions(dataset, dates):
    for label, day in dates.items():
        rows = [("filename", "acq_time"), ("anat/x_T1w.nii", f"{day}T09:00:00")]
        dataset.add_sessions(label).write_files(
            {f"sub-01/ses-{label}/sub-01_ses-{label}_scans.tsv": rows}
        )
    return dataset


def add_participants(dataset, count):
    for number in range(1, count + 1):
        dataset.add_sessions("1", participant=f"sub-{number:02}")
    return dataset


def resolve_participant(dataset, participant="sub-01", **options):
    run_settings = dataset.build_settings(**options)
    return Phenotypes(run_settings, build_task(run_settings)).resolve_participant(participant)


def create_cell_parser(dataset, **options):
    run_settings = dataset.build_settings(**options)
    return CellParser(run_settings, build_task(run_settings))


def create_sibling_dataset(dataset):
    return type(dataset)(Path(tempfile.mkdtemp(dir=dataset.root.parent)))


@pytest.mark.parametrize(
    "text",
    [
        *("Dementia (FTD)", "Dementia (DLB)", "Dementia (PDD)", "Control (MCI)", "Normal (NPH)"),
        *("dementia (bvFTD)", "Dementia (other)", "Control (AD)", "AD (ALS)", "Control (SCD)"),
        *("Alzheimer's disease (ALS)", "Dementia group (HD)", "Dementia - Lewy body"),
    ],
)
def test_qualified_diagnosis_is_not_a_class(dataset, text):
    cell_parser = create_cell_parser(dataset)
    assert cell_parser.parse_diagnosis(text, {}) == text
    assert cell_parser.parse_diagnosis("3", {"Levels": {"3": text}}) == "3"


@pytest.mark.parametrize(
    ("cell", "description", "expected"),
    [
        ("1", "Dementia (AD)", "AD"),
        ("1", "Dementia (Alzheimer's disease)", "AD"),
        ("1", "Alzheimer's disease (LOAD)", "AD"),
        ("C", "Control (C)", "CN"),
        ("0", "Healthy Control Group (HCG)", "CN"),
        ("CN", "No MCI or dementia", "CN"),
        ("HC", "Controls matched to the Parkinson's group", "CN"),
        ("AD", "Meets the NIA-AA criteria", "AD"),
        ("FTD", "Dementia", "FTD"),
        ("Dementia", "Dementia (FTD)", "Dementia (Dementia (FTD))"),
        ("Dementia", "Lewy body dementia", "Dementia (Lewy body dementia)"),
        ("control", "Control (SCD)", "control (Control (SCD))"),
        ("NC", "MCI non-converter", "NC (MCI non-converter)"),
        ("AD", "Autistic disorder", "AD (Autistic disorder)"),
    ],
)
def test_cell_and_level_description_must_agree(dataset, cell, description, expected):
    assert (
        create_cell_parser(dataset).parse_diagnosis(cell, {"Levels": {cell: description}})
        == expected
    )


def test_requested_labels_select_a_qualified_diagnosis(dataset):
    cell_parser = create_cell_parser(dataset, ad_labels=("AD", "Dementia (FTD)"))
    assert cell_parser.parse_diagnosis("Dementia (FTD)", {}) == "AD"
    assert cell_parser.parse_diagnosis("Dementia (DLB)", {}) == "Dementia (DLB)"


def test_requested_labels_distinguish_comparison_signs(dataset):
    cell_parser = create_cell_parser(dataset, ad_labels=("CDR>0.5",), class_names=("AD", "CN"))
    cells = ["cdr > 0.5", "CDR<0.5", "CDR>05"]
    assert [cell_parser.parse_diagnosis(cell, {}) for cell in cells] == ["AD", *cells[1:]]


@pytest.mark.parametrize(
    "cells", [("1-12", "11-2", "112"), ("1.1", "1.10"), ("A-BC", "AB-C"), ("1e2", "100")]
)
def test_distinct_sites_are_not_merged(dataset, cells):
    cell_parser = create_cell_parser(dataset)
    assert tuple(cell_parser.parse_site(cell, {}) for cell in cells) == cells


@pytest.mark.parametrize("cells", [("7", "7.0", "007"), ("Site 1", "site_01", "SITE-1", "site1")])
def test_spellings_of_one_site_are_merged(dataset, cells):
    cell_parser = create_cell_parser(dataset)
    assert {cell_parser.parse_site(cell, {}) for cell in cells} == {cells[0]}


@pytest.mark.parametrize(
    "table",
    [
        {"phenotype/clinical.tsv": [("participant_id", "diagnosis"), ("sub-01", "AD")]},
        {SESSIONS: [("session_id", "dx"), ("ses-1", "AD")]},
    ],
)
def test_group_column_does_not_fill_gaps_in_diagnoses(dataset, caplog, table):
    groups = [("participant_id", "group"), ("sub-01", "control"), ("sub-02", "control")]
    add_participants(dataset, 2).write_files({"participants.tsv": groups} | table)
    assert dataset.read_phenotypes("diagnosis") == ["AD", None]
    assert "participants.tsv: the column group is not used" in caplog.text
    assert resolve_participant(dataset, "sub-02")["ses-1"].diagnosis is None


@pytest.mark.parametrize("primary", ["participants.tsv", "phenotype/z.tsv"])
@pytest.mark.parametrize("column", ["diagnosis", "group"])
def test_second_table_with_same_column_is_not_used(dataset, caplog, primary, column):
    files = {
        primary: [("participant_id", column), ("01", "AD"), ("02", "n/a")],
        "phenotype/ecg.tsv": [("participant_id", column), ("02", "normal")],
    }
    assert add_participants(dataset, 2).write_files(files).read_phenotypes("diagnosis") == [
        "AD",
        None,
    ]
    assert f"ecg.tsv: the column {column} is not used" in caplog.text


def test_longitudinal_phenotype_table_overrides_participant_row(dataset):
    files = {
        "participants.tsv": [("participant_id", "dx"), ("01", "CN")],
        "phenotype/dx.tsv": [("subject", "visit", "dx"), ("01", 1, "CN"), ("01", 2, "AD")],
    }
    assert dataset.add_sessions("1", "2").write_files(files).read_phenotypes("diagnosis") == [
        "CN",
        "AD",
    ]


@pytest.mark.parametrize(("second", "expected"), [("control", [None, None]), ("AD", ["CN", "AD"])])
def test_heudiconv_placeholder_is_not_a_diagnosis(dataset, second, expected):
    description = "(TODO: adjust - by default everyone is in control group)"
    files = {
        "participants.tsv": [("participant_id", "group"), ("01", "control"), ("02", second)],
        "participants.json": {"group": {"Description": description}},
    }
    assert add_participants(dataset, 2).write_files(files).read_phenotypes("diagnosis") == expected


ROLLOVER_TABLE = [
    ("Subject", "Visit", "Acq Date", "Age", "Group"),
    ("01", "bl", "5/16/2011", 70, "CN"),
    ("01", "v11", "6/04/2012", 71, "MCI"),
    ("01", "y1", "6/25/2018", 77, "AD"),
]


def test_restarted_visit_codes_are_joined_by_date(dataset):
    add_dated_sessions(dataset, {"M000": "2011-05-16", "M012": "2012-06-04", "M084": "2018-06-25"})
    dataset.write_files({"participants.tsv": ROLLOVER_TABLE})
    assert dataset.read_phenotypes("age", "diagnosis") == [(70, "CN"), (71, "MCI"), (77, "AD")]


def test_restarted_visit_code_does_not_join_undated_session(dataset):
    dataset.add_sessions("M000", "M012", "M084").write_files({"participants.tsv": ROLLOVER_TABLE})
    assert dataset.read_phenotypes("diagnosis") == ["CN", None, "AD"]


def test_row_years_from_scan_is_rejected_despite_label(dataset, caplog):
    rows = [("participant_id", "visit", "examdate", "dx"), ("01", "m12", "2018-06-25", "AD")]
    add_dated_sessions(dataset, {"M012": "2012-06-04"}).write_files({"participants.tsv": rows})
    assert dataset.read_phenotypes("diagnosis") == [None]
    assert "sub-01 m12 (participants.tsv, line 2)" in caplog.text


def test_shifted_scan_dates_fall_back_to_labels(dataset):
    add_dated_sessions(dataset, {"M000": "1911-05-16", "M012": "1912-06-04"})
    rows = [("subject", "visit", "examdate", "dx"), ("01", "bl", "2011-05-16", "CN")]
    dataset.write_files({"participants.tsv": [*rows, ("01", "m12", "2012-06-04", "AD")]})
    assert dataset.read_phenotypes("diagnosis", "days") == [("CN", 0), ("AD", 385)]


@pytest.mark.parametrize(
    ("column", "times"),
    [
        ("session_id", ("d0000", "d0380")),
        ("session_id", ("OAS30001_ClinicalData_d0000", "OAS30001_ClinicalData_d0380")),
        ("days_to_visit", (0, 380)),
    ],
)
def test_scan_takes_nearest_visit_within_180_days(dataset, column, times):
    rows = [("subject", column, "age", "dx"), ("01", times[0], 75, "CN")]
    dataset.write_files({"participants.tsv": [*rows, ("01", times[1], 76, "AD Dementia")]})
    dataset.add_sessions("d0021", "d0190", "d0560", "d0561")
    assert dataset.read_phenotypes("diagnosis") == ["CN", None, "AD", None]
    assert dataset.read_phenotypes("age")[0] == round(75 + 21 / 365.25, 2)


def test_equally_near_visits_that_disagree_give_no_diagnosis(dataset, caplog):
    rows = [("session_id", "dx"), ("d0000", "CN"), ("d0200", "AD")]
    assert dataset.add_sessions("d0100").write_files({SESSIONS: rows}).read_phenotypes(
        "diagnosis"
    ) == [None]
    assert "conflict on diagnosis" in caplog.text


def test_scan_without_session_directory_is_joined_by_date(dataset):
    visits = [("01", "2010-01-01", "CN"), ("01", "2015-01-01", "AD")]
    files = {
        "sub-01/sub-01_scans.tsv": [("filename", "acq_time"), ("anat/x.nii", "2015-02-01")],
        "phenotype/clinical.tsv": [("participant_id", "visit_date", "dx"), *visits],
    }
    assert resolve_participant(dataset.write_files(files))[None].diagnosis == "AD"


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("M000", (70, "CN")),
        ("1", (70, "CN")),
        ("mri", (70, "CN")),
        ("d0073", (70.2, "CN")),
        ("M006", (70.5, None)),
        ("M048", (74, None)),
        ("followup", (None, None)),
        ("2", (None, None)),
    ],
)
@pytest.mark.parametrize("columns", [("age_bl", "diagnosis_bl"), ("Baseline age", "DX_baseline")])
def test_baseline_columns_apply_only_near_baseline(dataset, label, expected, columns):
    rows = [("participant_id", *columns), ("01", 70, "CN")]
    dataset.add_sessions(label).write_files({"participants.tsv": rows})
    assert dataset.read_phenotypes("age", "diagnosis") == [expected]


def test_baseline_age_is_not_that_of_earliest_follow_up(dataset):
    add_dated_sessions(dataset, {"M024": "2012-01-01", "M048": "2014-01-01"})
    dataset.write_files({"participants.tsv": [("participant_id", "age_bl"), ("01", 70)]})
    assert dataset.read_phenotypes("age") == [72, 74]


@pytest.mark.parametrize(
    ("age_column", "table"),
    [
        ("age", [("subject", "date", "moca"), ("01", "2010-01-01", 28)]),
        ("age", [("subject", "date", "dx"), ("01", "2010-01-01", "CN")]),
        ("age_at_scan", [("subject", "visit", "date", "dx"), ("01", "bl", "2010-01-01", "CN")]),
    ],
)
def test_earlier_clinical_record_does_not_change_scan_age(dataset, age_column, table):
    add_dated_sessions(dataset, {"1": "2015-01-01"}).write_files({"phenotype/clinical.tsv": table})
    dataset.write_files({"participants.tsv": [("participant_id", age_column), ("01", 70)]})
    assert dataset.read_phenotypes("age", "diagnosis") == [(70, None)]


def test_single_adnimerge_follow_up_row_adds_years_since_baseline(dataset):
    header = ("PTID", "VISCODE", "AGE", "DX_bl", "DX", "Years_bl")
    dataset.add_sessions("M048").write_files(
        {"participants.tsv": [header, ("01", "m48", 70, "CN", "", 4.1)]}
    )
    assert dataset.read_phenotypes("age", "diagnosis") == [(74.1, None)]


@pytest.mark.parametrize(
    ("labels", "columns"),
    [
        (("wave1", "wave2"), ("AgeMRI_W1", "AgeMRI_W2")),
        (("01", "02"), ("age_1", "age_2")),
        (("A", "B"), ("age_ses-A", "age_ses-B")),
        (("M000", "M048"), ("age_bl", "age_m48")),
        (("1", "2"), ("T1 age", "T2 age")),
        (("baseline", "followup"), ("age", "age_at_followup")),
    ],
)
def test_age_is_read_from_wave_columns(dataset, labels, columns):
    dataset.add_sessions(*labels).write_files(
        {"participants.tsv": [("subject", *columns), ("01", 61, 65)]}
    )
    assert dataset.read_phenotypes("age") == [61, 65]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (("dx_v1", "dx_v2"), ["CN", "AD"]),
        (("diagnosis", "diagnosis_v2"), ["CN", "AD"]),
        (("dx1", "dx2"), [None, None]),
    ],
)
def test_diagnosis_is_read_from_wave_columns(dataset, columns, expected):
    rows = [("participant_id", *columns), ("01", "CN", "AD")]
    dataset.add_sessions("1", "2").write_files({"participants.tsv": rows})
    assert dataset.read_phenotypes("diagnosis") == expected


def test_wave_labels_may_differ_between_fields(dataset):
    rows = [("subject", "age_m0", "age_y1", "dx_bl", "dx_m12"), ("01", 70, 71, "CN", "AD")]
    dataset.add_sessions("M000", "M012").write_files({"participants.tsv": rows})
    assert dataset.read_phenotypes("age", "diagnosis") == [(70, "CN"), (71, "AD")]


@pytest.mark.parametrize("age_column", ["AgeCog", "AgeCog_W1", "agecog_w2"])
def test_age_column_option_selects_waves(dataset, caplog, age_column):
    rows = [("participant_id", "AgeCog_W1", "AgeCog_W2", "Image"), ("01", 61, 65, "x")]
    dataset.add_sessions("wave1", "wave2").write_files({"participants.tsv": rows})
    assert dataset.read_phenotypes("age") == [None, None]
    assert "If one of AgeCog_W1, AgeCog_W2 holds" in caplog.text
    assert dataset.read_phenotypes("age", age_column=age_column) == [61, 65]


def test_age_column_option_selects_one_wave_without_sessions(dataset):
    rows = [("participant_id", "age_w1", "age_w2"), ("01", 61, 65)]
    dataset.write_files({"participants.tsv": rows, "sub-01/anat/sub-01_T1w.nii": "0"})
    assert resolve_participant(dataset, age_column="age_w2")[None].age == 65


def test_age_column_option_replaces_default_and_must_exist(dataset):
    rows = [("participant_id", "age", "Alter (Jahre)"), ("01", 61, 65)]
    dataset.add_sessions("1").write_files({"participants.tsv": rows})
    assert dataset.read_phenotypes("age", age_column="Alter (Jahre)") == [65]
    with pytest.raises(UsageError, match=r"--age-column Altr.*Alter \(Jahre\)"):
        dataset.read_phenotypes("age", age_column="Altr")


@deterministic_settings
@given(
    visit_days=st.lists(st.integers(0, 2000), min_size=2, max_size=6, unique=True),
    scan_days=st.lists(st.integers(0, 2000), min_size=1, max_size=3, unique=True),
    codes=st.lists(st.sampled_from(["sc", "y1", "y2", "v11", "n/a"]), min_size=6, max_size=6),
)
def test_date_join_matches_exhaustive_search(dataset, visit_days, scan_days, codes):
    dataset = create_sibling_dataset(dataset)
    origin = date(2010, 1, 1)
    add_dated_sessions(
        dataset,
        {f"M{12 * index:03}": origin + timedelta(day) for index, day in enumerate(scan_days)},
    )
    rows = [
        ("01", code, origin + timedelta(day), f"day {day}")
        for code, day in zip(codes, visit_days, strict=False)
    ]
    dataset.write_files({"phenotype/visits.tsv": [("subject", "viscode", "examdate", "dx"), *rows]})
    actual = dataset.read_phenotypes("diagnosis", "diagnosis_source")
    for scan_day, (diagnosis, source) in zip(scan_days, actual, strict=True):
        min_gap = min(abs(day - scan_day) for day in visit_days)
        nearest = [day for day in visit_days if abs(day - scan_day) == min_gap <= 180]
        if len(nearest) == 1:
            assert (diagnosis, source.line) == (
                f"day {nearest[0]}",
                visit_days.index(nearest[0]) + 2,
            )
        else:
            assert diagnosis in (None, *(f"day {day}" for day in nearest))


@deterministic_settings
@given(
    tables=st.dictionaries(
        st.sampled_from(["participants.tsv", "phenotype/a.tsv", "phenotype/b.tsv"]),
        st.tuples(
            st.sampled_from(["diagnosis", "dx", "group"]),
            st.sets(st.sampled_from(["01", "02", "03"]), min_size=1),
        ),
        min_size=1,
    )
)
def test_all_diagnoses_come_from_one_table(dataset, tables):
    dataset = add_participants(create_sibling_dataset(dataset), 3)
    for name, (column, labels) in tables.items():
        dataset.write_files(
            {name: [("subject", column), *((label, name) for label in sorted(labels))]}
        )
    diagnoses = dataset.read_phenotypes("diagnosis")
    (source,) = set(diagnoses) - {None}
    expected = [source if label in tables[source][1] else None for label in ("01", "02", "03")]
    assert diagnoses == expected


@deterministic_settings
@given(st.lists(st.tuples(st.integers(1, 120), st.integers(1, 120)), unique=True, min_size=2))
def test_compound_site_codes_stay_distinct(dataset, pairs):
    cell_parser = create_cell_parser(dataset)
    cells = [cell for left, right in pairs for cell in (f"{left}-{right}", f"{left}_{right}")]
    assert [cell_parser.parse_site(cell, {}) for cell in cells] == cells


@pytest.mark.parametrize(("column", "expected"), [("age", [70, 74]), ("MMSE", [29, 22.5])])
def test_quantity_takes_value_and_source_from_its_column(dataset, column, expected):
    rows = [("session_id", "age", "MMSE"), ("d0000", 70, 29), ("d1461", "n/a", "22,5")]
    dataset.add_sessions("d0000", "d1461").write_files({SESSIONS: rows})
    task = RegressionTask(column, "units", column, "age" if column == "age" else None)
    by_session = Phenotypes(dataset.build_settings(), task).resolve_participant("sub-01")
    phenotypes = [by_session["ses-d0000"], by_session["ses-d1461"]]
    assert [phenotype.value for phenotype in phenotypes] == expected
    sources = [phenotype.diagnosis_source or phenotype.age_source for phenotype in phenotypes]
    assert {source.column for source in sources} == {column}
