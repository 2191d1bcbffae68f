"""Triples in query form, and their top-k selection over a whole graph."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from wikikg_scale.graph.filter_index import FilterIndex
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation, get_relation_id, get_side
from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.kernels.topk import TopKAccumulator

QUERY_CHUNK_SIZE = 1 << 13


class DirectedTriples(NamedTuple):
    """Triples [n], each as a query and its target."""

    directed_relations: np.ndarray
    query_entities: np.ndarray
    targets: np.ndarray

    @staticmethod
    def from_triples(triples: Triples, directed_relations: np.ndarray) -> "DirectedTriples":
        """Express each of `triples` as a query of its entry in `directed_relations`."""
        ends = triples.head, triples.tail
        query_entities, targets = np.where(get_side(directed_relations) == Side.TAIL, ends, ends[::-1])
        return DirectedTriples(directed_relations, query_entities.astype(np.int64), targets.astype(np.int64))

    @staticmethod
    def concatenate(parts: Sequence["DirectedTriples"]) -> "DirectedTriples":
        return DirectedTriples(*map(np.concatenate, zip(*parts, strict=True)))

    def to_triples(self) -> Triples:
        ends = self.query_entities, self.targets
        heads, tails = np.where(get_side(self.directed_relations) == Side.TAIL, ends, ends[::-1])
        return Triples(heads, get_relation_id(self.directed_relations), tails)

    def take(self, rows: np.ndarray | slice) -> "DirectedTriples":
        return DirectedTriples(*(column[rows] for column in self))

    def argsort_by_query(self) -> np.ndarray:
        """Return an order in which equal queries are adjacent, so that they share their graph search."""
        return np.lexsort((self.query_entities, self.directed_relations))


def select_top_k(chunks: Iterable[tuple[np.ndarray, np.ndarray]], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and values of the `k` highest values in `chunks` of (ids, values), sorted. Ids break ties."""
    accumulator = TopKAccumulator(1, max(k, 1), torch.from_numpy(np.empty(0)))
    for ids, values in chunks:
        if len(ids):
            accumulator.add(torch.from_numpy(values.astype(np.float64))[None], torch.from_numpy(ids.astype(np.int64)))
    [top_ids], [top_values] = accumulator.get_result()
    is_filled = top_values > -np.inf
    return top_ids[is_filled], top_values[is_filled]


def get_relation_spans(index: FilterIndex, directed_relations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `begin` and `end` such that `index.targets[begin:end]` are the targets of each relation's triples."""
    first_keys = np.stack([directed_relations, directed_relations + 1]) * index.num_entities
    begin, end = index.offsets[np.searchsorted(index.keys, first_keys)]
    return begin, end


def choose_directions(adjacency: EdgeStore, relations: np.ndarray, sides: tuple[Side, ...] = tuple(Side)) -> np.ndarray:
    """Return a directed relation for each of `relations`: the one of `sides` with the fewest targets per query."""
    directed_relations = np.stack([get_directed_relation(relations.astype(np.int64), side) for side in sides], 1)
    query_counts = adjacency.type_counts[directed_relations, 0]
    return directed_relations[np.arange(len(relations)), query_counts.argmax(1)]
