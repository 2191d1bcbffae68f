"""The sbatch templates, unmodified, on a real Slurm cluster."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from tests.cluster.slurm import Job, run_checked, run_cluster, wait_until
from tests.faults.runs import (
    REPOSITORY,
    SETTINGS,
    assert_same_run,
    has_started,
    list_saved_steps,
    read_run_json,
    train_to_completion,
)
from wikikg_scale.data.prepare import prepare
from wikikg_scale.reporting.summary import summarise_runs
from wikikg_scale.storage.cache import get_cache_directory

pytestmark = pytest.mark.skipif("WIKIKG_SCALE_TEST_SLURM" not in os.environ, reason="needs Slurm: run .ci/slurm")
LONG_RUN_OPTIONS = "--train.steps=1000000", "--train.validations=1"


@pytest.fixture(scope="module", autouse=True)
def slurm():
    with tempfile.TemporaryDirectory() as directory_name, pytest.MonkeyPatch.context() as patch:
        directory = Path(directory_name)
        directory.chmod(0o755)  # an unprivileged user needs slurm.conf and munge's socket
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        patch.setenv("WIKIKG_SCALE_CACHE", str(directory / "the cache"))
        with run_cluster(directory):
            yield


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "my checkout"
    directory.mkdir()
    (directory / "launch").symlink_to(REPOSITORY / "launch")
    yield directory
    run_checked("scancel", "--user=root")
    wait_until(lambda: not run_checked("squeue", "--noheader"), lambda: run_checked("squeue"))


def submit_job(checkout, template, *options, sbatch_options=()):
    """Submit a job whose run directory is `checkout`/my run."""
    arguments = [*sbatch_options, f"launch/slurm/{template}.sbatch", "my run", *SETTINGS, *options]
    return Job(run_checked("sbatch", "--parsable", *arguments, cwd=checkout), checkout)


def override_command(checkout, monkeypatch, name, script):
    """Make the command `name` run the shell code `script`, in this process and in the jobs that it submits."""
    path = checkout / "bin" / name
    path.parent.mkdir()
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)


@contextmanager
def block_preparation(checkout):
    """Lock the demo graph's cache entry within the block, so that a job blocks on it. Yield that cache's option."""
    with FileLock(checkout / "cache/graphs" / f".{prepare('demo').directory.name}.lock"):
        yield f"--prepare.cache={checkout / 'cache'}"


def test_signalled_two_node_job_requeues_and_matches_uninterrupted_run(checkout):
    run, steps = checkout / "my run", "--train.steps=800"
    job = submit_job(checkout, "many-nodes", steps)
    job.wait_until(lambda: has_started(run))
    run_checked("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_until(lambda: job.get_field("Restarts") == "1")
    assert read_run_json(run, "status")["state"] == "stopped"
    saved_step = list_saved_steps(run)[-1]
    train_to_completion(checkout / "reference", steps, ranks=2)

    assert job.wait_for_exit() == ("COMPLETED", 1)
    assert 0 < read_run_json(run, "results")["resumed_from_step"] == saved_step < 800
    assert read_run_json(run, "results")["hardware"]["ranks"] == 2
    assert_same_run(run, checkout / "reference")


def test_preempted_job_saves_and_requeues_without_torchrun_shutdown_timeout(checkout):
    run, job = checkout / "my run", submit_job(checkout, "one-node", *LONG_RUN_OPTIONS)
    job.wait_until(lambda: has_started(run))
    run_checked("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=sleep 60")
    job.wait_until(lambda: job.get_field("Restarts") == "1")
    assert (read_run_json(run, "status")["state"], len(list_saved_steps(run))) == ("stopped", 1)
    assert "Requeueing" in job.output and "closing signal" not in job.output


def test_time_limit_stops_job_during_preparation(checkout):
    with block_preparation(checkout) as cache_option:
        job = submit_job(checkout, "one-node", cache_option, sbatch_options=["--time=5"])
        job.wait_until(lambda: job.get_field("Restarts") == "1")
    assert "The same command resumes it" in job.output


def test_cancelled_job_is_not_requeued(checkout):
    job = submit_job(checkout, "one-node", *LONG_RUN_OPTIONS)
    job.wait_until(lambda: has_started(checkout / "my run"))
    run_checked("scancel", job.id)
    assert job.wait_for_exit() == ("CANCELLED", 0)
    assert list_saved_steps(checkout / "my run")


def test_job_that_fails_to_save_at_time_limit_is_not_requeued(checkout, monkeypatch):
    monkeypatch.setenv("MAX_RESTARTS", "0")
    run, job = checkout / "my run", submit_job(checkout, "one-node", *LONG_RUN_OPTIONS)
    job.wait_until(lambda: has_started(run))
    (run / "checkpoints").touch()
    run_checked("scancel", "--batch", "--signal=USR1", job.id)
    assert job.wait_for_exit() == ("FAILED", 0)
    assert read_run_json(run, "status")["state"] == "failed"


def test_job_array_trains_each_seed_and_requeues_only_signalled_task(checkout):
    runs = [checkout / f"my run/seed-{seed}" for seed in (8, 9)]
    with block_preparation(checkout) as cache_option:
        array = submit_job(checkout, "seeds", "--train.steps=10", cache_option, sbatch_options=["--array=8-9"])
        tasks = [Job(f"{array.id}_{seed}", checkout) for seed in (8, 9)]
        tasks[1].wait_until(lambda: f"{tasks[1].id}.0" in run_checked("squeue", "--steps", "--format=%i"))
        run_checked("scancel", "--batch", "--signal=USR1", tasks[1].id)
        tasks[1].wait_until(lambda: tasks[1].get_field("Restarts") == "1")
    assert [task.wait_for_exit() for task in tasks] == [("COMPLETED", 0), ("COMPLETED", 1)]
    assert summarise_runs(runs).seeds == [8, 9]


def test_two_node_job_trains_if_private_data_hides_nodes(checkout, monkeypatch):
    """PrivateData does not apply to root, so the job runs `scontrol show node` as the user nobody."""
    scontrol = shutil.which("scontrol")
    script = f'[[ $* == *"show node"* ]] && exec setpriv --reuid=nobody {scontrol} "$@"\nexec {scontrol} "$@"'
    override_command(checkout, monkeypatch, "scontrol", script)
    denied = subprocess.run(["scontrol", "show", "node"], capture_output=True, text=True, check=False)
    assert denied.returncode and "permission denied" in denied.stdout + denied.stderr
    job = submit_job(checkout, "many-nodes", "--train.steps=10")
    assert job.wait_for_exit() == ("COMPLETED", 0), job.output
    assert read_run_json(checkout / "my run", "results")["hardware"]["ranks"] == 2


def test_container_mounts_the_cache_under_xdg_cache_home(checkout, monkeypatch):
    override_command(checkout, monkeypatch, "apptainer", 'printf "%s\\n" "$WIKIKG_SCALE_CACHE" "$@"')
    monkeypatch.delenv("WIKIKG_SCALE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(checkout / "scratch"))
    arguments = ["launch/slurm/container.sbatch", "apptainer", "image.sif", "my run"]
    job = Job(run_checked("sbatch", "--parsable", *arguments, cwd=checkout), checkout)
    assert job.wait_for_exit() == ("COMPLETED", 0), job.output
    cache, lines = get_cache_directory(), job.output.splitlines()
    assert str(cache) in lines and f"{cache}:{cache}" in lines[lines.index("--bind") + 1].split(",")
