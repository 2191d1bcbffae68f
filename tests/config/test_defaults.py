"""The defaults that a run resolves for unset settings."""

import math
from dataclasses import asdict

import numpy as np
import pytest

import wikikg_scale
from tests.building import build_resolved_config, build_test_train_step
from tests.using import run_command, train_briefly
from wikikg_scale import UserError
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.config.settings import flatten_settings
from wikikg_scale.data.prepare import prepare
from wikikg_scale.encoders.attention import defaults as encoder_defaults


def test_resolved_config_has_no_unset_setting(small_graph):
    settings = flatten_settings(asdict(build_resolved_config(small_graph, {})))
    unset = {
        key
        for key, value in settings.items()
        if value is None and key.startswith(("model", "sampling", "loss", "optimiser", "evaluation"))
    }
    assert unset == {"evaluation.relations", "evaluation.among_file"}  # for these, None means unrestricted
    assert settings["train.steps"] > 0


@pytest.mark.parametrize("epochs", [1, 2.5])
def test_epochs_convert_to_steps_by_sampler_epoch_length(small_graph, epochs):
    config = build_resolved_config(small_graph, {"train.epochs": epochs, "sampling.batch": 32, "model.width": 4})
    train_step = build_test_train_step(config, small_graph)
    assert config.train.steps == math.ceil(epochs * train_step.sampler.epochs.groups_per_epoch)


def test_later_layer_chooses_steps_or_epochs_and_both_in_one_layer_are_rejected():
    assert load_settings({"train": {"steps": 5}}, {"train.epochs": 2}) == {"train.epochs": 2}
    assert load_settings({"train": {"epochs": 5}}, {"train.steps": np.int64(2)}) == {"train.steps": 2}
    with pytest.raises(UserError, match="not both"):
        load_settings(settings={"train": {"steps": 5, "epochs": 2}})


def test_defaults_for_rare_relations_give_full_batches_and_twenty_epochs(cache):
    rng = np.random.default_rng(0)
    graph = prepare(rng.integers([3000, 20_000, 3000], size=(40_000, 3)))
    config = build_resolved_config(graph, {"model.width": 4})
    batches = build_test_train_step(config, graph).sampler.sample_batches(range(1, 21))
    triples_per_step = float(batches.triple_count.double().mean())
    assert triples_per_step > config.sampling.batch / 2
    assert config.train.steps * triples_per_step >= 19 * graph.triples("train").size


def test_run_resumes_from_directory_alone_and_rejects_changed_setting(small_graph, tmp_path):
    first = train_briefly(small_graph, tmp_path / "run", **{"loss.margin": 2.5})
    assert run_command("train", "--out", first.path, "--train.epochs", 1).status == 0
    resumed = wikikg_scale.load(first.path)
    assert resumed.results["resumed_from_step"] == 2 and resumed.config.loss == first.config.loss
    assert "loss.margin was 2.5" in run_command("train", "--out", first.path, "--loss.margin", 3).err


def test_validation_callback_receives_each_record_and_can_stop_run(small_graph, tmp_path):
    records = []

    def record_validation(record):
        records.append(record)
        return record["step"] == 4

    model = train_briefly(
        small_graph, tmp_path / "run", on_validation=record_validation, **{"train.steps": 10, "train.validations": 5}
    )
    assert [record["step"] for record in records] == [2, 4] and all(0 < record["mrr"] <= 1 for record in records)
    assert (model.results["steps"], model.results["planned_steps"]) == (4, 10)
    assert wikikg_scale.train(out=model.path).results["steps"] == 4


def test_short_low_dimension_run_learns_with_default_learning_rate(isolated_cache, tmp_path):
    settings = {"model": {"width": 32}, "train": {"steps": 150, "validations": 1}, "evidence": {"enabled": False}}
    default = wikikg_scale.train("demo", out=tmp_path / "default", **settings)
    slow = wikikg_scale.train("demo", out=tmp_path / "slow", optimiser={"rate": 0.003}, **settings)
    assert default.results["valid"]["mrr"] > slow.results["valid"]["mrr"] + 0.2


def test_encoder_defaults_for_large_graph_apply_only_to_unset_settings(small_graph, monkeypatch):
    settings = {"model.encoder": "attention", "attention.hide": 0.5}
    small = build_resolved_config(small_graph, settings)
    monkeypatch.setattr(encoder_defaults, "LARGE_GRAPH_ENTITY_COUNT", 100)
    monkeypatch.setattr(encoder_defaults, "DEFAULT_RESERVED_COUNT", 10)
    large = build_resolved_config(small_graph, settings)
    assert (small.attention.similar_by, small.sampling.pool, small.attention.feed_forward) == ("graph", 0, 0)
    assert (large.attention.similar_by, large.sampling.pool, large.attention.feed_forward) == ("edges", 4096, 256)
    assert (
        large.attention.hide == 0.5
        and build_test_train_step(large, small_graph).model.encoder.table.sharding.row_count == 10
    )
    assert build_resolved_config(small_graph, settings | {"sampling.pool": 0}).sampling.pool == 0
