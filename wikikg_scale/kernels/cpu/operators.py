"""Apply a relation operator to one embedding, and backpropagate through it."""

import math
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core.compiler import Compiler

from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    add_to,
    copy_row,
    dot,
    load,
    negate,
    store,
)
from wikikg_scale.kernels.form import SQRT_EPSILON, Operator
from wikikg_scale.kernels.jit import INLINE_OPTIONS, SUBROUTINE_OPTIONS

IDENTITY, DIAGONAL, COMPLEX = (int(x) for x in (Operator.IDENTITY, Operator.DIAGONAL, Operator.COMPLEX))
Components = tuple[Vector, ...]

# The order of LLVM's passes decides which products of a quaternion become fused multiply-adds, and so how they round.
# numba's own pipeline optimises each function separately, which a seed's trained weights depend on.
inline: Callable[..., Any] = njit(**INLINE_OPTIONS | {"pipeline_class": Compiler})
subroutine: Callable[..., Any] = njit(**SUBROUTINE_OPTIONS | {"pipeline_class": Compiler})


@inline
def _load_complex(x: Pointer, k: int, block_size: int) -> Components:
    return load(x, k, block_size - k), load(x, k + block_size, block_size - k)


@inline
def _load_quaternion(x: Pointer, k: int, block_size: int) -> Components:
    n = block_size - k
    return load(x, k, n), load(x, k + block_size, n), load(x, k + 2 * block_size, n), load(x, k + 3 * block_size, n)


@inline
def multiply_complex(x: Components, w: Components) -> Components:
    return x[0] * w[0] - x[1] * w[1], x[0] * w[1] + x[1] * w[0]


@inline
def multiply_quaternions(x: Components, w: Components) -> Components:
    (a, b, c, d), (p, q, r, s) = x, w
    return (
        a * p - b * q - c * r - d * s,
        a * q + b * p + c * s - d * r,
        a * r - b * s + c * p + d * q,
        a * s + b * r - c * q + d * p,
    )


@inline
def _conjugate(x: Components) -> Components:
    return x[0], negate(x[1]), negate(x[2]), negate(x[3])


@inline
def _store_components(out: Pointer, k: int, block_size: int, components: Components) -> None:
    for component in range(len(components)):
        store(out, k + component * block_size, block_size - k, components[component])


@inline
def _add_components(out: Pointer, k: int, block_size: int, components: Components) -> None:
    for component in range(len(components)):
        add_to(out, k + component * block_size, block_size - k, components[component])


@inline
def _normalise(x: Pointer, out: Pointer, dim: int) -> float:
    """Write `x` with unit L2 norm to `out`, and return the scale factor."""
    scale = 1 / math.sqrt(dot(x, x, dim) + SQRT_EPSILON)
    for k in range(0, dim, LANES):
        store(out, k, dim - k, load(x, k, dim - k) * scale)
    return scale


@subroutine
def transform(operator: int, normalise: bool, dim: int, x: Pointer, w: Pointer, out: Pointer) -> None:
    """Compute `out = operator(x, w)`. If `normalise` is true, first scale `x` to unit L2 norm."""
    if normalise:
        _normalise(x, out, dim)
        x = out
    if operator == IDENTITY:
        copy_row(x, out, dim)
    elif operator == DIAGONAL:
        for k in range(0, dim, LANES):
            store(out, k, dim - k, load(x, k, dim - k) * load(w, k, dim - k))
    elif operator == COMPLEX:
        block_size = dim >> 1
        for k in range(0, block_size, LANES):
            _store_components(
                out, k, block_size, multiply_complex(_load_complex(x, k, block_size), _load_complex(w, k, block_size))
            )
    else:
        block_size = dim >> 2
        for k in range(0, block_size, LANES):
            product = multiply_quaternions(_load_quaternion(x, k, block_size), _load_quaternion(w, k, block_size))
            _store_components(out, k, block_size, product)


@subroutine
def transform_backward(
    operator: int,
    normalise: bool,
    dim: int,
    x: Pointer,
    w: Pointer,
    dy: Pointer,
    dx: Pointer,
    dw: Pointer,
    buffer: Pointer,
) -> None:
    """Backpropagate `dy` through `transform`: overwrite `dx` and accumulate into `dw`. `buffer` holds one row."""
    scale = 1.0
    if normalise:
        scale = _normalise(x, buffer, dim)
        x = buffer
    if operator == IDENTITY:
        copy_row(dy, dx, dim)
    elif operator == DIAGONAL:
        for k in range(0, dim, LANES):
            store(dx, k, dim - k, load(dy, k, dim - k) * load(w, k, dim - k))
            add_to(dw, k, dim - k, load(dy, k, dim - k) * load(x, k, dim - k))
    elif operator == COMPLEX:
        block_size = dim >> 1
        for k in range(0, block_size, LANES):
            (a, b), (p, q), dy_complex = (
                _load_complex(x, k, block_size),
                _load_complex(w, k, block_size),
                _load_complex(dy, k, block_size),
            )
            _store_components(dx, k, block_size, multiply_complex(dy_complex, (p, negate(q))))
            _add_components(dw, k, block_size, multiply_complex(dy_complex, (a, negate(b))))
    else:
        block_size = dim >> 2
        for k in range(0, block_size, LANES):
            dy_quaternion = _load_quaternion(dy, k, block_size)
            _store_components(
                dx, k, block_size, multiply_quaternions(dy_quaternion, _conjugate(_load_quaternion(w, k, block_size)))
            )
            _add_components(
                dw, k, block_size, multiply_quaternions(_conjugate(_load_quaternion(x, k, block_size)), dy_quaternion)
            )
    if normalise:
        projection = dot(dx, x, dim)
        for k in range(0, dim, LANES):
            store(dx, k, dim - k, (load(dx, k, dim - k) - load(x, k, dim - k) * projection) * scale)
