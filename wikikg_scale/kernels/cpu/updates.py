"""Sparse optimiser steps that sum the gradients of a row and update it in a single pass."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import get_num_threads, prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.prefetching import PREFETCH_MIN_TABLE_SIZE, prefetch_page
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    absolute,
    add_to,
    advance,
    dot,
    fetch_and_increment,
    get_pointer,
    inline,
    kernel,
    load,
    prefetch,
    select_if_less,
    sqrt,
    store,
    subroutine,
)
from wikikg_scale.kernels.interface import OptimiserParams, RowState, ScheduleColumn, SortedSlots

LEARNING_RATE, BIAS_CORRECTION1, BIAS_CORRECTION2, RESET_STEP, DRIFT, DRIFT_EPSILON, BETA1_POWER, BETA2_POWER = map(
    int, ScheduleColumn
)
SCHEDULE_COLUMN_COUNT = len(ScheduleColumn)
CATCH_UP, ADAM, ROW_WISE = range(3)
PREFETCH_DISTANCE = 4
SLOT_CHUNK_SIZE = 256
FLUSH_THRESHOLD = 1e-30
"""Moments below this are flushed to zero, because arithmetic on denormals is slow."""


class _UpdateArgs(NamedTuple):
    mode: int
    slot_count: int
    dim: int
    completed_steps: int
    epsilon: float
    learning_rate_scale: float
    weight_decay: float
    weights: Pointer
    exp_avg: Pointer
    exp_avg_sq: Pointer
    last_step: Pointer
    rows: Pointer
    slots: Pointer
    slot_gradients: Pointer
    schedule: Pointer


@inline
def _get_schedule_row(args: _UpdateArgs, step: int) -> Pointer:
    return advance(args.schedule, step * SCHEDULE_COLUMN_COUNT)


@inline
def _flush_to_zero(x: Vector) -> Vector:
    return select_if_less(absolute(x), FLUSH_THRESHOLD, 0, x)


@inline
def _catch_up_row(args: _UpdateArgs, row: int) -> None:
    last_step = args.last_step[row]
    at_last_step = _get_schedule_row(args, last_step)
    at_step = _get_schedule_row(args, args.completed_steps)
    at_elapsed = _get_schedule_row(args, args.completed_steps - last_step)
    momentum_decay = at_elapsed[BETA1_POWER] * (at_last_step[RESET_STEP] == at_step[RESET_STEP])
    drift = at_last_step[DRIFT] - momentum_decay / math.sqrt(at_elapsed[BETA2_POWER]) * at_step[DRIFT]
    drift_epsilon = at_last_step[DRIFT_EPSILON] - momentum_decay * at_step[DRIFT_EPSILON]
    if last_step > 0 and drift_epsilon > 0:
        step_size, epsilon = -args.learning_rate_scale * drift, args.epsilon * drift / drift_epsilon
        for k in range(0, args.dim, LANES):
            index, n = row * args.dim + k, args.dim - k
            displacement = load(args.exp_avg, index, n) * step_size / (sqrt(load(args.exp_avg_sq, index, n)) + epsilon)
            add_to(args.weights, index, n, displacement)


@inline
def _apply_adam(args: _UpdateArgs, row: int, gradient: Pointer, decay1: float, decay2: float) -> None:
    at_step, betas = _get_schedule_row(args, args.completed_steps + 1), _get_schedule_row(args, 1)
    correction = math.sqrt(at_step[BIAS_CORRECTION2])
    step_size = -args.learning_rate_scale * at_step[LEARNING_RATE] / at_step[BIAS_CORRECTION1] * correction
    epsilon = args.epsilon * correction
    one_minus_beta1, one_minus_beta2 = 1 - betas[BETA1_POWER], 1 - betas[BETA2_POWER]
    for k in range(0, args.dim, LANES):
        index, n = row * args.dim + k, args.dim - k
        g = load(gradient, k, n)
        exp_avg = _flush_to_zero(load(args.exp_avg, index, n) * decay1 + g * one_minus_beta1)
        exp_avg_sq = _flush_to_zero(load(args.exp_avg_sq, index, n) * decay2 + g * g * one_minus_beta2)
        store(args.exp_avg, index, n, exp_avg)
        store(args.exp_avg_sq, index, n, exp_avg_sq)
        add_to(args.weights, index, n, exp_avg * step_size / (sqrt(exp_avg_sq) + epsilon))


@inline
def _apply_row_wise(args: _UpdateArgs, row: int, gradient: Pointer, decay2: float) -> None:
    at_step = _get_schedule_row(args, args.completed_steps + 1)
    increment_scale = (1 - _get_schedule_row(args, 1)[BETA2_POWER]) / args.dim
    exp_avg_sq = decay2 * args.exp_avg_sq[row] + increment_scale * dot(gradient, gradient, args.dim)
    args.exp_avg_sq[row] = 0 if exp_avg_sq < FLUSH_THRESHOLD else exp_avg_sq
    step_size = (
        -args.learning_rate_scale
        * at_step[LEARNING_RATE]
        / (math.sqrt(exp_avg_sq / at_step[BIAS_CORRECTION2]) + args.epsilon)
    )
    for k in range(0, args.dim, LANES):
        add_to(args.weights, row * args.dim + k, args.dim - k, load(gradient, k, args.dim - k) * step_size)


@inline
def _update_row(args: _UpdateArgs, start: int, gradient: Pointer) -> None:
    """Sum the gradients of the row whose segment of sorted slots begins at `start`, and update that row."""
    row = args.rows[start]
    last_step = args.last_step[args.rows[start]]
    elapsed = args.completed_steps + 1 - last_step
    for k in range(0, args.dim, LANES):
        first_term = load(args.slot_gradients, args.slots[start] * args.dim + k, args.dim - k)
        decay_term = load(args.weights, row * args.dim + k, args.dim - k) * (args.weight_decay * elapsed)
        store(gradient, k, LANES, first_term + decay_term)
    position = start + 1
    while position < args.slot_count and args.rows[position] == row:
        for k in range(0, args.dim, LANES):
            add_to(gradient, k, LANES, load(args.slot_gradients, args.slots[position] * args.dim + k, args.dim - k))
        position += 1
    has_moments = (
        _get_schedule_row(args, last_step)[RESET_STEP] == _get_schedule_row(args, args.completed_steps + 1)[RESET_STEP]
    )
    at_elapsed = _get_schedule_row(args, elapsed)
    decay1 = at_elapsed[BETA1_POWER] if has_moments and at_elapsed[BETA1_POWER] > FLUSH_THRESHOLD else 0.0
    decay2 = at_elapsed[BETA2_POWER] if has_moments and at_elapsed[BETA2_POWER] > FLUSH_THRESHOLD else 0.0
    if args.mode == ADAM:
        _apply_adam(args, row, gradient, decay1, decay2)
    else:
        _apply_row_wise(args, row, gradient, decay2)
    args.last_step[row] = args.completed_steps + 1


@inline
def _prefetch_slot(args: _UpdateArgs, position: int) -> None:
    row = max(args.rows[position], 0)
    prefetch(advance(args.weights, row * args.dim), args.dim, True)
    prefetch(advance(args.last_step, row), 1)
    if args.mode == ROW_WISE:
        prefetch(advance(args.exp_avg_sq, row), 1)
    else:
        prefetch(advance(args.exp_avg, row * args.dim), args.dim)
        prefetch(advance(args.exp_avg_sq, row * args.dim), args.dim)
    if args.mode != CATCH_UP:
        prefetch(advance(args.slot_gradients, args.slots[position] * args.dim), args.dim)


@inline
def _prefetch_pages(args: _UpdateArgs, begin: int) -> None:
    for position in range(begin, min(begin + SLOT_CHUNK_SIZE, args.slot_count)):
        row = max(args.rows[position], 0)
        prefetch_page(advance(args.weights, row * args.dim))
        prefetch_page(advance(args.last_step, row))
        prefetch_page(advance(args.exp_avg_sq, row))
        prefetch_page(advance(args.slot_gradients, args.slots[position] * args.dim))


@subroutine
def _run_tasks(scalars: Any, arrays: Any, counter: Pointer, gradient: Pointer) -> None:
    weights, exp_avg, exp_avg_sq, last_step, rows, slots, slot_gradients, schedule = arrays
    state = get_pointer(weights), get_pointer(exp_avg), get_pointer(exp_avg_sq), get_pointer(last_step)
    args = _UpdateArgs(
        *(scalars + state + (get_pointer(rows), get_pointer(slots), get_pointer(slot_gradients), get_pointer(schedule)))
    )
    begin = fetch_and_increment(counter) * SLOT_CHUNK_SIZE
    while begin < args.slot_count:
        if args.mode == ROW_WISE and weights.size >= PREFETCH_MIN_TABLE_SIZE:
            _prefetch_pages(args, begin)
        for position in range(begin, min(begin + SLOT_CHUNK_SIZE, args.slot_count)):
            if position + PREFETCH_DISTANCE < args.slot_count:
                _prefetch_slot(args, position + PREFETCH_DISTANCE)
            # A row is updated by the task that has its first slot.
            if args.rows[position] >= 0 and (position == 0 or args.rows[position - 1] != args.rows[position]):
                if args.mode == CATCH_UP:
                    _catch_up_row(args, args.rows[position])
                else:
                    _update_row(args, position, gradient)
        begin = fetch_and_increment(counter) * SLOT_CHUNK_SIZE


@kernel
def _update_rows(int_args: Any, float_args: Any, arrays: Any, counter: Any, scratch: Any) -> None:
    for thread in prange(len(scratch)):
        _run_tasks(int_args + float_args, arrays, get_pointer(counter), get_pointer(scratch[thread]))


def _launch(mode: int, state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams) -> None:
    embedding_dim = state.weights.shape[1]
    arrays = tuple(view_as_array(x) for x in (*state, *order, slot_gradients, params.schedule))
    scratch = np.empty((get_num_threads(), embedding_dim + 2 * LANES), arrays[0].dtype)
    float_args = float(params.epsilon), float(params.learning_rate_scale), float(params.weight_decay)
    if len(state.weights):
        _update_rows(
            (mode, len(order.rows), embedding_dim, int(params.completed_steps)),
            float_args,
            arrays,
            np.zeros(1, np.int64),
            scratch,
        )


def sort_indices(indices: Tensor) -> SortedSlots:
    packed = (view_as_array(indices) << 32) | np.arange(indices.shape[-1])
    packed.sort()  # NumPy sorts plain integers with SIMD, several times faster than an argsort
    return SortedSlots(torch.from_numpy(packed >> 32), torch.from_numpy(packed & 0xFFFFFFFF))


def apply_adam_catch_up(state: RowState, order: SortedSlots, params: OptimiserParams) -> None:
    _launch(CATCH_UP, state, order, state.weights, params)


def apply_adam_update(state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams) -> None:
    _launch(ADAM, state, order, slot_gradients, params)


def apply_row_wise_update(state: RowState, order: SortedSlots, slot_gradients: Tensor, params: OptimiserParams) -> None:
    _launch(ROW_WISE, state, order, slot_gradients, params)
