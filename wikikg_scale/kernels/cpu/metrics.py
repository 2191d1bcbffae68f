"""Micro-kernels that score a block of transformed queries against a block of transformed candidates in registers.

For the dot metric these implement three matrix products: the scores and their two gradients. They operate on tiles that
are already in cache, whereas BLAS would need the rows gathered into matrices first. Rows are in scratch memory,
`stride` elements apart and zero-padded to a multiple of LANES.
"""

from wikikg_scale.kernels.cpu.prefetching import issue_prefetches
from wikikg_scale.kernels.cpu.simd import (
    AVX512,
    LANES,
    Pointer,
    Vector,
    absolute,
    add_to,
    advance,
    approximate_rsqrt,
    blend_lanes,
    copysign,
    inline,
    load,
    multiply_add,
    negate,
    splat,
    store,
    store_sums,
    subroutine,
)
from wikikg_scale.kernels.form import SQRT_EPSILON, Metric

L1, MODULUS, DOT = (int(x) for x in Metric)
BLOCK_SIZE = 4
TILE_SIZE = 16
"""The number of candidates transformed at a time. They fit in the L1 cache along with one column of the queries."""


VectorPair = tuple[Vector, Vector]
VectorBlock = tuple[Vector, ...]


@inline
def _load_block(rows: Pointer, k: int, stride: int) -> VectorBlock:
    return (
        load(rows, k, LANES),
        load(rows, k + stride, LANES),
        load(rows, k + 2 * stride, LANES),
        load(rows, k + 3 * stride, LANES),
    )


@inline
def accumulate_score(metric: int, sums: Vector, q: Vector, c: Vector, minus_one: Vector) -> Vector:
    return multiply_add(absolute(q - c), minus_one, sums) if metric == L1 else multiply_add(q, c, sums)


@inline
def _accumulate_block(metric: int, s: VectorBlock, q: Vector, c: VectorBlock, minus_one: Vector) -> VectorBlock:
    return (
        accumulate_score(metric, s[0], q, c[0], minus_one),
        accumulate_score(metric, s[1], q, c[1], minus_one),
        accumulate_score(metric, s[2], q, c[2], minus_one),
        accumulate_score(metric, s[3], q, c[3], minus_one),
    )


@inline
def _score_blocks(
    metric: int,
    dim: int,
    stride: int,
    queries: Pointer,
    query_count: int,
    tile: Pointer,
    candidate_count: int,
    out: Pointer,
) -> None:
    # A -1 that is opaque to the compiler keeps L1's sum on the FMA units, as its differences occupy the adders.
    zero, minus_one = splat(tile, 0), splat(tile, -min(dim, 1))
    blocked_end = query_count - query_count % BLOCK_SIZE if AVX512 else 0
    for i in range(0, blocked_end, BLOCK_SIZE):
        for j in range(0, candidate_count, BLOCK_SIZE):
            s0 = s1 = s2 = s3 = (zero, zero, zero, zero)
            for k in range(0, dim, LANES):
                q, c = _load_block(queries, i * stride + k, stride), _load_block(tile, j * stride + k, stride)
                s0 = _accumulate_block(metric, s0, q[0], c, minus_one)
                s1 = _accumulate_block(metric, s1, q[1], c, minus_one)
                s2 = _accumulate_block(metric, s2, q[2], c, minus_one)
                s3 = _accumulate_block(metric, s3, q[3], c, minus_one)
            store_sums(advance(out, i * TILE_SIZE + j), s0)
            store_sums(advance(out, (i + 1) * TILE_SIZE + j), s1)
            store_sums(advance(out, (i + 2) * TILE_SIZE + j), s2)
            store_sums(advance(out, (i + 3) * TILE_SIZE + j), s3)
    for i in range(blocked_end, query_count):
        for j in range(0, candidate_count, BLOCK_SIZE):
            s = (zero, zero, zero, zero)
            for k in range(0, dim, LANES):
                q = load(queries, i * stride + k, LANES)
                c = _load_block(tile, j * stride + k, stride)
                s = _accumulate_block(metric, s, q, c, minus_one)
            store_sums(advance(out, i * TILE_SIZE + j), s)


@inline
def _compute_squared_modulus(real: Vector, imaginary: Vector) -> Vector:
    return multiply_add(real, real, multiply_add(imaginary, imaginary, SQRT_EPSILON))


