"""Backpropagate through the operators to the entity embeddings and the relation operands.

Each program handles a range of columns of one group. With one query per group it also computes the metric's gradient,
so that each embedding is read once. With more, it reads that gradient from the output of `compute_metric_gradients`.
"""

import triton
import triton.language as tl

from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.gpu.formulas import (
    DOT,
    IDENTITY,
    add,
    add_score_gradient,
    conjugate,
    dot,
    get_form_block_count,
    load,
    multiply,
    scale,
    store,
    sum_tile_rows,
    zero_invalid,
)
from wikikg_scale.kernels.gpu.group_loader import (
    DYNAMIC_SIZES,
    flatten_groups,
    get_form_constants,
    load_entities,
    locate_candidates,
    transform_embeddings,
)
from wikikg_scale.kernels.gpu.score_backward import compute_metric_gradients
from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.interface import Gradients, Operands, QueryGroups, Scores


@triton.jit
def _backpropagate_operator(
    dy: tl.tuple, x: tl.tuple, factor: tl.tensor, w: tl.tuple, dw: tl.tuple, OPERATOR: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For y = x w with x = factor * row, return the gradient of the row, and `dw` plus the gradient of `w`."""
    dx = multiply(dy, conjugate(w, OPERATOR), OPERATOR)
    if NORMALISE:
        dx = scale(add(dx, scale(x, -dot(x, dx))), factor)
    if OPERATOR != IDENTITY:
        dw = add(dw, multiply(conjugate(x, OPERATOR), dy, OPERATOR))
    return dx, dw


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def _backpropagate_group(
    query_operand: tl.tensor, offset: tl.tensor, candidate_operand: tl.tensor, pair_embeddings: tl.tensor,
    query_entity: tl.tensor, target: tl.tensor, candidate_embeddings: tl.tensor, candidate_ids: tl.tensor,
    first_row: tl.tensor, row_count: tl.tensor, group_count: tl.tensor, query_count: tl.tensor,
    candidate_count: tl.tensor, grad_positive: tl.tensor, grad_negative: tl.tensor, grad_vectors: tl.tensor,
    grad_query_operand: tl.tensor, grad_offset: tl.tensor, grad_candidate_operand: tl.tensor, grad_slots: tl.tensor,
    QUERY_OPERATOR: tl.constexpr, CANDIDATE_OPERATOR: tl.constexpr, NORMALISE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_COUNT: tl.constexpr, METRIC: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row_offsets = tl.arange(0, ROWS)[:, None]
    first_query_slot, operand_start = group * query_count, group * DIM
    candidate_args = (
        pair_embeddings, target, candidate_embeddings, candidate_ids, first_row, row_count,
        group_count * query_count, candidate_count,
    )  # fmt: skip
    zero = (tl.full((ROWS, COLUMNS), 0, grad_slots.dtype.element_ty),) * BLOCK_COUNT
    if grad_vectors is None:
        query_row = tl.load(query_entity + group + tl.arange(0, 1)[:, None])
        query, _ = load_entities(
            pair_embeddings + query_row * DIM, columns, query_row >= 0, NORMALISE, DIM, BLOCK_COUNT
        )
        query = multiply(query, load(query_operand + operand_start, columns, True, DIM, BLOCK_COUNT), QUERY_OPERATOR)
        query = add(query, load(offset + operand_start, columns, True, DIM, BLOCK_COUNT))

    w = load(candidate_operand + operand_start, columns, True, DIM, BLOCK_COUNT)
    dw = zero
    dquery = zero
    for begin in range(0, query_count + candidate_count, ROWS):
        index = begin + row_offsets
        starts, is_valid, slot = locate_candidates(candidate_args, group, first_query_slot, query_count, index, DIM)
        x, factor = load_entities(starts, columns, is_valid, NORMALISE, DIM, BLOCK_COUNT)
        if grad_vectors is None:
            weights = tl.where(
                index == 0, grad_positive + group + index, grad_negative + group * candidate_count + (index - 1)
            )
            weight = tl.load(weights, is_valid & (query_row >= 0), other=0)
            y = multiply(x, w, CANDIDATE_OPERATOR)
            dy = add_score_gradient(zero, y, query, weight, METRIC)
            dquery = (
                add_score_gradient(dquery, query, y, weight, METRIC) if METRIC == DOT else add(dquery, scale(dy, -1.0))
            )
        else:
            dy = load(grad_vectors + slot * DIM, columns, is_valid, DIM, BLOCK_COUNT)
        dx, dw = _backpropagate_operator(dy, x, factor, w, dw, CANDIDATE_OPERATOR, NORMALISE)
        store(grad_slots + slot * DIM, columns, is_valid, dx, DIM)
    store(grad_candidate_operand + operand_start, columns, True, sum_tile_rows(dw), DIM)

    w = load(query_operand + operand_start, columns, True, DIM, BLOCK_COUNT)
    dw = zero
    doffset = zero
    for begin in range(0, query_count, ROWS):
        slot = first_query_slot + begin + row_offsets
        row = tl.load(query_entity + slot, begin + row_offsets < query_count, other=-1)
        x, factor = load_entities(pair_embeddings + row * DIM, columns, row >= 0, NORMALISE, DIM, BLOCK_COUNT)
        if grad_vectors is None:
            dy = zero_invalid(sum_tile_rows(dquery), row >= 0)
        else:
            dy = load(grad_vectors + slot * DIM, columns, row >= 0, DIM, BLOCK_COUNT)
        dx, dw = _backpropagate_operator(dy, x, factor, w, dw, QUERY_OPERATOR, NORMALISE)
        doffset = add(doffset, dy)
        store(grad_slots + slot * DIM, columns, row >= 0, dx, DIM)
    store(grad_query_operand + operand_start, columns, True, sum_tile_rows(dw), DIM)
    store(grad_offset + operand_start, columns, True, sum_tile_rows(doffset), DIM)


def compute_scores_backward(form: Form, groups: QueryGroups, gradient: Scores, extra_row_count: int = 0) -> Gradients:
    group_count, query_count, candidate_count = gradient.negative.shape
    embedding_dim = groups.candidate_embeddings.shape[1]
    if query_count == 1:
        grad_slots = groups.candidate_embeddings.new_empty(
            group_count * (2 + candidate_count) + extra_row_count, embedding_dim
        )
        grad_vectors = None
    else:
        # The transformed vectors are overwritten by their gradients below.
        grad_slots = transform_embeddings(form, groups, include_candidates=True, extra_row_count=extra_row_count)
        grad_vectors = compute_metric_gradients(form, groups, grad_slots, gradient)
    # Narrow column chunks let a few groups fill the device. Normalisation needs the whole row.
    block_count = get_form_block_count(form)
    chunk_size = embedding_dim if form.unit_rows else min(embedding_dim, 256 if query_count == 1 else 64)
    tile = choose_tile(grad_slots, chunk_size // block_count, 8 if query_count == 1 else 16, block_count, warps=4)
    grad_operands = Operands(*(grad_slots.new_empty(group_count, embedding_dim) for _ in Operands._fields))
    _backpropagate_group[group_count, triton.cdiv(embedding_dim // block_count, tile.columns)](
        *flatten_groups(groups), *gradient, grad_vectors, *grad_operands, grad_slots,
        **get_form_constants(form, groups), METRIC=int(form.metric), **tile.options,
    )  # fmt: skip
    return Gradients(grad_operands, grad_slots)
