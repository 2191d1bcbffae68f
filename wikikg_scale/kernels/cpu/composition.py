"""Equations 2 and 3: compose each entity's input embedding as a single weighted sum of table entries."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import get_num_threads, prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_all, view_as_array
from wikikg_scale.kernels.cpu.losses import exp
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    add_to,
    advance,
    copy_row,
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
    pad_to_lanes,
    reduce_copies,
    sum_weighted_rows,
)
from wikikg_scale.kernels.neighbourhoods import DEGREE_BUCKET_COUNT, MAX_TOKENS, CompositionInputs, CompositionTables

PREFETCH_DISTANCE = 2


class _Sizes(NamedTuple):
    dim: int
    key_dim: int  # 0 without fusion attention
    has_scores: bool
    has_paths: bool
    k: int
    directed_relation_count: int


class _Scratch(NamedTuple):
    """A task's scratch memory for the terms of one entity: its tokens, then its degree bias, then its reserved rows.

    Token weights are negated, so that the weighted sum of all terms is the difference between Equation 3's two inputs.
    """

    entry: Pointer
    path_relation: Pointer
    weight: Pointer  # the weight before fusion
    buffer: Pointer  # one value per term
    query: Pointer
    key_difference: Pointer


@inline
def _get_table_pointers(x: Any) -> CompositionTables:
    return CompositionTables(
        get_pointer(x[0]), get_pointer(x[1]), get_pointer(x[2]), get_pointer(x[3]), get_pointer(x[4]), get_pointer(x[5])
    )


@inline
def _get_input_pointers(x: Any) -> CompositionInputs:
    tokens = get_pointer(x[0]), get_pointer(x[1]), get_pointer(x[2]), get_pointer(x[3])
    return CompositionInputs(*(tokens + (get_pointer(x[4]), get_pointer(x[5]), get_pointer(x[6]), get_pointer(x[7]))))  # noqa: RUF005


@inline
def _list_terms(i: int, sizes: _Sizes, inputs: CompositionInputs, tables: Any, scratch: _Scratch) -> tuple[Any, Any]:
    """Fill `scratch` with the terms of entity `i`, and return the token count and the term count.

    `inputs.frequency` must hold the token weights.
    """
    begin = inputs.starts[i]
    token_count = inputs.starts[i + 1] - begin
    for j in range(token_count):
        scratch.entry[j] = inputs.token[begin + j]
        scratch.weight[j] = -inputs.frequency[begin + j]
    scratch.entry[token_count] = sizes.directed_relation_count + inputs.degree_bucket[i]
    scratch.weight[token_count] = 1
    term_count = token_count + 1
    max_logit = -np.inf
    for j in range(i * sizes.k, (i + 1) * sizes.k):
        if inputs.rows[j] >= 0:
            scratch.entry[term_count] = sizes.directed_relation_count + DEGREE_BUCKET_COUNT + inputs.rows[j]
            scratch.path_relation[term_count] = inputs.path_relation[j] if sizes.has_paths else 0
            scratch.weight[term_count] = inputs.similarity[j]
            if sizes.has_scores:
                scratch.weight[term_count] += tables.scores[inputs.rows[j]]
            max_logit = max(max_logit, scratch.weight[term_count])
            term_count += 1
    _apply_softmax(advance(scratch.weight, token_count + 1), term_count - token_count - 1, max_logit)
    return token_count, term_count


@inline
def _apply_softmax(logits: Pointer, term_count: int, max_logit: float) -> None:
    for j in range(0, term_count, LANES):
        store(logits, j, LANES, exp(load(logits, j, term_count - j) - max_logit))
    exp_sum = 0.0
    for j in range(term_count):
        exp_sum += logits[j]
    scale = 1 / exp_sum
    for j in range(term_count):
        logits[j] *= scale


@inline
def _compute_fusion_weight(token_count: int, term_count: int, sizes: _Sizes, tables: Any, scratch: _Scratch) -> float:
    """Compute Equation 3's weight of the pooled rows. Leaves the negated query and the key difference in `scratch`."""
    if not sizes.key_dim:
        return 0.5
    sum_weighted_rows(scratch.query, tables.queries, sizes.key_dim, scratch.entry, scratch.weight, token_count)
    sum_weighted_rows(scratch.key_difference, tables.keys, sizes.key_dim, scratch.entry, scratch.weight, term_count)
    return 1 / (1 + math.exp(dot_unrolled(scratch.query, scratch.key_difference, sizes.key_dim)))


