"""A top-k scan of an embedding table for many queries of any relations, with one candidate per SIMD lane.

A tile of candidates is read from memory and transposed once. While it stays in the L1 cache, every relation's operator
is applied to it and every query is scored against it. No vector is partly filled, no score needs a horizontal sum, and
no score matrix is stored.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from wikikg_scale.kernels.cpu.metrics import DOT, L1, accumulate_score
from wikikg_scale.kernels.cpu.operators import COMPLEX, DIAGONAL, IDENTITY, multiply_complex, multiply_quaternions
from wikikg_scale.kernels.cpu.ranking import find_lower_bound
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    advance,
    get_pointer,
    inline,
    kernel,
    load,
    reduce_max,
    reduce_sum,
    splat,
    sqrt,
    store,
)
from wikikg_scale.kernels.form import SQRT_EPSILON
from wikikg_scale.kernels.jit import compile_subroutine
from wikikg_scale.kernels.topk import push_heap


class QueryBatch(NamedTuple):
    """Queries in groups that share a directed relation, with the candidates that each must not return."""

    operator: int  # applied to the candidates
    metric: int
    normalise_rows: bool
    group_offsets: Any  # [groups + 1], into `queries`
    operands: Any  # [groups, d], of `operator`
    queries: Any  # [queries, d], already transformed
    filtered_ids: Any  # query q excludes the sorted ids `filtered_ids[filter_begin[q] : filter_end[q]]`
    filter_begin: Any
    filter_end: Any


def get_scratch_shape(embedding_dim: int) -> tuple[int, int]:
    """Return the shape of one thread's scratch memory: a tile, the transformed tile, and one vector of scores."""
    return 2 * embedding_dim + 1, LANES


@kernel
def scan_topk(
    batch: QueryBatch, rows: Any, row_indices: Any, candidate_ids: Any, scratch: Any, heap_scores: Any, heap_ids: Any
) -> float:
    """Score `rows[row_indices]` for every query. Each thread pushes its shard of the candidates onto its own heaps.

    Args:
        rows: [n, d], a block of the embedding table.
        candidate_ids: The ascending entity id of each of `row_indices`.
        scratch: [threads, *get_scratch_shape(d)], zero-initialised.
        heap_scores, heap_ids: [threads, queries, k], updated in place.

    Returns:
        The sum of all scores, with which the caller detects a non-finite score.
    """
    sums = np.zeros(len(scratch))
    # A parallel loop cannot capture a named tuple of arrays, so each thread rebuilds it.
    operator, metric, normalise_rows, group_offsets, operands, queries, filtered_ids, begin, end = batch
    for thread in prange(len(scratch)):
        local = QueryBatch(operator, metric, normalise_rows, group_offsets, operands, queries, filtered_ids, begin, end)
        start = len(row_indices) * np.int64(thread) // len(scratch)
        stop = len(row_indices) * (np.int64(thread) + 1) // len(scratch)
        sums[thread] = _scan_shard(
            local,
            rows,
            row_indices[start:stop],
            candidate_ids[start:stop],
            get_pointer(scratch[thread]),
            heap_scores[thread],
            heap_ids[thread],
        )
    return sums.sum()


@compile_subroutine
def _scan_shard(
    batch: QueryBatch, rows: Any, row_indices: Any, candidate_ids: Any, tile: Pointer, heap_scores: Any, heap_ids: Any
) -> float:
    dim = rows.shape[1]
    transformed = tile if batch.operator == IDENTITY else advance(tile, dim * LANES)
    lane_scores = advance(tile, 2 * dim * LANES)
    operands, queries, heap_roots = get_pointer(batch.operands), get_pointer(batch.queries), get_pointer(heap_scores)
    sums = splat(tile, 0)
    for start in range(0, len(row_indices), LANES):
        lane_count = min(LANES, len(row_indices) - start)
        _transpose_rows(
            get_pointer(rows), advance(get_pointer(row_indices), start), lane_count, dim, batch.normalise_rows, tile
        )
        for group in range(len(batch.operands)):
            _apply_operator(batch.operator, dim, tile, advance(operands, group * dim), transformed)
            for query in range(batch.group_offsets[group], batch.group_offsets[group + 1]):
                scores = _score_tile(batch.metric, dim, advance(queries, query * dim), transformed)
                sums = sums + scores
                if reduce_max(scores) > heap_roots[query * heap_scores.shape[1]]:
                    store(lane_scores, 0, LANES, scores)
                    filtered_ids = batch.filtered_ids[batch.filter_begin[query] : batch.filter_end[query]]
                    lane_ids = candidate_ids[start : start + lane_count]
                    _push_lanes(lane_scores, lane_ids, filtered_ids, heap_scores[query], heap_ids[query])
    return reduce_sum(sums)


