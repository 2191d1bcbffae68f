"""A prefetch queue that is drained gradually from inside compute-bound loops.

A core can have only a few cache misses in flight, so prefetching many rows at once stalls it for as long as loading
them would. The queue is an int64 array: the number of pending entries, followed by their addresses.
"""

from wikikg_scale.kernels.cpu.simd import Pointer, advance, get_address, inline, prefetch_line

PREFETCH_MIN_TABLE_SIZE = 1 << 25
"""The minimum element count of a table whose rows are worth prefetching. A smaller table is mostly in cache."""
CACHE_LINE_BYTES, LINES_PER_ENTRY = 64, 7
"""The size of a cache line, and the number of lines that one queue entry prefetches."""
QUERIES_PER_ENTRY = 48
PREFETCH_QUEUE_CAPACITY = 1024
"""A longer queue would evict the current working set from the L2 cache."""


@inline
def prefetch_page(element: Pointer) -> None:
    """Load the page of `element` into the TLB. A TLB miss stalls later instructions, so batch these calls."""
    prefetch_line(get_address(element))


@inline
def queue_prefetches(queue: Pointer, row: Pointer, dim: int) -> None:
    """Add the cache lines of `row[:dim]` to `queue`."""
    prefetch_page(row)
    for line_address in range(
        get_address(row) & -CACHE_LINE_BYTES, get_address(advance(row, dim)), CACHE_LINE_BYTES * LINES_PER_ENTRY
    ):
        queue[0] = min(queue[0] + 1, PREFETCH_QUEUE_CAPACITY - 1)
        queue[queue[0]] = line_address


@inline
def issue_prefetches(queue: Pointer, query_count: int) -> None:
    """Issue as many queued prefetches as a pass over one SIMD vector of `query_count` queries can hide."""
    for _ in range(min(-(-query_count // QUERIES_PER_ENTRY), queue[0])):
        for line in range(LINES_PER_ENTRY):
            prefetch_line(queue[queue[0]] + line * CACHE_LINE_BYTES)
        queue[0] -= 1
