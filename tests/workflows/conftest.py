"""Fixtures that copy the `trained` study, or parts of it."""

import shutil

import pytest
import studies


@pytest.fixture
def study(trained, tmp_path):
    """A mutable copy of `trained`."""
    return [shutil.copytree(directory, tmp_path / directory.name) for directory in trained]


@pytest.fixture
def preprocessed(trained, tmp_path):
    """A factory of output directories with the first participants of `trained` preprocessed."""

    def copy_preprocessed(participant_count):
        (output_dir := tmp_path / "out").mkdir()
        shutil.copy(trained[1] / "dataset_description.json", output_dir)
        for anat_dir in sorted(trained[1].glob("sub-*/anat"))[:participant_count]:
            model_outputs = shutil.ignore_patterns("*_model-*")
            shutil.copytree(
                anat_dir, output_dir / anat_dir.relative_to(trained[1]), ignore=model_outputs
            )
        return output_dir

    return copy_preprocessed


@pytest.fixture(scope="session")
def model(trained):
    return trained[1] / "models" / studies.MODEL


@pytest.fixture
def standalone_model(model, tmp_path):
    """A copy of the model without its private reference directory."""
    return shutil.copytree(model, tmp_path / "received" / "model")


@pytest.fixture
def external_dataset(tmp_path):
    """Two participants outside the training cohort, whose IDs also occur in it."""
    return studies.write_cohort(tmp_path / "strangers", 2, seed_offset=100)
