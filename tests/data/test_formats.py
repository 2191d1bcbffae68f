import datetime
import gzip
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.samples import (
    HEADER,
    RANDOM_TRIPLES,
    ROWS,
    get_all_triples,
    get_display_names,
    prepare_graph,
    read_rows,
    write_file,
)
from wikikg_scale.data.formats import json_records
from wikikg_scale.data.labelled_embeddings import read_labelled_embeddings
from wikikg_scale.data.table_loader import read_triples
from wikikg_scale.errors import UserError

BASE_IRI = "http://example.org/"
IRI_TRIPLES = [tuple(BASE_IRI + label for label in triple) for triple in RANDOM_TRIPLES]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def format_lines(template, rows=IRI_TRIPLES):
    return "".join(template.format(*row) + "\n" for row in rows)


TURTLE = f"# wugs\n@prefix : <{BASE_IRI}> .\n" + format_lines(":{} :{}\n    :{} .", RANDOM_TRIPLES)
RDF_XML = (
    f'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns="{BASE_IRI}">\n'
    + format_lines(
        f'<rdf:Description rdf:about="{BASE_IRI}{{}}"><{{}} rdf:resource="{BASE_IRI}{{}}"/></rdf:Description>',
        RANDOM_TRIPLES,
    )
    + "</rdf:RDF>"
)
RDF_FILES = {
    "tight.nt": format_lines("<{}> <{}> <{}>."),
    "tabs.txt": "\ufeff" + format_lines("<{}>\t<{}>\t<{}>\t.").replace("\n", "\r\n"),
    "quads.nq.gz": gzip.compress(format_lines("<{}> <{}> <{}> <urn:graph> .").encode()),
    "turtle.ttl": TURTLE,
    "turtle": TURTLE.encode("utf-16"),
    "ontology.owl": '<?xml version="1.0"?>\n' + RDF_XML,
    "undeclared.rdf": RDF_XML,
    "entities.owl": '<!DOCTYPE rdf:RDF [<!ENTITY host "example.org"> <!ENTITY base "http://&host;/">]>\n'
    + RDF_XML.replace(f'about="{BASE_IRI}', 'about="&base;'),
    "linked.jsonld": json.dumps([{"@id": head, relation: {"@id": tail}} for head, relation, tail in IRI_TRIPLES]),
}


@pytest.mark.parametrize("name", RDF_FILES)
def test_rdf_entities_are_labelled_by_iri(tmp_path, name):
    assert read_rows(write_file(tmp_path / name, RDF_FILES[name])) == IRI_TRIPLES


def test_rdf_literals_are_skipped_and_labels_become_display_names(tmp_path):
    literals = r""":e1 :height 1.5 ; :name "Eins"@de, "the \"first\" . wug"@en ; :knows <<( :e1 :r0 :e2 )>> ."""
    graph = prepare_graph(write_file(tmp_path / "g.ttl", TURTLE + literals))
    assert get_all_triples(graph) == sorted(IRI_TRIPLES)
    assert get_display_names(graph) == {BASE_IRI + "e1": 'the "first" . wug'} and "is a literal: 4" in graph.summary()


def test_anonymous_node_labels_are_deterministic_and_unique_across_files(tmp_path):
    for name in "ab":
        write_file(tmp_path / f"{name}.ttl", f"<urn:{name}> <urn:has> [ <urn:is> _:named ] .")
    rows = read_rows(tmp_path)
    assert rows == read_rows(tmp_path)
    assert len({entity for head, _, tail in rows for entity in (head, tail)}) == 6


def test_blank_node_labels_are_local_to_their_document(tmp_path):
    for name in "ab":
        write_file(
            tmp_path / f"{name}.nt",
            f'<urn:{name}> <urn:has> _:x .\n_:x <urn:in> <urn:{name}> .\n_:x <http://e/name> "{name}" .\n',
        )
    graph = prepare_graph(tmp_path, train_on_all=True)
    nodes = {head: tail for head, relation, tail in get_all_triples(graph) if relation == "urn:has"}
    assert graph.num_entities == 4 and nodes["urn:a"] == "_:x"
    assert get_display_names(graph) == {nodes["urn:a"]: "a", nodes["urn:b"]: "b"}
    added = read_triples(tmp_path / "a.nt", known_entities=graph.entity_labels)
    assert added["tail"][0].as_py() not in nodes.values()