@inline
def _prefetch_rows(i: int, sizes: _Sizes, inputs: CompositionInputs, tables: Any) -> None:
    for j in range(i * sizes.k, (i + 1) * sizes.k if inputs.degree_bucket[i] >= 0 else 0):
        if inputs.rows[j] >= 0:
            entry = sizes.directed_relation_count + DEGREE_BUCKET_COUNT + inputs.rows[j]
            prefetch(advance(tables.values, entry * sizes.dim), sizes.dim)
            prefetch(advance(tables.keys, entry * sizes.key_dim), sizes.key_dim)


@subroutine
def _compose_entity(
    i: int, sizes: _Sizes, inputs: CompositionInputs, tables: Any, scratch: _Scratch, out: Pointer
) -> None:
    if inputs.degree_bucket[i] < 0:
        copy_row(advance(tables.reserved_values, inputs.rows[i * sizes.k] * sizes.dim), out, sizes.dim)
        return
    token_count, term_count = _list_terms(i, sizes, inputs, tables, scratch)
    fusion_weight = _compute_fusion_weight(token_count, term_count, sizes, tables, scratch)
    ungated_count = token_count + 1 if sizes.has_paths else term_count
    for j in range(term_count):
        scratch.buffer[j] = scratch.weight[j] * (fusion_weight - 1 if j < token_count else fusion_weight)
    sum_weighted_rows(out, tables.values, sizes.dim, scratch.entry, scratch.buffer, ungated_count)
    for j in range(ungated_count, term_count):
        row = advance(tables.values, scratch.entry[j] * sizes.dim)
        gate = advance(tables.gates, scratch.path_relation[j] * sizes.dim)
        for k in range(0, sizes.dim, LANES):
            add_to(
                out, k, sizes.dim - k, load(row, k, sizes.dim - k) * load(gate, k, sizes.dim - k) * scratch.buffer[j]
            )


@inline
def _backpropagate_term(row: Pointer, grad_row: Pointer, gradient: Pointer, weight: float, dim: int) -> Any:
    """Add `weight * gradient` to `grad_row`, and return the gradient of `weight`."""
    grad_weight, factor = splat(row, 0), splat(row, weight)
    for k in range(0, dim, LANES):
        grad_output = load(gradient, k, dim - k)
        add_to(grad_row, k, dim - k, grad_output * factor)
        grad_weight = grad_weight + grad_output * load(row, k, dim - k)
    return reduce_sum(grad_weight)


@inline
def _backpropagate_gated_term(
    row: int, gate: int, tables: Any, out: Any, gradient: Pointer, weight: float, dim: int
) -> Any:
    grad_weight, factor = splat(gradient, 0), splat(gradient, weight)
    for k in range(0, dim, LANES):
        grad_output, value = load(gradient, k, dim - k), load(tables.values, row + k, dim - k)
        gated = grad_output * load(tables.gates, gate + k, dim - k)
        add_to(out.values, row + k, dim - k, gated * factor)
        add_to(out.gates, gate + k, dim - k, grad_output * value * factor)
        grad_weight = grad_weight + gated * value
    return reduce_sum(grad_weight)


