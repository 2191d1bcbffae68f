"""Gather a group's embeddings and transform them into a thread's scratch memory, which stays in cache."""

from typing import Any, NamedTuple

import numpy as np
from numba import get_num_threads

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.metrics import BLOCK_SIZE, TILE_SIZE
from wikikg_scale.kernels.cpu.operators import transform
from wikikg_scale.kernels.cpu.prefetching import PREFETCH_QUEUE_CAPACITY
from wikikg_scale.kernels.cpu.simd import (
    FLOATS_PER_CACHE_LINE,
    LANES,
    Pointer,
    add_to,
    advance,
    fetch_and_increment,
    get_pointer,
    inline,
    load,
    prefetch,
    subroutine,
)
from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.interface import QueryGroups

PREFETCH_DISTANCE = 6
"""The number of rows by which prefetching runs ahead of loading."""
QUERY_GRADIENT, OFFSET_GRADIENT, CANDIDATE_GRADIENT, BUFFER_ROW, TILE_SCORES = range(5)
"""Indices for `get_extra_row`: the three operand gradients, a row buffer, and a tile's scores or their gradients."""


class KernelArgs(NamedTuple):
    """The sizes and pointers of one kernel call."""

    query_operator: int
    candidate_operator: int
    metric: int
    normalise: bool
    first_row: int
    row_count: int
    group_count: int
    query_count: int
    candidate_count: int
    dim: int
    stride: int
    grad_offset: int  # offset from a scratch row to its gradient
    query_operand: Pointer
    offset: Pointer
    candidate_operand: Pointer
    pair_embeddings: Pointer
    query_entity: Pointer
    target: Pointer
    candidate_embeddings: Pointer
    candidate_ids: Pointer


class Scratch(NamedTuple):
    """The private memory of one thread.

    One buffer holds, in order: TILE_SIZE candidates, the queries, the gradients of both, and the extra rows.
    """

    tile: Pointer  # the start of the buffer
    queries: Pointer
    query_slots: Pointer  # slots of the queries that are not padding
    candidate_slots: Pointer  # slots of the candidates that are within `candidate_embeddings`
    prefetch_queue: Pointer


@inline
def get_thread_scratch(args: KernelArgs, scratch_arrays: Any, thread: int) -> Scratch:
    rows, slots, prefetch_queue = scratch_arrays
    tile, query_slots = get_pointer(rows[thread]), get_pointer(slots[thread])
    return Scratch(
        tile,
        advance(tile, TILE_SIZE * args.stride),
        query_slots,
        advance(query_slots, args.query_count + 1),
        get_pointer(prefetch_queue[thread]),
    )


@inline
def build_kernel_args(sizes: Any, arrays: Any) -> KernelArgs:
    query, offset, candidate, pair_embeddings, query_entity, target, candidate_embeddings, candidate_ids = arrays
    operands = get_pointer(query), get_pointer(offset), get_pointer(candidate)
    pairs = get_pointer(pair_embeddings), get_pointer(query_entity), get_pointer(target)
    return KernelArgs(*(sizes + operands + pairs + (get_pointer(candidate_embeddings), get_pointer(candidate_ids))))


@subroutine
def _load_queries(args: KernelArgs, group: int, queries: Pointer, query_slots: Pointer) -> int:
    """Transform the queries of `group` into `queries`, list the unpadded slots in `query_slots`, and count them."""
    query_count = 0
    for slot in range(group * args.query_count, (group + 1) * args.query_count):
        query_slots[query_count] = slot
        query_count += args.query_entity[slot] >= 0
    for i in range(-PREFETCH_DISTANCE, query_count):
        if i + PREFETCH_DISTANCE < query_count:
            prefetch(
                advance(args.pair_embeddings, args.query_entity[query_slots[i + PREFETCH_DISTANCE]] * args.dim),
                args.dim,
            )
            prefetch(
                advance(args.pair_embeddings, args.target[query_slots[i + PREFETCH_DISTANCE]] * args.dim), args.dim
            )
        if i >= 0:
            query = advance(queries, i * args.stride)
            row = advance(args.pair_embeddings, args.query_entity[query_slots[i]] * args.dim)
            transform(
                args.query_operator, args.normalise, args.dim, row, advance(args.query_operand, group * args.dim), query
            )
            for k in range(0, args.dim, LANES):
                add_to(query, k, LANES, load(args.offset, group * args.dim + k, args.dim - k))
    return query_count


@inline
def get_candidate_row(args: KernelArgs, slot: int) -> Pointer:
    return advance(args.candidate_embeddings, (args.candidate_ids[slot] - args.first_row) * args.dim)


@inline
def is_present(args: KernelArgs, slot: int) -> bool:
    """Return whether the candidate in `slot` is within `args.candidate_embeddings`."""
    return (args.candidate_ids[slot] >= args.first_row) & (args.candidate_ids[slot] < args.first_row + args.row_count)


