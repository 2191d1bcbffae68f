"""Diagnose a mismatch between the NVIDIA driver and the CUDA version of PyTorch."""

import ctypes
import os

import torch

from wikikg_scale.errors import UserError

MIN_DRIVER_VERSIONS = {12: 525, 13: 580}
"""The minimum driver version for each major version of CUDA."""


def get_driver_version() -> str | None:
    """Return the driver version from NVML, such as "580.65.06", or None if NVML is unavailable."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(80)
    failed = nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(version, len(version))
    return None if failed else version.value.decode()


def reject_unusable_gpus() -> None:
    """Raise `UserError` if the job has a GPU and PyTorch is a CUDA build. Call it when CUDA is unavailable.

    PyTorch itself would only warn, and leave the GPUs idle. `device_count` queries NVML and not CUDA, so it still
    counts the GPUs, except for MIG instances.
    """
    has_gpus = torch.cuda.device_count() or os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    if torch.version.cuda and has_gpus:
        raise UserError(
            f"This job has a GPU, but PyTorch {torch.__version__} cannot use it. "
            f"{_format_driver_advice(torch.version.cuda)} To run on the CPU instead, set `--runtime.device cpu`."
        )


def _format_driver_advice(cuda_version: str) -> str:
    driver = get_driver_version()
    min_driver = MIN_DRIVER_VERSIONS.get(_parse_major_version(cuda_version))
    if not driver or not min_driver or _parse_major_version(driver) >= min_driver:
        return (
            f"It is built for CUDA {cuda_version}, and the NVIDIA driver version is {driver or 'unknown'}. "
            '`python -c "import torch; torch.cuda.init()"` prints the cause.'
        )
    supported_cuda = [
        major for major, minimum in MIN_DRIVER_VERSIONS.items() if minimum <= _parse_major_version(driver)
    ]
    wheel_advice = f", or install PyTorch's wheel for CUDA {max(supported_cuda)}" if supported_cuda else ""
    return (
        f"It is built for CUDA {cuda_version}, which requires NVIDIA driver {min_driver} or later, "
        f"and this node has {driver}. Update the driver{wheel_advice}."
    )


def _parse_major_version(version: str) -> int:
    return int(version.partition(".")[0])
