import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.samples import HEADER, format_csv, get_labelled_triples, make_random_triples, prepare_graph, write_file
from wikikg_scale.data.splitting import split_at_random
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Triples, mark_first_occurrences

ID_TRIPLES = st.tuples(st.integers(0, 12), st.integers(0, 4), st.integers(0, 12))


def make_triples(rows):
    return Triples(*np.array(rows, np.int32).T)


@settings(derandomize=True, deadline=None)
@given(st.lists(ID_TRIPLES, min_size=1, max_size=40, unique=True), st.integers(0, 12), st.integers(0, 12))
def test_random_split_keeps_all_triples_and_trains_every_entity_and_relation(rows, valid, test):
    splits = split_at_random(make_triples(rows), valid, test, seed=0)
    assert sorted(row for part in splits.values() for row in zip(*part, strict=True)) == sorted(rows)
    train = splits["train"]
    assert {*train.head, *train.tail} == {entity for head, _, tail in rows for entity in (head, tail)}
    assert set(train.relation) == {relation for _, relation, _ in rows}
    assert splits["valid"].size <= valid
    assert splits["test"].size <= test


def test_random_split_is_determined_by_seed():
    rows = make_random_triples(500, 40, 3)
    assert get_labelled_triples(prepare_graph(rows, seed=1), "test") == get_labelled_triples(
        prepare_graph(rows + rows, seed=1), "test"
    )
    assert get_labelled_triples(prepare_graph(rows, seed=1), "test") != get_labelled_triples(
        prepare_graph(rows, seed=2), "test"
    )


def test_default_split_size_is_a_tenth_capped_at_5000():
    small = make_random_triples(600, 40, 3)[:500]
    assert prepare_graph(small).manifest.triple_counts == {"train": 400, "valid": 50, "test": 50}
    assert prepare_graph(small, valid_size=7, test_size=0).manifest.triple_counts == {
        "train": 493,
        "valid": 7,
        "test": 0,
    }
    large = prepare_graph(np.random.default_rng(0).integers(3000, size=(70_000, 3)))
    assert large.triples("valid").size == large.triples("test").size == 5_000


@pytest.mark.parametrize("format_time", [str, "2024-01-{:02}".format, "2024-01-01T{:02}:00:00+01:00".format])
def test_time_split_holds_out_newest_and_uses_earliest_time_of_duplicates(tmp_path, format_time):
    rows = [(f"e{day}", "r", "hub", format_time(day)) for day in (20, 3, 11, 1, 9, 2)] + [
        ("e1", "r", "hub", format_time(23))
    ]
    path = write_file(tmp_path / "g.csv", format_csv([(*HEADER, "When"), *rows]))
    graph = prepare_graph(path, time="when", valid_size=2, test_size=1)
    heads = [[row[0] for row in get_labelled_triples(graph, split)] for split in SPLITS]
    assert heads == [["e1", "e2", "e3"], ["e9", "e11"], ["e20"]]


@pytest.mark.parametrize(
    ("options", "method"), [({}, "random"), ({"time": "when"}, "time"), ({"train_on_all": True}, "none")]
)
def test_manifest_records_split_method_and_migrates_release_0_2(tmp_path, demo, options, method):
    rows = [(*row, day) for day, row in enumerate(make_random_triples(100, 10, 3))]
    graph = prepare_graph(write_file(tmp_path / "g.csv", format_csv([(*HEADER, "when"), *rows])), **options)
    assert (graph.manifest.split_method, demo.manifest.split_method) == (method, "given")
    manifest = graph.link_to(tmp_path / "old").directory / "graph.json"
    fields = json.loads(manifest.read_text())
    del fields["split_method"]
    manifest.unlink()
    manifest.with_name("checksums.json").unlink()
    manifest.write_text(json.dumps(fields))
    assert prepare_graph(tmp_path / "old").manifest.split_method == method


def test_ambiguous_date_is_rejected_with_line_number(tmp_path):
    path = write_file(tmp_path / "g.csv", "a,r,b,2024-01-02\nb,r,c,2024-01-03\nc,r,d,01/02/2024\n")
    with pytest.raises(UserError, match="line 3: the time '01/02/2024'"):
        prepare_graph(path, time=4)


def test_predefined_splits_are_kept_and_overlap_is_reported():
    train = [("a", "r", "b"), ("b", "s", "c"), ("a", "r", "b")]
    test = [("new", "q", "a"), ("a", "r", "b"), ("b", "r", "a"), ("c", "r", "b"), ("a", "r", "b")]
    graph = prepare_graph({"train": train, "test": test})
    assert get_labelled_triples(graph, "test") == test
    assert graph.triples("valid").size == 0
    assert graph.manifest.diagnostics == [
        "duplicate triples dropped: 1",
        "entities in no training triple: 1",
        "test triples also in training: 2",
        "test triples whose reverse is in training: 1",
        "test triples whose reverse is in training under any relation: 2",
        "test triples with an entity unseen in training: 1",
        "test triples with a relation unseen in training: 1",
        "test triples that repeat an earlier one (kept): 1",
    ]
    merged = prepare_graph({"train": train, "test": test}, train_on_all=True)
    assert sorted(get_labelled_triples(merged, "train")) == sorted({*train, *test})
    assert merged.triples("test").size == 0


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("demo", {"valid_size": 5}, "its own splits"),
        ([("a", "r", "b")], {"test_size": 1}, "leave none"),
        ("demo", {"train_on_all": True, "time": "t"}, "creates no validation or test split"),
        ("demo", {"encoding": "zip"}, "not a text encoding"),
        ("demo", {"columns": "a,b,a"}, "three different columns"),
        ("demo", {"seed": -1}, "prepare.seed"),
    ],
)
def test_invalid_settings_are_rejected(source, options, message):
    with pytest.raises(UserError, match=message):
        prepare_graph(source, **options)


def test_first_occurrences_handles_ids_that_overflow_64_bit_keys():
    max_id = 2**31 - 1
    rows = [(0, 0, 0), (4, 0, 0), (max_id, max_id, max_id), (4, 0, 0)]  # With naive packing, the first two collide.
    assert mark_first_occurrences(make_triples(rows)).tolist() == [True, True, True, False]
