import random

import pandas as pd
import pytest

from tests.data.samples import (
    HEADER,
    RANDOM_TRIPLES,
    format_csv,
    get_all_triples,
    get_display_names,
    prepare_graph,
    read_rows,
    write_file,
)
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.table_loader import read_triples
from wikikg_scale.errors import UserError

EDGES = [(head, "edge", tail) for head, _, tail in RANDOM_TRIPLES]


def write_table(tmp_path, header, make_row, delimiter=","):
    """Write a file with the row `make_row(row_index, head, relation, tail)` for each sample triple."""
    rows = [make_row(number, *triple) for number, triple in enumerate(RANDOM_TRIPLES)]
    return write_file(tmp_path / "g.csv", format_csv([header.split(","), *rows] if header else rows, delimiter))


@pytest.mark.parametrize(
    ("header", "make_row"),
    [
        ("edge_id,source,target,type", lambda n, h, r, t: (n, h, t, r)),
        ("rel_id,source,target,type", lambda n, h, r, t: (f"x{n}", h, t, r)),
        ("Source,Target,Type,Id,Label,Weight", lambda n, h, r, t: (h, t, "Directed", n, r, 1)),
        ("entity1,relation,entity2,from,to", lambda n, h, r, t: (h, r, t, 1990 + n % 9, 2000 + n % 9)),
        ("id,subject,predicate,object,relation", lambda n, h, r, t: (n, h, r, t, f"RO:{r}")),
        ("source,source_id,type,target_id", lambda n, h, r, t: ("web", h, r, t)),
        ("source,interaction,target", lambda n, h, r, t: (h, r, t)),
        ("src,dst,type,p", lambda n, h, r, t: (h, t, r, n / 7)),
        ("head,relation,tail,type", lambda n, h, r, t: (h, r, t, n % 3)),
        ("relation,display_relation,x_index,x_id,y_index,y_id", lambda n, h, r, t: (r, "x", h, 1, t, 2)),
        ("Kopf,Kante,Ziel", lambda n, h, r, t: (h, r, t)),
    ],
)
def test_columns_are_inferred_from_names_and_values(tmp_path, header, make_row):
    assert read_rows(write_table(tmp_path, header, make_row)) == RANDOM_TRIPLES


@pytest.mark.parametrize(
    ("header", "make_row", "settings"),
    [
        ("", lambda n, h, r, t: (h, t, r), "1,3,2"),
        ("", lambda n, h, r, t: (h[1:], t[1:], r[1:]), "1,3,2"),
        ("", lambda n, h, r, t: (r, h, t), "2,1,3"),
        ("", lambda n, h, r, t: (f"drug {h}", t, r), "1,3,2"),
        ("", lambda n, h, r, t: (h, t, 1_600_000_000 + n), "1,2 "),
        ("", lambda n, h, r, t: (f"user {h}", t, n / 7), "1,2 "),
        ("", lambda n, h, r, t: (h, r, t, n % 2), "1,2,3.*prepare.truth 4"),
        ("head,relation,tail", lambda n, h, r, t: (h, t, r), "head,tail,relation"),
        ("source,target,type,label", lambda n, h, r, t: (h, t, n % 3, r), "source,type,target.*source,label,target"),
        ("source,target,kind", lambda n, h, r, t: (h, t, r), "source,kind,target"),
        ("source,target,label", lambda n, h, r, t: (h, t, n % 2), "source,label,target"),
        ("src,dst,rel,from,to", lambda n, h, r, t: (h, t, r, t, h), "src,rel,dst.*from,rel,to"),
        ("person,relation,firm,from,to", lambda n, h, r, t: (h, r, t, 1990 + n % 9, 2001), "person,relation,firm"),
        ("drug,relation,target,source", lambda n, h, r, t: (h, r, t, f"db{n % 2}"), "drug,relation,target"),
    ],
)
def test_ambiguous_columns_are_rejected_with_suggested_settings(tmp_path, header, make_row, settings):
    with pytest.raises(UserError, match=f"prepare.columns.* {settings}"):
        prepare_graph(write_table(tmp_path, header, make_row))


def test_columns_setting_overrides_inference(tmp_path):
    path = write_table(tmp_path, "", lambda n, h, r, t: (h, t, r))
    assert read_rows(path, columns="1,3,2") == RANDOM_TRIPLES
    assert read_rows(path, columns="1,2") == EDGES
    assert prepare_graph(path, columns="1,2,3").num_relations == 25


