import os
import zipfile

import numpy as np
import pytest
import torch

from tests.data.ogb_zip import build_split_arrays, write_ogb_zip
from tests.data.samples import get_labelled_triples, make_random_triples, prepare_graph
from wikikg_scale.errors import UserError
from wikikg_scale.graph.negatives import load_evaluation_negatives
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Side


@pytest.fixture
def graph():
    return prepare_graph(make_random_triples(300, 200, 3))


@pytest.fixture
def ogb_directory(graph, tmp_path):
    with zipfile.ZipFile(write_ogb_zip(graph, tmp_path / "wikikg-v2.zip")) as archive:
        archive.extractall(tmp_path / "dataset")
    return (tmp_path / "dataset" / "wikikg-v2").rename(tmp_path / "dataset" / "ogbl_wikikg2")


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("use_zip_format", [True, False])
def test_ids_labels_and_negatives_are_preserved_for_each_torch_format(graph, tmp_path, protocol, use_zip_format):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": use_zip_format}
    imported = prepare_graph(write_ogb_zip(graph, tmp_path / "g.zip", zipfile.ZIP_DEFLATED, **options))
    assert imported.negatives_origin == "ogb"
    assert imported.entity_labels == graph.entity_labels
    assert [get_labelled_triples(imported, split) for split in SPLITS] == [
        get_labelled_triples(graph, split) for split in SPLITS
    ]
    rows = np.arange(graph.triples("test").size)
    for side in Side:
        expected = load_evaluation_negatives(graph, "test", side, rows)
        np.testing.assert_array_equal(imported.read_fixed_negatives("test", side, rows), expected)


def test_directory_its_parent_and_zip_yield_same_graph(ogb_directory, tmp_path):
    sources = (ogb_directory, ogb_directory.parent, tmp_path / "wikikg-v2.zip")
    assert len({prepare_graph(source).checksum for source in sources}) == 1


def test_numpy_1_pickle_is_read(graph, ogb_directory):
    path = ogb_directory / "split/time/train.pt"
    torch.save(build_split_arrays(graph, "train"), path, _use_new_zipfile_serialization=False)
    assert b"numpy._core" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert get_labelled_triples(prepare_graph(ogb_directory), "train") == get_labelled_triples(graph, "train")


def test_pickle_cannot_execute_code(ogb_directory, tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"head": MkdirPayload()}, ogb_directory / "split/time/test.pt")
    with pytest.raises(UserError, match=r"test\.pt.*only NumPy arrays"):
        prepare_graph(ogb_directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("key", "corrupt", "message"),
    [
        ("tail_neg", lambda array: array + 1_000, "only .* have a label"),
        ("head", lambda array: array + 2**32, "at least 2\\^31"),
        ("head", lambda array: -array - 1, "negative"),
        ("head_neg", lambda array: array[:, :10], "has shape"),
        ("tail", lambda array: array.astype(object), "not of integers"),
    ],
)
def test_invalid_array_is_rejected(graph, ogb_directory, key, corrupt, message):
    arrays = build_split_arrays(graph, "valid")
    torch.save({**arrays, key: corrupt(arrays[key])}, ogb_directory / "split/time/valid.pt")
    with pytest.raises(UserError, match=rf"valid\.pt.*{message}"):
        prepare_graph(ogb_directory)


def test_missing_file_and_truncated_zip_are_reported(ogb_directory, tmp_path):
    (ogb_directory / "mapping/reltype2relid.csv.gz").unlink()
    with pytest.raises(UserError, match="has no mapping/reltype2relid"):
        prepare_graph(ogb_directory)
    os.truncate(tmp_path / "wikikg-v2.zip", 10_000)
    with pytest.raises(UserError, match="corrupt or truncated"):
        prepare_graph(tmp_path / "wikikg-v2.zip")
