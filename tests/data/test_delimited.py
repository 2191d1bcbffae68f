import csv

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.data.samples import (
    HEADER,
    RANDOM_TRIPLES,
    ROWS,
    format_csv,
    make_random_triples,
    prepare_graph,
    read_rows,
    write_file,
)
from wikikg_scale.data.formats import text
from wikikg_scale.errors import UserError

ROWS_WITH_HEADER = [HEADER, *ROWS]
UNQUOTED_TSV = "".join("\t".join(row) + "\n" for row in ROWS)
FILE_VARIANTS = {
    "no header": format_csv(ROWS),
    "tabs": format_csv(ROWS_WITH_HEADER, "\t"),
    "tabs with no quoting": UNQUOTED_TSV,
    "semicolons": format_csv(ROWS, ";"),
    "vertical bars": format_csv(ROWS, "|"),
    "crlf": format_csv(ROWS_WITH_HEADER, line_ending="\r\n"),
    "cr": format_csv(ROWS_WITH_HEADER, line_ending="\r"),
    "no final newline": format_csv(ROWS).rstrip(),
    "bom": "\ufeff" + format_csv(ROWS),
    "bom and all quoted": "\ufeff" + format_csv(ROWS_WITH_HEADER, quoting=csv.QUOTE_ALL),
    "tabs all quoted": format_csv(ROWS, "\t", quoting=csv.QUOTE_ALL),
    "empty rows": "\n,,\n" + format_csv(ROWS[:3]) + "\n  \n,,\n,\n" + format_csv(ROWS[3:]) + "\n\n",
    "quoted empty rows": '""\n' + format_csv([*ROWS, [""], ["", "", ""]], quoting=csv.QUOTE_ALL),
    "spaces and a quoted cell": format_csv(ROWS_WITH_HEADER).replace(",in,", ", in, ").replace(",near,", ", near, "),
    "title": "My graph\nExported today,,\n\n" + format_csv(ROWS_WITH_HEADER),
    "comment": "# a graph\n" + UNQUOTED_TSV,
    "separator line": "sep=;\n" + format_csv(ROWS, ";"),
    "capitals": format_csv([(" SUBJECT", "Predicate", "Object "), *ROWS]),
    "reordered": format_csv([(t, h, r) for h, r, t in [("source", "type", "target"), *ROWS]]),
    "extra columns": format_csv([("source", *HEADER, "note"), *(("web", *row, "") for row in ROWS)]),
    "trailing delimiter": format_csv([(*row, "") for row in ROWS]),
    "two files concatenated": format_csv(ROWS_WITH_HEADER[:4]) + "\ufeff" + format_csv([HEADER, *ROWS_WITH_HEADER[4:]]),
    "excel's unicode text": format_csv(ROWS_WITH_HEADER, "\t", "\r\n").encode("utf-16"),
    "big-endian mark": ("\ufeff" + format_csv(ROWS)).encode("utf-16-be"),
    "spaces before quotes": format_csv(ROWS_WITH_HEADER, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "pandas default header": format_csv([("", 0, 1, 2), *((n, *row) for n, row in enumerate(ROWS))]),
    "space after delimiter": UNQUOTED_TSV.replace("\t", "\t "),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_common_file_variants_yield_same_graph(tmp_path, variant):
    path = write_file(tmp_path / "graph.txt", FILE_VARIANTS[variant])
    assert read_rows(path) == ROWS
    assert prepare_graph(path).checksum == prepare_graph(ROWS).checksum


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (format_csv(ROWS).encode("cp1252"), {"encoding": "cp1252"}),
        (("\ufeff" + format_csv(ROWS)).encode(), {"encoding": "cp1252"}),
        ("Title\n" + format_csv([(t, "x", r, h) for h, r, t in [("A", "B", "C"), *ROWS]]), {"columns": "a,b,c"}),
        (format_csv([("1", t, r, h) for h, r, t in ROWS]), {"columns": "4,3,2"}),
        (format_csv([("Kopf", "Kante", "Ziel"), *ROWS]), {"header": True}),
        ("one,two,three\n" + format_csv(ROWS_WITH_HEADER), {"skip_lines": 1}),
        (format_csv(ROWS, "^"), {"delimiter": "^"}),
    ],
)
def test_reader_settings_override_detection(tmp_path, content, options):
    assert read_rows(write_file(tmp_path / "graph.csv", content), **options) == ROWS


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(
    "labels", [['"', "b"], ['"open', "b"], ['"open', 'close"'], ['"Blue" Lake', "b"], ["it's", "#1"]]
)
def test_unpaired_quote_stays_in_label_and_merges_no_rows(tmp_path, delimiter, labels):
    rows = [("a", "r", "b"), *((label, "r", "a") for label in labels), ("c", "r", "a")]
    assert read_rows(write_file(tmp_path / "g", "\n".join(map(delimiter.join, rows)))) == rows


