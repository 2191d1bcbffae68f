"""Sparse optimiser steps. Values that depend on the step are read on the device, from `OptimiserParams.schedule`."""

import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.gpu.segment_sum import SEGMENT_SIZES, prepare_segments, sum_segment
from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.interface import OptimiserParams, RowState, ScheduleColumn, SortedSlots

LEARNING_RATE, BIAS_CORRECTION1, BIAS_CORRECTION2, RESET_STEP, DRIFT, DRIFT_EPSILON, BETA1_POWER, BETA2_POWER = (
    tl.constexpr(int(x)) for x in ScheduleColumn
)
SCHEDULE_STRIDE = tl.constexpr(len(ScheduleColumn))


@triton.jit(do_not_specialize=["slot_count"])
def _catch_up_rows(
    weights: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, last_steps: tl.tensor, rows: tl.tensor,
    slot_count: tl.tensor, schedule: tl.tensor, completed_steps: tl.tensor, epsilon: tl.float64,
    learning_rate_scale: tl.float64,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    position = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = tl.load(rows + position, position < slot_count, other=-1)
    is_first_slot = (row >= 0) & (
        row != tl.load(rows + position - 1, (position > 0) & (position < slot_count), other=-1)
    )
    step = tl.load(completed_steps)
    last_step = tl.load(last_steps + row, is_first_slot, other=0).to(tl.int64)
    at_last_step = schedule + last_step * SCHEDULE_STRIDE
    at_step = schedule + step * SCHEDULE_STRIDE
    at_elapsed = schedule + (step - last_step) * SCHEDULE_STRIDE
    momentum_decay = tl.where(
        tl.load(at_last_step + RESET_STEP) == tl.load(at_step + RESET_STEP), tl.load(at_elapsed + BETA1_POWER), 0
    )
    drift = tl.load(at_last_step + DRIFT) - momentum_decay * tl.rsqrt(tl.load(at_elapsed + BETA2_POWER)) * tl.load(
        at_step + DRIFT
    )
    drift_epsilon = tl.load(at_last_step + DRIFT_EPSILON) - momentum_decay * tl.load(at_step + DRIFT_EPSILON)
    needs_update = (last_step > 0) & (last_step < step) & (drift_epsilon > 0)
    scaled_epsilon = (drift * epsilon / tl.where(needs_update, drift_epsilon, 1)).to(weights.dtype.element_ty)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index, mask = row * DIM + columns, needs_update & (columns < DIM)
    direction = tl.load(exp_avg + index, mask, other=0) / (
        tl.sqrt(tl.load(exp_avg_sq + index, mask, other=1)) + scaled_epsilon
    )
    tl.store(
        weights + index,
        tl.load(weights + index, mask) - (drift * learning_rate_scale).to(scaled_epsilon.dtype) * direction,
        mask,
    )


@triton.jit
def _update_moment(
    moment: tl.tensor, value: tl.tensor, powers: tl.tensor, elapsed: tl.tensor, has_moments: tl.tensor
) -> tl.tensor:
    """Update a moving average over `elapsed` steps, of which only the last has a non-zero `value`.

    `powers` points to the schedule column of the moment's beta. If `has_moments` is false, the old moment is discarded.
    """
    decay = tl.where(has_moments, tl.load(powers + elapsed * SCHEDULE_STRIDE), 0)
    one_minus_beta = 1 - tl.load(powers + SCHEDULE_STRIDE)
    return decay.to(value.dtype) * moment + one_minus_beta.to(value.dtype) * value


@triton.jit(do_not_specialize=SEGMENT_SIZES)
def _update_rows(
    weights: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, last_steps: tl.tensor,
    rows: tl.tensor, slots: tl.tensor, carries: tl.tensor, slot_count: tl.tensor, chunk_size: tl.tensor,
    gradients: tl.tensor, schedule: tl.tensor, completed_steps: tl.tensor, epsilon: tl.float64,
    learning_rate_scale: tl.float64, weight_decay: tl.float64,
    ADAM: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Launch with one program per sorted slot. The program of a segment's first slot updates the row."""
    DTYPE: tl.constexpr = weights.dtype.element_ty
    position = tl.program_id(0).to(tl.int64)
    row, slot = tl.load(rows + position), tl.load(slots + position)
    next_row = tl.load(rows + position + 1, position + 1 < slot_count, other=-1)
    if (row >= 0) & (row != tl.load(rows + position - 1, position > 0, other=-1)):
        columns = tl.arange(0, COLUMNS)[None, :]
        index = row * DIM + columns
        in_bounds = columns < DIM
        step = tl.load(completed_steps) + 1
        last_step = tl.load(last_steps + row).to(tl.int64)
        x = tl.load(weights + index, in_bounds, other=0)
        if ADAM:
            m, v = tl.load(exp_avg + index, in_bounds, other=0), tl.load(exp_avg_sq + index, in_bounds, other=0)
        else:
            v = tl.load(exp_avg_sq + row)
        g = tl.load(gradients + slot * DIM + columns, in_bounds, other=0)
        if next_row == row:  # most rows have only one slot
            segments = rows, slots, carries, slot_count, chunk_size
            g += sum_segment(row, position + 1, segments, gradients, True, DIM, ROWS, COLUMNS)
        g += x * ((step - last_step).to(tl.float64) * weight_decay).to(DTYPE)
        at_step = schedule + step * SCHEDULE_STRIDE
        has_moments = tl.load(schedule + last_step * SCHEDULE_STRIDE + RESET_STEP) == tl.load(at_step + RESET_STEP)
        step_size = (tl.load(at_step + LEARNING_RATE) * learning_rate_scale).to(DTYPE)
        v = _update_moment(
            v, g * g if ADAM else tl.sum(g * g) / DIM, schedule + BETA2_POWER, step - last_step, has_moments
        )
        tl.debug_barrier()  # all threads must read the row's scalars before any thread overwrites them
        if ADAM:
            g = _update_moment(m, g, schedule + BETA1_POWER, step - last_step, has_moments)
            step_size /= tl.load(at_step + BIAS_CORRECTION1).to(DTYPE)
            tl.store(exp_avg + index, g, in_bounds)
            tl.store(exp_avg_sq + index, v, in_bounds)
        else:
            tl.store(exp_avg_sq + row, v)
        denominator = tl.sqrt(v / tl.load(at_step + BIAS_CORRECTION2).to(DTYPE))
        tl.store(weights + index, x - step_size * g / (denominator + tl.full((), epsilon, DTYPE)), in_bounds)
        tl.store(last_steps + row, step.to(tl.int32))


def apply_adam_catch_up(state: RowState, order: SortedSlots, params: OptimiserParams) -> None:
    slot_count = len(order.rows)
    embedding_dim = state.weights.shape[1]
    tile = choose_tile(state.weights, min(embedding_dim, 256), 8, warps=4)
    _catch_up_rows[triton.cdiv(slot_count, tile.rows), triton.cdiv(embedding_dim, tile.columns)](
        *state, order.rows, slot_count, params.schedule, params.completed_steps, float(params.epsilon),
        float(params.learning_rate_scale),
        DIM=embedding_dim, **tile.options,
    )  # fmt: skip


def _launch_update(
    state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams, is_adam: bool
) -> None:
    segments, tile = prepare_segments(order, slot_gradients)
    float_args = float(params.epsilon), float(params.learning_rate_scale), float(params.weight_decay)
    _update_rows[(len(order.rows),)](
        *state, *segments, slot_gradients, params.schedule, params.completed_steps, *float_args, ADAM=is_adam,
        DIM=slot_gradients.shape[1], **tile.options,
    )  # fmt: skip


def apply_adam_update(state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams) -> None:
    _launch_update(state, order, slot_gradients, params, is_adam=True)


def apply_row_wise_update(state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams) -> None:
    _launch_update(state, order, slot_gradients, params, is_adam=False)
