"""Thread counts of PyTorch and numba, and CPU affinity."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import joblib
import numba
import torch

from wikikg_scale.errors import require
from wikikg_scale.machine.spin_wait import limit_spin_wait


@dataclass
class _ForkState:
    """Whether this process was forked. It then has none of its parent's threads, but GNU OpenMP still uses them."""

    is_forked: bool = False
    has_dead_numba_pool: bool = False

    def record_fork(self) -> None:
        self.is_forked = True
        with suppress(ValueError):  # the parent had not started numba's thread pool
            self.has_dead_numba_pool = sys.platform == "linux" and numba.threading_layer() == "omp"


_fork_state = _ForkState()
os.register_at_fork(after_in_child=_fork_state.record_fork)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def resolve_thread_count(requested: int | None) -> int:
    """Return `requested`, else OMP_NUM_THREADS, else the core count divided by the local world size.

    OMP_NUM_THREADS is ignored with several ranks per node, because torchrun then sets it to 1 on any hardware.
    """
    if requested:
        return requested
    from_environment = os.environ.get("OMP_NUM_THREADS", "")
    if _get_local_world_size() == 1 and from_environment.isdigit() and int(from_environment):
        return int(from_environment)
    return max(joblib.cpu_count() // _get_local_world_size(), 1)


def set_thread_count(count: int) -> None:
    """Set the thread count of both PyTorch and numba."""
    require(
        not _fork_state.has_dead_numba_pool,  # numba would abort the process, and a Pool would wait for it for ever
        "This process was forked from one that had already trained or predicted, and OpenMP's threads do not survive "
        'a fork. Create the pool before those calls, or use multiprocessing.get_context("spawn").Pool().',
    )
    if _fork_state.is_forked:  # OpenMP would take a second thread from the parent's pool
        count = 1
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(count)  # must come second, because starting numba's pool overwrites it


@contextmanager
def use_thread_count(count: int) -> Iterator[None]:
    """Set the thread count within the block, then restore the previous counts."""
    previous_torch_count = torch.get_num_threads()
    previous_numba_count = numba.get_num_threads()
    try:
        set_thread_count(count)
        with limit_spin_wait(count):
            yield
    finally:
        numba.set_num_threads(previous_numba_count)
        torch.set_num_threads(previous_torch_count)


@contextmanager
def pin_to_cores(thread_count: int) -> Iterator[None]:
    """Pin this rank to its own `thread_count` cores within the block, if the node's ranks use every core.

    With no idle core, gloo's threads would otherwise wake up on a core where another rank is computing.
    """
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    if _get_local_world_size() == 1 or _get_local_world_size() * thread_count != len(cores):
        yield
        return
    offset = get_local_rank() * thread_count
    existing_threads = set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, cores[offset : offset + thread_count])
    try:
        yield
    finally:
        new_threads = set(os.listdir("/proc/self/task")) - existing_threads  # these inherited the affinity
        for thread in (0, *map(int, new_threads)):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cores)
