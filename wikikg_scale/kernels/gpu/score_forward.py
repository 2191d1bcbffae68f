"""Score tiles of queries against tiles of candidates, which are gathered and transformed in registers.

A tile of queries is scored against its own targets followed by the candidates. The positive scores are the diagonal of
the leading columns, so they round exactly as the negative scores do.
"""

import torch
import triton
import triton.language as tl

from wikikg_scale.kernels.form import Form, Metric
from wikikg_scale.kernels.gpu.formulas import accumulate_score, dot, get_form_block_count, load, multiply, rsqrt, scale
from wikikg_scale.kernels.gpu.group_loader import (
    DYNAMIC_SIZES,
    flatten_groups,
    get_form_constants,
    locate_candidates,
    transform_embeddings,
)
from wikikg_scale.kernels.gpu.tiles import Tile, choose_tile
from wikikg_scale.kernels.interface import QueryGroups, Scores


@triton.jit
def _compute_inverse_norms(
    starts: tl.tensor, column_offsets: tl.tensor, is_valid: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    square = tl.full(starts.shape, 0, starts.dtype.element_ty)
    for begin in range(0, DIM, COLUMNS):
        x = load(starts, begin + column_offsets, is_valid, DIM, 1)
        square += dot(x, x)
    return rsqrt(square)


@triton.jit
def _score_tile(
    queries: tl.tensor, has_query: tl.tensor, starts: tl.tensor, is_valid: tl.tensor, operand: tl.tensor,
    CANDIDATE_OPERATOR: tl.constexpr, METRIC: tl.constexpr, NORMALISE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_COUNT: tl.constexpr, COLUMNS: tl.constexpr, MATMUL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute the scores [queries, candidates] of the rows at the pointers `queries` and `starts`.

    Without MATMUL, each column of a chunk has its own accumulator, so that threads exchange sums only once, at the end.
    """
    if MATMUL:
        column_offsets = tl.arange(0, COLUMNS)[None, :]
        total = tl.full((queries.shape[0], starts.shape[0]), 0, operand.dtype.element_ty)
        queries, has_query, starts, is_valid = queries[:, None], has_query[:, None], starts[:, None], is_valid[:, None]
    else:
        column_offsets = tl.arange(0, COLUMNS)[None, None, :]
        total = tl.full((queries.shape[0], starts.shape[0], COLUMNS), 0, operand.dtype.element_ty)
        queries, has_query = queries[:, None, None], has_query[:, None, None]
        starts, is_valid = starts[None, :, None], is_valid[None, :, None]
    if NORMALISE:
        factor = _compute_inverse_norms(starts, column_offsets, is_valid, DIM, COLUMNS)
    for begin in range(0, DIM // BLOCK_COUNT, COLUMNS):
        columns = begin + column_offsets
        y = load(starts, columns, is_valid, DIM, BLOCK_COUNT)
        if NORMALISE:
            y = scale(y, factor)
        y = multiply(y, load(operand, columns, True, DIM, BLOCK_COUNT), CANDIDATE_OPERATOR)
        x = load(queries, columns, has_query, DIM, BLOCK_COUNT)
        if MATMUL:
            for i in tl.static_range(BLOCK_COUNT):
                total = tl.dot(x[i], tl.trans(y[i]), total, input_precision="ieee")
        else:
            total = accumulate_score(total, y, x, columns < DIM // BLOCK_COUNT, METRIC)
    return total if MATMUL else tl.sum(total, 2)


@triton.jit(do_not_specialize=[*DYNAMIC_SIZES, "tile_count"])
def _compute_scores(
    query_operand: tl.tensor, offset: tl.tensor, candidate_operand: tl.tensor, pair_embeddings: tl.tensor,
    query_entity: tl.tensor, target: tl.tensor, candidate_embeddings: tl.tensor, candidate_ids: tl.tensor,
    first_row: tl.tensor, row_count: tl.tensor, group_count: tl.tensor, query_count: tl.tensor,
    candidate_count: tl.tensor, queries: tl.tensor, positive: tl.tensor, negative: tl.tensor, tile_count: tl.tensor,
    QUERY_OPERATOR: tl.constexpr, CANDIDATE_OPERATOR: tl.constexpr, NORMALISE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_COUNT: tl.constexpr, METRIC: tl.constexpr, QUERY_TILE_SIZE: tl.constexpr, MATMUL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    # Adjacent programs read the same candidates, so those are loaded from memory only once.
    query_tile_count = (query_count + QUERY_TILE_SIZE - 1) // QUERY_TILE_SIZE
    first_query = tl.program_id(0) % query_tile_count * QUERY_TILE_SIZE
    tile_index = tl.program_id(0) // query_tile_count
    group = (tile_index // tile_count).to(tl.int64)
    index = tile_index % tile_count * ROWS + tl.arange(0, ROWS)
    first_query_slot = group * query_count + first_query
    target_count = tl.minimum(query_count - first_query, QUERY_TILE_SIZE)
    candidate_args = (
        pair_embeddings, target, candidate_embeddings, candidate_ids, first_row, row_count,
        group_count * query_count, candidate_count,
    )  # fmt: skip
    starts, is_valid, _ = locate_candidates(candidate_args, group, first_query_slot, target_count, index, DIM)
    query_offset = tl.arange(0, QUERY_TILE_SIZE)
    has_query = tl.load(query_entity + first_query_slot + query_offset, query_offset < target_count, other=-1) >= 0
    scores = _score_tile(
        queries + (first_query_slot + query_offset) * DIM, query_offset < target_count, starts, is_valid,
        candidate_operand + group * DIM, CANDIDATE_OPERATOR, METRIC, NORMALISE, DIM, BLOCK_COUNT, COLUMNS, MATMUL,
    )  # fmt: skip
    scores = tl.where(has_query[:, None] & is_valid[None, :], scores, 0)
    query_offset = query_offset[:, None]
    index = index[None, :]
    is_target = index < target_count
    out = tl.where(
        is_target,
        positive + first_query_slot + index,
        negative + (first_query_slot + query_offset) * candidate_count + (index - target_count),
    )
    tl.store(
        out,
        scores,
        (query_offset < target_count)
        & tl.where(is_target, index == query_offset, index - target_count < candidate_count),
    )


def uses_matmul(form: Form, groups: QueryGroups) -> bool:
    """Return whether to use `tl.dot`, which needs at least 16 rows.

    In IEEE precision it computes each score as one chain of multiply-adds, which preserves ties.
    """
    return (
        form.metric == Metric.DOT
        and groups.query_entity.shape[1] >= 16
        and groups.candidate_embeddings.dtype == torch.float32
    )


def _choose_tiling(form: Form, groups: QueryGroups) -> tuple[int, Tile]:
    """Return the number of queries per program, and the tile of candidates."""
    query_count = groups.query_entity.shape[1]
    block_count = get_form_block_count(form)
    if uses_matmul(form, groups):
        return min(triton.next_power_of_2(query_count), 64), Tile(64, 16, 4)
    if query_count == 1:  # memory-bound: read long contiguous parts of each row
        return 1, choose_tile(
            groups.candidate_embeddings,
            min(groups.candidate_embeddings.shape[1], 256) // block_count,
            32,
            block_count,
            warps=4,
        )
    # Compute-bound: each thread scores several queries against several candidates, to reuse its loads.
    return min(triton.next_power_of_2(query_count), 8), Tile(128 // groups.candidate_embeddings.element_size(), 8, 1)


def compute_scores(form: Form, groups: QueryGroups) -> Scores:
    group_count, query_count = groups.query_entity.shape
    candidate_count = groups.candidate_ids.shape[1]
    allocate = groups.candidate_embeddings.new_empty
    scores = Scores(allocate(group_count, query_count), allocate(group_count, query_count, candidate_count))
    query_tile_size, tile = _choose_tiling(form, groups)
    tile_count = triton.cdiv(min(query_tile_size, query_count) + candidate_count, tile.rows)
    _compute_scores[(group_count * tile_count * triton.cdiv(query_count, query_tile_size),)](
        *flatten_groups(groups), transform_embeddings(form, groups, include_candidates=False), *scores, tile_count,
        **get_form_constants(form, groups),
        METRIC=int(form.metric), QUERY_TILE_SIZE=query_tile_size, MATMUL=uses_matmul(form, groups), **tile.options,
        enable_fp_fusion=False,  # otherwise the compiler may fuse differently in different rows of a tile
    )  # fmt: skip
    return scores
