"""Find the stored triples that are most likely to be wrong.

Synthetic errors are injected into a copy of the graph, and a classifier learns to detect them from graph features,
which exclude the triple itself. The embedding model is not used, because it was trained on the wrong triples too.
Rules and features come from the union of the splits, so a triple's split does not affect its result.
"""

import logging
import math
from collections.abc import Iterator

import numpy as np

from wikikg_scale.curation.classifier import Examples, TripleClassifier, fit_classifier
from wikikg_scale.curation.ranking import (
    QUERY_CHUNK_SIZE,
    DirectedTriples,
    choose_directions,
    get_relation_spans,
    select_top_k,
)
from wikikg_scale.errors import require
from wikikg_scale.graph.filter_index import FilterIndex, load_relation_targets
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import (
    Side,
    Triples,
    get_directed_relation,
    get_relation_id,
    isin_large_triples,
    mark_first_occurrences,
)
from wikikg_scale.graph.writing import InMemoryGraph, store_graph_variant
from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.graph_features.features import compute_graph_features
from wikikg_scale.graph_features.reasons import FeatureContext
from wikikg_scale.machine.parallel import map_row_chunks
from wikikg_scale.machine.progress import report_progress

log = logging.getLogger("wikikg_scale")

PRIOR_ERROR_RATE = 0.01
"""The fraction of the triples that are assumed to be wrong."""
MAX_INJECTED_ERRORS = 30_000
MAX_INJECTED_FRACTION = 0.05
MAX_COPIES = 8
"""A small graph is copied several times, with different errors in each copy."""
CLEAN_TRIPLES_PER_ERROR = 3
EPOCH_COUNT = 4
REPLACEMENT_PROBABILITIES = 0.4, 0.4, 0.2
"""An error's entity comes from: another triple of the relation, the relation's distinct entities, or all entities."""


def merge_splits(graph: Graph) -> Graph:
    """Return a graph with the same ids, whose training split has the distinct triples of all the splits of `graph`."""
    triples = Triples.concatenate(*map(graph.triples, SPLITS))
    triples, empty = triples.take(mark_first_occurrences(triples)), triples.take(slice(0))
    splits = {"train": triples, "valid": empty, "test": empty}
    return store_graph_variant(graph, InMemoryGraph(graph.entity_labels, graph.relation_labels, splits), graph.name)


