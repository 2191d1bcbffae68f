"""Measure the cost of exchanging embedding rows:  python -m benchmarks.exchange [--data SOURCE]

Compares the CPU throughput of two single-threaded ranks with one two-threaded rank, then counts the bytes
that a rank sends per step at several world sizes.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure
from tests.ranks import run_ranks
from wikikg_scale.config.model import build_relation_layout
from wikikg_scale.config.parsing import load_config
from wikikg_scale.data.prepare import prepare
from wikikg_scale.distributed.world import World
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.kernels import cpu
from wikikg_scale.machine.runtime import open_distributed_runtime
from wikikg_scale.sampling.sampler import Sampler

RECIPE = "wikikg2/transerr"
WARMUP_STEPS = 20
ROUND_COUNT = 5
TRAFFIC_SAMPLE_STEPS = 128


def _run_rank(recipe: str, step_count: int, settings: dict[str, Any], output_path: Path) -> None:
    config = load_config(settings=settings)
    with open_distributed_runtime(config.runtime) as runtime:
        graph = prepare(config.data, config.prepare)
        train_step = measure.create_train_step(measure.load_recipe(recipe, graph, settings), graph, runtime)
        metrics = {"triples_per_second": measure.measure_training_throughput(train_step, WARMUP_STEPS, step_count)}
        if runtime.world.has_process_group:
            table = train_step.model.encoder.table
            plan = table.plan_steps(train_step.sampler.sample_batches(range(1, 1 + train_step.steps_per_block)).ids)
            metrics["row_bytes_sent_per_step"] = 2 * plan.received_row_count * table.state.weights[0].nbytes
        runtime.world.run_on_rank_zero(lambda: output_path.write_text(json.dumps(metrics)))


def measure_distributed_training(
    world_size: int, step_count: int, settings: dict[str, Any], recipe: str = RECIPE
) -> dict[str, float]:
    """Time `recipe` on `world_size` new processes. `settings` selects the dataset and the runtime."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "metrics")
        multithreaded = settings.get("runtime.threads", 1) > 1
        arguments = recipe, step_count, settings, output_path
        run_ranks(world_size, Path(directory, "log"), _run_rank, *arguments, spawned=multithreaded)
        return json.loads(output_path.read_text())


def count_traffic(graph: Graph, recipe: str, world_size: int, settings: dict[str, Any]) -> dict[str, float]:
    """Count the megabytes that one rank sends per step, from every rank's real batches. Needs no process group."""
    config = measure.load_recipe(recipe, graph, settings)
    requested_rows: Counter[tuple[int, int, int]] = Counter()  # distinct remote rows per (step, rank, owner)
    for rank in range(world_size):
        sampler = Sampler(graph, config.sampling, 0, cpu, World(torch.device("cpu"), rank, world_size), torch.float32)
        for step, ids in enumerate(sampler.sample_batches(range(1, TRAFFIC_SAMPLE_STEPS + 1)).ids):
            owners = ids[ids >= 0].unique() % world_size
            requested_rows.update((step, rank, owner) for owner in owners[owners != rank].tolist())
    layout = build_relation_layout(config)
    buffer_rows = (world_size - 1) * max(requested_rows.values())
    return {
        "row_megabytes": round(2 * buffer_rows * 4 * layout.embedding_dim / 1e6, 2),
        "padding_fraction": round(1 - requested_rows.total() / (TRAFFIC_SAMPLE_STEPS * world_size * buffer_rows), 2),
        "relation_all_reduce_megabytes": round(
            min(config.sampling.group_count, graph.num_relations) * 4 * layout.parameter_count / 1e6, 2
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="synthetic-wikikg2")
    parser.add_argument("--steps", type=int, default=320)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # torchrun's default; runtime.threads overrides it in each rank
    settings = {"data": options.data, "runtime.device": "cpu"}
    throughputs: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(ROUND_COUNT):
        for world_size, samples in throughputs.items():
            rank_settings = settings | {"runtime.threads": 2 // world_size}
            metrics = measure_distributed_training(world_size, options.steps, rank_settings)
            samples.append(round(metrics["triples_per_second"]))
    ratio = statistics.median(throughputs[2]) / statistics.median(throughputs[1])
    print(json.dumps({"triples_per_second": throughputs, "throughput_ratio": ratio, "on_two_ranks": metrics}))
    graph = prepare(options.data)
    for recipe, world_size in ((RECIPE, 2), (f"{RECIPE}-8gpu", 8), (f"{RECIPE}-8gpu", 64)):
        for class_count in (None, 1):
            traffic = count_traffic(graph, recipe, world_size, {"sampling.negative_classes": class_count})
            locality = "remote negatives" if class_count else "local negatives"
            print(recipe, f"{world_size} ranks", locality, json.dumps(traffic))


if __name__ == "__main__":
    main()
