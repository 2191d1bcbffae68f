"""Configure a process's device, threads and process group, either permanently or within a `with` block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from wikikg_scale.distributed.world import NCCL_DEFAULTS, World, join_world
from wikikg_scale.errors import require
from wikikg_scale.kernels.backends import configure_triton_cache, load_kernels
from wikikg_scale.kernels.interface import Kernels
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.driver import reject_unusable_gpus
from wikikg_scale.machine.peak import get_peak_rss
from wikikg_scale.machine.process import (
    ONEDNN_CACHE_LIMITS,
    configure_process,
    raise_malloc_thresholds,
    set_temporary_environment,
)
from wikikg_scale.machine.threads import (
    get_local_rank,
    pin_to_cores,
    resolve_thread_count,
    set_thread_count,
    use_thread_count,
)


class Runtime(NamedTuple):
    """The ranks and the kernel backend that a computation runs on."""

    world: World
    kernels: Kernels


def select_device(name: str, allow_sharing: bool = False) -> torch.device:
    """Resolve the setting `runtime.device` to this rank's GPU or the CPU.

    Args:
        allow_sharing: Whether several ranks may use the same GPU.
    """
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reject_unusable_gpus()
        require(name == "auto", "runtime.device=cuda, but PyTorch finds no GPU. Use runtime.device=cpu.")
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    require(
        allow_sharing or get_local_rank() < gpu_count,
        f"This node has more ranks than its {gpu_count} GPUs. Lower --nproc-per-node.",
    )
    return torch.device("cuda", get_local_rank() % gpu_count)


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Make `device` current within the block, and enable autograd and disable autocast, overriding the caller."""
    is_gpu = device.type == "cuda"
    with (
        set_temporary_environment(),
        torch.cuda.device(device) if is_gpu else nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        if is_gpu:
            configure_triton_cache()
        yield


@contextmanager
def force_float32_accumulation() -> Iterator[None]:
    """Make cuBLAS reduce bfloat16 matrix products in float32, since a weight's gradient is a sum over all rows."""
    matmul = torch.backends.cuda.matmul
    was_allowed = matmul.allow_bf16_reduced_precision_reduction
    if was_allowed:
        matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        if was_allowed:
            matmul.allow_bf16_reduced_precision_reduction = True


def create_runtime(config: RuntimeConfig) -> Runtime:
    """Create a single-process runtime without configuring the process. Use it within `use_device_and_threads`."""
    device = select_device(config.device, allow_sharing=config.collectives == "gloo")
    with use_device(device):
        return Runtime(World(device), load_kernels(config.kernels, device))


@contextmanager
def use_device_and_threads(device: torch.device, thread_count: int | None) -> Iterator[None]:
    """Set the device and the thread count within the block, then restore the previous state."""
    raise_malloc_thresholds()
    with use_device(device), use_thread_count(resolve_thread_count(thread_count)):
        yield


def initialise_local_runtime(config: RuntimeConfig) -> Runtime:
    """Create a single-process runtime and configure the process permanently. For commands and benchmarks."""
    configure_process()
    device = select_device(config.device, allow_sharing=config.collectives == "gloo")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    set_thread_count(resolve_thread_count(config.threads))
    return Runtime(World(device), load_kernels(config.kernels, device))


@contextmanager
def open_distributed_runtime(config: RuntimeConfig) -> Iterator[Runtime]:
    """Create a runtime that spans all processes started by torchrun. The process's state is restored on exit."""
    single_process = create_runtime(config)
    device = single_process.world.device
    thread_count = resolve_thread_count(config.threads)
    backend = None if config.collectives == "auto" else config.collectives
    require(not backend or "RANK" in os.environ, f"runtime.collectives={backend} needs torchrun, even for one rank.")
    require(backend != "nccl" or device.type == "cuda", "runtime.collectives=nccl needs a GPU.")
    with (
        # A GPU rank is not pinned, because its cores could be on a different CPU socket from its GPU.
        pin_to_cores(thread_count) if device.type == "cpu" else nullcontext(),
        use_device_and_threads(device, thread_count),
        set_temporary_environment(ONEDNN_CACHE_LIMITS | NCCL_DEFAULTS),
        force_float32_accumulation(),
        join_world(device, backend) as world,
    ):
        yield single_process._replace(world=world)


def get_peak_memory(world: World) -> int:
    """Return the maximum over ranks of the peak bytes: allocated on a GPU, or resident with mapped files on a CPU."""
    if world.device.type == "cuda":
        return max(world.all_gather_object(torch.cuda.max_memory_allocated(world.device)))
    return max(world.all_gather_object(get_peak_rss()))
