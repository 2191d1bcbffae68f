"""Sum slot gradients by table row."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    add_to,
    advance,
    copy_row,
    fill_zeros,
    get_pointer,
    kernel,
    load,
    prefetch,
    subroutine,
)
from wikikg_scale.kernels.interface import SortedSlots

PREFETCH_DISTANCE = 8
ROW_CHUNK_SIZE = 64
"""The number of output rows per task."""


@subroutine
def _sum_chunk(begin: int, rows: Any, slots: Any, values: Any, out: Any) -> None:
    """Write the sums of up to ROW_CHUNK_SIZE rows of `out`, starting at row `begin`."""
    dim = out.shape[1]
    position = np.searchsorted(rows, begin)
    for row in range(begin, min(begin + ROW_CHUNK_SIZE, len(out))):
        sums = advance(get_pointer(out), row * dim)
        segment_start = position
        while position < len(rows) and rows[position] == row:
            prefetch(advance(get_pointer(values), slots[min(position + PREFETCH_DISTANCE, len(rows) - 1)] * dim), dim)
            term = advance(get_pointer(values), slots[position] * dim)
            if position == segment_start:
                copy_row(term, sums, dim)
            else:
                for k in range(0, dim, LANES):
                    add_to(sums, k, dim - k, load(term, k, dim - k))
            position += 1
        if position == segment_start:
            fill_zeros(sums, dim)


@kernel
def _sum_segments(rows: Any, slots: Any, values: Any, out: Any) -> None:
    for chunk in prange(-(-len(out) // ROW_CHUNK_SIZE)):
        _sum_chunk(chunk * ROW_CHUNK_SIZE, rows, slots, values, out)


def sum_rows(row_count: int, order: SortedSlots, slot_gradients: Tensor) -> Tensor:
    out = slot_gradients.new_empty(row_count, slot_gradients.shape[1])
    _sum_segments(*map(view_as_array, (*order, slot_gradients, out)))
    return out
