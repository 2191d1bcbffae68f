from collections import Counter

import numpy as np
import pytest

from tests.data.samples import make_random_triples, prepare_graph
from wikikg_scale.graph.filter_index import load_filter_index, load_frequency_weights
from wikikg_scale.graph.negatives import load_evaluation_negatives
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Side


def find_targets_by_scan(graph, splits, relation, side, query_entity):
    triples = [triple for split in splits for triple in zip(*graph.triples(split), strict=True)]
    pairs = [(h, t) if side == Side.TAIL else (t, h) for h, r, t in triples if r == relation]
    return sorted({target for entity, target in pairs if entity == query_entity})


@pytest.mark.parametrize("splits", [("train",), ("test",), ("valid",), SPLITS])
def test_filter_index_matches_a_linear_search(splits):
    rows = make_random_triples(120, 12, 3)
    graph = prepare_graph({"train": rows[:80], "test": rows[70:]})
    filter_index = load_filter_index(graph, splits)
    directed_relations, query_entities = np.indices((2 * graph.num_relations, graph.num_entities)).reshape(2, -1)
    for d, a, begin, end in zip(
        directed_relations, query_entities, *filter_index.get_spans(directed_relations, query_entities), strict=True
    ):
        assert filter_index.targets[begin:end].tolist() == find_targets_by_scan(graph, splits, d // 2, d % 2, a)


def test_frequency_weights_match_the_formula():
    graph = prepare_graph(make_random_triples(300, 15, 3))
    train = list(zip(*graph.triples("train"), strict=True))
    heads, tails = Counter((h, r) for h, r, _ in train), Counter((r, t) for _, r, t in train)
    expected = [(heads[h, r] + tails[r, t] + 8) ** -0.5 for h, r, t in train]
    np.testing.assert_allclose(load_frequency_weights(graph), expected, rtol=1e-6)


@pytest.mark.parametrize("side", Side)
def test_negatives_are_uniform_over_the_unfiltered_entities(side):
    graph = prepare_graph(make_random_triples(300, 20, 2))
    test = graph.triples("test")
    negatives = load_evaluation_negatives(graph, "test", side, np.arange(test.size))
    deviations = []
    for row, relation, query_entity in zip(negatives, test.relation, test.get_query_and_target(side)[0], strict=True):
        eligible = sorted(set(range(20)) - set(find_targets_by_scan(graph, SPLITS, relation, side, query_entity)))
        sampled, counts = np.unique(row, return_counts=True)
        assert sampled.tolist() == eligible
        deviations += list((counts - counts.mean()) ** 2 / counts.mean())
    assert 0.7 < np.mean(deviations) < 1.2  # the mean chi-squared term


def test_negatives_depend_on_row_and_seed_but_not_on_chunking():
    rows = make_random_triples(300, 50, 2)
    source = {"train": rows[10:], "test": rows[:10]}
    all_negatives = load_evaluation_negatives(prepare_graph(source), "test", Side.HEAD, np.arange(10))
    chunk_negatives = load_evaluation_negatives(prepare_graph(source), "test", Side.HEAD, np.array([7, 2]))
    np.testing.assert_array_equal(chunk_negatives, all_negatives[[7, 2]])
    reseeded = load_evaluation_negatives(prepare_graph(source, seed=1), "test", Side.HEAD, np.arange(10))
    assert (reseeded == all_negatives).mean() < 0.1


def test_query_with_every_entity_as_a_target_excludes_only_its_own_target():
    graph = prepare_graph({"train": [("a", "r", "a"), ("a", "r", "c")], "test": [("a", "r", "b")]})
    negatives = load_evaluation_negatives(graph, "test", Side.TAIL, np.array([0]))
    assert set(graph.entity_labels.take(negatives[0]).to_pylist()) == {"a", "c"}
