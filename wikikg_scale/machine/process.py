"""Process-wide settings: environment variables and the allocator. Imports only the standard library."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
FULL_COLLECTION_THRESHOLD = 200
"""The number of collections of the middle generation between full collections. Python's default is 10."""
ONEDNN_CACHE_LIMITS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
"""The attention encoder's shapes change at every step, so oneDNN would cache 1,000 primitives and reuse none."""
SIDE_EFFECT_VARIABLES = (
    "GLOO_SOCKET_IFNAME",
    "TRITON_CACHE_DIR",
    "KMP_DUPLICATE_LIB_OK",  # this and the following are set by libraries on import
    "KMP_INIT_AT_FORK",
    "OUTDATED_IGNORE",
    "TORCHINDUCTOR_CACHE_DIR",
)
"""Environment variables that this package or its dependencies may set during a call."""


def configure_process() -> None:
    """Configure oneDNN, the garbage collector and malloc. It is irreversible, so not for a user's process."""
    # Importing PyTorch creates many objects that never become garbage. Each full collection traverses them all.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
    _set_environment_defaults(ONEDNN_CACHE_LIMITS)
    if platform.libc_ver()[0] == "glibc":  # mmap for each large temporary tensor costs more than filling it
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 96 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


@cache
def raise_malloc_thresholds() -> None:
    """Make glibc reuse large allocations without changing a setting. The Python API's `configure_process`.

    By default glibc retains twice the size of the largest block, up to 32 MB, that the program has freed.
    """
    bytes(31 << 20)  # allocated and freed without touching its pages


@contextmanager
def set_temporary_environment(variables: Mapping[str, str] = {}) -> Iterator[None]:
    """Set `variables` within the block, except those that are already set.

    On exit, unset them and any of SIDE_EFFECT_VARIABLES that was set within the block.
    """
    unset = [name for name in (*variables, *SIDE_EFFECT_VARIABLES) if name not in os.environ]
    _set_environment_defaults(variables)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def _set_environment_defaults(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
