"""Recovery from SIGKILL."""

import os
import signal
import sys
import time

import pytest

from tests.faults import runs
from tests.faults.runs import (
    STEPS,
    assert_same_run,
    has_started,
    list_saved_steps,
    open_checkpoint,
    read_run_json,
    start_training,
    train_to_completion,
)

FREQUENT_CHECKPOINTS = "--checkpoint.every_steps=25"


def test_remaining_ranks_exit_within_a_minute_after_one_is_killed(run):
    with start_training(run, FREQUENT_CHECKPOINTS, ranks=3) as job:
        job.wait_until(lambda: list_saved_steps(run))
        job.send_signal(signal.SIGKILL, rank=1)
        assert job.wait(60) == [1, -signal.SIGKILL, 1]
    assert read_run_json(run, "status")["state"] == "crashed"
    assert not (run / "results.json").exists()
    open_checkpoint(run, list_saved_steps(run)[-1]).verify_shards()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_torchrun_restarts_after_kill_and_forwards_sigterm(run, reference_run):
    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert launcher.poll() is None, launcher.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.005)

    with runs.start_torchrun(run, FREQUENT_CHECKPOINTS) as launcher:
        wait_until(lambda: list_saved_steps(run))
        rank_pids = runs.list_child_pids(launcher.pid)
        os.kill(rank_pids[-1], signal.SIGKILL)
        wait_until(lambda: not set(rank_pids) & set(runs.list_child_pids(launcher.pid)))
        last_saved_step = list_saved_steps(run)[-1]
        wait_until(lambda: list_saved_steps(run)[-1] > last_saved_step)
        launcher.terminate()
        stderr = launcher.communicate(timeout=60)[1]
    assert f"Resuming from step {last_saved_step} " in stderr
    assert read_run_json(run, "status") == {
        "version": 1,
        "state": "stopped",
        "reason": "stopped by SIGTERM",
        "job": None,
    }
    train_to_completion(run)
    assert_same_run(run, reference_run, 1e-9)


def test_kill_during_save_loses_only_that_checkpoint(run, reference_run):
    def has_partial_checkpoint():
        return list_saved_steps(run) and [
            x for x in (run / "checkpoints").glob(".partial-*") if any(x.glob("*.arrow")) and not any(x.glob("*.json"))
        ]

    with start_training(run, "--checkpoint.every_minutes=1e-9") as job:
        while True:
            job.wait_until(lambda: list_saved_steps(run) and any((run / "checkpoints").glob(".partial-*")))
            job.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if has_partial_checkpoint():
                break
            job.send_signal(signal.SIGCONT)
    complete_steps = list_saved_steps(run)
    for step in complete_steps:
        open_checkpoint(run, step).verify_shards()
    assert read_run_json(run, "status")["state"] == "running"
    train_to_completion(run)
    assert read_run_json(run, "results")["resumed_from_step"] == complete_steps[-1]
    assert not any((run / "checkpoints").glob(".*"))
    assert_same_run(run, reference_run)


def test_run_killed_after_last_checkpoint_finishes_on_resume(finished_run, reference_run):
    (finished_run / "results.json").unlink()
    train_to_completion(finished_run)
    assert read_run_json(finished_run, "results")["resumed_from_step"] == STEPS
    assert_same_run(finished_run, reference_run)


def test_second_job_is_rejected_until_lock_holder_dies(run):
    with start_training(run) as first_job:
        first_job.wait_until(lambda: has_started(run))
        first_job.send_signal(signal.SIGSTOP)
        assert "is in use by another job" in train_to_completion(run, status=1)
        assert read_run_json(run, "status")["state"] == "running"
    train_to_completion(run)
