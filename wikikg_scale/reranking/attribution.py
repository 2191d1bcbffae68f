"""Attribute a triple's logit to the paths and shared neighbours that support it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.graph_features.features import (
    REASON_FEATURE_COUNT,
    aggregate_reasons,
    collect_reasons,
    compute_graph_features,
)
from wikikg_scale.graph_features.reasons import EDGE_TYPE_RULE, PEER_VOTE, SHARED_EDGE, Workspace
from wikikg_scale.reranking.interface import RerankerInputs
from wikikg_scale.reranking.pipeline import RerankingPipeline


class Edge(NamedTuple):
    entity: int
    directed_relation: int
    neighbour: int


class Attribution(NamedTuple):
    """The contribution of all paths of one type, or of one edge that is shared with similar entities."""

    source: int  # the type of reason: a path length, similar query entities, or similar targets
    edges: list[Edge]  # the most probable path, or else the shared edge of the query entity or of the candidate
    weight: float  # in log-odds
    confidence: float


def compute_attributions(
    pipeline: RerankingPipeline, directed_relation: int, query_entity: int, candidate_id: int, score: float
) -> list[Attribution]:
    """Return the attributions of one candidate, by descending weight.

    A weight is the mean of two changes in the candidate's priority: from adding the group of reasons to none, and
    from adding it to all the others. It is 0 if the reranker does not reorder candidates.
    """
    context = pipeline.feature_context
    workspace = Workspace.allocate(context.budget)
    reasons = collect_reasons(context, workspace, query_entity, directed_relation, candidate_id)
    is_baseline = reasons["source"] == EDGE_TYPE_RULE  # the candidate's edge types are in every subset
    edges = {
        index: _get_reason_edges(context.store, workspace, reasons[index], query_entity, candidate_id)
        for index in np.flatnonzero(~is_baseline).tolist()
    }
    groups = _group_reasons(reasons, edges)
    membership = np.zeros((len(groups), len(reasons)), bool)
    for row, indices in enumerate(groups):
        membership[row, indices] = True

    subsets = np.vstack([is_baseline, np.ones_like(is_baseline), membership | is_baseline, ~membership])
    directed_relations = np.array([directed_relation])
    features = compute_graph_features(context, np.array([query_entity]), directed_relations, np.array([[candidate_id]]))
    features = features.repeat(len(subsets), 1)
    features[0, :, :REASON_FEATURE_COUNT] = aggregate_reasons(reasons, subsets)[:, :REASON_FEATURE_COUNT]
    logits = pipeline.compute_logits(RerankerInputs(features, np.full((1, len(subsets)), score), directed_relations))
    priorities = np.nan_to_num(pipeline.compute_priorities(logits, directed_relations)[0], neginf=0)
    with_none, with_all = priorities[:2]
    with_only_group, without_group = np.split(priorities[2:], 2)
    weights = (with_only_group - with_none + with_all - without_group) / 2
    attributions = [
        Attribution(int(reasons[first]["source"]), edges[first], float(weight), float(reasons[first]["confidence"]))
        for (first, *_), weight in zip(groups, weights, strict=True)
    ]
    return sorted(attributions, key=lambda attribution: (-attribution.weight, -attribution.confidence))


def _group_reasons(reasons: np.ndarray, edges: dict[int, list[Edge]]) -> list[list[int]]:
    """Group the indices of paths by their relation sequence, most probable first. Any other reason is its own group."""
    groups = defaultdict(list)
    for index in sorted(edges, key=lambda index: -reasons[index]["mass"]):
        is_path = reasons[index]["source"] not in (PEER_VOTE, SHARED_EDGE)
        groups[tuple(edge.directed_relation for edge in edges[index]) if is_path else index].append(index)
    return list(groups.values())


def _get_reason_edges(
    adjacency: EdgeStore, workspace: Workspace, reason: np.void, query_entity: int, candidate_id: int
) -> list[Edge]:
    if reason["source"] == PEER_VOTE:
        return [_get_edge(adjacency, query_entity, workspace.votes.entries[reason["first"]]["edge"])]
    if reason["source"] == SHARED_EDGE:
        return [_get_edge(adjacency, candidate_id, reason["first"])]
    # The path joins a branch of the query entity's search tree to a branch of the candidate's.
    to_query_entity = _trace_to_root(workspace.query_tree.entries, reason["first"])
    from_query_entity = [Edge(end, relation ^ 1, start) for start, relation, end in reversed(to_query_entity)]
    return from_query_entity + _trace_to_root(workspace.candidate_tree, reason["second"])


def _get_edge(adjacency: EdgeStore, entity: int, edge_index: int) -> Edge:
    segments = adjacency.lists[adjacency.list_offsets[entity] : adjacency.list_offsets[entity + 1]]
    segment = segments[np.searchsorted(segments["start"], edge_index, "right") - 1]
    return Edge(entity, int(segment["edge_type"]), int(adjacency.edges[edge_index]["neighbour"]))


def _trace_to_root(tree: np.ndarray, node: int) -> list[Edge]:
    """Return the edges from `node` to the root of a search tree."""
    edges = []
    while (parent := tree[node]["parent"]) >= 0:
        edges.append(Edge(int(tree[node]["key"]), int(tree[node]["edge_type"]) ^ 1, int(tree[parent]["key"])))
        node = parent
    return edges
