"""Read the edges and composition inputs of a training step from the feature store, with one program per entity."""

import torch
import triton
import triton.language as tl

from wikikg_scale.kernels import neighbourhoods
from wikikg_scale.kernels.gpu.rng import compute_hash
from wikikg_scale.kernels.gpu.tiles import WARP_SIZE
from wikikg_scale.kernels.neighbourhoods import (
    AdjacencyLists,
    Block,
    CompositionInputs,
    NodeFeatures,
    RaggedLayout,
    TripleMask,
)

TOKEN_CAPACITY = tl.constexpr(triton.next_power_of_2(neighbourhoods.MAX_TOKENS))
MAX_DEGREE_BUCKET = tl.constexpr(neighbourhoods.DEGREE_BUCKET_COUNT - 1)
MASKED_SIMILARITY = tl.constexpr(neighbourhoods.MASKED_SIMILARITY)


@triton.jit(do_not_specialize=["key"])
def _sample_edges(
    edge_starts: tl.tensor, neighbour: tl.tensor, edge_relation: tl.tensor, triple: tl.tensor, entities: tl.tensor,
    starts: tl.tensor, key: tl.int64, is_masked: tl.tensor, source: tl.tensor, directed_relation: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0)
    entity, begin = tl.load(entities + i), tl.load(starts + i)
    first_edge = tl.load(edge_starts + entity)
    sample_count = tl.load(starts + i + 1) - begin
    degree = tl.load(edge_starts + entity + 1) - first_edge
    shift = compute_hash(key, entity).to(tl.int64) % tl.maximum(degree, 1)
    block_start = tl.full((), 0, tl.int64)
    while block_start < sample_count:
        j = block_start + tl.arange(0, BLOCK_SIZE)
        edge = first_edge + (j * degree + shift) // sample_count
        is_valid = j < sample_count
        neighbour_ids = tl.load(neighbour + edge, is_valid, other=0)
        if is_masked is not None:
            neighbour_ids = tl.where(
                tl.load(is_masked + tl.load(triple + edge, is_valid, other=0)) != 0, -1, neighbour_ids
            )
        tl.store(source + begin + j, neighbour_ids, is_valid)
        tl.store(directed_relation + begin + j, tl.load(edge_relation + edge, is_valid, other=0), is_valid)
        block_start += BLOCK_SIZE


def sample_edges(edges: AdjacencyLists, layout: RaggedLayout, key: int, triple_mask: TripleMask | None) -> Block:
    block = Block(layout.starts, layout.starts.new_empty(layout.size), layout.starts.new_empty(layout.size))
    is_masked = triple_mask.is_masked if triple_mask else None
    _sample_edges[(len(layout.entities),)](
        *edges, layout.entities, layout.starts, key, is_masked, block.source, block.directed_relation,
        BLOCK_SIZE=WARP_SIZE, num_warps=1,
    )  # fmt: skip
    return block


@triton.jit
def _gather_composition_inputs(
    reserved_row: tl.tensor, token_starts: tl.tensor, stored_token: tl.tensor, stored_occurrences: tl.tensor,
    similar_rows: tl.tensor, stored_similarity: tl.tensor, stored_path: tl.tensor,
    edge_starts: tl.tensor, neighbour: tl.tensor, edge_relation: tl.tensor, triple: tl.tensor,
    starts: tl.tensor, out_token: tl.tensor, out_occurrences: tl.tensor, frequency: tl.tensor, degree_bucket: tl.tensor,
    out_rows: tl.tensor, out_similarity: tl.tensor, out_path: tl.tensor, entities: tl.tensor, is_masked: tl.tensor,
    LOWERS_SIMILARITY: tl.constexpr, HAS_PATHS: tl.constexpr, K: tl.constexpr, PADDED_K: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64)
    j = tl.arange(0, TOKEN_CAPACITY)
    index = tl.arange(0, PADDED_K)
    entity, begin = tl.load(entities + i), tl.load(starts + i)
    entity_row = tl.load(reserved_row + entity)
    is_valid = j < tl.load(starts + i + 1) - begin
    token = tl.load(stored_token + tl.load(token_starts + entity) + j, is_valid, other=-1)
    occurrences = tl.load(stored_occurrences + tl.load(token_starts + entity) + j, is_valid, other=0)
    rows = tl.load(similar_rows + entity * K + index, index < K, other=-1)
    similarity = tl.load(stored_similarity + entity * K + index, index < K, other=0)
    if HAS_PATHS:
        path = tl.load(stored_path + entity * K + index, index < K, other=0)
        tl.store(out_path + i * K + index, path, index < K)
    if is_masked is not None:
        edge, end = tl.load(edge_starts + entity), tl.load(edge_starts + entity + 1)
        while (edge < end) & (entity_row < 0):
            if tl.load(is_masked + tl.load(triple + edge)) != 0:
                directed_relation = tl.load(edge_relation + edge)
                is_neighbour = rows == tl.load(reserved_row + tl.load(neighbour + edge))
                occurrences -= tl.where(token == directed_relation, 1.0, 0.0)
                if HAS_PATHS:
                    rows = tl.where(is_neighbour & (path == directed_relation), -1, rows)
                elif LOWERS_SIMILARITY:
                    similarity = tl.where(is_neighbour, MASKED_SIMILARITY, similarity)
            edge += 1
    degree = tl.sum(occurrences)
    tl.store(out_token + begin + j, token, is_valid)
    tl.store(out_occurrences + begin + j, occurrences, is_valid)
    tl.store(frequency + begin + j, occurrences.to(frequency.dtype.element_ty) / tl.maximum(degree, 1), is_valid)
    tl.store(
        degree_bucket + i, tl.where(entity_row < 0, tl.minimum(tl.ceil(2 * tl.log(1 + degree)), MAX_DEGREE_BUCKET), -1)
    )
    tl.store(out_rows + i * K + index, tl.where(entity_row < 0, rows, tl.where(index == 0, entity_row, -1)), index < K)
    tl.store(out_similarity + i * K + index, similarity, index < K)


def gather_composition_inputs(
    features: NodeFeatures,
    edges: AdjacencyLists,
    layout: RaggedLayout,
    triple_mask: TripleMask | None,
    dtype: torch.dtype,
) -> CompositionInputs:
    inputs = CompositionInputs.allocate(layout, features, dtype)
    k = features.similar_rows.shape[1]
    is_masked, lowers_similarity = triple_mask or (None, False)
    _gather_composition_inputs[(len(layout.entities),)](
        *features, *edges, *inputs, layout.entities, is_masked,
        LOWERS_SIMILARITY=lowers_similarity, HAS_PATHS=inputs.path_relation.shape[1] > 0, K=k,
        PADDED_K=triton.next_power_of_2(k), num_warps=1,
    )  # fmt: skip
    return inputs
