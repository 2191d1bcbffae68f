"""Select each entity's k similar reserved entities, for each value of `attention.similar_by`.

A reserved entity is identified by its row in the table. `reserved_row` [entities] holds that row, or -1. The graph is
in CSR form: the neighbours of entity e are `neighbours[offsets[e] : offsets[e + 1]]`.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import njit, prange
from scipy.sparse import csr_array

from wikikg_scale.kernels.jit import compile_cached
from wikikg_scale.kernels.topk import push_heap, sort_heap

ENTITY_CHUNK_SIZE = 1024
"""The number of entities in each parallel task, which share its scratch buffers."""
WALK_LENGTH = 4
WALK_CONTINUE_PROBABILITY = 0.5
MAX_WALK_NEIGHBOURS = 256
"""A walk visits an evenly spaced subset of the neighbours of an entity that has more than this."""
MIN_LOG_WEIGHT = -12.0
"""The lower bound on a log walk weight, and the value for a reserved entity that no walk reaches."""


_compile_parallel = partial(compile_cached, parallel=True)


@_compile_parallel
def _find_topk_products(indptr: Any, indices: Any, data: Any, dense: Any, top_ids: Any, top_values: Any) -> None:
    """Fill `top_ids` and `top_values` [rows, k] with the top k of each row of a CSR matrix times `dense`."""
    for chunk in prange(-(-len(top_ids) // ENTITY_CHUNK_SIZE)):
        products = np.empty(dense.shape[1], np.float32)
        for row in range(chunk * ENTITY_CHUNK_SIZE, min((chunk + 1) * ENTITY_CHUNK_SIZE, len(top_ids))):
            products[:] = 0
            for entry in range(indptr[row], indptr[row + 1]):
                weight = data[entry]
                dense_row = dense[indices[entry]]
                for j in range(len(products)):
                    products[j] += weight * dense_row[j]
            row_ids, row_values = top_ids[row], top_values[row]
            for j in range(len(products)):
                if products[j] > row_values[0]:
                    push_heap(row_values, row_ids, products[j], j)
            sort_heap(row_values, row_ids)


def _normalise_rows(counts: csr_array) -> csr_array:
    norms = np.sqrt(counts.power(2).sum(1))
    return csr_array(
        (counts.data / np.repeat(norms, np.diff(counts.indptr)), counts.indices, counts.indptr), counts.shape
    )


def select_by_cosine(counts: csr_array, reserved_counts: csr_array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the k rows of `reserved_counts` with the highest cosine similarity to each row of `counts`.

    Returns:
        Their indices and their similarities, [rows, k] each, in descending order of similarity.
    """
    top_ids = np.zeros((counts.shape[0], k), np.int32)
    top_values = np.full((counts.shape[0], k), -1, np.float32)
    counts = _normalise_rows(counts)
    dense = np.ascontiguousarray(_normalise_rows(reserved_counts).T.toarray())
    indptr, indices = counts.indptr.astype(np.int64), counts.indices.astype(np.int32)
    _find_topk_products(indptr, indices, counts.data, dense, top_ids, top_values)
    return top_ids, top_values


@njit(cache=True)
def _accumulate_walks(neighbours: Any, reserved_row: Any, ids: Any, weights: Any, sums: Any, reached_rows: Any) -> int:
    """Add to `sums` [reserved] the walk weight that reaches each reserved row through one entity's `neighbours`.

    Writes the distinct rows to `reached_rows`, and returns their count.
    """
    count = 0
    for neighbour in neighbours:
        for j in range(-1, ids.shape[1]):  # j = -1 is the neighbour itself
            row, weight = (
                (reserved_row[neighbour], 1.0)
                if j < 0
                else (ids[neighbour, j], WALK_CONTINUE_PROBABILITY * weights[neighbour, j])
            )
            if row >= 0:
                reached_rows[count] = row
                count += sums[row] == 0
                sums[row] += weight / len(neighbours)
    return count


