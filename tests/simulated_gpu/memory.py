"""Simulated device memory: CPU storage tagged with an `Allocation` that tracks accesses per stream."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_gpu.streams import Stream, Timestamp, host
from tests.simulated_gpu.violations import report_violation

_pending_uses: dict[Stream, list[Timestamp]] = defaultdict(list)
"""For each stream, the last uses by other streams of memory that has been freed to this stream's pool."""


@contextmanager
def disable_simulation() -> Iterator[None]:
    """Treat every tensor as a plain CPU tensor, for the simulator's internal computations."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.autocast("cpu", enabled=False):
        yield


def iter_tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(item)


class TensorView(NamedTuple):
    """A tensor's layout within its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def from_tensor(tensor: Tensor) -> "TensorView":
        return TensorView(tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def as_tensor(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)

    def select_bytes(self, byte_mask: Tensor) -> Tensor:
        """Return the entries of `byte_mask` [storage bytes] that this view covers."""
        item_size = self.dtype.itemsize
        return byte_mask.as_strided(
            (*self.shape, item_size), (*(item_size * x for x in self.strides), 1), item_size * self.offset
        )


def _views_overlap(first: TensorView, second: TensorView, storage_bytes: int) -> bool:
    with disable_simulation():
        byte_mask = torch.zeros(storage_bytes, dtype=torch.bool)
        first.select_bytes(byte_mask).fill_(True)
        return bool(second.select_bytes(byte_mask).any())


class Access(NamedTuple):
    view: TensorView
    is_write: bool


class Allocation:
    """Access history of one storage.

    PyTorch's caching allocator returns freed memory to the allocating stream's pool without waiting for other streams.
    """

    def __init__(self) -> None:
        self.pool = None if host.capture else host.stream  # a CUDA graph has a private pool
        self.recorded_streams: set[Stream] = set()  # streams passed to `record_stream`
        self.accesses: dict[Stream, dict[Access, Timestamp]] = defaultdict(dict)
        self.last_use: dict[Stream, Timestamp] = {}
        for timestamp in _pending_uses.pop(self.pool, []):
            if not host.stream.is_ordered_after(timestamp):
                report_violation(
                    f"allocation may reuse freed memory that another stream still uses at {timestamp.call_site}"
                )

    def __del__(self) -> None:
        for stream, timestamp in self.last_use.items():
            if self.pool not in (None, stream) and stream not in self.recorded_streams:
                _pending_uses[self.pool].append(timestamp)

    def add_access(self, access: Access, current: Timestamp, storage_bytes: int) -> None:
        for stream, last_use in self.last_use.items():
            if not current.stream.is_ordered_after(last_use):
                self._check_for_race(access, current, self.accesses[stream], storage_bytes)
        self.accesses[current.stream][access] = current
        self.last_use[current.stream] = current

    @staticmethod
    def _check_for_race(
        access: Access, current: Timestamp, other_accesses: dict[Access, Timestamp], storage_bytes: int
    ) -> None:
        for other, earlier in other_accesses.items():
            conflict = (access.is_write or other.is_write) and not current.stream.is_ordered_after(earlier)
            if conflict and _views_overlap(access.view, other.view, storage_bytes):
                report_violation(f"race with another stream, which accesses the same memory at {earlier.call_site}")


def get_allocation(tensor: Tensor) -> Allocation | None:
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "allocation", None)


def is_on_device(tensor: Tensor) -> bool:
    return get_allocation(tensor) is not None


def mark_on_device(tensor: Tensor) -> None:
    """Tag a newly created tensor as device memory."""
    tensor.untyped_storage().allocation = Allocation()
    if host.capture:
        host.capture.retain_storage(tensor.untyped_storage())


def record_stream(tensor: Tensor, stream: Stream) -> None:
    """Replacement for `Tensor.record_stream`: freed memory is not reused until `stream` has finished with it."""
    get_allocation(tensor).recorded_streams.add(stream)


def poison_tensor(tensor: Tensor) -> None:
    """Fill uninitialised memory with NaN or an out-of-bounds index, so that reading it is detected."""
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    else:
        tensor.untyped_storage().fill_(1 if tensor.dtype == torch.bool else 0x55)


def record_access(read: Iterable[Tensor], written: Iterable[Tensor]) -> Timestamp:
    """Record one operation on the current stream, and report any race with another stream."""
    current = host.stream.next_timestamp()
    with torch._C.DisableTorchFunction():
        for tensors, is_write in ((read, False), (written, True)):
            for tensor in filter(is_on_device, tensors):
                access = Access(TensorView.from_tensor(tensor), is_write)
                get_allocation(tensor).add_access(access, current, tensor.untyped_storage().nbytes())
    return current
