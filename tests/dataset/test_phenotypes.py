"""Variants of a table parse to the same values, or raise an error that names the cause."""

import json
import logging

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_xai.dataset import tables
from bids_xai.dataset.phenotypes import add_phenotypes, require_readable
from bids_xai.dataset.scans import Scan
from bids_xai.dataset.task_options import build_task
from bids_xai.errors import BadDataError, UsageError
from bids_xai.outputs.tables import write_table
from bids_xai.settings import Settings

VALID_TABLE = "participant_id\tage\tsex\tdiagnosis\nsub-01\t72.5\tF\tAD\nsub-02\t89\tM\tCN\n"
EXPECTED = [(72.5, "F", "AD"), (89.0, "M", "CN")]


@pytest.fixture
def read_phenotypes(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bids_xai"), "propagate", True)

    def read_phenotypes(files, visits=("sub-01", "sub-02"), *, return_scans=False, **options):
        scans = []
        for visit in visits:
            (tmp_path / visit).mkdir(parents=True, exist_ok=True)
            participant, _, session = visit.partition("/")
            scans.append(Scan(tmp_path, visit, participant, session or None, "T1w"))
        for name, content in (
            files if isinstance(files, dict) else {"participants.tsv": files}
        ).items():
            text = json.dumps(content) if isinstance(content, dict) else content
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        run_settings = Settings(
            bids_dir=tmp_path, output_dir=tmp_path, analysis_level="group", **options
        )
        scans = add_phenotypes(scans, run_settings, build_task(run_settings))
        return (
            scans
            if return_scans
            else [
                (scan.phenotype.age, scan.phenotype.sex, scan.phenotype.diagnosis) for scan in scans
            ]
        )

    return read_phenotypes


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        "\ufeff" + VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace("\n", "\r"),
        VALID_TABLE.replace("\t", " \t "),
        VALID_TABLE.replace("\n", "\n\n\t\t\t\n"),
        VALID_TABLE.replace("\t", ","),
        VALID_TABLE.replace("\t", ";").replace("72.5", "72,5"),
        VALID_TABLE.replace("\t", "   "),
        VALID_TABLE.replace("\n", "\t\t\n"),
        VALID_TABLE.upper(),
        VALID_TABLE.replace("participant_id\tage", "Participant ID\tAge").replace(
            "\tF", "\tFemale"
        ),
        VALID_TABLE.replace("89", "89+"),
        VALID_TABLE.replace("sub-", ""),
        VALID_TABLE.replace("sub-0", ""),
        VALID_TABLE.replace("AD", "Dementia").replace("CN", "control"),
        VALID_TABLE.replace("AD", '"AD"').replace("CN", "CN\u00a0"),
        "Participant list\nexported 2020\n\n" + VALID_TABLE,
        "sep=;\n" + VALID_TABLE.replace("\t", ";"),
        VALID_TABLE + VALID_TABLE,
        VALID_TABLE.replace("diagnosis", "diagnosis\tnote")
        .replace("AD", "AD\tcafé")
        .encode("cp1252"),
    ],
)
def test_table_format_variants_parse_identically(read_phenotypes, text):
    assert read_phenotypes(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VALID_TABLE.encode("utf-16"), "UTF-8"),
        (VALID_TABLE.replace("participant_id", "name"), "no header with a column participant_id"),
        (VALID_TABLE.replace("sex", "Age"), "age stands twice"),
        (
            VALID_TABLE.replace("\t", ",").replace("72.5", "72,5"),
            "line 2: 5 cells under a header of 4",
        ),
        (VALID_TABLE.replace("\tAD", '\t"AD'), "quote"),
        ("", "no header"),
    ],
)
def test_ambiguous_table_names_file_and_cause(read_phenotypes, text, cause):
    with pytest.raises(BadDataError, match=rf"participants\.tsv.*{cause}"):
        read_phenotypes(text)


