"""Repeatedly kill a run and resume it at a random world size, then compare it with an uninterrupted run.

    python -m benchmarks.soak [--kills 50] [--seed 0] [train flags]

Exits with code 1 if a restart does not resume from the latest checkpoint, or a final MRR differs by more than 0.005.
"""

import argparse
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from tests.ranks import RankProcesses, run_command_and_exit, run_ranks
from wikikg_scale.checkpoint.reader import EMBEDDINGS_ARRAY
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.distributed.world import World
from wikikg_scale.training.metrics_logger import read_records

MRR_TOLERANCE = 0.005
SETTINGS = ["--checkpoint.every_steps=5", "--train.log_every=5", "--runtime.threads=1", "--runtime.device=cpu"]
START_MESSAGE = re.compile(r"^(?:Resuming from step ([\d,]+)|Training) ", re.MULTILINE)


def open_checkpoint_store(run_directory: Path) -> CheckpointStore:
    return CheckpointStore(run_directory / "checkpoints", World(torch.device("cpu")))


def resume_and_kill(
    run_directory: Path, options: list[str], after_step: int, rng: random.Random, event_counts: Counter[str]
) -> None:
    """Resume on 1 to 3 ranks, and kill one or all of them at a random time after `after_step`."""
    store = open_checkpoint_store(run_directory)
    world_size = rng.randint(1, 3)
    log = run_directory.with_suffix(".log")
    latest_step = max(store.list_steps(), default=0)
    if rng.random() < 0.2:
        with RankProcesses(
            rng.randint(1, 3), log, run_command_and_exit, "train", *options, "--out", run_directory
        ) as ranks:
            ranks.wait(rng.uniform(0, 0.3))
        latest_step = max(store.list_steps(), default=0)
        event_counts["extra kills during start-up"] += 1
    with RankProcesses(world_size, log, run_command_and_exit, "train", *options, "--out", run_directory) as ranks:
        ranks.wait_until(lambda: START_MESSAGE.search(log.read_text()))
        if int((START_MESSAGE.findall(log.read_text())[0] or "0").replace(",", "")) != latest_step:
            sys.exit(f"The run did not resume from step {latest_step}:\n{log.read_text()}")
        while ranks.all_alive and max(store.list_steps(), default=0) < after_step:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.05))
        ranks.send_signal(signal.SIGKILL, rng.choice([None, rng.randrange(world_size)]))
        exit_codes = ranks.wait(60)
    if None in exit_codes or -signal.SIGKILL not in exit_codes:
        sys.exit(f"The ranks exited with codes {exit_codes}:\n{log.read_text()}")
    event_counts[f"kills on {world_size} ranks"] += 1
    event_counts["kills during a checkpoint save"] += any(store.directory.glob(".partial-*"))
    for step in store.list_steps():
        store.open(step).verify_shards()


def compare_runs(reference_run: Path, killed_run: Path) -> bool:
    results = [
        json.loads((run_directory / "results.json").read_text()) for run_directory in (reference_run, killed_run)
    ]
    differences = []
    for split in ("valid", "test"):
        expected, actual = (x[split]["mrr"] for x in results)
        differences.append(abs(expected - actual))
        print(f"{split} MRR: {expected:.4f} uninterrupted, {actual:.4f} killed")
    reference_weights, killed_weights = (
        open_checkpoint_store(run_directory).open(results[0]["steps"]).read_array(EMBEDDINGS_ARRAY)
        for run_directory in (reference_run, killed_run)
    )
    print(f"max absolute weight difference: {(reference_weights - killed_weights).abs().max():.1e}")
    reference_records, killed_records = (
        [(x["kind"], x["step"]) for x in read_records(run_directory / "metrics.jsonl")]
        for run_directory in (reference_run, killed_run)
    )
    print(f"metrics logged at the same steps: {reference_records == killed_records}")
    return max(differences) <= MRR_TOLERANCE and reference_records == killed_records


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="random seed for the kill times and world sizes")
    arguments, options = parser.parse_known_args()
    options = [*SETTINGS, *options]
    rng = random.Random(arguments.seed)
    event_counts = Counter[str]()
    with tempfile.TemporaryDirectory() as directory:
        reference_run, killed_run, log = (Path(directory) / name for name in ("reference", "killed", "log"))
        run_ranks(1, log, run_command_and_exit, "train", *options, "--out", reference_run)
        step_count = open_checkpoint_store(reference_run).list_steps()[-1]
        for step in sorted(rng.randint(1, step_count * 9 // 10) for _ in range(arguments.kills)):
            resume_and_kill(killed_run, options, step, rng, event_counts)
        run_ranks(rng.randint(1, 3), log, run_command_and_exit, "train", *options, "--out", killed_run)
        print(*(f"{event}: {count}" for event, count in sorted(event_counts.items())), sep="\n")
        return 0 if compare_runs(reference_run, killed_run) else 1


if __name__ == "__main__":
    sys.exit(main())