def fit_error_detector(graph: Graph, context: FeatureContext, seed: int) -> TripleClassifier:
    """Return a classifier whose logit is the log-odds that a stored triple is wrong."""
    rng = np.random.default_rng(seed)
    error_count = min(math.ceil(MAX_INJECTED_FRACTION * graph.triples("train").size), MAX_INJECTED_ERRORS)
    log.info("Fitting an error detector on synthetic errors in a copy of the graph.")
    copy_count = min(MAX_INJECTED_ERRORS // error_count, MAX_COPIES)
    examples = Examples.concatenate(_build_examples(graph, context, error_count, rng) for _ in range(copy_count))
    error_rate = np.mean(examples.labels)
    require(0 < error_rate < 1, "The graph has too few entities to generate a synthetic error.")
    sampling_rate = PRIOR_ERROR_RATE / (1 - PRIOR_ERROR_RATE) * (1 - error_rate) / error_rate
    examples = examples._replace(sampling_rates=sampling_rate * examples.sampling_rates)
    return fit_classifier(examples, graph.num_relations, seed, EPOCH_COUNT)


def find_likely_errors(
    context: FeatureContext, detector: TripleClassifier, index: FilterIndex, relations: np.ndarray, k: int
) -> tuple[DirectedTriples, np.ndarray]:
    """Return at most `k` of the triples of `relations` in `index`, with their log-odds of being wrong."""
    begins, ends = get_relation_spans(index, choose_directions(context.store, relations))
    triple_count = int((ends - begins).sum())

    def score_chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with report_progress(triple_count, "triples") as advance:
            for offsets in _split_ranges(begins, ends):
                advance(len(offsets))
                triples = _get_triples(index, offsets)
                features = _compute_features(context, triples)
                yield offsets, detector.compute_logits(features, get_relation_id(triples.directed_relations))

    top_offsets, logits = select_top_k(score_chunks(), min(k, triple_count))
    return _get_triples(index, top_offsets), logits


def _split_ranges(begins: np.ndarray, ends: np.ndarray) -> Iterator[np.ndarray]:
    for begin, end in zip(begins, ends, strict=True):
        for start in range(begin, end, QUERY_CHUNK_SIZE):
            yield np.arange(start, min(start + QUERY_CHUNK_SIZE, end))


def _get_triples(index: FilterIndex, offsets: np.ndarray) -> DirectedTriples:
    """Return the triples at `offsets` in the index's array of targets."""
    query_keys = index.keys[np.searchsorted(index.offsets, offsets, "right") - 1]
    directed_relations, query_entities = np.divmod(query_keys, index.num_entities)
    return DirectedTriples(directed_relations, query_entities, index.targets[offsets].astype(np.int64))


def _compute_features(context: FeatureContext, triples: DirectedTriples) -> np.ndarray:
    def compute_chunk(rows: np.ndarray) -> np.ndarray:
        directed_relations, query_entities, targets = triples.take(rows)
        return compute_graph_features(context, query_entities, directed_relations, targets[:, None])[:, 0]

    return map_row_chunks(compute_chunk, len(triples.targets), None)


def _build_examples(graph: Graph, context: FeatureContext, error_count: int, rng: np.random.Generator) -> Examples:
    """Build examples from one copy with about `error_count` errors. Half of them replace their source triple."""
    train = graph.triples("train")
    rows = rng.choice(train.size, min((1 + CLEAN_TRIPLES_PER_ERROR) * error_count, train.size), replace=False)
    errors = _corrupt_triples(graph, train.take(rows[:error_count]), rng)
    errors = errors.take(~isin_large_triples(errors, train) & (errors.head != errors.tail))
    is_kept = np.ones(train.size, bool)
    is_kept[rows[: error_count // 2]] = False
    adjacency = EdgeStore.from_triples(
        Triples.concatenate(train.take(is_kept), errors), graph.num_entities, graph.num_relations
    )

    sample = Triples.concatenate(errors, train.take(rows[error_count:]))
    triples = DirectedTriples.from_triples(sample, choose_directions(context.store, sample.relation))
    order = triples.argsort_by_query()
    features = _compute_features(FeatureContext(adjacency, context.rules, context.budget), triples.take(order))
    return Examples(features, sample.relation[order], order < errors.size, np.ones(len(order)))


def _corrupt_triples(graph: Graph, triples: Triples, rng: np.random.Generator) -> Triples:
    """Replace the head or the tail of each triple with a random entity."""
    train = graph.triples("train")
    sides = rng.integers(len(Side), size=triples.size)
    relation_offsets = train.compute_relation_offsets(graph.num_relations)
    others = train.take(rng.integers(relation_offsets[triples.relation], relation_offsets[triples.relation + 1]))
    directed_relations = get_directed_relation(triples.relation, sides)
    target_offsets, targets = load_relation_targets(graph)
    alternatives = [
        np.where(sides == Side.TAIL, others.tail, others.head),
        targets[rng.integers(target_offsets[directed_relations], target_offsets[directed_relations + 1])],
        rng.choice(np.flatnonzero(graph.degree), triples.size),
    ]
    choices = rng.choice(len(alternatives), triples.size, p=REPLACEMENT_PROBABILITIES)
    replacements = np.choose(choices, alternatives).astype(np.int32)
    heads = np.where(sides == Side.HEAD, replacements, triples.head)
    return Triples(heads, triples.relation, np.where(sides == Side.TAIL, replacements, triples.tail))
