"""The self-adversarial and softmax losses with their gradients, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.interface import LossInputs, Scores
from wikikg_scale.losses import compute_softmax_loss

EXCLUDED = tl.constexpr(float("-inf"))


@triton.jit
def _compute_softplus_and_sigmoid(x: tl.tensor) -> tl.tuple:
    """Compute log(1 + exp(x)) and its derivative without overflow."""
    exp_negative_abs = tl.exp(-tl.abs(x))
    denominator = 1 + exp_negative_abs
    rounding_error = exp_negative_abs - (denominator - 1)  # adding this back gives the accuracy of log1p
    softplus = tl.maximum(x, 0) + (tl.log(denominator) + rounding_error / denominator)
    return softplus, tl.where(x > 0, 1, exp_negative_abs) / denominator


@triton.jit
def _load_negatives(
    starts: tl.tuple, columns: tl.tensor, is_valid: tl.tensor, candidate_count: tl.tensor, logit_scale: tl.tensor
) -> tl.tuple:
    """Load the negative scores, with 0 where excluded, and their logits. `starts` points to scores and log priors."""
    mask = is_valid & (columns < candidate_count)
    score, log_prior = tl.load(starts[0] + columns, mask, other=EXCLUDED), tl.load(starts[1] + columns, mask, other=0)
    is_excluded = score == EXCLUDED
    score = tl.where(is_excluded, 0, score)
    return score, tl.where(is_excluded, EXCLUDED, logit_scale * score + log_prior)


@triton.jit(do_not_specialize=["total_query_count", "query_count"])
def _compute_loss(
    positive: tl.tensor, negative: tl.tensor, weights: tl.tensor, log_priors: tl.tensor,
    out: tl.tensor, grad_positive: tl.tensor, grad_negative: tl.tensor,
    total_query_count: tl.tensor, query_count: tl.tensor, candidate_count: tl.tensor, margin: tl.float64,
    temperature: tl.float64,
    SOFTMAX: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = out.dtype.element_ty
    shift, logit_scale = tl.full((), margin, DTYPE), tl.full((), temperature, DTYPE)
    query = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column_offsets = tl.arange(0, COLUMNS)[None, :]
    is_valid = query < total_query_count
    starts = negative + query * candidate_count, log_priors + query // query_count * candidate_count
    positive_score, weight = tl.load(positive + query, is_valid, other=0), tl.load(weights + query, is_valid, other=0)

    max_logit = logit_scale * positive_score if SOFTMAX else tl.full((ROWS, 1), -1e30, DTYPE)
    for begin in range(0, candidate_count, COLUMNS):
        tile_logits = _load_negatives(starts, begin + column_offsets, is_valid, candidate_count, logit_scale)[1]
        max_logit = tl.maximum(max_logit, tl.max(tile_logits, 1, keep_dims=True))
    exp_sum = tl.full((ROWS, 1), 0, DTYPE)
    for begin in range(0, candidate_count, COLUMNS):
        tile_logits = _load_negatives(starts, begin + column_offsets, is_valid, candidate_count, logit_scale)[1]
        exp_sum += tl.sum(tl.exp(tile_logits - max_logit), 1, keep_dims=True)
    if SOFTMAX:
        total = exp_sum + tl.exp(logit_scale * positive_score - max_logit)
        loss, derivative = tl.log(total) + (max_logit - logit_scale * positive_score), logit_scale * exp_sum / total
    else:
        total = tl.where(exp_sum == 0, 1, exp_sum)
        weight = weight / 2
        loss, derivative = _compute_softplus_and_sigmoid(-shift - positive_score)

    for begin in range(0, candidate_count, COLUMNS):
        columns = begin + column_offsets
        score, logit = _load_negatives(starts, columns, is_valid, candidate_count, logit_scale)
        negative_weight = tl.exp(logit - max_logit) / total
        if SOFTMAX:
            negative_weight *= logit_scale
        else:
            softplus, sigmoid = _compute_softplus_and_sigmoid(shift + score)
            loss += tl.sum(negative_weight * softplus, 1, keep_dims=True)
            negative_weight *= sigmoid
        tl.store(
            grad_negative + query * candidate_count + columns,
            weight * negative_weight,
            is_valid & (columns < candidate_count),
        )
    tl.store(out + query, weight * loss, is_valid)
    tl.store(grad_positive + query, -weight * derivative, is_valid)


def compute_loss(inputs: LossInputs, scores: Scores) -> tuple[Tensor, Scores]:
    """Compute each query's weighted loss [G, Q] and the gradient of their sum with respect to `scores`."""
    out = torch.empty_like(scores.positive)
    gradient = Scores(*map(torch.empty_like, scores))
    candidate_count = scores.negative.shape[-1]
    tile = choose_tile(out, min(max(candidate_count, 32), 1024), 4, warps=4)
    _compute_loss[(triton.cdiv(out.numel(), tile.rows),)](
        *scores, inputs.weight, inputs.log_prior, out, *gradient, out.numel(), out.shape[1], candidate_count,
        float(inputs.settings.margin), float(inputs.settings.temperature),
        SOFTMAX=inputs.loss is compute_softmax_loss, **tile.options,
    )  # fmt: skip
    return out, gradient
