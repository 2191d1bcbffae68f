"""A gloo thread that has run a collective can abort an exiting process, so a run must end all its gloo threads."""

import gc
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.faults.runs import SETTINGS
from tests.ranks import run_ranks
from wikikg_scale.cli import main
from wikikg_scale.errors import require
from wikikg_scale.training.step import TrainStep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def list_gloo_threads():
    thread_ids = set()
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has exited
            if b"gloo" in (thread / "comm").read_bytes():
                thread_ids.add(thread.name)
    return thread_ids


def train_with_existing_process_group(run, encoder, outcome):
    gc.disable()  # an automatic collection could hide a reference cycle
    dist.init_process_group("gloo")
    count_collectives = dist.group.WORLD._get_sequence_number_for_group
    take_step = TrainStep.step
    run_threads = set()

    def instrumented_step(self, number):
        take_step(self, number)
        run_threads.update(list_gloo_threads() - initial_threads)
        if outcome == "stopped":
            os.kill(os.getpid(), signal.SIGTERM)
        if outcome == "failed":
            self.world.run_and_gather(lambda: require(self.world.is_rank_zero, "Failed on one rank."))

    TrainStep.step, initial_threads, initial_count = (
        instrumented_step,
        set(os.listdir("/proc/self/task")),
        count_collectives(),
    )
    status = main(["train", *SETTINGS, "--train.steps=20", f"--model.encoder={encoder}", f"--out={run}"])
    assert status == {"finished": 0, "stopped": 128 + signal.SIGTERM, "failed": 1}[outcome]
    deadline = time.monotonic() + 5  # the kernel lists a thread for a moment after it is joined
    while run_threads & set(os.listdir("/proc/self/task")) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert run_threads and not run_threads & set(os.listdir("/proc/self/task"))
    assert count_collectives() == initial_count
    dist.all_reduce(world_size := torch.ones(()))
    assert world_size == 2


@pytest.mark.parametrize(
    ("encoder", "outcome"),
    [("table", "finished"), ("table", "stopped"), ("table", "failed"), ("attention", "finished")],
)
def test_run_ends_its_gloo_threads_and_does_not_use_callers_process_group(run, tmp_path, encoder, outcome):
    run_ranks(2, tmp_path / "log", train_with_existing_process_group, run, encoder, outcome)


def train_until_divergence(run):
    status = main(["train", *SETTINGS, "--optimiser.rate=1e307", "--runtime.collectives=gloo", f"--out={run}"])
    assert status == 1 and not dist.is_initialized()


@pytest.mark.parametrize("world_size", [1, 2])
def test_diverged_run_destroys_its_process_group(run, tmp_path, world_size):
    run_ranks(world_size, tmp_path / "log", train_until_divergence, run)
    assert "Training diverged: the loss is" in (tmp_path / "log").read_text()
