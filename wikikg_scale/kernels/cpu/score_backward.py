"""Backpropagate from a group's scores to its embeddings and operands."""

from typing import Any

import numpy as np
import torch
from numba import prange

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.group_loader import (
    BUFFER_ROW,
    CANDIDATE_GRADIENT,
    OFFSET_GRADIENT,
    PREFETCH_DISTANCE,
    QUERY_GRADIENT,
    TILE_SCORES,
    KernelArgs,
    Scratch,
    build_kernel_args,
    claim_task,
    get_candidate_row,
    get_extra_row,
    get_thread_scratch,
    is_contiguous_tile,
    is_present,
    load_group,
    load_targets,
    load_tile,
    prepare_arguments,
)
from wikikg_scale.kernels.cpu.metrics import BLOCK_SIZE, TILE_SIZE, score_tile_backward
from wikikg_scale.kernels.cpu.operators import transform_backward
from wikikg_scale.kernels.cpu.prefetching import PREFETCH_MIN_TABLE_SIZE, queue_prefetches
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    add_to,
    advance,
    copy_row,
    fill_zeros,
    get_pointer,
    inline,
    kernel,
    load,
    prefetch,
    subroutine,
)
from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.interface import Gradients, Operands, QueryGroups, Scores


@inline
def _load_score_gradients(gradient: Pointer, candidate_slots: Pointer, tile_count: int, out: Pointer) -> None:
    if is_contiguous_tile(candidate_slots, tile_count):
        copy_row(advance(gradient, candidate_slots[0]), out, TILE_SIZE)
    else:
        for j in range(TILE_SIZE):
            out[j] = gradient[candidate_slots[j]] if j < tile_count else 0


@subroutine
def _backpropagate_candidate(args: KernelArgs, group: int, row: Pointer, tile: Pointer, j: int, dx: Pointer) -> None:
    operand = advance(args.candidate_operand, group * args.dim)
    gradient = advance(tile, args.grad_offset + j * args.stride)
    dw, buffer = get_extra_row(args, tile, CANDIDATE_GRADIENT), get_extra_row(args, tile, BUFFER_ROW)
    transform_backward(args.candidate_operator, args.normalise, args.dim, row, operand, gradient, dx, dw, buffer)
    fill_zeros(gradient, args.stride)


@subroutine
def _backpropagate_queries(
    args: KernelArgs, group: int, scratch: Scratch, query_count: int, grad_slots: Pointer
) -> None:
    operand = advance(args.query_operand, group * args.dim)
    dw, buffer = get_extra_row(args, scratch.tile, QUERY_GRADIENT), get_extra_row(args, scratch.tile, BUFFER_ROW)
    for i in range(query_count):
        row = advance(args.pair_embeddings, args.query_entity[scratch.query_slots[i]] * args.dim)
        gradient = advance(scratch.tile, args.grad_offset + (TILE_SIZE + i) * args.stride)
        upcoming = scratch.query_slots[min(i + PREFETCH_DISTANCE, query_count - 1)]
        prefetch(advance(grad_slots, upcoming * args.dim), args.dim, True)
        dx = advance(grad_slots, scratch.query_slots[i] * args.dim)
        transform_backward(args.query_operator, args.normalise, args.dim, row, operand, gradient, dx, dw, buffer)
        for k in range(0, args.dim, LANES):
            add_to(get_extra_row(args, scratch.tile, OFFSET_GRADIENT), k, LANES, load(gradient, k, args.dim - k))
        fill_zeros(gradient, args.stride)


@subroutine
def _backpropagate_targets(
    args: KernelArgs, group: int, scratch: Scratch, query_count: int, grad_positive: Pointer, grad_slots: Pointer
) -> None:
    operand = advance(args.candidate_operand, group * args.dim)
    grad_scores = get_extra_row(args, scratch.tile, TILE_SCORES)
    for start in range(0, query_count, BLOCK_SIZE):
        tile_count = load_targets(args, operand, advance(scratch.query_slots, start), query_count - start, scratch.tile)
        fill_zeros(grad_scores, tile_count * TILE_SIZE)
        for j in range(tile_count):
            upcoming = scratch.query_slots[min(start + j + PREFETCH_DISTANCE, query_count - 1)]
            prefetch(advance(grad_slots, upcoming * args.dim), args.dim, True)
            grad_scores[j * TILE_SIZE + j] = grad_positive[scratch.query_slots[start + j]]
        block = advance(scratch.queries, start * args.stride)
        score_tile_backward(
            args.metric, args.dim, args.stride, block, tile_count, scratch.tile, tile_count, grad_scores,
            args.grad_offset, scratch.prefetch_queue,
        )  # fmt: skip
        for j in range(tile_count):
            slot = scratch.query_slots[start + j]
            _backpropagate_candidate(
                args, group, advance(args.pair_embeddings, args.target[slot] * args.dim), scratch.tile, j,
                advance(grad_slots, slot * args.dim),
            )  # fmt: skip


@subroutine
def _backpropagate_candidates(
    args: KernelArgs,
    group: int,
    scratch: Scratch,
    query_count: int,
    candidate_count: int,
    grad_negative: Pointer,
    grad_slots: Pointer,
) -> None:
    operand = advance(args.candidate_operand, group * args.dim)
    grad_scores = get_extra_row(args, scratch.tile, TILE_SCORES)
    for start in range(0, candidate_count, TILE_SIZE):
        tile_count = min(TILE_SIZE, candidate_count - start)
        candidate_slots = advance(scratch.candidate_slots, start)
        load_tile(args, operand, candidate_slots, candidate_count - start, scratch.tile)
        for i in range(query_count):
            grad_query_scores = advance(grad_negative, (scratch.query_slots[i] - group) * args.candidate_count)
            _load_score_gradients(grad_query_scores, candidate_slots, tile_count, advance(grad_scores, i * TILE_SIZE))
        score_tile_backward(
            args.metric, args.dim, args.stride, scratch.queries, query_count, scratch.tile, tile_count,
            grad_scores, args.grad_offset, scratch.prefetch_queue,
        )  # fmt: skip
        for j in range(tile_count):
            upcoming = scratch.candidate_slots[min(start + j + PREFETCH_DISTANCE, candidate_count - 1)]
            prefetch(advance(grad_slots, upcoming * args.dim), args.dim, True)
            _backpropagate_candidate(
                args, group, get_candidate_row(args, candidate_slots[j]), scratch.tile, j,
                advance(grad_slots, candidate_slots[j] * args.dim),
            )  # fmt: skip


