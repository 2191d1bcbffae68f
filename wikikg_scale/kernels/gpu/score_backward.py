"""Backpropagate the scores to the transformed vectors, for groups in which several queries share the candidates.

A program keeps a range of columns of a few queries in registers and loops over the candidates, or vice versa. Each
difference is therefore computed twice, but no reduction crosses threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.gpu.formulas import add_score_gradient, get_metric_block_count, load, store, zero_invalid
from wikikg_scale.kernels.gpu.group_loader import DYNAMIC_SIZES
from wikikg_scale.kernels.gpu.score_forward import uses_matmul
from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.interface import QueryGroups, Scores


@triton.jit
def _accumulate_over_others(
    total: tl.tuple, x: tl.tuple, is_valid: tl.tensor, columns: tl.tensor, weights: tl.tensor, stride: tl.tensor,
    others: tl.tuple, METRIC: tl.constexpr, MATMUL: tl.constexpr, DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Add to `total` the score gradients of `x` against the `others` whose id is in [low, high).

    The j-th of them has the weight `weights[j * stride]`.
    """
    vectors, ids, low, high, other_count = others
    if MATMUL:
        for begin in range(0, other_count, 16):
            j = begin + tl.arange(0, 16)
            other_id = tl.load(ids + j, j < other_count, other=-1)
            is_present = (j < other_count) & (other_id >= low) & (other_id < high)
            y = load(vectors + j[:, None].to(tl.int64) * DIM, columns, is_present[:, None], DIM, 1)
            weight = tl.load(weights + j[None, :].to(tl.int64) * stride, is_valid & is_present[None, :], other=0)
            total = (tl.dot(weight, y[0], total[0], input_precision="ieee"),)
    else:
        for j in tl.range(other_count, loop_unroll_factor=4):
            # Load unconditionally, so as not to wait for the id, and discard the values of absent rows.
            other_id = tl.load(ids + j)
            weight = tl.load(weights, is_valid)
            y = load(vectors, columns, True, DIM, len(x))
            is_present = (other_id >= low) & (other_id < high)
            total = add_score_gradient(total, x, zero_invalid(y, is_present), tl.where(is_present, weight, 0), METRIC)
            vectors += DIM
            weights += stride
    return total


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def _compute_metric_gradients(
    vectors: tl.tensor, out: tl.tensor, query_entity: tl.tensor, candidate_ids: tl.tensor,
    grad_positive: tl.tensor, grad_negative: tl.tensor,
    first_row: tl.tensor, row_count: tl.tensor, group_count: tl.tensor, query_count: tl.tensor,
    candidate_count: tl.tensor,
    METRIC: tl.constexpr, MATMUL: tl.constexpr, DIM: tl.constexpr, BLOCK_COUNT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    group = (tl.program_id(0) % group_count).to(tl.int64)
    tile = tl.program_id(0) // group_count
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row_offsets = tl.arange(0, ROWS)[:, None]
    first_query_slot, pair_count = group * query_count, group_count.to(tl.int64) * query_count
    first_candidate_slot, query_tile_count = 2 * pair_count + group * candidate_count, (query_count + ROWS - 1) // ROWS
    zero = (tl.full((ROWS, COLUMNS), 0, out.dtype.element_ty),) * BLOCK_COUNT
    if tile < query_tile_count:
        index = tile * ROWS + row_offsets
        slot = first_query_slot + index
        is_valid = tl.load(query_entity + slot, index < query_count, other=-1) >= 0
        x = load(vectors + slot * DIM, columns, is_valid, DIM, BLOCK_COUNT)
        y = load(vectors + (pair_count + slot) * DIM, columns, is_valid, DIM, BLOCK_COUNT)
        weight = tl.load(grad_positive + slot, is_valid, other=0)
        store(out + (pair_count + slot) * DIM, columns, is_valid, add_score_gradient(zero, y, x, weight, METRIC), DIM)
        total = add_score_gradient(zero, x, y, weight, METRIC)
        candidates = (
            vectors + first_candidate_slot * DIM,
            candidate_ids + group * candidate_count,
            first_row,
            first_row + row_count,
            candidate_count,
        )
        total = _accumulate_over_others(
            total, x, is_valid, columns, grad_negative + slot * candidate_count, 1, candidates, METRIC, MATMUL, DIM
        )
        store(out + slot * DIM, columns, is_valid, total, DIM)
    else:
        index = (tile - query_tile_count) * ROWS + row_offsets
        is_valid = index < candidate_count
        x = load(vectors + (first_candidate_slot + index) * DIM, columns, is_valid, DIM, BLOCK_COUNT)
        queries = vectors + first_query_slot * DIM, query_entity + first_query_slot, 0, 2**62, query_count
        total = _accumulate_over_others(
            zero, x, is_valid, columns, grad_negative + first_query_slot * candidate_count + index,
            candidate_count, queries, METRIC, MATMUL, DIM,
        )  # fmt: skip
        store(out + (first_candidate_slot + index) * DIM, columns, is_valid, total, DIM)


def compute_metric_gradients(form: Form, groups: QueryGroups, vectors: Tensor, gradient: Scores) -> Tensor:
    """Compute the gradient with respect to `vectors` [2GQ + GC, d]. Values at padding are undefined."""
    group_count, query_count, candidate_count = gradient.negative.shape
    embedding_dim = vectors.shape[1]
    block_count = get_metric_block_count(form.metric)
    matmul = uses_matmul(form, groups)
    out = torch.empty_like(vectors)
    tile = choose_tile(vectors, 32, 16, block_count, warps=2)
    tile_count = triton.cdiv(query_count, tile.rows) + triton.cdiv(candidate_count, tile.rows)
    _compute_metric_gradients[group_count * tile_count, triton.cdiv(embedding_dim // block_count, tile.columns)](
        vectors, out, groups.query_entity, groups.candidate_ids, *gradient,
        groups.first_row, len(groups.candidate_embeddings), group_count, query_count, candidate_count,
        METRIC=int(form.metric), MATMUL=matmul, DIM=embedding_dim, BLOCK_COUNT=block_count, **tile.options,
    )  # fmt: skip
    return out
