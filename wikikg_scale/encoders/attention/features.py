"""The feature store: each entity's edges, relation counts and similar reserved entities, from training triples only."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from wikikg_scale.encoders.attention.similarity import select_by_cosine, select_by_random_walk, select_neighbours
from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.graph.adjacency import build_entity_edges
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples
from wikikg_scale.kernels.hashing import derive_stream_key, hash_counters
from wikikg_scale.kernels.neighbourhoods import MAX_TOKENS, AdjacencyLists, NodeFeatures

EDGES_VERSION, PROFILES_VERSION = 1, 2
EDGES_KEYS = ("starts", "neighbour", "kind", "triple")
PROFILES_KEYS = ("reserved_row", "starts", "token", "occurrences", "similar", "similarity", "path")
"""Names of the arrays in the cache, in the order of the fields of `AdjacencyLists` and `NodeFeatures`."""


class FeatureStore(NamedTuple):
    """The graph structure that the encoder reads, as NumPy arrays."""

    edges: AdjacencyLists
    profiles: NodeFeatures  # per-entity features: counts of edge types, and similar reserved entities
    num_edge_types: int  # an edge type is a directed relation, so there are two for each relation
    triples: Triples


def get_reserved_count(graph: Graph, config: AttentionConfig) -> int:
    """Return the number of reserved entities: at least 1, and at most the number that occur in training."""
    return min(max(round(config.reserved * graph.num_entities), 1), int(np.count_nonzero(graph.degree)))


def select_reserved_entities(graph: Graph, config: AttentionConfig, seed: int) -> np.ndarray:
    """Return the sorted ids of the reserved entities, all of which occur in training.

    `seed` is used only for `reserve_by="random"`. Ties in degree are broken with the graph's seed.
    """
    by_degree = config.reserve_by == "degree"
    random_bits = _hash_counters(
        derive_stream_key(graph.seed if by_degree else seed, "reserved"), np.arange(graph.num_entities)
    )
    order = np.lexsort((random_bits, -graph.degree if by_degree else graph.degree == 0))
    return np.sort(order[: get_reserved_count(graph, config)])


def _hash_counters(key: Any, counters: np.ndarray) -> np.ndarray:
    return hash_counters(key, counters.astype(np.int64))


def _keep_most_frequent_tokens(counts: csr_array) -> csr_array:
    """Return a copy of `counts` [entities, edge types] with only the MAX_TOKENS largest entries of each row."""
    row = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    long_row_entries = np.flatnonzero(np.diff(counts.indptr)[row] > MAX_TOKENS)
    order = long_row_entries[np.lexsort((-counts.data[long_row_entries], row[long_row_entries]))]
    counts = counts.copy()
    counts.data[order[long_row_entries - counts.indptr[row[long_row_entries]] >= MAX_TOKENS]] = 0
    counts.eliminate_zeros()
    return counts


def _select_by_cosine_deduplicated(counts: csr_array, reserved_ids: np.ndarray, k: int) -> tuple[np.ndarray, ...]:
    """Run `select_by_cosine` once for each distinct row of `counts`, identified by the sum of its entries' hashes."""
    hash_sums = np.append(0, _hash_counters(_hash_counters(0, counts.indices), counts.data).cumsum())
    _, unique_rows, inverse = np.unique(np.diff(hash_sums[counts.indptr]), return_index=True, return_inverse=True)
    return tuple(x[inverse] for x in select_by_cosine(counts[unique_rows], counts[reserved_ids], k))


def build_profiles(
    edges: AdjacencyLists, num_edge_types: int, reserved_ids: np.ndarray, config: AttentionConfig
) -> NodeFeatures:
    """Compute each entity's inputs to Equations 1 to 3: its edge-type counts and its k similar reserved entities."""
    num_entities = len(edges.starts) - 1
    k = min(config.k, len(reserved_ids))
    ones = np.ones(len(edges.directed_relation), np.float32)
    counts = csr_array((ones, edges.directed_relation, edges.starts), shape=(num_entities, num_edge_types), copy=True)
    counts.sum_duplicates()
    reserved_row = np.full(num_entities, -1, np.int32)
    reserved_row[reserved_ids] = np.arange(len(reserved_ids))
    if config.similar_by == "edges":
        similar_rows, edge_types = select_neighbours(
            edges.starts, edges.neighbour, edges.directed_relation, reserved_row, k
        )
        similarity = np.zeros(similar_rows.shape, np.float32)
    else:
        similar_rows, similarity = _select_by_cosine_deduplicated(counts, reserved_ids, k)
        edge_types = similar_rows[:0]  # shape [0, k], because Arrow cannot store [entities, 0]
    if config.similar_by == "graph":
        similar_rows, similarity = select_by_random_walk(edges.starts, edges.neighbour, reserved_row, similar_rows)
    token_counts = _keep_most_frequent_tokens(counts)
    offsets, tokens = token_counts.indptr.astype(np.int64), token_counts.indices.astype(np.int32)
    return NodeFeatures(reserved_row, offsets, tokens, token_counts.data, similar_rows, similarity, edge_types)


def _load_cached(
    graph: Graph, name: str, keys: Sequence[str], build: Callable[[], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """Return the arrays that `build` computes, stored under `keys` in the cache entry `name`."""
    stored = graph.load_derived_arrays(name, lambda: dict(zip(keys, build(), strict=True)))
    return [stored[key] for key in keys]


def load_features(graph: Graph, config: AttentionConfig, seed: int) -> FeatureStore:
    """Memory-map the feature store from the cache. It is built on first use for each graph and each config."""
    num_edge_types = 2 * graph.num_relations
    train = graph.triples("train")
    edge_arrays = _load_cached(
        graph,
        f"edges-v{EDGES_VERSION}",
        EDGES_KEYS,
        lambda: build_entity_edges(train, graph.num_entities, graph.num_relations),
    )
    edges = AdjacencyLists(*edge_arrays)
    selection = "degree" if config.reserve_by == "degree" else f"seed{seed}"
    profile_arrays = _load_cached(
        graph,
        f"profiles-v{PROFILES_VERSION}-{get_reserved_count(graph, config)}-{selection}-{config.similar_by}-{config.k}",
        PROFILES_KEYS,
        lambda: build_profiles(edges, num_edge_types, select_reserved_entities(graph, config, seed), config),
    )
    return FeatureStore(edges, NodeFeatures(*profile_arrays), num_edge_types, train)


def build_extended_features(
    graph: Graph, config: AttentionConfig, seed: int, triples: Triples, num_entities: int
) -> FeatureStore:
    """Build the feature store for inductive inference. `triples` are the training triples followed by new ones.

    Only entities unseen in training get edges from the new triples, so the embeddings of the others do not change.
    """
    num_edge_types = 2 * graph.num_relations
    edges = AdjacencyLists(*build_entity_edges(triples, num_entities, graph.num_relations))
    is_seen = np.append(graph.degree > 0, np.zeros(num_entities - graph.num_entities, bool))
    keep = (edges.triple < graph.triples("train").size) | ~np.repeat(is_seen, np.diff(edges.starts))
    edges = AdjacencyLists(np.append(0, keep.cumsum())[edges.starts], *(column[keep] for column in edges[1:]))
    profiles = build_profiles(edges, num_edge_types, select_reserved_entities(graph, config, seed), config)
    return FeatureStore(edges, profiles, num_edge_types, triples)
