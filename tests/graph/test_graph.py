import os
import shutil

import numpy as np
import pyarrow as pa
import pytest

from tests.data.samples import get_labelled_triples, make_random_triples, prepare_graph
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.storage.arrow import map_batch, map_columns, read_rows, write_columns


@pytest.mark.parametrize("rows", [0, 5])
def test_columns_round_trip_as_read_only_arrays(tmp_path, rows):
    columns = {"id": np.arange(2 * rows)[::2], "vector": np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)}
    write_columns(tmp_path / "a.arrow", columns, {"step": "7"})
    for name, array in map_columns(tmp_path / "a.arrow").items():
        np.testing.assert_array_equal(array, columns[name], strict=True)
        assert not array.flags.writeable
    assert map_batch(tmp_path / "a.arrow").schema.metadata == {b"step": b"7"}


def test_map_columns_is_zero_copy(tmp_path):
    write_columns(tmp_path / "a.arrow", {"vector": np.ones((10_000, 8))})
    allocated_bytes = pa.total_allocated_bytes()
    mapped = map_columns(tmp_path / "a.arrow")["vector"]
    assert pa.total_allocated_bytes() <= allocated_bytes
    assert not mapped.flags.owndata
    assert mapped.sum() == 80_000


def test_read_rows_accepts_any_row_order(tmp_path):
    array = np.arange(60, dtype=np.int32).reshape(20, 3)
    write_columns(tmp_path / "a.arrow", {"other": np.zeros(20), "target": array})
    for rows in ([3, 4, 5, 19, 0, 0, 1], []):
        np.testing.assert_array_equal(read_rows(tmp_path / "a.arrow", "target", np.array(rows)), array[rows])
    with pytest.raises(IndexError):
        read_rows(tmp_path / "a.arrow", "target", np.array([20]))


def test_truncated_file_error_names_the_path(tmp_path):
    write_columns(tmp_path / "a.arrow", {"id": np.arange(100)})
    os.truncate(tmp_path / "a.arrow", 500)
    with pytest.raises(UserError, match=r"a\.arrow is missing or corrupt"):
        map_columns(tmp_path / "a.arrow")


def test_train_split_is_stably_sorted_and_degrees_count_heads_and_tails():
    rows = make_random_triples(200, 30, 4)
    graph = prepare_graph(rows, train_on_all=True)
    relations = graph.relation_labels.to_pylist()
    assert get_labelled_triples(graph, "train") == sorted(rows, key=lambda row: relations.index(row[1]))
    endpoints = [entity for head, _, tail in rows for entity in (head, tail)]
    assert graph.degree.tolist() == [endpoints.count(label) for label in graph.entity_labels.to_pylist()]


def test_linked_copy_survives_cache_deletion_and_a_move(tmp_path, cache):
    graph = prepare_graph(make_random_triples(200, 30, 4))
    expected = get_labelled_triples(graph, "test")
    copy = graph.link_to(tmp_path / "run" / "graph")
    assert (copy.directory / "train.arrow").samefile(graph.directory / "train.arrow")
    shutil.rmtree(cache)
    (tmp_path / "run").rename(tmp_path / "moved")
    assert get_labelled_triples(Graph.open(tmp_path / "moved" / "graph"), "test") == expected


def test_derived_arrays_are_built_once_outside_the_graph_directory(tmp_path):
    graph = prepare_graph(make_random_triples(50, 10, 2))
    copy = graph.link_to(tmp_path / "copy")
    files = sorted(graph.directory.iterdir())
    graph.load_derived_arrays("example", lambda: {"long": np.arange(5), "wide": np.ones((2, 3))})
    cached = copy.load_derived_arrays("example", lambda: pytest.fail("built twice"))
    assert {name: array.shape for name, array in cached.items()} == {"long": (5,), "wide": (2, 3)}
    assert sorted(graph.directory.iterdir()) == files
