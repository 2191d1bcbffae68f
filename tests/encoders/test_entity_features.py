"""Entity features: loading them into a prepared graph, and encoding them into embeddings."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import wikikg_scale
from tests.using import run_command
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.errors import CorruptFileError, UserError
from wikikg_scale.graph.prepared import Graph

pytestmark = pytest.mark.usefixtures("isolated_cache")
COLOUR_COUNT, THING_COUNT, TRAIN_COUNT = 6, 72, 60
TRIPLES = [(f"thing {i}", "is", f"colour {i % COLOUR_COUNT}") for i in range(THING_COUNT)]
SPLITS = {"train": TRIPLES[:TRAIN_COUNT], "valid": TRIPLES[TRAIN_COUNT:-6], "test": TRIPLES[-6:]}
"""The validation and test heads occur in no training triple, so only their features determine their colour."""
SETTINGS = {
    "model": {"encoder": "attention", "width": 16},
    "attention": {"reserved": 0.08, "hide": 1.0, "matrix_gain": 0.5},
    "sampling": {"batch": 12, "group": 12, "negatives": 32},
    "optimiser": {"rate": 0.03},
    "train": {"steps": 200, "validations": 1},
    "runtime": {"device": "cpu"},
}


def write_features(path, labels, vectors):
    pq.write_table(pa.table({"label": labels, "vector": [list(x) for x in vectors]}), path)
    return str(path)


def make_colour_features(thing_indices):
    return 1000 * np.eye(COLOUR_COUNT)[np.asarray(thing_indices) % COLOUR_COUNT]


@pytest.fixture(scope="module")
def model(isolated_cache, tmp_path_factory):
    directory = tmp_path_factory.mktemp("features")
    path = write_features(
        directory / "features.parquet", [head for head, _, _ in TRIPLES], make_colour_features(range(THING_COUNT))
    )
    trained = wikikg_scale.train(SPLITS, out=directory / "run", prepare={"features": path}, **SETTINGS)
    (directory / "features.parquet").unlink()
    return trained


def predict_colour(model, thing):
    return model.predict(head=thing, relation="is", k=1, keep_known=True)["tail"][0].as_py()


def test_entity_without_edges_is_predicted_from_features(model):
    loaded = wikikg_scale.load(model.path)
    assert loaded.config.attention.similar_by == "edges"
    assert [predict_colour(loaded, head) for head, _, _ in SPLITS["test"]] == [tail for _, _, tail in SPLITS["test"]]


def test_new_entity_needs_only_features_and_trained_embeddings_are_unchanged(model, tmp_path):
    path = write_features(tmp_path / "new.parquet", ["ruby", "thing 0"], make_colour_features([4, 1]))
    extended = model.with_new_entities(prepare={"features": path})
    assert predict_colour(extended, "ruby") == "colour 4"
    np.testing.assert_allclose(extended.embed("thing 0"), model.embed("thing 0"), atol=1e-5)
    outcome = run_command(
        "predict", model.path, "--prepare.features", path, "--head", "ruby", "--relation", "is", "-k", 1
    )
    assert "colour 4" in outcome.out
    with pytest.raises(UserError, match="dimension 2, but the run's features have 6"):
        model.with_new_entities(
            prepare={"features": write_features(tmp_path / "narrow.parquet", ["ruby"], [[1.0, 2.0]])}
        )


def test_update_keeps_existing_features_and_adds_new_ones(model, tmp_path):
    prepare_settings = {
        "features": write_features(tmp_path / "new.parquet", ["ruby", "thing 0"], make_colour_features([4, 1]))
    }
    graph = model.update(
        [("ruby", "is", "colour 4")], tmp_path / "new", prepare=prepare_settings, train={"steps": 2}
    ).graph
    features_by_label = dict(
        zip(graph.entity_labels.take(graph.features.entity_ids).to_pylist(), graph.features.vectors, strict=True)
    )
    assert len(graph.features.entity_ids) == THING_COUNT + 1
    np.testing.assert_array_equal(
        [features_by_label[x] for x in ("ruby", "thing 0", "thing 2")], make_colour_features([4, 1, 2])
    )


def test_unknown_labels_are_reported_and_features_change_graph_checksum(tmp_path):
    graphs = []
    for value in (1.0, 2.0):
        table = pa.table({"entity": ["unknown", "thing 3"], "x": [[0.0], [value]]})
        pa.feather.write_feather(table, tmp_path / "features.arrow")
        graphs.append(prepare(SPLITS, PrepareConfig(features=str(tmp_path / "features.arrow"))))
    assert "in no triple: 1, such as 'unknown'" in graphs[0].summary()
    assert len({graph.checksum for graph in (*graphs, prepare(SPLITS))}) == 3


@pytest.mark.parametrize(
    ("labels", "vectors", "message"),
    [
        (["thing 1", "thing 2"], [[1.0, 2.0], [3.0]], "'thing 2' differs in dimension"),
        (["thing 1", "thing 2"], [[1.0], [np.inf]], "'thing 2' has a value that is missing or not finite"),
        (["thing 1", "thing 1"], [[1.0], [2.0]], "several vectors for 'thing 1'"),
        (["Q1"], [[1.0]], "none of this graph's entities. Its first label is 'Q1'"),
    ],
)
def test_invalid_features_file_is_rejected_with_offending_label(tmp_path, labels, vectors, message):
    with pytest.raises(UserError, match=message):
        prepare(SPLITS, PrepareConfig(features=write_features(tmp_path / "features.parquet", labels, vectors)))


def test_table_encoder_rejects_features(model, tmp_path):
    with pytest.raises(UserError, match="does not read entity features"):
        wikikg_scale.train(model.graph.directory, out=tmp_path / "run")


def test_corrupt_features_file_fails_checksum(model, tmp_path):
    file = shutil.copytree(model.graph.directory, tmp_path / "graph") / "features.arrow"
    file.write_bytes(file.read_bytes().replace(np.float32(1000).tobytes(), bytes(4), 1))
    with pytest.raises(CorruptFileError, match=r"features\.arrow"):
        Graph.open(file.parent).verify()
