"""Collaborative-filtering counts over entities that share an (edge type, neighbour) pair.

A *peer* of the query entity shares one such pair with it, and votes for its own targets under the query's relation.
Conversely, a candidate is supported by each pair that it shares with the query's known targets.
"""

import numpy as np

from wikikg_scale.graph_features.adjacency import (
    EdgeStore,
    compute_stride,
    find_adjacency_list,
    get_edge_range,
    prefetch_edges,
)
from wikikg_scale.graph_features.hash_table import HashTable, clear_table, find_entry, insert_entry
from wikikg_scale.graph_features.search_budget import SearchBudget
from wikikg_scale.kernels.jit import compile_subroutine, make_record_dtype

MIN_PEERS_PER_EDGE, MAX_PEERS_PER_EDGE = 16, 256
MAX_TARGETS_PER_PEER = 128

VOTE_DTYPE = make_record_dtype(
    key=np.int32,  # the entity voted for
    next=np.int32,
    edge=np.int32,  # the query entity's edge, whose (edge type, neighbour) pair the peers share
    count=np.int32,  # sampled peers that have `key` as a target
    voter_count=np.int32,  # sampled peers that have any target
    stride=np.int32,  # with which the peers were sampled
)
SHARED_EDGE_DTYPE = make_record_dtype(
    key=np.int32,  # an (edge type, neighbour) pair, identified by the start of its reverse list
    next=np.int32,
    count=np.int32,  # sampled known targets that have the pair
)


@compile_subroutine
def collect_peer_votes(
    store: EdgeStore, budget: SearchBudget, query_entity: int, edge_type: int, votes: HashTable
) -> int:
    """Fill `votes` from a sample of the peers of each of the query entity's edges. Return the number of entries."""
    clear_table(votes)
    start, stop = get_edge_range(store, query_entity)
    sampled_edges = range(start, stop, compute_stride(stop - start, budget.max_edges))
    peers_per_edge = min(max(budget.max_peers // max(len(sampled_edges), 1), MIN_PEERS_PER_EDGE), MAX_PEERS_PER_EDGE)
    entry_count = 0
    for edge_index in sampled_edges:
        edge = store.edges[edge_index]
        stride = compute_stride(edge.reverse_size, peers_per_edge)
        first_entry = entry_count
        voter_count = 0
        peer_edges = range(edge.reverse_start, edge.reverse_start + edge.reverse_size, stride)
        for peer_edge in peer_edges:
            prefetch_edges(store, store.edges[peer_edge].neighbour)
        for peer_edge in peer_edges:
            peer = store.edges[peer_edge].neighbour
            begin, end = find_adjacency_list(store, peer, edge_type)
            if peer == query_entity or begin == end or entry_count + MAX_TARGETS_PER_PEER > len(votes.entries):
                continue
            voter_count += 1
            for target_edge in range(begin, end, compute_stride(end - begin, MAX_TARGETS_PER_PEER)):
                entry_count = _increment_count(votes, store.edges[target_edge].neighbour, first_entry, entry_count)
        for vote in votes.entries[first_entry:entry_count]:
            vote.edge = edge_index
            vote.voter_count = voter_count
            vote.stride = stride
    return entry_count


@compile_subroutine
def count_target_edges(store: EdgeStore, budget: SearchBudget, begin: int, end: int, shared_edges: HashTable) -> None:
    """Count the (edge type, neighbour) pairs of a sample of the known targets, the adjacency list `begin` to `end`."""
    clear_table(shared_edges)
    entry_count = 0
    target_edges = range(begin, end, compute_stride(end - begin, budget.max_targets))
    for target_edge in target_edges:
        prefetch_edges(store, store.edges[target_edge].neighbour)
    for target_edge in target_edges:
        start, stop = get_edge_range(store, store.edges[target_edge].neighbour)
        if entry_count + budget.max_edges > len(shared_edges.entries):
            break
        for edge in range(start, stop, compute_stride(stop - start, budget.max_edges)):
            if store.edges[edge].reverse_size > 1:
                entry_count = _increment_count(shared_edges, store.edges[edge].reverse_start, 0, entry_count)


@compile_subroutine
def _increment_count(table: HashTable, key: int, first_entry: int, entry_count: int) -> int:
    """Increment the entry for `key` at or after `first_entry`, or else append one. Return the new `entry_count`."""
    index = find_entry(table, key)
    if index >= first_entry:
        table.entries[index].count += 1
        return entry_count
    table.entries[entry_count].key = key
    table.entries[entry_count].count = 1
    insert_entry(table, entry_count)
    return entry_count + 1
