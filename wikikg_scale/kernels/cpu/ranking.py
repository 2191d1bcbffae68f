"""Mask known targets among a query's candidates, and count the candidates that outscore the target."""

from typing import Any

import numpy as np
import torch
from numba import get_num_threads, prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.simd import inline, kernel, subroutine
from wikikg_scale.kernels.interface import Scores, Spans

BINARY_SEARCH_RATIO = 4
"""Above this many known targets per candidate, binary search for the candidates is faster than hash lookups."""


@inline
def find_lower_bound(values: Any, low: int, high: int, value: int) -> int:
    """Return the first index in [low, high) at which the sorted `values` are at least `value`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return low


@inline
def _match_by_hash_table(values: Any, candidate_ids: Any, buckets: Any, chain: Any, matches: Any) -> int:
    """Write to `matches` the indices of the `candidate_ids` that are in `values`, and return their count.

    Looks each value up in the candidates' hash table, which consists of `buckets` and `chain`.
    """
    count = 0
    for position in range(len(values)):
        j = buckets[values[position] & (len(buckets) - 1)]
        while j >= 0:
            if candidate_ids[j] == values[position]:
                matches[count] = j
                count += 1
            j = chain[j]
    return count


@inline
def _match_by_binary_search(values: Any, candidate_ids: Any, matches: Any) -> int:
    """Write to `matches` the indices of the `candidate_ids` that are in `values`, and return their count.

    Runs one branch-free binary search per candidate, all in lockstep, so that their cache misses overlap.
    """
    length = len(values)
    count = 0
    matches[:] = 0
    while length > 1:
        half = length >> 1
        for j in range(len(candidate_ids)):
            matches[j] += half * (values[np.uint64(matches[j] + half)] <= candidate_ids[j])
        length -= half
    for j in range(len(candidate_ids)):
        is_match = values[matches[j]] == candidate_ids[j]
        matches[count] = j
        count += is_match
    return count


@inline
def _find_query_with_same_span(begin: Any, end: Any, i: int, start: int) -> int:
    """Return the first query from `start` onwards that has the same span as query `i`, or the query count."""
    while start < len(begin) and (begin[start] != begin[i] or end[start] != end[i]):
        start += 1
    return start


@subroutine
def mask_group(
    negative: Any, candidate_ids: Any, values: Any, begin: Any, end: Any, buckets: Any, hash_buffers: Any
) -> None:
    """Mask the known targets of one group.

    The candidates are hashed once, so the cost of a query is proportional to its number of known targets.
    """
    mask = len(buckets) - 1
    min_id = np.iinfo(np.int64).max
    max_id = -1
    chain = hash_buffers[0]
    matches = hash_buffers[1]
    buckets[:] = -1
    for j in range(len(candidate_ids)):
        chain[j] = buckets[candidate_ids[j] & mask]
        buckets[candidate_ids[j] & mask] = j
        min_id = min(min_id, candidate_ids[j])
        max_id = max(max_id, candidate_ids[j])
    for i in range(len(begin)):
        may_share_span = end[i] - begin[i] > len(begin)  # only a long span repays the search for duplicates
        if may_share_span and _find_query_with_same_span(begin, end, i, 0) < i:
            continue
        low = find_lower_bound(values, begin[i], end[i], min_id)
        known_targets = values[low : find_lower_bound(values, low, end[i], max_id + 1)]
        if len(known_targets) > BINARY_SEARCH_RATIO * len(candidate_ids):
            count = _match_by_binary_search(known_targets, candidate_ids, matches)
        else:
            count = _match_by_hash_table(known_targets, candidate_ids, buckets, chain, matches)
        query = i
        while count and query < len(begin):
            for match in range(count):
                negative[query, matches[match]] = -np.inf
            query = _find_query_with_same_span(begin, end, i, query + 1) if may_share_span else len(begin)


@kernel
def _mask_known_targets(
    negative: Any, candidate_ids: Any, values: Any, begin: Any, end: Any, buckets: Any, hash_buffers: Any
) -> None:
    group_count, thread_count = len(candidate_ids), len(buckets)
    for thread in prange(thread_count):
        # Contiguous ranges balance the load: every other group predicts heads, which have most of the known targets.
        for group in range(
            group_count * np.int64(thread) // thread_count, group_count * (np.int64(thread) + 1) // thread_count
        ):
            mask_group(
                negative[group], candidate_ids[group], values, begin[group], end[group], buckets[thread],
                hash_buffers[thread],
            )  # fmt: skip


def allocate_hash_tables(thread_count: int, candidate_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Allocate each thread's `buckets` and `hash_buffers` for `mask_group`."""
    buckets = np.empty((thread_count, 4 << candidate_count.bit_length()), np.int32)
    return buckets, np.empty((thread_count, 2, candidate_count), np.int32)


def mask_known_targets(negative: Tensor, candidate_ids: Tensor, known_targets: Spans) -> None:
    scratch = allocate_hash_tables(get_num_threads(), candidate_ids.shape[1])
    _mask_known_targets(
        view_as_array(negative), view_as_array(candidate_ids), *map(view_as_array, known_targets), *scratch
    )


@kernel
def _count_higher_scores(positive: Any, negative: Any, out: Any) -> None:
    for i in prange(len(positive)):
        count = 0
        score = positive[i]
        negative_scores = negative[i]
        for j in range(len(negative_scores)):
            count += (negative_scores[j] > score) + (negative_scores[j] >= score)
        out[i] = count


def count_higher_scores(scores: Scores) -> Tensor:
    out = torch.empty(scores.positive.shape, dtype=torch.int64)
    _count_higher_scores(
        view_as_array(scores.positive).reshape(-1),
        view_as_array(scores.negative.flatten(0, 1)),
        view_as_array(out).reshape(-1),
    )
    return out