def test_numeric_relations_are_accepted_when_file_starts_with_hub():
    hub = [(0, n % 50, n) for n in range(30_000)]
    assert prepare_graph([*hub, *((n, n % 50, n + 1) for n in range(1, 3_000))]).num_relations == 50


@pytest.mark.parametrize(
    ("header", "make_row", "delimiter"),
    [
        ("", lambda n, h, r, t: (h, t), " "),
        ("", lambda n, h, r, t: (h, t, n / 7), "\t"),
        ("# FromNodeId,ToNodeId", lambda n, h, r, t: (h, t), "\t"),
        ("source,target,weight", lambda n, h, r, t: (h, t, n % 3), ","),
        ("edge_id,to,from", lambda n, h, r, t: (n, t, h), ","),
        ("protein1,protein2,combined_score", lambda n, h, r, t: (h, t, 900), " "),
        ("drug,disease", lambda n, h, r, t: (h, t), ","),
    ],
)
def test_edge_list_has_one_relation(tmp_path, header, make_row, delimiter):
    assert read_rows(write_table(tmp_path, header, make_row, delimiter)) == EDGES


def test_comments_above_edge_list_are_skipped(tmp_path):
    text = "# Directed graph: a, b\n# Nodes: 25 Edges: 150\n# u\tv\n" + format_csv(
        [(h, t) for h, _, t in RANDOM_TRIPLES], "\t"
    )
    assert read_rows(write_file(tmp_path / "g.txt", text)) == EDGES


@pytest.mark.parametrize(
    ("name", "false_value", "true_value"),
    [("label", 0, 1), ("label", -1, 1), ("is_true", False, True), ("negated", True, "")],
)
def test_rows_marked_as_false_are_counted_and_skipped(tmp_path, name, false_value, true_value):
    path = write_table(
        tmp_path, f"head,relation,tail,{name}", lambda n, *triple: (*triple, true_value if n % 2 else false_value)
    )
    assert read_rows(path) == read_rows(pd.read_csv(path)) == read_rows(path, columns="1,2,3") == RANDOM_TRIPLES[1::2]
    assert f"marked as false: {len(RANDOM_TRIPLES[::2])}" in prepare_graph(path).summary()
    assert read_rows(path, truth="none") == RANDOM_TRIPLES


def test_explicit_truth_column_must_be_boolean(tmp_path):
    assert read_rows(write_table(tmp_path, "", lambda n, *triple: (*triple, n % 2)), truth=4) == RANDOM_TRIPLES[1::2]
    with pytest.raises(UserError, match="line 3: '2' is neither true nor false"):
        read_rows(write_table(tmp_path, "", lambda n, *triple: (*triple, n)), truth=4)


TYPED_HEADER = "head_type,head_id,relation,tail_type,tail_id"


def test_type_local_ids_are_prefixed_with_type(tmp_path):
    expected = [(f"drug/{h[1:]}", r, f"gene/{t[1:]}") for h, r, t in RANDOM_TRIPLES]
    neo4j = write_table(tmp_path, ":START_ID(drug),:TYPE,:END_ID(gene)", lambda n, h, r, t: (h[1:], r, t[1:]))
    assert read_rows(neo4j) == expected
    path = write_table(tmp_path, TYPED_HEADER, lambda n, h, r, t: ("drug", h[1:], r, "gene", t[1:]))
    assert get_all_triples(prepare_graph(path)) == sorted(expected)
    assert prepare_graph(path, typed_ids=False).num_entities == 25
    extra_file = write_file(tmp_path / "more.csv", f"{TYPED_HEADER}\ndrug,1,r0,gene,99\n")
    extra_triples = read_triples(extra_file, PrepareConfig(), known_entities=prepare_graph(path).entity_labels)
    assert extra_triples["tail"].to_pylist() == ["gene/99"]


def test_unambiguous_labels_are_not_prefixed_with_type(tmp_path):
    assert read_rows(write_table(tmp_path, TYPED_HEADER, lambda n, h, r, t: (h[-1], h, r, t[-1], t))) == RANDOM_TRIPLES
    with pytest.raises(UserError, match=r"several types.*--prepare\.typed_ids"):
        read_rows(write_table(tmp_path, TYPED_HEADER, lambda n, h, r, t: ("drug", h, r, "gene", t)))


