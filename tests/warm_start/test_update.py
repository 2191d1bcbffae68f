"""Continuing from a run: incremental updates, more steps, and warm starts from its weights or exported embeddings."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import wikikg_scale
from tests.data.samples import make_random_triples
from tests.using import get_labelled_triples, make_cycle_triples, run_command, train_briefly
from wikikg_scale import UserError
from wikikg_scale.training.metrics_logger import read_records

ROWS = make_random_triples(330, 30, 3)
NEW_LABEL_TRIPLES = [("newcomer", ROWS[0][1], ROWS[0][2]), (ROWS[0][0], "new relation", "newcomer")]
FROZEN = {"optimiser.rate": 1e-30, "loss.penalty": 0}


@pytest.fixture(scope="module")
def source_model(isolated_cache, tmp_path_factory):
    return train_briefly(ROWS[:300], tmp_path_factory.mktemp("first"), **{"loss.margin": 2.5, "train.steps": 4})


def get_splits(model):
    return {split: get_labelled_triples(model.graph, split) for split in ("train", "valid", "test")}


def test_update_trains_on_all_new_triples_and_keeps_held_out_splits_and_settings(source_model, tmp_path):
    before = get_splits(source_model)
    (tmp_path / "new.tsv").write_text(
        "".join("\t".join(row) + "\n" for row in ROWS[290:] + NEW_LABEL_TRIPLES + before["test"])
    )
    arguments = "update", source_model.path, "--add", tmp_path / "new.tsv", "--out", tmp_path / "new"
    assert run_command(*arguments).status == 0
    model = wikikg_scale.load(tmp_path / "new")
    after = get_splits(model)
    assert (after["valid"], after["test"]) == (before["valid"], before["test"])
    assert sorted(after["train"]) == sorted(before["train"] + ROWS[300:] + NEW_LABEL_TRIPLES)
    assert (model.config.loss, model.config.model) == (source_model.config.loss, source_model.config.model)
    assert f"new triples: {len(ROWS[300:]) + 2}" in model.graph.summary()
    assert "finished already" in run_command(*arguments).err
    assert run_command("train", "--out", model.path, "--train.steps", 9).status == 0
    assert get_splits(wikikg_scale.load(model.path)) == after


def test_update_inherits_evaluation_protocol(isolated_cache, tmp_path):
    old = train_briefly(
        make_cycle_triples([f"e{i}" for i in range(600)]), tmp_path / "old", evaluation={"protocol": "ogb"}
    )
    assert old.update([("e1", "next", "e5")], tmp_path / "new").results["protocol"] == "ogb"


def test_second_update_has_same_steps_and_learning_rate_as_first(demo_model, tmp_path):
    first_update = demo_model.update([("newcomer", "grows_in", "marsh")], tmp_path / "once")
    second_update = first_update.update([("latecomer", "grows_in", "marsh")], tmp_path / "twice")
    assert first_update.config.train.steps == second_update.config.train.steps < demo_model.config.train.steps / 5
    assert first_update.config.optimiser == second_update.config.optimiser
    assert second_update.predict(head="newcomer", relation="grows_in", k=1, keep_known=True)["tail"].to_pylist() == [
        "marsh"
    ]


def test_new_inverse_of_held_out_triple_is_held_out(tmp_path, isolated_cache):
    edges = sorted({(head, "near", tail) for head, _, tail in ROWS if head < tail})
    old = train_briefly(edges, tmp_path / "old")
    new = old.update([(tail, relation, head) for head, relation, tail in edges], tmp_path / "new")
    train = set(get_labelled_triples(new.graph, "train"))
    assert len(train) == 2 * old.graph.triples("train").size
    assert not any(
        (tail, relation, head) in train
        for split in ("valid", "test")
        for head, relation, tail in get_labelled_triples(new.graph, split)
    )


@pytest.mark.parametrize(
    ("new_triples", "settings", "message"),
    [(ROWS[:5], {}, "all 5 given triples"), (ROWS, {"prepare": {"valid_size": 3}}, "does not apply")],
)
def test_invalid_update_is_rejected(source_model, tmp_path, new_triples, settings, message):
    with pytest.raises(UserError, match=message):
        source_model.update(new_triples, tmp_path / "new", **settings)
    with pytest.raises(UserError, match="another directory"):
        source_model.update(ROWS, source_model.path)
    assert not (tmp_path / "new").exists()


def test_warm_start_on_extended_graph_keeps_held_out_splits_and_settings(source_model, tmp_path):
    warm_started = wikikg_scale.train(ROWS, init_from=source_model.path, out=tmp_path / "warm", train={"steps": 2})
    assert all(
        set(get_splits(warm_started)[split]) == set(get_splits(source_model)[split]) for split in ("valid", "test")
    )
    assert set(ROWS[300:]) <= set(get_labelled_triples(warm_started.graph, "train"))
    assert warm_started.config.loss.margin == 2.5 and warm_started.config.model.width == 8


def test_warm_start_from_train_on_all_holds_out_at_most_fifth_of_new_triples(tmp_path, isolated_cache):
    trained_on_all = train_briefly(ROWS[:280], tmp_path / "whole", prepare={"train_on_all": True})
    warm_started = train_briefly(ROWS, tmp_path / "warm", init_from=trained_on_all.path)
    held_out = get_splits(warm_started)["valid"] + get_splits(warm_started)["test"]
    assert 0 < len(held_out) <= 10 and set(held_out) <= set(ROWS[280:])


def test_warm_start_on_only_new_triples_is_rejected_and_suggests_update(source_model, tmp_path):
    with pytest.raises(UserError, match="wikikg-scale update"):
        train_briefly(ROWS[300:310], tmp_path / "warm", init_from=source_model.path)


def test_warm_start_is_never_worse_than_source_run(demo_model, tmp_path):
    degraded = wikikg_scale.train(
        init_from=demo_model.path, out=tmp_path / "warm", optimiser={"rate": 5}, train={"steps": 3}
    )
    assert degraded.results["best_step"] == 0 and degraded.results["valid"] == demo_model.results["valid"]
    validations = [record for record in read_records(degraded.path / "metrics.jsonl") if record["kind"] == "valid"]
    assert validations[0]["step"] == 0 and validations[-1]["mrr"] < validations[0]["mrr"] / 2


def test_new_entity_is_initialised_from_other_target_of_same_query(source_model, tmp_path):
    _, relation, tail = get_labelled_triples(source_model.graph, "train")[0]
    new = source_model.update([("newcomer", relation, tail)], tmp_path / "new", **FROZEN)
    other_targets = [
        triple[0] for triple in get_labelled_triples(source_model.graph, "train") if triple[1:] == (relation, tail)
    ]
    assert new.embed("newcomer").tolist() in source_model.embed(other_targets).tolist()


@pytest.mark.parametrize("relation_count", [2, 4, 16])
def test_pooling_bias_is_not_remapped_like_relation_rows(tmp_path, isolated_cache, relation_count):
    names, settings = [f"r{i}" for i in range(relation_count)], {"model.encoder": "attention", **FROZEN}
    old = train_briefly(
        {"train": make_cycle_triples("abcdefgh", names), "test": [("a", "r0", "c")]}, tmp_path / "old", **settings
    )
    splits = {"train": make_cycle_triples("abcdefgh", names[::-1]), "test": [("a", "r0", "c")]}
    new = train_briefly(splits, tmp_path / "new", init_from=old.path, seed=1, **settings)
    before, after = (model.run.checkpoint for model in (old, new))
    assert torch.equal(*(checkpoint.read_array("encoder.pooling.bias.weights") for checkpoint in (before, after)))
    tokens = [
        checkpoint.read_array("encoder.connection.tokens.weights").unflatten(0, (relation_count, 2))
        for checkpoint in (before, after)
    ]
    assert torch.equal(tokens[0], tokens[1].flip(0))


def test_extended_run_reaches_mrr_of_fresh_run(isolated_cache, tmp_path):
    fresh = wikikg_scale.train(
        "demo", out=tmp_path / "fresh", model={"width": 32}, optimiser={"rate": 0.01}, train={"steps": 300}
    )
    short = wikikg_scale.train(
        "demo", out=tmp_path / "grown", model={"width": 32}, optimiser={"rate": 0.01}, train={"steps": 30}
    )
    before = short.results["valid"]["mrr"]
    extended = wikikg_scale.train(out=short.path, train={"steps": 300})
    assert before + 0.2 < fresh.results["valid"]["mrr"] < extended.results["valid"]["mrr"] + 0.05


@pytest.mark.parametrize("export_format", ["parquet", "npy"])
def test_rows_are_initialised_from_export_by_label(source_model, tmp_path, export_format):
    embeddings = source_model.export(tmp_path / "vectors", export_format)
    model = wikikg_scale.train(ROWS[::-1], out=tmp_path / "run", init_vectors=embeddings, train={"steps": 1}, **FROZEN)
    labels = sorted({head for head, _, _ in get_labelled_triples(source_model.graph, "train")})
    assert np.array_equal(model.embed(labels), source_model.embed(labels))


@pytest.mark.parametrize(
    ("labels", "embeddings", "message"),
    [
        ([ROWS[0][0]], [[1.0] * 4], "--model.width 4"),
        ([ROWS[0][0], "x"], [[1.0] * 8, [1.0] * 7], "'x' differs in dimension"),
        (["x", ROWS[0][0]], [[np.nan] * 8, [1.0] * 8], "'x' has a value that is missing or not finite"),
        (["x"], [[1.0] * 8], "none of this graph's entities"),
        ([ROWS[0][0]] * 2, [[1.0] * 8] * 2, "several vectors"),
    ],
)
def test_incompatible_embeddings_file_is_rejected_before_run_directory_exists(
    isolated_cache, tmp_path, labels, embeddings, message
):
    pq.write_table(pa.table({"Entity": labels, "vector": embeddings}), tmp_path / "vectors.parquet")
    with pytest.raises(UserError, match=message):
        train_briefly(ROWS, tmp_path / "run", init_vectors=tmp_path / "vectors.parquet")
    assert not (tmp_path / "run").exists()
