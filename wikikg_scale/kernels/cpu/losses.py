"""The loss of one query with its gradient. Negatives that score -inf are excluded."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from wikikg_scale.kernels.cpu import simd
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    blend_lanes,
    inline,
    load,
    negate,
    reduce_sum,
    select_if_equal,
    select_if_less,
    splat,
    store,
    subroutine,
)
from wikikg_scale.kernels.jit import INLINE_OPTIONS

MIN_EXP_ARGUMENT = -40.0
"""Below this the float32 `exp` returns 0. The true value is negligible, and products with it would be denormal."""


def exp(x: Vector) -> Vector:
    """Compute exp(x) for x <= 80."""


def _log1p(x: Vector) -> Vector:
    """Compute log(1 + x) for 0 <= x <= 1."""


@overload(exp, jit_options=INLINE_OPTIONS, strict=False)
def _overload_exp(x: Any) -> Any:
    def evaluate_series(x: Vector) -> Vector:
        clamped = select_if_less(x, MIN_EXP_ARGUMENT, MIN_EXP_ARGUMENT, x)
        exponent = simd.round_to_nearest(clamped * 1.4426950408889634)
        r = clamped - exponent * 0.693359375 + exponent * 2.12194440e-4  # log(2), split in two for precision
        taylor = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
        return select_if_less(x, MIN_EXP_ARGUMENT, 0, taylor * simd.compute_power_of_two(exponent))

    return evaluate_series if x.dtype == types.float32 else lambda x: simd.exact_exp(x)


@overload(_log1p, jit_options=INLINE_OPTIONS, strict=False)
def _overload_log1p(x: Any) -> Any:
    def evaluate_series(x: Vector) -> Vector:
        z = x / (x + 2)  # log(1 + x) = 2 atanh(z)
        s = z * z
        return z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11))))))

    return evaluate_series if x.dtype == types.float32 else lambda x: simd.exact_log(x + 1)


@inline
def _compute_softplus_and_sigmoid(x: Vector) -> tuple[Vector, Vector]:
    exp_negative_abs = exp(negate(absolute(x)))
    return select_if_less(x, 0, 0, x) + _log1p(exp_negative_abs), select_if_less(x, 0, exp_negative_abs, 1) / (
        exp_negative_abs + 1
    )


@inline
def _load_scores(scores: Pointer, k: int, count: int) -> Vector:
    return blend_lanes(load(scores, k, count - k), count - k, splat(scores, -np.inf))


@inline
def _load_logits(scores: Pointer, log_prior: Pointer, k: int, count: int, temperature: float) -> Vector:
    x = _load_scores(scores, k, count)
    return select_if_equal(x, -np.inf, x, x * temperature + load(log_prior, k, count - k))


@inline
def _exponentiate_logits(
    scores: Pointer, log_prior: Pointer, count: int, temperature: float, lower_bound: float, out: Pointer
) -> tuple[float, float]:
    """Write `exp(logit - max_logit)` to `out`. Returns `max_logit`, which is at least `lower_bound`, and the sum."""
    lane_maxima, sums = splat(scores, lower_bound), splat(scores, 0)
    for k in range(0, count, LANES):
        x = _load_logits(scores, log_prior, k, count, temperature)
        lane_maxima = select_if_less(lane_maxima, x, x, lane_maxima)
    max_logit = simd.reduce_max(lane_maxima)
    for k in range(0, count, LANES):
        x = _load_logits(scores, log_prior, k, count, temperature)
        exponential = select_if_equal(x, -np.inf, 0, exp(x - max_logit))
        store(out, k, count - k, exponential)
        sums = sums + exponential
    return max_logit, reduce_sum(sums)


@subroutine
def compute_adversarial_loss(
    positive: float,
    scores: Pointer,
    log_prior: Pointer,
    count: int,
    margin: float,
    temperature: float,
    weight: float,
    out: Pointer,
) -> tuple[float, float]:
    """Return the weighted self-adversarial loss and d(loss)/d(`positive`). Write d(loss)/d(`scores`) to `out`."""
    exp_sum = _exponentiate_logits(scores, log_prior, count, temperature, -np.inf, out)[1]
    scale = weight / 2 / max(exp_sum, 1)
    sums = splat(scores, 0)
    for k in range(0, count, LANES):
        negative_weight = load(out, k, count - k) * scale
        softplus, sigmoid = _compute_softplus_and_sigmoid(_load_scores(scores, k, count) + margin)
        sums = sums + negative_weight * softplus
        store(out, k, count - k, negative_weight * sigmoid)
    softplus, sigmoid = _compute_softplus_and_sigmoid(splat(scores, -margin - positive))
    return reduce_sum(sums) + weight / 2 * simd.extract_first_lane(softplus), -weight / 2 * simd.extract_first_lane(
        sigmoid
    )


@subroutine
def compute_softmax_loss(
    positive: float, scores: Pointer, log_prior: Pointer, count: int, temperature: float, weight: float, out: Pointer
) -> tuple[float, float]:
    """Return the weighted softmax cross-entropy and d(loss)/d(`positive`). Write d(loss)/d(`scores`) to `out`."""
    max_logit, exp_sum = _exponentiate_logits(scores, log_prior, count, temperature, temperature * positive, out)
    logit = temperature * positive - max_logit
    denominator = exp_sum + math.exp(logit)
    for k in range(0, count, LANES):
        store(out, k, count - k, load(out, k, count - k) * (weight * temperature / denominator))
    return weight * (math.log(denominator) - logit), -weight * temperature * exp_sum / denominator
