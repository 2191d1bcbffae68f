"""Simulated CUDA graphs. Capture executes nothing; replay reuses the captured addresses and scalar values."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.counts import count_replay
from tests.simulated_gpu.memory import TensorView, disable_simulation, is_on_device
from tests.simulated_gpu.streams import Stream, Timestamp, host, synchronize, use_stream
from tests.simulated_gpu.violations import get_call_site, override_call_site, report_violation


class TensorReference:
    """A graph's weak reference to a device tensor: like a raw pointer, it does not keep the memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self.view = TensorView.from_tensor(tensor)

    def resolve(self) -> Tensor:
        if (storage := self.storage()) is None:
            report_violation("graph replay accesses memory that was freed after capture")
        return self.view.as_tensor(storage)


def _capture_tensor(tensor: Tensor) -> TensorReference | Tensor:
    """Capture a device tensor by address, and a CPU scalar by value."""
    return TensorReference(tensor) if is_on_device(tensor) else tensor.clone()


class Node(NamedTuple):
    stream: Stream
    function: Callable[..., object]
    arguments: tuple[Any, ...]
    call_site: str


class Graph:
    """Replacement for `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.capture_stream: Stream | None = None
        self.streams: set[Stream] = set()
        self.nodes: list[Node] = []
        self.storages: list[object] = []
        self.side_streams: dict[Stream, Stream] = defaultdict(Stream)  # captured stream -> replay stream

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        if host.stream is host.streams[0]:
            report_violation("the default stream cannot be captured")
        if self.capture_stream:
            report_violation("the graph has already been captured")
        self.capture_stream = host.stream
        self.streams = {host.stream}
        host.capture = self

    def capture_end(self) -> None:
        host.capture = None

    def record(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        with disable_simulation():
            self.nodes.append(
                Node(host.stream, function, tree_map_only(Tensor, _capture_tensor, arguments), get_call_site())
            )

    def retain_storage(self, storage: object) -> None:
        """Keep memory that was allocated during capture alive for the graph's lifetime."""
        self.storages.append(storage)

    def replay(self) -> None:
        if not self.capture_stream or host.capture:
            report_violation("replay() requires a completed capture")
        count_replay()
        for node in self.nodes:
            stream = host.stream if node.stream is self.capture_stream else self.side_streams[node.stream]
            with disable_simulation(), torch.no_grad(), use_stream(stream), override_call_site(node.call_site):
                node.function(*tree_map_only(TensorReference, TensorReference.resolve, node.arguments))
        for side_stream in self.side_streams.values():
            if not host.stream.is_ordered_after(Timestamp(side_stream, side_stream.clock.get(side_stream, 0), "")):
                report_violation("capture ended with a side stream not joined to the capture stream")


@contextmanager
def capture_graph(graph: Graph, pool: object = None, stream: Stream | None = None, **options: Any) -> Iterator[None]:
    """Replacement for `torch.cuda.graph`."""
    synchronize()
    with use_stream(stream or Stream()):
        graph.capture_begin(pool, **options)
        try:
            yield
        finally:
            graph.capture_end()
