import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.data.samples import (
    HEADER,
    ROWS,
    format_csv,
    get_all_triples,
    make_random_triples,
    prepare_graph,
    read_rows,
    write_file,
)
from wikikg_scale.data import label_encoding
from wikikg_scale.data.formats import text
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.writing import InMemoryGraph, store_graph_variant

FRAME = pd.DataFrame(ROWS, columns=HEADER)


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, bz2.compress, lzma.compress, *(pa.Codec(name).compress for name in ("zstd", "lz4"))],
)
def test_compression_is_detected_regardless_of_extension(tmp_path, compress):
    compressed = bytes(compress(format_csv(ROWS * 50).encode()))
    assert read_rows(write_file(tmp_path / "g.csv", compressed)) == ROWS * 50
    with pytest.raises(UserError, match=r"Cannot read .*truncated\.csv"):
        read_rows(write_file(tmp_path / "truncated.csv", compressed[:-12]))


@pytest.mark.parametrize("write", ["to_parquet", "to_feather"])
def test_parquet_and_arrow_files_are_read_by_column_name(tmp_path, write):
    path = tmp_path / "graph"
    getattr(FRAME[["tail", "head", "relation"]].assign(weight=0.5), write)(path)
    assert read_rows(path) == ROWS
    with pytest.raises(UserError, match="corrupt or truncated"):
        read_rows(write_file(path, path.read_bytes()[:-20]))


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.astype("category").iloc[:, ::-1].assign(unused=object()),
        pd.DataFrame(ROWS),
        pa.Table.from_pandas(FRAME),
        np.array(ROWS),
        ROWS,
    ],
)
def test_in_memory_tables_yield_same_rows(source):
    assert read_rows(source) == ROWS


def test_integers_are_read_as_labels():
    assert read_rows(np.array([[7, 0, 12]])) == [("7", "0", "12")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (FRAME.replace("NA", None), "row 5: the tail is missing"),
        (FRAME.assign(head=1.0), "the head column has type double"),
        ([("a", "r", 1), ("b", "r", "c")], "column 3: labels must be all text"),
        ([HEADER, *ROWS], "may be a header"),
        (FRAME.set_axis(["tail", "kind", "origin"], axis=1), "cannot infer the head"),
        (np.zeros(3), "Cannot read triples"),
        (FRAME[:0], "is empty"),
        ({"training": FRAME, "holdout": FRAME}, "A dict of splits"),
    ],
)
def test_invalid_table_is_rejected_with_cause(source, message):
    with pytest.raises(UserError, match=message):
        prepare_graph(source)


def test_unsupported_format_is_not_parsed_as_csv(tmp_path):
    with pytest.raises(UserError, match="Save the table as CSV"):
        prepare_graph(write_file(tmp_path / "g.graphml", '<edge source="a", label="r", target="b"/>\n' * 3))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("demo", {"columns": "3,2,1"}),
        ("g.parquet", {"delimiter": ";"}),
        ("g.csv", {"sheet": "edges"}),
        ("prepared", {"encoding": "cp1252"}),
        ("prepared", {"seed": 3}),
        (FRAME, {"skip_lines": 1}),
    ],
)
def test_inapplicable_setting_is_rejected(tmp_path, monkeypatch, source, options):
    monkeypatch.chdir(tmp_path)
    FRAME.to_parquet("g.parquet")
    prepare_graph(write_file(tmp_path / "g.csv", format_csv(ROWS))).link_to("prepared")
    with pytest.raises(UserError, match=f"prepare.{next(iter(options))}"):
        prepare_graph(source, **options)


def test_labels_differing_in_case_or_unicode_form_stay_distinct_and_are_counted():
    graph = prepare_graph([("E19", "r", "e19"), ("Z\u00fcrich", "r", "Zu\u0308rich"), ("a b", "r", "a\xa0b")])
    assert graph.num_entities == 6
    assert "such as 'E19' and 'e19': 6" in graph.summary()


def test_label_ids_are_independent_of_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(label_encoding, "MIN_BATCH_BYTES", 0)
    monkeypatch.setattr(label_encoding, "MIN_THREADED_BYTES", 0)
    rows = make_random_triples(400, 300, 9)
    graph = prepare_graph(write_file(tmp_path / "g.csv", format_csv(rows)), train_on_all=True)
    heads, _, tails = zip(*rows, strict=True)
    assert graph.entity_labels.to_pylist() == list(dict.fromkeys(heads + tails))
    assert get_all_triples(graph) == sorted(rows)


@pytest.mark.parametrize("header", ["", "ID,Name\n"])
def test_display_names_are_matched_by_label(tmp_path, header):
    write_file(tmp_path / "g.csv", "Q1,P1,Q2\nQ2,P1,Q3\n")
    names = write_file(tmp_path / "names.csv", header + 'Q3,"Paris, Texas"\nQ2,\nQ1,NA\nP1,near\nQ9,unused\n')
    graph = prepare_graph(tmp_path, names=str(names))
    names_by_label = dict(zip(graph.entity_labels.to_pylist(), graph.entity_names.to_pylist(), strict=True))
    assert names_by_label == {"Q1": "NA", "Q2": None, "Q3": "Paris, Texas"}
    assert graph.relation_names.to_pylist() == ["near"]
    assert prepare_graph(tmp_path / "g.csv").entity_names is None
    write_file(names, "Q1,renamed\n")
    assert prepare_graph(tmp_path, names=str(names)).entity_names[0].as_py() == "renamed"


@pytest.mark.parametrize(("name_count", "named"), [(25, "entities"), (3, "entities"), (4, "relations")])
def test_numeric_ids_name_entities_or_relations_but_not_both(tmp_path, name_count, named):
    rows = [[label[1:] for label in row] for row in make_random_triples(150, 25, 4)]
    names = write_file(tmp_path / "ids.del", format_csv([(n, f"name {n}") for n in range(name_count)], "\t"))
    graph = prepare_graph(rows, names=str(names))
    splits = {split: graph.triples(split) for split in SPLITS}
    variant = store_graph_variant(graph, InMemoryGraph(graph.entity_labels, graph.relation_labels, splits), "variant")
    for stored in (graph, variant):
        columns = {"entities": stored.entity_names, "relations": stored.relation_names}
        assert len(columns.pop(named).drop_null()) == name_count
        assert list(columns.values()) == [None]
