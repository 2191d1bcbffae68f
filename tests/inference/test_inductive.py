import json

import numpy as np
import pytest

import wikikg_scale
from tests.data.ogb_zip import write_ogb_zip
from tests.using import get_labelled_triples, read_exported_columns, run_command, train_briefly

NEW_TRIPLES = [("x", "r0", "e5"), ("y", "r1", "x"), ("e7", "r2", "y"), ("e1", "r3", "e2"), ("e100", "r0", "x")]


def write_triples(path, triples):
    path.write_text("".join("\t".join(triple) + "\n" for triple in triples))
    return path


@pytest.fixture(scope="module", params=["graph", "features"])
def model(request, small_graph, tmp_path_factory):
    settings = {"model.encoder": "attention", "attention.similar_by": request.param, "optimiser.rule": "adam"}
    settings |= {"train.steps": 8, "attention.neighbours": 1, "sampling.batch": 4, "sampling.group": 4}
    return train_briefly(small_graph, tmp_path_factory.mktemp("new") / "run", **settings)


def test_known_entities_keep_their_embeddings(model):
    known = [f"e{i}" for i in range(100)]
    np.testing.assert_allclose(model.with_new_entities(NEW_TRIPLES).embed(known), model.embed(known), atol=1e-6)


def test_new_entity_with_same_edges_gets_same_embedding(model):
    train = get_labelled_triples(model.graph, "train")
    original = model.graph.entity_labels[int(np.where(model.graph.degree > 0, model.graph.degree, 99).argmin())].as_py()
    copied_edges = [tuple("twin" if x == original else x for x in triple) for triple in train if original in triple]
    np.testing.assert_allclose(model.with_new_entities(copied_edges).embed("twin"), model.embed(original), atol=1e-6)
    assert not np.allclose(
        model.with_new_entities([*copied_edges, ("twin", "r1", "e3")]).embed("twin"), model.embed(original)
    )


def test_embeddings_ignore_order_and_duplicates_of_triples(model):
    embeddings = [model.with_new_entities(x).embed(["x", "y", "e100"]) for x in (NEW_TRIPLES, NEW_TRIPLES[::-1] * 2)]
    np.testing.assert_allclose(*embeddings, atol=1e-6)


def test_predict_export_and_evaluate_accept_new_entities(model, tmp_path):
    new = ["--new-triples", write_triples(tmp_path / "new.tsv", NEW_TRIPLES)]
    query = ["predict", model.path, "--head", "x", "--relation", "r0"]
    assert run_command(*query).status == 1 and run_command(*query, *new).status == 0
    assert run_command("export", model.path, "--out", tmp_path / "out", *new).status == 0
    entities = read_exported_columns(tmp_path / "out", "entities")
    assert entities["label"][-2:] == ["x", "y"] and entities["degree"][-2:] == [3, 2]
    np.testing.assert_array_equal(entities["embedding"][-1], model.with_new_entities(NEW_TRIPLES).embed("y"))
    test = ["--new-test", write_triples(tmp_path / "test.tsv", [("x", "r2", "y")]), "--new-alone", "--json"]
    results = json.loads(run_command("evaluate", model.path, *new, *test).out)
    assert results["valid"] is None and results["test"]["triples"] == 1 and results["test"]["mr"] <= 7


def test_alone_keeps_only_given_entities(model):
    alone = model.with_new_entities(NEW_TRIPLES, alone=True)
    assert set(alone.graph.entity_labels.to_pylist()) == {x for head, _, tail in NEW_TRIPLES for x in (head, tail)}
    np.testing.assert_array_equal(alone.embed(["y", "e5"]), model.with_new_entities(NEW_TRIPLES).embed(["y", "e5"]))


def test_unknown_relation_is_rejected_by_name(model):
    with pytest.raises(wikikg_scale.UserError, match="New triple 2: There is no relation 'owns'"):
        model.with_new_entities([NEW_TRIPLES[0], ("x", "owns", "e1")])