@subroutine
def _compose_entity_backward(
    i: int, sizes: _Sizes, inputs: CompositionInputs, tables: Any, scratch: _Scratch, gradient: Pointer, out: Any
) -> None:
    """Add the gradients of entity `i` to `out`, and leave those of `scratch.weight` in `scratch.buffer`."""
    if inputs.degree_bucket[i] < 0:
        add_scaled(advance(out.reserved_values, inputs.rows[i * sizes.k] * sizes.dim), gradient, 1, sizes.dim)
        return
    token_count, term_count = _list_terms(i, sizes, inputs, tables, scratch)
    fusion_weight = _compute_fusion_weight(token_count, term_count, sizes, tables, scratch)
    grad_fusion_weight = 0.0
    for j in range(term_count):
        row = scratch.entry[j] * sizes.dim
        factor = fusion_weight - 1 if j < token_count else fusion_weight
        if sizes.has_paths and j > token_count:
            grad_weight = _backpropagate_gated_term(
                row, scratch.path_relation[j] * sizes.dim, tables, out, gradient, factor * scratch.weight[j], sizes.dim
            )
        else:
            grad_weight = _backpropagate_term(
                advance(tables.values, row), advance(out.values, row), gradient, factor * scratch.weight[j], sizes.dim
            )
        grad_fusion_weight += grad_weight * scratch.weight[j]
        scratch.buffer[j] = grad_weight * factor
    if sizes.key_dim:
        _backpropagate_fusion(
            token_count, term_count, sizes, tables, scratch,
            -grad_fusion_weight * fusion_weight * (1 - fusion_weight), out,
        )  # fmt: skip
    if sizes.has_scores:
        mean = dot_unrolled(
            advance(scratch.weight, token_count + 1),
            advance(scratch.buffer, token_count + 1),
            term_count - token_count - 1,
        )
        for j in range(token_count + 1, term_count):
            reserved_row = scratch.entry[j] - sizes.directed_relation_count - DEGREE_BUCKET_COUNT
            out.scores[reserved_row] += scratch.weight[j] * (scratch.buffer[j] - mean)


@inline
def _backpropagate_fusion(
    token_count: int, term_count: int, sizes: _Sizes, tables: Any, scratch: _Scratch, grad_product: float, out: Any
) -> None:
    """Backpropagate `grad_product`, the gradient of `scratch.query` dotted with `scratch.key_difference`.

    The gradients of the term weights are added to `scratch.buffer`.
    """
    for j in range(term_count):
        row, weight = scratch.entry[j] * sizes.key_dim, grad_product * scratch.weight[j]
        grad_weight = _backpropagate_term(
            advance(tables.keys, row), advance(out.keys, row), scratch.query, weight, sizes.key_dim
        )
        if j < token_count:
            grad_weight += _backpropagate_term(
                advance(tables.queries, row), advance(out.queries, row), scratch.key_difference, weight, sizes.key_dim
            )
        scratch.buffer[j] += grad_product * grad_weight


@subroutine
def _run_task(
    task: int,
    size_values: Any,
    arrays: Any,
    tables: Any,
    scratch_arrays: Any,
    embeddings: Any,
    out: Any,
    grad_tokens: Any,
) -> None:
    """Process one task's entities. The pass is backward if `out` is not empty.

    `embeddings` is the output in the forward pass and its gradient in the backward pass.
    """
    sizes = _Sizes(*size_values)
    inputs = _get_input_pointers(arrays)
    table_pointers = _get_table_pointers(tables)
    grad_tables = _get_table_pointers(out)
    ids, floats = scratch_arrays[0][task], scratch_arrays[1][task]
    scratch = _Scratch(
        get_pointer(ids[0]),
        get_pointer(ids[1]),
        get_pointer(floats[0]),
        get_pointer(floats[1]),
        get_pointer(floats[2]),
        get_pointer(floats[3]),
    )
    is_backward = len(out[0]) > 0
    entity_count = len(embeddings)
    for chunk in range(task * ENTITY_CHUNK_SIZE, entity_count, len(scratch_arrays[0]) * ENTITY_CHUNK_SIZE):
        for i in range(chunk, min(chunk + ENTITY_CHUNK_SIZE, entity_count)):
            embedding = advance(get_pointer(embeddings), i * sizes.dim)
            _prefetch_rows(min(i + PREFETCH_DISTANCE, entity_count - 1), sizes, inputs, table_pointers)
            if is_backward:
                _prefetch_rows(min(i + PREFETCH_DISTANCE, entity_count - 1), sizes, inputs, grad_tables)
                _compose_entity_backward(i, sizes, inputs, table_pointers, scratch, embedding, grad_tables)
                for j in range(inputs.starts[i + 1] - inputs.starts[i]):
                    grad_tokens[inputs.starts[i] + j] = -scratch.buffer[j]
            else:
                _compose_entity(i, sizes, inputs, table_pointers, scratch, embedding)


