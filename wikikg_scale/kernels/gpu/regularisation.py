"""L2 and N3 regularisation with its gradient, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.gpu.formulas import add, load, scale, store
from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.interface import Gradients, NormRegulariser, QueryGroups


@triton.jit
def _penalise_embeddings(
    embeddings: tl.tensor, gradient: tl.tensor, is_valid: tl.tensor, weight: tl.tensor, l2: tl.tensor, n3: tl.tensor,
    DIM: tl.constexpr, BLOCK_COUNT: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the penalties [rows, 1] of the rows at `embeddings`. Add `weight` times their gradients to `gradient`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    x = load(embeddings, columns, is_valid, DIM, BLOCK_COUNT)
    square = x[0] * x[0]
    for i in tl.static_range(1, BLOCK_COUNT):
        square += x[i] * x[i]
    n3_factor = n3 * tl.sqrt(square)
    old_gradient = load(gradient, columns, is_valid, DIM, BLOCK_COUNT)
    tl.debug_barrier()  # several warps may hold a copy of the same row, and all must load it before any stores
    store(gradient, columns, is_valid, add(old_gradient, scale(x, weight * (2 * l2 + 3 * n3_factor))), DIM)
    return tl.sum(square * (l2 + n3_factor), 1, keep_dims=True)


@triton.jit(do_not_specialize=["query_count"])
def _add_regularisation(
    query: tl.tensor, offset: tl.tensor, candidate: tl.tensor,
    query_gradient: tl.tensor, offset_gradient: tl.tensor, candidate_gradient: tl.tensor,
    pair_embeddings: tl.tensor, query_entity: tl.tensor, target: tl.tensor, grad_slots: tl.tensor,
    weights: tl.tensor, losses: tl.tensor, query_count: tl.tensor, l2: tl.float64, n3: tl.float64,
    DIM: tl.constexpr, BLOCK_COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Launch with one program per group."""
    DTYPE: tl.constexpr = losses.dtype.element_ty
    l2_weight, n3_weight = tl.full((), l2, DTYPE), tl.full((), n3, DTYPE)
    group = tl.program_id(0).to(tl.int64)
    row_offsets = tl.arange(0, ROWS)[:, None]
    first_slot, pair_count = group * query_count, tl.num_programs(0).to(tl.int64) * query_count

    group_weight = tl.full((1, 1), 0, DTYPE)
    for begin in range(0, query_count, ROWS):
        tile_weights = tl.load(weights + first_slot + begin + row_offsets, begin + row_offsets < query_count, other=0)
        group_weight += tl.sum(tile_weights, 0, keep_dims=True)
    operands, gradients = (query, offset, candidate), (query_gradient, offset_gradient, candidate_gradient)
    operand_start = group * DIM + tl.arange(0, 1)[:, None]
    operand_penalty = tl.full((1, 1), 0, DTYPE)
    for i in tl.static_range(len(operands)):
        operand_penalty += _penalise_embeddings(
            operands[i] + operand_start,
            gradients[i] + operand_start,
            True,
            group_weight,
            l2_weight,
            n3_weight,
            DIM,
            BLOCK_COUNT,
            COLUMNS,
        )

    endpoints = query_entity, target
    for begin in range(0, query_count, ROWS):
        slot = first_slot + begin + row_offsets
        in_bounds = begin + row_offsets < query_count
        weight, total = tl.load(weights + slot, in_bounds, other=0), tl.load(losses + slot, in_bounds, other=0)
        total += weight * operand_penalty
        for i in tl.static_range(len(endpoints)):
            row = tl.load(endpoints[i] + slot, in_bounds, other=-1)
            embeddings, gradient = pair_embeddings + row * DIM, grad_slots + (i * pair_count + slot) * DIM
            total += weight * _penalise_embeddings(
                embeddings, gradient, row >= 0, weight, l2_weight, n3_weight, DIM, BLOCK_COUNT, COLUMNS
            )
        tl.store(losses + slot, total, in_bounds)


def add_regularisation(
    regulariser: NormRegulariser, groups: QueryGroups, weight: Tensor, losses: Tensor, gradients: Gradients
) -> None:
    group_count, query_count = weight.shape
    embedding_dim = groups.pair_embeddings.shape[1]
    tile = choose_tile(losses, embedding_dim // regulariser.block_count, 16, regulariser.block_count, warps=4)
    _add_regularisation[(group_count,)](
        *groups.operands, *gradients.operands, groups.pair_embeddings, groups.query_entity, groups.target,
        gradients.slots, weight, losses, query_count, float(regulariser.l2), float(regulariser.n3),
        DIM=embedding_dim, BLOCK_COUNT=regulariser.block_count, **tile.options,
    )  # fmt: skip
