"""Locate a group's embeddings and transform them into the vectors that the metric compares."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.gpu.formulas import add, dot, get_form_block_count, load, multiply, rsqrt, scale, store
from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.interface import QueryGroups

DYNAMIC_SIZES = ["first_row", "row_count", "group_count", "query_count", "candidate_count"]
"""Arguments that vary between calls. Triton must not specialise on them, or it would recompile."""


def flatten_groups(groups: QueryGroups) -> tuple[Any, ...]:
    """Return the leading arguments of every kernel over groups: the fields of `groups`, then DYNAMIC_SIZES."""
    return (
        *groups.operands,
        *groups[1:],
        len(groups.candidate_embeddings),
        *groups.query_entity.shape,
        groups.candidate_ids.shape[1],
    )


def get_form_constants(form: Form, groups: QueryGroups) -> dict[str, int]:
    operators = {"QUERY_OPERATOR": int(form.query_operator), "CANDIDATE_OPERATOR": int(form.candidate_operator)}
    return {
        **operators,
        "NORMALISE": form.unit_rows,
        "DIM": groups.candidate_embeddings.shape[1],
        "BLOCK_COUNT": get_form_block_count(form),
    }


@triton.jit
def locate_candidates(
    candidate_args: tl.tuple, group: tl.tensor, first_query_slot: tl.tensor, target_count: tl.tensor,
    index: tl.tensor, DIM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Locate the rows at `index` in a list of `target_count` targets followed by the group's candidates.

    The targets are those of the queries from `first_query_slot` onwards. Sharing one list makes targets and candidates
    go through the same instructions. Returns each row's start pointer, whether it exists, and its slot.
    """
    pair_embeddings, target, candidate_embeddings, candidate_ids, first_row, row_count, pair_count, candidate_count = (
        candidate_args
    )
    is_target = index < target_count
    is_candidate = (index >= target_count) & (index - target_count < candidate_count)
    entry = group * candidate_count + (index - target_count)
    target_row = tl.load(target + first_query_slot + index, is_target, other=-1)
    row = tl.load(candidate_ids + entry, is_candidate, other=0) - first_row
    starts = tl.where(is_target, pair_embeddings + target_row * DIM, candidate_embeddings + row * DIM)
    is_valid = (target_row >= 0) | (is_candidate & (row >= 0) & (row < row_count))
    return starts, is_valid, tl.where(is_target, pair_count + first_query_slot + index, 2 * pair_count + entry)


@triton.jit
def load_entities(
    starts: tl.tensor, columns: tl.tensor, is_valid: tl.tensor,
    NORMALISE: tl.constexpr, DIM: tl.constexpr, BLOCK_COUNT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load embeddings, and return them with their normalisation factor. With NORMALISE, `columns` must span the row."""
    x = load(starts, columns, is_valid, DIM, BLOCK_COUNT)
    factor = 1.0
    if NORMALISE:
        factor = rsqrt(dot(x, x))
        x = scale(x, factor)
    return x, factor


@triton.jit(do_not_specialize=DYNAMIC_SIZES)
def _transform_embeddings(
    query_operand: tl.tensor, offset: tl.tensor, candidate_operand: tl.tensor, pair_embeddings: tl.tensor,
    query_entity: tl.tensor, target: tl.tensor, candidate_embeddings: tl.tensor, candidate_ids: tl.tensor,
    first_row: tl.tensor, row_count: tl.tensor, group_count: tl.tensor, query_count: tl.tensor,
    candidate_count: tl.tensor, out: tl.tensor, tile_count: tl.tensor,
    QUERY_OPERATOR: tl.constexpr, CANDIDATE_OPERATOR: tl.constexpr, NORMALISE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Transform one tile of a group. The first tiles hold its queries, and any others its targets and candidates."""
    group = (tl.program_id(0) // tile_count).to(tl.int64)
    tile = tl.program_id(0) % tile_count
    first_query_slot, query_tile_count = group * query_count, (query_count + ROWS - 1) // ROWS
    columns = tl.arange(0, COLUMNS)[None, :]
    row_offsets = tl.arange(0, ROWS)[:, None]
    if tile < query_tile_count:
        index = tile * ROWS + row_offsets
        row = tl.load(query_entity + first_query_slot + index, index < query_count, other=-1)
        x, _ = load_entities(pair_embeddings + row * DIM, columns, row >= 0, NORMALISE, DIM, BLOCK_COUNT)
        x = multiply(x, load(query_operand + group * DIM, columns, True, DIM, BLOCK_COUNT), QUERY_OPERATOR)
        x = add(x, load(offset + group * DIM, columns, True, DIM, BLOCK_COUNT))
        store(out + (first_query_slot + index) * DIM, columns, index < query_count, x, DIM)
    else:
        candidate_args = (
            pair_embeddings, target, candidate_embeddings, candidate_ids, first_row, row_count,
            group_count * query_count, candidate_count,
        )  # fmt: skip
        starts, is_valid, slot = locate_candidates(
            candidate_args, group, first_query_slot, query_count, (tile - query_tile_count) * ROWS + row_offsets, DIM
        )
        x, _ = load_entities(starts, columns, is_valid, NORMALISE, DIM, BLOCK_COUNT)
        x = multiply(x, load(candidate_operand + group * DIM, columns, True, DIM, BLOCK_COUNT), CANDIDATE_OPERATOR)
        store(out + slot * DIM, columns, is_valid, x, DIM)


def transform_embeddings(form: Form, groups: QueryGroups, include_candidates: bool, extra_row_count: int = 0) -> Tensor:
    """Compute the query vectors [GQ, d]. Values at padding are undefined.

    With `include_candidates`, compute the transformed vectors of all slots [2GQ + GC + extra_row_count, d].
    """
    group_count, query_count = groups.query_entity.shape
    embedding_dim = groups.candidate_embeddings.shape[1]
    compared_count = (query_count + groups.candidate_ids.shape[1]) * include_candidates
    tile = choose_tile(
        groups.candidate_embeddings,
        embedding_dim // get_form_block_count(form),
        16,
        get_form_block_count(form),
        warps=4 if query_count > 1 else 1,
    )
    tile_count = triton.cdiv(query_count, tile.rows) + triton.cdiv(compared_count, tile.rows)
    out = groups.candidate_embeddings.new_empty(
        group_count * (query_count + compared_count) + extra_row_count, embedding_dim
    )
    _transform_embeddings[(group_count * tile_count,)](
        *flatten_groups(groups), out, tile_count, **get_form_constants(form, groups), **tile.options
    )
    return out
