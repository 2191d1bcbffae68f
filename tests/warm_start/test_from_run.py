import shutil

import numpy as np
import pytest
import torch

import wikikg_scale
from tests.using import get_labelled_triples, run_with_torchrun, train_briefly
from wikikg_scale import UserError
from wikikg_scale.encoders.attention.features import select_reserved_entities
from wikikg_scale.tables import vectors

FROZEN = {"optimiser.rate": 1e-30, "seed": 1, "prepare.train_on_all": True}
"""A negligible learning rate, so that a run ends with its initial weights."""
ATTENTION = {"model.encoder": "attention", "attention.reserved": 0.5}
OLD_ENTITIES = [f"e{i}" for i in range(100)]


@pytest.fixture(scope="module")
def changed_file(small_graph, isolated_cache, tmp_path_factory):
    """The graph with new entities and a new relation first and its rows reversed, so that all ids differ."""
    rows = [("new", "a new one", "e100"), *get_labelled_triples(small_graph, "train")[::-1]]
    path = tmp_path_factory.mktemp("changed") / "triples.tsv"
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def source_model(small_graph, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vectors, "BLOCK_BYTES", 30 * 8 * 4)
        return train_briefly(small_graph, tmp_path_factory.mktemp("origin"))


def read_rows_by_label(model, array_name, labels):
    rows = model.run.checkpoint.read_array(f"{array_name}.weights")
    return dict(zip(labels.to_pylist(), rows.view(len(labels), -1).tolist(), strict=True))


def read_reserved_rows(model):
    reserved = select_reserved_entities(model.graph, model.config.attention, model.config.seed)
    return read_rows_by_label(model, "table", model.graph.entity_labels.take(reserved))


def test_rows_are_matched_by_label_and_new_rows_are_randomly_initialised(source_model, changed_file, tmp_path):
    model = train_briefly(changed_file, tmp_path / "warm", init_from=source_model.path, **FROZEN)
    assert model.graph.entity_labels[:100] != source_model.graph.entity_labels[:100]
    assert model.score(OLD_ENTITIES, "r3", "e5")["score"] == source_model.score(OLD_ENTITIES, "r3", "e5")["score"]
    cold_started = train_briefly(changed_file, tmp_path / "cold", **FROZEN)
    assert model.score("new", "a new one", "e100") == cold_started.score("new", "a new one", "e100")


def test_two_ranks_load_same_rows(source_model, changed_file, tmp_path):
    flags = [f"--{key}={value}" for key, value in {**FROZEN, "model.width": 8, "train.steps": 2}.items()]
    result = run_with_torchrun(
        "train", "--data", changed_file, "--out", tmp_path, "--init-from", source_model.path, *flags
    )
    assert result.status == 0, result.err
    assert result.err.count("100 of the 102 entities and 5 of the 6 relations") == result.out.count("triples/s") == 1
    np.testing.assert_array_equal(wikikg_scale.load(tmp_path).embed(OLD_ENTITIES), source_model.embed(OLD_ENTITIES))


def test_attention_encoder_inherits_matrices_relation_rows_and_reserved_rows(small_graph, changed_file, tmp_path):
    old = train_briefly(small_graph, tmp_path / "old", **ATTENTION)
    new = train_briefly(
        changed_file, tmp_path / "new", init_from=old.path, **FROZEN, **ATTENTION | {"attention.reserved": 0.7}
    )
    for array_name in ("relations", "encoder.relations", "encoder.connection.tokens", "encoder.layers.0.gates"):
        before, after = (read_rows_by_label(model, array_name, model.graph.relation_labels) for model in (old, new))
        assert before.items() < after.items()
    for array_name in ("encoder.fusion.value.weights", "encoder.layers.0.neighbour.weights"):
        assert torch.equal(old.run.checkpoint.read_array(array_name), new.run.checkpoint.read_array(array_name))
    before, after = read_reserved_rows(old), read_reserved_rows(new)
    shared = after.keys() & set(OLD_ENTITIES)
    assert shared & before.keys() and shared - before.keys()
    assert all(after[label] == before.get(label, old.embed(label).tolist()) for label in shared)


def test_table_initialises_reserved_rows_of_attention_encoder(source_model, changed_file, tmp_path):
    rows = read_reserved_rows(train_briefly(changed_file, tmp_path, init_from=source_model.path, **FROZEN, **ATTENTION))
    np.testing.assert_array_equal(list(rows.values()), source_model.embed(list(rows)))


@pytest.mark.parametrize("change", [{"model.width": 16}, {"model.score": "transe"}, {"model.inverse": True}])
def test_incompatible_model_is_rejected_before_run_directory_exists(source_model, changed_file, tmp_path, change):
    with pytest.raises(UserError, match=f"{next(iter(change))} is .* in that run and"):
        train_briefly(changed_file, tmp_path / "run", init_from=source_model.path, **change)
    assert not (tmp_path / "run").exists()


def test_source_run_of_unrelated_graph_is_rejected(source_model, isolated_cache, tmp_path):
    with pytest.raises(UserError, match="none of this graph's entities"):
        train_briefly("demo", tmp_path / "run", init_from=source_model.path)


def test_resuming_does_not_need_source_run(source_model, changed_file, tmp_path):
    source_copy = shutil.copytree(source_model.path, tmp_path / "earlier")
    train_briefly(changed_file, tmp_path / "run", init_from=source_copy)
    shutil.rmtree(source_copy)
    extended = train_briefly(changed_file, tmp_path / "run", init_from=source_copy, **{"train.steps": 4})
    assert extended.results["resumed_from_step"] == 2
