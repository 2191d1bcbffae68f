"""Read the edges and composition inputs of a training step from the feature store."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_all, view_as_array
from wikikg_scale.kernels.cpu.simd import inline, kernel, subroutine
from wikikg_scale.kernels.hashing import hash_counters
from wikikg_scale.kernels.neighbourhoods import (
    DEGREE_BUCKET_COUNT,
    MASKED_SIMILARITY,
    AdjacencyLists,
    Block,
    CompositionInputs,
    NodeFeatures,
    RaggedLayout,
    TripleMask,
)

ENTITY_CHUNK_SIZE = 1024
"""The number of entities per task."""


@kernel
def _find_unique_ids(ids: Any, prefix_ids: Any, index_by_id: Any, unique_ids: Any, indices: Any) -> int:
    """Fill `unique_ids` and `indices`, and return the number of unique ids.

    `index_by_id` must be filled with -1, and have one extra element at the end, which padding indexes.
    """
    for i in range(len(ids)):
        index_by_id[ids[i]] = 0
    for i in range(len(prefix_ids)):
        unique_ids[i] = prefix_ids[i]
        index_by_id[prefix_ids[i]] = -1
    count = len(prefix_ids)
    for entity in range(len(index_by_id) - 1):
        unique_ids[count] = entity
        count += index_by_id[entity] == 0
    index_by_id[-1] = -1
    for i in prange(count):
        index_by_id[unique_ids[i]] = i
    for i in prange(len(ids)):
        indices[i] = index_by_id[ids[i]]
    return count


def find_unique_ids(ids: Tensor, prefix_ids: Tensor, id_count: int) -> tuple[Tensor, Tensor]:
    unique_ids = ids.new_empty(min(len(prefix_ids) + ids.numel(), id_count) + 1)
    indices = torch.empty_like(ids)
    count = _find_unique_ids(
        *view_all([ids.flatten(), prefix_ids]),
        np.full(id_count + 1, -1, np.int32),
        *view_all([unique_ids, indices.view(-1)]),
    )
    return unique_ids[:count], indices


def _view_mask(triple_mask: TripleMask | None) -> np.ndarray:
    return view_as_array(triple_mask.is_masked) if triple_mask else np.empty(0, bool)


@kernel
def _sample_edges(edges: Any, entities: Any, starts: Any, key: int, is_masked: Any, out: Any) -> None:
    edge_starts, neighbour, edge_relation, triple = edges
    source, directed_relation = out
    for i in prange(len(entities)):
        start = edge_starts[entities[i]]
        degree, sample_count = edge_starts[entities[i] + 1] - start, starts[i + 1] - starts[i]
        shift = hash_counters(key, entities[i]) % degree if sample_count < degree else 0
        for j in range(sample_count):
            edge = start + ((j * degree + shift) // sample_count if sample_count < degree else j)
            is_edge_masked = len(is_masked) > 0 and is_masked[triple[edge]]
            source[starts[i] + j] = -1 if is_edge_masked else neighbour[edge]
            directed_relation[starts[i] + j] = edge_relation[edge]


def sample_edges(edges: AdjacencyLists, layout: RaggedLayout, key: int, triple_mask: TripleMask | None) -> Block:
    source, directed_relation = (torch.empty(layout.size, dtype=torch.int64) for _ in range(2))
    out = view_as_array(source), view_as_array(directed_relation)
    _sample_edges(
        view_all(edges), view_as_array(layout.entities), view_as_array(layout.starts), key, _view_mask(triple_mask), out
    )
    return Block(layout.starts, source, directed_relation)


@inline
def _copy_features(features: NodeFeatures, entity: int, inputs: CompositionInputs, i: int) -> None:
    for j in range(inputs.rows.shape[1]):
        inputs.rows[i, j] = features.similar_rows[entity, j]
        inputs.similarity[i, j] = features.similarity[entity, j]
    for j in range(inputs.path_relation.shape[1]):
        inputs.path_relation[i, j] = features.path_relation[entity, j]
    shift = features.starts[entity] - inputs.starts[i]
    for j in range(inputs.starts[i], inputs.starts[i + 1]):
        inputs.token[j] = features.token[j + shift]
        inputs.occurrences[j] = features.occurrences[j + shift]


@inline
def _mask_edge(inputs: CompositionInputs, i: int, directed_relation: int, row: int, lowers_similarity: bool) -> None:
    """Remove one edge from the inputs of entity `i`. `row` is the reserved row of the edge's neighbour."""
    for j in range(inputs.starts[i], inputs.starts[i + 1]):
        inputs.occurrences[j] -= inputs.token[j] == directed_relation
    for j in range(inputs.rows.shape[1]):
        if inputs.rows[i, j] == row:
            if inputs.path_relation.shape[1]:
                inputs.rows[i, j] = -1 if inputs.path_relation[i, j] == directed_relation else row
            elif lowers_similarity:
                inputs.similarity[i, j] = MASKED_SIMILARITY


@inline
def _normalise_counts(inputs: CompositionInputs, i: int) -> None:
    """Compute the token frequencies and the degree bucket of entity `i` from its token counts."""
    degree: Any = 0.0
    for j in range(inputs.starts[i], inputs.starts[i + 1]):
        degree += inputs.occurrences[j]
    for j in range(inputs.starts[i], inputs.starts[i + 1]):
        inputs.frequency[j] = inputs.occurrences[j] / max(degree, 1)
    inputs.degree_bucket[i] = min(math.ceil(2 * math.log(1 + degree)), DEGREE_BUCKET_COUNT - 1)


@subroutine
def _gather_chunk(start: int, store: Any, entities: Any, is_masked: Any, lowers_similarity: bool, out: Any) -> None:
    features = NodeFeatures(*store[0])
    edges = AdjacencyLists(*store[1])
    inputs = CompositionInputs(*out)
    for i in range(start, min(start + ENTITY_CHUNK_SIZE, len(entities))):
        entity = entities[i]
        _copy_features(features, entity, inputs, i)
        if features.reserved_row[entity] >= 0:
            for j in range(inputs.rows.shape[1]):
                inputs.rows[i, j] = -1 if j else features.reserved_row[entity]
            inputs.degree_bucket[i] = -1
            continue
        for edge in range(edges.starts[entity], edges.starts[entity + 1] if len(is_masked) else 0):
            if is_masked[edges.triple[edge]]:
                _mask_edge(
                    inputs,
                    i,
                    edges.directed_relation[edge],
                    features.reserved_row[edges.neighbour[edge]],
                    lowers_similarity,
                )
        _normalise_counts(inputs, i)


@kernel
def _gather_composition_inputs(
    features: Any, edges: Any, entities: Any, is_masked: Any, lowers_similarity: bool, out: Any
) -> None:
    for task in prange(-(-len(entities) // ENTITY_CHUNK_SIZE)):
        _gather_chunk(task * ENTITY_CHUNK_SIZE, (features, edges), entities, is_masked, lowers_similarity, out)


def gather_composition_inputs(
    features: NodeFeatures,
    edges: AdjacencyLists,
    layout: RaggedLayout,
    triple_mask: TripleMask | None,
    dtype: torch.dtype,
) -> CompositionInputs:
    inputs = CompositionInputs.allocate(layout, features, dtype)
    lowers_similarity = bool(triple_mask and triple_mask.lowers_similarity)
    _gather_composition_inputs(
        view_all(features), view_all(edges), view_as_array(layout.entities), _view_mask(triple_mask),
        lowers_similarity, view_all(inputs),
    )  # fmt: skip
    return inputs
