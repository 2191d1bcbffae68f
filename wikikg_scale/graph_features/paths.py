"""A size-bounded tree of the paths that start at one entity.

A path's *mass* is the probability that a random walk along the same edge types follows it: the reciprocal of the
product of its adjacency lists' sizes. Its *type* is a polynomial hash of its edge types. Both are also stored for the
reverse path.
"""

from typing import Any

import numpy as np

from wikikg_scale.graph_features.adjacency import EdgeStore, get_edge_range, prefetch_edges
from wikikg_scale.graph_features.hash_table import HashTable, clear_table, insert_entry
from wikikg_scale.kernels.jit import compile_subroutine, make_record_dtype

TYPE_HASH_BASE = 0x2545F4914F6CDD1D
OVERCOMMIT_FACTOR = 4
"""Most adjacency lists are short, so a list is expanded if its size is within this multiple of the quota per list."""
MIN_PREFETCHED_QUOTA = 0.25
"""A path needs a quota of 1 to be expanded. This limit is lower, because unused quotas pass to later paths."""

PATH_DTYPE = make_record_dtype(
    type=np.int64,
    reverse_type=np.int64,
    hash_scale=np.int64,  # TYPE_HASH_BASE ** hops
    key=np.int32,  # the entity at which the path ends
    next=np.int32,
    parent=np.int32,  # the index of the path without its last edge; -1 for the root, which has no edges
    edge_type=np.int32,  # of the last edge
    hops=np.int32,
    max_expanded_size=np.int32,  # the path's children cover exactly the adjacency lists of at most this size
    last_reverse_size=np.int32,  # the size of the last edge's reverse list
    mass=np.float32,
    reverse_mass=np.float32,
)


@compile_subroutine
def build_path_tree(store: EdgeStore, tree: np.ndarray, root: int, max_hops: int) -> int:
    """Fill `tree` breadth-first with simple paths from `root`, and return their number.

    The paths of each length divide the remaining capacity in proportion to their mass, so the cost is bounded at any
    node degree.
    """
    _initialise_root(tree[0], root)
    level_start, count = 0, 1
    for hops in range(1, max_hops + 1):
        level_stop = count
        capacity = len(tree) - count
        if hops < max_hops:
            capacity //= 2
        remaining_mass = 0.0
        for parent in range(level_start, level_stop):
            remaining_mass += tree[parent].mass
        for parent in range(level_start, level_stop):
            if capacity * tree[parent].mass >= MIN_PREFETCHED_QUOTA * remaining_mass:
                prefetch_edges(store, tree[parent].key)
        for parent in range(level_start, level_stop):
            quota = capacity * tree[parent].mass / max(remaining_mass, tree[parent].mass)
            remaining_mass -= tree[parent].mass
            if quota >= 1:
                new_count = _expand_path(store, tree, parent, count, quota)
                capacity -= new_count - count
                count = new_count
        level_start = level_stop
    return count


@compile_subroutine
def _initialise_root(path: Any, root: int) -> None:
    path.type = path.reverse_type = 0
    path.hash_scale = 1
    path.key = root
    path.parent = path.edge_type = -1
    path.hops = path.max_expanded_size = path.last_reverse_size = 0
    path.mass = path.reverse_mass = 1


@compile_subroutine
def _expand_path(store: EdgeStore, tree: np.ndarray, parent: int, count: int, quota: float) -> int:
    """Append about `quota` children of `tree[parent]` after the first `count` paths, and return the new count."""
    path = tree[parent]
    list_start, list_stop = store.list_offsets[path.key], store.list_offsets[path.key + 1]
    start, stop = get_edge_range(store, path.key)
    if stop - start <= quota:
        path.max_expanded_size = stop - start
    else:
        path.max_expanded_size = int(min(OVERCOMMIT_FACTOR * quota, len(tree) - count) / (list_stop - list_start))
    for list_index in range(list_start, list_stop if path.max_expanded_size else list_start):
        start = store.lists[list_index].start
        stop = store.lists[list_index + 1].start
        if stop - start > path.max_expanded_size:
            continue
        edge_type = store.lists[list_index].edge_type
        for edge_index in range(start, stop):
            edge = store.edges[edge_index]
            if is_on_path(tree, parent, edge.neighbour):
                continue
            child = tree[count]
            child.type = path.type * TYPE_HASH_BASE + edge_type + 1
            child.reverse_type = ((edge_type ^ 1) + 1) * path.hash_scale + path.reverse_type
            child.hash_scale = path.hash_scale * TYPE_HASH_BASE
            child.key = edge.neighbour
            child.parent = parent
            child.edge_type = edge_type
            child.hops = path.hops + 1
            child.max_expanded_size = 0
            child.last_reverse_size = edge.reverse_size
            child.mass = path.mass / (stop - start)
            child.reverse_mass = path.reverse_mass / edge.reverse_size
            count += 1
    return count


@compile_subroutine
def is_on_path(tree: np.ndarray, path_index: int, entity: int) -> bool:
    while path_index >= 0 and tree[path_index].key != entity:
        path_index = tree[path_index].parent
    return path_index >= 0


@compile_subroutine
def index_path_endpoints(tree: HashTable, count: int) -> None:
    """Index the first `count` paths by the entity at which they end, so that a lookup finds the shortest first."""
    clear_table(tree)
    for path_index in range(count - 1, -1, -1):
        insert_entry(tree, path_index)