def test_table_above_size_limit_is_rejected(read_phenotypes, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_MB", 0)
    with pytest.raises(BadDataError, match="limit"):
        read_phenotypes(VALID_TABLE)


NUMERIC_CODE_TABLE = "participant_id\tage\tsex\tdiagnosis\nsub-01\t72.5\t2\t1.0\nsub-02\t89\t1\t0\n"


def test_unmapped_numeric_codes_are_not_interpreted(read_phenotypes):
    scans = read_phenotypes(NUMERIC_CODE_TABLE, return_scans=True)
    assert [(scan.phenotype.sex, scan.phenotype.labelled) for scan in scans] == [(None, False)] * 2
    with pytest.raises(BadDataError, match=r"line 2: the sex '2'.*Levels"):
        require_readable(scans)


def test_numeric_codes_are_mapped_by_levels_or_options(read_phenotypes):
    options = {
        "ad_labels": ("1",),
        "cn_labels": ("0",),
        "female_labels": ("2",),
        "male_labels": ("1",),
    }
    assert read_phenotypes(NUMERIC_CODE_TABLE, **options) == EXPECTED
    sidecar = {
        "sex": {"Levels": {"1": "male", "2": {"Description": "Female"}}},
        "diagnosis": {"Levels": {"0": "Healthy control", "1": "Alzheimer's disease (AD)"}},
    }
    assert (
        read_phenotypes({"participants.tsv": NUMERIC_CODE_TABLE, "participants.json": sidecar})
        == EXPECTED
    )


def test_user_labels_replace_default_labels(read_phenotypes):
    text = VALID_TABLE.replace("CN", "MCI")
    assert [scan.phenotype.labelled for scan in read_phenotypes(text, return_scans=True)] == [
        True,
        False,
    ]
    assert [
        scan.phenotype.labelled
        for scan in read_phenotypes(text, return_scans=True, ad_labels=("mci",))
    ] == [
        False,
        True,
    ]
    with pytest.raises(UsageError, match="both"):
        read_phenotypes(text, ad_labels=("x",), cn_labels=("X",))


def test_missing_diagnosis_does_not_fall_back_to_group_column(read_phenotypes):
    text = "participant_id\tdiagnosis\tgroup\nsub-01\tAD\tcontrol\nsub-02\tn/a\tcontrol\n"
    assert [row[2] for row in read_phenotypes(text)] == ["AD", None]


def test_age_in_months_requires_units_in_sidecar(read_phenotypes):
    text = VALID_TABLE.replace("72.5", "870").replace("\t89", "\t1068")
    assert [row[0] for row in read_phenotypes(text)] == [None, None]
    assert (
        read_phenotypes(
            {"participants.tsv": text, "participants.json": {"age": {"Units": "months"}}}
        )
        == EXPECTED
    )


def test_conflicting_and_unmatched_rows_are_logged(read_phenotypes, caplog):
    actual = read_phenotypes(VALID_TABLE + "sub-01\t72.5\tF\tCN\nsub-09\t50\tF\tCN\n")
    assert actual == [(72.5, "F", None), EXPECTED[1]]
    assert "'AD' on line 2, 'CN' on line 4" in caplog.text
    assert "sub-09" in caplog.text


def test_label_matching_two_directories_is_not_joined(read_phenotypes):
    text = "participant_id\tage\n1\t70\n"
    assert [row[0] for row in read_phenotypes(text, visits=("sub-01", "sub-001"))] == [None, None]


def test_participants_table_rows_are_joined_by_session_id(read_phenotypes):
    text = "participant_id\tsession_id\tage\tdiagnosis\n01\t1\t70\tCN\n01\tses-02\t73\tAD\n"
    scans = read_phenotypes(text, visits=("sub-01/ses-01", "sub-01/ses-02"), return_scans=True)
    assert [(scan.phenotype.age, scan.phenotype.diagnosis) for scan in scans] == [
        (70, "CN"),
        (73, "AD"),
    ]
    assert all(scan.phenotype.converts for scan in scans)


def test_clinica_adni_sessions_table_takes_precedence(read_phenotypes):
    files = {
        "participants.tsv": "participant_id\tsex\tage\tage_bl\nsub-01\tF\t60\t70\n",
        "sub-01/sub-01_sessions.tsv": (
            "session_id\tage\tdiagnosis\n"
            "ses-M000\t70\tMCI\n"  # one row per visit
            "ses-M024\t72\tAD\n"
        ),
    }
    assert read_phenotypes(files, visits=("sub-01/ses-M000", "sub-01/ses-M024")) == [
        (70, "F", "MCI"),
        (72, "F", "AD"),
    ]


def test_clinica_oasis_baseline_applies_only_to_single_session(read_phenotypes):
    files = {
        "participants.tsv": VALID_TABLE.replace("age", "age_bl").replace(
            "diagnosis", "diagnosis_bl"
        ),
        "sub-01/sub-01_sessions.tsv": "session_id\tdiagnosis\nses-M000\tn/a\n",
    }
    actual = read_phenotypes(
        files, visits=("sub-01/ses-M000", "sub-02/ses-M000", "sub-02/ses-M012")
    )
    assert actual == [EXPECTED[0], (None, "M", None), (None, "M", None)]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    ages=st.lists(st.floats(1, 110).map(lambda age: round(age, 2)), min_size=1, max_size=5),
    separator=st.sampled_from("\t,;|"),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    note=st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=12),
    quoting=st.sampled_from([0, 1]),
)
def test_read_table_parses_pandas_output(
    tmp_path_factory, ages, separator, line_terminator, note, quoting
):
    path = tmp_path_factory.mktemp("table") / "participants.tsv"
    table = pd.DataFrame({"note": note, "participant_id": range(len(ages)), "age": ages})
    table.to_csv(path, sep=separator, lineterminator=line_terminator, index=False, quoting=quoting)
    rows = tables.read_table(path, key="participant_id", columns=["age"])
    assert [float(row.cells["age"]) for row in rows] == ages


def test_write_table_escapes_spreadsheet_formulas(tmp_path):
    write_table(tmp_path / "t.tsv", pd.DataFrame({"site": ["=1+1", "@x"], "x": [-1.0, None]}))
    assert (tmp_path / "t.tsv").read_text() == "site\tx\n'=1+1\t-1.0\n'@x\tn/a\n"
