import numpy as np
import pytest

from tests.building import CPU_RUNTIME
from wikikg_scale.graph.triples import Triples
from wikikg_scale.graph_features import features as feature
from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.graph_features.reasons import EDGE_TYPE_RULE, PEER_VOTE, FeatureContext, Workspace
from wikikg_scale.graph_features.rules import mine_rules
from wikikg_scale.graph_features.search_budget import SearchBudget
from wikikg_scale.reranking.config import RerankerConfig


def build_context(rows, num_entities, num_relations, **settings):
    store = EdgeStore.from_triples(Triples(*np.array(rows, np.int32).T.copy()), num_entities, num_relations)
    config = RerankerConfig(**settings)
    budget = SearchBudget.from_limits(config.hops, config.paths)
    return FeatureContext(store, mine_rules(store, budget, CPU_RUNTIME.world), budget)


def make_random_rows(num_entities, num_relations, count):
    return np.unique(
        np.random.default_rng(0).integers([num_entities, num_relations, num_entities], size=(count, 3)), axis=0
    )


def get_reasons(context, query_entity, edge_type, candidate):
    return feature.collect_reasons(
        context, Workspace.allocate(context.budget), query_entity, edge_type, candidate
    ).copy()


def compute_reference_masses(rows, start, end, hops):
    """Enumerate the simple paths of `hops` edges by brute force, and return their random-walk probabilities."""
    edges = [(h, 2 * r, t) for h, r, t in rows] + [(t, 2 * r + 1, h) for h, r, t in rows]
    walks = [([start], 1.0)]
    for _ in range(hops):
        walks = [
            ([*walk, b], mass / sum(edge[:2] == (a, edge_type) for edge in edges))
            for walk, mass in walks
            for a, edge_type, b in edges
            if a == walk[-1] and b not in walk
        ]
    return sorted(mass for walk, mass in walks if walk[-1] == end)


@pytest.mark.parametrize("paths", [64, 4096])
def test_paths_are_unique_and_complete_within_a_large_budget(paths):
    rows = make_random_rows(30, 3, 80).tolist()
    context = build_context(rows, 30, 4, paths=paths)
    for candidate in range(1, 30):
        reasons = get_reasons(context, 0, 6, candidate)
        for hops in (1, 2, 3):
            actual = np.sort(reasons["mass"][reasons["source"] == hops - 1])
            expected = compute_reference_masses(rows, 0, candidate, hops)
            if paths == 4096:
                np.testing.assert_allclose(actual, expected, rtol=1e-5)
            assert len(actual) <= len(expected)


def test_training_triple_has_the_same_features_as_if_it_were_removed():
    rows = make_random_rows(25, 2, 120)
    full_context = build_context(rows, 25, 2, paths=8192)
    for index in range(0, len(rows), 9):
        head, relation, tail = rows[index].tolist()
        if head == tail:
            continue
        reduced_context = build_context(np.delete(rows, index, 0), 25, 2, paths=8192)
        reasons_with_triple, reasons_without_triple = (
            get_reasons(x, head, 2 * relation, tail) for x in (full_context, reduced_context)
        )
        assert sorted(reasons_with_triple["source"]) == sorted(reasons_without_triple["source"])
        votes = (
            np.sort(x["confidence"][x["source"] == PEER_VOTE]) for x in (reasons_with_triple, reasons_without_triple)
        )
        np.testing.assert_allclose(*votes)
        query = np.array([head]), np.array([2 * relation]), np.array([[tail]])
        degree_features = (
            feature.compute_graph_features(x, *query)[0, 0, feature.REASON_FEATURE_COUNT :]
            for x in (full_context, reduced_context)
        )
        np.testing.assert_array_equal(*(np.delete(x, [4, 9]) for x in degree_features))  # 4 and 9 are graph-wide means


def test_rule_supported_only_by_the_scored_triple_has_zero_confidence():
    context = build_context([(0, 0, 1), (0, 1, 1), (2, 1, 3)], 4, 2)
    [self_supported], [other] = (
        x[x["source"] != EDGE_TYPE_RULE] for x in (get_reasons(context, 0, 0, 1), get_reasons(context, 2, 0, 3))
    )
    assert self_supported["confidence"] == 0 < other["confidence"]


def test_features_of_a_million_edge_hub_fit_the_fixed_workspace():
    leaves = np.arange(1, 1_000_001)
    rows = np.vstack([np.stack([leaves, 0 * leaves, 0 * leaves], 1), [(1, 1, 2), (3, 1, 4)]])
    context = build_context(rows, len(leaves) + 1, 2)
    [path] = [x for x in get_reasons(context, 5, 2, 6) if x["source"] < PEER_VOTE]  # the two trees meet at the hub
    assert path["mass"] == pytest.approx(1e-6)
    assert np.isfinite(
        feature.compute_graph_features(context, np.array([0, 5]), np.array([1, 0]), np.array([[7], [0]]))
    ).all()
