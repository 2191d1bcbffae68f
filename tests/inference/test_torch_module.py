import pickle
from dataclasses import replace

import pytest
import torch

from tests.using import get_labelled_triples, train_briefly
from wikikg_scale import SCORES, UserError


def look_up_ids(module, head, relation, tail):
    return module.entity_ids(head), module.relation_ids(relation), module.entity_ids(tail)


def assert_module_matches_model(model):
    triples = list(zip(*get_labelled_triples(model.graph, "train")[::7], strict=True))
    module = model.to_torch()
    scores = module(*look_up_ids(module, *triples))
    assert scores.tolist() == pytest.approx(model.score(*triples)["score"].to_pylist(), rel=1e-4, abs=1e-5)
    scores.sum().backward()
    assert [bool(x.grad.any()) for x in module.parameters()] == [True, True]

    head, relation, tail = (x[:3] for x in look_up_ids(module, *triples))
    pairwise_scores = module(head[:, None], relation[:, None], tail)
    assert pairwise_scores.shape == (3, 3) and torch.allclose(pairwise_scores.diagonal(), scores[:3], atol=1e-5)


@pytest.mark.parametrize("score", list(SCORES))
def test_module_matches_model_scores_and_has_gradients(small_graph, tmp_path, score):
    settings = {"model.score": score, "model.inverse": True, "runtime.kernels": "reference"}
    assert_module_matches_model(train_briefly(small_graph, tmp_path, **settings))


@pytest.mark.parametrize("score", ["transerr", "triplere"])
def test_module_supports_a_score_without_a_formula(small_graph, tmp_path, monkeypatch, score):
    monkeypatch.setitem(SCORES, "bare", replace(SCORES[score], formula=None))
    assert_module_matches_model(
        train_briefly(small_graph, tmp_path, **{"model.score": "bare", "runtime.kernels": "reference"})
    )


def test_module_trains_and_pickles_independently_of_the_model(demo_model):
    triple = "silver_moonfern", "grows_in", "desert"
    initial_score = demo_model.score(*triple)["score"][0].as_py()
    with torch.inference_mode():
        module = demo_model.to_torch()
    ids = look_up_ids(module, *triple)
    module(*ids).backward()
    torch.optim.SGD(module.parameters(), lr=0.01, maximize=True).step()
    assert pickle.loads(pickle.dumps(module))(*ids).item() > initial_score + 0.1
    assert demo_model.score(*triple)["score"][0].as_py() == initial_score
    with pytest.raises(UserError, match="Close matches: 'desert'"):
        module.entity_ids(["dessert"])
