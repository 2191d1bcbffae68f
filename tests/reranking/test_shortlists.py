"""A seeded property test: for any k, `predict` orders the entities as `evaluate` ranks them."""

from collections import defaultdict

import numpy as np
import pytest

from tests.reranking.graphs import train_short_run
from tests.using import get_labelled_triples
from wikikg_scale.inference.split_evaluation import SplitEvaluation
from wikikg_scale.orchestration.reranker import _build_evaluator


def make_clustered_graph(rng):
    """Each query has many known targets, and 40 of the 280 entities have no training triple."""
    heads = rng.integers(240, size=3000)
    tails = heads // 20 * 20 + rng.integers(20, size=3000)
    rows = rng.permutation(np.unique(np.column_stack([heads, rng.integers(2, size=3000), tails]), axis=0))
    unseen = np.column_stack([np.arange(240, 260), np.zeros(20, int), np.arange(260, 280)])
    labels = np.char.add(np.array(["e", "r", "e"]), np.vstack([unseen, rows]).astype(str))
    return {"valid": labels[:320], "test": labels[320:520], "train": labels[520:]}


def predict_targets(model, queries, side, k, keep_known):
    """Return the predicted labels of each (query entity, relation)."""
    entities, relations = map(list, zip(*queries, strict=True))
    query = {"head" if side == "tail" else "tail": entities}
    table = model.predict(**query, relation=relations, k=k, keep_known=keep_known, keep_self=True)
    targets = defaultdict(list)
    for index, label in zip(table["query"].to_pylist(), table[side].to_pylist(), strict=True):
        targets[queries[index]].append(label)
    return targets


@pytest.fixture(scope="module", params=[0, pytest.param(1, marks=pytest.mark.slow)])
def clustered_model(request, isolated_cache, tmp_path_factory):
    graph = make_clustered_graph(np.random.default_rng(request.param))
    model = train_short_run(graph, tmp_path_factory.mktemp("clustered") / "run")
    assert model.results["with_evidence"]["helps"]
    return model


@pytest.mark.parametrize("side", ["tail", "head"])
def test_predicted_order_gives_evaluated_ranks(clustered_model, side):
    model, run = clustered_model, clustered_model.run
    evaluation = SplitEvaluation(run)
    evaluator = _build_evaluator(evaluation, run.pipeline, run.build_scorer())
    ranks = evaluator.evaluate_split("filtered", "test", evaluation.rows["test"])
    embedding_ranks, expected = (x[int(side == "head")].numpy() for x in ranks[:2])

    def get_cases(split):
        return [((h, r), t) if side == "tail" else ((t, r), h) for h, r, t in get_labelled_triples(model.graph, split)]

    cases = get_cases("test")
    known, queries = {*get_cases("train"), *get_cases("valid"), *cases}, [query for query, _ in cases]

    def compute_ranks(targets):
        filtered = ([x for x in targets[query] if x == target or (query, x) not in known] for query, target in cases)
        return np.array([labels.index(target) + 1 for labels, (_, target) in zip(filtered, cases, strict=True)])

    actual = compute_ranks(predict_targets(model, sorted(set(queries)), side, 280, keep_known=True))
    # A target below the shortlist is also outranked by entities without a training triple, which are never predicted.
    is_reranked = actual <= sum(run.pipeline.sizes[:2])
    is_reranked &= (embedding_ranks <= run.pipeline.sizes.top_k) | (expected < embedding_ranks)
    assert is_reranked.sum() > 30
    # Several test targets of a query share one shortlist, which may differ from their own in its last candidate.
    is_only_target = np.array([queries.count(query) == 1 for query in queries])
    np.testing.assert_array_equal(actual[is_reranked & is_only_target], expected[is_reranked & is_only_target])
    assert np.abs(actual - expected)[is_reranked].max() <= 1
    assert (actual <= expected).all() and (actual >= expected - 41).all()


@pytest.mark.parametrize("keep_known", [False, True])
def test_any_k_gives_prefix_of_full_order(clustered_model, keep_known):
    queries = [(f"e{index}", f"r{index % 2}") for index in range(0, 240, 5)]
    full_order = predict_targets(clustered_model, queries, "tail", 280, keep_known)
    for k in [1, *np.random.default_rng(0).integers(2, 40, 5).tolist(), 100]:
        expected = {query: targets[:k] for query, targets in full_order.items()}
        assert predict_targets(clustered_model, queries, "tail", k, keep_known) == expected
