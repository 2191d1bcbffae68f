"""Estimate the attention encoder's memory on one rank."""

from typing import NamedTuple

import numpy as np

from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.memory import MemoryItem, StepSizes

MAX_CHUNK_COST = 1 << 18
"""The size of an inference chunk: its edges, plus ENTITY_COST for each entity. A larger hub is not split."""
ENTITY_COST = 8
VECTORS_PER_DESTINATION, VECTORS_PER_SOURCE, VECTORS_PER_RESERVED_ROW = 6, 2, 6
"""The activations and gradients of dimension d held at once for a layer's output, its input, and a reserved row."""


class NeighbourhoodSize(NamedTuple):
    """The expected size of the subgraph that one step samples."""

    entity_counts: list[float]  # the last layer's outputs, then each layer's inputs from the last layer to the first
    edge_count: float


def estimate_neighbourhood_size(graph: Graph, config: AttentionConfig, sizes: StepSizes) -> NeighbourhoodSize:
    """Estimate the size from each degree's probability of being sampled, assuming that edges are random."""
    degree_counts = np.bincount(graph.degree)
    triple_count = graph.manifest.triple_counts["train"]
    degree = np.flatnonzero(degree_counts)
    degree_counts = degree_counts[degree]
    sampled_degree = np.minimum(degree, config.neighbours or degree)
    miss_probability = np.exp(-degree * sizes.triple_count / triple_count - sizes.negative_count / graph.num_entities)
    entity_counts = [degree_counts @ (1 - miss_probability)]
    total_edge_count = 0.0
    for _ in range(config.layers):
        edge_count = degree_counts @ ((1 - miss_probability) * sampled_degree)
        miss_probability = miss_probability * max(1 - edge_count / (2 * triple_count), 0) ** degree
        entity_counts.append(degree_counts @ (1 - miss_probability))
        total_edge_count += edge_count
    return NeighbourhoodSize(entity_counts, total_edge_count)


def estimate_memory(graph: Graph, config: AttentionConfig, sizes: StepSizes) -> list[MemoryItem]:
    num_entities = graph.num_entities
    feature_dim = graph.manifest.feature_dim
    dense_rows = (4 + 6 * config.layers) * sizes.embedding_dim + (5 + 3 * config.layers) * graph.num_relations
    dense_rows += 2 * config.feed_forward + feature_dim
    profile_bytes = 44 + config.k * (12 if config.similar_by == "edges" else 8)
    store_bytes = 32 * graph.manifest.triple_counts["train"] + profile_bytes * num_entities
    store_bytes += 0 if graph.features is None else graph.features.vectors.nbytes
    stored_layers = min(config.layers + 1, 2)
    return [
        MemoryItem("encoder parameters, gradients and moments", dense_rows * sizes.row_bytes * sizes.dense_copy_count),
        MemoryItem("feature store", store_bytes, is_required=sizes.on_gpu),
        MemoryItem(
            "entity embeddings for inference", stored_layers * sizes.get_shard_size(num_entities) * sizes.row_bytes
        ),
        MemoryItem(
            "encoder activations (expected)", _estimate_activation_bytes(graph, config, sizes), is_required=False
        ),
    ]


def _estimate_activation_bytes(graph: Graph, config: AttentionConfig, sizes: StepSizes) -> int:
    """Estimate the memory of a training step's subgraph or of an inference chunk, whichever is larger."""
    entity_counts, edge_count = estimate_neighbourhood_size(graph, config, sizes)
    reserved_rows = min(config.reserved * graph.num_entities, config.k * entity_counts[-1])
    vector_count = (
        VECTORS_PER_DESTINATION * sum(entity_counts[:-1])
        + VECTORS_PER_SOURCE * sum(entity_counts[1:] or entity_counts)
        + VECTORS_PER_RESERVED_ROW * reserved_rows
    )
    vector_count += entity_counts[0] * 2 * config.feed_forward / sizes.embedding_dim
    input_bytes = entity_counts[-1] * (100 + 24 * config.k + 6 * graph.manifest.feature_dim)
    inference_bytes = min(MAX_CHUNK_COST + int(graph.degree.max()), graph.num_entities) * sizes.row_bytes
    return int(max(vector_count * sizes.row_bytes + input_bytes + 24 * edge_count, inference_bytes))
