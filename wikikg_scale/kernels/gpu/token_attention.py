"""Equation 1: each program keeps the keys of one entity's tokens in registers and loops over their queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels import neighbourhoods
from wikikg_scale.kernels.gpu.neighbourhoods import TOKEN_CAPACITY
from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.neighbourhoods import CompositionInputs

LOGIT_BOUND = tl.constexpr(neighbourhoods.LOGIT_BOUND)


@triton.jit
def _attend_tokens(
    starts: tl.tensor, token: tl.tensor, frequencies: tl.tensor, table: tl.tensor, weights: tl.tensor,
    grad_table: tl.tensor,
    DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Run the forward pass, or the backward pass if `grad_table` is not None.

    `weights` is the output in the forward pass and its gradient in the backward pass.
    """
    query_index, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    key_index = query_index + tl.arange(0, TOKEN_CAPACITY)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    is_valid, in_bounds = key_index < end, columns < DIM
    key_offsets = (2 * tl.load(token + key_index, is_valid, other=0) + 1) * DIM + columns
    keys = tl.load(table + key_offsets, is_valid & in_bounds, other=0)
    frequency = tl.load(frequencies + key_index, is_valid, other=0)
    received, grad_keys = tl.zeros_like(frequency), tl.zeros_like(keys)
    if grad_table is not None:
        gradient = tl.load(weights + key_index, is_valid, other=0)
    while query_index < end:
        query_offsets = 2 * tl.load(token + query_index) * DIM + columns
        query = tl.load(table + query_offsets, in_bounds, other=0)
        logits = tl.sum(keys * query, 1, keep_dims=True)
        affinity = tl.exp(tl.minimum(tl.maximum(logits, -LOGIT_BOUND), LOGIT_BOUND)) * frequency
        affinity_sum = tl.sum(affinity)
        attention = affinity / tl.where(affinity_sum > 0, affinity_sum, 1)
        if grad_table is None:
            received += tl.load(frequencies + query_index) * attention
        else:
            grad_logits = tl.load(frequencies + query_index) * attention * (gradient - tl.sum(attention * gradient))
            grad_logits = tl.where(tl.abs(logits) <= LOGIT_BOUND, grad_logits, 0)
            grad_keys += grad_logits * query
            tl.atomic_add(
                grad_table + query_offsets, tl.sum(grad_logits * keys, 0, keep_dims=True), in_bounds, sem="relaxed"
            )
        query_index += 1
    if grad_table is None:
        tl.store(weights + key_index, received, is_valid)
    else:
        tl.atomic_add(grad_table + key_offsets, grad_keys, is_valid & in_bounds, sem="relaxed")


def _launch(inputs: CompositionInputs, keys: Tensor, weights: Tensor, grad_keys: Tensor | None) -> None:
    embedding_dim = keys.shape[1] // 2
    tile = choose_tile(keys, embedding_dim, 8, block_count=TOKEN_CAPACITY.value // 4)
    _attend_tokens[(len(inputs.rows),)](
        inputs.starts, inputs.token, inputs.frequency, keys, weights, grad_keys,
        DIM=embedding_dim, COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def attend_tokens(inputs: CompositionInputs, keys: Tensor) -> Tensor:
    weights = torch.empty_like(inputs.frequency)
    _launch(inputs, keys, weights, None)
    return weights


def attend_tokens_backward(inputs: CompositionInputs, keys: Tensor, gradient: Tensor) -> Tensor:
    grad_keys = torch.zeros_like(keys)
    _launch(inputs, keys, gradient, grad_keys)
    return grad_keys
