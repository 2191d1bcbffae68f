"""Compare wikikg-scale with PyKEEN and PyTorch-BigGraph on equal workloads:  python -m benchmarks.peers"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import measure
from benchmarks.peers.runner import ROOT, BenchmarkRunner, install_peers
from wikikg_scale.data.prepare import prepare
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import initialise_local_runtime
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.scores.score import Score

EMBEDDING_DIM = 200
NUM_NEGATIVES = 128
COMMON_SETTINGS = {"model.width": EMBEDDING_DIM, "sampling.negatives": NUM_NEGATIVES}
METRICS = ("mr", "mrr", "hits@1", "hits@3", "hits@10")
Table = list[list[str]]


def measure_interleaved(systems: dict[str, Callable[[], float]], round_count: int) -> Table:
    """Tabulate each system's median triples per second, and its ratio to the first system's.

    Measurements are interleaved, because the speed of a shared machine drifts over time.
    """
    samples = [[measure_system() for measure_system in systems.values()] for _ in range(round_count)]
    medians = [statistics.median(throughputs) for throughputs in zip(*samples, strict=True)]
    rows = [[name, f"{x:,.0f}", f"{x / medians[0]:.1f}"] for name, x in zip(systems, medians, strict=True)]
    return [["", "triples/s", "ratio"], *rows]


def compare_shared_negatives(runner: BenchmarkRunner, round_count: int) -> Table:
    """With `num_batch_negs=0`, PyTorch-BigGraph shares each side's N uniform negatives among N triples, as we do."""

    def measure_biggraph(batch_size: int) -> float:
        config = {
            "dimension": EMBEDDING_DIM,
            "num_uniform_negs": NUM_NEGATIVES,
            "num_batch_negs": 0,
            "num_edge_chunks": 16,
        }
        job = runner.run_peer("biggraph", {"chunks": 2, "config": config | {"batch_size": batch_size}})
        throughput = job.load_metrics()["triples_per_second"]
        shutil.rmtree(job.directory)
        return throughput

    def measure_ours(batch_size: int) -> float:
        settings = COMMON_SETTINGS | {
            "sampling.group": NUM_NEGATIVES,
            "sampling.typed": 0,
            "loss.n3": 0,
            "sampling.batch": batch_size,
        }
        return runner.measure_training("fb15k-237/complex", settings, step_count=2_000_000 // batch_size)

    systems = {
        "PyTorch-BigGraph, ComplEx": lambda: max(map(measure_biggraph, (1024, 10_240))),
        "wikikg-scale, ComplEx": lambda: max(map(measure_ours, (4096, 10_240))),
    }
    return measure_interleaved(systems, round_count)


def compare_per_triple_negatives(runner: BenchmarkRunner, round_count: int) -> Table:
    """PyKEEN samples negatives per triple, so our fused score and a user-defined PyTorch formula do the same."""
    SCORES["plain"] = Score(SCORES["transerr"].parts, formula=SCORES["transerr"].formula, width_multiple=4)
    batch_size, step_count = 512, 30
    matched_settings = COMMON_SETTINGS | {"sampling.batch": batch_size, "sampling.group": 1, "sampling.sides": "mixed"}
    matched_settings |= {"sampling.filter_known": False, "optimiser.rule": "adam"}
    job = {
        "task": "train",
        "embedding_dim": EMBEDDING_DIM,
        "negatives": NUM_NEGATIVES,
        "batch_size": batch_size,
        "steps": step_count,
    }

    def make_measurement(score: str) -> Callable[[], float]:
        return lambda: runner.measure_training(None, matched_settings | {"model.score": score}, step_count)

    systems = {
        "PyKEEN, PairRE": lambda: runner.run_peer("pykeen", job).load_metrics()["triples_per_second"],
        "wikikg-scale, TransERR as a plain formula": make_measurement("plain"),
        "wikikg-scale, PairRE": make_measurement("pairre"),
    }
    return measure_interleaved(systems, round_count)


def compare_evaluation(runner: BenchmarkRunner) -> Table:
    """Rank the test split with both evaluators, using the weights of a briefly trained PyKEEN model."""
    job = runner.run_peer(
        "pykeen", {"task": "evaluate", "embedding_dim": EMBEDDING_DIM, "batch_size": 512, "steps": 100}
    )
    pykeen_metrics = job.load_metrics()
    our_metrics = runner.measure_evaluation("complex", *job.load_weights())
    rows = [["", "seconds", "ratio", *METRICS]]
    for name, metrics in (("PyKEEN", pykeen_metrics), ("wikikg-scale", our_metrics)):
        times = [f"{metrics['seconds']:.2f}", f"{pykeen_metrics['seconds'] / metrics['seconds']:.1f}"]
        rows.append([name, *times, *(f"{metrics[metric]:.6g}" for metric in METRICS)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--environment", type=Path, default=ROOT / ".venv-peers", help="virtual environment for the peer libraries"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    runtime = initialise_local_runtime(RuntimeConfig(device="cpu"))
    python = install_peers(options.environment.absolute())
    with tempfile.TemporaryDirectory() as directory:
        small_runner, large_runner = (
            BenchmarkRunner(prepare(x), runtime, python, Path(directory)) for x in ("fb15k-237", "synthetic-wikikg2")
        )
        print(measure.format_markdown_table(compare_per_triple_negatives(small_runner, options.rounds)), flush=True)
        print(measure.format_markdown_table(compare_evaluation(small_runner)), flush=True)
        print(measure.format_markdown_table(compare_shared_negatives(large_runner, options.rounds)))


if __name__ == "__main__":
    main()
