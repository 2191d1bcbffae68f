"""Helpers that train a short run on the demo graph and compare it with an uninterrupted reference run."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.ranks import RankProcesses, run_command_and_exit, run_ranks
from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.checkpoint.store import CheckpointStore

REPOSITORY = Path(__file__).parents[2]
STEPS = 400
# float64, so that runs at different world sizes can be compared with a tight tolerance.
SETTINGS = [
    "--data=demo",
    "--model.width=16",
    "--sampling.batch=64",
    "--sampling.negatives=16",
    "--train.validations=2",
    "--evidence.enabled=false",
]
SETTINGS += [f"--train.steps={STEPS}", "--train.log_every=25", "--runtime.dtype=float64"]
SETTINGS += ["--runtime.threads=1", "--runtime.device=cpu"]


def start_training(run, *options, ranks=1):
    log = run.with_name(f"{run.name}-{time.monotonic_ns()}.log")
    return RankProcesses(ranks, log, run_command_and_exit, "train", *SETTINGS, "--out", run, *options)


def train_to_completion(run, *options, ranks=1, status=0):
    """Run `train` until it exits, assert that every rank exits with `status`, and return the output."""
    with start_training(run, *options, ranks=ranks) as job:
        assert job.wait(120) == [status] * ranks, job.log.read_text()
    assert "Traceback" not in job.log.read_text()
    return job.log.read_text()


def _train_and_exit_before_pruning(*arguments):
    CheckpointStore.prune_finished_run = lambda *_: os._exit(0)
    run_command_and_exit(*arguments)


def train_without_finalising(run):
    run_ranks(1, run.with_name("log"), _train_and_exit_before_pruning, "train", *SETTINGS, "--out", run)


def train_in_rank_local_directory(directory):
    """Train in a working directory specific to this rank, to simulate nodes without a shared file system."""
    (directory / os.environ["RANK"]).mkdir()
    os.chdir(directory / os.environ["RANK"])
    run_command_and_exit("train", *SETTINGS, "--out", "run")


@contextmanager
def start_torchrun(run, *options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher += ["--nproc-per-node=2", "--max-restarts=1", REPOSITORY / "launch/train.py"]
    with subprocess.Popen([*launcher, *SETTINGS, "--out", run, *options], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def list_child_pids(pid):
    return [int(x) for task in Path(f"/proc/{pid}/task").iterdir() for x in (task / "children").read_text().split()]


def has_started(run):
    return (run / "metrics.jsonl").exists() and os.path.getsize(run / "metrics.jsonl") > 0


def read_run_json(run, name):
    return json.loads((run / f"{name}.json").read_text())


def list_saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def open_checkpoint(run, step):
    return Checkpoint.open(run / "checkpoints" / f"step-{step}")


def read_metrics_log(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {(x["kind"], x["step"]): x["loss" if x["kind"] == "train" else "mrr"] for x in lines}


def assert_same_run(run, reference_run, tolerance=0.0):
    """Compare the last checkpoint's arrays, the metrics log and the results."""
    assert read_run_json(run, "status")["state"] == "finished"
    actual_checkpoint, expected_checkpoint = (
        open_checkpoint(x, list_saved_steps(reference_run)[-1]) for x in (run, reference_run)
    )
    for name in expected_checkpoint.arrays:
        torch.testing.assert_close(
            actual_checkpoint.read_array(name), expected_checkpoint.read_array(name), rtol=0, atol=tolerance
        )
    expected = read_metrics_log(reference_run)
    torch.testing.assert_close(read_metrics_log(run), expected, rtol=1e-9, atol=tolerance)
    assert len((run / "metrics.jsonl").read_text().splitlines()) == len(expected)
    for key in ("steps", "best_step", "valid", "test"):
        assert read_run_json(run, "results")[key] == read_run_json(reference_run, "results")[key]
