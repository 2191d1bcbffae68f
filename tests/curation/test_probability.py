import itertools
import json
import shutil

import numpy as np
import pytest

import wikikg_scale
from tests.using import get_labelled_triples, run_command
from wikikg_scale.curation import probability_fitting

PERSON_COUNT, GROUP_COUNT, ITEM_COUNT = 1200, 10, 50
DENSITIES = 0.3, 0.6, 0.8, 0.9, 0.99
"""Each group has five items, and its members like them with these probabilities."""


def score_all(model, triples):
    return model.score(*zip(*triples, strict=True))["probability"].to_numpy()


@pytest.fixture(scope="module")
def group_model(isolated_cache, tmp_path_factory):
    """A run that lacks 30% of the triples of a graph. They are its held-out splits, so they are known."""
    rng = np.random.default_rng(0)
    memberships = [(f"p{i}", "member_of", f"group{i % GROUP_COUNT}") for i in range(PERSON_COUNT)]
    triples = []
    for person in range(PERSON_COUNT):
        group = person % GROUP_COUNT
        items = 5 * group + np.flatnonzero(rng.random(5) < DENSITIES)
        triples += [(f"p{person}", "likes", f"item{item}") for item in items]
        triples.append((f"p{person}", "lives_in", f"city{group if rng.random() < 0.7 else rng.integers(GROUP_COUNT)}"))
    valid, test, train = np.split(rng.permutation(triples), [820, 1640])
    settings = {"model.width": 16, "train.steps": 60, "train.validations": 1, "evidence.paths": 256}
    data = {"train": np.concatenate([memberships, train]), "valid": valid, "test": test}
    return wikikg_scale.train(data, out=tmp_path_factory.mktemp("groups"), **settings)


def test_given_triples_are_calibrated_in_each_fifth(group_model):
    graph = group_model.graph
    targets = [("likes", f"item{i}") for i in range(ITEM_COUNT)] + [
        ("lives_in", f"city{i}") for i in range(GROUP_COUNT)
    ]
    triples = {(f"p{person}", *target) for person in range(PERSON_COUNT) for target in targets}
    triples = sorted(triples - set(get_labelled_triples(graph, "train")))
    missing = set(get_labelled_triples(graph, "valid") + get_labelled_triples(graph, "test"))
    is_true = np.array([triple in missing for triple in triples])
    probabilities = score_all(group_model, triples)
    fifths = np.minimum(5 * probabilities, 4).astype(int)
    large_fifths = np.flatnonzero(np.bincount(fifths) >= 200)
    assert len(large_fifths) >= 4
    for fifth in large_fifths:
        assert probabilities[fifths == fifth].mean() == pytest.approx(is_true[fifths == fifth].mean(), abs=0.1)


@pytest.mark.parametrize("keep_known", [False, True])
def test_score_equals_probability_of_discover(model, keep_known):
    discoveries = model.discover(1000, keep_known=keep_known)
    np.testing.assert_allclose(model.score(discoveries)["probability"], discoveries["probability"], rtol=1e-4)


def test_relation_query_is_sorted_by_probability_of_given_triple(model):
    actual = model.predict(head="gene0", tail="chr0")
    assert actual["relation"][0].as_py() == "on_chromosome" and len(actual) == 3
    assert (np.diff(actual["probability"]) <= 0).all()
    np.testing.assert_allclose(actual["probability"], model.score(actual)["probability"], rtol=1e-4)


def test_second_target_of_functional_relation_is_improbable(model, genes):
    """Even the chromosome that the family implies is improbable for a gene that already has another."""
    train = get_labelled_triples(model.graph, "train")
    located = {head for head, relation, _ in train if relation == "on_chromosome"}
    second_targets = set(itertools.product(located, ["on_chromosome"], [f"chr{i}" for i in range(10)]))
    assert score_all(model, second_targets - set(train)).max() < 0.1
    assert score_all(model, genes.missing).min() > 0.5


def test_triples_of_wrong_type_are_improbable(model):
    train = get_labelled_triples(model.graph, "train")[::10]
    reversed_triples = [triple[::-1] for triple in train]
    self_loops = [(head, relation, head) for head, relation, _ in train]
    wrong_relation = [(head, "in_family", tail) for head, relation, tail in train if relation != "in_family"]
    assert score_all(model, reversed_triples + self_loops + wrong_relation).max() < 0.1


def test_training_triple_is_scored_as_if_it_were_missing(model, genes):
    train, test = (
        [x for x in get_labelled_triples(model.graph, split) if x[1] == "on_chromosome"] for split in ("train", "test")
    )
    assert np.median(score_all(model, train)) == pytest.approx(np.median(score_all(model, test)), abs=0.1)


def test_classifier_is_fitted_once_for_each_reranker(model, tmp_path, monkeypatch):
    expected = model.score("gene0", "on_chromosome", "chr0")
    copy = wikikg_scale.load(shutil.copytree(model.path, tmp_path / "copy"))
    monkeypatch.setattr(probability_fitting, "_fit_run_classifier", lambda *_: pytest.fail("refitted"))
    assert copy.score("gene0", "on_chromosome", "chr0") == expected
    with pytest.raises(pytest.fail.Exception, match="refitted"):
        copy.fit_evidence(epochs=1).score("gene0", "on_chromosome", "chr0")


def test_probability_is_null_outside_task(task_model):
    triples = [
        ("gene0", "linked_to", "disease1"),
        ("gene0", "linked_to", "disease110"),
        ("gene0", "in_family", "family0"),
    ]
    columns = list(zip(*triples, strict=True))
    assert task_model.score(*columns)["probability"].is_valid().to_pylist() == [True, False, False]
    assert len(task_model.score(*columns, min_probability=1e-30)) == 1
    arguments = "--head", "gene0", "--relation", "in_family", "--tail", "family0"
    [row] = json.loads(run_command("predict", task_model.path, *arguments, "--format", "json").out)
    assert row["probability"] is None
    assert run_command("explain", task_model.path, *arguments).status == 0


def test_relation_query_keeps_rank_of_relation_without_probability(task_model):
    query = {"head": [f"gene{i}" for i in range(20)], "tail": "disease1", "keep_known": True}
    assert task_model.predict(**query).drop_columns("probability") == task_model.predict(**query, evidence=False)
