"""Mine rules, and their confidences, from the training graph.

A rule's head is an edge type. Its body is one of:

- a path type: the rule estimates how often such a path from the query entity ends at a target;
- an edge type: the rule estimates how often an entity that has such an edge is a target of some query.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from scipy.sparse import csr_array

from wikikg_scale.distributed.world import World
from wikikg_scale.graph_features.adjacency import EdgeStore, find_adjacency_list, find_edge
from wikikg_scale.graph_features.hash_table import (
    FIBONACCI_MULTIPLIER,
    HashTable,
    clear_table,
    find_entry,
    insert_entry,
)
from wikikg_scale.graph_features.paths import PATH_DTYPE, build_path_tree
from wikikg_scale.graph_features.search_budget import SearchBudget
from wikikg_scale.kernels.jit import compile_serial_kernel, compile_subroutine, make_record_dtype
from wikikg_scale.machine.parallel import map_on_ranks
from wikikg_scale.machine.progress import report_progress

BODY_HASH_BITS = 40
MAX_PATH_TYPES = 1 << 17
"""Per rule head. A path type that first occurs after so many others is too rare to matter."""
CONFIDENCE_SMOOTHING = 3
"""A pseudo-count added to the denominator of a confidence, so that one hit in one try does not give 1."""
MIN_CONFIDENCE = 0.001
RULE_DTYPE = make_record_dtype(key=np.int64, hits=np.float32, tries=np.float32)
"""`tries` is the total weight of the body's groundings, and `hits` the weight of those for which the head holds."""
PATH_COUNT_DTYPE = make_record_dtype(key=np.int64, next=np.int32, hits=np.float32, tries=np.float32)


