"""The process group of a run. A single process is a world of size 1, in which collectives are no-ops."""

import gc
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from wikikg_scale.distributed.gloo_threads import configure_gloo_threads
from wikikg_scale.distributed.rendezvous import run_rendezvous
from wikikg_scale.distributed.stop import Stopped, StopRequest
from wikikg_scale.distributed.watchdog import Watchdog
from wikikg_scale.errors import UserError

T = TypeVar("T")
COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""Long enough for any checkpoint or data preparation. The watchdog distinguishes a slow rank from a failed one."""
NCCL_DEFAULTS = {"NCCL_GRAPH_REGISTER": "0"}
"""NCCL registers the buffers of collectives that a CUDA graph captures. Between nodes, such a collective can hang when
it follows a small one (NVIDIA/nccl#2389), and the captured training step alternates with small all-reduces."""


@dataclass(frozen=True)
class World:
    """This process's device and rank, and the collectives over all ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    has_process_group: bool = False  # if True, rows and gradients are exchanged through `group`, even at size 1
    stop: StopRequest | None = None
    _groups: list[dist.ProcessGroup] = field(default_factory=list)  # shared by copies; emptied when `join_world` exits
    _allow_long_task: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def group(self) -> dist.ProcessGroup:
        """A dedicated process group. PyTorch's modules keep the default group alive, so its threads never exit."""
        return self._groups[0]

    def make_interruptible(self, stop: StopRequest) -> "World":
        """Return a copy in which a stop request on any rank immediately aborts `run_and_gather` on all ranks.

        Use it for work that has no state to save.
        """
        return replace(self, stop=stop)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.has_process_group:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order. It is pickled, so it should be small."""
        values = [value] * self.size
        if self.has_process_group:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def run_and_gather(self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank and return all results, in rank order.

        A `UserError` or `Stopped` on one rank is raised on all ranks, so that none blocks. The watchdog's progress
        timeout is suspended during the call.
        """
        try:
            with self._allow_long_task(), self.stop.raise_immediately() if self.stop else nullcontext():
                outcome: T | UserError | Stopped = function()
        except (UserError, Stopped) as error:
            outcome = error
        results = []
        for result in self.all_gather_object(outcome):
            if isinstance(result, UserError):
                result.on_all_ranks = True
            if isinstance(result, UserError | Stopped):
                raise result
            results.append(result)
        return results

    def run_on_every_rank(self, function: Callable[[], T]) -> T:
        """Call `function` on every rank and return the local result, which may be large. Errors reach all ranks."""
        local_result: list[T] = []
        self.run_and_gather(lambda: local_result.append(function()))
        return local_result[0]

    def run_on_rank_zero(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 and return its result on every rank. Errors reach all ranks."""
        return self.run_and_gather(lambda: [function()] if self.is_rank_zero else [])[0][0]


@contextmanager
def join_world(device: torch.device, backend: str | None = None) -> Iterator[World]:
    """Create a process group with the other processes that torchrun started, if there are any.

    Args:
        backend: Defaults to NCCL on GPUs and gloo on CPUs. If it is given, even a single process gets a process group.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not backend:
        yield World(device)
        return
    owns_default_group = not dist.is_initialized()
    store, rank, size = run_rendezvous() if owns_default_group else _describe_default_group()
    groups: list[dist.ProcessGroup] = []
    watchdog = Watchdog(store, rank, size, groups, on_cpu=device.type == "cpu")
    deferred_error = None
    with watchdog.monitor_ranks() if size > 1 else nullcontext():
        if owns_default_group:
            backend = backend or ("nccl" if device.type == "cuda" else "gloo")
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        groups.append(dist.new_group(timeout=COLLECTIVE_TIMEOUT))
        configure_gloo_threads()
        try:
            yield World(
                device, rank, size, has_process_group=True, _groups=groups, _allow_long_task=watchdog.allow_long_task
            )
        except (Stopped, UserError) as error:
            if size > 1 and isinstance(error, UserError) and not error.on_all_ranks:
                raise  # the peers are still running, so destroying the group could hang
            deferred_error = error
            traceback.clear_frames(error.__traceback__)  # the frames may reference the group
    _destroy_groups(groups)
    if owns_default_group:
        dist.destroy_process_group()
    if deferred_error:
        raise deferred_error


def _describe_default_group() -> tuple[dist.Store, int, int]:
    """Return the store, rank and world size of the default process group that the caller has initialised."""
    group = dist.group.WORLD
    assert group is not None
    return group.get_group_store(), group.rank(), group.size()


def _destroy_groups(groups: list[dist.ProcessGroup]) -> None:
    """Destroy the groups and drop the last references to them, which is the only way to end their threads.

    A gloo thread frees a collective's tensors after the call has returned, and needs the GIL to do so.
    If the interpreter is shutting down by then, the process aborts.
    """
    gc.collect()  # DDP references the group from a reference cycle
    while groups:
        dist.destroy_process_group(groups.pop())
