import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import wikikg_scale
from tests.using import get_labelled_triples, make_cycle_triples, run_command, train_briefly
from wikikg_scale import Choice, UserError
from wikikg_scale.data.formats import text as text_files
from wikikg_scale.inference import predictor
from wikikg_scale.retrieval import scorer, search
from wikikg_scale.tables import vectors


@pytest.fixture(scope="module")
def model(small_graph, tmp_path_factory):
    """A model whose table has many shards, and e100 is in no training triple."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vectors, "BLOCK_BYTES", 70 * 8 * 4)
        return train_briefly(small_graph, tmp_path_factory.mktemp("run"))


def predict_by_brute_force(model, side, query_entity, relation, is_allowed):
    candidates = [x for x in model.graph.entity_labels.to_pylist() if x != "e100" and is_allowed(x)]
    ends = (query_entity, candidates) if side == "tail" else (candidates, query_entity)
    return model.score(ends[0], relation, ends[1]).sort_by([("score", "descending")])


@pytest.mark.parametrize("side", ["tail", "head"])
@pytest.mark.parametrize(
    "options",
    [{}, {"keep_known": True, "keep_self": True}, {"among_answers": True}, {"among": ["e7", "e8", "e9", "e0", "e100"]}],
)
@pytest.mark.parametrize("k", [4, 1000])
def test_predictions_match_brute_force(model, monkeypatch, side, options, k):
    monkeypatch.setitem(scorer.SCORE_CHUNK_SIZE, "cpu", 1)
    known = {x: split for split in ("test", "valid", "train") for x in get_labelled_triples(model.graph, split)}
    relation_targets = {h if side == "head" else t for h, r, t in known if r == "r1"}

    def is_allowed(x):
        return (
            (options.get("keep_self") or x != "e0")
            and (options.get("keep_known") or (("e0", "r1", x) if side == "tail" else (x, "r1", "e0")) not in known)
            and (not options.get("among_answers") or x in relation_targets)
            and x in options.get("among", [x])
        )

    actual = model.predict(**{"head" if side == "tail" else "tail": "e0"}, relation="r1", k=k, **options)
    expected = predict_by_brute_force(model, side, "e0", "r1", is_allowed)[:k]
    assert len(actual) and actual[side] == expected[side]
    assert actual["rank"].to_pylist() == list(range(1, len(expected) + 1))
    np.testing.assert_allclose(actual["score"], expected["score"], rtol=1e-5)
    if options.get("keep_known"):
        assert actual["known"].to_pylist() == [known.get((x["head"], "r1", x["tail"])) for x in actual.to_pylist()]


def test_batched_queries_match_single_queries(model, monkeypatch):
    monkeypatch.setattr(predictor, "CANDIDATE_CHUNK_SIZE", 3 * 290)
    monkeypatch.setattr(search, "QUERY_CHUNK_SIZE", 70)
    rows = [(f"e{i % 100}", "r0", None) if i % 3 else (None, f"r{i % 5}", f"e{i % 7}") for i in range(300)]
    actual = pa.concat_tables(model.predict_each(rows, Choice(k=3)))
    assert actual["query"].to_pylist() == np.repeat(np.arange(300), 3).tolist()
    for i in range(0, 300, 13):
        assert actual[3 * i : 3 * i + 3].drop_columns("query") == model.predict(*rows[i], k=3).drop_columns("query")


@pytest.mark.parametrize("keep_known", [False, True])
def test_relation_query_is_sorted_by_score(model, keep_known):
    head, relation, tail = get_labelled_triples(model.graph, "valid")[0]
    scored = model.score(head, [f"r{i}" for i in range(5)], tail).sort_by([("score", "descending")]).to_pylist()
    expected = [(x["relation"], x["score"]) for x in scored if keep_known or x["known"] is None]
    actual = model.predict(head=head, tail=tail, keep_known=keep_known).to_pylist()
    assert [(x["relation"], x["score"]) for x in actual] == expected
    assert (relation in dict(expected)) == keep_known


def test_query_file_may_mix_head_relation_and_tail_queries(model, tmp_path):
    (tmp_path / "q.csv").write_text("e1,r0,?\ne1,?,e2\n?,r3,e2\n")
    single_results = [model.predict(*row, k=2) for row in (("e1", "r0"), ("e1", None, "e2"), (None, "r3", "e2"))]
    actual = pa.concat_tables(model.predict_each(tmp_path / "q.csv", Choice(k=2)))
    assert actual.drop_columns("query") == pa.concat_tables(single_results).drop_columns("query")


@pytest.mark.parametrize("few_relations", [0, 8])
def test_score_reports_split_of_known_triple(model, monkeypatch, few_relations):
    monkeypatch.setattr("wikikg_scale.graph.known_triples.MAX_SCANNED_RELATIONS", few_relations)
    known = {
        x: split
        for split in ("test", "valid", "train")
        for x in get_labelled_triples(model.graph, split)
        if "e100" not in x
    }
    triples = [*known, *(("e1", "r0", f"e{i}") for i in range(100))]
    assert model.score(*zip(*triples, strict=True))["known"].to_pylist() == [known.get(x) for x in triples]


def test_unknown_labels_are_skipped_counted_and_logged_once(model, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", 128)
    (tmp_path / "q.csv").write_text("e1,r0,?\n" + "x,r0,?\n" * 50 + "?,r9,e1\ne100,r0,?\n?,r1,e2\n")
    (tmp_path / "among.txt").write_text("e7\ny\n")
    files = ["--queries", tmp_path / "q.csv", "--among-file", tmp_path / "among.txt"]
    result = run_command("predict", model.path, *files, "--skip-unknown", "--keep-known", "--format", "json")
    assert [row["query"] for row in json.loads(result.out)] == [0, 53]
    assert result.err.count("an unknown label: 52") == 1 and "(3): 'x', " in result.err and "(1): 'r9'" in result.err
    assert model.score(["e1", "x"], "r0", "e2", skip_unknown=True) == model.score("e1", "r0", "e2")


@pytest.mark.parametrize(
    ("score", "width"), [("transe", 7), ("rotate", 6), ("pairre", 5), ("distmult", 9), ("transerr-complex", 6)]
)
def test_simd_search_matches_reference_kernels(small_graph, tmp_path, score, width):
    model = train_briefly(small_graph, tmp_path, **{"model.score": score, "model.width": width})
    reference = wikikg_scale.load(model.path, {"kernels": "reference", "device": "cpu"})
    queries = {"tail": [f"e{i}" for i in range(20)], "relation": [f"r{i % 5}" for i in range(20)]}
    assert model.predict(**queries)["head"] == reference.predict(**queries)["head"]


def test_query_without_candidates_has_no_rows(model):
    assert len(model.predict("e0", "r1", among=["e0"])) == 0
    assert model.predict([], "r1").schema == model.predict("e0", "r1").schema


def test_nearest_sorts_by_cosine_similarity(model):
    labels = [f"e{i}" for i in range(100)]
    unit = model.embed(labels) / np.linalg.norm(model.embed(labels), axis=1, keepdims=True)
    order, actual = np.argsort(-unit @ unit[5])[1:], model.nearest("e5", k=1000)
    assert actual["neighbour"].to_pylist() == [labels[i] for i in order]
    np.testing.assert_allclose(actual["similarity"], unit[order] @ unit[5], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict("e100", "r0"), "'e100' is in no training triple"),
        (lambda m: m.score("e0", "r0", "e100"), "'e100' is in no training triple"),
        (lambda m: m.embed("e100"), "'e100' is in no training triple"),
        (lambda m: m.predict("E42", "r0"), "no entity 'E42'. Close matches: 'e42'"),
        (lambda m: m.predict("e0", "zzz"), "no relation 'zzz'. Examples: 'r"),
        (lambda m: m.predict("e0", "r0", among=["e1", "e777"]), "Candidate 2: There is no entity 'e777'"),
        (lambda m: m.predict("e0", "r0", among=["e100"]), "None of the candidates"),
        (lambda m: m.predict("e0", "r0", "e1"), "either a head or a tail"),
        (lambda m: m.predict("e0"), "relation is missing"),
        (lambda m: m.predict("e0", None, "e1", among="e2"), "no effect on a query for the relation"),
        (lambda m: m.predict("e0", "r0", k=0), "at least 1"),
        (lambda m: m.predict(["e0", "e1"], ["r0"] * 3), "different lengths"),
        (lambda m: m.embed([1.5]), "strings or all integers"),
    ],
)
def test_invalid_query_is_rejected_with_cause(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


def test_untrained_relation_is_rejected(isolated_cache, tmp_path):
    model = train_briefly({"train": make_cycle_triples(list("abcde")), "test": [("a", "new", "c")]}, tmp_path / "run")
    with pytest.raises(UserError, match="relation 'new' is in no training triple"):
        model.predict("a", "new")


def test_display_names_are_returned_and_suggested(isolated_cache, tmp_path):
    (tmp_path / "names.tsv").write_text("id\tname\nQ72\tZurich\n")
    settings = {"prepare.names": tmp_path / "names.tsv", "prepare.train_on_all": True}
    model = train_briefly(make_cycle_triples(["Q72", "Q1", "Q2", "Q3"]), tmp_path / "run", **settings)
    assert set(model.predict("Q72", "next")["head_name"].to_pylist()) == {"Zurich"}
    with pytest.raises(UserError, match=r"Close matches: 'Q72' \('Zurich'\)"):
        model.predict("zurich", "next")


@pytest.mark.parametrize(
    "text",
    [
        "e1\tr0\ne2\tr3",
        "e1\tr0\t?\n\ne2\tr3\t\n",
        '\ufeff"Relation";"Head";note\r\n"r0";"e1";x\r\n;;\r\n"r3";"e2";y\r\n',
        "\n\nsubject,predicate,object\ne1,r0,\ne2,r3,\n",
        "head, relation, tail\ne1, r0, ?\ne2, r3, \n",
        "e1, r0\ne2, r3\n",
        "e1 r0\ne2 r3\n",
        "My queries\n\nhead|relation\ne1|r0\ne2|r3\n",
        '{"head": "e1", "relation": "r0"}\n{"head": "e2", "relation": "r3", "tail": null}\n',
        '"e1"\t"r0"\n"e2"\t"r3"\n',
    ],
)
@pytest.mark.parametrize("name", ["queries.txt", "queries.csv.gz"])
def test_query_file_formats_give_same_predictions(model, tmp_path, text, name):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    assert pa.concat_tables(model.predict_each(tmp_path / name)) == model.predict(["e1", "e2"], ["r0", "r3"])


def test_head_queries_load_from_text_parquet_and_data_frames(model, tmp_path):
    frame = pd.DataFrame({"tail": ["e1", "e2"], "relation": ["r0", "r3"]})
    frame.to_parquet(tmp_path / "q.parquet")
    (tmp_path / "q.csv").write_text("r0,e1\nr3,e2\n")
    for source in (frame, pa.table(frame), tmp_path / "q.parquet", tmp_path / "q.csv"):
        assert pa.concat_tables(model.predict_each(source)) == model.predict(None, ["r0", "r3"], ["e1", "e2"])


def test_reader_options_apply_to_queries_and_triples(model, tmp_path):
    (tmp_path / "q.txt").write_text("Asked today\ne1^r0^?^x\n")
    reader_options = {"columns": "3,2,1", "delimiter": "^", "skip_lines": 1}
    assert next(model.predict_each(tmp_path / "q.txt", prepare=reader_options)) == model.predict(None, "r0", "e1")
    assert next(model.predict_each([("r0", "e1")], prepare={"columns": "2,1"})) == model.predict("e1", "r0")
    assert next(model.score_each([("e1", "r0", "e2")], {"columns": "3,2,1"})) == model.score("e2", "r0", "e1")


def test_query_accepts_typed_ids(isolated_cache, tmp_path):
    typed = {"head_type": "drug", "head": [1, 2, 3], "relation": "r", "tail_type": "gene", "tail": [2, 3, 1]}
    model = train_briefly(pd.DataFrame(typed), tmp_path / "run")
    queries = pd.DataFrame({"head_type": ["gene"], "head": [1], "relation": "r"})
    assert next(model.predict_each(queries)) == model.predict("gene/1", "r")


def test_long_query_file_is_streamed_and_error_names_line(model, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", 128)
    (tmp_path / "q.tsv").write_text("head\trelation\n\n" + "e1\tr0\n" * 100 + "e1x\tr0\n")
    query_numbers = []
    with pytest.raises(UserError, match=r"q\.tsv, line 103: There is no entity 'e1x'"):
        for table in model.predict_each(tmp_path / "q.tsv", Choice(k=1)):
            query_numbers += table["query"].to_pylist()
    assert len(query_numbers) > 70 and query_numbers == list(range(len(query_numbers)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"head,relation\n", "q.csv"),
        (b"e1,nothing\n", "line 1: .* has none of the graph's relations"),
        (b"e1,r0\ne2\n", "line 2: a short row"),
        (b"\nh\tr\tt\ne1\tr0\t\n\ne2\tr1\n", "line 5: a short row"),
        (b"e1,r0,e2\n", "line 1: A query needs either"),
        ("é,r0\n".encode("cp1252"), "--prepare.encoding"),
    ],
)
def test_invalid_query_file_is_rejected_with_cause(model, tmp_path, content, message):
    (tmp_path / "q.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(model.predict_each(tmp_path / "q.csv"))


def test_reference_kernels_give_same_predictions(model):
    reference = wikikg_scale.load(model.path, {"kernels": "reference", "device": "cpu"})
    assert reference.predict("e3", "r2")["tail"] == model.predict("e3", "r2")["tail"]
    assert reference.nearest("e3")["neighbour"] == model.nearest("e3")["neighbour"]
