import csv
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import wikikg_scale
from tests.using import EDGE_CASE_LABELS, get_labelled_triples, make_cycle_triples, read_exported_columns, train_briefly
from wikikg_scale import UserError
from wikikg_scale.checkpoint.mapped import stream_blocks
from wikikg_scale.tables import vectors


@pytest.fixture(scope="module")
def sharded_model(small_graph, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vectors, "BLOCK_BYTES", 20 * 8 * 4)
        return train_briefly(small_graph, tmp_path_factory.mktemp("run"))


def compute_hamilton_product(x, y):
    (a, b, c, d), (p, q, r, s) = np.split(x, 4, -1), np.split(y, 4, -1)
    blocks = [a * p - b * q - c * r - d * s, a * q + b * p + c * s - d * r]
    return np.concatenate([*blocks, a * r - b * s + c * p + d * q, a * s + b * r - c * q + d * p], -1)


def compute_transerr_scores(directory, triples, prefix=""):
    """Evaluate Equation 5 of the TransERR paper on an export."""
    entities, relations = read_exported_columns(directory, "entities"), read_exported_columns(directory, "relations")
    head, tail = (entities["embedding"][[entities["label"].index(x[column]) for x in triples]] for column in (0, 2))
    rows = [relations["label"].index(x[1]) for x in triples]
    head_rotation, translation, tail_rotation = (
        relations[prefix + x][rows] for x in ("head_rotation", "translation", "tail_rotation")
    )
    # With rotations of modulus 1, the paper's normalisation changes nothing.
    np.testing.assert_allclose(
        np.linalg.norm(np.split(np.vstack([head_rotation, tail_rotation]), 4, -1), axis=0), 1, rtol=1e-5
    )
    return -np.abs(
        compute_hamilton_product(head, head_rotation) + translation - compute_hamilton_product(tail, tail_rotation)
    ).sum(1)


@pytest.mark.parametrize("encoder", ["table", "attention"])
def test_transerr_formula_on_exported_files_matches_model_scores(small_graph, tmp_path, encoder):
    model = train_briefly(small_graph, tmp_path / "run", **{"model.encoder": encoder})
    triples, directory = get_labelled_triples(small_graph, "train"), model.export(tmp_path / "out")
    scores = pa.concat_tables(model.score_each(triples))["score"]
    np.testing.assert_allclose(compute_transerr_scores(directory, triples), scores, rtol=1e-5)


def test_exported_inverse_parts_match_head_prediction_scores(small_graph, tmp_path):
    model = train_briefly(small_graph, tmp_path / "run", **{"model.inverse": True})
    predictions = model.predict(tail="e1", relation="r2")
    inverse_triples = [("e1", "r2", head) for head in predictions["head"].to_pylist()]
    np.testing.assert_allclose(
        compute_transerr_scores(model.export(tmp_path / "out"), inverse_triples, "inverse_"), predictions["score"], 1e-5
    )


def test_every_format_contains_every_shard_in_order(sharded_model, tmp_path):
    graph, table = sharded_model.graph, pq.read_table(sharded_model.export(tmp_path / "parquet") / "entities.parquet")
    assert table.column_names == ["id", "label", "degree", "embedding"]
    assert (table["embedding"].type.list_size, table["embedding"].type.value_type) == (8, pa.float32())
    entities, trained_ids = read_exported_columns(tmp_path / "parquet", "entities"), np.flatnonzero(graph.degree)
    assert (entities["id"], entities["degree"]) == (list(range(101)), graph.degree.tolist())
    np.testing.assert_array_equal(
        entities["embedding"][trained_ids], sharded_model.embed(graph.entity_labels.take(trained_ids))
    )

    npy, relations = (
        sharded_model.export(tmp_path / "npy", "npy"),
        read_exported_columns(tmp_path / "parquet", "relations"),
    )
    np.testing.assert_array_equal(np.load(npy / "entities.npy"), entities["embedding"])
    parts = json.loads((npy / "export.json").read_text())["parts"]
    np.testing.assert_array_equal(np.load(npy / "relations.npy"), np.stack([relations[x] for x in parts], 1))

    projector = sharded_model.export(tmp_path / "projector", "projector")
    np.testing.assert_array_equal(np.loadtxt(projector / "vectors.tsv", np.float32), entities["embedding"][trained_ids])
    lines = (projector / "metadata.tsv").read_text().splitlines()
    assert lines == ["label\tdegree", *(f"{entities['label'][i]}\t{graph.degree[i]}" for i in trained_ids)]


def test_tensorboard_loads_the_projector_export(sharded_model, tmp_path):
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin

    plugin = ProjectorPlugin(TBContext(logdir=str(sharded_model.export(tmp_path / "out", "projector"))))
    plugin._update_configs()
    assert list(plugin._configs["."].embeddings[0].tensor_shape) == [100, 8]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_streaming_the_table_unmaps_earlier_shards(sharded_model):
    def count_mappings():
        return Path("/proc/self/maps").read_text().count(f"{sharded_model.path}/checkpoints")

    table, initial_count = (
        wikikg_scale.load(sharded_model.path).run.build_scorer(mapped=True).entity_embeddings,
        count_mappings(),
    )
    counts = [count_mappings() - initial_count for _ in stream_blocks(table)]
    assert len(counts) == 6 and 1 <= max(counts) <= 2


def test_existing_directory_must_contain_the_identical_export(sharded_model, small_graph, tmp_path):
    out = sharded_model.export(tmp_path / "out")
    files = {path: path.read_bytes() for path in out.iterdir()}
    assert sharded_model.export(out) == out
    other = train_briefly(small_graph, tmp_path / "other", seed=1)
    for export in (
        lambda: other.export(out),
        lambda: sharded_model.export(out, "npy"),
        lambda: other.export(other.path),
    ):
        with pytest.raises(UserError, match="is not this export"):
            export()
    assert {path: path.read_bytes() for path in out.iterdir()} == files


def test_corrupt_shard_leaves_no_partial_export(small_graph, tmp_path):
    model = train_briefly(small_graph, tmp_path / "run")
    checkpoint = model.run.checkpoint
    (checkpoint.directory / checkpoint.arrays["vectors"][-1].file).write_bytes(b"short")
    with pytest.raises(UserError, match="corrupt"):
        model.export(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


# Readers strip a leading byte-order mark and treat NUL as binary data, so labels cannot contain either.
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    st.lists(TEXT | st.sampled_from(EDGE_CASE_LABELS), min_size=4, max_size=30, unique=True), st.sampled_from(",\t;")
)
def test_arbitrary_labels_round_trip_through_training_and_export(isolated_cache, tmp_path_factory, labels, delimiter):
    directory = tmp_path_factory.mktemp("labels")
    with open(directory / "triples.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerows([("head", "relation", "tail"), *make_cycle_triples(labels, labels[:2])])
    prepare_settings = {"train_on_all": True, "trim": False, "delimiter": delimiter}
    model = train_briefly(directory / "triples.csv", directory / "run", prepare=prepare_settings)
    entities = read_exported_columns(model.export(directory / "parquet"), "entities")
    assert sorted(entities["label"]) == sorted(labels)
    assert sorted(read_exported_columns(directory / "parquet", "relations")["label"]) == sorted(labels[:2])
    assert json.loads((model.export(directory / "npy", "npy") / "entity_labels.json").read_text()) == entities["label"]
    np.testing.assert_array_equal(model.embed(entities["label"]), entities["embedding"])
