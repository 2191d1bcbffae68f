"""The 500 negatives against which the `ogb` protocol ranks each validation or test target."""

import numba
import numpy as np

from wikikg_scale.graph.filter_index import FilterIndex, load_filter_index
from wikikg_scale.graph.prepared import NEGATIVES_PER_SIDE, SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation


def load_evaluation_negatives(graph: Graph, split: str, side: Side, rows: np.ndarray) -> np.ndarray:
    """Return int32 [rows, 500]: the graph's fixed negatives if it has any, else seeded and filtered samples."""
    if graph.negatives_origin:
        return graph.read_fixed_negatives(split, side, rows)
    return draw_negatives(load_filter_index(graph, SPLITS), graph.triples(split), graph.seed, split, side, rows)


def draw_negatives(
    filter_index: FilterIndex, triples: Triples, seed: int, split: str, side: Side, rows: np.ndarray
) -> np.ndarray:
    """Sample int32 [rows, 500] negatives uniformly, with replacement, from the entities that are not known targets.

    A row's samples depend only on `seed`, `split`, `side` and its index. If every entity is a known target of a query,
    only the row's own target is excluded.
    """
    rows = np.asarray(rows, np.int64)
    selected = triples.take(rows)
    query_entities, targets = selected.get_query_and_target(side)
    begin, end = filter_index.get_spans(get_directed_relation(selected.relation, side), query_entities)
    stream = np.random.SeedSequence([seed, SPLITS.index(split), int(side)]).generate_state(1, np.uint64)
    counters = stream + rows.astype(np.uint64) * np.uint64(NEGATIVES_PER_SIDE)
    negatives = np.empty((len(rows), NEGATIVES_PER_SIDE), np.int32)
    _sample_filtered(counters, begin, end, filter_index.targets, targets, filter_index.num_entities, negatives)
    return negatives


@numba.njit(cache=True, nogil=True)
def _sample_filtered(
    counters: np.ndarray,
    begin: np.ndarray,
    end: np.ndarray,
    known_targets: np.ndarray,
    targets: np.ndarray,
    num_entities: int,
    out: np.ndarray,
) -> None:
    """Sample without rejection: draw n below the number of eligible entities, and take the n-th of them."""
    lower_bounds = np.empty(out.shape[1], np.uint32)
    for row in range(len(out)):
        excluded = known_targets[begin[row] : end[row]]
        if len(excluded) == num_entities:
            target = targets[row]
            excluded = excluded[target : target + 1] if num_entities > 1 else excluded[:0]
        eligible_count = np.uint64(num_entities - len(excluded))
        samples = out[row]
        for column in range(len(samples)):
            samples[column] = _draw_below(counters[row] + np.uint64(column), eligible_count)
        if len(excluded) == 0:
            continue
        # `excluded[i] - i` eligible entities precede `excluded[i]`. The row's binary searches are branchless and run
        # in lockstep, so that their cache misses overlap when a query has a million known targets.
        lower_bounds[:] = 0
        span = len(excluded)
        while span > 1:
            half = np.uint32(span // 2)
            for column in range(len(samples)):
                probe = np.uint32(lower_bounds[column] + half)
                lower_bounds[column] += half * np.uint32(excluded[probe] - np.int64(probe) <= samples[column])
            span -= span // 2
        for column in range(len(samples)):
            last = lower_bounds[column]
            samples[column] += last + (excluded[last] - np.int64(last) <= samples[column])


@numba.njit(cache=True, inline="always")
def _draw_below(counter: np.uint64, bound: np.uint64) -> np.uint64:
    """Return SplitMix64's output for `counter`, scaled to [0, bound) by the high word of a 64 x 32-bit product."""
    bits = counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    word_bits = np.uint64(32)
    return ((bits >> word_bits) * bound + ((bits & np.uint64(0xFFFFFFFF)) * bound >> word_bits)) >> word_bits
