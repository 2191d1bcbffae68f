"""Saving, loading, pruning and recovering checkpoints."""

import gc
import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from wikikg_scale.checkpoint.recovery import recover_checkpoint
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.distributed.sharding import Sharding, get_contiguous_shard
from wikikg_scale.distributed.world import World
from wikikg_scale.errors import CorruptFileError, DivergedError, UserError
from wikikg_scale.tables.vectors import RowBlock


def make_store(directory):
    return CheckpointStore(directory, World(torch.device("cpu")))


def save_checkpoint(store, step, best_step=None, value=None):
    rows = torch.full((4, 3), float(step) if value is None else value)
    store.save(step, {"table": [RowBlock(0, rows)], "vectors": "table"}, {"step": step, "best_step": best_step})


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path / "checkpoints")


@settings(derandomize=True, deadline=None, max_examples=25)
@given(row_count=st.integers(1, 20), writer_count=st.integers(1, 5), reader_count=st.integers(1, 5))
def test_checkpoint_loads_at_any_world_size(tmp_path_factory, row_count, writer_count, reader_count):
    store, table = make_store(tmp_path_factory.mktemp("store")), torch.arange(row_count * 2.0).view(row_count, 2)
    shards = [
        get_contiguous_shard(row_count, World(torch.device("cpu"), rank, writer_count)) for rank in range(writer_count)
    ]
    store.save(1, {"table": [RowBlock(x.start, table[x]) for x in shards]}, {"best_step": None})
    for x in (Sharding(row_count, reader_count).get_shard_ids(rank) for rank in range(reader_count)):
        destination = RowBlock(x.start, torch.empty(len(x), 2), x.step)
        store.open(1).read_into("table", destination)
        assert torch.equal(destination.rows, table[x])


def test_manifest_has_the_keys_of_format_version_1(store):
    save_checkpoint(store, 1)
    manifest = json.loads((store.get_path(1) / "manifest.json").read_text())
    assert list(manifest) == ["version", "progress", "resumable", "arrays", "checksum"]
    assert list(manifest["arrays"]["table"][0]) == ["file", "first_row", "rows", "checksum"]


def test_shard_is_read_in_chunks(store, monkeypatch):
    monkeypatch.setattr("wikikg_scale.checkpoint.reader.READ_CHUNK_BYTES", 24)
    table, destination = torch.arange(40.0).view(20, 2), RowBlock(5, torch.empty(11, 2))
    store.save(1, {"table": [RowBlock(0, table[:9]), RowBlock(9, table[9:])]}, {"best_step": None})
    store.open(1).read_into("table", destination)
    assert torch.equal(destination.rows, table[5:16])


@pytest.mark.parametrize("world_size", [1, 2, 7])
def test_each_shard_is_verified_by_exactly_one_rank(store, world_size):
    store.save(1, {"table": [RowBlock(row, torch.ones(1, 2)) for row in range(3)]}, {"best_step": None})

    def detects_corruption(rank):
        try:
            store.open(1).verify_shards(rank, world_size)
        except CorruptFileError:
            return True
        return False

    for path in store.get_path(1).glob("*.arrow"):
        content = path.read_bytes()
        path.unlink()
        assert sum(map(detects_corruption, range(world_size))) == 1
        path.write_bytes(content)


def test_pruning_keeps_latest_two_checkpoints_and_their_best(store):
    for step in (1, 2, 3, 4):
        save_checkpoint(store, step, best_step=1)
    assert store.list_steps() == [1, 3, 4]
    save_checkpoint(store, 5, best_step=5)
    assert store.list_steps() == [1, 4, 5]
    save_checkpoint(store, 6, best_step=5)
    assert sorted(path.name for path in store.directory.iterdir()) == ["step-5", "step-6"]


def save_with_moments(store, step, best_step):
    names = ("table.weights", "table.first", "vectors", "relations.weights")
    store.save(
        step, {x: [RowBlock(0, torch.full((4, 3), step))] for x in names}, {"step": step, "best_step": best_step}
    )


def list_arrays_on_disk(store, step):
    return sorted(path.name.partition("-")[0] for path in store.get_path(step).glob("*.arrow"))


