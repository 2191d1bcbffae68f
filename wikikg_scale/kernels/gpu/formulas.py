"""Operators and metrics on tiles, shared by the forward and the backward pass.

A vector is a tuple of 1, 2 or 4 tiles, which hold the same columns of each component block. Sums of products are
written as explicit fused multiply-adds, so that their rounding does not depend on the compiler.
"""

import triton
import triton.language as tl

from wikikg_scale.kernels import form

IDENTITY, DIAGONAL, COMPLEX, QUATERNION = (tl.constexpr(int(x)) for x in form.Operator)
L1, MODULUS, DOT = (tl.constexpr(int(x)) for x in form.Metric)
SQRT_EPSILON = tl.constexpr(form.SQRT_EPSILON)


def get_metric_block_count(metric: form.Metric) -> int:
    return 2 if metric == form.Metric.MODULUS else 1


def get_form_block_count(score_form: form.Form) -> int:
    return max(
        score_form.query_operator.block_count,
        score_form.candidate_operator.block_count,
        get_metric_block_count(score_form.metric),
    )


@triton.jit
def load(
    starts: tl.tensor, columns: tl.tensor, is_valid: tl.tensor, DIM: tl.constexpr, BLOCK_COUNT: tl.constexpr
) -> tl.tuple:
    """Load `columns` of each block of the rows at `starts`. Invalid rows and out-of-range columns give 0."""
    mask = is_valid & (columns < DIM // BLOCK_COUNT)
    x = ()  # type: tl.tuple
    for i in tl.static_range(BLOCK_COUNT):
        x += (tl.load(starts + (columns + i * (DIM // BLOCK_COUNT)), mask, other=0),)
    return x


@triton.jit
def store(starts: tl.tensor, columns: tl.tensor, is_valid: tl.tensor, x: tl.tuple, DIM: tl.constexpr) -> None:
    mask = is_valid & (columns < DIM // len(x))
    for i in tl.static_range(len(x)):
        tl.store(starts + (columns + i * (DIM // len(x))), x[i], mask)


@triton.jit
def add(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    z = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        z += (x[i] + y[i],)
    return z


@triton.jit
def scale(x: tl.tuple, factor: tl.tensor) -> tl.tuple:
    y = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        y += (x[i] * factor,)
    return y


@triton.jit
def zero_invalid(x: tl.tuple, is_valid: tl.tensor) -> tl.tuple:
    """Return `x` where `is_valid` and 0 elsewhere, even where `x` is NaN."""
    y = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        y += (tl.where(is_valid, x[i], 0),)
    return y


@triton.jit
def sum_tile_rows(x: tl.tuple) -> tl.tuple:
    y = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        y += (tl.sum(x[i], 0, keep_dims=True),)
    return y


@triton.jit
def dot(x: tl.tuple, y: tl.tuple) -> tl.tensor:
    """Compute each row's dot product over the columns of the tile."""
    total = x[0] * y[0]
    for i in tl.static_range(1, len(x)):
        total = tl.fma(x[i], y[i], total)
    return tl.sum(total, len(total.shape) - 1, keep_dims=True)


@triton.jit
def rsqrt(square: tl.tensor) -> tl.tensor:
    """Compute 1 / sqrt(square), with an epsilon that keeps it finite at 0."""
    return tl.rsqrt(square + SQRT_EPSILON)


@triton.jit
def multiply(x: tl.tuple, w: tl.tuple, OPERATOR: tl.constexpr) -> tl.tuple:
    HALF: tl.constexpr = len(x) // 2
    y = ()  # type: tl.tuple
    if OPERATOR == IDENTITY:
        y += x
    elif OPERATOR == DIAGONAL:
        for i in tl.static_range(len(x)):
            y += (x[i] * w[i],)
    elif OPERATOR == COMPLEX:
        for i in tl.static_range(HALF):
            y += (tl.fma(x[i], w[i], x[i + HALF] * -w[i + HALF]),)
        for i in tl.static_range(HALF):
            y += (tl.fma(x[i], w[i + HALF], x[i + HALF] * w[i]),)
    else:
        a, b, c, d = x
        p, q, r, s = w
        y += (
            tl.fma(a, p, tl.fma(b, -q, tl.fma(c, -r, d * -s))),
            tl.fma(a, q, tl.fma(b, p, tl.fma(c, s, d * -r))),
            tl.fma(a, r, tl.fma(b, -s, tl.fma(c, p, d * q))),
            tl.fma(a, s, tl.fma(b, r, tl.fma(c, -q, d * p))),
        )
    return y


@triton.jit
def conjugate(x: tl.tuple, OPERATOR: tl.constexpr) -> tl.tuple:
    """Conjugate `x`. For y = x w, the gradients are dx = dy conjugate(w) and dw = conjugate(x) dy."""
    y = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        y += (-x[i] if (OPERATOR == QUATERNION and i > 0) or (OPERATOR == COMPLEX and i >= len(x) // 2) else x[i],)
    return y


@triton.jit
def _compute_squared_modulus(real: tl.tensor, imaginary: tl.tensor) -> tl.tensor:
    return tl.fma(real, real, imaginary * imaginary)


@triton.jit
def _compute_difference_sign(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Compute sign(x - y) as a clamped ramp, which is faster than two comparisons and exact for |x - y| >= 1e-24."""
    steepness = tl.full((), 2.0**80, x.dtype)
    ramp = tl.fma(x, steepness, y * -steepness)
    # Triton 3.6 cannot compile a float64 clamp for sm_90.
    return tl.maximum(tl.minimum(ramp, 1.0), -1.0) if x.dtype == tl.float64 else tl.clamp(ramp, -1.0, 1.0)


@triton.jit
def accumulate_score(
    total: tl.tensor, x: tl.tuple, y: tl.tuple, in_bounds: tl.tensor, METRIC: tl.constexpr
) -> tl.tensor:
    """Add each column's term of the score to `total`. Columns that are not `in_bounds` must hold zeros."""
    HALF: tl.constexpr = len(x) // 2
    if METRIC == MODULUS:
        for i in tl.static_range(HALF):
            total -= tl.where(
                in_bounds, tl.sqrt(_compute_squared_modulus(x[i] - y[i], x[i + HALF] - y[i + HALF]) + SQRT_EPSILON), 0
            )
    else:
        for i in tl.static_range(len(x)):
            total = tl.fma(x[i], y[i], total) if METRIC == DOT else total - tl.abs(x[i] - y[i])
    return total


@triton.jit
def add_score_gradient(total: tl.tuple, x: tl.tuple, y: tl.tuple, weight: tl.tensor, METRIC: tl.constexpr) -> tl.tuple:
    """Add `weight` times d(score)/d(`x`) to `total`. Swap `x` and `y` for the gradient with respect to `y`."""
    HALF: tl.constexpr = len(x) // 2
    z = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        if METRIC == DOT:
            z += (tl.fma(weight, y[i], total[i]),)
        elif METRIC == L1:
            z += (tl.fma(weight, _compute_difference_sign(y[i], x[i]), total[i]),)
        else:
            square = _compute_squared_modulus(y[i % HALF] - x[i % HALF], y[i % HALF + HALF] - x[i % HALF + HALF])
            z += (tl.fma(weight * rsqrt(square), y[i] - x[i], total[i]),)
    return z
