import numpy as np
import pytest
import torch

from wikikg_scale.kernels.topk import TopKAccumulator, push_heap, sort_heap


def make_tied_candidates(count):
    """Return shuffled ids, scores with many ties, and the order of descending score and then ascending id."""
    rng = np.random.default_rng(0)
    ids, scores = rng.permutation(count), rng.integers(20, size=count).astype(float)
    return ids, scores, sorted(range(count), key=lambda i: (-scores[i], ids[i]))


def test_accumulator_merges_blocks_and_breaks_ties_by_id():
    ids, scores, order = make_tied_candidates(300)
    accumulator = TopKAccumulator(1, 40, torch.from_numpy(scores))
    for block in np.array_split(np.arange(300), 11):
        accumulator.add(torch.from_numpy(scores[None, block]), torch.from_numpy(ids[block]))
    assert accumulator.get_result().ids[0].tolist() == ids[order[:40]].tolist()


@pytest.mark.parametrize(("count", "k"), [(300, 1), (300, 40), (5, 8)])
def test_sorted_heap_holds_the_top_k_and_then_sentinels(count, k):
    ids, scores, order = make_tied_candidates(count)
    heap_scores, heap_ids = np.full(k, -np.inf), np.full(k, -1)
    for score, candidate_id in zip(scores, ids, strict=True):
        push_heap(heap_scores, heap_ids, score, candidate_id)
    sort_heap(heap_scores, heap_ids)
    assert heap_ids.tolist() == [*ids[order], *[-1] * k][:k]
    assert heap_scores.tolist() == [*scores[order], *[-np.inf] * k][:k]
