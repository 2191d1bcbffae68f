"""Weighted sums of table rows, and their division into parallel tasks."""

from typing import Any

import torch
from numba import get_num_threads
from torch import Tensor

from wikikg_scale.kernels.cpu.simd import LANES, Pointer, add_to, advance, inline, load, reduce_sum, splat, store

ENTITY_CHUNK_SIZE = 128
"""Tasks take chunks of this many entities round-robin, which balances high-degree entities with adjacent ids."""
MIN_TERMS_PER_ROW = 4
"""A task's private copy of a gradient pays for itself only if the task adds at least this many terms per row."""
REGISTER_BLOCK_SIZE = 4 * LANES
"""The number of elements of a sum that are accumulated in registers."""


def choose_task_count(term_count: int, row_count: int) -> int:
    """Choose how many tasks add `term_count` terms, each to a private copy of a gradient of `row_count` rows."""
    return min(max(term_count // (MIN_TERMS_PER_ROW * max(row_count, 1)), 1), get_num_threads())


def reduce_copies(copies: Tensor) -> Tensor:
    """Sum the per-task `copies` [task_count, ...] of a gradient."""
    return copies[0] if len(copies) == 1 else copies.sum(0)


def pad_to_lanes(table: Tensor) -> Tensor:
    """Zero-pad the last axis of `table` to a multiple of LANES, to avoid slow masked stores."""
    return torch.nn.functional.pad(table, (0, -table.shape[-1] % LANES)).contiguous()


@inline
def sum_weighted_rows(out: Pointer, table: Pointer, dim: int, rows: Pointer, weights: Pointer, count: int) -> None:
    """Set `out` to the sum of `weights[j] * table[rows[j]]` over j < `count`."""
    blocked_end = dim - dim % REGISTER_BLOCK_SIZE
    for k in range(0, blocked_end, REGISTER_BLOCK_SIZE):
        a = b = c = d = splat(table, 0)
        for j in range(count):
            row = advance(table, rows[j] * dim + k)
            weight = splat(table, weights[j])
            a = a + load(row, 0, LANES) * weight
            b = b + load(row, LANES, LANES) * weight
            c = c + load(row, 2 * LANES, LANES) * weight
            d = d + load(row, 3 * LANES, LANES) * weight
        store(out, k, LANES, a)
        store(out, k + LANES, LANES, b)
        store(out, k + 2 * LANES, LANES, c)
        store(out, k + 3 * LANES, LANES, d)
    for k in range(blocked_end, dim, LANES):
        a = splat(table, 0)
        for j in range(count):
            a = a + load(table, rows[j] * dim + k, dim - k) * weights[j]
        store(out, k, dim - k, a)


@inline
def add_scaled(destination: Pointer, source: Pointer, scale: Any, dim: int) -> None:
    """Add `scale * source[:dim]` to `destination[:dim]`."""
    aligned_end = dim - dim % LANES
    factor = splat(source, scale)
    for k in range(0, aligned_end, LANES):
        add_to(destination, k, LANES, load(source, k, LANES) * factor)
    if aligned_end < dim:
        add_to(destination, aligned_end, dim - aligned_end, load(source, aligned_end, dim - aligned_end) * factor)


@inline
def dot_unrolled(x: Pointer, y: Pointer, dim: int) -> Any:
    """Compute a dot product with two accumulators, so that their additions overlap in the pipeline."""
    even = odd = splat(x, 0)
    paired_end = dim - dim % (2 * LANES)
    for k in range(0, paired_end, 2 * LANES):
        even = even + load(x, k, LANES) * load(y, k, LANES)
        odd = odd + load(x, k + LANES, LANES) * load(y, k + LANES, LANES)
    for k in range(paired_end, dim, LANES):
        even = even + load(x, k, dim - k) * load(y, k, dim - k)
    return reduce_sum(even + odd)
