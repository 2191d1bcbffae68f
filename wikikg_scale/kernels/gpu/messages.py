"""Equations 4 to 6: each program computes edge attention and aggregates messages for one destination node."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.neighbourhoods import Block, EdgeWeights, Messages


@triton.jit
def _compute_uniform_weight(source: tl.tensor, start: tl.tensor, end: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Compute 1 / the number of unmasked edges in [start, end)."""
    unmasked_count = tl.full((), 0, tl.int32)
    while start < end:
        edge = start + tl.arange(0, 128)
        unmasked_count += tl.sum((tl.load(source + edge, edge < end, other=-1) >= 0).to(tl.int32))
        start += 128
    return 1 / tl.maximum(unmasked_count, 1).to(DTYPE)


@triton.jit
def _load_endpoint_attention(
    endpoint_attention: tl.tensor, is_tail: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Load the column of W_att for each edge's head or tail."""
    return tl.load(endpoint_attention + is_tail * DIM + columns, columns < DIM, other=0)


@triton.jit
def _compute_attention(
    node_embedding: tl.tensor, neighbour: tl.tensor, relation: tl.tensor, endpoint_attention: tl.tensor,
    logits: tl.tensor, columns: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute the attention factor of each edge: twice the sigmoid of its logit."""
    products = node_embedding * _load_endpoint_attention(
        endpoint_attention, relation & 1, columns, DIM
    ) + neighbour * _load_endpoint_attention(endpoint_attention, 1 - (relation & 1), columns, DIM)
    return 2 / (1 + tl.exp(-tl.sum(products, 1, keep_dims=True) - tl.load(logits + (relation >> 1))))


@triton.jit
def _sum_edges(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True)


@triton.jit
def _aggregate(
    starts: tl.tensor, sources: tl.tensor, directed_relations: tl.tensor, embeddings: tl.tensor,
    gates: tl.tensor, shifts: tl.tensor, endpoint_attention: tl.tensor, logits: tl.tensor, residual: tl.tensor,
    concatenated: tl.tensor,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    node = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    start = tl.load(starts + node)
    end = tl.load(starts + node + 1)
    in_bounds = columns < DIM
    node_embedding = tl.load(embeddings + node * DIM + columns, in_bounds, other=0)
    uniform_weight = _compute_uniform_weight(sources, start, end, node_embedding.dtype)
    shift_sum = tl.zeros_like(node_embedding)
    outgoing = tl.zeros_like(node_embedding)
    incoming = tl.zeros_like(node_embedding)
    while start < end:
        edge = start + tl.arange(0, ROWS)[:, None]
        source = tl.load(sources + edge, edge < end, other=-1)
        relation = tl.load(directed_relations + edge, edge < end, other=0)
        mask = (source >= 0) & in_bounds
        weight = uniform_weight
        neighbour = tl.load(embeddings + source * DIM + columns, mask, other=0)
        if endpoint_attention is not None:
            weight = uniform_weight * _compute_attention(
                node_embedding, neighbour, relation, endpoint_attention, logits, columns, DIM
            )
        message = weight * neighbour * tl.load(gates + relation * DIM + columns, mask, other=0)
        outgoing += _sum_edges(tl.where(relation & 1 == 0, message, 0))
        incoming += _sum_edges(tl.where(relation & 1 == 1, message, 0))
        shift_sum += _sum_edges(weight * tl.load(shifts + relation * DIM + columns, mask, other=0))
        start += ROWS
    tl.store(residual + node * DIM + columns, node_embedding + shift_sum, in_bounds)
    tl.store(concatenated + 3 * node * DIM + columns, node_embedding, in_bounds)
    tl.store(concatenated + (3 * node + 1) * DIM + columns, outgoing, in_bounds)
    tl.store(concatenated + (3 * node + 2) * DIM + columns, incoming, in_bounds)


@triton.jit
def _aggregate_backward(
    starts: tl.tensor, sources: tl.tensor, directed_relations: tl.tensor, embeddings: tl.tensor,
    gates: tl.tensor, shifts: tl.tensor, endpoint_attention: tl.tensor, logits: tl.tensor, residual: tl.tensor,
    concatenated: tl.tensor, grad_embeddings: tl.tensor, grad_gates: tl.tensor, grad_shifts: tl.tensor,
    grad_endpoint_attention: tl.tensor, grad_logits: tl.tensor,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Backpropagate `_aggregate`. Here `residual` and `concatenated` hold the gradients of those outputs."""
    node = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    start = tl.load(starts + node)
    end = tl.load(starts + node + 1)
    in_bounds = columns < DIM
    node_embedding = tl.load(embeddings + node * DIM + columns, in_bounds, other=0)
    grad_residual = tl.load(residual + node * DIM + columns, in_bounds, other=0)
    grad_self = tl.load(concatenated + 3 * node * DIM + columns, in_bounds, other=0)
    grad_node = grad_residual + grad_self.to(node_embedding.dtype)
    uniform_weight = _compute_uniform_weight(sources, start, end, node_embedding.dtype)
    grad_head_attention = tl.zeros_like(node_embedding)
    grad_tail_attention = tl.zeros_like(node_embedding)
    while start < end:
        edge = start + tl.arange(0, ROWS)[:, None]
        source = tl.load(sources + edge, edge < end, other=-1)
        relation = tl.load(directed_relations + edge, edge < end, other=0)
        mask, relation_offsets, is_incoming = (source >= 0) & in_bounds, relation * DIM + columns, relation & 1
        neighbour = tl.load(embeddings + source * DIM + columns, mask, other=0)
        message_pointers = concatenated + (3 * node + 1 + is_incoming) * DIM + columns
        grad_message = tl.load(message_pointers, mask, other=0).to(node_embedding.dtype)
        gated = grad_message * tl.load(gates + relation_offsets, mask, other=0)
        weight = uniform_weight
        grad_neighbour = gated * weight
        if endpoint_attention is not None:
            attention = _compute_attention(
                node_embedding, neighbour, relation, endpoint_attention, logits, columns, DIM
            )
            weight = uniform_weight * attention
            grad_weight_terms = gated * neighbour + grad_residual * tl.load(shifts + relation_offsets, mask, other=0)
            grad_logit = tl.sum(grad_weight_terms, 1, keep_dims=True) * weight * (1 - attention / 2)
            grad_neighbour = gated * weight + grad_logit * _load_endpoint_attention(
                endpoint_attention, 1 - is_incoming, columns, DIM
            )
            grad_node += _sum_edges(
                grad_logit * _load_endpoint_attention(endpoint_attention, is_incoming, columns, DIM)
            )
            grad_head_attention += _sum_edges(grad_logit * tl.where(is_incoming == 1, neighbour, node_embedding))
            grad_tail_attention += _sum_edges(grad_logit * tl.where(is_incoming == 1, node_embedding, neighbour))
            tl.atomic_add(grad_logits + (relation >> 1), grad_logit, source >= 0, sem="relaxed")
        tl.atomic_add(grad_embeddings + source * DIM + columns, grad_neighbour, mask, sem="relaxed")
        tl.atomic_add(grad_gates + relation_offsets, grad_message * neighbour * weight, mask, sem="relaxed")
        tl.atomic_add(
            grad_shifts + relation_offsets, grad_residual * weight + tl.zeros_like(neighbour), mask, sem="relaxed"
        )
        start += ROWS
    tl.atomic_add(grad_embeddings + node * DIM + columns, grad_node, in_bounds, sem="relaxed")
    if endpoint_attention is not None:
        tl.atomic_add(grad_endpoint_attention + columns, grad_head_attention, in_bounds, sem="relaxed")
        tl.atomic_add(grad_endpoint_attention + DIM + columns, grad_tail_attention, in_bounds, sem="relaxed")


def aggregate_messages(
    block: Block, embeddings: Tensor, weights: EdgeWeights, concatenated_dtype: torch.dtype
) -> Messages:
    node_count = len(block.starts) - 1
    embedding_dim = embeddings.shape[1]
    messages = Messages(
        embeddings.new_empty(node_count, embedding_dim),
        embeddings.new_empty(node_count, 3 * embedding_dim, dtype=concatenated_dtype),
    )
    _aggregate[(node_count,)](
        *block, embeddings, *weights, *messages, DIM=embedding_dim, **choose_tile(embeddings, embedding_dim, 16).options
    )
    return messages


def aggregate_messages_backward(
    block: Block, embeddings: Tensor, weights: EdgeWeights, gradient: Messages
) -> tuple[Tensor, EdgeWeights]:
    grad_embeddings = torch.zeros_like(embeddings)
    embedding_dim = embeddings.shape[1]
    grad_weights = EdgeWeights._make(None if x is None else torch.zeros_like(x) for x in weights)
    _aggregate_backward[(len(gradient.residual),)](
        *block, embeddings, *weights, *gradient, grad_embeddings, *grad_weights, DIM=embedding_dim,
        **choose_tile(embeddings, embedding_dim, 8).options,
    )  # fmt: skip
    return grad_embeddings, grad_weights
