"""Patch `torch.cuda`, NCCL and Triton's launcher with the simulator, for the lifetime of the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from tests.simulated_gpu import collectives, graphs, launches, memory, streams
from tests.simulated_gpu.devices import DeviceMode
from tests.simulated_gpu.operators import OperatorMode
from tests.simulated_gpu.streams import host

DEVICE_PROPERTIES = SimpleNamespace(name="simulated GPU", major=9, minor=0, total_memory=80 << 30)


def _set_device(device: torch.device | int) -> None:
    host.device_index = device if isinstance(device, int) else device.index


@contextmanager
def _use_device(device: torch.device | int) -> Iterator[None]:
    previous = host.device_index
    _set_device(device)
    try:
        yield
    finally:
        host.device_index = previous


def _set_sync_debug_mode(mode: str) -> None:
    host.allow_host_sync = mode != "error"


CUDA_PATCHES = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "set_device": _set_device,
    "device": _use_device,
    "current_device": lambda: host.device_index,
    "get_device_name": lambda device=None: DEVICE_PROPERTIES.name,
    "get_device_properties": lambda device=None: DEVICE_PROPERTIES,
    "max_memory_allocated": lambda device=None: 0,
    "reset_peak_memory_stats": lambda device=None: None,
    "empty_cache": lambda: None,
    "manual_seed_all": lambda seed: None,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.use_stream,
    "current_stream": lambda device=None: host.stream,
    "synchronize": streams.synchronize,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "CUDAGraph": graphs.Graph,
    "graph": graphs.capture_graph,
    "is_current_stream_capturing": streams.is_capturing,
}


class CpuAutocast(torch.autocast):
    def __init__(self, device_type: str, *args: Any, **kwargs: Any) -> None:
        super().__init__("cpu", *args, **kwargs)


def _patch_backward() -> None:
    """Re-enable `DeviceMode` during backward. It is disabled in calls that it handles, so hooks would see the CPU."""
    run_backward = torch.autograd._engine_run_backward

    def run(*args: Any, **kwargs: Any) -> Any:
        with DeviceMode():
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run


def install_simulator(device_count: int) -> None:
    assert isinstance(tl.sum, triton.JITFunction), "Unset TRITON_INTERPRET before Triton is imported."
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)  # share compiled kernels between ranks
    torch.set_num_threads(1)
    vars(torch.cuda).update(CUDA_PATCHES, device_count=lambda: device_count)
    vars(dist).update(collectives.PATCHES)
    torch.Tensor.record_stream = memory.record_stream
    torch.autocast = CpuAutocast
    triton.runtime.driver.set_active(launches.Driver())
    triton.JITFunction.__getitem__ = launches.make_launcher
    _patch_backward()
    DeviceMode().__enter__()
    OperatorMode().__enter__()
