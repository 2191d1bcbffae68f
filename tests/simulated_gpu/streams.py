"""Simulated CUDA streams, events and host synchronisation.

Operations execute eagerly, in program order. Each stream has a vector clock of the operations that a real GPU is
guaranteed to have finished before the stream's next one, so race detection does not depend on timing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tests.simulated_gpu.counts import count_host_sync
from tests.simulated_gpu.violations import get_call_site, report_violation

VectorClock = dict["Stream", int]


class Timestamp(NamedTuple):
    """Identifies one operation: number `tick` on `stream`."""

    stream: "Stream"
    tick: int
    call_site: str


class Capture(Protocol):
    """A CUDA graph under capture."""

    streams: set["Stream"]

    def record(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None: ...

    def retain_storage(self, storage: object) -> None: ...


def _merge_clock(clock: VectorClock, other: VectorClock) -> None:
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Stream:
    """Replacement for `torch.cuda.Stream`."""

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.clock: VectorClock = {}
        host.streams.append(self)

    def next_timestamp(self) -> Timestamp:
        self.clock[self] = self.clock.get(self, 0) + 1
        return Timestamp(self, self.clock[self], get_call_site())

    def is_ordered_after(self, timestamp: Timestamp) -> bool:
        return timestamp.tick <= max(self.clock.get(timestamp.stream, 0), host.clock.get(timestamp.stream, 0))

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        synchronize_host("synchronize", self.clock)


class Event:
    """Replacement for `torch.cuda.Event`."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.clock: VectorClock = {}
        self.captured = False

    def record(self, stream: Stream | None = None) -> None:
        with use_stream(stream):
            self.captured = is_capturing()
            _run_or_capture(lambda: _merge_clock(self.clock, host.stream.clock))

    def wait(self, stream: Stream | None = None) -> None:
        with use_stream(stream):
            if self.captured and host.capture:
                host.capture.streams.add(host.stream)
            elif is_capturing():
                report_violation("a capturing stream waits for an event recorded outside the capture")
            _run_or_capture(lambda: _merge_clock(host.stream.clock, self.clock))

    def synchronize(self) -> None:
        synchronize_host("synchronize", self.clock)


@dataclass
class HostState:
    """State of the single host thread. `clock` holds the operations that it knows have finished."""

    stream: Stream = field(init=False)
    streams: list[Stream] = field(default_factory=list)
    clock: VectorClock = field(default_factory=dict)
    capture: Capture | None = None
    allow_host_sync: bool = True
    device_index: int = 0


host = HostState()
host.stream = Stream()


@contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    previous = host.stream
    host.stream = stream or previous
    try:
        yield
    finally:
        host.stream = previous


def is_capturing() -> bool:
    return host.capture is not None and host.stream in host.capture.streams


def _run_or_capture(function: Callable[[], None]) -> None:
    if is_capturing():
        host.capture.record(function, ())
    else:
        function()


def enqueue(function: Callable[..., object], *arguments: Any) -> None:
    """Run `function(*arguments)` on the current stream, or capture it. All its tensors must be in `arguments`."""
    if host.capture is None:
        function(*arguments)
    elif is_capturing():
        host.capture.record(function, arguments)
    else:
        report_violation("operation on a stream that has not joined the capture; graph replays would omit it")


def synchronize_host(cause: str, clock: VectorClock | None = None) -> None:
    """Block the host until the operations in `clock` (default: the current stream's) have finished."""
    if host.capture:
        report_violation(f"{cause} causes a host sync during graph capture")
    if not host.allow_host_sync:
        report_violation(f"{cause} causes a host sync under set_sync_debug_mode('error')")
    count_host_sync(cause)
    _merge_clock(host.clock, host.stream.clock if clock is None else clock)


def synchronize(device: object = None) -> None:
    synchronize_host("synchronize", {stream: stream.clock.get(stream, 0) for stream in host.streams})
