"""What the group report says about the maps: verdicts, mean maps, region tables and methods."""

import html
import re
from xml.etree import ElementTree

import pandas as pd
import pytest
from factories import (
    CUBE,
    SPACE,
    make_group_region_table,
    make_map_info,
    make_region_table,
    make_scan_table,
    make_single_patch_map,
    write_evaluation,
    write_group_html,
)
from msgspec.structs import replace

from bids_xai.evaluation.results import ClassDeletion, DeletionCurves, MapSummary
from bids_xai.files import get_sidecar_path
from bids_xai.outputs.names import get_cohort_table_path
from bids_xai.outputs.records import ClassDifference, CohortSummary
from bids_xai.outputs.storage import write_record
from bids_xai.outputs.tables import read_output_table, write_table
from bids_xai.reports.group_report import COHORT_COLUMNS
from bids_xai.space.nifti import write_image

MINUS = "\N{MINUS SIGN}"


def make_summary(positive_share, negative_share):
    curves = DeletionCurves([0, 0.5, 1], [0.9, 0.2, 0.1], [0.9, 0.5, 0.1])
    metrics = {
        "deletion_share": min(positive_share, negative_share),
        "deletion_gain": (positive_share + negative_share) / 5,
        "random_weights_correlation": 0.2,
        "continuity": 1.0,
        "continuity_baseline": 30.0,
    }
    return MapSummary(
        **metrics,
        scans=12,
        intervals={name: (value - 0.05, value + 0.05) for name, value in metrics.items()},
        defined=dict.fromkeys(metrics, 12),
        deletion=curves,
        deletion_by_class={
            key: ClassDeletion(scans=6, gain=0.4 * share, share=share, curves=curves)
            for key, share in (("positive", positive_share), ("negative", negative_share))
        },
        matched_variables=["age", "sex"],
    )


def write_mean_map(files, explainer, table, *, suffix="heatmap", value=0.3, **changes):
    info = make_map_info(explainer, diagnosis="AD", people=6, **changes)
    image = CUBE.make_image(make_single_patch_map(value))
    write_image(files.get_mean_map_path(explainer, "AD", SPACE, suffix), image, info)
    write_table(files.get_regions_path(explainer, "AD"), table)


def extract_text(markup):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", markup)).split())


