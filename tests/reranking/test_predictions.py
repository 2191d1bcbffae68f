import json
import pickle

import numpy as np
import pytest

import wikikg_scale
from tests.reranking.graphs import make_citizenship_graph, train_short_run
from tests.using import get_labelled_triples, run_command
from wikikg_scale import UserError

ROLES = ("head", "relation", "tail")


def get_triples(table):
    return list(zip(*(table[x].to_pylist() for x in ROLES), strict=True))


def test_reranker_learns_rule_that_embedding_misses(model):
    people, _, countries = zip(*get_labelled_triples(model.graph, "test"), strict=True)
    actual, embedding_only = (
        model.predict(people, "citizen_of", k=1, keep_known=True, evidence=x) for x in (True, False)
    )
    assert (
        np.mean(np.array(actual["tail"]) == countries)
        > 0.85
        > 0.3
        > np.mean(np.array(embedding_only["tail"]) == countries)
    )
    assert 0.8 < np.median(actual["probability"]) < 0.98 and "probability" not in embedding_only.column_names
    assert model.results["with_evidence"]["test"]["mrr"] > model.results["test"]["mrr"] + 0.4


def test_score_and_probability_do_not_depend_on_other_candidates(model):
    actual = model.predict("p300", "citizen_of", k=20, keep_known=True)
    assert (np.diff(actual["probability"][: model.config.evidence.candidates]) <= 0).all()
    subset = model.predict("p300", "citizen_of", among=actual["tail"][1::7], keep_known=True)
    scored = model.score(actual)
    for column in ("score", "probability"):
        np.testing.assert_allclose(subset[column], actual[column][1::7], rtol=1e-4)
    np.testing.assert_allclose(scored["score"], actual["score"], rtol=1e-4)
    assert scored["score"] == model.score(actual, evidence=False)["score"]


def test_proposals_respect_filter_and_candidate_list(model):
    [proposed] = model.predict("p300", "citizen_of", k=1, keep_known=True)["tail"].to_pylist()
    assert ("p300", "citizen_of", proposed) in get_labelled_triples(model.graph, "test")
    assert proposed not in model.predict("p300", "citizen_of", k=30)["tail"].to_pylist()
    assert model.predict("p300", "citizen_of", among=["city1"], keep_known=True)["tail"].to_pylist() == ["city1"]


@pytest.mark.parametrize("k", [1, 10, 40])
def test_shorter_prediction_is_prefix_of_longer(model, k):
    people = [f"p{index}" for index in range(0, 1200, 40)]
    longer = model.predict(people, "citizen_of", k=100)
    expected = longer.filter(longer["rank"].to_numpy() <= k)
    assert get_triples(model.predict(people, "citizen_of", k=k)) == get_triples(expected)


def test_predict_ranks_every_target_as_evaluate_does(model):
    """Each test query has one target. So keeping the known triples reproduces the filtered protocol."""
    graph = make_citizenship_graph()
    assert len({person for person, *_ in graph["test"]}) == len(graph["test"]) and model.graph.degree.all()
    people, _, countries = zip(*graph["test"], strict=True)
    predictions = model.predict(people, "citizen_of", k=model.graph.num_entities, keep_known=True, keep_self=True)
    is_target = np.array(predictions["tail"]) == np.array(countries)[predictions["query"]]
    ranks = predictions["rank"].to_numpy()[is_target]
    metrics = model.evaluate(side="tail")["with_evidence"]["test"]
    assert ranks.max() > sum(model.run.pipeline.sizes)  # some targets are outside the shortlist
    assert (ranks.mean(), (1 / ranks).mean()) == pytest.approx((metrics["mr"], metrics["mrr"]))


def test_reported_hits_match_predict(model):
    people, _, countries = zip(*get_labelled_triples(model.graph, "test"), strict=True)
    actual = model.predict(people, "citizen_of", k=1, keep_known=True, keep_self=True)
    hits = model.evaluate(side="tail")["with_evidence"]["test"]["hits@1"]
    assert hits == pytest.approx(np.mean(np.array(actual["tail"]) == countries))


