"""A second reranker needs only its own class and an entry in the registry."""

import json
import pickle

import numpy as np
import pytest

import wikikg_scale
from tests.reranking.graphs import make_citizenship_graph, train_short_run
from tests.using import get_labelled_triples
from wikikg_scale import UserError
from wikikg_scale.reranking.interface import Reranker
from wikikg_scale.reranking.registry import RERANKERS


class LinearReranker(Reranker):
    """Ridge regression from the graph features to the label."""

    def __init__(self, coefficients):
        self.coefficients = coefficients

    @classmethod
    def fit(cls, training_sets, config, directed_relation_count, rng):
        inputs, is_shortlisted, _, rows = training_sets[0]
        features = inputs.features[rows][is_shortlisted[rows]].astype(np.float64)
        is_target = np.nonzero(is_shortlisted[rows])[1] == 0
        return cls(np.linalg.solve(features.T @ features + np.eye(features.shape[1]), features.T @ is_target))

    @classmethod
    def from_arrays(cls, arrays, directed_relation_count):
        return cls(arrays["coefficients"])

    def to_arrays(self):
        return {"coefficients": self.coefficients}

    @property
    def parameter_count(self):
        return len(self.coefficients)

    def compute_logits(self, inputs):
        return 8 * (inputs.features @ self.coefficients) - 4


@pytest.fixture(scope="module")
def linear_model(isolated_cache, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(RERANKERS, "linear", LinearReranker)
        directory = tmp_path_factory.mktemp("linear") / "run"
        yield train_short_run(make_citizenship_graph(), directory, evidence={"reranker": "linear"})


def test_custom_reranker_is_fitted_and_stored(linear_model):
    assert json.loads((linear_model.path / "evidence" / "stage.json").read_text())["reranker"] == "linear"
    rerankers = wikikg_scale.load(linear_model.path).run.pipeline.rerankers
    assert [type(reranker) for reranker in rerankers] == [LinearReranker] * 2
    parameter_count = linear_model.results["with_evidence"]["own_parameters"]["networks"]
    assert parameter_count == 2 * len(rerankers[0].coefficients)


def test_custom_reranker_is_evaluated(linear_model):
    results = linear_model.results
    assert results["with_evidence"]["helps"] and results["with_evidence"]["test"]["mrr"] > results["test"]["mrr"] + 0.3
    assert linear_model.evaluate()["with_evidence"]["test"] == pytest.approx(results["with_evidence"]["test"])


def test_custom_reranker_is_served(linear_model):
    people, _, countries = zip(*get_labelled_triples(linear_model.graph, "test"), strict=True)
    predictions = linear_model.predict(people, "citizen_of", k=1, keep_known=True)
    assert np.mean(np.array(predictions["tail"]) == countries) > 0.8
    assert np.median(linear_model.score(predictions)["probability"]) > 0.5
    assert linear_model.explain(people[0], "citizen_of", predictions["tail"][0].as_py())["weight"][0].as_py() > 0
    assert len(linear_model.discover(5, "citizen_of", keep_known=True)) == 5
    assert pickle.loads(pickle.dumps(linear_model)).predict(people, "citizen_of", k=1, keep_known=True) == predictions


def test_unregistered_reranker_is_rejected_on_use(linear_model, monkeypatch):
    monkeypatch.delitem(RERANKERS, "linear")
    with pytest.raises(UserError, match=r"evidence\.reranker.*'linear'.*--plugin"):
        wikikg_scale.load(linear_model.path).predict("p1", "knows")


def test_unknown_reranker_is_rejected_before_training(isolated_cache, tmp_path):
    with pytest.raises(UserError, match=r"evidence\.reranker.*'forest'"):
        train_short_run(make_citizenship_graph(), tmp_path / "run", evidence={"reranker": "forest"})
    assert not (tmp_path / "run").exists()