def test_relative_iris_are_labels_as_written(tmp_path):
    content = "@prefix : <#> .\n:a :r <b>, <urn:c> .\n<> :r :a ."
    expected = [("#a", "#r", "b"), ("#a", "#r", "urn:c"), ("x-document:", "#r", "#a")]
    assert read_rows(write_file(tmp_path / "g.ttl", content)) == expected


def test_tab_separated_iris_without_terminator_are_delimited_text(tmp_path):
    assert read_rows(write_file(tmp_path / "yago.tsv", "<a>\t<r>\t<b.>\n")) == [("<a>", "<r>", "<b.>")]


JSON_VARIANTS = {
    "objects": "".join(json.dumps({"note": None, **record}) + "\n\n" for record in OBJECTS),
    "nested": "\n".join(json.dumps({"head": {"id": h}, "relation": r, "tail": {"id": t}}) for h, r, t in ROWS),
    "arrays": "\n".join(map(json.dumps, [HEADER, *ROWS])),
    "one array": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "one line": json.dumps(ROWS),
    "node-link": json.dumps({"nodes": [{"id": 1}], "links": OBJECTS}),
    "tuples": "\n".join(map(repr, ROWS)),
    "list of tuples": repr(ROWS),
    "neo4j": "\n".join(
        map(
            json.dumps,
            [
                {"type": "node", "id": "Bern", "properties": {"name": "Berne"}},
                *(
                    {"type": "relationship", "id": 0, "label": r, "start": {"id": h}, "end": {"id": t}}
                    for h, r, t in ROWS
                ),
            ],
        )
    ),
}


@pytest.mark.parametrize("variant", JSON_VARIANTS)
def test_json_and_python_literals_yield_same_rows(tmp_path, variant):
    assert read_rows(write_file(tmp_path / "g.txt", JSON_VARIANTS[variant])) == ROWS


@pytest.mark.parametrize("as_document", [False, True])
def test_json_key_that_first_occurs_in_late_record_is_read(tmp_path, as_document):
    records = [*[OBJECTS[0]] * (json_records.RECORD_CHUNK_SIZE + 1), {**OBJECTS[1], "negated": True}, OBJECTS[2]]
    content = json.dumps(records) if as_document else "\n".join(map(json.dumps, records))
    assert set(read_rows(write_file(tmp_path / "g.json", content))) == {ROWS[0], ROWS[2]}


def test_hetnet_ids_are_prefixed_with_type(tmp_path):
    edges = [
        {
            "source_id": ["Drug", int(h[1:])],
            "target_id": ["Gene", int(t[1:])],
            "kind": r,
            "direction": "both",
            "data": {"source": "db", "urls": ["x"]},
        }
        for h, r, t in RANDOM_TRIPLES
    ]
    path = write_file(tmp_path / "g.json", json.dumps({"nodes": [], "edges": edges}))
    assert read_rows(path) == [(f"Drug/{h[1:]}", r, f"Gene/{t[1:]}") for h, r, t in RANDOM_TRIPLES]


def test_json_array_is_read_despite_jsonl_extension(tmp_path):
    assert read_rows(write_file(tmp_path / "g.jsonl", JSON_VARIANTS["one array"])) == ROWS


def test_json_numbers_and_dates_keep_original_text(tmp_path):
    path = write_file(tmp_path / "g.jsonl", '{"h": 12345678901234567890123, "r": "r", "t": "2020-01-01"}\n')
    assert read_rows(path) == [("12345678901234567890123", "r", "2020-01-01")]


