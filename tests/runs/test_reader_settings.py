"""A file for a run is read like the run's source, unless the file shows that it is laid out differently."""

import csv
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wikikg_scale
from tests.data.samples import format_csv, get_all_triples, make_random_triples
from tests.using import get_labelled_triples, run_command, train_briefly
from wikikg_scale.config.schema import Config
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.data.table_loader import read_triples
from wikikg_scale.runs.reader_settings import resolve_reader_config

ROWS = make_random_triples(330, 30, 3)
OLD_ROWS, NEW_ROWS = ROWS[:290], ROWS[290:]
TYPED_ROWS = [(f"person{index}", "born_in", f"Zürich{index % 9}") for index in range(100)]
NEW_TYPED_ROWS = [("newcomer", "born_in", "Zürich1"), ("person1", "born_in", "Genève")]
HEADER = [("head", "relation", "tail")]


def reverse(rows):
    return [row[::-1] for row in rows]


def write_rows(path, rows, delimiter="\t", encoding="utf-8"):
    path.write_text(format_csv(rows, delimiter), encoding)
    return path


def run_predict(*arguments):
    result = run_command("predict", *arguments, "--format", "csv-exact")
    assert result.status == 0, result.err
    return [(row["head"], row["relation"], row["tail"]) for row in csv.DictReader(io.StringIO(result.out))]


