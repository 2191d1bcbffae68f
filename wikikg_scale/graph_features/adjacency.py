"""The edge store: both directions of every triple, laid out so that a graph walk touches few cache lines.

Terms used throughout this package:

- An edge's *type* is the directed relation under which its neighbour is a target of its entity. `edge_type ^ 1` is the
  opposite direction.
- An *adjacency list* holds the edges of one entity and one edge type, and so the known targets of one query.
- An edge's *reverse list* is its neighbour's adjacency list of the opposite type. It holds every entity that has the
  same (edge type, neighbour) pair, so its start index identifies that pair.
"""

from typing import Any, NamedTuple

import numpy as np

from wikikg_scale.graph.adjacency import build_neighbour_lists, group_by_entity
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples
from wikikg_scale.kernels.cpu.simd import advance, get_address, get_pointer, prefetch_line
from wikikg_scale.kernels.jit import compile_subroutine, make_record_dtype

FORMAT_VERSION = 1
MAX_TRIPLES = 2**30 - 1
"""Edge indices are int32, and each triple has two edges."""
LIST_DTYPE = make_record_dtype(edge_type=np.int32, start=np.int32)
EDGE_DTYPE = make_record_dtype(neighbour=np.int32, reverse_start=np.int32, reverse_size=np.int32)


class EdgeStore(NamedTuple):
    """Read-only adjacency lists, sorted by entity and then edge type. Each list's edges are sorted by neighbour."""

    list_offsets: Any  # int32 [entities + 1], the index of each entity's first list
    lists: Any  # LIST_DTYPE [lists + 1]; each list ends where the next starts
    edges: Any  # EDGE_DTYPE [2 x triples]
    type_counts: Any  # int32 [edge types, 2], the number of lists and the number of edges of each type

    @staticmethod
    def from_graph(graph: Graph) -> "EdgeStore":
        """Return the edges of the training split, which are built once and then memory-mapped from the cache."""

        def build_arrays() -> dict[str, np.ndarray]:
            return _build_arrays(graph.triples("train"), graph.num_entities, graph.num_relations)

        return _view_as_store(graph.load_derived_arrays(f"evidence-edges-v{FORMAT_VERSION}", build_arrays))

    @staticmethod
    def from_triples(triples: Triples, num_entities: int, num_relations: int) -> "EdgeStore":
        return _view_as_store(_build_arrays(triples, num_entities, num_relations))


def _view_as_store(arrays: dict[str, np.ndarray]) -> EdgeStore:
    lists, edges = arrays["fans"].view(LIST_DTYPE)[:, 0], arrays["edges"].view(EDGE_DTYPE)[:, 0]
    store = EdgeStore(arrays["first_fan"], lists, edges, arrays["totals"])
    for array in store:
        array.flags.writeable = False  # match memory-mapped arrays, so that numba compiles one specialisation
    return store


def _build_arrays(triples: Triples, num_entities: int, num_relations: int) -> dict[str, np.ndarray]:
    """Reorder the adjacency index from type-major to entity-major. The keys are the arrays' names in the cache."""
    lists = build_neighbour_lists([triples], num_entities, num_relations)
    entities = lists.keys % num_entities
    sizes = np.diff(lists.offsets)
    type_offsets = lists.compute_relation_offsets(num_relations)
    list_offsets, edge_types, order = group_by_entity(type_offsets, entities, np.arange(len(entities)), num_entities)
    edge_offsets = np.append(0, np.cumsum(sizes[order]))
    new_starts = np.empty_like(sizes)  # of each type-major list, in the entity-major edge array
    new_starts[order] = edge_offsets[:-1]

    edges = np.empty((len(lists.values), 3), np.int32)
    reverse_list_by_entity = np.empty(num_entities, np.int64)
    for edge_type in np.flatnonzero(np.diff(type_offsets)):
        forward = np.arange(type_offsets[edge_type], type_offsets[edge_type + 1])
        reverse = np.arange(type_offsets[edge_type ^ 1], type_offsets[(edge_type ^ 1) + 1])
        reverse_list_by_entity[entities[reverse]] = reverse
        rows = np.arange(lists.offsets[forward[0]], lists.offsets[forward[-1] + 1])
        neighbours = lists.values[rows]
        reverse_lists = reverse_list_by_entity[neighbours]
        new_rows = rows + np.repeat(new_starts[forward] - lists.offsets[forward], sizes[forward])
        edges[new_rows] = np.stack([neighbours, new_starts[reverse_lists], sizes[reverse_lists]], 1)
    return {
        "first_fan": list_offsets.astype(np.int32),
        "fans": np.stack([np.append(edge_types, -1), edge_offsets], 1, dtype=np.int32),
        "edges": edges,
        "totals": np.stack([np.diff(type_offsets), np.diff(lists.offsets[type_offsets])], 1, dtype=np.int32),
    }


@compile_subroutine
def get_edge_range(store: EdgeStore, entity: int) -> tuple[int, int]:
    """Return the start and stop indices of all of an entity's edges."""
    return store.lists[store.list_offsets[entity]].start, store.lists[store.list_offsets[entity + 1]].start


@compile_subroutine
def prefetch_edges(store: EdgeStore, entity: int) -> None:
    """Start loading an entity's lists and edges.

    Reaching them takes three dependent cache misses. A loop that only calls this function overlaps those of many
    entities, which a search cannot do, because its branches depend on what it loads.
    """
    start, stop = get_edge_range(store, entity)
    prefetch_line(get_address(advance(get_pointer(store.edges), start)))
    prefetch_line(get_address(advance(get_pointer(store.edges), stop - 1)))


@compile_subroutine
def find_adjacency_list(store: EdgeStore, entity: int, edge_type: int) -> tuple[int, int]:
    """Return the start and stop indices of an entity's edges of `edge_type`. They are equal if it has none."""
    low = store.list_offsets[entity]
    end = high = store.list_offsets[entity + 1]
    while low < high:
        middle = (low + high) >> 1
        if store.lists[middle].edge_type < edge_type:
            low = middle + 1
        else:
            high = middle
    is_present = low < end and store.lists[low].edge_type == edge_type
    return store.lists[low].start, store.lists[low + 1 if is_present else low].start


@compile_subroutine
def find_edge(store: EdgeStore, start: int, stop: int, neighbour: int) -> int:
    """Return the index of the edge to `neighbour` in the adjacency list from `start` to `stop`, or -1."""
    while start < stop:
        middle = (start + stop) >> 1
        middle_neighbour = store.edges[middle].neighbour
        if middle_neighbour == neighbour:
            return middle
        if middle_neighbour < neighbour:
            start = middle + 1
        else:
            stop = middle
    return -1


@compile_subroutine
def count_edge(store: EdgeStore, entity: int, edge_type: int, neighbour: int) -> int:
    """Return 1 if the store contains the edge, else 0."""
    start, stop = find_adjacency_list(store, entity, edge_type)
    return int(find_edge(store, start, stop, neighbour) >= 0)


@compile_subroutine
def compute_stride(count: int, max_samples: int) -> int:
    """Return the smallest stride that samples at most `max_samples` of `count` items."""
    return max((count + max_samples - 1) // max_samples, 1)
