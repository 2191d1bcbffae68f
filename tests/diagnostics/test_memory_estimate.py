"""The memory estimate, and the memory limit that it is compared with."""

import re
from dataclasses import replace

import pytest
import torch

from wikikg_scale.cli import main
from wikikg_scale.config.defaults import resolve_defaults
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.diagnostics.memory_estimate import MemoryEstimate
from wikikg_scale.errors import UserError
from wikikg_scale.machine.capacity import get_node_memory_limit
from wikikg_scale.machine.runtime import initialise_local_runtime
from wikikg_scale.model_builder import build_train_step
from wikikg_scale.training.schedule import LearningRateSchedule


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return prepare("demo", PrepareConfig(cache=str(tmp_path_factory.mktemp("cache"))))


def build_estimate(graph, settings):
    return MemoryEstimate(resolve_defaults(load_settings(settings=settings), graph), graph, 1, "cpu")


@pytest.mark.parametrize("encoder", ["table", "attention"])
@pytest.mark.parametrize("rule", ["row-wise", "adam"])
def test_weights_and_optimiser_state_match_estimate(demo, encoder, rule):
    estimate = build_estimate(demo, {"model.encoder": encoder, "optimiser.rule": rule, "model.width": 64})
    config, item_bytes = estimate.config, {item.name: item.size_bytes for item in estimate.compute_items()}
    train_step = build_train_step(
        config, demo, LearningRateSchedule(config.optimiser, [(0, 10)]), initialise_local_runtime(config.runtime)
    )
    weight_bytes, *state_bytes = (x.nbytes for x in train_step.model.encoder.table.state)
    assert (item_bytes["entity table shard"], item_bytes["optimiser state of the shard"]) == (
        weight_bytes,
        sum(state_bytes),
    )
    assert item_bytes["relation table and its moments"] == 3 * train_step.model.relations.weights.nbytes
    dense_bytes = 4 * sum(x.nbytes for x in train_step.model.encoder.parameters())
    assert item_bytes.get("encoder parameters, gradients and moments", 0) == pytest.approx(dense_bytes, rel=0.2)


def test_suggested_world_size_and_width_are_at_the_capacity_limit(demo):
    settings = {"model.width": 100_000, "optimiser.rule": "adam", "sampling.batch": 32}
    large = build_estimate(demo, settings)
    capacity = large.required_bytes - 10**8
    with pytest.raises(UserError, match="row-wise") as error:
        large.check_capacity(capacity)
    world_size, embedding_dim = (int(re.search(x, str(error.value))[1]) for x in (r"with (\d+) ranks", r"width (\d+)"))
    assert (
        replace(large, world_size=world_size).required_bytes
        <= capacity
        < replace(large, world_size=world_size - 1).required_bytes
    )
    suggested_bytes, larger_bytes = (
        build_estimate(demo, settings | {"model.width": x}).required_bytes for x in (embedding_dim, embedding_dim + 4)
    )
    assert suggested_bytes <= capacity < larger_bytes
    large.check_capacity(large.required_bytes)


def test_oversized_model_is_rejected_before_run_directory_is_created(demo, tmp_path, capsys):
    assert (
        main(["train", "--data", str(demo.directory), "--model.width=4000000000", "--out", str(tmp_path / "run")]) == 1
    )
    assert re.search(r"does not fit: .* at least [\d,.]+ GB.* --model.width \d+", capsys.readouterr().err)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_dry_run_prints_per_rank_estimate_without_training(demo, tmp_path, capsys, device):
    options = ["--data", str(demo.directory), "--model.width=10000000", "--runtime.device", device]
    assert main(["train", "--dry-run", "--world-size=8", *options, "--out", str(tmp_path / "run")]) == 0
    shard_bytes = demo.num_entities / 8 * 10**7 * torch.float32.itemsize
    assert re.search(rf"entity table shard +{shard_bytes / 1e9:.2f} GB", capsys.readouterr().out)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "mount", "file", "unlimited"),
    [("0::/job/step", "", "memory.max", "max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes", 2**63)],
)
def test_parent_cgroup_memory_limit_applies(tmp_path, line, mount, file, unlimited):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/other\n{line}\n")
    cgroup = tmp_path / "sys/fs/cgroup" / mount / "job/step"
    cgroup.mkdir(parents=True)
    (cgroup / file).write_text(f"{unlimited}\n")
    assert 10**8 < get_node_memory_limit(tmp_path) < 2**60
    (cgroup.parent / file).write_text("12345678\n")
    assert get_node_memory_limit(tmp_path) == 12345678