@inline
def _subtract_modulus(sums: Vector, real: Vector, imaginary: Vector, lane_count: int) -> Vector:
    """Subtract twice the modulus from `sums`. One Newton step refines the approximate root to float32 accuracy."""
    square = _compute_squared_modulus(real, imaginary)
    inverse = approximate_rsqrt(square)
    modulus = square * inverse
    return blend_lanes(multiply_add(modulus, multiply_add(modulus, inverse, -3), sums), lane_count, sums)


@inline
def _score_moduli(
    half_dim: int, stride: int, queries: Pointer, query_count: int, tile: Pointer, candidate_count: int, out: Pointer
) -> None:
    for j in range(0, candidate_count, BLOCK_SIZE):
        for i in range(query_count):
            s0 = s1 = s2 = s3 = splat(tile, 0)
            for k in range(0, half_dim, LANES):
                a, b = load(queries, i * stride + k, LANES), load(queries, i * stride + half_dim + k, LANES)
                x = _load_block(tile, j * stride + k, stride)
                y = _load_block(tile, j * stride + half_dim + k, stride)
                n = half_dim - k
                s0, s1 = _subtract_modulus(s0, a - x[0], b - y[0], n), _subtract_modulus(s1, a - x[1], b - y[1], n)
                s2, s3 = _subtract_modulus(s2, a - x[2], b - y[2], n), _subtract_modulus(s3, a - x[3], b - y[3], n)
            store_sums(advance(out, i * TILE_SIZE + j), (s0 * 0.5, s1 * 0.5, s2 * 0.5, s3 * 0.5))


@subroutine
def score_tile(
    metric: int,
    dim: int,
    stride: int,
    queries: Pointer,
    query_count: int,
    tile: Pointer,
    candidate_count: int,
    out: Pointer,
) -> None:
    """Write the scores of the queries against the candidates in `tile` to `out` [query_count, TILE_SIZE].

    `candidate_count` is rounded up to a multiple of BLOCK_SIZE.
    """
    if metric == L1:
        _score_blocks(L1, dim, stride, queries, query_count, tile, candidate_count, out)
    elif metric == DOT:
        _score_blocks(DOT, dim, stride, queries, query_count, tile, candidate_count, out)
    else:
        _score_moduli(dim >> 1, stride, queries, query_count, tile, candidate_count, out)


@inline
def _accumulate_gradients(
    metric: int, grad_score: float, q: Vector, c: Vector, dq: Vector, dc: Vector
) -> tuple[Vector, Vector]:
    """Return `dq` and `dc` plus the gradients of one score with respect to the query `q` and the candidate `c`."""
    if metric == L1:
        sign = copysign(1, q - c)
        return multiply_add(negate(sign), grad_score, dq), multiply_add(sign, grad_score, dc)
    return dq + c * grad_score, dc + q * grad_score


@inline
def _score_blocks_backward(
    metric: int,
    dim: int,
    stride: int,
    queries: Pointer,
    query_count: int,
    tile: Pointer,
    candidate_count: int,
    grad_scores: Pointer,
    grad_offset: int,
    prefetch_queue: Pointer,
) -> None:
    for k in range(0, dim, LANES):
        for j in range(0, candidate_count, BLOCK_SIZE):
            c0, c1, c2, c3 = _load_block(tile, j * stride + k, stride)
            issue_prefetches(prefetch_queue, query_count)
            d0 = d1 = d2 = d3 = splat(tile, 0)
            for i in range(query_count):
                index = i * stride + k
                grad_row = advance(grad_scores, i * TILE_SIZE + j)
                q, dq = load(queries, index, LANES), load(queries, grad_offset + index, LANES)
                dq, d0 = _accumulate_gradients(metric, grad_row[0], q, c0, dq, d0)
                dq, d1 = _accumulate_gradients(metric, grad_row[1], q, c1, dq, d1)
                dq, d2 = _accumulate_gradients(metric, grad_row[2], q, c2, dq, d2)
                dq, d3 = _accumulate_gradients(metric, grad_row[3], q, c3, dq, d3)
                store(queries, grad_offset + index, LANES, dq)
            add_to(tile, grad_offset + j * stride + k, LANES, d0)
            add_to(tile, grad_offset + (j + 1) * stride + k, LANES, d1)
            add_to(tile, grad_offset + (j + 2) * stride + k, LANES, d2)
            add_to(tile, grad_offset + (j + 3) * stride + k, LANES, d3)


