"""Equations 4 to 6: edge attention and message aggregation, fused into one pass over each neighbour's embedding."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import get_num_threads, prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_all, view_as_array
from wikikg_scale.kernels.cpu.bfloat16 import from_bfloat16, to_pointer_dtype
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    add_to,
    advance,
    copy_row,
    fill_zeros,
    get_pointer,
    inline,
    kernel,
    load,
    prefetch,
    reduce_sum,
    splat,
    store,
    subroutine,
)
from wikikg_scale.kernels.cpu.weighted_sums import (
    ENTITY_CHUNK_SIZE,
    add_scaled,
    choose_task_count,
    dot_unrolled,
    reduce_copies,
)
from wikikg_scale.kernels.neighbourhoods import Block, EdgeWeights, Messages

PREFETCH_DISTANCE = 6


class _WeightPointers(NamedTuple):
    """Pointers to `EdgeWeights`, or to their gradients."""

    gates: Pointer
    shifts: Pointer
    endpoint_attention: Pointer
    logits: Pointer


class _MessageArgs(NamedTuple):
    dim: int
    edge_count: int
    has_attention: bool
    starts: Pointer
    source: Pointer
    directed_relation: Pointer
    embeddings: Pointer
    residual: Pointer  # the output in the forward pass, and its gradient in the backward pass
    concatenated: Pointer
    weights: _WeightPointers


@inline
def _get_weight_pointers(weights: Any) -> _WeightPointers:
    return _WeightPointers(
        get_pointer(weights[0]), get_pointer(weights[1]), get_pointer(weights[2]), get_pointer(weights[3])
    )


@inline
def _build_args(arrays: Any, weights: Any) -> _MessageArgs:
    starts, source, directed_relation, embeddings, residual, concatenated = arrays
    return _MessageArgs(
        embeddings.shape[1], len(source), len(weights[2]) > 0, get_pointer(starts), get_pointer(source),
        get_pointer(directed_relation), get_pointer(embeddings), get_pointer(residual), get_pointer(concatenated),
        _get_weight_pointers(weights),
    )  # fmt: skip


@inline
def _get_row(args: _MessageArgs, table: Pointer, row: int) -> Pointer:
    return advance(table, row * args.dim)


@inline
def _compute_uniform_weight(args: _MessageArgs, node: int) -> float:
    """Compute 1 / the number of unmasked edges of `node`."""
    unmasked_count = 0
    for edge in range(args.starts[node], args.starts[node + 1]):
        unmasked_count += args.source[edge] >= 0
    return 1 / max(unmasked_count, 1)


@inline
def _compute_node_logits(args: _MessageArgs, node: int) -> tuple[float, float]:
    """Compute the destination node's term in an edge's logit, as the head and as the tail."""
    if not args.has_attention:
        return 0.0, 0.0
    node_embedding = _get_row(args, args.embeddings, node)
    head_logit = dot_unrolled(node_embedding, args.weights.endpoint_attention, args.dim)
    return head_logit, dot_unrolled(node_embedding, _get_row(args, args.weights.endpoint_attention, 1), args.dim)


@inline
def _compute_attention(args: _MessageArgs, edge: int, node_logits: tuple[float, float]) -> float:
    """Compute the attention factor of `edge`: twice the sigmoid of its logit."""
    if not args.has_attention:
        return 1.0
    directed_relation = args.directed_relation[edge]
    neighbour = _get_row(args, args.embeddings, args.source[edge])
    logit = dot_unrolled(
        neighbour, _get_row(args, args.weights.endpoint_attention, 1 - (directed_relation & 1)), args.dim
    )
    return 2 / (1 + math.exp(-logit - node_logits[directed_relation & 1] - args.weights.logits[directed_relation >> 1]))


@inline
def _add_message(
    args: _MessageArgs, edge: int, weight: float, direction_sum: Pointer, residual: Pointer, k: int, count: int
) -> None:
    row = args.directed_relation[edge] * args.dim + k
    factor = splat(direction_sum, weight)
    neighbour = load(args.embeddings, args.source[edge] * args.dim + k, count)
    add_to(direction_sum, k, count, neighbour * load(args.weights.gates, row, count) * factor)
    add_to(residual, k, count, load(args.weights.shifts, row, count) * factor)


@subroutine
def _aggregate_node(args: _MessageArgs, node: int, sums: Pointer) -> None:
    """Aggregate the messages of `node`. `sums` is scratch memory for its 3d concatenated values."""
    node_embedding, residual = _get_row(args, args.embeddings, node), _get_row(args, args.residual, node)
    copy_row(node_embedding, residual, args.dim)
    copy_row(node_embedding, sums, args.dim)
    fill_zeros(advance(sums, args.dim), 2 * args.dim)
    uniform_weight = _compute_uniform_weight(args, node)
    node_logits = _compute_node_logits(args, node)
    aligned_end = args.dim - args.dim % LANES
    for edge in range(args.starts[node], args.starts[node + 1]):
        upcoming = max(args.source[min(edge + PREFETCH_DISTANCE, args.edge_count - 1)], 0)
        prefetch(_get_row(args, args.embeddings, upcoming), args.dim)
        if args.source[edge] >= 0:
            weight = uniform_weight * _compute_attention(args, edge, node_logits)
            direction_sum = _get_row(args, sums, 1 + (args.directed_relation[edge] & 1))
            for k in range(0, aligned_end, LANES):
                _add_message(args, edge, weight, direction_sum, residual, k, LANES)
            if aligned_end < args.dim:
                _add_message(args, edge, weight, direction_sum, residual, aligned_end, args.dim - aligned_end)
    concatenated = _get_row(args, args.concatenated, 3 * node)
    for k in range(0, 3 * args.dim, LANES):
        store(concatenated, k, 3 * args.dim - k, to_pointer_dtype(concatenated, load(sums, k, 3 * args.dim - k)))


@subroutine
def _run_forward_task(task: int, arrays: Any, weights: Any, scratch: Any) -> None:
    args = _build_args(arrays, weights)
    node_count = len(arrays[0]) - 1
    for chunk in range(task * ENTITY_CHUNK_SIZE, node_count, len(scratch) * ENTITY_CHUNK_SIZE):
        for node in range(chunk, min(chunk + ENTITY_CHUNK_SIZE, node_count)):
            _aggregate_node(args, node, get_pointer(scratch[task]))


@kernel
def _aggregate(arrays: Any, weights: Any, scratch: Any) -> None:
    for task in prange(len(scratch)):
        _run_forward_task(np.int64(task), arrays, weights, scratch)


@inline
def _get_owner_task(row: int, task_count: int) -> int:
    """Return the only task that accumulates the gradient of `row`. This needs no atomics and is deterministic."""
    return ((((row >> 4) * 40503) & 0xFFFF) * task_count) >> 16


@inline
def _backpropagate_message(
    args: _MessageArgs,
    node: int,
    edge: int,
    weight: float,
    grad_embeddings: Pointer,
    out: _WeightPointers,
    k: int,
    count: int,
) -> Any:
    """Backpropagate `count` columns of one edge's message. Returns their terms of the edge weight's gradient."""
    row, index = args.directed_relation[edge] * args.dim + k, args.source[edge] * args.dim + k
    grad_concatenated = from_bfloat16(
        load(args.concatenated, (3 * node + 1 + (args.directed_relation[edge] & 1)) * args.dim + k, count)
    )
    grad_residual = load(args.residual, node * args.dim + k, count)
    neighbour = load(args.embeddings, index, count)
    gated = grad_concatenated * load(args.weights.gates, row, count)
    add_to(grad_embeddings, index, count, gated * weight)
    add_to(out.gates, row, count, grad_concatenated * neighbour * weight)
    add_to(out.shifts, row, count, grad_residual * weight)
    return gated * neighbour + grad_residual * load(args.weights.shifts, row, count)


@subroutine
def _backpropagate_edges(
    args: _MessageArgs,
    node: int,
    task: int,
    task_count: int,
    grad_embeddings: Pointer,
    out: _WeightPointers,
    grad_node_logits: Pointer,
) -> None:
    """Backpropagate the edges of `node` whose source belongs to `task`.

    The gradients of the node's two logit terms are added to `grad_node_logits` [2].
    """
    uniform_weight = _compute_uniform_weight(args, node)
    node_logits = _compute_node_logits(args, node)
    aligned_end = args.dim - args.dim % LANES
    for edge in range(args.starts[node], args.starts[node + 1]):
        upcoming = max(args.source[min(edge + PREFETCH_DISTANCE, args.edge_count - 1)], 0)
        if _get_owner_task(upcoming, task_count) == task:
            prefetch(_get_row(args, args.embeddings, upcoming), args.dim)
            prefetch(_get_row(args, grad_embeddings, upcoming), args.dim, True)
        source = args.source[edge]
        is_incoming = args.directed_relation[edge] & 1
        if source < 0 or _get_owner_task(source, task_count) != task:
            continue
        attention = _compute_attention(args, edge, node_logits)
        weight = uniform_weight * attention
        grad_weight = splat(grad_embeddings, 0)
        for k in range(0, aligned_end, LANES):
            grad_weight = grad_weight + _backpropagate_message(args, node, edge, weight, grad_embeddings, out, k, LANES)
        if aligned_end < args.dim:
            grad_weight = grad_weight + _backpropagate_message(
                args, node, edge, weight, grad_embeddings, out, aligned_end, args.dim - aligned_end
            )
        if args.has_attention:
            grad_logit = reduce_sum(grad_weight) * weight * (1 - attention / 2)
            _backpropagate_logit(args, source, 1 - is_incoming, grad_logit, grad_embeddings, out)
            out.logits[args.directed_relation[edge] >> 1] += grad_logit
            grad_node_logits[is_incoming] += grad_logit


@inline
def _backpropagate_logit(
    args: _MessageArgs, row: int, endpoint: int, grad_logit: float, grad_embeddings: Pointer, out: _WeightPointers
) -> None:
    add_scaled(
        _get_row(args, grad_embeddings, row),
        _get_row(args, args.weights.endpoint_attention, endpoint),
        grad_logit,
        args.dim,
    )
    add_scaled(
        _get_row(args, out.endpoint_attention, endpoint), _get_row(args, args.embeddings, row), grad_logit, args.dim
    )


@subroutine
def _backpropagate_node(
    args: _MessageArgs, node: int, grad_node_logits: Any, grad_embeddings: Pointer, out: _WeightPointers
) -> None:
    """Add the gradient that `node` receives as a destination. `grad_node_logits` is [task_count, T, 2]."""
    for k in range(0, args.dim, LANES):
        index, count = node * args.dim + k, args.dim - k
        grad_concatenated = from_bfloat16(load(args.concatenated, 3 * node * args.dim + k, count))
        add_to(grad_embeddings, index, count, load(args.residual, index, count) + grad_concatenated)
    for endpoint in range(2 if args.has_attention else 0):
        grad_logit = 0.0
        for task in range(len(grad_node_logits)):
            grad_logit += grad_node_logits[task, node, endpoint]
        _backpropagate_logit(args, node, endpoint, grad_logit, grad_embeddings, out)


@subroutine
def _run_backward_task(
    task: int,
    is_node_pass: bool,
    arrays: Any,
    weights: Any,
    grad_embeddings: Any,
    grad_weights: Any,
    grad_node_logits: Any,
) -> None:
    args = _build_args(arrays, weights)
    out = _get_weight_pointers(grad_weights)
    task_count, node_count = grad_node_logits.shape[:2]
    if is_node_pass:
        for node in range(node_count * task // task_count, node_count * (task + 1) // task_count):
            _backpropagate_node(args, node, grad_node_logits, get_pointer(grad_embeddings), out)
    else:
        for node in range(node_count):
            _backpropagate_edges(
                args, node, task, task_count, get_pointer(grad_embeddings), out,
                advance(get_pointer(grad_node_logits), 2 * (task * node_count + node)),
            )  # fmt: skip


@kernel
def _aggregate_backward(
    is_node_pass: bool, arrays: Any, weights: Any, grad_embeddings: Any, copies: Any, grad_node_logits: Any
) -> None:
    gates, shifts, endpoint_attention, logits = copies
    for task in prange(len(grad_node_logits)):
        grad_weights = gates[task], shifts[task], endpoint_attention[task], logits[task]
        _run_backward_task(
            np.int64(task), is_node_pass, arrays, weights, grad_embeddings, grad_weights, grad_node_logits
        )


def _fill_missing_weights(weights: EdgeWeights) -> list[Tensor]:
    """Replace the weights that are None with empty tensors."""
    gates, shifts, endpoint_attention, logits = weights
    if endpoint_attention is None or logits is None:
        return [gates, shifts, gates.new_empty(0, 0), gates.new_empty(0)]
    return [gates, shifts, endpoint_attention, logits]


def aggregate_messages(
    block: Block, embeddings: Tensor, weights: EdgeWeights, concatenated_dtype: torch.dtype
) -> Messages:
    node_count = len(block.starts) - 1
    embedding_dim = embeddings.shape[1]
    messages = Messages(
        embeddings.new_empty(node_count, embedding_dim),
        embeddings.new_empty(node_count, 3 * embedding_dim, dtype=concatenated_dtype),
    )
    scratch = embeddings.new_empty(get_num_threads(), 3 * embedding_dim + 2 * LANES)
    _aggregate(
        view_all([*block, embeddings, *messages]), view_all(_fill_missing_weights(weights)), view_as_array(scratch)
    )
    return messages


def aggregate_messages_backward(
    block: Block, embeddings: Tensor, weights: EdgeWeights, gradient: Messages
) -> tuple[Tensor, EdgeWeights]:
    task_count = choose_task_count(len(block.source), len(weights.gates))
    tables = _fill_missing_weights(weights)
    grad_embeddings = torch.zeros_like(embeddings)
    copies = [x.new_zeros(task_count, *x.shape) for x in tables]
    grad_node_logits = embeddings.new_zeros(task_count, len(gradient.residual), 2)
    inputs = view_all([*block, embeddings, *gradient]), view_all(tables)
    for is_node_pass in (False, True):
        _aggregate_backward(
            is_node_pass, *inputs, view_as_array(grad_embeddings), view_all(copies), view_as_array(grad_node_logits)
        )
    grad_weights = (None if x is None else reduce_copies(y) for x, y in zip(weights, copies, strict=True))
    return grad_embeddings, EdgeWeights._make(grad_weights)
