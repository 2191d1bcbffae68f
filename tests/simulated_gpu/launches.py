"""Simulated Triton launches: compile for an H100 with Triton's compiler, then emulate the PTX."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from tests.simulated_gpu.counts import count_launch
from tests.simulated_gpu.memory import disable_simulation, is_on_device, iter_tensors, record_access
from tests.simulated_gpu.ptx.executable import Executable
from tests.simulated_gpu.streams import enqueue
from tests.simulated_gpu.violations import report_violation

MAX_GRID_SIZE = (2**31 - 1, 2**16 - 1, 2**16 - 1)
MAX_SHARED_MEMORY_BYTES = 227 * 1024
FLOAT_FORMATS = {"fp32": "<f", "fp64": "<d"}

_executables: dict[str, Executable] = {}


class Driver:
    """The subset of Triton's driver interface that its compiler needs."""

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)


def _flatten_argument(type_name: Any, value: Any) -> Iterator[Tensor | int]:
    """Yield the kernel parameters for `value` of Triton type `type_name`: tensors, and scalars as bit patterns."""
    if isinstance(type_name, tuple):
        for member_type, member in zip(type_name, value, strict=True):
            yield from _flatten_argument(member_type, member)
    elif type_name.startswith("*"):
        yield value
    elif type_name in FLOAT_FORMATS:
        yield int.from_bytes(struct.pack(FLOAT_FORMATS[type_name], value), "little")
    elif type_name != "constexpr":
        yield int(value) % 2**64


def _get_executable(compiled: Any) -> Executable:
    if compiled.metadata.shared > MAX_SHARED_MEMORY_BYTES:
        report_violation(f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory, over the limit")
    if compiled.hash not in _executables:
        ptx, metadata = compiled.asm["ptx"], compiled.metadata
        _executables[compiled.hash] = Executable(ptx, metadata.num_warps, metadata.shared)
    return _executables[compiled.hash]


def _run_kernel(name: str, executable: Executable, grid: tuple[int, int, int], parameters: list[Tensor | int]) -> None:
    fault, written = executable.run(grid, parameters)
    if fault:
        report_violation(f"{name}: {fault}")
    record_access(iter_tensors(parameters), written)
    count_launch(name)


def make_launcher(function: triton.JITFunction, grid: Any) -> Callable[..., None]:
    """Replacement for `function[grid]`."""

    @disable_simulation()
    def launch(*args: Any, **kwargs: Any) -> None:
        named_arguments = dict(zip(function.arg_names, args, strict=False)) | kwargs
        for name, value in named_arguments.items():
            if any(x.numel() and not is_on_device(x) for x in iter_tensors(value)):
                report_violation(f"{function.__name__} received a CPU tensor for `{name}`")
        grid_size = (*(grid(named_arguments) if callable(grid) else grid), 1, 1)[:3]
        if any(size > max_size for size, max_size in zip(grid_size, MAX_GRID_SIZE, strict=True)):
            report_violation(f"{function.__name__} has grid {grid_size}, which exceeds {MAX_GRID_SIZE}")
        compiled = function.run(*args, grid=grid, warmup=True, **kwargs)
        signature = compiled.src.signature.items()
        parameters = [
            x for name, type_name in signature for x in _flatten_argument(type_name, named_arguments.get(name))
        ]
        if all(grid_size):
            enqueue(_run_kernel, compiled.name, _get_executable(compiled), grid_size, parameters)

    return launch
