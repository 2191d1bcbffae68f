"""numba compilation options, and a disk cache that is invalidated when a callee's source changes."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from wikikg_scale.kernels.pipelines import EntryPointPipeline, SubroutinePipeline

SUBROUTINE_OPTIONS: Any = {
    "pipeline_class": SubroutinePipeline,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
}
"""The `njit` options of a function that is called only from other compiled code."""
INLINE_OPTIONS: Any = {**SUBROUTINE_OPTIONS, "forceinline": True}


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` with `njit(nogil=True, **options)` and cache the machine code on disk.

    numba invalidates a cache entry only when the function's own file changes. The cached name therefore includes a
    digest of every module in the function's directory and under `kernels/`, where its callees must be defined.
    """
    function.__qualname__ += f"_{_compute_source_digest(Path(inspect.getfile(function)).parent)}"
    options["no_cfunc_wrapper"] = True
    return njit(nogil=True, cache=True, pipeline_class=EntryPointPipeline, **options)(function)


@cache
def _compute_source_digest(directory: Path) -> str:
    paths = sorted({*directory.glob("*.py"), *Path(__file__).parent.rglob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def compile_serial_kernel(function: Callable[..., Any]) -> Any:
    """Compile a single-threaded entry point that allocates nothing, and so needs no reference counting.

    It releases the GIL, so Python threads can run it in parallel. That compiles several times as fast as `prange`.
    """
    return compile_cached(function, error_model="numpy", _nrt=False)


def compile_subroutine(function: Callable[..., Any]) -> Any:
    """Compile a function that allocates nothing and is called only from other compiled code."""
    options: dict[str, Any] = {**SUBROUTINE_OPTIONS, "_nrt": False}
    return njit(**options)(function)


def make_record_dtype(**fields: Any) -> np.dtype:
    """Return an aligned structured dtype, whose `fields` compiled code accesses as attributes."""
    return np.dtype(list(fields.items()), align=True)