def test_occasional_redundant_quotes_in_tsv_are_part_of_label(tmp_path):
    rows = [("a", "r", "Heroes"), ("b", "r", '"Heroes"'), ("c", "r", "a")]
    assert read_rows(write_file(tmp_path / "g.tsv", "\n".join(map("\t".join, rows)))) == rows


@pytest.mark.parametrize(
    "first_row",
    [("head", "part of", "body"), ("x", "y", "z"), ("#tag", "r", "b"), ("# 1", "in", "b"), ("e2", "in", "e1")],
)
def test_first_triple_is_not_mistaken_for_header(tmp_path, first_row):
    assert read_rows(write_file(tmp_path / "g.csv", format_csv([first_row, *ROWS]))) == [first_row, *ROWS]


def test_first_row_with_unseen_labels_is_reported(tmp_path):
    path = write_file(tmp_path / "g.csv", format_csv([("Kopf", "Kante", "Ziel"), *ROWS]))
    assert "--prepare.header true" in prepare_graph(path).summary()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,r,b\n\nc,r\nd,r,e\n", "line 3: a short row"),
        ("a\tr\nc\tr\td\ne\tr\tf\n", "line 1: a short row"),
        ("a,r,b\nc,r,d\nParis, Texas,r,e\n", "line 3: a long row"),
        ('a,r,b\n"c,d",e\nf,r,g\n', "line 2: a short row"),
        ('Title\n\nhead,relation,tail\n"a\nb",r,c\n,,\nd,,e\n', "line 7: the relation cell is empty"),
        ("a,r,b\r\nc,r, \r\nd,r,e\r\n", "line 2: the tail cell is empty"),
        ("Report,,\na,r,b\nc,r,d\n", "line 1: .*skip_lines"),
        ("", "is empty"),
        ("head,relation,tail\n", "is empty"),
        ("a,r,b\nZürich,r,c\n".encode("cp1252"), "line 2: not utf-8 text.*--prepare.encoding"),
        ("a,r,b\nc,r,\0\n", "line 2: a NUL byte"),
        ('a,r,b\n"Weird Al,r,c\nd,r,e\nf,r,g\ndisk 5",r,"x, y"\n', "line 2: a quote is not closed"),
        ("a,,b\nc,,d\n", "the relation column is empty"),
        ("a\nb\n", "needs a head and a tail"),
        ('"a","r","b"\n"c","r","d\n"e","r","f"\n', "line 2: a quote is not closed"),
        ("1,a,r,b\n2,c,r,d\n", "cannot infer.*--prepare.columns"),
        ("source,type,target\na,type,b\n", "line 1: .*may be a header"),
        ("a,r,b\nsource,relation,target\n", "line 2 looks like a header"),
        ("head,relation,tail,tail\na,r,b,c\n", "several columns called 'tail'"),
        ("a,b;r;c,d\ne,f;r;g,h\n", "--prepare.delimiter"),
        ("a,r,b\nb ,r,c\n", "'b ' differs from 'b' only by whitespace"),
    ],
)
def test_parse_error_names_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=f"bad.csv.*{message}"):
        prepare_graph(write_file(tmp_path / "bad.csv", content))


def test_parse_error_after_first_chunk_names_line(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 1000)
    valid_lines = b"some-long-label\tr\tanother-long-label\r\n" * 1500
    for invalid_line, cause in [(b"\xff\tr\tb\n", "not utf-8"), (b"a\tb\n", "a short row")]:
        with pytest.raises(UserError, match=f"line 1501: {cause}"):
            read_rows(write_file(tmp_path / "g.tsv", valid_lines + invalid_line + valid_lines))


