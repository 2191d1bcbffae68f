"""Equations 2 and 3: each program composes one entity's input embedding, or scatters its gradient to the tables."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels import neighbourhoods
from wikikg_scale.kernels.gpu.tiles import choose_tile
from wikikg_scale.kernels.neighbourhoods import CompositionInputs, CompositionTables

DEGREE_BUCKET_COUNT = tl.constexpr(neighbourhoods.DEGREE_BUCKET_COUNT)


@triton.jit
def _load_row(table: tl.tensor, row: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, COLUMNS)
    return tl.load(table + row.to(tl.int64) * DIM + columns, columns < DIM, other=0)


@triton.jit
def _add_to_row(table: tl.tensor, row: tl.tensor, term: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    columns = tl.arange(0, COLUMNS)
    tl.atomic_add(table + row.to(tl.int64) * DIM + columns, term, columns < DIM, sem="relaxed")


@triton.jit
def _pool_tokens(tokens: tl.tuple, table: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    j, end, token, weights = tokens
    total = tl.zeros((COLUMNS,), table.dtype.element_ty)
    while j < end:
        total += tl.load(weights + j) * _load_row(table, tl.load(token + j), DIM, COLUMNS)
        j += 1
    return total


@triton.jit
def _backpropagate_token(
    j: tl.tensor, tokens: tl.tuple, table: tl.tensor, grad_table: tl.tensor, gradient: tl.tensor,
    DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the gradient of token `j` to `grad_table`, and return the gradient of its weight."""
    _, _, token, weights = tokens
    _add_to_row(grad_table, tl.load(token + j), tl.load(weights + j) * gradient, DIM, COLUMNS)
    return tl.sum(gradient * _load_row(table, tl.load(token + j), DIM, COLUMNS))


@triton.jit
def _compute_pooling_weights(
    rows: tl.tensor, similarity: tl.tensor, scores: tl.tensor, first_entry: tl.tensor, DTYPE: tl.constexpr,
    K: tl.constexpr, PADDED_K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return one entity's reserved `rows`, the table entry of reserved row 0, and the softmax weights [PADDED_K]."""
    index = tl.arange(0, PADDED_K)
    row = tl.load(rows + index, index < K, other=-1)
    logits = tl.load(similarity + index, index < K, other=0).to(DTYPE)
    if scores is not None:
        logits += tl.load(scores + row, row >= 0, other=0)
    logits = tl.where(row >= 0, logits, -1e30)
    weights = tl.exp(logits - tl.max(logits))
    return rows, first_entry, weights / tl.sum(weights)


@triton.jit
def _extract_weight(weights: tl.tensor, j: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, weights.shape[0]) == j, weights, 0))


