"""Compare the attention encoder's numba and Triton kernels with the PyTorch reference."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from tests.encoders.test_attention import build_attention_encoder
from tests.kernels.cases import BACKENDS
from wikikg_scale.kernels import reference
from wikikg_scale.kernels.neighbourhoods import (
    DEGREE_BUCKET_COUNT,
    CompositionTables,
    EdgeWeights,
    Messages,
    RaggedLayout,
    TripleMask,
)

ENTITY_COUNT, DIRECTED_RELATION_COUNT, RESERVED_COUNT, EMBEDDING_DIM, KEY_DIM = 101, 10, 20, 84, 19
ENTITY_IDS = torch.tensor([100, 0, 7, 55, 31, 32, 33, 34, 90, 91])
"""Includes the isolated entity and the highest-degree entity of `build_small_graph`."""
pytestmark = pytest.mark.parametrize("kernels", BACKENDS)


def make_randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def make_layout(capacity):
    starts = torch.cat([torch.tensor([0]), capacity[ENTITY_IDS].cumsum(0)])
    return RaggedLayout(ENTITY_IDS, starts, int(starts[-1]))


def make_triple_mask(store):
    torch.manual_seed(0)
    return TripleMask(torch.rand(store.train_triple_count) < 0.4, store.config.similar_by == "graph")


def gather_inputs(kernels, store):
    return kernels.gather_composition_inputs(
        store.profiles, store.edges, make_layout(store.token_counts), make_triple_mask(store), torch.float64
    )


def assert_matches_reference(kernels, function_name, *arguments, tolerance=1e-11):
    assert_close(*(getattr(x, function_name)(*arguments) for x in (kernels, reference)), rtol=tolerance, atol=tolerance)


def test_unique_ids_follow_prefix_ids(kernels):
    unique_ids, indices = kernels.find_unique_ids(torch.tensor([[9, -1, 4], [2, 9, 0]]), torch.tensor([4, 7]), 10)
    assert unique_ids[unique_ids >= 0].tolist() == [4, 7, 0, 2, 9] and indices.tolist() == [[4, -1, 0], [3, 4, 2]]


@pytest.mark.parametrize("similar_by", ["features", "graph", "edges"])
def test_sampled_edges_and_composition_inputs_match_reference(kernels, small_graph, similar_by):
    store = build_attention_encoder(
        small_graph, similar_by=similar_by, neighbours=4, reserved=0.2
    ).neighbourhood_sampler
    assert_matches_reference(
        kernels, "sample_edges", store.edges, make_layout(store.sampled_degree), 2**62 + 1, make_triple_mask(store)
    )
    assert_matches_reference(kernels, "sample_edges", store.edges, make_layout(store.degree), 0, None)
    assert_close(gather_inputs(kernels, store), gather_inputs(reference, store))


def test_token_attention_matches_reference_with_clamped_logits(kernels, small_graph):
    inputs = gather_inputs(reference, build_attention_encoder(small_graph).neighbourhood_sampler)
    keys = 1.7 * make_randn(DIRECTED_RELATION_COUNT, 2 * KEY_DIM)
    assert_matches_reference(kernels, "attend_tokens", inputs, keys)
    assert_matches_reference(kernels, "attend_tokens_backward", inputs, keys, make_randn(len(inputs.token)))


@pytest.mark.parametrize("has_attention", [False, True])
@pytest.mark.parametrize("similar_by", ["graph", "edges"])
def test_composed_embeddings_match_reference(kernels, small_graph, similar_by, has_attention):
    inputs = gather_inputs(
        reference, build_attention_encoder(small_graph, similar_by=similar_by, reserved=0.2).neighbourhood_sampler
    )
    entry_count = DIRECTED_RELATION_COUNT + DEGREE_BUCKET_COUNT + RESERVED_COUNT
    gates = make_randn(DIRECTED_RELATION_COUNT, EMBEDDING_DIM) if similar_by == "edges" else None
    attention = (
        (make_randn(RESERVED_COUNT), make_randn(DIRECTED_RELATION_COUNT, KEY_DIM) / 9, make_randn(entry_count, KEY_DIM))
        if has_attention
        else [None] * 3
    )
    tables = CompositionTables(
        make_randn(entry_count, EMBEDDING_DIM), make_randn(RESERVED_COUNT, EMBEDDING_DIM), gates, *attention
    )
    weights = make_randn(len(inputs.token))
    assert_matches_reference(kernels, "compose_embeddings", inputs, weights, tables)
    assert_matches_reference(
        kernels, "compose_embeddings_backward", inputs, weights, tables, make_randn(len(ENTITY_IDS), EMBEDDING_DIM)
    )


@pytest.mark.parametrize("has_attention", [False, True])
@pytest.mark.parametrize("concatenated_dtype", [torch.float64, torch.bfloat16])
def test_aggregated_messages_match_reference(kernels, small_graph, has_attention, concatenated_dtype):
    store = build_attention_encoder(small_graph).neighbourhood_sampler
    block = reference.sample_edges(store.edges, make_layout(store.degree), 0, make_triple_mask(store))
    attention = (
        (make_randn(2, EMBEDDING_DIM) / 9, make_randn(DIRECTED_RELATION_COUNT // 2)) if has_attention else (None, None)
    )
    inputs = (
        make_randn(ENTITY_COUNT, EMBEDDING_DIM),
        EdgeWeights(
            make_randn(DIRECTED_RELATION_COUNT, EMBEDDING_DIM),
            make_randn(DIRECTED_RELATION_COUNT, EMBEDDING_DIM),
            *attention,
        ),
    )
    gradient = Messages(
        make_randn(len(ENTITY_IDS), EMBEDDING_DIM),
        make_randn(len(ENTITY_IDS), 3 * EMBEDDING_DIM).to(concatenated_dtype),
    )
    is_bfloat16 = concatenated_dtype == torch.bfloat16
    if is_bfloat16:
        inputs = tree_map_only(torch.Tensor, torch.Tensor.float, inputs)
        gradient = gradient._replace(residual=gradient.residual.float())
    assert_matches_reference(
        kernels, "aggregate_messages", block, *inputs, concatenated_dtype, tolerance=8e-3 if is_bfloat16 else 1e-11
    )
    assert_matches_reference(
        kernels, "aggregate_messages_backward", block, *inputs, gradient, tolerance=1e-4 if is_bfloat16 else 1e-11
    )
