"""The dependency pins, the CI release conditions, and the container scripts."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
PARTICIPANT_IDS = [f"sub-{number:02d}" for number in range(7)]


def parse_package_name(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_every_dependency_is_locked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["dev"]
    pins = re.findall(r"^(\S+)==\S+$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert set(map(parse_package_name, requirements)) <= set(map(parse_package_name, pins))


def test_python_version_is_consistent():
    expected = (ROOT / ".python-version").read_text().strip()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f"=={expected}.*"
    for name in ("Dockerfile", ".circleci/config.yml"):
        assert set(re.findall(r"\bpython:(\d+\.\d+)", (ROOT / name).read_text())) == {expected}


def test_publish_job_requires_tag_and_all_other_jobs():
    config = yaml.safe_load((ROOT / ".circleci" / "config.yml").read_text())
    workflow = config["workflows"]["test-build-publish"]
    jobs = {job.get("name", kind): job for entry in workflow["jobs"] for kind, job in entry.items()}

    def collect_required_jobs(name):
        return {name}.union(*map(collect_required_jobs, jobs[name].get("requires", [])))

    assert collect_required_jobs("publish") == set(jobs)
    assert jobs["publish"]["filters"]["branches"] == {"ignore": "/.*/"}
    for job in jobs.values():  # A job that is skipped for tags would block publishing.
        assert re.fullmatch(job["filters"]["tags"]["only"].strip("/"), "v1.2.3")


def test_fetch_templates_copies_cache_offline(data, tmp_path):
    script = ROOT / "container" / "fetch_templates.py"
    subprocess.run([sys.executable, script, tmp_path], check=True)
    source = data / "templateflow"
    expected = {path.relative_to(source): path.read_bytes() for path in source.glob("*/*")}
    assert {
        path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.glob("*/*")
    } == expected


@pytest.fixture
def run_array_task(tmp_path):
    """Return a function that runs one array task; the mock apptainer prints its arguments."""
    for name in PARTICIPANT_IDS:
        (tmp_path / "raw data" / name).mkdir(parents=True)
    (apptainer := tmp_path / "apptainer").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    apptainer.chmod(0o755)

    def run(task, tasks):
        slurm = {"ID": task, "MIN": min(tasks), "MAX": max(tasks), "COUNT": len(tasks)}
        variables = {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in slurm.items()}
        command = [ROOT / "container" / "array.sbatch", "image.sif", "raw data", "out"]
        variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("tasks", [range(1), range(3), range(1, 4), range(10)])
def test_job_array_assigns_each_participant_once(run_array_task, tmp_path, tasks):
    runs = [run_array_task(task, tasks) for task in tasks]
    assert not any(run.returncode for run in runs)
    arguments = [argument for run in runs for argument in run.stdout.splitlines()]
    assert (
        sorted(argument for argument in arguments if argument.startswith("sub-")) == PARTICIPANT_IDS
    )
    assert arguments.count(str(tmp_path / "raw data")) == min(len(tasks), len(PARTICIPANT_IDS))


def test_job_array_with_gaps_is_rejected(run_array_task):
    run = run_array_task(3, [3, 7])
    assert (run.returncode, run.stdout) == (64, "")