@pytest.fixture(scope="module")
def model(isolated_cache, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tail-first")
    source = write_rows(directory / "source.tsv", reverse(OLD_ROWS))
    return train_briefly(source, directory / "run", prepare={"columns": "3,2,1"}, model={"encoder": "attention"})


def test_updates_keep_source_settings_and_explicit_settings_override_once(model, tmp_path):
    first = model.update(write_rows(tmp_path / "1.tsv", reverse(NEW_ROWS[:5])), tmp_path / "first")
    second_file = write_rows(tmp_path / "2.tsv", NEW_ROWS[5:10])
    second = first.update(second_file, tmp_path / "second", prepare={"columns": "1,2,3"})
    shutil.rmtree(first.path)
    third = second.update(write_rows(tmp_path / "3.tsv", reverse(ROWS)), tmp_path / "third")
    assert get_all_triples(third.graph) == sorted(ROWS)


def test_warm_start_reads_its_data_like_source_and_resumes(model, tmp_path):
    data = write_rows(tmp_path / "all.tsv", reverse(ROWS))
    for steps in (2, 3):
        warm_started = train_briefly(data, tmp_path / "warm", init_from=model.path, **{"train.steps": steps})
        assert get_all_triples(warm_started.graph) == sorted(ROWS)


def test_commands_read_triples_and_queries_like_source(model, tmp_path):
    test = get_labelled_triples(model.graph, "test")
    file = write_rows(tmp_path / "test.tsv", reverse(test))
    assert run_predict(model.path, "--triples", file) == test
    assert run_predict(model.path, "--triples", file, "--prepare.columns", "1,2,3") == reverse(test)
    expected_mrr = pytest.approx(model.results["test"]["mrr"])
    assert (
        json.loads(run_command("evaluate", model.path, "--triples", file, "--json").out)["given"]["mrr"] == expected_mrr
    )
    for row in [("?", "r0", "e1"), ("e1", "r0")]:
        assert run_predict(model.path, "--queries", write_rows(tmp_path / "q.tsv", [row]), "-k", 1)[0][0] == "e1"


def test_new_entities_are_read_like_source(model, tmp_path):
    edges, test = [("newcomer", "r0", "e1")], [("newcomer", "r1", "e2")]
    extended = model.with_new_entities(
        write_rows(tmp_path / "edges.tsv", reverse(edges)), test=write_rows(tmp_path / "test.tsv", HEADER + test)
    )
    assert {*edges, *test} <= set(get_all_triples(extended.graph))


def test_run_whose_graph_records_no_layout_takes_it_from_run_json(model, tmp_path):
    def remove_layout(run):
        manifest = json.loads((run / "graph/graph.json").read_text())
        del manifest["reader"]
        (run / "graph/checksums.json").unlink()
        (run / "graph/graph.json").unlink()  # a hard link
        (run / "graph/graph.json").write_text(json.dumps(manifest))
        return wikikg_scale.load(run)

    released = remove_layout(shutil.copytree(model.path, tmp_path / "released"))
    first = remove_layout(released.update(write_rows(tmp_path / "1.tsv", reverse(NEW_ROWS[:5])), tmp_path / "1").path)
    second = first.update(write_rows(tmp_path / "2.tsv", reverse(NEW_ROWS[5:])), tmp_path / "2")
    assert get_all_triples(second.graph) == sorted(ROWS)


def test_table_in_memory_is_read_like_source_table(isolated_cache, tmp_path):
    def make_table(rows):
        return pa.table(list(zip(*reverse(rows), strict=True)), ["a", "b", "c"])

    first = train_briefly(make_table(OLD_ROWS), tmp_path / "first", prepare={"columns": "c,b,a"})
    second = first.update(make_table(NEW_ROWS[:5]), tmp_path / "second").update(NEW_ROWS[5:], tmp_path / "third")
    warm_started = train_briefly(make_table(ROWS), tmp_path / "warm", init_from=first.path)
    assert get_all_triples(second.graph) == get_all_triples(warm_started.graph) == sorted(ROWS)


def test_update_takes_display_names_and_keeps_earlier_ones(isolated_cache, tmp_path):
    old_names = write_rows(tmp_path / "old.tsv", [("e1", "One")])
    first = train_briefly(OLD_ROWS, tmp_path / "first", prepare={"names": old_names})
    added = write_rows(tmp_path / "added.tsv", [("newcomer", "r0", "e1")])
    new_names = write_rows(tmp_path / "new.tsv", [("newcomer", "The Newcomer")])
    arguments = "update", first.path, "--add", added, "--prepare.names", new_names, "--out", tmp_path / "second"
    assert run_command(*arguments).status == run_command("train", "--out", tmp_path / "second").status == 0
    (row,) = wikikg_scale.load(tmp_path / "second").score("newcomer", "r0", "e1").to_pylist()
    assert (row["head_name"], row["tail_name"]) == ("The Newcomer", "One")


LAYOUTS = {
    "tail first": ({"columns": "3,2,1"}, reverse, {}),
    "relation last": ({"columns": "1,3,2"}, lambda rows: [(h, t, r) for h, r, t in rows], {}),
    "named columns": ({"columns": "who,how,where"}, lambda rows: [("where", "how", "who"), *reverse(rows)], {}),
    "misleading header": ({"columns": "3,2,1"}, lambda rows: [("source", "type", "target"), *reverse(rows)], {}),
    "unrecognised header": ({"header": True}, lambda rows: [("who", "how", "where"), *rows], {}),
    "detected header": ({}, lambda rows: [("who", "how", "where"), *rows], {}),
    "title": ({"skip_lines": 2}, lambda rows: [("Births",), ("made", "on", "Monday"), *rows], {}),
    "encoding": ({"encoding": "cp1252"}, list, {"encoding": "cp1252"}),
    "delimiter": ({"delimiter": "~"}, list, {"delimiter": "~"}),
    "time": ({"time": 1}, lambda rows: [(2000 + index, *row) for index, row in enumerate(rows)], {}),
    "truth": ({"truth": 4}, lambda rows: [*((*row, 1) for row in rows), ("person1", "born_in", "Zürich2", 0)], {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_file_in_source_layout_and_plain_files_give_same_triples(cache, tmp_path, layout):
    settings, arrange_rows, options = LAYOUTS[layout]
    source = write_rows(tmp_path / "source.txt", arrange_rows(TYPED_ROWS), **options)
    graph = prepare(source, PrepareConfig(**settings))
    pq.write_table(pa.table(list(zip(*NEW_TYPED_ROWS, strict=True)), ["a", "b", "c"]), tmp_path / "other.parquet")
    for file in (
        write_rows(tmp_path / "same.txt", arrange_rows(NEW_TYPED_ROWS), **options),
        write_rows(tmp_path / "header.txt", HEADER + NEW_TYPED_ROWS),
        write_rows(tmp_path / "plain.txt", NEW_TYPED_ROWS),
        tmp_path / "other.parquet",
        NEW_TYPED_ROWS,
    ):
        table = read_triples(file, resolve_reader_config(Config(), graph, file, {}, "triples"), graph.entity_labels)
        assert [tuple(row.values()) for row in table.to_pylist()] == NEW_TYPED_ROWS, file


def test_two_named_columns_of_queries_are_read_by_source_names(isolated_cache, tmp_path):
    settings, arrange_rows, _ = LAYOUTS["named columns"]
    model = train_briefly(
        write_rows(tmp_path / "source.tsv", arrange_rows(OLD_ROWS)), tmp_path / "run", prepare=settings
    )
    queries = write_rows(tmp_path / "queries.tsv", [("where", "how"), ("e1", "r0")])
    assert run_predict(model.path, "--queries", queries, "-k", 1)[0][1:] == ("r0", "e1")
