"""Fused gather, transform and score. Each embedding is read once, and its transformed copy stays in cache."""

from typing import Any

import numpy as np
from numba import prange

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.group_loader import (
    TILE_SCORES,
    KernelArgs,
    Scratch,
    build_kernel_args,
    claim_task,
    get_extra_row,
    get_thread_scratch,
    is_contiguous_tile,
    load_group,
    load_targets,
    load_tile,
    prepare_arguments,
)
from wikikg_scale.kernels.cpu.metrics import BLOCK_SIZE, TILE_SIZE, score_tile
from wikikg_scale.kernels.cpu.simd import Pointer, advance, copy_row, get_pointer, inline, kernel, subroutine
from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.interface import QueryGroups, Scores

CANDIDATE_CHUNK_SIZE = 4096
"""The number of candidates per task, so that scoring one query against a whole table uses every core."""


@inline
def _store_scores(tile_scores: Pointer, candidate_slots: Pointer, tile_count: int, scores: Pointer) -> None:
    if is_contiguous_tile(candidate_slots, tile_count):
        copy_row(tile_scores, advance(scores, candidate_slots[0]), TILE_SIZE)
    else:
        for j in range(tile_count):
            scores[candidate_slots[j]] = tile_scores[j]


@subroutine
def score_targets(args: KernelArgs, group: int, scratch: Scratch, query_count: int, positive: Pointer) -> None:
    operand = advance(args.candidate_operand, group * args.dim)
    out = get_extra_row(args, scratch.tile, TILE_SCORES)
    for start in range(0, query_count, BLOCK_SIZE):
        tile_count = load_targets(args, operand, advance(scratch.query_slots, start), query_count - start, scratch.tile)
        score_tile(
            args.metric, args.dim, args.stride, advance(scratch.queries, start * args.stride), tile_count,
            scratch.tile, tile_count, out,
        )  # fmt: skip
        for j in range(tile_count):
            positive[scratch.query_slots[start + j]] = out[j * TILE_SIZE + j]


@subroutine
def score_candidates(
    args: KernelArgs, group: int, scratch: Scratch, query_count: int, candidate_count: int, negative: Pointer
) -> None:
    operand = advance(args.candidate_operand, group * args.dim)
    out = get_extra_row(args, scratch.tile, TILE_SCORES)
    for start in range(0, candidate_count, TILE_SIZE):
        tile_count = min(TILE_SIZE, candidate_count - start)
        candidate_slots = advance(scratch.candidate_slots, start)
        load_tile(args, operand, candidate_slots, candidate_count - start, scratch.tile)
        score_tile(args.metric, args.dim, args.stride, scratch.queries, query_count, scratch.tile, tile_count, out)
        for i in range(query_count):
            query_scores = advance(negative, (scratch.query_slots[i] - group) * args.candidate_count)
            _store_scores(advance(out, i * TILE_SIZE), candidate_slots, tile_count, query_scores)


@subroutine
def _run_forward_tasks(
    args: KernelArgs, counters: Any, thread: int, scratch_arrays: Any, positive: Pointer, negative: Pointer
) -> None:
    scratch = get_thread_scratch(args, scratch_arrays, thread)
    chunk_count = max(1, -(-args.candidate_count // CANDIDATE_CHUNK_SIZE))
    task = claim_task(counters, thread, args.group_count * chunk_count)
    while task >= 0:
        group, begin = task // chunk_count, task % chunk_count * CANDIDATE_CHUNK_SIZE
        query_count, candidate_count = load_group(
            args, group, begin, min(begin + CANDIDATE_CHUNK_SIZE, args.candidate_count), scratch
        )
        if begin == 0:
            score_targets(args, group, scratch, query_count, positive)
        score_candidates(args, group, scratch, query_count, candidate_count, negative)
        task = claim_task(counters, thread, args.group_count * chunk_count)


@kernel
def _compute_scores(sizes: Any, arrays: Any, counters: Any, scratch_arrays: Any, positive: Any, negative: Any) -> None:
    for thread in prange(len(counters)):
        _run_forward_tasks(
            build_kernel_args(sizes, arrays), counters, np.int64(thread), scratch_arrays, get_pointer(positive),
            get_pointer(negative),
        )  # fmt: skip


def compute_scores(form: Form, groups: QueryGroups) -> Scores:
    shape = (*groups.query_entity.shape, groups.candidate_ids.shape[1])
    scores = Scores(groups.candidate_embeddings.new_zeros(shape[:2]), groups.candidate_embeddings.new_zeros(shape))
    _compute_scores(*prepare_arguments(form, groups, min(CANDIDATE_CHUNK_SIZE, shape[2])), *map(view_as_array, scores))
    return scores
