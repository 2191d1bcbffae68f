"""Count kernel launches, collectives and host synchronisations. Captured operations count on every replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.simulated_gpu.violations import get_call_site, is_replaying


class Launch(NamedTuple):
    """A Triton kernel launch, or a PyTorch operator that launches kernels. Views and allocations launch none."""

    name: str
    call_site: str
    replayed: bool


class Collective(NamedTuple):
    name: str
    communicator: str
    byte_count: int  # size of this rank's input, including the part that stays local; 0 for Python objects
    call_site: str
    replayed: bool


class HostSync(NamedTuple):
    """A point at which the host blocks until the GPU has finished."""

    cause: str
    call_site: str


@dataclass
class OperationCounts:
    launches: list[Launch] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    host_syncs: list[HostSync] = field(default_factory=list)
    replay_count: int = 0


_active_counts: list[OperationCounts] = []


@contextmanager
def count_operations() -> Iterator[OperationCounts]:
    _active_counts.append(OperationCounts())
    try:
        yield _active_counts[-1]
    finally:
        _active_counts.pop()


def count_launch(name: str) -> None:
    for counts in _active_counts:
        counts.launches.append(Launch(name, get_call_site(), is_replaying()))


def count_collective(name: str, communicator: str, byte_count: int) -> None:
    for counts in _active_counts:
        counts.collectives.append(Collective(name, communicator, byte_count, get_call_site(), is_replaying()))


def count_host_sync(cause: str) -> None:
    for counts in _active_counts:
        counts.host_syncs.append(HostSync(cause, get_call_site()))


def count_replay() -> None:
    for counts in _active_counts:
        counts.replay_count += 1
