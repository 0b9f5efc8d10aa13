import numpy as np
from toy_cohort import make_split, make_toy_cohort

from bids_xai.evaluation.metrics import evaluate_predictions
from bids_xai.training import baselines
from bids_xai.training.cohort import Cohort

SHAPE = (2, 8, 8, 8)


def predict_baselines(table, images, split, directory):
    return baselines.fit_baselines(Cohort(table, images.__getitem__, scratch=directory), split)


def test_covariate_baseline_imputes_missing_age(tmp_path):
    table, images = make_toy_cohort(shape=SHAPE)
    table = table.assign(age=(table.age + 60 * table.label).mask(table.index == 3), sex=np.nan)
    result = predict_baselines(table, images, make_split(table, folds=3), tmp_path)
    assert ((result.covariates > 0.5) == table.label).drop(3).all()
    rows = table.merge(result).assign(probability=result.voxels)
    assert evaluate_predictions(rows, seed=0).baselines["covariates"].name == "age alone"


def test_baseline_prediction_is_independent_of_other_test_scans(tmp_path):
    table, images = make_toy_cohort(shape=SHAPE, repeats=2, effect=0.1)
    split = make_split(table)
    before = predict_baselines(table, images, split, tmp_path)
    images[before.index[0]] = images[before.index[0]] ** 4
    table.loc[before.index[0], ["label", "age"]] = [0, np.nan]
    after = predict_baselines(table, images, split, tmp_path)
    np.testing.assert_allclose(
        after.select_dtypes("number")[1:], before.select_dtypes("number")[1:], atol=1e-6
    )


def test_baselines_detect_voxel_and_covariate_effects(tmp_path):
    table, images = make_toy_cohort(shape=SHAPE, repeats=2)
    table["age"] += 60 * table.label
    split = make_split(table, folds=3)
    result = predict_baselines(table, images, split, tmp_path)
    assert result.scan.tolist() == table.scan.tolist()
    assert ((result.voxels > 0.5) == table.label).all()
    assert ((result.covariates > 0.5) == table.label).all()
    assert (
        predict_baselines(table.assign(age=np.nan, sex=1), images, split, tmp_path)
        .covariates.isna()
        .all()
    )
