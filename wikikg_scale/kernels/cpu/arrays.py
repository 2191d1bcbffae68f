"""Zero-copy conversion of tensors to NumPy arrays for numba."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def view_as_array(tensor: Tensor) -> np.ndarray:
    """Return an array that shares memory with `tensor`. bfloat16 is viewed as uint16.

    The kernels use pointer arithmetic, so `tensor` must be contiguous.
    """
    if not tensor.is_contiguous():
        raise ValueError(
            f"Expected a contiguous tensor, got shape {tuple(tensor.shape)} with strides {tensor.stride()}."
        )
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def view_all(tensors: Iterable[Tensor]) -> tuple[np.ndarray, ...]:
    return tuple(map(view_as_array, tensors))
