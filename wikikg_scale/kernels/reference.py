"""The kernels in plain PyTorch, for any device. The numba and Triton backends are tested against these."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from wikikg_scale.kernels import hashing
from wikikg_scale.kernels.algebra import conjugate, measure, multiply, unit, unit_length
from wikikg_scale.kernels.form import CONSTANT_PART, Form, OperandTerm, Operator
from wikikg_scale.kernels.interface import (
    Gradients,
    NormRegulariser,
    Operands,
    OperandSpec,
    OptimiserParams,
    QueryGroups,
    RowState,
    ScheduleColumn,
    Scores,
    SortedSlots,
    Spans,
)
from wikikg_scale.kernels.reference_encoder import *  # noqa: F403
from wikikg_scale.kernels.unfused import UnfusedPipeline, compute_loss_by_autograd

hash_counters = hashing.hash_counters
permute_indices = hashing.permute_indices


def _compute_operand(term: OperandTerm, number_type: Operator, parts: Tensor) -> Tensor:
    if term.part == CONSTANT_PART:
        return torch.full_like(parts[:, 0], term.factor)
    x = parts[:, term.part]
    x = unit(x, number_type) if term.unit else x
    x = conjugate(x, number_type) if term.conjugate else x
    return term.factor * x


def _compute_operands(spec: OperandSpec, parts: Tensor, side: Tensor) -> Operands:
    tail_operands, head_operands = (
        [_compute_operand(OperandTerm(*term), spec.number_type, parts) for term in terms]
        for terms in spec.terms.tolist()
    )
    predicts_heads = side[:, None] == 1
    return Operands(
        *(head.where(predicts_heads, tail) for tail, head in zip(tail_operands, head_operands, strict=True))
    )


def make_operands(spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor) -> Operands:
    return _compute_operands(spec, relations[relation], side)


@torch.enable_grad()
def make_operands_backward(
    spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor, gradient: Operands
) -> Tensor:
    parts = relations[relation].requires_grad_()
    return torch.autograd.grad(torch.stack(_compute_operands(spec, parts, side)), parts, torch.stack(gradient))[0]


def _gather_embeddings(groups: QueryGroups) -> tuple[list[Tensor], Tensor]:
    """Gather the query entity, target and candidate embeddings, and a mask [G, C] of the candidates in range."""
    row_indices = groups.candidate_ids - groups.first_row
    is_present = (row_indices >= 0) & (row_indices < len(groups.candidate_embeddings))
    embeddings = [
        groups.pair_embeddings[groups.query_entity],
        groups.pair_embeddings[groups.target],
        groups.candidate_embeddings[row_indices * is_present],
    ]
    return embeddings, is_present


def _score_embeddings(
    form: Form, operands: Operands, embeddings: list[Tensor], is_valid: Tensor, is_present: Tensor
) -> Scores:
    if form.unit_rows:
        embeddings = [unit_length(x) for x in embeddings]
    query = multiply(embeddings[0], operands.query[:, None], form.query_operator) + operands.offset[:, None]
    target, candidates = (multiply(x, operands.candidate[:, None], form.candidate_operator) for x in embeddings[1:])
    # Targets and candidates share one reduction, so that equal embeddings get bitwise equal scores.
    compared = torch.cat([target[:, :, None], candidates[:, None].expand(-1, query.shape[1], -1, -1)], 2)
    scores = measure(form.metric, query[:, :, None], compared).where(is_valid[:, :, None], 0)
    return Scores(scores[:, :, 0].contiguous(), scores[:, :, 1:].where(is_present[:, None], 0))


def compute_scores(form: Form, groups: QueryGroups) -> Scores:
    embeddings, is_present = _gather_embeddings(groups)
    return _score_embeddings(form, groups.operands, embeddings, groups.query_entity >= 0, is_present)


@torch.enable_grad()
def compute_scores_backward(form: Form, groups: QueryGroups, gradient: Scores, extra_row_count: int = 0) -> Gradients:
    embeddings, is_present = _gather_embeddings(groups)
    leaves = [x.detach().requires_grad_() for x in (*groups.operands, *embeddings)]
    scores = _score_embeddings(form, Operands(*leaves[:3]), leaves[3:], groups.query_entity >= 0, is_present)
    leaf_gradients = torch.autograd.grad(scores, leaves, gradient, materialize_grads=True)
    slot_gradients = torch.cat([x.flatten(0, 1) for x in leaf_gradients[3:]])
    return Gradients(
        Operands(*(x.contiguous() for x in leaf_gradients[:3])), pad(slot_gradients, (0, 0, 0, extra_row_count))
    )


def mask_known_targets(negative: Tensor, candidate_ids: Tensor, known_targets: Spans) -> None:
    if not len(known_targets.values):
        return
    ids = candidate_ids[:, None]
    end = known_targets.end[:, :, None]
    low, high = known_targets.begin[:, :, None].expand_as(negative), end.expand_as(negative)
    last_index = len(known_targets.values) - 1
    for _ in range(int((known_targets.end - known_targets.begin).max()).bit_length()):
        middle = (low + high) // 2
        is_below = (known_targets.values[middle.clamp(max=last_index)] < ids) & (low < high)
        low, high = (middle + 1).where(is_below, low), high.where(is_below, middle)
    negative.masked_fill_((low < end) & (known_targets.values[low.clamp(max=last_index)] == ids), -torch.inf)


compute_loss_and_gradients = UnfusedPipeline(
    compute_scores, mask_known_targets, compute_loss_by_autograd, compute_scores_backward
).compute_loss_and_gradients


@torch.enable_grad()
def add_regularisation(
    regulariser: NormRegulariser, groups: QueryGroups, weight: Tensor, losses: Tensor, gradients: Gradients
) -> None:
    pairs = groups.pair_embeddings[torch.stack([groups.query_entity, groups.target])].requires_grad_()
    operands = torch.stack(groups.operands).requires_grad_()
    penalties = weight * (
        regulariser.compute_penalty(pairs).sum(0) + regulariser.compute_penalty(operands).sum(0)[:, None]
    )
    grad_pairs, grad_operands = torch.autograd.grad(penalties.sum(), (pairs, operands))
    losses += penalties.detach()
    gradients.slots[: 2 * weight.numel()] += grad_pairs.flatten(0, 2)
    for gradient, penalty_gradient in zip(gradients.operands, grad_operands, strict=True):
        gradient += penalty_gradient


def count_higher_scores(scores: Scores) -> Tensor:
    positive = scores.positive[..., None]
    return (scores.negative > positive).sum(-1) + (scores.negative >= positive).sum(-1)


def sort_indices(indices: Tensor) -> SortedSlots:
    return SortedSlots(*indices.sort(stable=True))


def apply_adam_catch_up(state: RowState, order: SortedSlots, params: OptimiserParams) -> None:
    rows = order.rows[order.rows >= 0].unique()
    rows = rows[state.last_step[rows] > 0]
    last_step = state.last_step[rows].long()
    at_last_step, at_step, at_elapsed = (
        params.schedule[x].T[..., None] for x in (last_step, params.completed_steps, params.completed_steps - last_step)
    )
    momentum_decay = at_elapsed[ScheduleColumn.BETA1_POWER] * (
        at_last_step[ScheduleColumn.RESET_STEP] == at_step[ScheduleColumn.RESET_STEP]
    )
    drift = (
        at_last_step[ScheduleColumn.DRIFT]
        - momentum_decay / at_elapsed[ScheduleColumn.BETA2_POWER].sqrt() * at_step[ScheduleColumn.DRIFT]
    )
    drift_epsilon = at_last_step[ScheduleColumn.DRIFT_EPSILON] - momentum_decay * at_step[ScheduleColumn.DRIFT_EPSILON]
    # Exact when sqrt(v) is much larger or much smaller than epsilon, and a close approximation in between.
    displacement = (
        drift * state.exp_avg[rows] / (state.exp_avg_sq[rows].sqrt() + params.epsilon * drift / drift_epsilon)
    )
    state.weights[rows] -= (
        (params.learning_rate_scale * displacement).where(drift_epsilon > 0, 0).to(state.weights.dtype)
    )


def _begin_update(
    state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams
) -> tuple[Tensor, ...]:
    """Sum the gradients by row, add weight decay, and record this step in `state.last_step`.

    Returns the unique rows, their gradients, this step's schedule entry, and the decay factors of their moments.
    """
    is_valid = order.rows >= 0
    rows, inverse = order.rows[is_valid].unique(return_inverse=True)
    last_step = state.last_step[rows].long()
    elapsed = params.completed_steps + 1 - last_step
    valid_gradients = slot_gradients[order.slots[is_valid]]
    gradient = slot_gradients.new_zeros(len(rows), slot_gradients.shape[1]).index_add_(0, inverse, valid_gradients)
    gradient += state.weights[rows] * elapsed[:, None] * params.weight_decay
    at_step = params.schedule[params.completed_steps + 1][0]
    has_moments = params.schedule[last_step, ScheduleColumn.RESET_STEP] == at_step[ScheduleColumn.RESET_STEP]
    moment_decay = params.schedule[elapsed] * has_moments[:, None]
    state.last_step[rows] = (params.completed_steps + 1).int()
    return rows, gradient, at_step, moment_decay.T[..., None].to(slot_gradients.dtype)


def apply_adam_update(state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams) -> None:
    rows, gradient, at_step, moment_decay = _begin_update(state, order, slot_gradients, params)
    beta1, beta2 = params.schedule[1, ScheduleColumn.BETA1_POWER], params.schedule[1, ScheduleColumn.BETA2_POWER]
    exp_avg = state.exp_avg[rows] = (
        moment_decay[ScheduleColumn.BETA1_POWER] * state.exp_avg[rows] + (1 - beta1) * gradient
    )
    exp_avg_sq = state.exp_avg_sq[rows] = (
        moment_decay[ScheduleColumn.BETA2_POWER] * state.exp_avg_sq[rows] + (1 - beta2) * gradient**2
    )
    step_size = (
        params.learning_rate_scale * at_step[ScheduleColumn.LEARNING_RATE] / at_step[ScheduleColumn.BIAS_CORRECTION1]
    )
    state.weights[rows] -= (
        step_size * exp_avg / ((exp_avg_sq / at_step[ScheduleColumn.BIAS_CORRECTION2]).sqrt() + params.epsilon)
    )


def apply_row_wise_update(state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams) -> None:
    rows, gradient, at_step, moment_decay = _begin_update(state, order, slot_gradients, params)
    increment = (1 - params.schedule[1, ScheduleColumn.BETA2_POWER]) * gradient.square().mean(1, keepdim=True)
    exp_avg_sq = state.exp_avg_sq[rows] = moment_decay[ScheduleColumn.BETA2_POWER] * state.exp_avg_sq[rows] + increment
    step_size = params.learning_rate_scale * at_step[ScheduleColumn.LEARNING_RATE]
    state.weights[rows] -= (
        step_size * gradient / ((exp_avg_sq / at_step[ScheduleColumn.BIAS_CORRECTION2]).sqrt() + params.epsilon)
    )


def sum_rows(row_count: int, order: SortedSlots, slot_gradients: Tensor) -> Tensor:
    is_valid = order.rows >= 0
    valid_gradients = slot_gradients[order.slots[is_valid]]
    return slot_gradients.new_zeros(row_count, slot_gradients.shape[1]).index_add_(
        0, order.rows[is_valid], valid_gradients
    )


def fill_uniform(key: int, ids: Tensor, bound: float, out: Tensor) -> None:
    columns = torch.arange(out.shape[1], device=out.device)
    for chunk_ids, chunk in zip(ids.split(1 << 14), out.split(1 << 14), strict=True):
        chunk.copy_(hashing.draw_centred_integer(hash_counters(key, chunk_ids)[:, None], columns)).mul_(bound / 2**24)
