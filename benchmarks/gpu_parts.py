"""The parts of `make gpu-check`. Each runs in its own process and returns a dict of metrics."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks import measure
from benchmarks.baseline import BaselineTrainer
from benchmarks.exchange import measure_distributed_training
from benchmarks.gpu_targets import Metrics
from wikikg_scale import api
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.data.benchmark_datasets import BENCHMARKS
from wikikg_scale.data.prepare import prepare
from wikikg_scale.encoders.attention.features import load_features
from wikikg_scale.graph.filter_index import load_frequency_weights
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import Runtime, force_float32_accumulation, initialise_local_runtime
from wikikg_scale.storage.cache import get_cache_directory
from wikikg_scale.training.step import TrainStep

ROOT = Path(__file__).parent.parent
DRY_RUN_SETTINGS = {
    "model.width": 8,
    "sampling.batch": 64,
    "sampling.group": 4,
    "sampling.negatives": 4,
    "train.steps": 30,
}
MATRIX_PRODUCT_SETTINGS = {
    "model.score": "complex",
    "model.width": 400,
    "sampling.shared_by": "batch",
    "sampling.negatives": 1024,
}


@dataclass(frozen=True)
class BenchmarkContext:
    """The device and dataset of all parts. A dry run executes the same code on a CPU, with a tiny graph."""

    dry_run: bool

    @property
    def device(self) -> str:
        return "cpu" if self.dry_run else "cuda"

    @property
    def dataset(self) -> str:
        return "demo" if self.dry_run else "synthetic-wikikg2"

    @property
    def settings(self) -> dict[str, Any]:
        return {"data": self.dataset, "runtime.device": self.device, **(DRY_RUN_SETTINGS if self.dry_run else {})}

    def limit_steps(self, step_count: int) -> int:
        return 2 if self.dry_run else step_count

    def load_recipe(self, recipe: str) -> tuple[ResolvedConfig, Graph, Runtime]:
        graph = prepare(self.dataset)
        config = measure.load_recipe(f"wikikg2/{recipe}", graph, self.settings)
        return config, graph, initialise_local_runtime(config.runtime)


def describe_machine(context: BenchmarkContext) -> Metrics:
    """Report the GPU model and its memory bandwidth: bytes read plus bytes written per second in a large copy."""
    device = initialise_local_runtime(RuntimeConfig("cpu" if context.dry_run else "cuda")).world.device
    source = torch.rand(1 << (16 if context.dry_run else 28), device=device)
    destination = source.clone()
    seconds = min(measure.time_call(lambda: [destination.copy_(source) for _ in range(20)]) for _ in range(3))
    return {
        "gpu_name": "none" if context.dry_run else torch.cuda.get_device_name(),
        "gpu_count": 0 if context.dry_run else torch.cuda.device_count(),
        "cuda": torch.version.cuda,
        "memory_bytes_per_second": 20 * 2 * source.nbytes / seconds,
    }


def cache_graph(context: BenchmarkContext) -> Metrics:
    """Cache the prepared graph and its frequency weights, so that no timed part builds them."""
    load_frequency_weights(prepare(context.dataset))
    return {}


def cache_features(context: BenchmarkContext) -> Metrics:
    """Cache the attention encoder's entity features, so that no timed part builds them."""
    config, graph, _ = context.load_recipe("attention")
    load_features(graph, config.attention, config.seed)
    return {}