@inline
def _accumulate_modulus_gradients(
    grad_score: float, q: VectorPair, c: VectorPair, dq: VectorPair, dc: VectorPair
) -> tuple[VectorPair, VectorPair]:
    real, imaginary = q[0] - c[0], q[1] - c[1]
    scale = approximate_rsqrt(_compute_squared_modulus(real, imaginary)) * grad_score  # 14 bits suffice
    return (
        (multiply_add(negate(real), scale, dq[0]), multiply_add(negate(imaginary), scale, dq[1])),
        (multiply_add(real, scale, dc[0]), multiply_add(imaginary, scale, dc[1])),
    )


@inline
def _load_pair(rows: Pointer, k: int, half_dim: int) -> VectorPair:
    return load(rows, k, LANES), load(rows, k + half_dim, LANES)


@inline
def _add_pair(rows: Pointer, k: int, half_dim: int, lane_count: int, pair: VectorPair) -> None:
    """Add `pair` to both halves of a row. Adding zeros past the end of a half is faster than a masked store."""
    add_to(rows, k, LANES, blend_lanes(pair[0], lane_count, splat(rows, 0)))
    add_to(rows, k + half_dim, LANES, blend_lanes(pair[1], lane_count, splat(rows, 0)))


@inline
def _score_moduli_backward(
    half_dim: int,
    stride: int,
    queries: Pointer,
    query_count: int,
    tile: Pointer,
    candidate_count: int,
    grad_scores: Pointer,
    grad_offset: int,
    prefetch_queue: Pointer,
) -> None:
    zero = splat(tile, 0), splat(tile, 0)
    for k in range(0, half_dim, LANES):
        for j in range(0, candidate_count, BLOCK_SIZE):
            x, y = _load_block(tile, j * stride + k, stride), _load_block(tile, j * stride + half_dim + k, stride)
            issue_prefetches(prefetch_queue, query_count)
            d0 = d1 = d2 = d3 = zero
            for i in range(query_count):
                q = _load_pair(queries, i * stride + k, half_dim)
                grad_row = advance(grad_scores, i * TILE_SIZE + j)
                dq, d0 = _accumulate_modulus_gradients(grad_row[0], q, (x[0], y[0]), zero, d0)
                dq, d1 = _accumulate_modulus_gradients(grad_row[1], q, (x[1], y[1]), dq, d1)
                dq, d2 = _accumulate_modulus_gradients(grad_row[2], q, (x[2], y[2]), dq, d2)
                dq, d3 = _accumulate_modulus_gradients(grad_row[3], q, (x[3], y[3]), dq, d3)
                _add_pair(queries, grad_offset + i * stride + k, half_dim, half_dim - k, dq)
            _add_pair(tile, grad_offset + j * stride + k, half_dim, half_dim - k, d0)
            _add_pair(tile, grad_offset + (j + 1) * stride + k, half_dim, half_dim - k, d1)
            _add_pair(tile, grad_offset + (j + 2) * stride + k, half_dim, half_dim - k, d2)
            _add_pair(tile, grad_offset + (j + 3) * stride + k, half_dim, half_dim - k, d3)


@subroutine
def score_tile_backward(
    metric: int,
    dim: int,
    stride: int,
    queries: Pointer,
    query_count: int,
    tile: Pointer,
    candidate_count: int,
    grad_scores: Pointer,
    grad_offset: int,
    prefetch_queue: Pointer,
) -> None:
    """Accumulate the gradients of the queries and candidates, which are stored `grad_offset` elements after them.

    `grad_scores` is [query_count, TILE_SIZE], and must be zero from `candidate_count` to the end of its block.
    """
    if metric == L1:
        _score_blocks_backward(
            L1, dim, stride, queries, query_count, tile, candidate_count, grad_scores, grad_offset, prefetch_queue
        )
    elif metric == DOT:
        _score_blocks_backward(
            DOT, dim, stride, queries, query_count, tile, candidate_count, grad_scores, grad_offset, prefetch_queue
        )
    else:
        _score_moduli_backward(
            dim >> 1, stride, queries, query_count, tile, candidate_count, grad_scores, grad_offset, prefetch_queue
        )
