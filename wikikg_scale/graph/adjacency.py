"""The adjacency index, from which the filter index and the edge layouts of the encoder and graph features are derived.

A triple (head, relation, tail) gives two edges: head -> tail under the directed relation that predicts tails, and
tail -> head under the one that predicts heads. An *adjacency list* holds the edges of one entity under one directed
relation. Edges are sorted once, one relation at a time, which bounds the memory and keeps packed keys within 64 bits.
Entity-major layouts follow from a sparse matrix transpose, in linear time.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from wikikg_scale.graph.triples import Side, Triples, get_directed_relation, get_side, mark_run_starts, sort_by_relation


class AdjacencyLists(NamedTuple):
    """The non-empty adjacency lists, sorted by directed relation and then by entity.

    Attributes:
        keys: int64 [lists], sorted: `directed_relation * num_entities + entity`.
        offsets: int64 [lists + 1]. List i is `values[offsets[i] : offsets[i + 1]]`.
        values: int32 [edges], sorted and unique within each list.
    """

    keys: np.ndarray
    offsets: np.ndarray
    values: np.ndarray
    num_entities: int

    def compute_relation_offsets(self, num_relations: int) -> np.ndarray:
        """Return int64 [2 * num_relations + 1]: the index of each directed relation's first list."""
        return np.searchsorted(self.keys, np.arange(2 * num_relations + 1) * self.num_entities)


class EntityEdges(NamedTuple):
    """Edges sorted by entity, directed relation and triple index. Entity e has `offsets[e]` to `offsets[e + 1]`."""

    offsets: np.ndarray  # int64 [entities + 1]
    neighbours: np.ndarray  # int32 [edges]
    directed_relations: np.ndarray  # int32 [edges]
    triple_indices: np.ndarray  # int32 [edges]


def build_neighbour_lists(parts: Sequence[Triples], num_entities: int, num_relations: int) -> AdjacencyLists:
    """Index the union of `parts`. The values are neighbour ids, so a repeated triple counts once."""
    blocks = (
        (get_directed_relation(relation, side), *triples.get_query_and_target(side))
        for relation, triples in iterate_relation_blocks(parts, num_relations)
        for side in Side
    )
    return _build_lists(blocks, 2 * sum(part.size for part in parts), num_entities)


def build_entity_edges(triples: Triples, num_entities: int, num_relations: int) -> EntityEdges:
    """Index both edges of every triple by entity. A repeated triple keeps all its edges."""
    # With its index in the head column, each triple can be traced through the grouping by relation.
    indexed = triples._replace(head=np.arange(triples.size, dtype=np.int32))
    blocks = (
        (get_directed_relation(relation, side), triples.get_query_and_target(side)[0][block.head], block.head)
        for relation, block in iterate_relation_blocks([indexed], num_relations)
        for side in Side
    )
    lists = _build_lists(blocks, 2 * triples.size, num_entities)
    entities = np.repeat((lists.keys % num_entities).astype(np.int32), np.diff(lists.offsets))
    relation_offsets = lists.offsets[lists.compute_relation_offsets(num_relations)]
    offsets, directed_relations, triple_indices = group_by_entity(
        relation_offsets, entities, lists.values, num_entities
    )
    targets = np.stack([triples.get_query_and_target(side)[1] for side in Side], 1)
    neighbours = targets[triple_indices, get_side(directed_relations)]
    return EntityEdges(offsets, neighbours, directed_relations, triple_indices)


def group_by_entity(
    relation_offsets: np.ndarray, entities: np.ndarray, values: np.ndarray, num_entities: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Stably regroup `values` [n], which are grouped by directed relation, by their `entities` [n].

    Args:
        relation_offsets: [directed relations + 1], the index of each directed relation's first value.

    Returns:
        The int64 offsets [num_entities + 1] of the groups, each value's int32 directed relation, and the values.
    """
    index_dtype = np.int32 if len(values) < 2**31 else np.int64
    indices = entities.astype(index_dtype, copy=False), relation_offsets.astype(index_dtype)
    transposed = csr_array((values, *indices), shape=(len(relation_offsets) - 1, num_entities)).tocsc()
    return transposed.indptr.astype(np.int64), transposed.indices.astype(np.int32, copy=False), transposed.data


def iterate_relation_blocks(parts: Sequence[Triples], num_relations: int) -> Iterator[tuple[int, Triples]]:
    """Yield each relation that occurs, with its triples from all the `parts`."""
    parts = [sort_by_relation(part) for part in parts]
    part_offsets = [part.compute_relation_offsets(num_relations) for part in parts]
    for relation in range(num_relations):
        blocks = [
            part.take(slice(offsets[relation], offsets[relation + 1]))
            for part, offsets in zip(parts, part_offsets, strict=True)
        ]
        if any(block.size for block in blocks):
            yield relation, blocks[0] if len(blocks) == 1 else Triples.concatenate(*blocks)


def _build_lists(
    blocks: Iterable[tuple[int, np.ndarray, np.ndarray]], max_edges: int, num_entities: int
) -> AdjacencyLists:
    """Sort and deduplicate each block `(directed relation, entities, values)`. Directed relations must ascend."""
    # Pages of these arrays that are never written take no memory.
    keys, offsets = np.empty(max_edges, np.int64), np.empty(max_edges + 1, np.int64)
    values = np.empty(max_edges, np.int32)
    list_count = edge_count = 0
    for relation, entities, block_values in blocks:
        pairs = entities.astype(np.int64) << 32 | block_values
        pairs.sort()
        pairs = pairs[mark_run_starts(pairs)]
        sorted_entities = pairs >> 32
        list_starts = np.flatnonzero(mark_run_starts(sorted_entities))
        keys[list_count : list_count + len(list_starts)] = relation * num_entities + sorted_entities[list_starts]
        offsets[list_count : list_count + len(list_starts)] = edge_count + list_starts
        values[edge_count : edge_count + len(pairs)] = pairs & 0xFFFFFFFF
        list_count += len(list_starts)
        edge_count += len(pairs)
    offsets[list_count] = edge_count
    return AdjacencyLists(keys[:list_count], offsets[: list_count + 1], values[:edge_count], num_entities)