@kernel
def _compose_embeddings(
    size_values: Any, arrays: Any, tables: Any, scratch_arrays: Any, embeddings: Any, copies: Any, grad_tokens: Any
) -> None:
    values, reserved_values, gates, scores, queries, keys = copies
    for task in prange(len(values)):
        grad_tables = values[task], reserved_values[0], gates[task], scores[task], queries[task], keys[task]
        _run_task(np.int64(task), size_values, arrays, tables, scratch_arrays, embeddings, grad_tables, grad_tokens)


def _pad_tables(tables: CompositionTables) -> CompositionTables:
    """Pad the queries and keys to a multiple of LANES, and replace None with empty tensors to avoid recompilation."""
    values, reserved_values, gates, scores, queries, keys = tables
    empty = values.new_empty(0, 0)
    padded = (empty if x is None else pad_to_lanes(x) for x in (queries, keys))
    return CompositionTables(
        values, reserved_values, empty if gates is None else gates, empty.view(0) if scores is None else scores, *padded
    )


def _launch(
    inputs: CompositionInputs,
    weights: Tensor,
    tables: Any,
    embeddings: Tensor,
    copies: list[Tensor],
    grad_tokens: Tensor,
) -> None:
    k = inputs.rows.shape[1]
    task_count = len(copies[0])
    key_dim = tables.queries.shape[1]
    sizes = _Sizes(
        embeddings.shape[1], key_dim, len(tables.scores) > 0, len(tables.gates) > 0, k, tables.directed_relation_count
    )
    length = max(MAX_TOKENS + 1 + k, key_dim) + 2 * LANES
    scratch_arrays = (
        np.empty((task_count, 2, length), np.int64),
        view_as_array(embeddings.new_zeros(task_count, 4, length)),
    )
    arrays = view_all(inputs._replace(frequency=weights))
    _compose_embeddings(
        tuple(sizes),
        arrays,
        view_all(tables),
        scratch_arrays,
        view_as_array(embeddings),
        view_all(copies),
        view_as_array(grad_tokens),
    )


def compose_embeddings(inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables) -> Tensor:
    padded: Any = _pad_tables(tables)
    embeddings = padded.values.new_empty(len(inputs.rows), padded.values.shape[1])
    no_copies = [x.new_empty(get_num_threads(), *[0] * x.dim()) for x in padded]
    _launch(inputs, token_weights, padded, embeddings, no_copies, token_weights)
    return embeddings


def compose_embeddings_backward(
    inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables, gradient: Tensor
) -> tuple[Tensor, CompositionTables]:
    """Accumulate the gradients in per-task copies, except for `reserved_values`, where each row has one writer."""
    padded: Any = _pad_tables(tables)
    task_count = choose_task_count(len(inputs.token) + inputs.rows.numel(), len(padded.values))
    copies = [x.new_zeros(1 if x is padded.reserved_values else task_count, *x.shape) for x in padded]
    grad_tokens = token_weights.new_empty(len(token_weights))
    _launch(inputs, token_weights, padded, gradient, copies, grad_tokens)
    grad_tables = (
        None if x is None else reduce_copies(y)[..., : x.shape[-1]] for x, y in zip(tables, copies, strict=True)
    )
    return grad_tokens, CompositionTables._make(grad_tables)
