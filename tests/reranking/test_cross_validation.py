import shutil
from dataclasses import replace

import numpy as np
import pytest

import wikikg_scale
from tests import ranks
from tests.reranking.graphs import make_citizenship_graph, make_random_graph, train_short_run
from tests.using import get_labelled_triples, run_command
from wikikg_scale import UserError
from wikikg_scale.inference.split_evaluation import SplitEvaluation
from wikikg_scale.orchestration.reranker import _build_evaluator, evaluate_with_reranker
from wikikg_scale.reranking.pipeline import assign_folds


def compute_probabilities(model):
    rows = make_citizenship_graph()["train"][-800::10] + make_citizenship_graph()["test"][::5]
    heads, relations, _ = zip(*rows, strict=True)
    countries = [f"country{i}" for i in range(4)]
    predictions = model.predict(heads, relations, among=countries, keep_known=True)
    return predictions.sort_by([("query", "ascending"), ("tail", "ascending")])["probability"].to_numpy()


def copy_run(model, directory):
    return shutil.copytree(model.path, directory / "copy")


def test_probabilities_do_not_depend_on_test_split(model, tmp_path):
    graph = make_citizenship_graph()
    graph["test"] = [(head, "citizen_of", f"country{i}") for head, *_ in graph["valid"][:20] for i in range(40)]
    graph["test"] = sorted(set(graph["test"]) - set(graph["valid"]))
    other = train_short_run(graph, tmp_path / "run")
    assert other.results["valid"] != model.results["valid"]  # the new test triples change the validation filter
    np.testing.assert_array_equal(compute_probabilities(other), compute_probabilities(model))


def test_random_graph_gets_identity_reranker(isolated_cache, tmp_path, caplog):
    model = train_short_run(make_random_graph(), tmp_path / "run")
    metrics = model.results["with_evidence"]
    assert not metrics["helps"] and metrics["test"] == model.results["test"] and "does not improve" in caplog.text
    actual = model.predict("e1", "r0")
    assert actual.drop_columns("probability") == model.predict("e1", "r0", evidence=False)
    assert (np.diff(actual["probability"]) <= 0).all() and max(actual["probability"].to_pylist()) < 0.05
    relations = model.predict("e1", tail="e2", keep_known=True).drop_columns("probability")
    assert relations == model.predict("e1", tail="e2", keep_known=True, evidence=False)
    assert set(model.explain(*get_labelled_triples(model.graph, "train")[0])["weight"].to_pylist()) == {0}


def test_validation_triples_are_ranked_out_of_fold(model):
    """Zeroing the first reranker's weights must degrade only the triples of fold 0."""
    first, second = model.run.pipeline.rerankers
    arrays = first.to_arrays()
    zeroed = first.from_arrays(arrays | {"weights": arrays["weights"] * 0}, 2 * model.graph.num_relations)
    pipeline = replace(model.run.pipeline, rerankers=[zeroed, second])
    fraction = np.mean(assign_folds(model.graph.triples("valid"), 2) == 1)
    metrics = evaluate_with_reranker(SplitEvaluation(model.run), pipeline)["with_evidence"]["valid"]
    assert metrics["mrr"] == pytest.approx(fraction * model.results["with_evidence"]["valid"]["mrr"], abs=0.06)


def test_reranker_does_not_depend_on_thread_count(model, tmp_path):
    refitted = wikikg_scale.load(copy_run(model, tmp_path), {"threads": 2}).fit_evidence()
    assert refitted.results["with_evidence"]["stage"] == model.results["with_evidence"]["stage"]


def test_evaluate_reproduces_results_and_embedding_metrics(model):
    reevaluated, results = model.evaluate(), model.results
    assert model.evaluate(evidence=False) == {key: results[key] for key in ("protocol", "valid", "test")}
    for split in ("valid", "test"):
        assert reevaluated["with_evidence"][split] == pytest.approx(results["with_evidence"][split])
    ogb_results = model.evaluate("ogb")
    assert ogb_results["test"] == model.evaluate("ogb", evidence=False)["test"]
    assert ogb_results["with_evidence"]["test"]["mrr"] >= ogb_results["test"]["mrr"]
    assert results["with_evidence"]["parameters"] > results["parameters"]


def test_results_have_time_of_each_phase(model):
    phases = model.results["phase_seconds"]
    assert list(phases) == ["preparation", "training", "indexing", "rule_mining", "reranker_fitting", "evaluation"]
    assert min(phases.values()) > 0 and phases["training"] > model.results["train_seconds"]


def test_reliability_without_ranks_equals_that_of_filtered_protocol(model):
    evaluation = SplitEvaluation(model.run)
    evaluator = _build_evaluator(evaluation, model.run.pipeline, model.run.build_scorer())
    expected = evaluator.evaluate_split("filtered", "test", evaluation.rows["test"]).reliability
    np.testing.assert_allclose(evaluator.measure_test_reliability(evaluation.rows["test"]), expected, rtol=1e-5)


