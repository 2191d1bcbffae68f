"""List the graph patterns that support a candidate. Each one is a *reason*, and has one of these sources:

- ONE_HOP to MORE_HOPS: a path between the query entity and the candidate.
- PEER_VOTE: peers of the query entity have the candidate as a target.
- SHARED_EDGE: the candidate shares an (edge type, neighbour) pair with known targets of the query.
- EDGE_TYPE_RULE: the candidate has an edge of a type that targets of the relation tend to have.

`prepare_query_entity` runs once per query entity, and `prepare_query` once per query. `list_reasons` then runs once per
candidate, independently of the others. If the query and the candidate form a training triple, no reason that depends on
that triple is listed.
"""

from typing import Any, NamedTuple

import numpy as np

from wikikg_scale.graph_features.adjacency import (
    EdgeStore,
    compute_stride,
    count_edge,
    find_adjacency_list,
    find_edge,
    get_edge_range,
)
from wikikg_scale.graph_features.hash_table import HashTable, find_entry, find_next_entry
from wikikg_scale.graph_features.neighbour_votes import (
    SHARED_EDGE_DTYPE,
    VOTE_DTYPE,
    collect_peer_votes,
    count_target_edges,
)
from wikikg_scale.graph_features.paths import PATH_DTYPE, build_path_tree, index_path_endpoints, is_on_path
from wikikg_scale.graph_features.rules import CONFIDENCE_SMOOTHING, RuleTable, compute_confidence, encode_edge_type_body
from wikikg_scale.graph_features.search_budget import SearchBudget
from wikikg_scale.kernels.jit import compile_subroutine, make_record_dtype

ONE_HOP, TWO_HOPS, THREE_HOPS, MORE_HOPS, PEER_VOTE, SHARED_EDGE, EDGE_TYPE_RULE = range(SOURCE_COUNT := 7)
MAX_PATHS_PER_CANDIDATE = 256
MAX_PATHS_PER_ENDPOINT = 64
"""The maximum number of paths of the query entity's tree that are joined at one intermediate entity."""
MAX_EDGE_TYPES_PER_CANDIDATE = 64

# `first` and `second` locate the pattern:
#
#   source           first                              second
#   a path           a path in the query entity's tree  a path in the candidate's tree
#   PEER_VOTE        an entry of `Workspace.votes`
#   SHARED_EDGE      an edge of the candidate           the number of sampled known targets that share its pair
#   EDGE_TYPE_RULE   an edge type of the candidate
REASON_DTYPE = make_record_dtype(
    source=np.int32,
    first=np.int32,
    second=np.int32,
    confidence=np.float32,  # that the candidate is a target of the query
    reverse_confidence=np.float32,  # that the query entity is a target of the candidate, in the opposite direction
    mass=np.float32,
    reverse_mass=np.float32,
)


