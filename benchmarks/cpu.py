"""Compare the ogbl-wikikg2 recipes with the plain PyTorch baseline on a CPU:  python -m benchmarks.cpu"""

import json
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks import measure
from benchmarks.baseline import BaselineTrainer
from wikikg_scale.data.prepare import prepare
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import Runtime, get_peak_memory, initialise_local_runtime

Metrics = dict[str, float]


def measure_baseline(graph: Graph, runtime: Runtime) -> Metrics:
    trainer = BaselineTrainer(graph, measure.load_recipe("wikikg2/transerr-paper", graph), runtime.world.device)
    train_throughput = measure.measure_baseline_throughput(trainer, warmup_steps=1, step_count=4)
    ogb_throughput = max(
        measure.measure_baseline_ogb_throughput(trainer.model, graph, 1024, batch_size) for batch_size in (4, 16, 64)
    )
    return {"train": train_throughput, "ogb": ogb_throughput}


def measure_paper_recipe(graph: Graph, runtime: Runtime) -> Metrics:
    train_step = measure.create_train_step(measure.load_recipe("wikikg2/transerr-paper", graph), graph, runtime)
    # The warm-up touches nearly every row, so that lazy Adam's catch-up of skipped steps is timed at its full cost.
    return {"train": measure.measure_training_throughput(train_step, warmup_steps=150, step_count=200)}


def measure_shared_negatives_recipe(graph: Graph, runtime: Runtime) -> Metrics:
    train_step = measure.create_train_step(measure.load_recipe("wikikg2/transerr", graph), graph, runtime)
    train_throughput = measure.measure_training_throughput(train_step, warmup_steps=20, step_count=600)
    return {
        "train": train_throughput,
        "ogb": measure.measure_ogb_throughput(measure.build_scorer(train_step), graph, 50_000),
    }


def _run_case(case: Callable[[Graph, Runtime], Metrics]) -> Metrics:
    runtime = initialise_local_runtime(RuntimeConfig(device="cpu"))
    return case(prepare("synthetic-wikikg2"), runtime) | {"peak_gigabytes": get_peak_memory(runtime.world) / 1e9}


def main() -> None:
    cases = {"plain": measure_baseline, "paper": measure_paper_recipe, "shared": measure_shared_negatives_recipe}
    with ProcessPoolExecutor(
        1, get_context("spawn"), max_tasks_per_child=1
    ) as pool:  # a new process per case, for its peak memory
        results = dict(zip(cases, pool.map(_run_case, cases.values()), strict=True))
    for name in ("paper", "shared"):
        results[name] |= {
            f"{key}_ratio": value / results["plain"][key]
            for key, value in results[name].items()
            if key in ("train", "ogb")
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
