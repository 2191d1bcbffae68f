"""Simulated NCCL collectives, implemented with gloo."""

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tests.simulated_gpu.counts import count_collective
from tests.simulated_gpu.memory import disable_simulation, is_on_device, iter_tensors, record_access, record_stream
from tests.simulated_gpu.streams import Event, Stream, Timestamp, enqueue, host, synchronize_host, use_stream
from tests.simulated_gpu.violations import report_violation

TENSOR_COLLECTIVES = {  # names of the input and output arguments
    "all_reduce": ("tensor", "tensor"),
    "broadcast": ("tensor", "tensor"),
    "all_to_all_single": ("input", "output"),
    "all_gather": ("tensor", "tensor_list"),
}
OBJECT_COLLECTIVES = ("all_gather_object", "broadcast_object_list", "barrier")
GROUP_FUNCTIONS = ("init_process_group", "new_group", "destroy_process_group")
ORIGINALS = {name: getattr(dist, name) for name in (*TENSOR_COLLECTIVES, *OBJECT_COLLECTIVES, *GROUP_FUNCTIONS)}


@dataclass
class Communicator:
    backend: str  # the backend that the caller requested
    stream: Stream = field(default_factory=Stream)  # runs the asynchronous collectives
    last_use: Timestamp | None = None
    graphs: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # graphs that captured its collectives


_communicators: dict[str, Communicator] = {}


def _get_group_name(group: dist.ProcessGroup | None) -> str:
    return (group or dist.group.WORLD).group_name


class Work:
    """Handle of an asynchronous collective. `wait` blocks the current stream, not the host."""

    def __init__(self, finished: Event) -> None:
        self.finished = finished

    def wait(self) -> bool:
        self.finished.wait()
        return True


def _record_collective(name: str, communicator: str, sent: list[Tensor], received: list[Tensor]) -> None:
    """Record a collective. Concurrent NCCL communicators can deadlock, as ranks may run them in different orders."""
    for other, state in _communicators.items():
        if other != communicator and state.last_use and not host.stream.is_ordered_after(state.last_use):
            report_violation(
                f"{name} may overlap with a collective on another communicator at {state.last_use.call_site}"
            )
    _communicators[communicator].last_use = record_access(sent, received)
    count_collective(name, communicator, sum(x.nbytes for x in sent))


def _run_collective(name: str, arguments: dict[str, Any]) -> None:
    sent, received = (list(iter_tensors(arguments[x])) for x in TENSOR_COLLECTIVES[name])
    _record_collective(name, _get_group_name(arguments.get("group")), sent, received)
    ORIGINALS[name](**arguments)


def _simulate_nccl(name: str, arguments: dict[str, Any], communicator: Communicator) -> Work | None:
    tensors = list(iter_tensors(arguments))
    if not all(map(is_on_device, tensors)):
        report_violation(f"NCCL {name} received a CPU tensor")
    if not all(x.is_contiguous() and x.dtype != torch.int16 for x in tensors):
        report_violation(f"NCCL {name} requires contiguous tensors and does not support int16")
    if host.capture:
        if not communicator.last_use:
            report_violation("the first collective initialises the communicator and cannot be captured")
        communicator.graphs.add(host.capture)
    if not arguments.pop("async_op", False):
        return enqueue(_run_collective, name, arguments)
    communicator.stream.wait_stream(host.stream)
    for tensor in tensors:
        record_stream(tensor, communicator.stream)
    with use_stream(communicator.stream):
        enqueue(_run_collective, name, arguments)
        return Work(host.stream.record_event())


def _simulate_gloo(name: str, arguments: dict[str, Any]) -> Any:
    """Run a gloo collective, which stages device tensors through host memory."""
    sent, received = (list(iter_tensors(arguments[x])) for x in TENSOR_COLLECTIVES[name])
    if any(map(is_on_device, sent)):
        record_access(sent, received)
        synchronize_host(f"gloo {name}")
    count_collective(name, _get_group_name(arguments.get("group")), sum(x.nbytes for x in sent))
    return ORIGINALS[name](**arguments)


def _wrap_collective(name: str) -> Callable[..., Any]:
    @disable_simulation()
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(inspect.signature(ORIGINALS[name]).bind(*args, **kwargs).arguments)
        group = _get_group_name(arguments.get("group"))
        backend = _communicators[group].backend
        if name in OBJECT_COLLECTIVES:
            if "gloo" in backend:
                count_collective(name, group, 0)
            else:
                _record_collective(name, group, [], [])
                synchronize_host(name)
            return ORIGINALS[name](*args, **kwargs)
        if "nccl" in backend and ("gloo" not in backend or any(map(is_on_device, iter_tensors(arguments)))):
            return _simulate_nccl(name, arguments, _communicators[group])
        return _simulate_gloo(name, arguments)

    return call


@disable_simulation()
def init_process_group(backend: str | None = None, device_id: object = None, **options: Any) -> None:
    ORIGINALS["init_process_group"]("gloo", **options)
    _communicators[_get_group_name(None)] = Communicator(backend or "nccl")


@disable_simulation()
def new_group(*args: Any, backend: str | None = None, device_id: object = None, **options: Any) -> dist.ProcessGroup:
    group = ORIGINALS["new_group"](*args, **options)
    _communicators[_get_group_name(group)] = Communicator(backend or get_backend())
    return group


def get_backend(group: dist.ProcessGroup | None = None) -> str:
    return _communicators[_get_group_name(group)].backend


def destroy_process_group(group: dist.ProcessGroup | None = None) -> None:
    for name in [_get_group_name(group)] if group else list(_communicators):
        if any(graph.nodes for graph in _communicators.pop(name).graphs):
            report_violation(
                "NCCL hangs if a group is destroyed while a live graph holds its collectives (pytorch#115388)"
            )
    ORIGINALS["destroy_process_group"](group)


PATCHES = {
    **{name: _wrap_collective(name) for name in (*TENSOR_COLLECTIVES, *OBJECT_COLLECTIVES)},
    **{x.__name__: x for x in (init_process_group, new_group, get_backend, destroy_process_group)},
}
