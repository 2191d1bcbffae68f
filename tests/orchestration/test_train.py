"""The `train` command with valid and invalid settings."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import building
from tests.data.ogb_zip import write_ogb_zip
from tests.using import run_command
from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.config.defaults import validate_model_settings
from wikikg_scale.config.parsing import load_config, load_settings
from wikikg_scale.data.prepare import prepare
from wikikg_scale.evaluation.metrics import compute_rank_metrics, compute_split_ranks
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.training import loop
from wikikg_scale.training.metrics_logger import read_records
from wikikg_scale.training.step import TrainStep

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def train(small_graph, tmp_path):
    def run_training(*flags):
        base_flags = ["--model.width", 8, "--train.steps", 20, "--prepare.cache", small_graph.cache_directory]
        return run_command("train", "--data", small_graph.directory, "--out", tmp_path / "run", *base_flags, *flags)

    return run_training


def read_results(directory):
    return json.loads((directory / "run" / "results.json").read_text())


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_recipe_loads_and_transerr_paper_recipes_disable_early_stopping(path):
    config = load_config(path)
    validate_model_settings(load_settings(path))
    assert (config.train.patience == 0) or "transerr-paper" not in path.stem
    assert config.evidence.enabled == ("-paper" not in path.stem)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.width", 30], "multiple of 4"),
        (["--model.widht", 32], "model.widht"),
        (["--model.score", "transx"], "model.score: unknown name 'transx'"),
        (["--sampling.group", 0], "sampling.group"),
        (["--optimiser.rate", "0"], "optimiser.rate"),
        (["--loss.margin", ".nan"], "loss.margin"),
        (["--model.identity", ".nan"], "model.identity"),
        (["--checkpoint.every_minutes", ".inf"], "every_minutes"),
        (["--train.steps", 0], "train.steps"),
        (["--attention.reserved", 2], "attention.reserved"),
    ],
)
def test_invalid_setting_is_rejected_before_run_directory_exists(train, tmp_path, flags, message):
    result = train(*flags)
    assert result.status != 0 and message in result.err and not (tmp_path / "run").exists()


def test_unknown_key_in_config_file_is_rejected(train, tmp_path):
    (tmp_path / "typo.yaml").write_text("loss: {margine: 3}\n")
    result = train("--config", tmp_path / "typo.yaml")
    assert result.status != 0 and "margine" in result.err


def test_results_have_documented_keys_and_cover_whole_splits(train, tmp_path):
    assert train("--evaluation.sample", 7, "--train.patience", 0).status == 0
    results = read_results(tmp_path)
    assert (results["parameters"], results["steps"], results["protocol"]) == ((101 + 5 * 3) * 8, 20, "filtered")
    assert min(results[key] for key in ("train_seconds", "triples_per_second", "peak_memory_bytes")) > 0
    assert results["resumed_from_step"] is None and results["valid"]["triples"] == results["test"]["triples"] == 30
    assert {
        record["triples"] for record in read_records(tmp_path / "run" / "metrics.jsonl") if record["kind"] == "valid"
    } == {7}


def test_other_run_or_directory_is_never_overwritten(train, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    assert "is not a run" in train("--out", tmp_path / "notes").err
    assert [path.name for path in (tmp_path / "notes").iterdir()] == ["mine.txt"]
    train()
    before = read_results(tmp_path)
    assert "seed was 0 and is now 1" in train("--seed", 1).err
    assert train().status == 0 and read_results(tmp_path) == before


def test_divergence_stops_run_and_keeps_last_finite_checkpoint(train, tmp_path, monkeypatch):
    original_step = TrainStep.step

    def diverge_at_step_13(self, step_index):
        if step_index == 13:
            self.model.relations.weights[:, 1, 0] = torch.nan
        original_step(self, step_index)

    monkeypatch.setattr(TrainStep, "step", diverge_at_step_13)
    result = train("--checkpoint.every_steps", 4, "--train.patience", 0)
    assert result.status == 1 and "diverged" in result.err and not (tmp_path / "run" / "results.json").exists()
    latest = max((tmp_path / "run" / "checkpoints").glob("step-*"), key=lambda path: int(path.name[5:]))
    assert latest.name == "step-12" and Checkpoint.open(latest).read_array("relations.weights").isfinite().all()
    assert "NaN" not in (tmp_path / "run" / "metrics.jsonl").read_text()


@pytest.mark.parametrize(("patience", "last_step"), [(2, 18), (0, 20)])
def test_early_stopping_starts_after_decay_and_keeps_best_checkpoint(train, tmp_path, monkeypatch, patience, last_step):
    record_validation = loop.Progress.record_validation
    monkeypatch.setattr(
        loop.Progress,
        "record_validation",
        lambda self, _, is_after_decay: record_validation(self, 1 / self.step, is_after_decay),
    )
    train("--train.patience", patience, "--optimiser.decay_from", 0.5)
    results, records = read_results(tmp_path), read_records(tmp_path / "run" / "metrics.jsonl")
    assert (results["steps"], results["best_step"]) == (last_step, 2)
    assert results["valid"]["mrr"] == next(record["mrr"] for record in records if record["kind"] == "valid")
    assert {path.name for path in (tmp_path / "run" / "checkpoints").glob("step-*")} == {"step-2", f"step-{last_step}"}


@pytest.mark.parametrize("encoder", ["table", "attention"])
def test_ogb_zip_trains_with_ogb_protocol(train, small_graph, tmp_path, encoder):
    write_ogb_zip(small_graph, tmp_path / "wikikg-v2.zip")
    assert train("--data", tmp_path / "wikikg-v2.zip", "--model.encoder", encoder).status == 0
    assert read_results(tmp_path)["protocol"] == "ogb" and read_results(tmp_path)["test"]["triples"] == 30


@pytest.mark.parametrize("encoder", ["table", "attention"])
def test_encoder_learns_demo_graph(train, tmp_path, encoder):
    train("--data", "demo", "--model.encoder", encoder, "--model.width", 64, "--train.steps", 500)
    assert read_results(tmp_path)["test"]["mrr"] > 0.5


@pytest.mark.parametrize("score", SCORES)
def test_score_function_learns_with_its_defaults(score, isolated_cache):
    graph = prepare("demo")
    config = building.build_resolved_config(graph, {"model.score": score, "model.width": 64, "train.steps": 500})
    train_step = building.build_test_train_step(config, graph)
    for step in range(1, 501):
        train_step.step(step)
    ranks = compute_split_ranks(building.build_test_scorer(train_step), graph, "filtered", "valid", np.arange(200))
    assert compute_rank_metrics(ranks)["mrr"] > 0.1, "chance is below 0.01"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (0, 0.02)),
        ({"n3": 0}, (0, 0)),
        ({"penalty": 0}, (0, 0)),
        ({"l2": 0.1}, (0, 0)),
        ({"penalty": 0.3, "n3": 0.1}, (0.3, 0.1)),
    ],
)
def test_dot_product_score_defaults_to_n3_only_without_other_regulariser(small_graph, given, expected):
    loss = building.build_resolved_config(small_graph, {"model.score": "ComplEx", "loss": given}).loss
    assert (loss.kind, loss.penalty, loss.n3) == ("softmax", *expected)


@pytest.mark.parametrize(
    ("triple_count", "given", "expected"),
    [
        (150, {}, 6),
        (300, {}, 8),
        (300, {"model.width": 128}, 6),
        (300, {"loss.margin": 0}, 0),
        (300, {"loss.kind": "softmax"}, 6),
    ],
)
def test_dense_graph_gets_larger_margin_at_default_embedding_dim(tmp_path, triple_count, given, expected):
    graph = building.build_small_graph(tmp_path, num_entities=21, num_train_triples=triple_count)
    assert building.build_resolved_config(graph, given).loss.margin == expected