def extract_mean_map(report_html, title):
    """Return the text of the first mean map of the method `title`, with its table and caption."""
    return extract_text(re.search(f"(?s)<h4>{title}: mean of.*?Figure as SVG", report_html)[0])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The `GroupFiles` and the HTML of a model whose Swap Tests pass and whose occlusion fails."""
    output_directory = tmp_path_factory.mktemp("study")
    summaries = dict.fromkeys(("refined-swap", "swap"), make_summary(0.9, 0.8))
    summaries["occlusion"] = make_summary(-0.33, 0.78)
    files = write_evaluation(output_directory, make_scan_table(), explanations=summaries)
    write_mean_map(files, "occlusion", make_group_region_table(0.3, is_interpretable=False))
    table = make_group_region_table(0.3, column="log_odds")
    write_mean_map(files, "refined-swap", table)
    write_mean_map(files, "refined-swap", table, suffix="logodds", value=2.4, units="log-odds")
    evidence = pd.DataFrame({"model": ["net"], "explainer": ["change"]})
    write_table(get_cohort_table_path(output_directory, "evidence"), evidence)
    return files, write_group_html(output_directory).read_text(encoding="utf-8")


def test_region_table_shows_its_rank_key_interval_and_test(study):
    text = extract_mean_map(study[1], "Swap Test")
    assert (
        f"Left inferior lateral ventricle +0.3 {MINUS}0.17 to +0.77 0.49 No 100% "
        "Left hippocampus +0.24 +0.23 to +0.25 <0.001 Yes 100% "
        "Left rostral anterior cingulate cortex +0.003 +0.0029 to +0.0031 <0.001 Yes 100%"
    ) in text
    assert "stands out if its corrected p is below 0.05" in extract_text(study[1])


def test_refined_mean_map_and_table_are_in_log_odds(study):
    text = extract_mean_map(study[1], "Refined Swap Test")
    assert "log-odds" in text and "probability" not in text
    assert "Left hippocampus +1.9 +1.8 to +2 " in text


def test_failed_explainer_has_its_verdict_on_page_and_in_svg(study):
    files, report_html = study
    text = extract_mean_map(report_html, "Occlusion")
    assert "Failed its checks" in text and "hippocampus" not in text
    for desc, expected in (("occlusion", "Failed its checks"), ("swap", "Passed its checks")):
        path = files.output_dir / f"group/figures/model-net_desc-{desc}positive.svg"
        assert expected in "".join(ElementTree.parse(path).getroot().itertext())


def test_deletion_figure_curves_and_gain_are_by_predicted_class(study):
    files, report_html = study
    text = extract_text(report_html)
    assert f"lower of {MINUS}0.33 in 6 scans called AD, and 0.78 in 6 scans called CN." in text
    assert f"scans called AD 0.36 0.36 {MINUS}0.13 scans called CN 0.32 0.32 0.31" in text
    for key, class_name in (("positive", "AD"), ("negative", "CN")):
        path = files.output_dir / f"group/figures/model-net_desc-deletion{key}.svg"
        assert f"Scans called {class_name}" in path.read_text(encoding="utf-8")
    table = read_output_table(files.get_table_path("explanations")).set_index("explainer")
    assert table.deletion_share_positive["occlusion"] == -0.33


def test_methods_state_matching_limits_region_test_and_change_map(study):
    text = extract_text(re.search('(?s)<p class="methods">.*?</p>', study[1])[0])
    for expected in (
        "matched on age and sex.",
        "over 0.5 of the largest possible gain",
        "below 0.7",
        "Swap Test passed and Occlusion failed",
        "Bonferroni",
        "first visit as its only reference",
    ):
        assert expected in text
    assert "site" not in text and "pathology" not in text


def test_class_difference_has_verdict_on_page_and_in_svg(tmp_path):
    scans = make_scan_table()
    files = write_evaluation(tmp_path, scans, explanations={"occlusion": make_summary(-0.3, 0.8)})
    difference = ClassDifference(
        model="net",
        explainer="occlusion",
        space=SPACE,
        positives=10,
        negatives=10,
        covariates=["age"],
        permutations=2000,
        units="log-odds",
    )
    summary = CohortSummary(
        version="0", date="2027-01-04", tasks={}, simulated=[], differences=[difference]
    )
    cohort = scans.assign(model="net", modality="T1w").reindex(columns=COHORT_COLUMNS)
    path = write_table(get_cohort_table_path(tmp_path, "scans"), cohort)
    write_record(get_sidecar_path(path), summary, key=None)
    for statistic, values in (("t", make_single_patch_map(5)), ("p", 1 - make_single_patch_map(1))):
        path = files.get_statistic_map_path("occlusion", statistic, SPACE)
        write_image(path, CUBE.make_image(values), difference)
    regions = make_region_table().head(1)
    write_table(
        files.get_region_tests_path("occlusion"),
        regions.assign(mean_positive=0.4, mean_negative=-0.1, t=3.2, p_corrected=0.046),
    )
    text = extract_text(write_group_html(tmp_path).read_text(encoding="utf-8"))
    assert "Where the classes differ: Occlusion Failed its checks" in text
    assert f"Left hippocampus +0.4 {MINUS}0.1 3.2 0.046" in text
    svg_path = tmp_path / "group/figures/model-net_desc-occlusiondifference.svg"
    assert "Failed its checks" in svg_path.read_text(encoding="utf-8")


def test_results_of_earlier_release_claim_no_test_or_matching(tmp_path):
    summary = replace(make_summary(0.9, 0.8), deletion_by_class={}, matched_variables=None)
    files = write_evaluation(tmp_path, make_scan_table(), explanations={"swap": summary})
    for diagnosis in ("AD", "CN"):
        write_table(files.get_regions_path("swap", diagnosis), make_region_table())
    text = extract_text(write_group_html(tmp_path).read_text(encoding="utf-8"))
    assert "Left hippocampus +0.25" in text and "which this mean can hide" in text
    assert "whichever of site, age and sex were known" in text
    assert "Stands out" not in text and "Bonferroni" not in text and "first visit" not in text
