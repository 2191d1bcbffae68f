"""Follow the options that each error message advises, and check the resulting graph."""

import json
import re

import pytest

from tests.data.samples import HEADER, RANDOM_TRIPLES, format_csv, get_all_triples, write_file
from wikikg_scale.cli.options import CommandParser
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.errors import UserError

TRIPLES = RANDOM_TRIPLES
EDGES = sorted({(head, "edge", tail) for head, _, tail in TRIPLES})
TYPED_HEADER = "head_type,head_id,relation,tail_type,tail_id"
ADVISED_OPTION = re.compile(
    r"(--prepare\.\w+)(?: |, such as )(true|false|none|cp1252|\d+\b(?!,)|\w+(?:,\w+)+)(?: or (false))?"
)


def format_table(header, make_row, rows=TRIPLES):
    return (header and header + "\n") + format_csv([make_row(index, *row) for index, row in enumerate(rows)])


def split_table(make_row):
    return {
        "train.csv": format_table("", make_row, TRIPLES[:100]),
        "test.csv": format_table("", make_row, TRIPLES[100:]),
    }


def partition_table(header):
    return {
        f"relation={relation}/part-0.csv": header + format_csv([(h, t) for h, r, t in TRIPLES if r == relation])
        for relation in ("r0", "r1", "r2", "r3")
    }


