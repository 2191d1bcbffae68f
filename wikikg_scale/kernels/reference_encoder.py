"""The attention encoder's kernels in plain PyTorch. `reference.py` re-exports them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wikikg_scale.kernels.hashing import hash_counters
from wikikg_scale.kernels.neighbourhoods import (
    DEGREE_BUCKET_COUNT,
    LOGIT_BOUND,
    MASKED_SIMILARITY,
    AdjacencyLists,
    Block,
    CompositionInputs,
    CompositionTables,
    EdgeWeights,
    Messages,
    NodeFeatures,
    RaggedLayout,
    TripleMask,
)


def _enumerate_segments(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the segment index and the offset within it of each element of segments with the given `lengths`."""
    segment = torch.repeat_interleave(lengths)
    starts = lengths.cumsum(0) - lengths
    return segment, torch.arange(len(segment), device=segment.device) - starts[segment]


def _sum_by_index(index: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, *values.shape[1:]).index_add(0, index, values)


@torch.enable_grad()
def _compute_gradients(function: Callable[..., Any], inputs: Sequence[Tensor | None], grad_output: Any) -> list[Any]:
    """Backpropagate `grad_output` through `function(*inputs)`. An input that is None gets None."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    tensor_leaves = [x for x in leaves if x is not None]
    gradients = iter(torch.autograd.grad(function(*leaves), tensor_leaves, grad_output, materialize_grads=True))
    return [None if x is None else next(gradients) for x in leaves]


def find_unique_ids(ids: Tensor, prefix_ids: Tensor, id_count: int) -> tuple[Tensor, Tensor]:
    """Deduplicate with a mask over all ids, which is faster than sorting the neighbourhood of a batch."""
    is_new = (
        ids.new_zeros(id_count + 1, dtype=torch.bool)
        .index_fill_(0, ids.flatten(), True)
        .index_fill_(0, prefix_ids, False)
    )
    unique_ids = torch.cat(
        [prefix_ids, is_new[:-1].nonzero_static(size=min(ids.numel(), id_count - len(prefix_ids)))[:, 0]]
    )
    index_by_id = ids.new_empty(id_count + 1).index_put_(
        (unique_ids,), torch.arange(len(unique_ids), device=ids.device)
    )
    index_by_id[-1:].fill_(-1)
    return unique_ids, index_by_id.take(ids)


def sample_edges(edges: AdjacencyLists, layout: RaggedLayout, key: int, triple_mask: TripleMask | None) -> Block:
    segment, offset = _enumerate_segments(layout.starts.diff())
    entity, sample_count = layout.entities[segment], layout.starts.diff()[segment]
    degree = edges.starts[entity + 1] - edges.starts[entity]
    edge = edges.starts[entity] + (offset * degree + hash_counters(key, entity) % degree) // sample_count
    source = edges.neighbour[edge].long()
    if triple_mask:
        source[triple_mask.is_masked[edges.triple[edge]]] = -1
    return Block(layout.starts, source, edges.directed_relation[edge].long())


def gather_composition_inputs(
    features: NodeFeatures,
    edges: AdjacencyLists,
    layout: RaggedLayout,
    triple_mask: TripleMask | None,
    dtype: torch.dtype,
) -> CompositionInputs:
    entities = layout.entities
    segment, offset = _enumerate_segments(layout.starts.diff())
    entry = features.starts[entities[segment]] + offset
    token = features.token[entry].long()
    occurrences = features.occurrences[entry]
    rows = features.similar_rows[entities].long()
    similarity = features.similarity[entities]
    reserved_row = features.reserved_row[entities].long()
    path_relation = features.path_relation[entities]
    if triple_mask:
        degree = edges.starts[entities + 1] - edges.starts[entities]
        edge_segment, offset = _enumerate_segments(degree.where(reserved_row < 0, 0))
        edge = edges.starts[entities[edge_segment]] + offset
        is_masked = triple_mask.is_masked[edges.triple[edge]]
        edge_segment, edge = edge_segment[is_masked], edge[is_masked]
        masked_keys = (edge_segment << 32 | edges.directed_relation[edge]).sort().values
        token_keys = segment << 32 | token
        match_ends = torch.searchsorted(masked_keys, token_keys, right=True)
        occurrences -= match_ends - torch.searchsorted(masked_keys, token_keys)
        is_neighbour = rows[edge_segment] == features.reserved_row[edges.neighbour[edge], None]
        if path_relation.shape[1]:
            edge_index, column = (
                (is_neighbour & (path_relation[edge_segment] == edges.directed_relation[edge, None])).nonzero().T
            )
            rows[edge_segment[edge_index], column] = -1
        elif triple_mask.lowers_similarity:
            edge_index, column = is_neighbour.nonzero().T
            similarity[edge_segment[edge_index], column] = MASKED_SIMILARITY
    is_reserved = reserved_row >= 0
    rows[is_reserved] = -1
    rows[is_reserved, 0] = reserved_row[is_reserved]
    degree = _sum_by_index(segment, occurrences.to(dtype), len(entities))
    degree_bucket = (2 * degree.log1p()).ceil().clamp(max=DEGREE_BUCKET_COUNT - 1).long().masked_fill(is_reserved, -1)
    frequency = occurrences / degree.clamp(min=1)[segment]
    return CompositionInputs(
        layout.starts, token, occurrences, frequency, degree_bucket, rows, similarity, path_relation
    )


def attend_tokens(inputs: CompositionInputs, keys: Tensor) -> Tensor:
    lengths = inputs.starts.diff()
    frequency = inputs.frequency
    segment, _ = _enumerate_segments(lengths)
    query_index, offset = _enumerate_segments(lengths[segment])
    key_index = inputs.starts[segment[query_index]] + offset
    queries, keys = keys[inputs.token].chunk(2, 1)
    logits = (queries[query_index] * keys[key_index]).sum(1).clamp(-LOGIT_BOUND, LOGIT_BOUND)
    affinity = logits.exp() * frequency[key_index]
    totals = _sum_by_index(query_index, affinity, len(frequency))
    attention = affinity / totals.where(totals > 0, 1)[query_index]
    return _sum_by_index(key_index, frequency[query_index] * attention, len(frequency))


def attend_tokens_backward(inputs: CompositionInputs, keys: Tensor, gradient: Tensor) -> Tensor:
    return _compute_gradients(lambda x: attend_tokens(inputs, x), [keys], gradient)[0]


def compose_embeddings(inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables) -> Tensor:
    values, reserved_values, gates, scores, queries, keys = tables
    segment, _ = _enumerate_segments(inputs.starts.diff())
    rows = inputs.rows.clamp(min=0)
    is_valid = inputs.rows >= 0
    logits = inputs.similarity.to(values.dtype)
    logits = logits if scores is None else logits + scores[rows]
    row_weights = logits.masked_fill(~is_valid, -1e30).softmax(1) * is_valid

    def pool_tokens(table: Tensor) -> Tensor:
        return _sum_by_index(segment, token_weights[:, None] * table[inputs.token], len(rows))

    def compute_difference(table: Tensor, factor: Tensor | int = 1) -> Tensor:
        entries = tables.directed_relation_count + DEGREE_BUCKET_COUNT + rows
        pooled = (row_weights[..., None] * factor * table[entries]).sum(1)
        return pooled + table[tables.directed_relation_count + inputs.degree_bucket] - pool_tokens(table)

    fusion_weight: Tensor | float = 0.5
    if queries is not None and keys is not None:  # a two-way softmax is the sigmoid of the logit difference
        fusion_weight = (pool_tokens(queries) * compute_difference(keys)).sum(1, keepdim=True).sigmoid()
    difference = compute_difference(values, 1 if gates is None else gates[inputs.path_relation])
    composed = pool_tokens(values) + fusion_weight * difference
    return composed.where(inputs.degree_bucket[:, None] >= 0, reserved_values[rows[:, 0]])


def compose_embeddings_backward(
    inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables, gradient: Tensor
) -> tuple[Tensor, CompositionTables]:
    def forward(weights: Tensor, *tensors: Any) -> Tensor:
        return compose_embeddings(inputs, weights, CompositionTables(*tensors))

    grad_weights, *grad_tables = _compute_gradients(forward, [token_weights, *tables], gradient)
    return grad_weights, CompositionTables(*grad_tables)


def aggregate_messages(
    block: Block, embeddings: Tensor, weights: EdgeWeights, concatenated_dtype: torch.dtype
) -> Messages:
    node_count = len(block.starts) - 1
    is_unmasked = block.source >= 0
    node = _enumerate_segments(block.starts.diff())[0][is_unmasked]
    directed_relation = block.directed_relation[is_unmasked]
    neighbour = embeddings[block.source[is_unmasked]]
    is_incoming = directed_relation & 1
    weight = 1 / node.bincount().to(embeddings.dtype)[node]
    if weights.endpoint_attention is not None and weights.logits is not None:
        logit = (
            embeddings[node] * weights.endpoint_attention[is_incoming]
            + neighbour * weights.endpoint_attention[1 - is_incoming]
        ).sum(1)
        weight = (
            weight * 2 * (logit + weights.logits[directed_relation >> 1]).sigmoid()
        )  # the factor is 1 at a logit of 0
    by_direction = _sum_by_index(
        2 * node + is_incoming, weight[:, None] * weights.gates[directed_relation] * neighbour, 2 * node_count
    )
    node_embeddings = embeddings[:node_count]
    residual = node_embeddings + _sum_by_index(node, weight[:, None] * weights.shifts[directed_relation], node_count)
    concatenated = torch.cat([node_embeddings, by_direction.view(node_count, 2 * node_embeddings.shape[1])], 1)
    return Messages(residual, concatenated.to(concatenated_dtype))


def aggregate_messages_backward(
    block: Block, embeddings: Tensor, weights: EdgeWeights, gradient: Messages
) -> tuple[Tensor, EdgeWeights]:
    def forward(embeddings: Tensor, *tensors: Any) -> Messages:
        return aggregate_messages(block, embeddings, EdgeWeights(*tensors), gradient.concatenated.dtype)

    grad_embeddings, *grad_weights = _compute_gradients(forward, [embeddings, *weights], gradient)
    return grad_embeddings, EdgeWeights(*grad_weights)
