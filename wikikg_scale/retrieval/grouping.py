"""Group queries by directed relation, so that each candidate is transformed once per group."""

from collections.abc import Iterator

import numpy as np

MAX_GROUP_SIZE = 128
QUERY_CHUNK_SIZE = 8192


def group_by_relation(directed_relations: np.ndarray) -> Iterator[np.ndarray]:
    """Yield bounded [G, Q] batches of indices into `directed_relations`, padded with -1. Each row has one relation."""
    order = np.argsort(directed_relations, kind="stable")
    sorted_relations = directed_relations[order]
    index_in_group = (np.arange(len(order)) - np.searchsorted(sorted_relations, sorted_relations)) % MAX_GROUP_SIZE
    starts = np.flatnonzero(index_in_group == 0)
    sizes = np.diff(starts, append=len(order))
    # Bucketing the groups by size minimises padding.
    size_buckets = np.ceil(np.log2(sizes))
    for groups in (np.flatnonzero(size_buckets == bucket) for bucket in np.unique(size_buckets)):
        columns = np.arange(sizes[groups].max())
        for chunk in np.array_split(groups, -(-len(groups) * len(columns) // QUERY_CHUNK_SIZE)):
            indices = order.take(starts[chunk, None] + columns, mode="clip")
            yield np.where(columns < sizes[chunk, None], indices, -1)