@compile_subroutine
def _transpose_rows(
    rows: Pointer, row_indices: Pointer, lane_count: int, dim: int, normalise_rows: bool, tile: Pointer
) -> None:
    for lane in range(lane_count):
        row = advance(rows, row_indices[lane] * dim)
        for i in range(dim):
            tile[i * LANES + lane] = row[i]
    if normalise_rows:
        squares = splat(tile, SQRT_EPSILON)
        for i in range(dim):
            squares = squares + _load_column(tile, i) * _load_column(tile, i)
        scale = 1 / sqrt(squares)
        for i in range(dim):
            store(tile, i * LANES, LANES, _load_column(tile, i) * scale)


@inline
def _load_column(tile: Pointer, i: int) -> Vector:
    """Load component `i` of every candidate in the tile."""
    return load(tile, i * LANES, LANES)


@inline
def _store_components(out: Pointer, i: int, stride: int, components: tuple[Vector, ...]) -> None:
    for part in range(len(components)):
        store(out, (i + part * stride) * LANES, LANES, components[part])


@compile_subroutine
def _apply_operator(operator: int, dim: int, tile: Pointer, w: Pointer, out: Pointer) -> None:
    """Multiply every candidate in `tile` by the operand `w` [dim]. The identity operator writes nothing."""
    if operator == DIAGONAL:
        for i in range(dim):
            store(out, i * LANES, LANES, _load_column(tile, i) * w[i])
    elif operator == COMPLEX:
        n = dim >> 1
        for i in range(n):
            z = _load_column(tile, i), _load_column(tile, i + n)
            _store_components(out, i, n, multiply_complex(z, (w[i], w[i + n])))
    elif operator != IDENTITY:
        n = dim >> 2
        for i in range(n):
            x = (
                _load_column(tile, i),
                _load_column(tile, i + n),
                _load_column(tile, i + 2 * n),
                _load_column(tile, i + 3 * n),
            )
            _store_components(out, i, n, multiply_quaternions(x, (w[i], w[i + n], w[i + 2 * n], w[i + 3 * n])))


@inline
def _sum_terms(metric: int, dim: int, query: Pointer, tile: Pointer) -> Vector:
    """Sum the L1 or dot-product terms in four independent accumulators, which hides the latency of an addition."""
    a = b = c = d = splat(tile, 0)
    minus_one = splat(tile, -min(dim, 1))
    for step in range(dim >> 2):
        i = 4 * step
        a = accumulate_score(metric, a, query[i], _load_column(tile, i), minus_one)
        b = accumulate_score(metric, b, query[i + 1], _load_column(tile, i + 1), minus_one)
        c = accumulate_score(metric, c, query[i + 2], _load_column(tile, i + 2), minus_one)
        d = accumulate_score(metric, d, query[i + 3], _load_column(tile, i + 3), minus_one)
    for i in range(dim & -4, dim):
        a = accumulate_score(metric, a, query[i], _load_column(tile, i), minus_one)
    return (a + b) + (c + d)


@inline
def _score_tile(metric: int, dim: int, query: Pointer, tile: Pointer) -> Vector:
    if metric == L1:
        return _sum_terms(L1, dim, query, tile)
    if metric == DOT:
        return _sum_terms(DOT, dim, query, tile)
    sums = splat(tile, 0)
    half = dim >> 1
    for i in range(half):
        real, imaginary = _load_column(tile, i) - query[i], _load_column(tile, i + half) - query[i + half]
        sums = sums - sqrt(real * real + imaginary * imaginary)
    return sums


@compile_subroutine
def _push_lanes(lane_scores: Pointer, candidate_ids: Any, filtered_ids: Any, heap_scores: Any, heap_ids: Any) -> None:
    for lane, candidate in enumerate(candidate_ids):
        # Candidates arrive in ascending id order, so one that ties with the heap's root loses the tie.
        if lane_scores[lane] > heap_scores[0]:
            index = find_lower_bound(filtered_ids, 0, len(filtered_ids), candidate)
            if index == len(filtered_ids) or filtered_ids[index] != candidate:
                push_heap(heap_scores, heap_ids, lane_scores[lane], candidate)
