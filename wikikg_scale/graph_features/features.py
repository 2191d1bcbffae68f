"""Aggregate a candidate's reasons into a feature vector of fixed length.

The vector has STATISTIC_COUNT statistics for each source of reasons, followed by the degree features. A reason is
a path or a similar entity that supports the candidate. Its confidence is the precision of its rule, and its mass is
the weight with which a random walk follows it.
"""

from typing import Any

import numpy as np
import torch

from wikikg_scale.graph_features.adjacency import (
    EdgeStore,
    count_edge,
    find_adjacency_list,
    get_edge_range,
    prefetch_edges,
)
from wikikg_scale.graph_features.reasons import (
    SOURCE_COUNT,
    FeatureContext,
    Workspace,
    list_reasons,
    prepare_query,
    prepare_query_entity,
)
from wikikg_scale.kernels.jit import compile_serial_kernel, compile_subroutine

STATISTIC_COUNT = 8
(
    MAX_CONFIDENCE,
    SECOND_CONFIDENCE,
    CONFIDENCE_SUM,
    WEIGHTED_SUM,
    MASS_SUM,
    REVERSE_MAX_CONFIDENCE,
    REVERSE_WEIGHTED_SUM,
    REVERSE_MASS_SUM,
) = range(STATISTIC_COUNT)
REASON_FEATURE_COUNT = SOURCE_COUNT * STATISTIC_COUNT
DEGREE_FEATURE_COUNT = 12
FEATURE_COUNT = REASON_FEATURE_COUNT + DEGREE_FEATURE_COUNT
QUERY_FEATURE_INDICES = REASON_FEATURE_COUNT + np.arange(5)
"""The features that describe the query alone, and not the candidate."""
FEATURE_SCALES = torch.tensor(
    [100] * REASON_FEATURE_COUNT + [1] * DEGREE_FEATURE_COUNT, dtype=torch.float32, device="cpu"
)
"""Applied before log(1 + x), so that small confidences and masses remain distinguishable."""


def compute_graph_features(
    context: FeatureContext, query_entities: np.ndarray, edge_types: np.ndarray, candidate_ids: np.ndarray
) -> np.ndarray:
    """Return float16 [queries, C, FEATURE_COUNT] for `candidate_ids` [queries, C]. Padding (-1) gets zeros."""
    features = np.zeros((*candidate_ids.shape, FEATURE_COUNT), np.float32)
    ids = (np.array(array, np.int64, order="C") for array in (query_entities, edge_types, candidate_ids))
    _fill_features(context, Workspace.allocate(context.budget), *ids, features)
    return _apply_log_scale(features)


def collect_reasons(
    context: FeatureContext, workspace: Workspace, query_entity: int, edge_type: int, candidate: int
) -> np.ndarray:
    """Return the reasons for one triple. They are a view of `workspace`, and hold indices into it."""
    features = np.zeros((1, 1, FEATURE_COUNT), np.float32)
    ids = np.array([query_entity]), np.array([edge_type]), np.array([[candidate]])
    count = _fill_features(context, workspace, *ids, features)
    return workspace.reasons[:count]


def aggregate_reasons(reasons: np.ndarray, subset_masks: np.ndarray) -> np.ndarray:
    """Return float16 [subsets, FEATURE_COUNT] for `subset_masks` [subsets, reasons]. The degree features are 0."""
    features = np.zeros((len(subset_masks), FEATURE_COUNT), np.float32)
    _accumulate_subsets(reasons, subset_masks, features)
    return _apply_log_scale(features)


def _apply_log_scale(features: np.ndarray) -> np.ndarray:
    """Return log(1 + FEATURE_SCALES * features) as float16, which is the reranker's input. Overwrites `features`."""
    return torch.from_numpy(features).mul_(FEATURE_SCALES).add_(1).log_().half().numpy()


@compile_serial_kernel
def _fill_features(
    context: FeatureContext,
    workspace: Workspace,
    query_entities: np.ndarray,
    edge_types: np.ndarray,
    candidate_ids: np.ndarray,
    out: np.ndarray,
) -> int:
    """Accumulate the unscaled features into `out`. Return the number of reasons of the last candidate."""
    count = 0
    for query in range(len(query_entities)):
        query_entity, edge_type = query_entities[query], edge_types[query]
        is_new_entity = query == 0 or query_entity != query_entities[query - 1]
        if is_new_entity:
            prepare_query_entity(context, workspace, query_entity)
        if is_new_entity or edge_type != edge_types[query - 1]:
            prepare_query(context, workspace, query_entity, edge_type)
        for candidate in candidate_ids[query]:
            prefetch_edges(context.store, max(candidate, 0))
        for column, candidate in enumerate(candidate_ids[query]):
            if candidate >= 0:
                count = list_reasons(context, workspace, query_entity, edge_type, candidate)
                for reason in workspace.reasons[:count]:
                    _accumulate_reason(reason, out[query, column])
                _fill_degree_features(
                    context.store, query_entity, edge_type, candidate, out[query, column, REASON_FEATURE_COUNT:]
                )
    return count


@compile_serial_kernel
def _accumulate_subsets(reasons: np.ndarray, subset_masks: np.ndarray, out: np.ndarray) -> None:
    for subset in range(len(subset_masks)):
        for index in range(len(reasons)):
            if subset_masks[subset, index]:
                _accumulate_reason(reasons[index], out[subset])


@compile_subroutine
def _accumulate_reason(reason: Any, features: np.ndarray) -> None:
    stats = features[reason.source * STATISTIC_COUNT :]
    stats[SECOND_CONFIDENCE] = max(stats[SECOND_CONFIDENCE], min(stats[MAX_CONFIDENCE], reason.confidence))
    stats[MAX_CONFIDENCE] = max(stats[MAX_CONFIDENCE], reason.confidence)
    stats[CONFIDENCE_SUM] += reason.confidence
    stats[WEIGHTED_SUM] += reason.confidence * reason.mass
    stats[MASS_SUM] += reason.mass
    stats[REVERSE_MAX_CONFIDENCE] = max(stats[REVERSE_MAX_CONFIDENCE], reason.reverse_confidence)
    stats[REVERSE_WEIGHTED_SUM] += reason.reverse_confidence * reason.reverse_mass
    stats[REVERSE_MASS_SUM] += reason.reverse_mass


@compile_subroutine
def _fill_degree_features(store: EdgeStore, query_entity: int, edge_type: int, candidate: int, out: np.ndarray) -> None:
    """Write five features for the query entity, five for the candidate, and two flags.

    The five are the entity's degree, its number of other edge types, its number of edges in each direction of the
    relation, and the mean adjacency list size for the edge type. The entity's counts exclude the triple being scored.
    """
    in_train = count_edge(store, query_entity, edge_type, candidate)
    for offset, entity, outgoing_type in ((0, query_entity, edge_type), (5, candidate, edge_type ^ 1)):
        start, stop = get_edge_range(store, entity)
        out[offset] = stop - start - in_train
        start, stop = find_adjacency_list(store, entity, outgoing_type)
        out[offset + 1] = store.list_offsets[entity + 1] - store.list_offsets[entity] - (stop > start)
        out[offset + 2] = stop - start - in_train
        start, stop = find_adjacency_list(store, entity, outgoing_type ^ 1)
        out[offset + 3] = stop - start
        out[offset + 4] = store.type_counts[outgoing_type, 1] / max(store.type_counts[outgoing_type, 0], 1)
    out[10] = out[7] == 0  # the candidate is a target of the relation for no other query entity
    out[11] = query_entity == candidate
