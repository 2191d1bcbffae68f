"""Check that Triton can compile and launch a kernel before any work depends on it."""

import torch
import triton
import triton.language as tl


@triton.jit
def _write_one(out: tl.tensor) -> None:
    tl.store(out, 1)


INTERPRETED = not isinstance(_write_one, triton.JITFunction)


def launch_test_kernel(device: torch.device) -> None:
    """Launch a trivial kernel, propagating any Triton error. Makes `device` the current GPU, where Triton launches."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    out = torch.zeros(1, dtype=torch.int32, device=device)
    _write_one[(1,)](out)
    if out.item() != 1:
        raise RuntimeError(f"The test kernel was launched on {device} but did not write its output.")