def run_tests(context: BenchmarkContext, suite: str, *paths: str) -> Metrics:
    """Run the tests marked `gpu` in `paths`. A dry run hides the GPUs, so they are collected and skipped."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", f"--junitxml={report}", *paths]
        if find_spec("xdist") and not context.dry_run:  # single-threaded Triton compilation dominates the run time
            command += ["-n", "8" if suite == "kernels" else "2"]
        overrides = {"CUDA_VISIBLE_DEVICES": ""} if context.dry_run else {}
        subprocess.run([*command, f"--basetemp={directory}/tmp"], cwd=ROOT, env=os.environ | overrides, check=True)
        counts = ElementTree.parse(report).getroot()[0].attrib
    passed_count = int(counts["tests"]) - int(counts["skipped"])
    if not passed_count and not context.dry_run:
        raise RuntimeError(f"All tests in suite {suite!r} were skipped.")
    return {"tests": {suite: {"passed": passed_count, "skipped": int(counts["skipped"])}}}


def _is_downloaded(dataset: str) -> bool:
    downloads = next(x for x in BENCHMARKS if x.name == dataset).downloads
    return all((get_cache_directory() / "downloads" / dataset / x.file_name).exists() for x in downloads)


def _train_recipe(
    context: BenchmarkContext, recipe: str, on_gpu: bool, get_metrics: Callable[[dict[str, Any]], Metrics]
) -> Metrics:
    """Train `recipe` to completion, without the reranker, and pass its results to `get_metrics`."""
    dataset = context.dataset if context.dry_run else recipe.partition("/")[0]
    if not (context.dry_run or _is_downloaded(dataset)):
        return {"skipped": {recipe: f"dataset {dataset} is not in the download cache"}}
    settings = context.settings | {"data": dataset, "runtime.device": context.device if on_gpu else "cpu"}
    with tempfile.TemporaryDirectory() as directory:
        settings |= {"out": f"{directory}/run", "runtime.threads": 2, "evidence.enabled": False}
        results = api.train(config=load_settings(measure.CONFIGS_DIRECTORY / f"{recipe}.yaml", settings)).results
    return get_metrics(results)


def measure_mrr(context: BenchmarkContext, recipe: str, on_gpu: bool) -> Metrics:
    """Report the test MRR of `recipe`."""
    key = "gpu" if on_gpu else "cpu"
    return _train_recipe(context, recipe, on_gpu, lambda results: {"mrr": {recipe: {key: results["test"]["mrr"]}}})


def measure_fb15k_recipe(context: BenchmarkContext) -> Metrics:
    """Report the test MRR and the training time of ComplEx on FB15k."""

    def get_metrics(results: dict[str, Any]) -> Metrics:
        return {"fb15k_mrr": results["test"]["mrr"], "fb15k_train_seconds": results["train_seconds"]}

    return _train_recipe(context, "fb15k/complex", True, get_metrics)


def _measure_training(name: str, train_step: TrainStep, warmup_steps: int, step_count: int) -> Metrics:
    """Measure throughput, and a lower bound on memory traffic.

    The bound is one read and one write of the weights and optimiser state of each distinct row in a batch.
    """
    throughput = measure.measure_training_throughput(train_step, warmup_steps, step_count)
    batch = train_step.sampler.sample_batches(range(1, 2))
    row_bytes = sum(x[0].nbytes for x in train_step.model.encoder.table.state)
    bytes_per_triple = 2 * row_bytes * len(batch.ids[batch.ids >= 0].unique()) / int(batch.triple_count)
    return {f"{name}_triples_per_second": throughput, "min_bytes_per_second": {name: throughput * bytes_per_triple}}


def measure_paper_recipe(context: BenchmarkContext) -> Metrics:
    config, graph, runtime = context.load_recipe("transerr-paper")
    train_step = measure.create_train_step(config, graph, runtime)
    # The warm-up touches nearly every row, so that lazy Adam's catch-up of skipped steps is timed at its full cost.
    metrics = _measure_training("paper_recipe", train_step, *map(context.limit_steps, (500, 10_000)))
    triple_count = (config.train.steps or 0) * (config.sampling.batch or 0)
    return metrics | {"paper_recipe_projected_seconds": triple_count / metrics["paper_recipe_triples_per_second"]}


def measure_shared_negatives_recipe(context: BenchmarkContext) -> Metrics:
    train_step = measure.create_train_step(*context.load_recipe("transerr"))
    return _measure_training("shared_recipe", train_step, *map(context.limit_steps, (100, 8000)))


@force_float32_accumulation()
def measure_matrix_product_step(context: BenchmarkContext) -> Metrics:
    graph = prepare(context.dataset)
    config = measure.load_recipe(None, graph, MATRIX_PRODUCT_SETTINGS | context.settings | {"sampling.group": 1})
    train_step = measure.create_train_step(config, graph, initialise_local_runtime(config.runtime))
    throughput = measure.measure_training_throughput(train_step, *map(context.limit_steps, (100, 2000)))
    return {"matrix_product_triples_per_second": throughput}


def measure_ogb_evaluation(context: BenchmarkContext) -> Metrics:
    config, graph, runtime = context.load_recipe("transerr")
    triple_count = graph.triples("test").size
    scorer = measure.build_scorer(measure.create_train_step(config, graph, runtime))
    return {"ogb_test_seconds": triple_count / measure.measure_ogb_throughput(scorer, graph, triple_count)}


@force_float32_accumulation()
def measure_attention_recipe(context: BenchmarkContext) -> Metrics:
    train_step = measure.create_train_step(*context.load_recipe("attention"))
    throughput = measure.measure_training_throughput(train_step, *map(context.limit_steps, (10, 100)))
    return {"attention_triples_per_second": throughput}


def measure_baseline(context: BenchmarkContext, compiled: bool) -> Metrics:
    """Measure the paper's recipe in plain PyTorch. `compiled` enables `torch.compile` and fused Adam."""
    config, graph, runtime = context.load_recipe("transerr-paper")
    trainer = BaselineTrainer(graph, config, runtime.world.device, compiled)
    with torch.compiler.set_stance("force_eager" if context.dry_run else "default"):  # compilation takes a minute
        throughput = measure.measure_baseline_throughput(trainer, *map(context.limit_steps, (6, 100)))
    return {f"plain_{'compiled' if compiled else 'eager'}_triples_per_second": throughput}


def measure_scaling(context: BenchmarkContext, backend: str, world_size: int) -> Metrics:
    """Measure `transerr-8gpu.yaml` on `world_size` ranks that exchange embedding rows through `backend`."""
    os.environ["OMP_NUM_THREADS"] = "1"  # torchrun's default
    settings = context.settings | {"runtime.collectives": backend}
    step_count = context.limit_steps(30 if backend == "gloo" else 1000)
    metrics = measure_distributed_training(world_size, step_count, settings, "wikikg2/transerr-8gpu")
    return {"scaling": {backend: {str(world_size): metrics}}}