@pytest.mark.parametrize("label", ["(1,2)-diol", "[1, 2]", '{"a": 1}', "['x']"])
@pytest.mark.parametrize("delimiter", "\t|")
def test_bracketed_label_is_not_detected_as_json(tmp_path, label, delimiter):
    rows = [(label, "r", "(b)"), ("c", "r", "d"), ("d", "r", "e")]
    assert read_rows(write_file(tmp_path / "g.txt", "\n".join(map(delimiter.join, rows)))) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.nt", "<urn:a> <urn:r> <urn:b> .\n<urn:a> <urn:r> .\n", "not well-formed RDF.*line 2"),
        ("g.nt", "<urn:a> <urn:r> <urn:b> .\n<urn:a> <urn:r> <urn:b c> .\n", "not well-formed RDF"),
        ("g.nt", '<urn:a> <urn:r> "b" .\n', "is empty.*literal: 1"),
        ("g.jsonl", '["a", "r", "b"]\n["a", "r"\n', "line 2 is not a complete JSON"),
        ("g.jsonl", '["a", "r", "b"]\n["a", "r"]\n', "line 2 is not an array of 3"),
        ("g.jsonl", '{"h": "a", "r": "r", "t": "b"}\n{"h": "a", "r": "r"}\n', "line 2: the tail cell is empty"),
        ("g.jsonl", '{"h": "a", "r": "r", "t": "b"}\n{"h": "a", "r": "r", "t": ["b", "c"]}\n', "line 2: .* is a list"),
        ("g.json", '[[["drug", 1], "r", ["gene", 2]]]', "record 1: .* is a list"),
        ("g.json", '{\n"a": [1]}', "must hold an array of records"),
        ("g.xlsx", b"\xd0\xcf\x11\xe0 truncated", "as a spreadsheet"),
    ],
)
def test_malformed_file_is_rejected_with_location_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        prepare_graph(write_file(tmp_path / name, content))


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_sheet_skips_title_and_converts_numbers_and_dates_to_labels(tmp_path):
    rows = [("My graph",), (), *((None, *row) for row in [HEADER, *ROWS, (7, "on", datetime.date(2024, 1, 31))])]
    path = write_workbook(tmp_path / "g.xlsx", notes=[("Made by hand",)], edges=rows)
    assert read_rows(path) == [*ROWS, ("7", "on", "2024-01-31")]
    assert "skipped ['notes']" in prepare_graph(path).summary()
    with pytest.raises(UserError, match="sheet edges, row 13: the tail cell is empty"):
        read_rows(write_workbook(path, edges=[*rows, (None, "a", "r")]))


def test_sheet_setting_selects_among_several_sheets(tmp_path):
    path = write_workbook(tmp_path / "g.xlsx", train=[HEADER, *ROWS], test=[HEADER, ROWS[0]])
    assert read_rows(path, sheet="test") == ROWS[:1]
    for settings in ({}, {"sheet": "valid"}):
        with pytest.raises(UserError, match="'train', 'test'"):
            read_rows(path, **settings)


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_on_request(tmp_path, state):
    path = write_workbook(tmp_path / "g.xlsx", draft=[HEADER, *ROWS[:2]], final=ROWS)
    book = openpyxl.load_workbook(path)
    book["draft"].sheet_state = state
    book.save(path)
    assert read_rows(path) == ROWS and read_rows(path, sheet="draft") == ROWS[:2]
    assert "--prepare.sheet draft" in prepare_graph(path).summary()


def test_long_integer_in_sheet_is_exact_or_rejected(tmp_path):
    rows = [(*HEADER, "note"), ("a", "r", 1234567890123456, 10**20)]
    assert read_rows(write_workbook(tmp_path / "g.xlsx", edges=rows)) == [("a", "r", "1234567890123456")]
    with pytest.raises(UserError, match=r"row 3: the number .* is too long"):
        read_rows(write_workbook(tmp_path / "g.xlsx", edges=[*rows, ("a", "r", 12345678901234567891)]))


def make_arrow_table(**extra_columns):
    return pa.table(dict(zip(HEADER, zip(*RANDOM_TRIPLES, strict=True), strict=True)) | extra_columns)


@pytest.mark.parametrize("read", [read_rows, lambda path: list(read_labelled_embeddings(path))])
def test_parquet_page_with_wrong_checksum_is_rejected(tmp_path, read):
    path = tmp_path / "g.parquet"
    table = make_arrow_table(vector=[[1.0]] * len(RANDOM_TRIPLES)).rename_columns(["entity", "r", "t", "vector"])
    pq.write_table(table, path, compression="none", write_page_checksum=True, write_statistics=False)
    with pytest.raises(UserError, match="checksum"):
        read(write_file(path, path.read_bytes().replace(b"e17", b"x17", 1)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"store_schema": False},
        {"dictionary_pagesize_limit": 9, "write_batch_size": 5},
        {"use_dictionary": False, "column_encoding": {"head": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_unused_parquet_columns_may_hold_any_value(tmp_path, options):
    count = len(RANDOM_TRIPLES)
    dates = pa.array([4_000_000] * count, pa.date32())  # The year 12921.
    table = make_arrow_table(
        until=dates,
        label=dates.cast(pa.timestamp("ms")),
        period=pa.StructArray.from_arrays([dates, pa.array(["x"] * count)], ["end", "note"]),
        tags=pa.array([[("key", "value")]] * count, pa.map_(pa.string(), pa.string())),
    )
    pq.write_table(table, tmp_path / "g.parquet", row_group_size=100, **options)
    assert read_rows(tmp_path / "g.parquet") == RANDOM_TRIPLES