def test_table_encoder_is_rejected(small_graph, tmp_path):
    with pytest.raises(wikikg_scale.UserError, match=r"model\.encoder=attention"):
        train_briefly(small_graph, tmp_path / "run").with_new_entities(NEW_TRIPLES)


def test_held_out_triple_is_not_an_edge(model, caplog):
    test_triple = ("x", "r2", "e9")
    extended = model.with_new_entities([*NEW_TRIPLES, test_triple], test=[test_triple])
    np.testing.assert_array_equal(extended.embed("x"), model.with_new_entities(NEW_TRIPLES).embed("x"))
    assert "because they are held out: 1" in caplog.text
    original_test_triple = get_labelled_triples(model.graph, "test")[0]
    assert original_test_triple not in get_labelled_triples(
        model.with_new_entities([*NEW_TRIPLES, original_test_triple]).graph, "train"
    )


@pytest.mark.parametrize("alone", [False, True])
def test_training_triple_is_filtered_but_not_ranked(model, caplog, alone):
    test_triple, train_triple = ("x", "r2", "e9"), get_labelled_triples(model.graph, "train")[0]
    extended = model.with_new_entities(NEW_TRIPLES, test=[train_triple, test_triple], alone=alone)
    assert "because the run was trained on them: 1" in caplog.text and train_triple in get_labelled_triples(
        extended.graph, "test"
    )
    assert (
        get_labelled_triples(extended.graph, "test")[0] == test_triple and extended.evaluate()["test"]["triples"] == 1
    )
    with pytest.raises(wikikg_scale.UserError, match="trained on every new valid triple"):
        model.with_new_entities(NEW_TRIPLES, valid=[train_triple], alone=alone)


def test_original_held_out_triples_are_filtered_but_not_ranked(model):
    extended = model.with_new_entities(NEW_TRIPLES[:3], test=[("x", "r2", "e9")])
    head, relation, tail = get_labelled_triples(model.graph, "test")[0]
    known = extended.predict(head, relation, among=tail, keep_known=True, keep_self=True)["known"]
    assert known.to_pylist() == ["test"]
    results = extended.evaluate()
    assert results["valid"] is None and results["test"]["triples"] == 1
    with pytest.raises(wikikg_scale.UserError, match="in no training triple"):
        extended.embed("e100")


def test_reader_options_apply_to_new_triples(model, tmp_path):
    (tmp_path / "new.csv").write_bytes("a,b,c,d\n1,Zürich,r0,e1\n".encode("cp1252"))
    reader_options = ["--encoding", "cp1252", "--prepare.columns", "b,c,d"]
    result = run_command(
        "predict", model.path, "--nearest", "Zürich", "--new-triples", tmp_path / "new.csv", *reader_options
    )
    assert result.status == 0, result.err
    prepare = {"encoding": "cp1252", "columns": "b,c,d"}
    assert model.with_new_entities(tmp_path / "new.csv", prepare=prepare).embed("Zürich").any()


@pytest.mark.parametrize("negatives", ["ogb", "drawn"])
def test_original_triples_keep_negatives_and_new_ones_report_sampling(small_graph, isolated_cache, tmp_path, negatives):
    write_ogb_zip(small_graph, tmp_path / "wikikg-v2.zip")
    data = tmp_path / "wikikg-v2.zip" if negatives == "ogb" else small_graph
    run = train_briefly(data, tmp_path / "run", **{"model.encoder": "attention", "evaluation.protocol": "ogb"})
    head, relation, tail = get_labelled_triples(run.graph, "train")[0]
    edges = [(f"new {number}", relation, tail) for number in range(300)]
    actual = run.with_new_entities(edges).evaluate()
    assert actual["negatives"] == negatives and actual["test"]["mr"] == pytest.approx(run.results["test"]["mr"])
    assert run.with_new_entities(edges, test=[("new 1", relation, head)]).evaluate()["negatives"] == "drawn"
