"""Lookups of known triples for a batch of queries, without indexing the whole graph unless that is faster."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from wikikg_scale.graph.filter_index import FilterIndex, build_filter_index, load_filter_index
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation, get_relation_id, get_side, sort_by_relation

MAX_SCANNED_RELATIONS = 8
"""Up to this many directed relations, scanning their triples is faster than indexing a large graph."""


class KnownTriples:
    """The triples of all of a graph's splits."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def get_filter_index(
        self, splits: tuple[str, ...], directed_relations: np.ndarray, query_entities: np.ndarray
    ) -> FilterIndex:
        """Return a filter index of `splits`, which may be empty, that is complete at least for the given queries."""
        graph = self.graph
        distinct_relations = np.unique(directed_relations).tolist()
        if splits and len(distinct_relations) > MAX_SCANNED_RELATIONS:
            return load_filter_index(graph, splits)
        is_query_entity = np.zeros(graph.num_entities, bool)
        is_query_entity[query_entities] = True
        parts = [graph.triples("train").take(slice(0))]
        for split in splits:
            for relation in distinct_relations:
                triples = self._get_relation_triples(split, get_relation_id(relation))
                entities, _ = triples.get_query_and_target(Side(get_side(relation)))
                parts.append(triples.take(is_query_entity.take(entities)))
        return build_filter_index([Triples.concatenate(*parts)], graph.num_entities, graph.num_relations)

    def mark_relation_targets(self, directed_relation_id: int) -> np.ndarray:
        """Return bool [entities]: whether each entity is a target of the directed relation in any split."""
        relation, side = get_relation_id(directed_relation_id), Side(get_side(directed_relation_id))
        is_target = np.zeros(self.graph.num_entities, bool)
        for split in SPLITS:
            _, targets = self._get_relation_triples(split, relation).get_query_and_target(side)
            is_target[targets] = True
        return is_target

    def find_splits(self, triples: Triples) -> pa.Array:
        """Return the name of the first split that contains each triple, or null if none does."""
        queries = get_directed_relation(triples.relation, Side.TAIL), triples.head
        is_in_split = [
            self.get_filter_index((split,), *queries).contains(*queries, triples.tail[:, None])[:, 0]
            for split in SPLITS
        ]
        return pa.array([*SPLITS, None]).take(np.select(is_in_split, range(len(SPLITS)), len(SPLITS)))

    def _get_relation_triples(self, split: str, relation: int) -> Triples:
        triples = self.graph.triples(split) if split == "train" else self._sorted_holdout_splits[split]
        return triples.take(slice(*np.searchsorted(triples.relation, np.array([relation, relation + 1], np.int32))))

    @cached_property
    def _sorted_holdout_splits(self) -> dict[str, Triples]:
        return {split: sort_by_relation(self.graph.triples(split)) for split in ("valid", "test")}
