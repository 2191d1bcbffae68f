import numpy as np
import pytest
import torch

from tests.building import build_small_train_step, build_test_scorer
from wikikg_scale.evaluation import ranking
from wikikg_scale.evaluation.metrics import compute_split_ranks


@pytest.mark.parametrize("chunk_size", [1, 11])
def test_prefetched_negatives_stay_aligned_with_their_queries(small_graph, monkeypatch, chunk_size):
    scorer, rows = (
        build_test_scorer(build_small_train_step(small_graph)),
        np.arange(small_graph.triples("test").size),
    )
    expected = compute_split_ranks(scorer, small_graph, "ogb", "test", rows)
    monkeypatch.setattr(ranking, "NEGATIVE_LIST_CHUNK_SIZE", chunk_size)
    monkeypatch.setitem(ranking.PREFETCH_THREADS, "cpu", 4)
    assert torch.equal(compute_split_ranks(scorer, small_graph, "ogb", "test", rows), expected)
