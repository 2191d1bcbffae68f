"""Propose candidates for a query from the graph alone, without embeddings or a scan of all entities."""

from typing import NamedTuple

import numpy as np

from wikikg_scale.graph_features.adjacency import find_adjacency_list, find_edge
from wikikg_scale.graph_features.hash_table import HashTable, clear_table, find_entry, insert_entry
from wikikg_scale.graph_features.neighbour_votes import collect_peer_votes
from wikikg_scale.graph_features.paths import build_path_tree
from wikikg_scale.graph_features.reasons import FeatureContext, Workspace
from wikikg_scale.graph_features.rules import CONFIDENCE_SMOOTHING, compute_confidence
from wikikg_scale.kernels.jit import compile_serial_kernel, compile_subroutine, make_record_dtype
from wikikg_scale.kernels.topk import push_heap

SUPPORT_DTYPE = make_record_dtype(key=np.int32, next=np.int32, max_confidence=np.float32, other_sum=np.float32)
OTHER_CONFIDENCE_WEIGHT = 0.1
"""An entity's support is its highest confidence, plus this multiple of the sum of its other confidences."""


class Proposals(NamedTuple):
    """Unsorted candidates [queries, count]. None of them forms a training triple with its query."""

    ids: np.ndarray  # padded with -1
    support: np.ndarray


def propose_candidates(
    context: FeatureContext, query_entities: np.ndarray, edge_types: np.ndarray, count: int
) -> Proposals:
    """Return each query's `count` entities with the highest support from path rules and peer votes."""
    shape = len(query_entities), count
    proposals = Proposals(np.full(shape, -1), np.zeros(shape, np.float32))
    if count:
        workspace = Workspace.allocate(context.budget)
        table = HashTable.allocate(len(workspace.query_tree.entries) + len(workspace.votes.entries), SUPPORT_DTYPE)
        queries = np.array(query_entities, np.int64), np.array(edge_types, np.int64)
        _fill_proposals(context, workspace, table, *queries, proposals)
    return proposals


@compile_serial_kernel
def _fill_proposals(
    context: FeatureContext,
    workspace: Workspace,
    table: HashTable,
    query_entities: np.ndarray,
    edge_types: np.ndarray,
    out: Proposals,
) -> None:
    store, rules, budget = context
    tree, votes = workspace.query_tree.entries, workspace.votes
    for query in range(len(query_entities)):
        query_entity, edge_type = query_entities[query], edge_types[query]
        clear_table(table)
        entry_count = 0
        for path in tree[1 : build_path_tree(store, tree, query_entity, budget.max_hops)]:
            confidence = compute_confidence(rules, edge_type, path.type, 0.0)
            entry_count = _add_support(table, entry_count, path.key, confidence)
        for vote in votes.entries[: collect_peer_votes(store, budget, query_entity, edge_type, votes)]:
            entry_count = _add_support(
                table, entry_count, vote.key, vote.count / (vote.voter_count + CONFIDENCE_SMOOTHING)
            )
        start, stop = find_adjacency_list(store, query_entity, edge_type)
        for entry in table.entries[:entry_count]:
            support = entry.max_confidence + OTHER_CONFIDENCE_WEIGHT * entry.other_sum
            if support > out.support[query, 0] and find_edge(store, start, stop, entry.key) < 0:
                push_heap(out.support[query], out.ids[query], support, entry.key)


@compile_subroutine
def _add_support(table: HashTable, entry_count: int, entity: int, confidence: float) -> int:
    """Record one more `confidence` for `entity`, and return the new `entry_count`."""
    if confidence == 0:
        return entry_count
    index = find_entry(table, entity)
    if index < 0:
        index = entry_count
        entry_count += 1
        table.entries[index].key = entity
        table.entries[index].max_confidence = table.entries[index].other_sum = 0
        insert_entry(table, index)
    entry = table.entries[index]
    entry.other_sum += min(entry.max_confidence, confidence)
    entry.max_confidence = max(entry.max_confidence, confidence)
    return entry_count
