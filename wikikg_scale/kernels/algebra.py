"""Complex and quaternion arithmetic in PyTorch.

The last axis stores the real components in contiguous blocks: `[re | im]` or `[a | b | c | d]`.
"""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from wikikg_scale.kernels.form import SQRT_EPSILON, Metric, Operator

_make_traceable = wrap_torch_function(lambda x, operator: (x,))
"""Enables `__torch_function__` dispatch, so that `scores/tracing.py` can record the call."""


def multiply(x: Tensor, w: Tensor, operator: Operator) -> Tensor:
    """Multiply `x` by `w` elementwise under `operator`. For quaternions this is the Hamilton product."""
    if operator == Operator.IDENTITY:
        return x
    if operator == Operator.DIAGONAL:
        return x * w
    if operator == Operator.COMPLEX:
        a, b = x.chunk(2, -1)
        p, q = w.chunk(2, -1)
        return torch.cat([a * p - b * q, a * q + b * p], -1)
    a, b, c, d = x.chunk(4, -1)
    p, q, r, s = w.chunk(4, -1)
    real = a * p - b * q - c * r - d * s
    i = a * q + b * p + c * s - d * r
    j = a * r - b * s + c * p + d * q
    k = a * s + b * r - c * q + d * p
    return torch.cat([real, i, j, k], -1)


@_make_traceable
def unit(x: Tensor, operator: Operator) -> Tensor:
    """Normalise each complex number or quaternion of `x` to modulus 1."""
    components = x.unflatten(-1, (operator.block_count, -1))
    return (components * (components.square().sum(-2, keepdim=True) + SQRT_EPSILON).rsqrt()).flatten(-2)


@_make_traceable
def conjugate(x: Tensor, operator: Operator) -> Tensor:
    """Negate the imaginary components of each complex number or quaternion of `x`."""
    block_size = x.shape[-1] // operator.block_count
    return torch.cat([x[..., :block_size], -x[..., block_size:]], -1)


def unit_length(x: Tensor) -> Tensor:
    """Normalise `x` to unit L2 norm along its last axis."""
    return x * (x.square().sum(-1, keepdim=True) + SQRT_EPSILON).rsqrt()


def l1(x: Tensor) -> Tensor:
    """Compute the L1 norm of `x` along its last axis."""
    return x.abs().sum(-1)


def summed_moduli(x: Tensor) -> Tensor:
    """Sum the moduli of the complex numbers along the last axis of `x`."""
    real, imaginary = x.chunk(2, -1)
    return (real * real + imaginary * imaginary + SQRT_EPSILON).sqrt().sum(-1)


def measure(metric: Metric, query: Tensor, candidate: Tensor) -> Tensor:
    """Score `query` against `candidate`: the dot product for `Metric.DOT`, otherwise the negated distance."""
    if metric == Metric.DOT:
        return (query * candidate).sum(-1)
    return -l1(query - candidate) if metric == Metric.L1 else -summed_moduli(query - candidate)