@triton.jit
def _pool_rows(
    pooling: tl.tuple, table: tl.tensor, gates: tl.tensor, path_relation: tl.tensor,
    K: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    rows, first_entry, weights = pooling
    total = tl.zeros((COLUMNS,), table.dtype.element_ty)
    for j in range(K):
        if tl.load(rows + j) >= 0:
            term = _extract_weight(weights, j) * _load_row(table, first_entry + tl.load(rows + j), DIM, COLUMNS)
            if gates is not None:
                term *= _load_row(gates, tl.load(path_relation + j), DIM, COLUMNS)
            total += term
    return total


@triton.jit(do_not_specialize=["directed_relation_count"])
def _compose_embeddings(
    starts: tl.tensor, token: tl.tensor, weights: tl.tensor, degree_bucket: tl.tensor, rows: tl.tensor,
    similarity: tl.tensor, path_relation: tl.tensor, directed_relation_count: tl.tensor, embeddings: tl.tensor,
    grad_weights: tl.tensor, values: tl.tensor, reserved_values: tl.tensor, gates: tl.tensor, scores: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, grad_values: tl.tensor, grad_reserved_values: tl.tensor, grad_gates: tl.tensor,
    grad_scores: tl.tensor, grad_queries: tl.tensor, grad_keys: tl.tensor, K: tl.constexpr, PADDED_K: tl.constexpr,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, KEY_DIM: tl.constexpr, KEY_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Run the forward pass, or the backward pass if the `grad_` arguments are not None.

    `embeddings` is the output in the forward pass and its gradient in the backward pass. COLUMNS and KEY_COLUMNS are
    DIM and KEY_DIM rounded up to a power of two.
    """
    i = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    rows = rows + i * K
    path_relation = path_relation + i * K
    bias_entry = directed_relation_count + tl.load(degree_bucket + i)
    if bias_entry < directed_relation_count:
        if grad_values is None:
            tl.store(
                embeddings + i * DIM + columns, _load_row(reserved_values, tl.load(rows), DIM, COLUMNS), columns < DIM
            )
        else:
            _add_to_row(grad_reserved_values, tl.load(rows), _load_row(embeddings, i, DIM, COLUMNS), DIM, COLUMNS)
    else:
        tokens = tl.load(starts + i), tl.load(starts + i + 1), token, weights
        pooling = _compute_pooling_weights(
            rows, similarity + i * K, scores, directed_relation_count + DEGREE_BUCKET_COUNT,
            values.dtype.element_ty, K, PADDED_K,
        )  # fmt: skip
        pooled_tokens = _pool_tokens(tokens, values, DIM, COLUMNS)
        pooled = _pool_rows(pooling, values, gates, path_relation, K, DIM, COLUMNS)
        difference = pooled + _load_row(values, bias_entry, DIM, COLUMNS) - pooled_tokens
        fusion_weight = 0.5
        if keys is not None:
            query = _pool_tokens(tokens, queries, KEY_DIM, KEY_COLUMNS)
            pooled_key = _pool_rows(pooling, keys, None, path_relation, K, KEY_DIM, KEY_COLUMNS)
            key_difference = (
                pooled_key
                + _load_row(keys, bias_entry, KEY_DIM, KEY_COLUMNS)
                - _pool_tokens(tokens, keys, KEY_DIM, KEY_COLUMNS)
            )
            fusion_weight = 1 / (1 + tl.exp(-tl.sum(query * key_difference)))
        if grad_values is None:
            tl.store(embeddings + i * DIM + columns, pooled_tokens + fusion_weight * difference, columns < DIM)
        else:
            gradient = _load_row(embeddings, i, DIM, COLUMNS)
            grad_difference = fusion_weight * gradient
            _add_to_row(grad_values, bias_entry, grad_difference, DIM, COLUMNS)
            mean = tl.sum(grad_difference * pooled)  # the weighted mean of the pooling weights' gradients
            if keys is not None:
                grad_logit = tl.sum(grad_difference * difference) * (1 - fusion_weight)
                grad_query, grad_key_difference = grad_logit * key_difference, grad_logit * query
                _add_to_row(grad_keys, bias_entry, grad_key_difference, KEY_DIM, KEY_COLUMNS)
                mean += tl.sum(grad_key_difference * pooled_key)
            t = tokens[0]
            while t < tokens[1]:
                grad_token = _backpropagate_token(
                    t, tokens, values, grad_values, gradient - grad_difference, DIM, COLUMNS
                )
                if keys is not None:
                    grad_token += _backpropagate_token(
                        t, tokens, keys, grad_keys, -grad_key_difference, KEY_DIM, KEY_COLUMNS
                    )
                    grad_token += _backpropagate_token(
                        t, tokens, queries, grad_queries, grad_query, KEY_DIM, KEY_COLUMNS
                    )
                tl.store(grad_weights + t, grad_token)
                t += 1
            for j in range(K):
                if tl.load(rows + j) >= 0:
                    entry = pooling[1] + tl.load(rows + j)
                    weight = _extract_weight(pooling[2], j)
                    value = _load_row(values, entry, DIM, COLUMNS)
                    grad_value = grad_difference
                    if gates is not None:
                        _add_to_row(
                            grad_gates, tl.load(path_relation + j), weight * grad_difference * value, DIM, COLUMNS
                        )
                        grad_value *= _load_row(gates, tl.load(path_relation + j), DIM, COLUMNS)
                    _add_to_row(grad_values, entry, weight * grad_value, DIM, COLUMNS)
                    grad_weight = tl.sum(grad_value * value)
                    if keys is not None:
                        _add_to_row(grad_keys, entry, weight * grad_key_difference, KEY_DIM, KEY_COLUMNS)
                        grad_weight += tl.sum(grad_key_difference * _load_row(keys, entry, KEY_DIM, KEY_COLUMNS))
                    if scores is not None:
                        tl.atomic_add(grad_scores + tl.load(rows + j), weight * (grad_weight - mean), sem="relaxed")


def _launch(
    inputs: CompositionInputs,
    weights: Tensor,
    tables: CompositionTables,
    embeddings: Tensor,
    grad_weights: Any,
    grad_tables: Any,
) -> None:
    k, embedding_dim = inputs.rows.shape[1], embeddings.shape[1]
    key_dim = 1 if tables.keys is None else tables.keys.shape[1]
    tile = choose_tile(embeddings, embedding_dim, 8)
    _compose_embeddings[(len(embeddings),)](
        inputs.starts, inputs.token, weights, inputs.degree_bucket, inputs.rows, inputs.similarity,
        inputs.path_relation, tables.directed_relation_count, embeddings, grad_weights, *tables, *grad_tables, K=k,
        PADDED_K=triton.next_power_of_2(k), DIM=embedding_dim, COLUMNS=tile.columns, KEY_DIM=key_dim,
        KEY_COLUMNS=triton.next_power_of_2(key_dim), num_warps=tile.warps, num_stages=1,
    )  # fmt: skip


def compose_embeddings(inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables) -> Tensor:
    embeddings = tables.values.new_empty(len(inputs.rows), tables.values.shape[1])
    _launch(inputs, token_weights, tables, embeddings, None, [None] * len(tables))
    return embeddings


def compose_embeddings_backward(
    inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables, gradient: Tensor
) -> tuple[Tensor, CompositionTables]:
    grad_weights = torch.empty_like(token_weights)
    grad_tables = CompositionTables._make(None if x is None else torch.zeros_like(x) for x in tables)
    _launch(inputs, token_weights, tables, gradient, grad_weights, grad_tables)
    return grad_weights, grad_tables
