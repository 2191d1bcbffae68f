"""Detection of frozen, deadlocked and slow ranks."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from tests.faults.runs import SETTINGS, assert_same_run, list_saved_steps, start_training, train_to_completion
from tests.ranks import RankProcesses, run_command_and_exit, run_ranks
from wikikg_scale.distributed.watchdog import (
    LONG_TIMEOUT_FACTOR,
    TIMEOUT_TICKS,
    TIMEOUT_VARIABLE,
    HangDetector,
    Heartbeat,
)
from wikikg_scale.distributed.world import join_world
from wikikg_scale.errors import UserError
from wikikg_scale.training.step import TrainStep

TIMEOUT_SECONDS = 1.0
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, str(TIMEOUT_SECONDS))


@pytest.mark.slow
def test_frozen_rank_is_reported_by_peers_and_run_resumes(run, reference_run, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "2")
    with start_training(run, "--checkpoint.every_steps=25", ranks=3) as job:
        job.wait_until(lambda: list_saved_steps(run))
        job.send_signal(signal.SIGSTOP, rank=1)
        for rank in (0, 2):
            job.processes[rank].join(60)
        assert job.wait(0) == [1, None, 1]
    assert job.log.read_text().count("no heartbeat from rank 1 on ") == 2
    assert "Traceback" not in job.log.read_text()
    train_to_completion(run)
    assert_same_run(run, reference_run, 1e-9)


def block_forever():
    time.sleep(600)


def block_rank_one():
    with join_world(CPU) as world:
        if world.rank == 1:
            block_forever()
        world.all_reduce_sum(torch.ones(1))


def test_deadlocked_rank_is_reported_with_its_stack_frame(tmp_path):
    with RankProcesses(3, tmp_path / "log", block_rank_one) as job:
        assert job.wait(60) == [1, 1, 1]
    assert job.log.read_text().count("no activity on rank 1 on ") == 3
    assert "last stack frame block_forever (test_watchdog.py:" in job.log.read_text()


def freeze_store_host():
    with join_world(CPU) as world:
        world.all_gather_object(None)
        if world.is_rank_zero:
            os.kill(os.getpid(), signal.SIGSTOP)
        world.all_gather_object(None)


def test_frozen_store_is_detected(tmp_path):
    with RankProcesses(2, tmp_path / "log", freeze_store_host) as job:
        job.processes[1].join(60)
        assert job.wait(0) == [None, 1]
    assert "no response from the node of rank 0" in job.log.read_text()


def run_slow_tasks():
    def burn_cpu():
        deadline = time.monotonic() + 1.5 * TIMEOUT_SECONDS
        while time.monotonic() < deadline: pass  # one stack frame, like a long kernel  # fmt: skip  # noqa: E701

    with join_world(CPU) as world:
        world.run_on_rank_zero(lambda: time.sleep(3 * TIMEOUT_SECONDS))  # simulates a save that blocks on I/O
        if world.rank == 1:
            burn_cpu()
        world.all_gather_object(None)


def test_long_task_does_not_time_out_and_straggler_is_logged(tmp_path):
    run_ranks(2, tmp_path / "log", run_slow_tasks)
    assert "Still waiting for rank 0 on " in (tmp_path / "log").read_text()


def run_collectives_until(exit_file):
    with join_world(CPU) as world:
        print("joined", flush=True)
        while not any(world.all_gather_object(exit_file.exists())):
            time.sleep(0.01)


def test_job_continues_after_all_ranks_are_suspended(tmp_path):
    with RankProcesses(2, tmp_path / "log", run_collectives_until, tmp_path / "exit") as job:
        job.wait_until(lambda: job.log.read_text().count("joined") == 2)
        job.send_signal(signal.SIGSTOP)
        time.sleep(1.5 * TIMEOUT_SECONDS)
        job.send_signal(signal.SIGCONT)
        time.sleep(0.3 * TIMEOUT_SECONDS)
        (tmp_path / "exit").touch()
        assert job.wait(60) == [0, 0]


def join_without_rank_one():
    if os.environ["RANK"] == "1":
        _store = next(dist.rendezvous("env://"))
        block_forever()
    with pytest.raises(UserError, match="have not joined: 1\\."), join_world(CPU):
        pass


def test_rendezvous_timeout_reports_missing_rank(tmp_path, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "0.2")
    with RankProcesses(2, tmp_path / "log", join_without_rank_one) as job:
        job.processes[0].join(60)
        assert job.wait(0) == [0, None], job.log.read_text()


def find_first_failure(get_heartbeats):
    detector = HangDetector(0, 2)
    for tick in range(1, 10 * TIMEOUT_TICKS):
        detector.record_heartbeats(get_heartbeats(tick))
        if detector.diagnose_failure():
            return tick, detector.diagnose_failure()
    return None


def test_all_ranks_blocked_in_one_collective_time_out():
    assert (
        "a GPU or the network"
        in find_first_failure(lambda tick: [Heartbeat(sequence_number=tick, collective_count=7)] * 2)[1]
    )


def test_failure_diagnosed_by_one_rank_propagates_to_all():
    assert find_first_failure(
        lambda tick: [Heartbeat(sequence_number=tick), Heartbeat(sequence_number=tick, failure="Lost")]
    ) == (1, "Lost")


def test_heartbeat_timeout_is_longer_during_long_task():
    tick, failure = find_first_failure(
        lambda tick: [Heartbeat(sequence_number=tick), Heartbeat(sequence_number=1, in_long_task=True)]
    )
    assert tick == LONG_TIMEOUT_FACTOR * TIMEOUT_TICKS + 1
    assert "no heartbeat from rank 1" in failure


def fail_rank_zero_during_collective(run, error):
    def failing_step(self, _):
        if self.world.is_rank_zero:
            self.pending = dist.all_reduce(torch.ones(1), group=self.world.group, async_op=True)
            raise error
        block_forever()

    TrainStep.step = failing_step
    try:
        run_command_and_exit("train", *SETTINGS, "--out", run)
    finally:
        print("Python is shutting down", file=sys.stderr)


@pytest.mark.parametrize("error", [UserError("Local error."), ValueError("Local error.")])
def test_error_on_one_rank_is_printed_and_exits_with_1_before_interpreter_shutdown(run, monkeypatch, error):
    monkeypatch.delenv(TIMEOUT_VARIABLE)
    with RankProcesses(2, run.with_name("log"), fail_rank_zero_during_collective, run, error) as job:
        job.processes[0].join(60)
        assert job.wait(0) == [1, None]
    assert "Local error." in job.log.read_text()
    assert "shutting down" not in job.log.read_text()
