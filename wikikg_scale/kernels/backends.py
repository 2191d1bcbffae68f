"""Load a kernel backend by name."""

import importlib
import os
import socket
from typing import cast

import torch

from wikikg_scale.errors import UserError, require
from wikikg_scale.kernels.interface import Kernels
from wikikg_scale.storage.cache import get_cache_directory
from wikikg_scale.storage.home import get_private_temporary_directory

_BACKEND_MODULES = {"numba": "cpu", "triton": "gpu", "reference": "reference"}


def configure_triton_cache() -> None:
    """Give this rank its own Triton cache directory on local disk, unless the user has chosen one.

    Processes that share a cache on a network file system fail intermittently (triton#11512).
    """
    if os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TRITON_HOME"):
        return
    directory = get_private_temporary_directory()
    if os.statvfs(directory).f_flag & os.ST_NOEXEC:  # Triton loads its launchers from the cache as shared libraries
        directory = get_cache_directory()
    rank_name = f"{socket.gethostname()}-{os.environ.get('LOCAL_RANK', 0)}"
    os.environ["TRITON_CACHE_DIR"] = str(directory / "triton" / rank_name)


def _require_triton(device: torch.device) -> None:
    """Raise `UserError` unless Triton can compile and launch a kernel on `device`."""
    try:
        from wikikg_scale.kernels.gpu import probe

        supports_device = device.type == "cuda" or probe.INTERPRETED
        if supports_device:
            probe.launch_test_kernel(device)
    except Exception as error:  # a missing package, C compiler or driver library each raises a different type
        raise UserError(
            f"Triton cannot run on {device} ({type(error).__name__}: {error}). It requires the triton package that "
            "matches this PyTorch, a C compiler and Python's headers. Install them, or use the slower PyTorch "
            "kernels with `--runtime.kernels reference`."
        ) from error
    require(
        supports_device,
        f"runtime.kernels=triton requires runtime.device=cuda, but the device is {device}. On a CPU use "
        "`--runtime.kernels numba`, or set TRITON_INTERPRET=1 to test the kernels under Triton's slow interpreter.",
    )


def load_kernels(name: str, device: torch.device) -> Kernels:
    """Import the backend `name`. `auto` selects numba on a CPU and Triton on a GPU.

    Raises `UserError` if the backend cannot run on `device`. It never falls back to a slower one.
    """
    if name == "auto":
        name = "triton" if device.type == "cuda" else "numba"
    require(
        name != "numba" or device.type == "cpu",
        f"runtime.kernels=numba requires runtime.device=cpu, but the device is {device}.",
    )
    if name == "triton":
        if device.type == "cuda":
            configure_triton_cache()
        _require_triton(device)
    return cast(Kernels, importlib.import_module(f"wikikg_scale.kernels.{_BACKEND_MODULES[name]}"))