class RuleTable(NamedTuple):
    """Rules sorted by key, and so grouped by head, with a bucket index over the keys' high bits."""

    entries: Any  # RULE_DTYPE
    bucket_offsets: Any  # the rules with `key >> shift == b` start at `bucket_offsets[b]`
    shift: int

    @staticmethod
    def make_records(key: np.ndarray, hits: np.ndarray, tries: np.ndarray) -> np.ndarray:
        """Combine three columns into an array of RULE_DTYPE."""
        records = np.empty(len(key), RULE_DTYPE)
        records["key"] = key
        records["hits"] = hits
        records["tries"] = tries
        return records

    @staticmethod
    def from_records(records: np.ndarray, edge_type_count: int) -> "RuleTable":
        """Index `records`, which must be sorted by key. They become read-only."""
        bucket_bits = (2 * len(records) // edge_type_count).bit_length()
        shift = BODY_HASH_BITS - bucket_bits
        bucket_sizes = np.bincount(records["key"] >> shift, minlength=edge_type_count << bucket_bits)
        records.flags.writeable = False  # match memory-mapped arrays, so that numba compiles one specialisation
        return RuleTable(records, np.append(0, bucket_sizes.cumsum()).astype(np.int32), shift)


@register_jitable
def compute_rule_key(edge_type: Any, body: Any) -> Any:
    """Pack the head `edge_type` and a hash of `body` into one key. Both are int64 scalars or arrays."""
    body_hash = (body * FIBONACCI_MULTIPLIER >> (64 - BODY_HASH_BITS)) & ((1 << BODY_HASH_BITS) - 1)
    return (edge_type << BODY_HASH_BITS) | body_hash


@register_jitable
def encode_edge_type_body(edge_type: Any) -> Any:
    """Return the rule body for "the candidate has an edge of `edge_type`". A path rule's body is its path type."""
    return -1 - edge_type


@compile_subroutine
def find_rule(rules: RuleTable, edge_type: int, body: int) -> int:
    """Return the index of the rule, or -1 if it was not mined."""
    key = compute_rule_key(edge_type, body)
    bucket = key >> rules.shift
    for index in range(rules.bucket_offsets[bucket], rules.bucket_offsets[bucket + 1]):
        if rules.entries[index].key == key:
            return index
    return -1


@compile_subroutine
def compute_confidence(rules: RuleTable, edge_type: int, body: int, excluded_weight: float) -> float:
    """Return a rule's smoothed confidence, or 0 if it was not mined.

    `excluded_weight` is subtracted from both counts. It is what the triple being scored may itself have contributed, if
    it is a training triple.
    """
    index = find_rule(rules, edge_type, body)
    if index < 0:
        return 0.0
    rule = rules.entries[index]
    return max(rule.hits - excluded_weight, 0) / (max(rule.tries - excluded_weight, 0) + CONFIDENCE_SMOOTHING)


def mine_rules(store: EdgeStore, budget: SearchBudget, world: World) -> RuleTable:
    """Mine the rules of every edge type, in parallel over ranks and threads. Every rank calls it and gets all rules."""
    edge_type_count = len(store.type_counts)
    examples = _sample_query_entities(store, budget.max_rule_examples)
    with report_progress(edge_type_count, "rule heads") as advance:

        def mine_edge_type(edge_type: int) -> np.ndarray:
            advance(world.size)
            return _mine_path_rules(store, budget, examples[edge_type], edge_type)

        path_rules = map_on_ranks(mine_edge_type, range(edge_type_count), world)
    records = np.concatenate([_mine_edge_type_rules(store), *path_rules])
    return RuleTable.from_records(records[np.argsort(records["key"], kind="stable")], edge_type_count)


def _sample_query_entities(store: EdgeStore, max_count: int) -> list[np.ndarray]:
    """Return, for each edge type, an evenly spaced sample of the entities that have such an edge."""
    edge_type_count = len(store.type_counts)
    incidence = _build_incidence_matrix(store).tocsc()
    samples = []
    for edge_type in range(edge_type_count):
        entities = incidence.indices[incidence.indptr[edge_type] : incidence.indptr[edge_type + 1]]
        indices = np.linspace(0, len(entities), min(len(entities), max_count), endpoint=False)
        samples.append(entities[indices.astype(np.int64)].astype(np.int64))
    return samples


def _build_incidence_matrix(store: EdgeStore) -> csr_array:
    """Return [entities, edge types], with 1 where the entity has an edge of that type."""
    edge_types = np.ascontiguousarray(store.lists["edge_type"][:-1])
    shape = len(store.list_offsets) - 1, len(store.type_counts)
    return csr_array((np.ones(len(edge_types), np.int32), edge_types, store.list_offsets), shape=shape)


def _mine_edge_type_rules(store: EdgeStore) -> np.ndarray:
    incidence = _build_incidence_matrix(store)
    cooccurrences = (incidence.T @ incidence).tocoo()
    # An entity is a target under an edge type exactly if it has an edge of the opposite type.
    reverse_head_types, body_types = (ids.astype(np.int64) for ids in cooccurrences.coords)
    keys = compute_rule_key(reverse_head_types ^ 1, encode_edge_type_body(body_types))
    return RuleTable.make_records(keys, cooccurrences.data, store.type_counts[body_types, 0])


def _mine_path_rules(store: EdgeStore, budget: SearchBudget, query_entities: np.ndarray, edge_type: int) -> np.ndarray:
    table = HashTable.allocate(min(len(query_entities) * budget.max_paths, MAX_PATH_TYPES), PATH_COUNT_DTYPE)
    tree = np.empty(budget.max_paths, PATH_DTYPE)
    counts = table.entries[: _count_path_types(store, edge_type, query_entities, budget.max_hops, tree, table)]
    counts = counts[counts["hits"] > MIN_CONFIDENCE * (counts["tries"] + CONFIDENCE_SMOOTHING)]
    return RuleTable.make_records(compute_rule_key(edge_type, counts["key"]), counts["hits"], counts["tries"])


@compile_serial_kernel
def _count_path_types(
    store: EdgeStore, edge_type: int, query_entities: np.ndarray, max_hops: int, tree: np.ndarray, table: HashTable
) -> int:
    """Sum the mass of all paths (`tries`) and of those that end at a target (`hits`), by path type.

    Returns the number of path types in `table`.
    """
    clear_table(table)
    type_count = 0
    for query_entity in query_entities:
        start, stop = find_adjacency_list(store, query_entity, edge_type)
        for path in tree[1 : build_path_tree(store, tree, query_entity, max_hops)]:
            if path.hops == 1 and path.edge_type == edge_type:  # the rule's body would be its own head
                continue
            index = find_entry(table, path.type)
            if index < 0:
                if type_count == len(table.entries):
                    continue
                index = type_count
                type_count += 1
                table.entries[index].key = path.type
                table.entries[index].hits = table.entries[index].tries = 0
                insert_entry(table, index)
            table.entries[index].tries += path.mass
            if find_edge(store, start, stop, path.key) >= 0:
                table.entries[index].hits += path.mass
    return type_count
