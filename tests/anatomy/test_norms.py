"""The normative model, against simulated cohorts and ordinary least squares."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from scipy import stats
from sklearn.linear_model import LinearRegression

from bids_xai.anatomy.controls import SiteControls
from bids_xai.anatomy.norms import Covariates, EvidenceNorms, build_design, load_norms
from bids_xai.anatomy.volumes import HIPPOCAMPI, assess_volumes, tabulate_volumes
from bids_xai.core.anatomy import LATERAL_VENTRICLE_LABELS
from bids_xai.core.volumes import RegionVolume, Volumetry
from bids_xai.models.healthy_heads import HEALTHY_GROUPS

NORM = load_norms().volumes[HIPPOCAMPI]
VOLUMETRY = Volumetry(
    regions=[
        RegionVolume(label=5, name="Inferior Lateral Ventricle", side="right", volume_mm3=1000),
        RegionVolume(label=48, name="Hippocampus", side="right", volume_mm3=3000),
        RegionVolume(label=56, name="Inferior Lateral Ventricle", side="left", volume_mm3=2000),
        RegionVolume(label=99, name="Hippocampus", side="left", volume_mm3=2000),
        RegionVolume(label=74, name="Insula", side="left", volume_mm3=6000),
    ],
    hippocampus_method="hippodeep",
    intracranial_mm3=1.5e6,
    affine_scale=0.77,
)


def simulate_site(seed, count, *, offset, spread):
    """Healthy people under the norm, whose scanner adds `offset` to the log volume."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "participant_id": [f"sub-{index}" for index in range(count)],
            "age": random.uniform(55, 90, count),
            "sex": random.choice(["F", "M"], count),
            "head_size_mm3": random.normal(1.5e6, 1.2e5, count),
        }
    )
    covariates = [Covariates(*row[1:]) for row in table.itertuples(index=False)]
    noise = random.normal(offset, spread * NORM.residual_sd, count)
    table[HIPPOCAMPI] = np.exp(build_design(covariates) @ NORM.coefficients + noise)
    return table, covariates


def assess(volumetry=VOLUMETRY, **changes):
    options = {"age": 70, "sex": "F", "preprocessor": "builtin", "passed_qc": True}
    return assess_volumes(volumetry, **options | changes)


@pytest.mark.parametrize(("offset", "spread"), [(-0.15, 1), (0.1, 0.7), (0, 1.4)])
def test_controls_calibrate_centiles_at_their_site(offset, spread):
    centiles = []
    for seed in range(30):
        table, covariates = simulate_site(seed, 200, offset=offset, spread=spread)
        norm = SiteControls(table[:100]).adapt_norms("sub-new")[HIPPOCAMPI]
        pairs = zip(table[HIPPOCAMPI][100:], covariates[100:], strict=True)
        centiles += [norm.evaluate(*pair).centile for pair in pairs]
    assert np.mean(np.abs(np.subtract(centiles, 50)) < 45) == pytest.approx(0.9, abs=0.03)
    assert np.median(centiles) == pytest.approx(50, abs=5)


def test_adaptation_with_flat_prior_matches_least_squares():
    table, covariates = simulate_site(3, 200, offset=0.1, spread=1)
    design = build_design(covariates)
    values = table[HIPPOCAMPI].to_numpy()
    flat = replace(NORM, covariance=(1e6 * np.eye(design.shape[1])).tolist())
    adapted = flat.adapt(flat.sum_controls(values, design))
    expected = LinearRegression(fit_intercept=False).fit(design, np.log(values)).predict(design)
    np.testing.assert_allclose(adapted.predict(design)[0], expected, atol=1e-4)


def test_participant_is_excluded_from_own_controls():
    table, _ = simulate_site(4, 12, offset=0.1, spread=1)
    actual = SiteControls(table).adapt_norms("sub-0")[HIPPOCAMPI]
    expected = SiteControls(table[1:]).adapt_norms("sub-0")[HIPPOCAMPI]
    assert actual.coefficients == pytest.approx(expected.coefficients)
    assert actual.residual_sd == pytest.approx(expected.residual_sd)
    assert SiteControls(table[:5]).adapt_norms("sub-0")[HIPPOCAMPI] == NORM


