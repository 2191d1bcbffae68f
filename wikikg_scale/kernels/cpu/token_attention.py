"""Equation 1: the total self-attention that each of an entity's tokens receives."""

from typing import Any, NamedTuple

import numpy as np
from numba import get_num_threads, prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_all, view_as_array
from wikikg_scale.kernels.cpu.losses import exp
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    advance,
    get_pointer,
    inline,
    kernel,
    load,
    select_if_less,
    store,
    subroutine,
)
from wikikg_scale.kernels.cpu.weighted_sums import (
    ENTITY_CHUNK_SIZE,
    add_scaled,
    choose_task_count,
    dot_unrolled,
    pad_to_lanes,
    reduce_copies,
)
from wikikg_scale.kernels.neighbourhoods import LOGIT_BOUND, MAX_TOKENS, CompositionInputs

PAIR_CAPACITY = MAX_TOKENS**2 + LANES


class _EntityTokens(NamedTuple):
    """The `size` tokens of one entity, and a task's scratch memory [size, size] for their pairs."""

    size: int
    token: Pointer
    frequency: Pointer
    logits: Pointer
    affinity: Pointer


@inline
def _get_query(table: Pointer, dim: int, token: int) -> Pointer:
    return advance(table, 2 * token * dim)


@inline
def _get_key(table: Pointer, dim: int, token: int) -> Pointer:
    return advance(table, (2 * token + 1) * dim)


@subroutine
def _compute_affinities(entity: _EntityTokens, keys: Pointer, dim: int) -> None:
    for i in range(entity.size):
        query = _get_query(keys, dim, entity.token[i])
        for j in range(entity.size):
            entity.logits[i * entity.size + j] = dot_unrolled(query, _get_key(keys, dim, entity.token[j]), dim)
    for pair in range(0, entity.size * entity.size, LANES):
        logits = load(entity.logits, pair, LANES)
        clamped = select_if_less(
            logits, -LOGIT_BOUND, -LOGIT_BOUND, select_if_less(logits, LOGIT_BOUND, logits, LOGIT_BOUND)
        )
        store(entity.affinity, pair, LANES, exp(clamped))


@inline
def _attend_entity(entity: _EntityTokens, keys: Pointer, dim: int, out: Pointer) -> None:
    _compute_affinities(entity, keys, dim)
    for i in range(entity.size):
        if entity.frequency[i] > 0:
            affinity = advance(entity.affinity, i * entity.size)
            scale = entity.frequency[i] / dot_unrolled(affinity, entity.frequency, entity.size)
            for j in range(entity.size):
                out[j] += scale * affinity[j] * entity.frequency[j]


@inline
def _attend_entity_backward(entity: _EntityTokens, keys: Pointer, dim: int, gradient: Pointer, out: Pointer) -> None:
    _compute_affinities(entity, keys, dim)
    for i in range(entity.size):
        if entity.frequency[i] > 0:
            attention = advance(entity.affinity, i * entity.size)
            scale = 1 / dot_unrolled(attention, entity.frequency, entity.size)
            for j in range(entity.size):
                attention[j] *= scale * entity.frequency[j]
            mean = dot_unrolled(attention, gradient, entity.size)
            for j in range(entity.size):
                if abs(entity.logits[i * entity.size + j]) <= LOGIT_BOUND:
                    grad_logit = entity.frequency[i] * attention[j] * (gradient[j] - mean)
                    add_scaled(
                        _get_query(out, dim, entity.token[i]), _get_key(keys, dim, entity.token[j]), grad_logit, dim
                    )
                    add_scaled(
                        _get_key(out, dim, entity.token[j]), _get_query(keys, dim, entity.token[i]), grad_logit, dim
                    )


@subroutine
def _run_task(task: int, task_count: int, arrays: Any, grad_keys: Pointer, is_backward: bool) -> None:
    """Process one task's entities. `weights` is the forward output, or its gradient if `is_backward`."""
    starts, token, frequency, keys, weights = arrays
    scratch = np.zeros((2, PAIR_CAPACITY), keys.dtype)
    dim = keys.shape[2]
    logits = get_pointer(scratch)
    affinity = advance(get_pointer(scratch), PAIR_CAPACITY)
    for chunk in range(task * ENTITY_CHUNK_SIZE, len(starts) - 1, task_count * ENTITY_CHUNK_SIZE):
        for i in range(chunk, min(chunk + ENTITY_CHUNK_SIZE, len(starts) - 1)):
            begin = starts[i]
            entity = _EntityTokens(
                starts[i + 1] - begin,
                advance(get_pointer(token), begin),
                advance(get_pointer(frequency), begin),
                logits,
                affinity,
            )
            if entity.size == 1 and not is_backward:
                weights[begin] = frequency[begin]
            elif entity.size > 1 and is_backward:
                _attend_entity_backward(entity, get_pointer(keys), dim, advance(get_pointer(weights), begin), grad_keys)
            elif entity.size > 1:
                _attend_entity(entity, get_pointer(keys), dim, advance(get_pointer(weights), begin))
    scratch[0, 0] = 0  # keeps the buffer alive: numba frees an array after its last use


@kernel
def _attend_tokens(arrays: Any, grad_keys: Any, is_backward: bool) -> None:
    for task in prange(len(grad_keys)):
        _run_task(np.int64(task), len(grad_keys), arrays, get_pointer(grad_keys[task]), is_backward)


def _view_arguments(inputs: CompositionInputs, keys: Tensor, weights: Tensor) -> tuple[np.ndarray, ...]:
    return view_all([inputs.starts, inputs.token, inputs.frequency, keys, weights])


def attend_tokens(inputs: CompositionInputs, keys: Tensor) -> Tensor:
    keys = pad_to_lanes(keys.unflatten(1, (2, -1)))
    weights = keys.new_zeros(len(inputs.token))
    _attend_tokens(
        _view_arguments(inputs, keys, weights), view_as_array(keys.new_empty(get_num_threads(), 0, 0, 0)), False
    )
    return weights


def attend_tokens_backward(inputs: CompositionInputs, keys: Tensor, gradient: Tensor) -> Tensor:
    padded = pad_to_lanes(keys.unflatten(1, (2, -1)))
    copies = keys.new_zeros(choose_task_count(len(inputs.token), len(keys)), *padded.shape)
    _attend_tokens(_view_arguments(inputs, padded, gradient), view_as_array(copies), True)
    return reduce_copies(copies)[..., : keys.shape[1] // 2].flatten(1)
