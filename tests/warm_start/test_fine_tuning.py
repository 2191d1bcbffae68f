"""A warm start learns the triples that its source run was not trained on, and keeps what that run learnt."""

import shutil
import signal

import numpy as np
import pytest
import torch

import wikikg_scale
from tests.using import run_with_torchrun
from wikikg_scale import UserError
from wikikg_scale.checkpoint.reader import EMBEDDINGS_ARRAY
from wikikg_scale.distributed.stop import Stopped

SETTINGS = {"model.width": 32, "train.steps": 500, "sampling.negatives": 32, "evidence.enabled": False}
PERSON_COUNT, CLUSTER_COUNT = 300, 10


def make_relation_triples(relation_index):
    """Return a triple for each person, in random order. Its tail is a function of the person's cluster."""
    rng = np.random.default_rng(relation_index)
    tails = rng.permutation(3 * CLUSTER_COUNT)
    return [
        (f"person{x}", f"r{relation_index}", f"value{tails[x % CLUSTER_COUNT]}") for x in rng.permutation(PERSON_COUNT)
    ]


OLD_RELATIONS = [make_relation_triples(index) for index in range(12)]
RARE_TRIPLES, NEW_RELATION_TRIPLES = make_relation_triples(12), make_relation_triples(13)
OLD_SPLITS = {
    "train": [x for triples in OLD_RELATIONS for x in triples[60:]] + RARE_TRIPLES[:3],
    "valid": [x for triples in OLD_RELATIONS for x in triples[:20]],
    "test": [x for triples in OLD_RELATIONS for x in triples[20:60]],
}
CHANGES = {"new relation": NEW_RELATION_TRIPLES, "rare relation": RARE_TRIPLES[3:]}
"""The first 100 triples of each are added, and the others are held out."""


def extend_splits(new_triples):
    return OLD_SPLITS | {"train": OLD_SPLITS["train"] + new_triples}


def compute_tail_mrr(model, triples):
    return model.evaluate(triples=triples, side="tail")["given"]["mrr"]


@pytest.fixture(scope="module")
def source_model(isolated_cache, tmp_path_factory):
    return wikikg_scale.train(OLD_SPLITS, out=tmp_path_factory.mktemp("source"), **SETTINGS)


@pytest.mark.parametrize("change", CHANGES)
def test_warm_starts_reach_fresh_run_on_new_triples_and_keep_old_mrr(source_model, tmp_path, change):
    added, held_out = CHANGES[change][:100], CHANGES[change][100:]
    fresh = wikikg_scale.train(extend_splits(added), out=tmp_path / "fresh", **SETTINGS)
    updated = source_model.update(added, tmp_path / "updated")
    warm_started = wikikg_scale.train(
        extend_splits(added), out=tmp_path / "warm", init_from=source_model.path, train={"steps": 150}
    )
    assert compute_tail_mrr(fresh, held_out) > 0.5
    for model in (updated, warm_started):
        assert compute_tail_mrr(model, held_out) >= 0.9 * compute_tail_mrr(fresh, held_out)
        assert compute_tail_mrr(model, OLD_SPLITS["test"]) >= compute_tail_mrr(source_model, OLD_SPLITS["test"]) - 0.005


def test_update_of_update_learns_new_relation(source_model, tmp_path):
    first = source_model.update([("person1", "r0", "person0")], tmp_path / "first")
    second = first.update(NEW_RELATION_TRIPLES[:100], tmp_path / "second")
    direct = source_model.update(NEW_RELATION_TRIPLES[:100], tmp_path / "direct")
    assert compute_tail_mrr(second, NEW_RELATION_TRIPLES[100:]) >= 0.95 * compute_tail_mrr(
        direct, NEW_RELATION_TRIPLES[100:]
    )


def test_initial_weights_are_not_selected_if_any_triple_is_new(source_model, tmp_path):
    degraded = source_model.update(RARE_TRIPLES[3:4], tmp_path / "new", optimiser={"rate": 5}, train={"steps": 4})
    assert degraded.results["valid"]["mrr"] < source_model.results["valid"]["mrr"] / 2
    assert degraded.results["best_step"] == 4


@pytest.mark.parametrize("rule", ["row-wise", "adam"])
def test_resumed_warm_start_equals_uninterrupted_one_without_source_run(source_model, tmp_path, rule):
    source_copy = shutil.copytree(source_model.path, tmp_path / "source")
    splits = extend_splits([*NEW_RELATION_TRIPLES[:100], ("newcomer", "r0", "value1")])
    settings = {"init_from": source_copy, "optimiser": {"rate": 0.001, "rule": rule}, "train.steps": 20}
    expected = wikikg_scale.train(splits, out=tmp_path / "whole", **settings)
    with pytest.raises(Stopped):
        wikikg_scale.train(splits, out=tmp_path / "resumed", on_validation=request_stop, **settings)
    shutil.rmtree(source_copy)
    actual = wikikg_scale.train(out=tmp_path / "resumed")
    assert 0 < actual.results["resumed_from_step"] < 20
    for name in ("relations.weights", EMBEDDINGS_ARRAY):
        assert torch.equal(actual.run.checkpoint.read_array(name), expected.run.checkpoint.read_array(name))


def request_stop(_):
    signal.raise_signal(signal.SIGTERM)


def test_corrupt_list_of_new_triples_is_rejected_on_resuming(source_model, tmp_path):
    model = source_model.update(RARE_TRIPLES[3:9], tmp_path / "new", train={"steps": 2})
    (model.path / "new_triples.arrow").write_bytes(b"corrupt")
    with pytest.raises(UserError, match=r"new_triples\.arrow is corrupt"):
        wikikg_scale.train(out=model.path, train={"steps": 4})


@pytest.mark.slow
def test_update_on_two_ranks_equals_update_on_one(source_model, tmp_path):
    triples = [*NEW_RELATION_TRIPLES[:100], ("newcomer", "r0", "value1")]
    (tmp_path / "new.tsv").write_text("".join("\t".join(row) + "\n" for row in triples))
    flags = "--train.steps=10", "--runtime.dtype=float64", "--optimiser.rule=adam"
    result = run_with_torchrun(
        "update", source_model.path, "--add", tmp_path / "new.tsv", "--out", tmp_path / "two", *flags
    )
    assert result.status == 0, result.err
    expected = source_model.update(
        triples, tmp_path / "one", train={"steps": 10}, runtime={"dtype": "float64"}, optimiser={"rule": "adam"}
    )
    labels = expected.graph.entity_labels.to_pylist()
    np.testing.assert_allclose(wikikg_scale.load(tmp_path / "two").embed(labels), expected.embed(labels), atol=1e-6)