class FeatureContext(NamedTuple):
    """The read-only inputs from which graph features are computed."""

    store: EdgeStore
    rules: RuleTable
    budget: SearchBudget


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    query_tree: HashTable  # paths from the query entity, indexed by endpoint
    candidate_tree: Any  # paths from the candidate
    votes: HashTable
    shared_edges: HashTable
    reasons: Any

    @staticmethod
    def allocate(budget: SearchBudget) -> "Workspace":
        return Workspace(
            HashTable.allocate(budget.max_paths, PATH_DTYPE),
            np.empty(budget.max_candidate_paths, PATH_DTYPE),
            HashTable.allocate(8 * budget.max_peers, VOTE_DTYPE),
            HashTable.allocate(budget.max_targets * budget.max_edges // 2, SHARED_EDGE_DTYPE),
            np.empty(MAX_PATHS_PER_CANDIDATE + 2 * budget.max_edges + MAX_EDGE_TYPES_PER_CANDIDATE, REASON_DTYPE),
        )


@compile_subroutine
def prepare_query_entity(context: FeatureContext, workspace: Workspace, query_entity: int) -> None:
    """Fill `workspace` with the paths from `query_entity`, which serve its queries of every relation."""
    tree = workspace.query_tree
    index_path_endpoints(tree, build_path_tree(context.store, tree.entries, query_entity, context.budget.max_hops))


@compile_subroutine
def prepare_query(context: FeatureContext, workspace: Workspace, query_entity: int, edge_type: int) -> None:
    """Fill `workspace` with the counts that depend on the query's relation, but not on the candidate."""
    store, _, budget = context
    collect_peer_votes(store, budget, query_entity, edge_type, workspace.votes)
    begin, end = find_adjacency_list(store, query_entity, edge_type)
    count_target_edges(store, budget, begin, end, workspace.shared_edges)


@compile_subroutine
def list_reasons(
    context: FeatureContext, workspace: Workspace, query_entity: int, edge_type: int, candidate: int
) -> int:
    """Fill `workspace.reasons` for a candidate of the most recently prepared query, and return their number."""
    in_train = count_edge(context.store, query_entity, edge_type, candidate)  # 1 for a training triple, else 0
    count = _list_paths(context, workspace, edge_type, candidate, in_train) if candidate != query_entity else 0
    count = _list_votes(context, workspace, edge_type, candidate, in_train, count)
    count = _list_shared_edges(context, workspace, query_entity, edge_type, candidate, count)
    return _list_edge_type_rules(context, workspace, edge_type, candidate, in_train, count)


@compile_subroutine
def _list_paths(context: FeatureContext, workspace: Workspace, edge_type: int, candidate: int, in_train: int) -> int:
    """Bidirectional search: join paths from the query entity (prefixes) with paths from the candidate (suffixes).

    To list each path once, it is joined only at the last of its entities that the query entity's tree reaches.
    """
    store, rules, budget = context
    query_tree = workspace.query_tree.entries
    candidate_tree = workspace.candidate_tree
    count = 0
    for suffix_index in range(build_path_tree(store, candidate_tree, candidate, budget.max_candidate_hops)):
        suffix = candidate_tree[suffix_index]
        prefix_index = find_entry(workspace.query_tree, suffix.key)
        for _ in range(MAX_PATHS_PER_ENDPOINT):
            if prefix_index < 0 or count == MAX_PATHS_PER_CANDIDATE:
                break
            prefix = query_tree[prefix_index]
            hops = prefix.hops + suffix.hops
            if hops > budget.max_hops:
                break
            is_last_join = suffix_index == 0 or suffix.last_reverse_size > prefix.max_expanded_size
            path_type = prefix.type * suffix.hash_scale + suffix.reverse_type
            is_scored_triple = hops == 1 and path_type == edge_type + 1
            if (
                is_last_join
                and not is_scored_triple
                and not _have_common_entity(query_tree, prefix_index, candidate_tree, suffix.parent)
            ):
                reverse_type = suffix.type * prefix.hash_scale + prefix.reverse_type
                reason = workspace.reasons[count]
                reason.source = min(hops - 1, MORE_HOPS)
                reason.first = prefix_index
                reason.second = suffix_index
                reason.mass = prefix.mass * suffix.reverse_mass
                reason.reverse_mass = prefix.reverse_mass * suffix.mass
                reason.confidence = compute_confidence(rules, edge_type, path_type, in_train * reason.mass)
                reason.reverse_confidence = compute_confidence(
                    rules, edge_type ^ 1, reverse_type, in_train * reason.reverse_mass
                )
                count += 1
            prefix_index = find_next_entry(workspace.query_tree, prefix_index)
    return count


@compile_subroutine
def _have_common_entity(tree: np.ndarray, path_index: int, other_tree: np.ndarray, other_index: int) -> bool:
    while other_index >= 0 and not is_on_path(tree, path_index, other_tree[other_index].key):
        other_index = other_tree[other_index].parent
    return other_index >= 0


@compile_subroutine
def _list_votes(
    context: FeatureContext, workspace: Workspace, edge_type: int, candidate: int, in_train: int, count: int
) -> int:
    start, stop = find_adjacency_list(context.store, candidate, edge_type ^ 1)
    in_degree = stop - start - in_train  # other query entities that have the candidate as a target
    index = find_entry(workspace.votes, candidate)
    while index >= 0:
        vote = workspace.votes.entries[index]
        edge = context.store.edges[vote.edge]
        if edge.reverse_start != start:  # otherwise the edge is the triple being scored
            reason = workspace.reasons[count]
            reason.source = PEER_VOTE
            reason.first = index
            reason.confidence = vote.count / (vote.voter_count + CONFIDENCE_SMOOTHING)
            reason.reverse_confidence = min(vote.count * vote.stride / (in_degree + CONFIDENCE_SMOOTHING), 1)
            reason.mass = 1 / edge.reverse_size
            reason.reverse_mass = 1 / in_degree
            count += 1
        index = find_next_entry(workspace.votes, index)
    return count


@compile_subroutine
def _list_shared_edges(
    context: FeatureContext, workspace: Workspace, query_entity: int, edge_type: int, candidate: int, count: int
) -> int:
    store, _, budget = context
    targets_start, targets_stop = find_adjacency_list(store, query_entity, edge_type)
    if targets_start == targets_stop:
        return count
    stride = compute_stride(targets_stop - targets_start, budget.max_targets)
    scored_edge = find_edge(store, targets_start, targets_stop, candidate)
    in_train = scored_edge >= 0
    is_sampled_target = in_train and (scored_edge - targets_start) % stride == 0
    start, stop = get_edge_range(store, candidate)
    for edge_index in range(start, stop, compute_stride(stop - start, budget.max_edges)):
        edge = store.edges[edge_index]
        index = find_entry(workspace.shared_edges, edge.reverse_start)
        target_count = workspace.shared_edges.entries[index].count - is_sampled_target if index >= 0 else 0
        if target_count <= 0 or edge.reverse_start == targets_start:  # the latter edge is the triple being scored
            continue
        reason = workspace.reasons[count]
        reason.source = SHARED_EDGE
        reason.first = edge_index
        reason.second = target_count
        reason.confidence = min(target_count * stride / (edge.reverse_size + CONFIDENCE_SMOOTHING), 1)
        reason.reverse_confidence = (
            target_count * stride / (targets_stop - targets_start - in_train + CONFIDENCE_SMOOTHING)
        )
        reason.mass = 1 / edge.reverse_size
        reason.reverse_mass = 1 / (stop - start - in_train)
        count += 1
    return count


@compile_subroutine
def _list_edge_type_rules(
    context: FeatureContext, workspace: Workspace, edge_type: int, candidate: int, in_train: int, count: int
) -> int:
    store, rules, _ = context
    list_start, list_stop = store.list_offsets[candidate], store.list_offsets[candidate + 1]
    start, stop = find_adjacency_list(store, candidate, edge_type ^ 1)
    sampled_lists = range(list_start, list_stop, compute_stride(list_stop - list_start, MAX_EDGE_TYPES_PER_CANDIDATE))
    mass = 1 / max(len(sampled_lists) - (stop > start), 1)
    excluded_weight = 1.0 if in_train and stop - start == 1 else 0.0
    for list_index in sampled_lists:
        body_type = store.lists[list_index].edge_type
        if body_type == edge_type ^ 1:
            continue
        reason = workspace.reasons[count]
        reason.source = EDGE_TYPE_RULE
        reason.first = body_type
        reason.confidence = compute_confidence(rules, edge_type, encode_edge_type_body(body_type), excluded_weight)
        reason.reverse_confidence = compute_confidence(
            rules, body_type ^ 1, encode_edge_type_body(edge_type ^ 1), excluded_weight
        )
        reason.mass = reason.reverse_mass = mass
        count += 1
    return count
