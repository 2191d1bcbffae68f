"""Settings for the device, the kernels and the communication backend."""

from dataclasses import dataclass
from typing import Literal

from wikikg_scale.errors import require


@dataclass(frozen=True)
class RuntimeConfig:
    """The device, the kernels and the communication backend.

    Args:
        device: The device to run on. Defaults to a GPU if one is available.
        kernels: The kernel backend. Defaults to numba on a CPU and Triton on a GPU; reference is plain, slow PyTorch.
        dtype: The floating-point type of the weights.
        threads: Threads per rank. By default the job's cores on a node are divided among its ranks.
        cuda_graph: Capture the training step as a CUDA graph. Applies to the table encoder with Triton and NCCL.
        collectives: The communication backend. Defaults to NCCL on GPUs and gloo on CPUs. Setting it requires
            torchrun, and makes even a single rank exchange its rows through it. With gloo, ranks may share a GPU.
    """

    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Literal["auto", "numba", "triton", "reference"] = "auto"
    dtype: Literal["float32", "float64"] = "float32"
    threads: int | None = None
    cuda_graph: bool = True
    collectives: Literal["auto", "nccl", "gloo"] = "auto"

    def __post_init__(self) -> None:
        require(self.threads is None or self.threads >= 1, f"runtime.threads must be at least 1, not {self.threads}.")
