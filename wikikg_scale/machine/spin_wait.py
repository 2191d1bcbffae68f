"""Stop idle OpenMP threads from spin-waiting while other processes compete for the cores. Affects Linux only.

GNU OpenMP spin-waits for milliseconds at each barrier. That is fastest on dedicated cores, but on shared cores it waits
for a thread that is not running. libgomp has no API to change this at run time: it reads OMP_WAIT_POLICY and
GOMP_SPINCOUNT once, when PyTorch is imported, which may be before this package is. threadpoolctl sets only the thread
count. The libgomp manual (under GOMP_SPINCOUNT) does guarantee that it spins only briefly while it has more threads
than there are cores, so this module adds idle OpenMP threads for as long as the cores are contended.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numba

SAMPLE_SECONDS = 0.2
CONTENTION_THRESHOLD = 0.25
"""The cores are contended if this process's total run-queue wait exceeds this fraction of SAMPLE_SECONDS."""
BACKOFF_SECONDS = 5


@contextmanager
def limit_spin_wait(thread_count: int) -> Iterator[None]:
    """Suppress spin-waiting whenever the cores are contended, within a block that uses `thread_count` threads."""
    if thread_count == 1 or sys.platform != "linux":
        yield
        return
    done = threading.Event()
    monitor = threading.Thread(target=_monitor_contention, args=(thread_count, done), daemon=True)
    monitor.start()
    try:
        yield
    finally:
        done.set()
        monitor.join()


def _monitor_contention(thread_count: int, done: threading.Event) -> None:
    while not done.wait(SAMPLE_SECONDS):  # waiting first spares short calls the cost of reading /proc
        initial_wait = _read_run_queue_seconds()
        if (
            not done.wait(SAMPLE_SECONDS)
            and _read_run_queue_seconds() - initial_wait > CONTENTION_THRESHOLD * SAMPLE_SECONDS
        ):
            with _add_idle_openmp_threads(thread_count):
                done.wait(BACKOFF_SECONDS)


def _read_run_queue_seconds() -> float:
    """Return the total time for which this process's threads have been runnable but waiting for a core."""
    nanoseconds = 0
    for schedstat in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has exited
            nanoseconds += int(schedstat.read_bytes().split()[1])
    return nanoseconds / 1e9


@contextmanager
def _add_idle_openmp_threads(active_count: int) -> Iterator[None]:
    """Create an idle OpenMP team that, together with `active_count` threads, outnumbers the cores.

    Only a parallel region creates a team, so an empty one is run through libgomp's ABI. The team exits with the thread
    that started it, at the end of the block.
    """
    core_count = numba.config.NUMBA_DEFAULT_NUM_THREADS  # type: ignore[attr-defined]
    symbols = ctypes.CDLL(None)
    with ThreadPoolExecutor(1) as primary_thread:
        if hasattr(symbols, "GOMP_parallel"):
            # The region's body is free(NULL), a no-op.
            primary_thread.submit(symbols.GOMP_parallel, symbols.free, None, max(core_count - active_count, 0) + 2, 0)
        yield
