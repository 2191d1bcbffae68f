"""Measure the held-out triples that `discover` recovers and the injected errors that `audit` detects.

Both are compared with ranking by the embedding score alone.

python -m benchmarks.curation discover RUN [-k 1000]
python -m benchmarks.curation score RUN [-k 10000]   the calibration of given triples, from 2k queries
python -m benchmarks.curation audit RUN [-k 100]     trains RUN on FB15k-237 with injected errors if it does not exist
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.special import expit

import wikikg_scale
from wikikg_scale.curation.discovery import MAX_QUERIES, Discoverer
from wikikg_scale.curation.missing_link_prior import MissingLinkPrior
from wikikg_scale.curation.ranking import DirectedTriples
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.graph.labels import encode_triple_table
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Triples, isin_triples, mark_first_occurrences
from wikikg_scale.inference.prediction import score_triples

RECIPE = Path(__file__).parent.parent / "configs/fb15k-237/transerr-quick.yaml"
ERROR_FRACTION = 0.01
VALIDATION_TRIPLE_COUNT = 500
"""A small validation split is enough: `audit` uses nothing that is fitted on held-out triples."""


def benchmark_discover(run_directory: Path, k: int) -> None:
    """Scan the candidates of `discover --keep-known` once, keeping the top `k` under each of three criteria."""
    start_time = time.perf_counter()
    model = wikikg_scale.load(run_directory)
    graph, probability_model = model.graph, model._probability_model
    assert probability_model is not None
    discoverer = Discoverer(probability_model, MissingLinkPrior.load(graph, ("train",)))
    proposals = discoverer.score_proposals(
        discoverer.select_queries(probability_model.featuriser.relation_ids, MAX_QUERIES)
    )
    chunks = [(x.triples, x.scores, x.logits, probability_model.compute_logits(x)) for x in proposals]
    triple_chunks, *criterion_chunks = zip(*chunks, strict=True)
    triples = DirectedTriples.concatenate(triple_chunks).to_triples()
    criteria = [np.concatenate(values) for values in criterion_chunks]
    for title, values in zip(("embedding score", "reranker logit", "discover"), criteria, strict=True):
        top = triples.take(np.argsort(-values, kind="stable")[:k])
        valid, test = (isin_triples(top, graph.triples(split)).sum() for split in ("valid", "test"))
        print(f"{title}: {valid} validation and {test} test triples in the top {k:,}")
    print(f"discover's probabilities sum to {expit(np.sort(criteria[-1])[-k:]).sum():.0f}")
    print(f"{time.perf_counter() - start_time:.0f} s")
    print_reliability("all proposals", graph, triples, expit(criteria[-1]))


def benchmark_score(run_directory: Path, query_count: int) -> None:
    """Check the probabilities of given triples, which are chosen without reading the held-out splits or proposals."""
    model = wikikg_scale.load(run_directory)
    graph, rng = model.graph, np.random.default_rng(0)
    train = graph.triples("train")
    sample = to_label_table(graph, train.take(rng.permutation(train.size)[:query_count]))
    for attempt in ("first", "second"):
        start_time = time.process_time()
        wikikg_scale.load(run_directory).score(sample.slice(0, 1))
        print(f"{attempt} load and score of one triple: {time.process_time() - start_time:.2f} s of CPU time")
    labels = graph.entity_labels, graph.relation_labels
    top_predictions = [
        encode_triple_table(model.predict(queries, k=20, keep_known=True, evidence=False), *labels)
        for queries in (sample.drop_columns("head"), sample.drop_columns("tail"))
    ]
    populations = {
        "the embedding's top predictions": Triples.concatenate(*top_predictions),
        "corrupted training triples": corrupt_triples(graph, rng.integers(train.size, size=20 * query_count), rng),
    }
    for title, triples in populations.items():
        triples = triples.take(mark_first_occurrences(triples) & ~isin_triples(triples, train))
        print_reliability(title, graph, triples, model.score(to_label_table(graph, triples))["probability"].to_numpy())


def print_reliability(title: str, graph: Graph, triples: Triples, probabilities: np.ndarray) -> None:
    """Print each fifth of the range. The estimate from the test split alone uses no triple that was fitted on."""
    valid, test = graph.triples("valid"), graph.triples("test")
    is_valid, is_test = isin_triples(triples, valid), isin_triples(triples, test)
    print(title)
    for index in range(5):
        if (rows := np.minimum(probabilities * 5, 4) // 1 == index).any():
            print(
                f"  from {index / 5}: {rows.sum():,} triples, mean probability {probabilities[rows].mean():.4f}, "
                f"held out {(is_valid | is_test)[rows].mean():.4f}, "
                f"estimated from test {is_test[rows].mean() * (1 + valid.size / test.size):.4f}"
            )


def corrupt_triples(graph: Graph, rows: np.ndarray, rng: np.random.Generator) -> Triples:
    """Replace the head or the tail of the training triples in `rows` with that of another triple of the relation."""
    train = graph.triples("train")
    starts = train.compute_relation_offsets(graph.num_relations)
    head, relation, tail = train.take(rows)
    others = train.take(rng.integers(starts[relation], starts[relation + 1]))
    corrupt_head = rng.random(len(rows)) < 0.5
    return Triples(np.where(corrupt_head, others.head, head), relation, np.where(corrupt_head, tail, others.tail))


def inject_errors(graph: Graph) -> tuple[Triples, Triples]:
    """Corrupt `ERROR_FRACTION` of the training triples. Returns the new training split and the corrupted triples."""
    rng = np.random.default_rng(0)
    train = graph.triples("train")
    rows = rng.permutation(train.size)
    corrupted = corrupt_triples(graph, rows, rng)
    is_false = ~isin_triples(corrupted, Triples.concatenate(*map(graph.triples, SPLITS))) & (
        corrupted.head != corrupted.tail
    )
    selected = np.flatnonzero(is_false)[: round(ERROR_FRACTION * train.size)]
    return Triples.concatenate(train.take(np.delete(rows, selected)), corrupted.take(selected)), corrupted.take(
        selected
    )


def to_label_table(graph: Graph, triples: Triples) -> pa.Table:
    entities, relations = graph.entity_labels, graph.relation_labels
    return pa.table(
        {
            "head": entities.take(triples.head),
            "relation": relations.take(triples.relation),
            "tail": entities.take(triples.tail),
        }
    )


def benchmark_audit(run_directory: Path, k: int) -> None:
    clean = prepare("fb15k-237", PrepareConfig())
    train, errors = inject_errors(clean)
    if not (run_directory / "results.json").exists():
        splits = {"train": train, "valid": clean.triples("valid").take(slice(VALIDATION_TRIPLE_COUNT))}
        tables = {split: to_label_table(clean, x) for split, x in splits.items()}
        wikikg_scale.train(tables, RECIPE, out=run_directory)
    model = wikikg_scale.load(run_directory)
    graph = model.graph
    labels = graph.entity_labels, graph.relation_labels
    errors = encode_triple_table(to_label_table(clean, errors), *labels)
    start_time = time.perf_counter()
    suspects = model.audit(k)
    seconds = time.perf_counter() - start_time
    print(
        f"audit: {isin_triples(encode_triple_table(suspects, *labels), errors).sum()} errors in the top {k}; "
        f"{seconds:.0f} s"
    )
    print(f"suspicion scores sum to {suspects['suspicion'].to_numpy().sum():.0f}")
    scores = score_triples(model._predictor.scorer, graph.triples("train"))
    print(f"embedding score: {isin_triples(graph.triples('train').take(np.argsort(scores)[:k]), errors).sum()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("discover", "score", "audit"))
    parser.add_argument("run", type=Path)
    parser.add_argument("-k", type=int)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s", level="INFO")
    if options.part == "discover":
        benchmark_discover(options.run, options.k or 1000)
    elif options.part == "score":
        benchmark_score(options.run, options.k or 10_000)
    else:
        benchmark_audit(options.run, options.k or 100)


if __name__ == "__main__":
    main()
