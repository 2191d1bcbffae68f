"""Outside its fitting set's relations, sides and entities, a reranker gives no probability and does no harm."""

import shutil

import pytest

import wikikg_scale
from tests.reranking.graphs import make_citizenship_graph, train_short_run
from tests.using import run_command
from wikikg_scale.storage.checksums import read_json, write_json

PEOPLE = [f"p{index}" for index in range(0, 1200, 100)]


def assert_embedding_order_without_probability(model, **query):
    actual = model.predict(**query, k=20)
    assert actual["probability"].null_count == len(actual) > 0
    assert actual.drop_columns("probability") == model.predict(**query, k=20, evidence=False)


@pytest.fixture(scope="module")
def tail_model(isolated_cache, tmp_path_factory):
    """A run that is fitted on the tails of `citizen_of`. Both held-out splits also have triples of `born_in`."""
    graph = make_citizenship_graph()
    births = [row for row in graph["train"] if row[1] == "born_in"][-80:]
    graph["train"] = sorted(set(graph["train"]) - set(births))
    graph |= {"valid": graph["valid"] + births[:40], "test": graph["test"] + births[40:]}
    evaluation = {"relations": ["citizen_of"], "side": "tail"}
    return train_short_run(graph, tmp_path_factory.mktemp("tails") / "run", evaluation=evaluation)


@pytest.mark.parametrize("protocol", ["filtered", "ogb"])
@pytest.mark.parametrize(("relation", "side"), [("born_in", "both"), ("citizen_of", "head")])
def test_metrics_outside_fitted_task_are_those_of_embedding(tail_model, protocol, relation, side):
    assert tail_model.results["with_evidence"]["helps"]
    results = tail_model.evaluate(protocol, relation=relation, side=side)
    assert results["with_evidence"]["test"] == results["test"] and results["with_evidence"]["calibration"] == []


def test_other_relation_and_side_get_embedding_order_and_no_probability(tail_model):
    assert_embedding_order_without_probability(tail_model, head=PEOPLE, relation="born_in")
    assert_embedding_order_without_probability(tail_model, relation="citizen_of", tail="country1")
    assert tail_model.predict(PEOPLE, "citizen_of")["probability"].null_count == 0
    assert tail_model.predict(PEOPLE, "born_in", min_probability=1e-9).num_rows == 0
    assert tail_model.score("p1", "born_in", "city1")["probability"].to_pylist() == [None]
    arguments = "explain", tail_model.path, "--head", "p1", "--relation", "born_in", "--tail", "city1"
    assert "probability unknown" in run_command(*arguments).out


def test_relation_without_fitting_triples_gets_embedding_order(model):
    assert_embedding_order_without_probability(model, head=PEOPLE, relation="knows")


def test_relation_query_keeps_ranks_of_unfitted_relations(model):
    actual, expected = (model.predict(PEOPLE, tail="city1", evidence=x)["relation"] for x in (True, False))
    assert actual == expected


def test_stored_reranker_without_scope_is_limited_too(tail_model, tmp_path):
    path = shutil.copytree(tail_model.path, tmp_path / "run") / "evidence" / "stage.json"
    write_json(path, {key: value for key, value in read_json(path).items() if key != "scope"})
    actual = wikikg_scale.load(tmp_path / "run").run.pipeline.scope
    assert len(actual.fitted) == 1 and actual == tail_model.run.pipeline.scope


def test_rare_relations_missed_by_chance_are_reranked_without_probability(isolated_cache, tmp_path):
    """Each person's citizenship has one of 300 relations, which all follow the same rule."""
    graph = {
        split: [(h, f"{r}{int(h[1:]) % 300}" if r == "citizen_of" else r, t) for h, r, t in rows]
        for split, rows in make_citizenship_graph().items()
    }
    model = train_short_run(graph, tmp_path / "run")
    missed_relations = [f"citizen_of{index}" for index in range(250, 300)]
    results = model.evaluate(relation=missed_relations)
    assert results["with_evidence"]["test"]["mrr"] > results["test"]["mrr"] + 0.1
    assert model.predict("p250", missed_relations, k=1)["probability"].null_count == 50
    assert_embedding_order_without_probability(model, head=PEOPLE, relation="knows")


def test_entity_outside_fitted_candidates_gets_no_probability(isolated_cache, tmp_path):
    evaluation = {"relations": ["citizen_of"], "side": "tail", "among_answers": True}
    model = train_short_run(make_citizenship_graph(), tmp_path / "run", evaluation=evaluation)
    rows = model.predict("p1", "citizen_of", k=1000, keep_known=True).to_pylist()
    assert {(row["tail"].startswith("country"), row["probability"] is None) for row in rows} == {
        (True, False),
        (False, True),
    }