@subroutine
def _store_operand_gradients(args: KernelArgs, group: int, tile: Pointer, grad_operands: Pointer) -> None:
    """Copy the operand gradients out of scratch memory.

    They are accumulated there to avoid false sharing between threads that process adjacent groups.
    """
    for operand in (QUERY_GRADIENT, OFFSET_GRADIENT, CANDIDATE_GRADIENT):
        sums = get_extra_row(args, tile, operand)
        out = advance(grad_operands, (operand * args.group_count + group) * args.dim)
        copy_row(sums, out, args.dim)
        fill_zeros(sums, args.stride)


@subroutine
def _queue_group_prefetches(args: KernelArgs, group: int, prefetch_queue: Pointer) -> None:
    """Queue the rows of `group` for prefetching during the previous group's backward pass, if that can hide them."""
    if (
        group < args.group_count
        and args.query_count >= 4 * BLOCK_SIZE
        and args.row_count * args.dim >= PREFETCH_MIN_TABLE_SIZE
    ):
        for slot in range(group * args.query_count, (group + 1) * args.query_count):
            if args.query_entity[slot] >= 0:
                queue_prefetches(
                    prefetch_queue, advance(args.pair_embeddings, args.query_entity[slot] * args.dim), args.dim
                )
                queue_prefetches(prefetch_queue, advance(args.pair_embeddings, args.target[slot] * args.dim), args.dim)
        for slot in range(group * args.candidate_count, (group + 1) * args.candidate_count):
            if is_present(args, slot):
                queue_prefetches(prefetch_queue, get_candidate_row(args, slot), args.dim)


@subroutine
def backpropagate_group(
    args: KernelArgs,
    group: int,
    scratch: Scratch,
    query_count: int,
    candidate_count: int,
    grad_positive: Pointer,
    grad_negative: Pointer,
    out: Any,
) -> None:
    """Backpropagate a group that `load_group` has loaded into `scratch`. `out` comes from `allocate_gradients`."""
    grad_operands, grad_slots = get_pointer(out[0]), get_pointer(out[1])
    pair_element_count = args.group_count * args.query_count * args.dim
    scratch.prefetch_queue[0] = 0
    _backpropagate_targets(args, group, scratch, query_count, grad_positive, advance(grad_slots, pair_element_count))
    _queue_group_prefetches(args, group + 1, scratch.prefetch_queue)
    _backpropagate_candidates(
        args, group, scratch, query_count, candidate_count, grad_negative, advance(grad_slots, 2 * pair_element_count)
    )
    _backpropagate_queries(args, group, scratch, query_count, grad_slots)
    _store_operand_gradients(args, group, scratch.tile, grad_operands)


@subroutine
def _run_backward_tasks(
    args: KernelArgs, counters: Any, thread: int, scratch_arrays: Any, grad_positive: Any, grad_negative: Any, out: Any
) -> None:
    scratch = get_thread_scratch(args, scratch_arrays, thread)
    group = claim_task(counters, thread, args.group_count)
    while group >= 0:
        query_count, candidate_count = load_group(args, group, 0, args.candidate_count, scratch)
        backpropagate_group(
            args,
            group,
            scratch,
            query_count,
            candidate_count,
            get_pointer(grad_positive),
            get_pointer(grad_negative),
            out,
        )
        group = claim_task(counters, thread, args.group_count)


@kernel
def _compute_scores_backward(
    sizes: Any, arrays: Any, counters: Any, scratch_arrays: Any, grad_positive: Any, grad_negative: Any, out: Any
) -> None:
    for thread in prange(len(counters)):
        _run_backward_tasks(
            build_kernel_args(sizes, arrays), counters, np.int64(thread), scratch_arrays, grad_positive,
            grad_negative, out,
        )  # fmt: skip


def allocate_gradients(groups: QueryGroups, extra_row_count: int) -> tuple[Gradients, tuple[np.ndarray, np.ndarray]]:
    """Allocate uninitialised gradients, and return them with NumPy views: operands [3, G, d] and slots [S, d]."""
    dtype = view_as_array(groups.candidate_embeddings).dtype
    grad_operands = np.empty((len(groups.operands), *groups.operands.query.shape), dtype)
    row_count = 2 * groups.query_entity.numel() + groups.candidate_ids.numel() + extra_row_count
    # NumPy allocates large arrays on huge pages, which helps the optimiser: it reads these rows in random order.
    grad_slots = np.empty((row_count, groups.candidate_embeddings.shape[1]), dtype)
    gradients = Gradients(Operands(*torch.from_numpy(grad_operands).unbind()), torch.from_numpy(grad_slots))
    return gradients, (grad_operands, grad_slots)


def compute_scores_backward(form: Form, groups: QueryGroups, gradient: Scores, extra_row_count: int = 0) -> Gradients:
    gradients, out = allocate_gradients(groups, extra_row_count)
    _compute_scores_backward(
        *prepare_arguments(form, groups, groups.candidate_ids.shape[1]), *map(view_as_array, gradient), out
    )
    return gradients