def test_kgtk_literals_are_skipped_and_labels_become_display_names(tmp_path):
    literals = ["'One'@en", "'Eins'@de", '"a, b"', "^2020-01-01T00:00:00Z/11", "@4.2/-1.5", "+12Q11573", "True"]
    rows = [("node1", "label", "node2"), *(("e1", "label", literal) for literal in literals), *RANDOM_TRIPLES]
    graph = prepare_graph(write_file(tmp_path / "g.tsv", "\n".join(map("\t".join, rows))))
    assert graph.checksum == prepare_graph(RANDOM_TRIPLES).checksum
    assert get_display_names(graph) == {"e1": "One"} and "is a literal: 7" in graph.summary()


def test_neo4j_export_yields_relationships_and_display_names(tmp_path):
    header = ("_id", "_labels", "name", "type", "_start", "_end", "_type", "source", "target")
    nodes = [(f"e{n}", ":Wug", f"wug {n}", "x", "", "", "", "", "") for n in range(25)]
    edges = [("", "", "", "", h, t, r, "web", "x") for h, r, t in RANDOM_TRIPLES]
    graph = prepare_graph(write_file(tmp_path / "g.csv", format_csv([header, *nodes, *edges])))
    assert graph.checksum == prepare_graph(RANDOM_TRIPLES).checksum
    assert get_display_names(graph)["e7"] == "wug 7" and "describe a node: 25" in graph.summary()


ENTITY_COLUMN_NAMES = [HEADER[::2], ("subject", "object"), ("Source", "Target"), ("from", "to"), ("entity1", "entity2")]
ENTITY_COLUMN_NAMES += [("src_id", "dst_id"), ("node1", "node2"), ("person", "firm")]
RELATION_NAMES = ["relation", "predicate", "type", "Label", "edge_type", "rel", "kind"]
EXTRA_COLUMNS = [
    {"id": lambda n: n},
    {"edge_id": lambda n: n},
    {"": lambda n: n},
    {"weight": lambda n: n / 7},
    {"p": lambda n: 1 / (n + 2)},
    {"Type": lambda n: "Directed"},
    {"label": lambda n: 1},
    {"source": lambda n: f"db{n % 2}"},
    {"from": lambda n: 1990 + n % 9, "to": lambda n: 2000 + n % 7},
    {"start": lambda n: f"2020-01-{n % 28 + 1:02}", "end": lambda n: ""},
    {"note": lambda n: f"seen, {n % 5} times"},
    {"sentence": lambda n: f"Sentence number {n}."},
]


def make_shuffled_table(rng):
    """Format a table with random columns. Where names do not identify head and tail, the head comes first."""
    entity_columns = rng.choice(ENTITY_COLUMN_NAMES)
    columns = dict(
        zip(
            (entity_columns[0], rng.choice(RELATION_NAMES), entity_columns[1]),
            zip(*RANDOM_TRIPLES, strict=True),
            strict=True,
        )
    )
    for extra in rng.sample(EXTRA_COLUMNS, rng.choice([0, 1, 1, 2, 3])):
        if not {name.lower() for name in extra} & {name.lower() for name in columns}:
            columns |= {name: list(map(make_cell, range(len(RANDOM_TRIPLES)))) for name, make_cell in extra.items()}
    order = rng.sample(list(columns), len(columns))
    has_header = rng.random() < 0.8
    if not has_header or entity_columns[0] == "person":
        first, last = sorted(map(order.index, entity_columns))
        order[first], order[last] = entity_columns
    rows = list(zip(*(columns[name] for name in order), strict=True))
    return format_csv([order, *rows] if has_header else rows, rng.choice(",;\t|"))


def test_shuffled_columns_are_inferred_correctly_or_rejected(tmp_path):
    rng, parsed_count = random.Random(0), 0
    for _ in range(300):
        text = make_shuffled_table(rng)
        try:
            rows = read_rows(write_file(tmp_path / "g.csv", text))
        except UserError as error:
            assert "--prepare." in str(error)
        else:
            assert rows == RANDOM_TRIPLES, text[:200]
            parsed_count += 1
    assert parsed_count > 150