def test_multi_line_cells_survive_chunk_boundaries(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 50)
    rows = [*make_random_triples(30, 9, 2)[:20], *((f"a\r\nlong\n\n{'label ' * n}", "r0", "e1") for n in range(30))]
    assert read_rows(write_file(tmp_path / "g.csv", format_csv(rows, line_ending="\r\n"))) == rows
    with pytest.raises(UserError, match="line 141: the tail cell is empty"):
        read_rows(write_file(tmp_path / "g.csv", format_csv([*rows, ("a", "r0", "")], line_ending="\r\n")))


def test_late_unpaired_quote_disables_quoting_for_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 50)
    rows = [("a", "r0", "b"), ('"5""', "r0", "b"), *make_random_triples(40, 9, 2), ('"open', "r0", "b")]
    assert read_rows(write_file(tmp_path / "g.tsv", "\n".join(map("\t".join, rows)))) == rows


def test_skipped_rows_are_reported(tmp_path):
    summary = prepare_graph(write_file(tmp_path / "g.csv", "My graph\n" + format_csv(ROWS_WITH_HEADER) * 3)).summary()
    assert "skipped 'My graph'" in summary and "repeated header rows: 2" in summary


def test_trim_setting_controls_merging_of_padded_labels(tmp_path):
    path = write_file(tmp_path / "g.csv", "a,r,b\nb ,r,c\n")
    assert prepare_graph(path, trim=True).num_entities == 3
    assert prepare_graph(path, trim=False).num_entities == 4


# A byte-order mark after a line break is stripped as the start of a concatenated file, so it is excluded.
CHARACTERS = st.sampled_from("\"',;|\t\r\n #\\0") | st.characters(codec="utf-8", exclude_characters="\0\ufeff")
LABELS = st.sampled_from(["nan", "NA", "null", "007", "1e3", "=1+1"]) | st.text(CHARACTERS, min_size=1, max_size=6)
LABELS = LABELS.filter(str.strip)


@seed(0)
@settings(database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(LABELS, LABELS, LABELS), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_arbitrary_labels_round_trip(tmp_path, rows, delimiter, quoting):
    path = write_file(tmp_path / "g.csv", format_csv([HEADER, *rows], delimiter, "\r\n", quoting=quoting))
    assert read_rows(path, trim=False) == rows


def test_tabs_inside_quoted_labels_do_not_select_tab_delimiter(tmp_path):
    rows = [("a\t1", "r", "b\t2"), ("b\t2", "r", "c\t3")]
    assert read_rows(write_file(tmp_path / "g.csv", '"a\t1",r,"b\t2"\n"b\t2",r,"c\t3"\n')) == rows


def test_unquoted_tabs_in_labels_do_not_override_csv_header(tmp_path):
    rows = [("a", "r", "b\t1"), ("c", "r", "d\t2")]
    assert read_rows(write_file(tmp_path / "g.csv", format_csv([HEADER, *rows]))) == rows


def test_comma_separated_title_does_not_override_tab_delimiter(tmp_path):
    assert read_rows(write_file(tmp_path / "g.tsv", "# head, relation, tail\n" + UNQUOTED_TSV)) == ROWS


@pytest.mark.parametrize("header", ["", "head\trelation\ttail\n"])
@pytest.mark.parametrize("terminator", [" .", ".", " ;", ",", " . \r"])
def test_line_terminator_is_not_part_of_tail(tmp_path, header, terminator):
    content = header + "".join("\t".join(row) + terminator + "\n" for row in RANDOM_TRIPLES)
    assert read_rows(write_file(tmp_path / "g.txt", content)) == RANDOM_TRIPLES


@pytest.mark.parametrize("delimiter", "\t ")
def test_line_terminator_is_not_a_column(tmp_path, delimiter):
    content = format_csv([(*row, ".") for row in RANDOM_TRIPLES], delimiter)
    assert read_rows(write_file(tmp_path / "g.txt", content)) == RANDOM_TRIPLES


def test_period_that_belongs_to_every_tail_is_kept(tmp_path):
    rows = [(head, relation, f"{tail} Inc.") for head, relation, tail in RANDOM_TRIPLES]
    assert read_rows(write_file(tmp_path / "g.csv", format_csv(rows))) == rows