def test_curves_have_their_centiles():
    curves = NORM.compute_curves(Covariates(0, "M", 1.6e6), (20, 90))
    for centile, values in curves.values.items():
        for age, value in zip(curves.ages, values, strict=True):
            measurement = NORM.evaluate(value, Covariates(age, "M", 1.6e6))
            assert measurement.centile == pytest.approx(float(centile), abs=0.05)
            assert measurement.z_score == pytest.approx(
                stats.norm.ppf(int(centile) / 100), abs=0.01
            )


def test_interval_widens_beyond_fitted_ages():
    _, deviations = NORM.predict(build_design([Covariates(age) for age in (50, 80, 90)]))
    assert deviations[0] < deviations[1] < deviations[2]


def test_occupancy_and_asymmetry_follow_their_definitions():
    assessment = assess()
    table = tabulate_volumes(VOLUMETRY, assessment).set_index("label")
    assert table.occupancy[[48, 99]].tolist() == [0.75, 0.5]
    assert table.asymmetry[[48, 99]].tolist() == [-0.4, -0.4]
    assert table.centile[99] < 1 < table.centile[48]
    assert table.centile[56] > 95
    assert np.isnan(table.centile[74])
    assert assessment.measurements["hippocampal_occupancy"].centile < 5
    assert table.iloc[-1][["name", "volume_mm3"]].tolist() == ["Intracranial", 1.5e6]


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"age": None}, "age"),
        ({"age": 12}, "is 12"),
        ({"age": 99}, "is 99"),
        ({"passed_qc": False}, "quality check"),
        ({"preprocessor": "none"}, "template space"),
    ],
)
def test_no_centile_where_norms_do_not_apply(changes, expected_reason):
    assessment = assess(**changes)
    assert expected_reason in assessment.missing_norms_reason
    assert {measurement.centile for measurement in assessment.measurements.values()} == {None}
    assert assessment.measurements[HIPPOCAMPI].value == 5000


def test_atlas_hippocampus_gets_no_centile():
    measurements = assess(replace(VOLUMETRY, hippocampus_method="atlas")).measurements
    assert measurements["left_hippocampus"].centile is None
    assert measurements["hippocampal_occupancy"].centile is None
    assert measurements["left_inferior_lateral_ventricle"].centile > 95


def test_stripped_scan_takes_head_size_from_affine():
    assessment = assess(replace(VOLUMETRY, intracranial_mm3=None))
    assert assessment.head_size_mm3 == pytest.approx(1.5e6, rel=0.03)


def test_evidence_z_score_matches_formula():
    unit_covariance = np.diag([0.25, 0, 0, 0, 0]).tolist()
    norms = EvidenceNorms(
        participant_count=50,
        patch_size_mm=20,
        shift=1,
        unit_covariance=unit_covariance,
        scanner_sd=0.04,
        labels=[5, 56],
        coefficients=[[0.1, 0.02, 0, 0, 0], [0, 0, 0, 0, 0]],
        residual_sds=[0.2, 0.1],
        group_offsets={"older": [-0.05, 0]},
        group_sds={"older": [0.03, 0]},
    )
    expected = (np.log(1.8) - (0.1 - 0.05 + 3 * 0.02)) / np.sqrt(1.25 * 0.2**2 + 0.04**2 + 0.03**2)
    actual = norms.compute_z_scores({5: 0.8, 200: 1.0}, group="older", age=80)
    assert actual == {5: pytest.approx(expected)}


@pytest.mark.parametrize("explainer", ["refined-swap", "swap"])
@pytest.mark.parametrize("group", [group.name for group in HEALTHY_GROUPS])
def test_shipped_evidence_norms_cover_atlas_and_allow_for_age(explainer, group):
    norms = load_norms().evidence["qiu2022"][explainer]
    totals = dict.fromkeys(range(1, 103), 1.0)
    young, old = (norms.compute_z_scores(totals, group=group, age=age) for age in (40, 80))
    assert list(young) == list(totals) and np.isfinite(list(young.values())).all()
    assert all(young[label] > old[label] + 1 for label in LATERAL_VENTRICLE_LABELS)