@_compile_parallel
def _extend_walks(offsets: Any, neighbours: Any, reserved_row: Any, reserved_count: int, ids: Any, weights: Any) -> Any:
    """Extend the walks by one hop. `ids` and `weights` [entities, k] are the top k so far; returns the new top k."""
    new_ids: Any = np.full(ids.shape, -1, np.int32)
    new_weights: Any = np.zeros(ids.shape, np.float32)
    for chunk in prange(-(-len(ids) // ENTITY_CHUNK_SIZE)):
        sums = np.zeros(reserved_count)
        reached_rows = np.empty(reserved_count + 1, np.int32)
        for entity in range(chunk * ENTITY_CHUNK_SIZE, min((chunk + 1) * ENTITY_CHUNK_SIZE, len(ids))):
            stride = 1 + (offsets[entity + 1] - offsets[entity]) // MAX_WALK_NEIGHBOURS
            visited = neighbours[offsets[entity] : offsets[entity + 1] : stride]
            top_ids, top_weights = new_ids[entity], new_weights[entity]
            for index in range(_accumulate_walks(visited, reserved_row, ids, weights, sums, reached_rows)):
                row = reached_rows[index]
                weight: Any = np.float32(sums[row])
                # Equal float32 weights rank in the order reached, except that a sum which was rounded down outranks all
                # earlier ones. Stored runs were trained on features with this order, so it must not change.
                if weight >= top_weights[0]:
                    push_heap(top_weights, top_ids, weight, -index if sums[row] > weight else index)
                sums[row] = 0
            sort_heap(top_weights, top_ids)
            for j in range(len(top_ids)):
                if top_weights[j]:
                    top_ids[j] = reached_rows[abs(top_ids[j])]
    return new_ids, new_weights


def select_by_random_walk(
    offsets: np.ndarray, neighbours: np.ndarray, reserved_row: np.ndarray, fallback_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the k reserved rows that short random walks from each entity visit most often.

    Each hop keeps only the top k, so the cost is linear in the number of edges. If the walks reach fewer than k rows,
    the remainder comes from `fallback_rows` [entities, k].

    Returns:
        The rows and the logs of their walk weights, [entities, k] each.
    """
    ids = np.full(fallback_rows.shape, -1, np.int32)
    weights = np.zeros(fallback_rows.shape, np.float32)
    for _ in range(WALK_LENGTH):
        ids, weights = _extend_walks(offsets, neighbours, reserved_row, int(reserved_row.max()) + 1, ids, weights)
    fallback_index = np.arange(fallback_rows.shape[1]) - (ids >= 0).sum(1, keepdims=True)
    ids = np.where(ids >= 0, ids, np.take_along_axis(fallback_rows, np.maximum(fallback_index, 0), 1))
    return ids, np.log(np.maximum(weights, np.float32(np.exp(MIN_LOG_WEIGHT))))


@_compile_parallel
def select_neighbours(offsets: Any, neighbours: Any, edge_types: Any, reserved_row: Any, k: int) -> Any:
    """Find each entity's reserved neighbours. Of more than k, keep those of lowest degree, as the most informative.

    Returns:
        Their rows, padded with -1, and the types of the edges that lead to them, [entities, k] each.
    """
    rows: Any = np.full((len(reserved_row), k), -1, np.int32)
    selected_types: Any = np.zeros(rows.shape, np.int32)
    for chunk in prange(-(-len(rows) // ENTITY_CHUNK_SIZE)):
        top_edges, inverse_degrees = np.empty(k, np.int64), np.empty(k)
        for entity in range(chunk * ENTITY_CHUNK_SIZE, min((chunk + 1) * ENTITY_CHUNK_SIZE, len(rows))):
            top_edges[:], inverse_degrees[:] = -1, 0
            for edge in range(offsets[entity], offsets[entity + 1]):
                neighbour = neighbours[edge]
                if reserved_row[neighbour] >= 0:
                    push_heap(inverse_degrees, top_edges, 1 / (offsets[neighbour + 1] - offsets[neighbour]), edge)
            sort_heap(inverse_degrees, top_edges)
            for j in range(k):
                if inverse_degrees[j]:
                    rows[entity, j] = reserved_row[neighbours[top_edges[j]]]
                    selected_types[entity, j] = edge_types[top_edges[j]]
    return rows, selected_types
