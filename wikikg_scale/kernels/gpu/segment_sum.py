"""A deterministic segment sum with no atomics, for segments of any length.

After sorting by row, the slots of each row form a segment. The sorted list is also divided into chunks of equal size. A
first launch computes each chunk's carry: the sum of its leading slots that continue a segment from the previous chunk.
The program that owns a segment then adds its slots up to the first chunk boundary, plus one carry per later chunk.
"""

from math import isqrt
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.gpu.tiles import Tile, choose_tile
from wikikg_scale.kernels.interface import SortedSlots

SEGMENT_SIZES = ["slot_count", "chunk_size"]


def sort_indices(indices: Tensor) -> SortedSlots:
    """Sort along the last axis, so that one call can sort the indices of many steps."""
    rows, slots = indices.int().sort(stable=True)  # int32 halves the passes of the radix sort
    return SortedSlots(rows.long(), slots)


@triton.jit
def sum_segment(
    row: tl.tensor, position: tl.tensor, segments: tl.tuple, values: tl.tensor,
    ADD_CARRIES: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sum the `values` of `row` from `position` to the next chunk boundary. Returns [1, COLUMNS].

    With ADD_CARRIES, the sum continues to the end of the segment.
    """
    rows, slots, carries, slot_count, chunk_size = segments
    columns = tl.arange(0, COLUMNS)[None, :]
    row_offsets = tl.arange(0, ROWS)[:, None]
    boundary = (position // chunk_size + 1) * chunk_size
    end = tl.minimum(boundary, slot_count)
    total = tl.full((1, COLUMNS), 0, carries.dtype.element_ty)
    while tl.load(rows + position, position < end, other=-1) == row:
        index = position + row_offsets
        is_valid = tl.load(rows + index, index < end, other=-1) == row
        slot = tl.load(slots + index, index < end, other=0)
        terms = tl.load(values + slot * DIM + columns, is_valid & (columns < DIM), other=0)
        total += tl.sum(terms, 0, keep_dims=True)
        position += ROWS
    if ADD_CARRIES:
        while tl.load(rows + boundary, boundary < slot_count, other=-1) == row:
            boundaries = boundary + row_offsets * chunk_size
            mask = (tl.load(rows + boundaries, boundaries < slot_count, other=-1) == row) & (columns < DIM)
            carried = tl.load(carries + (boundary // chunk_size + row_offsets) * DIM + columns, mask, other=0)
            total += tl.sum(carried, 0, keep_dims=True)
            boundary += ROWS * chunk_size
    return total


@triton.jit(do_not_specialize=SEGMENT_SIZES)
def _compute_carries(
    rows: tl.tensor, slots: tl.tensor, carries: tl.tensor, slot_count: tl.tensor, chunk_size: tl.tensor,
    values: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) + 1
    row = tl.load(rows + index * chunk_size)
    if (row >= 0) & (tl.load(rows + index * chunk_size - 1) == row):
        segments = rows, slots, carries, slot_count, chunk_size
        columns = tl.arange(0, COLUMNS)[None, :]
        total = sum_segment(row, index * chunk_size, segments, values, False, DIM, ROWS, COLUMNS)
        tl.store(carries + index * DIM + columns, total, columns < DIM)


def prepare_segments(order: SortedSlots, values: Tensor) -> tuple[tuple[Any, ...], Tile]:
    """Compute the carries of `values` [S, d]. Returns the `segments` argument of `sum_segment`, and a tile for it."""
    slot_count = len(order.rows)
    chunk_size = max(triton.next_power_of_2(isqrt(slot_count) // 6 + 1), 32)  # balances slots against carries
    chunk_count = triton.cdiv(slot_count, chunk_size)
    embedding_dim = values.shape[1]
    carries = values.new_empty(chunk_count, embedding_dim)
    segments = *order, carries, slot_count, chunk_size
    tile = choose_tile(carries, embedding_dim, 64)
    if chunk_count > 1 and order.rows is not order.slots:  # if each row is its own slot, there are no carries
        _compute_carries[(chunk_count - 1,)](*segments, values, DIM=embedding_dim, **tile.options)
    return segments, tile


@triton.jit
def _find_lower_bound(sorted_values: tl.tensor, size: tl.tensor, value: tl.tensor) -> tl.tensor:
    low = tl.full((), 0, tl.int64)
    high = size.to(tl.int64)
    while low < high:
        middle = (low + high) // 2
        is_below = tl.load(sorted_values + middle) < value
        low = tl.where(is_below, middle + 1, low)
        high = tl.where(is_below, high, middle)
    return low


@triton.jit(do_not_specialize=SEGMENT_SIZES)
def _sum_rows(
    out: tl.tensor, rows: tl.tensor, slots: tl.tensor, carries: tl.tensor, slot_count: tl.tensor, chunk_size: tl.tensor,
    values: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    start = _find_lower_bound(rows, slot_count, row)
    segments = rows, slots, carries, slot_count, chunk_size
    total = sum_segment(row, start, segments, values, True, DIM, ROWS, COLUMNS)
    tl.store(out + row * DIM + columns, total, columns < DIM)


def sum_rows(row_count: int, order: SortedSlots, slot_gradients: Tensor) -> Tensor:
    segments, tile = prepare_segments(order, slot_gradients)
    out = slot_gradients.new_empty(row_count, slot_gradients.shape[1])
    _sum_rows[(row_count,)](out, *segments, slot_gradients, DIM=out.shape[1], **tile.options)
    return out
