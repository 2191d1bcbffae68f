"""Approximate search, compared with exact search."""

import shutil

import numpy as np
import pytest

from tests.using import make_cycle_triples, run_command, train_briefly
from wikikg_scale import UserError
from wikikg_scale.retrieval import approximate
from wikikg_scale.retrieval.index import FaissIndex, compute_query_points
from wikikg_scale.retrieval.search import search_exact

LABELS = [f"e{i}" for i in range(1500)]
QUERIES = {"head": LABELS[1:101], "relation": ["next", "in"] * 50}


@pytest.fixture(autouse=True)
def small_index_limits(monkeypatch):
    monkeypatch.setattr(approximate, "MIN_INDEXED_CANDIDATES", 100)
    monkeypatch.setattr(approximate, "MIN_SHORTLIST_SIZE", 60)
    monkeypatch.setattr(approximate, "BASE_NPROBE", 2)
    monkeypatch.setattr(approximate, "RESCORING_COST", 1)
    monkeypatch.setattr(approximate, "CALIBRATION_QUERY_COUNT", 100)


@pytest.fixture
def forbid_exact_fallback(model, monkeypatch):
    """Fail on a fallback to exact search, which would otherwise hide a faulty index."""
    model.predict("e0", "next", approximate=True)
    exact_search = approximate.search_exact

    def search_empty_request(scorer, request):
        assert len(request.query_entities) == 0
        return exact_search(scorer, request)

    monkeypatch.setattr(approximate, "search_exact", search_empty_request)


def train_model(directory, **settings):
    """Train on a graph in which 90% of the entities are `in` e0, with relations initialised far from the identity."""
    triples = make_cycle_triples(LABELS, ["next"]) + [(x, "in", "e0") for i, x in enumerate(LABELS) if i % 10]
    splits = {"train": triples, "test": [("unseen", "in", "e1")]}
    return train_briefly(splits, directory, **{"model.identity": 0} | settings)


@pytest.fixture(scope="module")
def model(isolated_cache, tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("run"))


def measure_recall(model, **arguments):
    """Return the recall, after asserting that the results are as many as exact search's, and have exact scores."""
    expected, actual = (model.predict(**arguments, approximate=x).drop_columns("rank") for x in (False, True))
    assert len(actual) == len(expected)
    scores = model.score(actual["head"], actual["relation"], actual["tail"])
    np.testing.assert_allclose(actual["score"], scores["score"], rtol=1e-4, atol=1e-6)
    assert scores["known"].null_count == len(actual)
    return len(actual.join(expected, ["query", "head", "tail"], join_type="left semi")) / len(expected)


def test_index_recall_is_high_for_every_relation_and_side(model, forbid_exact_fallback):
    assert measure_recall(model, **QUERIES) >= 0.95
    assert measure_recall(model, tail=QUERIES["head"], relation=QUERIES["relation"]) >= 0.95


def test_recall_reaches_target_for_a_larger_k(model):
    assert measure_recall(model, head=LABELS[:100], relation="next", k=50) >= 0.95


def test_search_is_exact_if_no_parameters_reach_target_recall(isolated_cache, tmp_path, monkeypatch):
    model = train_model(tmp_path, seed=2)
    monkeypatch.setattr(approximate, "RESCORING_COST", 20)  # allows only the shortest shortlist
    monkeypatch.setattr(approximate, "compute_query_points", lambda *x: -compute_query_points(*x))
    assert model.predict(**QUERIES, approximate=True) == model.predict(**QUERIES)


@pytest.mark.parametrize(("score", "embedding_dim"), [("transe", 7), ("rotate", 8), ("complex", 8)])
def test_index_supports_other_distances_and_dot_products(isolated_cache, tmp_path, score, embedding_dim):
    model = train_model(tmp_path, **{"model.score": score, "model.width": embedding_dim})
    assert measure_recall(model, tail=QUERIES["head"], relation=QUERIES["relation"]) >= 0.95


def test_recall_stays_high_with_many_filtered_targets(model, forbid_exact_fallback):
    assert measure_recall(model, relation="in", tail="e0") > 0.8


def test_restricted_request_is_calibrated_on_a_sample_of_its_queries(model, monkeypatch):
    query_counts = []

    def count_exact_queries(scorer, request):
        query_counts.append(len(request.query_entities))
        return search_exact(scorer, request)

    monkeypatch.setattr(approximate, "search_exact", count_exact_queries)
    arguments = {"head": LABELS[:500], "relation": "next", "among": LABELS[::3]}
    assert measure_recall(model, **arguments) >= 0.95
    assert sum(query_counts) == approximate.CALIBRATION_QUERY_COUNT
    assert set(model.predict(**arguments, approximate=True)["tail"].to_pylist()) <= set(arguments["among"])


def test_empty_shortlist_falls_back_to_exact_search(model, monkeypatch):
    model.predict("e0", "next", approximate=True)
    monkeypatch.setattr(FaissIndex, "search", lambda _, points, count, *_args: np.full((len(points), count), -1))
    assert measure_recall(model, **QUERIES) == 1


@pytest.mark.parametrize("options", [{"k": 2000}, {"among": LABELS[:20]}, {"among_answers": True, "keep_known": True}])
def test_few_candidates_or_large_k_match_exact_search(model, options):
    assert model.predict(["e1", "e2"], "in", approximate=True, **options) == model.predict(
        ["e1", "e2"], "in", **options
    )


def test_index_is_cached_per_weights_and_rebuilt_if_corrupt(model, tmp_path):
    def run_predict(run_directory):
        arguments = ["--head", "e1", "--relation", "next", "--approximate", "--prepare.cache", tmp_path / "cache"]
        return run_command("predict", run_directory, *arguments)

    first = run_predict(model.path)
    assert "Building the index" in first.err and "recall@16" in first.err
    cached = run_predict(shutil.copytree(model.path, tmp_path / "copy"))
    assert "Building" not in cached.err and "recall" in cached.err and cached.out == first.out
    [index_path] = (tmp_path / "cache").glob("derived/*/index-*/index.arrow")
    index_path.write_bytes(index_path.read_bytes()[:-100])
    rebuilt = run_predict(model.path)
    assert "Building" in rebuilt.err and rebuilt.out == first.out
    assert "Building" in run_predict(train_model(tmp_path / "other", seed=1).path).err


@pytest.mark.parametrize("score", ["pairre", "interht"])
def test_unsupported_score_raises_user_error(isolated_cache, tmp_path, score):
    model = train_briefly(make_cycle_triples(LABELS[:9]), tmp_path, **{"model.score": score})
    with pytest.raises(UserError, match="does not support this run's score"):
        model.predict("e1", "next", approximate=True)
