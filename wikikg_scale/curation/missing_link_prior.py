"""A prior on how many targets each query is missing, from the structure of the graph alone.

Assume that triples are missing at random. Then the number of queries with a given profile that lack a target is
proportional to the number of stored triples whose removal would leave a query with that profile. This is the
Good-Turing estimate. A query's *missing rate* is that number of triples per query with its profile. For a functional
relation, it is 0 once the query has a target.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from wikikg_scale.graph.filter_index import FilterIndex, load_filter_index
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph_features.rules import CONFIDENCE_SMOOTHING

FORMAT_VERSION = 1
MIN_MISSING_RATE = 0.05
"""A lower rate is treated as 0."""
MAX_ESTIMATED_COUNT = 3
"""The missing rate of a query with more targets than this is its number of targets."""


class MissingLinkPrior:
    """Missing rates for the queries of a filter index. Here, `relation` is always a directed relation.

    Args:
        arrays: The result of `compute_prior_arrays` for `filter_index`.
    """

    def __init__(self, filter_index: FilterIndex, arrays: Mapping[str, np.ndarray]) -> None:
        self.filter_index = filter_index
        self.entity_count = filter_index.num_entities
        self._query_entities, self._target_counts = arrays["query_entities"], arrays["target_counts"]
        self._offsets, self._rates_by_count = arrays["query_offsets"], arrays["rates_by_count"]
        self._relation_offsets, self._relations = arrays["relation_offsets"], arrays["relations"]
        # [a, b]: the missing rate of relation a, for an entity that has no target of a but has one of b.
        self._implied_rates = csr_array(
            (arrays["implied_rates"], arrays["implied_columns"], arrays["implied_offsets"]),
            (len(self._rates_by_count),) * 2,
        )

    @staticmethod
    def load(graph: Graph, splits: tuple[str, ...]) -> "MissingLinkPrior":
        """Return the prior given the triples of `splits`. It is built once and then memory-mapped from the cache."""
        index = load_filter_index(graph, splits)
        name = "-".join([f"missing-rates-v{FORMAT_VERSION}", *splits])
        arrays = graph.load_derived_arrays(name, lambda: compute_prior_arrays(index, 2 * graph.num_relations))
        return MissingLinkPrior(index, arrays)

    def compute_missing_rates(self, relation: int) -> np.ndarray:
        """Return float32 [entities]. An entity with no target gets the highest rate that its other relations imply."""
        rates = np.zeros(self.entity_count, np.float32)
        implied = self._implied_rates[[relation]]
        for index in np.argsort(implied.data):
            rates[self.get_query_entities(implied.indices[index])] = implied.data[index]
        counts = self._target_counts[self._get_slice(relation)]
        rates[self.get_query_entities(relation)] = self._get_rates_by_count(relation, counts)
        return rates

    def compute_query_rates(self, relations: np.ndarray, entities: np.ndarray, excluded_count: Any = 0) -> np.ndarray:
        """Return float32 [n]: the same rates for n queries, as if each had `excluded_count` [n] fewer targets.

        The time does not depend on the size of the graph.
        """
        begin, end = self.filter_index.get_spans(relations, entities)
        counts = end - begin - excluded_count
        rates = self._get_rates_by_count(relations, counts)
        starts = self._relation_offsets[entities]
        sizes = np.where(counts == 0, self._relation_offsets[entities + 1] - starts, 0)
        rows = np.repeat(np.arange(len(entities)), sizes)
        if len(rows):
            other_relations = self._relations[np.arange(len(rows)) + (starts + sizes - np.cumsum(sizes))[rows]]
            np.maximum.at(rates, rows, self._implied_rates[relations[rows], other_relations])
        return rates

    def get_query_entities(self, relation: int) -> np.ndarray:
        """Return the sorted entities that have a target of `relation`."""
        return self._query_entities[self._get_slice(relation)]

    def is_functional(self, relation: int) -> bool:
        """Return whether a query of `relation` almost never has a second target."""
        counts = self._target_counts[self._get_slice(relation)]
        if len(counts) == 0:
            return False
        return self._rates_by_count[relation, 1] == 0 and float(np.mean(counts > 1)) < MIN_MISSING_RATE

    def find_complete_entities(self, relation: int) -> np.ndarray:
        """Return bool [entities]: whether `relation` is functional and the entity already has its target."""
        is_complete = np.zeros(self.entity_count, bool)
        is_complete[self.get_query_entities(relation)] = self.is_functional(relation)
        return is_complete

    def _get_rates_by_count(self, relations: np.ndarray | int, counts: np.ndarray) -> np.ndarray:
        estimates = self._rates_by_count[relations, counts.clip(max=MAX_ESTIMATED_COUNT)]
        return np.where(counts > MAX_ESTIMATED_COUNT, counts, estimates).astype(np.float32)

    def _get_slice(self, relation: int) -> slice:
        return slice(self._offsets[relation], self._offsets[relation + 1])


def compute_prior_arrays(filter_index: FilterIndex, directed_relation_count: int) -> dict[str, np.ndarray]:
    """Return the arrays of a `MissingLinkPrior`. The keys are their names in the cache."""
    entity_count = filter_index.num_entities
    # CSR arrays of the queries that have a target, with one row per relation.
    offsets = np.searchsorted(filter_index.keys, np.arange(directed_relation_count + 1) * entity_count)
    entities = (filter_index.keys % entity_count).astype(np.int32)
    target_counts = np.diff(filter_index.offsets).astype(np.int32)
    has_target, has_one_target = (
        csr_array((mask.astype(np.int32), entities, offsets), (directed_relation_count, entity_count))
        for mask in (target_counts > 0, target_counts == 1)
    )
    relations_by_entity = has_target.T.tocsr()
    # [a, b]: from the numbers of entities that have a target of b, and either no target of a or exactly one.
    weights = (has_target @ relations_by_entity).astype(np.float32)
    lacking_counts = np.diff(offsets)[weights.indices] - weights.data
    weights.data = ((lacking_counts > 0) / (lacking_counts + CONFIDENCE_SMOOTHING)).astype(np.float32)
    implied_rates = weights.multiply(has_one_target @ relations_by_entity).astype(np.float32)
    implied_rates.data[implied_rates.data < MIN_MISSING_RATE] = 0
    implied_rates.eliminate_zeros()
    implied_rates.sort_indices()
    return {
        "query_offsets": offsets,
        "query_entities": entities,
        "target_counts": target_counts,
        "rates_by_count": np.stack([_estimate_rates_by_count(x) for x in np.split(target_counts, offsets[1:-1])]),
        "relation_offsets": relations_by_entity.indptr,
        "relations": relations_by_entity.indices,
        "implied_offsets": implied_rates.indptr,
        "implied_columns": implied_rates.indices,
        "implied_rates": implied_rates.data,
    }


def _estimate_rates_by_count(target_counts: np.ndarray) -> np.ndarray:
    """Return one relation's missing rates for 0 to MAX_ESTIMATED_COUNT targets, smoothed towards 1/2.

    The rate for no target is 0 here, since it depends on the entity's other relations.
    """
    counts = np.arange(MAX_ESTIMATED_COUNT + 1)
    histogram = np.bincount(target_counts.clip(max=MAX_ESTIMATED_COUNT + 2), minlength=MAX_ESTIMATED_COUNT + 3)
    rates = ((counts + 1) * histogram[counts + 1] + CONFIDENCE_SMOOTHING / 2) / (
        histogram[counts] + CONFIDENCE_SMOOTHING
    )
    return np.where((rates >= MIN_MISSING_RATE) & (counts > 0), rates, 0).astype(np.float32)