def test_predict_command_applies_min_probability_and_no_evidence(model):
    arguments = "predict", model.path, "--head", "p300", "--relation", "citizen_of", "--keep-known", "--format", "json"
    [likely] = json.loads(run_command(*arguments, "--min-probability", 0.5).out)
    assert likely["probability"] > 0.5 and likely["known"] == "test"
    assert all("probability" not in row for row in json.loads(run_command(*arguments, "--no-evidence").out))
    assert "requires evidence=True" in run_command(*arguments, "--no-evidence", "--min-probability", 0.5).err
    assert "from 0 to 1" in run_command(*arguments, "--min-probability", 50).err
    assert "no effect" in run_command("predict", model.path, "--nearest", "p1", "--min-probability", 0).err
    assert model.score("p300", "citizen_of", [likely["tail"], "p1"], min_probability=0.5).num_rows == 1
    assert model.predict([], "citizen_of").schema == model.predict("p1", "citizen_of").schema


def test_explain_cites_rule_with_correct_counts(model):
    train = make_citizenship_graph()["train"]
    born, lies, citizen = ({h: t for h, r, t in train if r == x} for x in ("born_in", "lies_in", "citizen_of"))
    country = lies[born["p300"]]
    rows = model.explain("p300", "citizen_of", country, k=20).to_pylist()
    first = min(x["reason"] for x in rows if x["type"] == "path")
    path = [x for x in rows if x["reason"] == first]
    assert [tuple(x[role] for role in ROLES) for x in path] == [
        ("p300", "born_in", born["p300"]),
        (born["p300"], "lies_in", country),
    ]
    assert first <= 3 and path[0]["weight"] > 0 and "place of birth (born_in)" in path[0]["text"]
    assert (path[0]["holds"], path[0]["out_of"]) == (sum(lies[born[x]] == y for x, y in citizen.items()), len(citizen))

    similar_countries = [citizen[x] for x in citizen if born[x] == born["p300"]]
    similar = next(x for x in rows if x["type"] == "similar heads" and x["tail"] == born["p300"])
    assert (similar["holds"], similar["out_of"]) == (similar_countries.count(country), len(similar_countries))


def test_explain_cites_only_other_training_triples(model):
    train = get_labelled_triples(model.graph, "train")
    citation_count = 0
    for triple in train[::150] + get_labelled_triples(model.graph, "test")[::15]:
        actual = get_triples(model.explain(*triple, k=8))
        assert set(actual) <= set(train) - {triple}
        citation_count += len(actual)
    assert citation_count > 50


def test_explain_command_prints_text_and_json(model):
    head, relation, tail = get_labelled_triples(model.graph, "test")[0]
    arguments = "explain", model.path, "--head", head, "--relation", relation, "--tail", tail, "-k", 3
    assert (
        "probability 0." in run_command(*arguments).out
        and "-[place of birth (born_in)]->" in run_command(*arguments).out
    )
    assert (
        json.loads(run_command(*arguments, "--format", "json").out)
        == model.explain(head, relation, tail, k=3).to_pylist()
    )
    assert run_command(*arguments[:4]).status == 2


def test_missing_reranker_error_names_the_command(isolated_cache, tmp_path):
    embedding_only = train_short_run(make_citizenship_graph(), tmp_path / "run", evidence={"enabled": False})
    with pytest.raises(UserError, match="wikikg-scale evidence"):
        embedding_only.explain("p1", "knows", "p2")
    with pytest.raises(UserError, match="wikikg-scale evidence"):
        embedding_only.predict("p1", "knows", min_probability=0)


def test_pickled_model_gives_same_probabilities(model):
    actual = model.predict("p1", "citizen_of")
    assert pickle.loads(pickle.dumps(model)).predict("p1", "citizen_of") == actual


def test_report_shows_calibration_and_gain(model, tmp_path):
    page = wikikg_scale.report(model.path, out=tmp_path / "page.html").read_text()
    metrics = model.results["with_evidence"]
    assert f"{metrics['calibration'][-1]['held_out']:.3f}" in page
    assert f"{metrics['test']['mrr'] - model.results['test']['mrr']:+.3f}" in page