def test_finished_run_keeps_full_latest_checkpoint_and_inference_arrays_of_best(store):
    for step in (1, 2, 3):
        save_with_moments(store, step, best_step=1)
    store.prune_finished_run(embeddings_suffice=True)
    assert store.list_steps() == [1, 3]
    assert list_arrays_on_disk(store, 1) == sorted(store.open(1).arrays) == ["relations.weights", "vectors"]
    assert len(list_arrays_on_disk(store, 3)) == 4
    assert recover_checkpoint(store).progress == {"step": 3, "best_step": 1}
    shutil.rmtree(store.get_path(3))
    with pytest.raises(CorruptFileError, match="No intact checkpoint is left to resume from"):
        recover_checkpoint(store)


def test_finished_run_keeps_full_best_checkpoint_if_embeddings_do_not_suffice(store):
    for step in (1, 2):
        save_with_moments(store, step, best_step=1)
    store.prune_finished_run(embeddings_suffice=False)
    assert len(list_arrays_on_disk(store, 1)) == 4


def test_open_checkpoint_stays_readable_after_replacement_and_closes_descriptors(store):
    save_with_moments(store, 1, best_step=1)
    gc.collect()
    descriptor_count = len(os.listdir("/dev/fd"))
    checkpoint = store.open(1).hold_files_open()
    shutil.rmtree(store.directory)
    save_checkpoint(store, 1, value=7.0)
    destination = RowBlock(0, torch.zeros(4, 3, dtype=torch.int64))
    checkpoint.read_into("vectors", destination)
    assert destination.rows.unique().tolist() == checkpoint.read_array("vectors").unique().tolist() == [1]
    del checkpoint
    assert len(os.listdir("/dev/fd")) == descriptor_count


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_table_is_not_saved_and_deletes_no_checkpoint(store, value):
    save_checkpoint(store, 1)
    save_checkpoint(store, 2)
    with pytest.raises(DivergedError):
        save_checkpoint(store, 3, value=value)
    assert sorted(path.name for path in store.directory.iterdir()) == ["step-1", "step-2"]


def edit_manifest(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(path.read_text()[:50]),
        lambda path: path.write_text("[]"),
        lambda path: edit_manifest(path, progress={"step": 2, "best_step": None}),
    ],
)
def test_corrupt_manifest_is_reported_and_previous_checkpoint_keeps_its_best(store, caplog, corrupt):
    for step, best_step in ((1, 1), (2, 1), (3, 3)):
        save_checkpoint(store, step, best_step)
    corrupt(store.get_path(3) / "manifest.json")
    assert recover_checkpoint(store).progress == {"step": 2, "best_step": 1}
    assert str(store.get_path(3) / "manifest.json") in caplog.text
    assert store.list_steps() == [1, 2] and (store.directory / "damaged-step-3").is_dir()


def test_step_corrupted_twice_is_quarantined_under_two_names(store):
    save_checkpoint(store, 1)
    for _ in range(2):
        save_checkpoint(store, 2)
        (store.get_path(2) / "manifest.json").unlink()
        recover_checkpoint(store)
    assert sorted(path.name for path in store.directory.iterdir()) == ["damaged-step-2", "damaged-step-2-2", "step-1"]


def test_missing_best_checkpoint_is_cleared_in_manifest(store):
    save_checkpoint(store, 1, best_step=1)
    save_checkpoint(store, 2, best_step=1)
    shutil.rmtree(store.get_path(1))
    assert recover_checkpoint(store).progress == store.open(2).progress
    assert (store.open(2).progress["best_step"], store.open(2).progress["lost_best_step"]) == (None, 1)


def test_nothing_is_quarantined_if_no_checkpoint_is_intact(store):
    save_checkpoint(store, 1)
    next(store.get_path(1).glob("*.arrow")).write_bytes(b"")
    with pytest.raises(CorruptFileError, match=r"table-0+\.arrow is corrupt.*No intact checkpoint"):
        recover_checkpoint(store)
    assert store.list_steps() == [1]


def test_newer_format_version_is_rejected_and_not_quarantined(store):
    save_checkpoint(store, 1)
    save_checkpoint(store, 2)
    edit_manifest(store.get_path(2) / "manifest.json", version=2)
    with pytest.raises(UserError, match="format version 2"):
        recover_checkpoint(store)
    assert store.list_steps() == [1, 2]
