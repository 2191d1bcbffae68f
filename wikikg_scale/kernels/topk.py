"""Top-k selection over a stream of scored candidates.

Everything here uses one order: descending score, with ties broken by ascending id. To break ties by arrival order, or
to select rows of a table, pass row indices as the ids.

- `TopK.from_candidates` selects from arrays that are already in memory.
- `TopKAccumulator` selects from blocks of scores, on any device.
- `push_heap` and `sort_heap` select inside compiled code, one candidate at a time.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor


class TopK(NamedTuple):
    """The best candidates of each query, [queries, k] and best first. Unused columns have a score of -inf."""

    ids: np.ndarray
    scores: np.ndarray

    @staticmethod
    def from_candidates(ids: np.ndarray, scores: np.ndarray, k: int) -> "TopK":
        """Select the top `k` from unsorted `ids` and `scores`, both [queries, candidates]."""
        order = np.lexsort((ids, -scores))[:, :k]
        return TopK(np.take_along_axis(ids, order, 1), np.take_along_axis(scores, order, 1))

    @staticmethod
    def make_empty(query_count: int, k: int) -> "TopK":
        """Return a result with no candidates: every id is -1 and every score is -inf."""
        return TopK(np.full((query_count, k), -1), np.full((query_count, k), -np.inf))


class TopKAccumulator:
    """The running top `k` of each query, with the dtype and device of `like`.

    The CPU keeps one heap per query. Other devices use `torch.topk`, which breaks ties for the k-th rank arbitrarily.
    """

    def __init__(self, query_count: int, k: int, like: Tensor) -> None:
        self.scores = like.new_full((query_count, k), -torch.inf)
        self.ids = torch.full_like(self.scores, -1, dtype=torch.int64)

    def add(self, scores: Tensor, candidate_ids: Tensor) -> None:
        """Merge a block of `scores` [queries, C], whose `candidate_ids` are [C] or [queries, C]."""
        candidate_ids = candidate_ids.view(-1, scores.shape[1])
        if scores.device.type == "cpu":
            _push_block(self.scores.numpy(), self.ids.numpy(), scores.contiguous().numpy(), candidate_ids.numpy())
            return
        block_top = scores.topk(min(self.scores.shape[1], scores.shape[1]))
        ids = torch.cat([self.ids, candidate_ids.expand_as(scores).gather(1, block_top.indices)], 1)
        self.scores, columns = torch.cat([self.scores, block_top.values], 1).topk(self.scores.shape[1])
        self.ids = ids.gather(1, columns)

    def get_result(self) -> TopK:
        """Return the sorted top k of all blocks added so far."""
        return TopK.from_candidates(self.ids.cpu().numpy(), self.scores.cpu().numpy(), self.ids.shape[1])


@register_jitable(_nrt=False)
def push_heap(scores: Any, ids: Any, score: float, candidate_id: int) -> None:
    """Replace the worst entry of the min-heap `scores`, `ids` [k] with the candidate, if the candidate is better.

    The worst entry is at index 0, so a hot loop can skip the call when `score < scores[0]`. A heap starts out filled
    with one sentinel, such as a score of -inf and an id of -1. Compile callers with `jit.compile_cached`.
    """
    if (score, -candidate_id) > (scores[0], -ids[0]):
        _replace_root(scores, ids, len(scores), score, candidate_id)


@register_jitable(_nrt=False)
def sort_heap(scores: Any, ids: Any) -> None:
    """Sort a heap that `push_heap` filled, in place and best first."""
    for size in range(len(scores) - 1, 0, -1):
        score, candidate_id = scores[size], ids[size]
        scores[size], ids[size] = scores[0], ids[0]
        _replace_root(scores, ids, size, score, candidate_id)


@register_jitable(_nrt=False)
def _replace_root(scores: Any, ids: Any, size: int, score: float, candidate_id: int) -> None:
    """Overwrite the root of the heap in the first `size` entries with the candidate, and sift it down."""
    index = 0
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size and (scores[child + 1], -ids[child + 1]) < (scores[child], -ids[child]):
            child += 1
        if (score, -candidate_id) <= (scores[child], -ids[child]):
            break
        scores[index] = scores[child]
        ids[index] = ids[child]
        index = child
    scores[index] = score
    ids[index] = candidate_id


@numba.njit(cache=True, nogil=True)
def _push_block(heap_scores: np.ndarray, heap_ids: np.ndarray, scores: np.ndarray, candidate_ids: np.ndarray) -> None:
    for query in range(len(scores)):
        ids = candidate_ids[query % len(candidate_ids)]
        min_score = heap_scores[query, 0]
        for column in range(len(ids)):
            score = scores[query, column]
            # Testing ties here saves a call for each filtered candidate, whose -inf equals the sentinel.
            if score >= min_score and (score > min_score or ids[column] < heap_ids[query, 0]):
                push_heap(heap_scores[query], heap_ids[query], score, ids[column])
                min_score = heap_scores[query, 0]
