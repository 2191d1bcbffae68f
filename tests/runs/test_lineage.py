"""`init_vectors` from an export holds out no triple that the exported run was trained on."""

import json
import shutil
from pathlib import Path

import pytest

import wikikg_scale
from tests.data.samples import make_random_triples
from tests.using import get_labelled_triples, train_briefly
from wikikg_scale import UserError

ROWS = make_random_triples(330, 30, 3)
RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"


def get_held_out_triples(model):
    return {*get_labelled_triples(model.graph, "valid"), *get_labelled_triples(model.graph, "test")}


def get_holdout_triples(model):
    train = get_labelled_triples(model.graph, "train")
    return {train[row] for row in model.run.directory.read_holdout_rows()}


@pytest.fixture(scope="module")
def source_model(isolated_cache, tmp_path_factory):
    return train_briefly(ROWS[:300], tmp_path_factory.mktemp("first"))


@pytest.fixture
def released_export(tmp_path, cache):
    """An export of version 1, from a run of 6d13017 with default settings on `triples.tsv`."""
    return shutil.copytree(RELEASED_DIRECTORY / "6d13017/export", tmp_path / "export")


def read_released_triples():
    return [tuple(line.split("\t")) for line in (RELEASED_DIRECTORY / "triples.tsv").read_text().splitlines()]


@pytest.mark.parametrize("file_name", ["", "entities.parquet"])
def test_run_holds_out_same_triples_as_exported_run_and_resumes_without_export(source_model, tmp_path, file_name):
    export = source_model.export(tmp_path / "export")
    model = train_briefly(ROWS, tmp_path / "run", init_vectors=export / file_name)
    assert get_held_out_triples(model) == get_held_out_triples(source_model)
    shutil.rmtree(export)
    extended = train_briefly(ROWS, model.path, init_vectors=export / file_name, **{"train.steps": 4})
    assert extended.results["resumed_from_step"] == 2 and extended.graph.checksum == model.graph.checksum


def test_given_splits_that_leak_are_rejected(source_model, tmp_path):
    train = get_labelled_triples(source_model.graph, "train")
    with pytest.raises(UserError, match="trained on 3 of the validation and test triples"):
        train_briefly(
            {"train": train[3:], "test": train[:3]}, tmp_path / "run", init_vectors=source_model.export(tmp_path / "x")
        )


def test_reranker_holdout_has_no_triple_that_export_was_trained_on(isolated_cache, tmp_path):
    rows = make_random_triples(3000, 80, 3)
    settings = {"evidence.hold_back": 300}
    first = train_briefly(rows, tmp_path / "first", **settings)
    export = first.export(tmp_path / "export")
    second = train_briefly(rows, tmp_path / "second", init_vectors=export, prepare={"seed": 1}, **settings)
    assert get_holdout_triples(second) and get_holdout_triples(second) <= get_holdout_triples(first)


def test_edges_of_new_entities_count_as_trained_on(isolated_cache, tmp_path):
    model = train_briefly(ROWS[:300], tmp_path / "first", **{"model.encoder": "attention"})
    edges = [("newcomer", "r0", f"e{index}") for index in range(5)]
    export = model.with_new_entities(edges).export(tmp_path / "export")
    with pytest.raises(UserError, match="trained on 1 of"):
        train_briefly({"train": ROWS + edges[1:], "test": edges[:1]}, tmp_path / "run", init_vectors=export)


def test_export_contains_no_triples(source_model, tmp_path):
    export = source_model.export(tmp_path / "export")
    assert {path.name for path in export.iterdir()} == {"entities.parquet", "relations.parquet", "export.json"}


def test_export_from_another_cache_is_protected_by_its_graph_or_rejected(source_model, tmp_path):
    child = train_briefly(ROWS[:300], tmp_path / "child", init_from=source_model.path)
    export, child_export = source_model.export(tmp_path / "export"), child.export(tmp_path / "child-export")
    other_cache = {"prepare.cache": tmp_path / "other-cache"}
    with pytest.raises(UserError, match="may have been trained on"):
        train_briefly(ROWS, tmp_path / "run", init_vectors=export, **other_cache)
    model = train_briefly(ROWS[:300], tmp_path / "run", init_vectors=export, **other_cache)
    assert get_held_out_triples(model) == get_held_out_triples(source_model)
    with pytest.raises(UserError, match="may have been trained on"):
        train_briefly(ROWS[:300], tmp_path / "next", init_vectors=child_export, **other_cache)


def test_released_export_is_protected_by_its_graph_in_cache(released_export, tmp_path):
    same_graph = train_briefly(RELEASED_DIRECTORY / "triples.tsv", tmp_path / "same", init_vectors=released_export)
    assert same_graph.graph.checksum == json.loads((released_export / "export.json").read_text())["graph"]
    other_order = train_briefly(read_released_triples()[::-1], tmp_path / "other", init_vectors=released_export)
    assert get_held_out_triples(other_order) == get_held_out_triples(same_graph)


def test_released_export_of_unknown_graph_is_rejected_with_advice_that_works(released_export, tmp_path):
    triples = read_released_triples()[::-1]
    with pytest.raises(UserError, match=r"may have been trained on.*train_on_all.*without its export\.json"):
        train_briefly(triples, tmp_path / "run", init_vectors=released_export)
    model = train_briefly(triples[30:], tmp_path / "run", init_vectors=released_export, prepare={"train_on_all": True})
    with pytest.raises(UserError, match="may have been trained on"):
        train_briefly(triples, tmp_path / "next", init_vectors=model.export(tmp_path / "next-export"))
    (released_export / "export.json").unlink()
    assert get_held_out_triples(train_briefly(triples, tmp_path / "plain", init_vectors=released_export))


def test_run_that_recorded_no_lineage_takes_it_from_its_export(source_model, tmp_path):
    train = get_labelled_triples(source_model.graph, "train")
    model = train_briefly(train[5:], tmp_path / "run", init_vectors=source_model.export(tmp_path / "export"))
    for file_name in ("inherited.arrow", "checksums.json", "ancestry.json"):
        (model.path / file_name).unlink()
    assert wikikg_scale.load(model.path).ranks(train[:5])["left_out"].to_pylist() == ["trained on"] * 5
