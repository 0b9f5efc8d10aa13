"""Interrupted and concurrent runs write the same files as one uninterrupted run."""

import gzip
import os
import resource
import shutil
import signal
import time

import nibabel as nib
import pytest
import studies
from studies import MODEL, TRAIN, read_contents, run_cli, start_cli


@pytest.fixture(scope="module")
def baseline_run(trained, tmp_path_factory):
    """Participant level on eight participants: the dataset, options, labels and file contents."""
    output_dir = tmp_path_factory.mktemp("calm")
    options = ["participant", "--model", trained[1] / "models", "--participant-label"]
    labels = [f"{number:02d}" for number in range(1, 9)]
    assert run_cli(trained[0], output_dir, *options, *labels) == 0
    return trained[0], options, labels, read_contents(output_dir)


def wait_for_file(process, directory, pattern):
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def assert_same_files(actual, expected):
    assert sorted(actual) == sorted(expected)
    assert [name for name in actual if actual[name] != expected[name]] == []


def test_concurrent_jobs_match_baseline_run(baseline_run, tmp_path):
    bids_dir, options, labels, expected = baseline_run
    jobs = [start_cli(bids_dir, tmp_path, "--nprocs", 1, *options, label) for label in labels]
    assert [(job.communicate(), job.returncode)[1] for job in jobs] == [0] * 8
    assert_same_files(read_contents(tmp_path), expected)


def test_run_resumes_after_full_disk_sigkill_and_sigint(baseline_run, tmp_path):
    bids_dir, options, labels, expected = baseline_run
    output_dir = tmp_path / "out"
    arguments = (bids_dir, output_dir, "--work-dir", tmp_path / "work", *options, *labels)

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000,) * 2)

    job = start_cli(*arguments, "--nprocs", 1, preexec_fn=limit_file_size)
    assert "Free some space" in job.communicate()[1]
    assert job.returncode == 73
    assert not list(output_dir.rglob(".partial-*"))

    for pattern in ("sub-01/anat/*preproc*", "sub-02/anat/*swap*"):
        job = start_cli(*arguments, "--nprocs", 1)
        wait_for_file(job, output_dir, pattern)
        job.kill()
        job.communicate()

    def restore_sigint_handler():
        # A shell's background jobs and their children ignore SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    job = start_cli(
        *arguments, "--nprocs", 2, start_new_session=True, preexec_fn=restore_sigint_handler
    )
    wait_for_file(job, output_dir, "sub-03/anat/*prediction.json")
    os.killpg(job.pid, signal.SIGINT)
    assert "Interrupted" in job.communicate()[1]  # returns once no worker holds the pipe
    assert job.returncode == 130
    assert not list(output_dir.glob("sub-08/anat/*heatmap*"))

    assert run_cli(*arguments) == 0
    assert_same_files(read_contents(output_dir), expected)
    assert not list((tmp_path / "work").iterdir())


def test_run_resumes_after_kill_during_model_save(study, trained):
    bids_dir, output_dir = study
    for name in ("models", "references", "group"):
        shutil.rmtree(output_dir / name)
    job = start_cli(bids_dir, output_dir, "group", *TRAIN, "--nprocs", 1)
    wait_for_file(job, output_dir, "references/.partial-*")
    job.kill()
    job.communicate()
    assert not (output_dir / "models" / MODEL).exists()
    assert run_cli(bids_dir, output_dir, "group", *TRAIN) == 0
    for name in ("models", "references"):
        assert_same_files(read_contents(output_dir / name), read_contents(trained[1] / name))
    assert not list(output_dir.glob(".checkpoints*"))
    assert studies.read_prediction(output_dir, "01") == studies.read_prediction(trained[1], "01")


def test_oversized_input_is_rejected_under_memory_limit(external_dataset, tmp_path):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)

    def run_expecting_error():
        arguments = (
            external_dataset,
            tmp_path / "out",
            "participant",
            *studies.PREPROCESS,
            "--model",
            "none",
        )
        job = start_cli(*arguments, "--nprocs", 1, "--skip-bids-validator", preexec_fn=limit_memory)
        stderr = job.communicate()[1]
        assert job.returncode == 65, stderr
        return stderr

    header = nib.load(studies.get_scan_path(external_dataset, "01")).header
    header.set_data_shape((4000, 4000, 4000))
    studies.get_scan_path(external_dataset, "01").write_bytes(
        gzip.compress(header.binaryblock + bytes(999))
    )
    assert "sub-01_T1w.nii.gz claims 4000 x 4000 x 4000 voxels" in run_expecting_error()
    assert (tmp_path / "out/sub-02.html").exists()

    os.truncate(external_dataset / "participants.tsv", 4 * 2**30)  # sparse: uses no disk space
    assert "participants.tsv: larger than the limit" in run_expecting_error()
