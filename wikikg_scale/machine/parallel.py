"""Parallel maps over threads and ranks. The results do not depend on the thread count or the world size."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from wikikg_scale.distributed.world import World

ROW_CHUNK_SIZE = 64
"""Small enough for the features of a chunk to fit in a core's cache."""
Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map `function` over `items` on `torch.get_num_threads()` threads, with intra-op parallelism disabled."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(thread_count)
    try:
        return list(pool.map(function, items) if min(thread_count, len(items)) > 1 else map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after a signal, pending items must not start
        torch.set_num_threads(thread_count)


def map_on_ranks(function: Callable[[Item], Result], items: Sequence[Item], world: World) -> list[Result]:
    """Map `function` over `items` on the threads of all ranks. Every rank gets all results, so they should be small."""
    results_by_rank = world.run_and_gather(lambda: map_in_threads(function, items[world.rank :: world.size]))
    return [results_by_rank[index % world.size][index // world.size] for index in range(len(items))]


def map_row_chunks(function: Callable[[np.ndarray], np.ndarray], row_count: int, world: World | None) -> np.ndarray:
    """Compute `function(arange(row_count))` in chunks on the threads of all ranks. Every rank gets the full result.

    Args:
        function: Maps [n] row indices to an [n, ...] array.
        world: None to use only this process.
    """
    first_chunk = map_in_threads(function, [np.arange(min(row_count, ROW_CHUNK_SIZE))])[0]
    if row_count <= ROW_CHUNK_SIZE:
        return first_chunk
    world = world or World(torch.device("cpu"))
    result = np.zeros((row_count, *first_chunk.shape[1:]), first_chunk.dtype)

    def fill_chunk(start: int) -> None:
        chunk_indices = np.arange(start, min(start + ROW_CHUNK_SIZE, row_count))
        result[chunk_indices] = function(chunk_indices)

    starts = range(ROW_CHUNK_SIZE, row_count, ROW_CHUNK_SIZE)
    world.run_and_gather(lambda: map_in_threads(fill_chunk, starts[world.rank :: world.size]))
    if world.has_process_group:
        result = world.all_reduce_sum(torch.from_numpy(result).to(world.device)).cpu().numpy()
    result[:ROW_CHUNK_SIZE] = first_chunk
    return result