# Each case has a source, as one file's content or as {name: content}, and the triples that its author means.
CASES = {
    "relation last": (format_table("", lambda n, h, r, t: (h, t, r)), TRIPLES),
    "relation first": (format_table("", lambda n, h, r, t: (r, h, t)), TRIPLES),
    "misleading header": (format_table("head,relation,tail", lambda n, h, r, t: (h, t, r)), TRIPLES),
    "two relation columns": (format_table("source,target,type,label", lambda n, h, r, t: (h, t, n % 3, r)), TRIPLES),
    "unknown relation name": (format_table("source,target,kind", lambda n, h, r, t: (h, t, r)), TRIPLES),
    "unknown entity names": (format_table("drug,disease,relation", lambda n, h, r, t: (h, t, r)), TRIPLES),
    "validity interval": (format_table("person,relation,firm,from,to", lambda n, *row: (*row, 1990, 2001)), TRIPLES),
    "row number": (format_table("", lambda n, *row: (n, *row)), TRIPLES),
    "leading weight": (format_table("", lambda n, *row: (n % 5 / 7, *row)), TRIPLES),
    "quadruples": (split_table(lambda n, *row: (*row, n // 10 * 24, 0)), TRIPLES),
    "truth column": (format_table("", lambda n, *row: (*row, n % 2)), TRIPLES[1::2]),
    "truth column in every split": (split_table(lambda n, *row: (*row, n % 2 or -1)), TRIPLES[1::2]),
    "boolean attribute": (format_table("", lambda n, *row: (*row, n % 2)), TRIPLES),
    "weighted edges": (
        format_table("", lambda n, h, r, t: (f"u{h}", t, n / 7)),
        [(f"u{h}", r, t) for h, r, t in EDGES],
    ),
    "timed edges": (format_table("", lambda n, h, r, t: (h, t, 1_600_000_000 + n)), EDGES),
    "empty middle column": (format_table("", lambda n, h, r, t: (h, "", t)), EDGES),
    "headerless partitions": (partition_table(""), TRIPLES),
    "partitions with unknown names": (partition_table("drug,disease\n"), TRIPLES),
    "title like data": ("one,two,three\n" + format_csv([HEADER, *TRIPLES]), TRIPLES),
    "title in a JSON array": (json.dumps([("one", "two", "three"), HEADER, *TRIPLES], indent=1), TRIPLES),
    "triple like a header": (format_csv([TRIPLES[0], HEADER, *TRIPLES[1:]]), [*TRIPLES, HEADER]),
    "header like a triple": ("source,type,target\na,type,b\n", [("a", "type", "b")]),
    "first triple like a header": (
        "source,type,target\na,type,b\n",
        [("source", "type", "target"), ("a", "type", "b")],
    ),
    "encoding": ("a,r,b\nZürich,r,c\n".encode("cp1252"), [("a", "r", "b"), ("Zürich", "r", "c")]),
    "unclosed quote": ('"a","r","b"\n"c","r","d\n', [('"a"', '"r"', '"b"'), ('"c"', '"r"', '"d')]),
    "inconsistent quotes": ({"train.csv": '"a,r,b\n', "test.csv": '"b",r,c\n'}, [('"a', "r", "b"), ('"b"', "r", "c")]),
    "stray space": ("a,r,b\nb ,r,c\n", [("a", "r", "b"), ("b", "r", "c")]),
    "significant space": ("a,r,b\nb ,r,c\n", [("a", "r", "b"), ("b ", "r", "c")]),
    "typed labels": (
        format_table(TYPED_HEADER, lambda n, h, r, t: ("drug", h, r, "gene", t)),
        [(f"drug/{h}", r, f"gene/{t}") for h, r, t in TRIPLES],
    ),
    "types in one split": (
        {"train.csv": f"{TYPED_HEADER}\nx,a,r,y,b\n", "test.csv": "head,relation,tail\nb,r,a\n"},
        [("a", "r", "b"), ("b", "r", "a")],
    ),
    "header in one split": (
        {"train.csv": "head,tail,relation\na,b,r\n", "test.csv": "b,c,r\n"},
        [("a", "r", "b"), ("b", "r", "c")],
    ),
    "differently named edge lists": (
        {"x.csv": "id,to,from\n1,b,a\n", "y.csv": "id,to,from\n2,c,b\n"},
        [("a", "edge", "b"), ("b", "edge", "c")],
    ),
}


def parse_config(arguments):
    parser = CommandParser("prepare")
    parser.add_class_arguments(PrepareConfig, "prepare", instantiate=False)
    return PrepareConfig(**parser.parse_args(arguments).prepare.as_dict())


def list_advised_arguments(message):
    """Return each combination of the options in `message`, as a command line."""
    values = {}
    for option, *choices in ADVISED_OPTION.findall(message):
        values.setdefault(option, []).extend(f"{option}={choice}" for choice in choices if choice)
    if len(values) == 2 and "--prepare.truth" in values:  # This option is advised in addition to the columns.
        return [[columns, truth] for columns in values["--prepare.columns"] for truth in values["--prepare.truth"]]
    return [[argument] for arguments in values.values() for argument in arguments]


@pytest.mark.parametrize("case", CASES)
def test_advised_options_yield_intended_graph(tmp_path, case):
    files, expected = CASES[case]
    for name, content in (files if isinstance(files, dict) else {"g.txt": files}).items():
        write_file(tmp_path / name, content)
    with pytest.raises(UserError) as error:
        prepare(tmp_path)
    graphs = [prepare(tmp_path, parse_config(arguments)) for arguments in list_advised_arguments(str(error.value))]
    assert sorted(expected) in map(get_all_triples, graphs), str(error.value)


def test_columns_setting_does_not_turn_false_rows_into_triples(tmp_path):
    path = write_file(tmp_path / "g.csv", CASES["truth column"][0])
    with pytest.raises(UserError) as error:
        prepare(path, parse_config(["--prepare.columns=1,2,3"]))
    configs = [parse_config(["--prepare.columns=1,2,3", *rest]) for rest in list_advised_arguments(str(error.value))]
    assert [get_all_triples(prepare(path, config)) for config in configs] == [sorted(TRIPLES[1::2]), sorted(TRIPLES)]


@pytest.mark.parametrize(
    ("content", "option", "value"),
    [
        (format_csv(TRIPLES, "^"), "--prepare.delimiter", "^"),
        ("My graph\n" + format_csv(TRIPLES), "--prepare.skip_lines", "1"),
        ("My graph,,\n" + format_csv(TRIPLES), "--prepare.skip_lines", "1"),
        (format_table("head,relation,tail,tail", lambda n, *row: (*row, n)), "--prepare.columns", "1,2,3"),
    ],
)
def test_advised_option_works_with_value_that_user_knows(tmp_path, content, option, value):
    path = write_file(tmp_path / "g.txt", content)
    with pytest.raises(UserError, match=option):
        prepare(path)
    assert get_all_triples(prepare(path, parse_config([option, value]))) == sorted(TRIPLES)
