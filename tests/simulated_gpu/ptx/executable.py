"""Compile a translated kernel with the C compiler, and launch it on the emulator in emulator.c."""

import ctypes
import hashlib
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from triton.runtime.cache import get_cache_manager

from tests.simulated_gpu.ptx.parsing import parse_ptx
from tests.simulated_gpu.ptx.translation import translate_kernel

SOURCE_DIRECTORY = Path(__file__).parent
COMPILE_COMMAND = ["cc", "-shared", "-fPIC", "-pipe", "-w", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]


class Region(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("start", "stop", "element_size", "written"))


class Launch(ctypes.Structure):
    _fields_ = (
        ("run_thread", ctypes.c_void_p),
        ("register_count", ctypes.c_uint64),
        ("warp_count", ctypes.c_uint64),
        ("shared_bytes", ctypes.c_uint64),
        ("grid", ctypes.c_uint64 * 3),
        ("parameters", ctypes.POINTER(ctypes.c_uint64)),
        ("regions", ctypes.POINTER(Region)),
        ("region_count", ctypes.c_uint64),
        ("fault", ctypes.c_char_p),
        ("fault_instruction", ctypes.c_int64),
    )


class LaunchResult(NamedTuple):
    fault: str | None
    written: list[Tensor]


def _build_library(source: str, optimisation: str) -> str:
    """Compile `source` into a shared library in Triton's cache, and return its path."""
    source = (SOURCE_DIRECTORY / "emulator.h").read_text() + source
    command = [*COMPILE_COMMAND, optimisation, "-x", "c", "-", "-lm"]
    cache_manager = get_cache_manager(hashlib.sha256(repr((source, command)).encode()).hexdigest())
    if path := cache_manager.get_file("simulated.so"):
        return path
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "simulated.so")
        subprocess.run([*command, "-o", library], input=source, text=True, check=True)
        return cache_manager.put(library.read_bytes(), library.name)


@cache
def _load_emulator() -> ctypes.CDLL:
    return ctypes.CDLL(_build_library((SOURCE_DIRECTORY / "emulator.c").read_text(), "-O2"), ctypes.RTLD_GLOBAL)


def _get_regions(tensors: Iterable[Tensor]) -> list[Region]:
    """Return the address range from each tensor's first to its last element, merging ranges that overlap."""
    regions: list[Region] = []
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        stop = tensor.data_ptr() + (last_offset + 1) * tensor.element_size()
        if regions and tensor.data_ptr() < regions[-1].stop:
            regions[-1].stop = max(regions[-1].stop, stop)
            regions[-1].element_size = min(regions[-1].element_size, tensor.element_size())
        else:
            regions.append(Region(tensor.data_ptr(), stop, tensor.element_size()))
    return regions


class Executable:
    """A PTX kernel compiled for the emulator."""

    def __init__(self, ptx: str, warp_count: int, shared_bytes: int) -> None:
        self.emulator = _load_emulator()  # loaded first: the kernel's library links against its symbols
        self.kernel = parse_ptx(ptx)
        self.warp_count = warp_count
        self.shared_bytes = shared_bytes
        source, self.register_count = translate_kernel(self.kernel)
        self.library = ctypes.CDLL(_build_library(source, "-O0"))

    def run(self, grid: tuple[int, int, int], arguments: Sequence[Tensor | int]) -> LaunchResult:
        """Launch with `arguments`: tensors, and scalars as bit patterns. Triton's scratch pointers are left null."""
        values = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
        tensors = [x for x in arguments if isinstance(x, Tensor) and x.numel()]
        regions = _get_regions(tensors)
        launch = Launch(
            run_thread=ctypes.cast(self.library.run_thread, ctypes.c_void_p),
            register_count=self.register_count,
            warp_count=self.warp_count,
            shared_bytes=self.shared_bytes,
            grid=grid,
            parameters=(ctypes.c_uint64 * len(self.kernel.parameters))(*values),
            regions=(Region * len(regions))(*regions),
            region_count=len(regions),
        )
        self.emulator.run_launch(ctypes.byref(launch))
        written_ranges = [range(x.start, x.stop) for x in launch.regions[: len(regions)] if x.written]
        written = [x for x in tensors if any(x.data_ptr() in addresses for addresses in written_ranges)]
        return LaunchResult(self._describe_fault(launch), written)

    def _describe_fault(self, launch: Launch) -> str | None:
        if not launch.fault:
            return None
        if launch.fault_instruction < 0:
            return launch.fault.decode()
        instruction = self.kernel.body[launch.fault_instruction]
        return f"{launch.fault.decode()} at {instruction.source_location}, `{instruction.text}`"