def test_reranker_added_later_equals_reranker_from_training(model, tmp_path):
    embedding_only = train_short_run(make_citizenship_graph(), tmp_path / "run", evidence={"enabled": False})
    assert "with_evidence" not in embedding_only.results
    np.testing.assert_array_equal(compute_probabilities(embedding_only.fit_evidence()), compute_probabilities(model))
    assert "Fitting" not in run_command("train", "--out", embedding_only.path).err
    assert "reranked" not in run_command("train", "--out", embedding_only.path, "--evidence.enabled", "false").out
    assert "probability" not in wikikg_scale.load(embedding_only.path).predict("p1", "knows").column_names


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["model", "holdout_model"])
def test_two_ranks_fit_same_reranker_as_one(fixture_name, request, tmp_path):
    model = request.getfixturevalue(fixture_name)
    run = copy_run(model, tmp_path)
    shutil.rmtree(run / "evidence")
    ranks.run_ranks(2, tmp_path / "log", ranks.run_command_and_exit, "evidence", run, "--runtime.device", "cpu")
    two_rank_model = wikikg_scale.load(run)
    np.testing.assert_allclose(compute_probabilities(two_rank_model), compute_probabilities(model), rtol=1e-4)
    assert two_rank_model.results["with_evidence"]["test"] == pytest.approx(model.results["with_evidence"]["test"])


@pytest.mark.slow
def test_corrupt_reranker_is_rejected_and_train_refits_it(model, tmp_path):
    run = copy_run(model, tmp_path)
    [rules] = (run / "evidence").glob("rules-*")
    rules.write_bytes(rules.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"rules-.*wikikg-scale evidence"):
        wikikg_scale.load(run).predict("p1", "knows")
    assert len(wikikg_scale.load(run).predict("p1", "knows", evidence=False))
    assert run_command("train", "--out", run).status == 0
    np.testing.assert_allclose(compute_probabilities(wikikg_scale.load(run)), compute_probabilities(model), rtol=1e-4)


def test_reranker_of_other_weights_is_ignored(model, tmp_path):
    other = train_short_run(make_citizenship_graph(), tmp_path / "run", seed=1, evidence={"enabled": False})
    shutil.copytree(model.path / "evidence", other.path / "evidence")
    assert "probability" not in wikikg_scale.load(other.path).predict("p1", "knows").column_names


def test_too_few_held_out_triples_give_no_reranker(isolated_cache, tmp_path):
    graph = make_citizenship_graph()
    model = train_short_run(graph | {"valid": graph["valid"][:50]}, tmp_path / "run")
    assert "with_evidence" not in model.results
    assert "needs 200 held-out triples to fit on, and the run has 50" in run_command("evidence", model.path).err


@pytest.fixture(scope="module")
def holdout_model(isolated_cache, tmp_path_factory):
    return train_short_run(
        make_citizenship_graph(), tmp_path_factory.mktemp("back") / "run", evidence={"hold_back": 600}
    )


def get_holdout(model):
    train = get_labelled_triples(model.graph, "train")
    return {train[row] for row in model.run.directory.read_holdout_rows()}


def test_holdout_is_excluded_from_embedding_but_filtered(holdout_model, tmp_path):
    holdout, graph = get_holdout(holdout_model), make_citizenship_graph()
    assert len(holdout) == holdout_model.results["with_evidence"]["fitted_on"]["triples"] == 600
    assert set(get_labelled_triples(holdout_model.run.training_graph, "train")) == set(graph["train"]) - holdout
    reference = train_short_run(
        holdout_model.run.training_graph, tmp_path / "run", **get_embedding_settings(holdout_model)
    )
    np.testing.assert_array_equal(reference.embed(["p1", "city1"]), holdout_model.embed(["p1", "city1"]))
    head, relation, tail = min(holdout)
    assert tail not in holdout_model.predict(head, relation, k=2000)["tail"].to_pylist()
    assert holdout_model.results["with_evidence"]["test"]["mrr"] > holdout_model.results["test"]["mrr"] + 0.3


def get_embedding_settings(model):
    return {"sampling.batch": model.config.sampling.batch, "evidence": {"enabled": False}}


@pytest.mark.slow
def test_holdout_reranker_does_not_depend_on_validation_split(holdout_model, tmp_path):
    graph = make_citizenship_graph()
    other = train_short_run(graph | {"valid": graph["valid"][:9]}, tmp_path / "run", evidence={"hold_back": 600})
    np.testing.assert_array_equal(compute_probabilities(other), compute_probabilities(holdout_model))


@pytest.mark.slow
def test_update_reuses_holdout_of_source_run(holdout_model, tmp_path):
    updated = holdout_model.update([("p1", "knows", "p2")], tmp_path / "new", evidence={"hold_back": 600})
    assert get_holdout(updated) == get_holdout(holdout_model)


@pytest.mark.slow
def test_train_on_all_uses_holdout_by_default(isolated_cache, tmp_path):
    rows = [(f"{h}{copy}", r, f"{t}{copy}") for copy in "abc" for h, r, t in make_citizenship_graph()["train"]]
    model = train_short_run(rows, tmp_path / "run", prepare={"train_on_all": True})
    metrics = model.results["with_evidence"]
    assert metrics["fitted_on"]["split"] == "train" and metrics["helps"] and metrics["test"] is None


@pytest.mark.slow
def test_new_entities_are_reranked_without_probability(isolated_cache, tmp_path):
    model = train_short_run(
        make_citizenship_graph(), tmp_path / "run", **{"model.encoder": "attention", "attention.k": 2, "train.steps": 2}
    )
    extended = model.with_new_entities([("newcomer", "born_in", "city7")])
    [prediction] = extended.predict("newcomer", "citizen_of", k=1).to_pylist()
    assert (prediction["tail"], prediction["probability"]) == ("country7", None)
    assert extended.predict("p1", "citizen_of", among=["country1", "country2"])["probability"].null_count == 0
    scored = extended.score(["newcomer", "p1"], "citizen_of", "country7")
    assert scored["probability"].is_valid().to_pylist() == [False, True]
