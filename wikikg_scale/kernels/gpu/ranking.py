"""Mask known targets among a query's candidates, and count the candidates that outscore the target."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.interface import Scores, Spans


@triton.jit
def _locate_tile(candidate_count: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """Return this program's query and its tile of candidate indices."""
    tile_count = (candidate_count + COLUMNS - 1) // COLUMNS
    query = (tl.program_id(0) // tile_count).to(tl.int64)
    return query, tl.program_id(0) % tile_count * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit(do_not_specialize=["query_count"])
def _mask_known_targets(
    negative: tl.tensor, candidate_ids: tl.tensor, values: tl.tensor, begins: tl.tensor, ends: tl.tensor,
    query_count: tl.tensor, candidate_count: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    query, index = _locate_tile(candidate_count, COLUMNS)
    begin = tl.load(begins + query)
    length = (tl.load(ends + query) - begin).to(tl.int32)
    if length > 0:
        ids = tl.load(candidate_ids + query // query_count * candidate_count + index, index < candidate_count, other=-1)
        low = tl.full((COLUMNS,), 0, tl.int32)
        while length > 1:  # binary search with the same number of iterations for every candidate
            half = length // 2
            low = tl.where(tl.load(values + begin + (low + half)) <= ids, low + half, low)
            length -= half
        is_known = tl.load(values + begin + low) == ids
        tl.store(negative + query * candidate_count + index, float("-inf"), is_known & (index < candidate_count))


@triton.jit
def _count_higher_scores(
    positive: tl.tensor, negative: tl.tensor, out: tl.tensor, candidate_count: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    query, index = _locate_tile(candidate_count, COLUMNS)
    positive_score = tl.load(positive + query)
    negative_score = tl.load(negative + query * candidate_count + index, index < candidate_count, other=0)
    half_counts = tl.where(
        index < candidate_count,
        (negative_score > positive_score).to(tl.int32) + (negative_score >= positive_score).to(tl.int32),
        0,
    )
    tl.atomic_add(out + query, tl.sum(half_counts).to(tl.int64), sem="relaxed")


def _plan_launch(negative: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and the launch keywords for `negative` [G, Q, C]."""
    group_count, query_count, candidate_count = negative.shape
    columns, warps = (128, 1) if candidate_count <= 256 else (512, 2) if candidate_count <= 2048 else (2048, 4)
    grid = (group_count * query_count * triton.cdiv(candidate_count, columns),)
    return grid, {"COLUMNS": columns, "num_warps": warps}


def mask_known_targets(negative: Tensor, candidate_ids: Tensor, known_targets: Spans) -> None:
    grid, options = _plan_launch(negative)
    _mask_known_targets[grid](negative, candidate_ids, *known_targets, *negative.shape[1:], **options)


def count_higher_scores(scores: Scores) -> Tensor:
    grid, options = _plan_launch(scores.negative)
    out = torch.zeros_like(scores.positive, dtype=torch.int64)
    _count_higher_scores[grid](*scores, out, scores.negative.shape[2], **options)
    return out
