"""Plugin files, and the Slurm plugin with Slurm's commands mocked."""

import os
from pathlib import Path

import pytest
from toy_jobs import run_named_job

from bids_xai.errors import UsageError, UserError
from bids_xai.execution import cluster
from bids_xai.execution.jobs import run_jobs
from bids_xai.execution.plugin_file import read_plugin

EXAMPLE_PLUGIN_PATH = Path(__file__).parents[2] / "container" / "slurm.yml"
ECHO_JOB_ID = 'echo "Submitted batch job $$"'


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Return an installer of mock commands. By default sbatch runs the job and squeue is empty."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    monkeypatch.setenv("PATH", f"{bin_directory}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.delenv("LOGNAME", raising=False)
    monkeypatch.setattr(cluster, "CLUSTER_POLL_S", 0)

    def install(**scripts):
        defaults = {"sbatch": f'bash "${{@: -1}}"; {ECHO_JOB_ID}', "squeue": "", "scancel": ""}
        for name, script in (defaults | scripts).items():
            (bin_directory / name).write_text(
                f'#!/bin/bash\necho "$@" >> {bin_directory}/{name}.log\n{script}\n'
            )
            (bin_directory / name).chmod(0o755)
        return lambda name: (bin_directory / f"{name}.log").read_text().splitlines()

    return install


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected YAML"),
        ("plugin: [", "expected YAML"),
        ("- SLURM", "expected YAML"),
        ("plugin: Kubernetes", "one of SLURM"),
        ("plugin: MultiProc\nplugin_args: 4", "expected YAML"),
        ("plugin: MultiProc\nplugin_args: {n_procs: many}", "n_procs is a whole number"),
        ("plugin: SLURM\nplugin_args: {max_jobs: 0}", "max_jobs is a whole number"),
        ("plugin: slurm", "needs sbatch"),
    ],
)
def test_invalid_plugin_file_error_names_file(tmp_path, monkeypatch, text, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    (path := tmp_path / "plugin.yml").write_text(text)
    with pytest.raises(UsageError, match=f"plugin.yml: .*{message}"):
        read_plugin(path)


def test_jobs_are_submitted_in_batches(slurm, context, tmp_path):
    read_calls = slurm()
    (path := tmp_path / "plugin.yml").write_text(
        EXAMPLE_PLUGIN_PATH.read_text().replace(": 50", ": 2")
    )
    assert run_jobs(run_named_job, list("abcde"), context(use_plugin=path), title="") == list(
        "ABCDE"
    )
    assert len(read_calls("sbatch")) == 2
    assert all("--cpus-per-task=1" in call for call in read_calls("sbatch"))


def test_rejected_submission_reports_sbatch_stderr(slurm, context):
    slurm(sbatch="echo 'invalid partition specified' >&2; exit 1")
    with pytest.raises(UsageError, match=r"refused a job.*\ninvalid partition specified$"):
        run_jobs(run_named_job, ["a"], context(use_plugin=EXAMPLE_PLUGIN_PATH), title="")


def test_run_aborts_after_max_start_failures(slurm, context, monkeypatch, tmp_path):
    read_calls = slurm(sbatch=ECHO_JOB_ID)
    (path := tmp_path / "plugin.yml").write_text("plugin: SLURM\nplugin_args: {max_jobs: 1}")
    monkeypatch.setattr(cluster, "RESULT_DELAY_S", 0)
    with pytest.raises(UserError, match="did not start"):
        run_jobs(run_named_job, ["a"] * 200, context(use_plugin=path), title="")
    assert len(read_calls("sbatch")) == cluster.MAX_START_FAILURES


def test_keyboard_interrupt_cancels_pending_jobs(slurm, context, monkeypatch):
    read_calls = slurm(sbatch="echo Submitted batch job 41")

    def raise_interrupt(self, taskid):
        raise KeyboardInterrupt

    monkeypatch.setattr(cluster.Slurm, "_is_pending", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_jobs(run_named_job, ["a"], context(use_plugin=EXAMPLE_PLUGIN_PATH), title="")
    assert read_calls("scancel") == ["41"]


@pytest.mark.parametrize(
    ("squeue", "pending"), [("echo 7; echo 80", [True, False]), ("exit 1", [True, True])]
)
def test_squeue_is_called_once_per_poll(slurm, monkeypatch, squeue, pending):
    read_calls = slurm(squeue=squeue)
    monkeypatch.setattr(cluster, "CLUSTER_POLL_S", 3600)
    plugin = cluster.Slurm()
    plugin._pending = {7: "", 8: ""}
    assert [plugin._is_pending(7), plugin._is_pending(8)] == pending
    assert len(read_calls("squeue")) == 1


def test_persistent_squeue_failure_aborts_run(slurm, context, monkeypatch):
    read_calls = slurm(
        sbatch="echo Submitted batch job 41", squeue="echo 'invalid option' >&2; exit 1"
    )
    monkeypatch.setattr(cluster, "ERROR_TIMEOUT_S", 0)
    with pytest.raises(UserError, match=r"squeue keeps failing \(invalid option\)"):
        run_jobs(run_named_job, ["a"], context(use_plugin=EXAMPLE_PLUGIN_PATH), title="")
    assert read_calls("scancel") == ["41"]
    assert "--me" not in read_calls("squeue")[0].split()


def test_busy_controller_is_retried(slurm, monkeypatch):
    slurm(squeue="echo 'slurm_load_jobs error: Socket timed out on send/recv' >&2; exit 1")
    monkeypatch.setattr(cluster, "ERROR_TIMEOUT_S", 0)
    plugin = cluster.Slurm()
    plugin._pending = {7: ""}
    assert (plugin._is_pending(7), plugin._fatal_error) == (True, None)


def test_scratch_path_with_spaces_is_rejected(slurm, context, tmp_path):
    slurm()
    run_context = context(use_plugin=EXAMPLE_PLUGIN_PATH, output_dir=tmp_path / "my results")
    with pytest.raises(UsageError, match=r"my results: .*--work-dir"):
        run_jobs(run_named_job, ["a"], run_context, title="")


@pytest.mark.parametrize(
    ("plugin_args", "environment"),
    [
        ({"sbatch_args": "--mem=4G --clusters=remote"}, {}),
        ({"sbatch_args": "--clusters remote --cluster-constraint=gpu"}, {}),
        ({"sbatch_args": "-M remote"}, {"SBATCH_CLUSTERS": "other"}),
        ({"sbatch_args": "-Mremote -c 2"}, {}),
        ({"sbatch_args": "--cluster=$SITE"}, {"SITE": "remote"}),
        ({"template": "#!/bin/bash\n#SBATCH -M remote  # it's ours\n##SBATCH -M other"}, {}),
        ({"template": "#!/bin/bash\n#SBATCH -M other"}, {"SBATCH_CLUSTERS": "remote"}),
    ],
)
def test_squeue_queries_the_cluster_of_sbatch(slurm, monkeypatch, plugin_args, environment):
    slurm(squeue='[[ " $* " != *" --clusters=remote "* ]] || printf "CLUSTER: remote\\n7\\n"')
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cluster.Slurm(plugin_args=plugin_args)._read_queue() == {"7"}


def test_scancel_receives_the_cluster_of_sbatch(slurm, context, monkeypatch, tmp_path):
    read_calls = slurm(sbatch="echo Submitted batch job 41 on cluster remote", squeue="exit 1")
    monkeypatch.setattr(cluster, "ERROR_TIMEOUT_S", 0)
    path = tmp_path / "remote.yml"
    path.write_text("plugin: SLURM\nplugin_args: {sbatch_args: -M remote}")
    with pytest.raises(UserError, match="squeue keeps failing"):
        run_jobs(run_named_job, ["a"], context(use_plugin=path), title="")
    assert read_calls("scancel") == ["--clusters=remote 41"]


@pytest.mark.parametrize(
    ("sbatch_args", "message"),
    [("-M first,second", "one cluster only"), ("-M all", "one cluster only"), ("-M", "parse")],
)
def test_invalid_clusters_option_is_rejected(sbatch_args, message):
    with pytest.raises(UsageError, match=message):
        cluster.Slurm(plugin_args={"sbatch_args": sbatch_args})
