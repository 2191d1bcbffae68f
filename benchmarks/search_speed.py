"""Compare exact and approximate search on a run's test triples, with head and tail queries of mixed relations.

python -m benchmarks.search_speed RUN [--exact 2000] [--approximate 2000] [--hits QUERIES] [--command QUERIES]
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import wikikg_scale
from benchmarks.predict_speed import run_cli_process
from wikikg_scale.graph.filter_index import load_filter_index
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation
from wikikg_scale.retrieval.membership import isin_rowwise
from wikikg_scale.retrieval.search import SearchRequest, search_exact


def sample_test_triples(model: wikikg_scale.TrainedModel, query_count: int) -> Triples:
    """Sample test triples whose entities occur in training. Each triple gives two queries."""
    graph = model.graph
    test = graph.triples("test")
    rows = np.flatnonzero((graph.degree[test.head] > 0) & (graph.degree[test.tail] > 0))
    return test.take(np.random.default_rng(0).permutation(rows)[: query_count // 2])


def build_query_table(model: wikikg_scale.TrainedModel, triples: Triples) -> pa.Table:
    entities, relations = model.graph.entity_labels, model.graph.relation_labels
    nulls = pa.nulls(triples.size, entities.type)
    return pa.table(
        {
            "head": pa.concat_arrays([entities.take(triples.head), nulls]),
            "relation": relations.take(np.tile(triples.relation, 2)),
            "tail": pa.concat_arrays([nulls, entities.take(triples.tail)]),
        }
    )


def measure_throughput(model: wikikg_scale.TrainedModel, query_count: int, approximate: bool) -> None:
    table = build_query_table(model, sample_test_triples(model, query_count))
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    model.predict(table, evidence=False, approximate=approximate)
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    title = "approximate" if approximate else "exact"
    throughput = f"{len(table) / wall_seconds:,.0f} queries/s; {len(table) / cpu_seconds:,.0f} per CPU second"
    print(f"{title}, {len(table):,} queries: {throughput}")


def measure_accuracy(model: wikikg_scale.TrainedModel, query_count: int) -> None:
    """Print Hits@10 of both searches and each side's recall@10, with training triples filtered out."""
    graph = model.graph
    triples = sample_test_triples(model, query_count)
    predictor = model._predictor
    directed_relations = np.concatenate([get_directed_relation(triples.relation, side) for side in Side])
    query_entity, target = np.hstack([triples.get_query_and_target(side) for side in Side])
    search = SearchRequest(directed_relations, query_entity, graph.degree > 0, load_filter_index(graph, ("train",)), 10)
    exact_ids, approximate_ids = (
        x(predictor.scorer, search).ids for x in (search_exact, predictor._approximate_search)
    )
    tail_recall, head_recall = isin_rowwise(exact_ids, approximate_ids).reshape(len(Side), -1).mean(1)
    print(f"recall@10: {tail_recall:.3f} for tail queries, {head_recall:.3f} for head queries")
    for title, top_ids in (("exact", exact_ids), ("approximate", approximate_ids)):
        print(f"{title} Hits@10 on {len(query_entity):,} queries: {(top_ids == target[:, None]).any(1).mean():.4f}")


def measure_command(model: wikikg_scale.TrainedModel, query_count: int) -> None:
    table = build_query_table(model, sample_test_triples(model, query_count))
    with tempfile.TemporaryDirectory() as directory:
        queries_path, output_path = Path(directory, "queries.parquet"), Path(directory, "predictions.parquet")
        pq.write_table(table, queries_path)
        start_time = time.perf_counter()
        peak_bytes = run_cli_process(
            "predict", model.path, "--queries", queries_path, "--approximate", "--no-evidence", "--out", output_path
        )
        seconds = time.perf_counter() - start_time
    throughput = f"{len(table) / seconds:,.0f} queries/s"
    print(f"command, {len(table):,} queries: {seconds:.1f} s, {throughput}, {peak_bytes / 1e9:.1f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    for name, default in {"exact": 2000, "approximate": 2000, "hits": 0, "command": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="number of queries; 0 skips this measurement")
    parser.add_argument("--threads", type=int, help="the setting runtime.threads")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("wikikg_scale").setLevel("INFO")
    model = wikikg_scale.load(options.run, {"threads": options.threads})
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    model.predict(build_query_table(model, sample_test_triples(model, 40)), evidence=False, approximate=True)
    seconds = f"{time.perf_counter() - wall_start:.1f} s, {time.process_time() - cpu_start:.1f} s of CPU time"
    print(f"first approximate search, including any index build and calibration: {seconds}")
    for query_count, approximate in ((options.exact, False), (options.approximate, True)):
        if query_count:
            measure_throughput(model, query_count, approximate)
    if options.hits:
        measure_accuracy(model, options.hits)
    if options.command:
        measure_command(model, options.command)


if __name__ == "__main__":
    main()