@subroutine
def _list_candidate_slots(args: KernelArgs, begin: int, end: int, candidate_slots: Pointer) -> int:
    candidate_count = 0
    for slot in range(begin, end):
        candidate_slots[candidate_count] = slot
        candidate_count += is_present(args, slot)
    for j in range(min(PREFETCH_DISTANCE, candidate_count)):
        prefetch(get_candidate_row(args, candidate_slots[j]), args.dim)
    return candidate_count


@inline
def load_group(args: KernelArgs, group: int, begin: int, end: int, scratch: Scratch) -> tuple[int, int]:
    """Load the queries of `group` and list its candidates in [begin, end). Returns the query and candidate counts."""
    candidate_count = _list_candidate_slots(
        args, group * args.candidate_count + begin, group * args.candidate_count + end, scratch.candidate_slots
    )
    return _load_queries(args, group, scratch.queries, scratch.query_slots), candidate_count


@inline
def is_contiguous_tile(candidate_slots: Pointer, tile_count: int) -> bool:
    """Return whether the tile is full and its slots are consecutive, so that its scores can be copied as a block."""
    return tile_count == TILE_SIZE and candidate_slots[tile_count - 1] - candidate_slots[0] == TILE_SIZE - 1


@subroutine
def load_tile(args: KernelArgs, operand: Pointer, candidate_slots: Pointer, remaining: int, tile: Pointer) -> None:
    """Transform the next candidates into `tile`, up to TILE_SIZE of the `remaining` ones."""
    for j in range(min(TILE_SIZE, remaining)):
        if j + PREFETCH_DISTANCE < remaining:
            prefetch(get_candidate_row(args, candidate_slots[j + PREFETCH_DISTANCE]), args.dim)
        row = get_candidate_row(args, candidate_slots[j])
        transform(args.candidate_operator, args.normalise, args.dim, row, operand, advance(tile, j * args.stride))


@subroutine
def load_targets(args: KernelArgs, operand: Pointer, query_slots: Pointer, remaining: int, tile: Pointer) -> int:
    """Transform up to BLOCK_SIZE targets into `tile`, and return their count.

    Targets go through the same block kernel as candidates, and only the diagonal of the result is used.
    """
    for j in range(min(BLOCK_SIZE, remaining)):
        row = advance(args.pair_embeddings, args.target[query_slots[j]] * args.dim)
        transform(args.candidate_operator, args.normalise, args.dim, row, operand, advance(tile, j * args.stride))
    return min(BLOCK_SIZE, remaining)


@inline
def get_extra_row(args: KernelArgs, tile: Pointer, row: int) -> Pointer:
    return advance(tile, 2 * args.grad_offset + row * args.stride)


@subroutine
def claim_task(counters: Any, thread: int, task_count: int) -> int:
    """Claim the next task, or return -1 if none is left.

    A thread takes the tasks of its own range first and in order, so that it can prefetch the next task's rows. It then
    steals from the other threads.
    """
    for attempt in range(len(counters)):
        owner = (thread + attempt) % len(counters)
        task = task_count * owner // len(counters) + fetch_and_increment(advance(get_pointer(counters), owner * LANES))
        if task < task_count * (owner + 1) // len(counters):
            return task
    return -1


def prepare_arguments(form: Form, groups: QueryGroups, max_candidates: int) -> tuple[Any, ...]:
    """Prepare the leading arguments of every kernel over groups.

    Returns the sizes and arrays for `build_kernel_args`, the per-thread task counters, and the scratch arrays. A thread
    can list up to `max_candidates` candidates at a time.
    """
    group_count, query_count = groups.query_entity.shape
    candidate_count, embedding_dim = groups.candidate_ids.shape[1], groups.candidate_embeddings.shape[1]
    line_count = -(-embedding_dim // FLOATS_PER_CACHE_LINE) | 1  # an odd count spreads the rows over the cache sets
    stride = line_count * FLOATS_PER_CACHE_LINE
    grad_offset = (TILE_SIZE + query_count) * stride
    sizes = (
        *map(int, form), groups.first_row, len(groups.candidate_embeddings), group_count, query_count, candidate_count,
        embedding_dim, stride, grad_offset,
    )  # fmt: skip
    tensors = (
        *groups.operands,
        groups.pair_embeddings,
        groups.query_entity,
        groups.target,
        groups.candidate_embeddings,
        groups.candidate_ids,
    )
    thread_count = get_num_threads()
    buffer_size = 2 * grad_offset + (TILE_SCORES + 1) * stride + query_count * TILE_SIZE
    scratch_arrays = (
        view_as_array(groups.candidate_embeddings.new_zeros(thread_count, buffer_size)),
        np.empty((thread_count, query_count + max_candidates + 16), np.int64),
        np.empty((thread_count, PREFETCH_QUEUE_CAPACITY), np.int64),
    )
    return sizes, tuple(map(view_as_array, tensors)), np.zeros((thread_count, LANES), np.int64), scratch_arrays
