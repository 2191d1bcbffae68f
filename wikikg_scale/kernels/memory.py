"""Tensor allocation for large tables and memory-mapped arrays."""

import math
import mmap
import warnings
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

HUGE_PAGE_BYTES = 1 << 21


def allocate_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a zero-filled table. On a CPU, request huge pages, since random row accesses miss the TLB otherwise."""
    byte_count = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or byte_count < HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, byte_count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # the operating system may lack transparent huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def to_read_only_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """Wrap a memory-mapped `array` in a tensor that must not be written. Shares memory on a CPU; copies to a GPU."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array).to(device)
