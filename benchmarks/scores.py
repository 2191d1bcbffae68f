"""Time every score function in training with each encoder, evaluation and prediction:  python -m benchmarks.scores

Prints Markdown tables of TransERR's throughput, and of each other score's throughput relative to it.
"""

import argparse
import gc
import statistics
from collections.abc import Callable
from itertools import count, product

import numpy as np

from benchmarks import measure
from wikikg_scale.data.prepare import prepare
from wikikg_scale.evaluation.metrics import compute_split_ranks
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.inference.predictor import Predictor
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import Runtime, initialise_local_runtime
from wikikg_scale.queries.options import Choice
from wikikg_scale.queries.reader import LabelledQueries
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.training.step import TrainStep

MIN_MEASUREMENT_SECONDS = 0.3
"""Each measurement repeats its function for at least this long, and reports the median."""
RANKING_WORKLOAD_SIZE = 10**10
"""Queries x entities x embedding dimension in one timed call of full ranking or prediction."""
ATTENTION_SETTINGS = {
    "model.encoder": "attention",
    "attention.neighbours": 4,
    "sampling.batch": 512,
    "sampling.negatives": 64,
}
TITLES = {
    "table": "training with an embedding table, triples/s",
    "attention": "training with the attention encoder, triples/s",
    "ogb": "`ogb` evaluation, triples/s",
    "filtered": "`filtered` evaluation, triples/s",
    "predict": "top-10 tail prediction, queries/s",
}


def measure_throughput(function: Callable[[], int]) -> float:
    """Return the median items per second of `function`, which returns its item count. The first call is a warm-up."""
    function()
    item_counts: list[int] = []
    times: list[float] = []
    while sum(times) < MIN_MEASUREMENT_SECONDS:
        times.append(measure.time_call(lambda: item_counts.append(function())))
    return statistics.median(x / seconds for x, seconds in zip(item_counts, times, strict=True))


def measure_training(train_step: TrainStep) -> float:
    steps = count(1)

    def step() -> int:
        train_step.step(next(steps))
        return train_step.pop_totals()[1]

    return measure_throughput(step)


def measure_inference(scorer: EmbeddingScorer, graph: Graph, embedding_dim: int) -> dict[str, float]:
    """Time evaluation and prediction, which read precomputed embeddings with either encoder.

    All queries share one relation, as most batches do when a full split is ranked.
    """
    test = graph.triples("test")
    query_count = max(RANKING_WORKLOAD_SIZE // (graph.num_entities * embedding_dim), 16)
    rows = np.flatnonzero(test.relation == np.bincount(test.relation).argmax())[:query_count]
    heads = graph.entity_labels.take(test.head[rows]).to_pylist()
    queries = LabelledQueries.from_labels(heads, graph.relation_labels[test.relation[rows[0]]].as_py(), None)
    predictor = Predictor(graph, scorer, "", lambda: None)
    ogb_rows = np.arange(min(test.size, 200_000 // embedding_dim))
    return {
        "ogb": measure_throughput(lambda: compute_split_ranks(scorer, graph, "ogb", "test", ogb_rows).shape[1]),
        "filtered": measure_throughput(lambda: compute_split_ranks(scorer, graph, "filtered", "test", rows).shape[1]),
        "predict": measure_throughput(lambda: sum(map(len, predictor.predict([queries], Choice(10)))) // 10),
    }


def measure_score(graph: Graph, runtime: Runtime, embedding_dim: int, score: str) -> dict[str, float]:
    def create_train_step(settings: dict[str, object]) -> TrainStep:
        gc.collect()  # free the previous embedding table first
        config = measure.load_recipe(None, graph, {"model.score": score, "model.width": embedding_dim} | settings)
        return measure.create_train_step(config, graph, runtime)

    attention_throughput = measure_training(create_train_step(ATTENTION_SETTINGS | {"attention.reserved": 0.033}))
    table_step = create_train_step({})
    throughputs = {"table": measure_training(table_step), "attention": attention_throughput}
    return throughputs | measure_inference(measure.build_scorer(table_step), graph, embedding_dim)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=["fb15k-237", "synthetic-wikikg2"])
    parser.add_argument("--widths", nargs="+", type=int, default=[64, 200, 1000])
    parser.add_argument(
        "--scores", nargs="+", default=list(SCORES)[1:], help="score functions to compare with TransERR"
    )
    options = parser.parse_args()
    runtime = initialise_local_runtime(RuntimeConfig())
    cases = list(product(map(prepare, options.graphs), options.widths))
    scores = ["transerr", *options.scores]
    for graph, _ in cases[:: len(options.widths)] * 3:  # warm up the page cache for memory-mapped files
        measure_score(graph, runtime, options.widths[0], "transerr")
    columns = [
        {score: measure_score(graph, runtime, embedding_dim, score) for score in scores}
        for graph, embedding_dim in cases
    ]
    for task, title in TITLES.items():
        rows = [[title, *(f"{graph.name}, {embedding_dim}" for graph, embedding_dim in cases)]]
        rows += [["`transerr`", *(f"{x['transerr'][task]:,.0f}" for x in columns)]]
        rows += [
            [f"`{score}`", *(f"{x[score][task] / x['transerr'][task]:.2f}" for x in columns)]
            for score in options.scores
        ]
        print(measure.format_markdown_table(rows))


if __name__ == "__main__":
    main()
