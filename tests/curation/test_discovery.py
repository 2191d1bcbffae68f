import json

import numpy as np
import pytest

from tests.using import get_labelled_triples, make_cycle_triples, run_command, train_briefly
from wikikg_scale import UserError
from wikikg_scale.curation.missing_link_prior import MissingLinkPrior, compute_prior_arrays
from wikikg_scale.graph.filter_index import build_filter_index
from wikikg_scale.graph.triples import Triples


def get_triples(table):
    return [(x["head"], x["relation"], x["tail"]) for x in table.to_pylist()]


def build_prior(triples, entity_count, relation_count):
    index = build_filter_index([triples], entity_count, relation_count)
    return MissingLinkPrior(index, compute_prior_arrays(index, 2 * relation_count))


@pytest.fixture(scope="module")
def all_discoveries(model):
    return model.discover(10**6)


def test_missing_rate_is_good_turing_estimate():
    """100 entities have relation 0, and all but the last 7 have relation 1 once."""
    head = np.concatenate([np.arange(100), np.arange(93)])
    relation = np.repeat([0, 1], [100, 93])
    prior = build_prior(Triples(head, relation, 100 + relation), 102, 2)
    np.testing.assert_allclose(prior.compute_missing_rates(2), [0] * 93 + [93 / (7 + 3)] * 7 + [0, 0])
    assert prior.is_functional(2) and not prior.is_functional(3)


def test_rates_of_single_queries_match_those_of_whole_relation():
    prior = build_prior(Triples(*np.random.default_rng(0).integers([60, 5, 200], size=(400, 3)).T), 200, 6)
    relations, entities = np.indices((12, 200)).reshape(2, -1)
    expected = np.concatenate([prior.compute_missing_rates(relation) for relation in range(12)])
    np.testing.assert_array_equal(prior.compute_query_rates(relations, entities), expected)


def test_discoveries_are_sorted_and_new(model, genes, all_discoveries):
    assert len(set(get_triples(all_discoveries)) - set(genes.stored)) == len(all_discoveries) > 30
    assert all_discoveries["probability"].to_pylist() == sorted(
        all_discoveries["probability"].to_pylist(), reverse=True
    )


def test_functional_relation_gets_no_second_target(genes, all_discoveries):
    """This holds even if the existing target is held out or wrong."""
    assert {triple for triple in get_triples(all_discoveries) if triple[1] == "on_chromosome"} == genes.missing
    assert genes.missing <= set(get_triples(all_discoveries)[:20])


def test_top_k_of_one_relation_is_subsequence_of_all(model, all_discoveries):
    expected = [triple for triple in get_triples(all_discoveries) if triple[1] == "linked_to"][:5]
    assert get_triples(model.discover(5, "linked_to")) == expected


def test_probabilities_sum_to_number_of_held_out_triples(model):
    actual = model.discover(10**6, keep_known=True)
    is_held_out = actual["known"].is_valid().to_numpy()
    assert is_held_out[:200].mean() > 0.85
    assert actual["probability"].to_numpy().sum() == pytest.approx(is_held_out.sum(), rel=0.2)


def test_reason_cites_training_triples(model):
    result = run_command(
        "discover", model.path, "-k", 3, "--relation", "on_chromosome", "--reasons", "--format", "json"
    )
    stored = {f"{head} -[{relation}]-> {tail}" for head, relation, tail in get_labelled_triples(model.graph, "train")}
    for row in json.loads(result.out):
        cited = row["reason"].partition("(see ")[2].removesuffix(")").split(", ")
        assert set(cited) <= stored and row["head"] in cited[0]


def test_discover_respects_task_of_run(task_model):
    model, candidates = task_model, [f"disease{i}" for i in range(100)]
    assert model.results["with_evidence"]["test"]["triples"] == model.results["test"]["triples"] < 271
    actual = model.discover(2000)
    assert set(actual["relation"].to_pylist()) == {"linked_to"} and set(actual["tail"].to_pylist()) <= set(candidates)
    with pytest.raises(UserError, match="limited to tails of 'linked_to'"):
        model.discover(relation="on_chromosome")


@pytest.mark.slow
def test_train_on_all_run_is_fitted_on_holdout(gene_trainer, genes):
    model = gene_trainer(**{"prepare.train_on_all": True, "evidence.hold_back": 400})
    assert genes.missing <= set(get_triples(model.discover(20)))


@pytest.mark.parametrize("name", ["discover", "audit"])
def test_invalid_request_is_rejected_with_cause(model, isolated_cache, tmp_path, name):
    (tmp_path / "existing.csv").touch()
    embedding_only = train_briefly(make_cycle_triples(list("abcde")), tmp_path / "run")
    for arguments, message in [
        ([model.path, "-k", 0], "at least 1"),
        ([model.path, "--relation", "linked"], "Close matches: 'linked_to'"),
        ([model.path, "--out", tmp_path / "existing.csv"], "exists"),
        ([embedding_only.path], "no reranker"),
    ]:
        result = run_command(name, *arguments)
        assert result.status == 1 and message in result.err and not result.out
