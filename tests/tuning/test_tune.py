"""Hyperparameter search. A fake clock advances only in trials, so no test depends on the machine's speed."""

import json
from types import SimpleNamespace

import pytest

import wikikg_scale
from tests.using import run_command
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.tuning import search
from wikikg_scale.tuning.trials import TrialRunner

SECONDS_PER_STEP = 0.125
FIXED_SETTINGS = {"model.width": 16, "train.steps": 60, "loss.margin": 3.0}


@pytest.fixture(autouse=True)
def clock(monkeypatch, isolated_cache):
    clock = SimpleNamespace(now=0.0, interrupt_time=None)
    original_train = TrialRunner.train

    def train_and_advance_clock(runner, config, *should_prune):
        if clock.interrupt_time and clock.now >= clock.interrupt_time:
            raise KeyboardInterrupt
        clock.now += 2 + SECONDS_PER_STEP * config.train.steps
        return original_train(runner, config, *should_prune)

    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(TrialRunner, "train", train_and_advance_clock)
    monkeypatch.setattr(TrialRunner, "measure_seconds_per_step", lambda *_: SECONDS_PER_STEP)
    return clock


def read_trials(directory):
    return json.loads((directory / "trials.json").read_text())["trials"]


@pytest.mark.slow
def test_recipe_reproduces_best_mrr_and_keeps_fixed_settings(clock, tmp_path):
    result = wikikg_scale.tune("demo", out=tmp_path / "search", minutes=6, **FIXED_SETTINGS)
    trials = read_trials(tmp_path / "search")
    assert clock.now <= 360 and {trial["stage"] for trial in trials} == {"short", "untuned", "grown"}
    assert any(trial["stopped"] for trial in trials), "no trial was pruned"
    assert result.best_trial.mrr == max(max(trial["curve"]) for trial in trials) > result.baseline_trial.mrr
    assert FIXED_SETTINGS.items() <= load_settings(result.recipe).items()
    model = wikikg_scale.train(config=result.recipe, out=tmp_path / "run", train={"validations": 2})
    assert model.results["valid"]["mrr"] == pytest.approx(result.best_trial.mrr)


def test_interrupted_search_resumes_to_same_trials(clock, small_graph, tmp_path):
    wikikg_scale.tune(small_graph, out=tmp_path / "uninterrupted", minutes=0.7, **FIXED_SETTINGS)
    clock.interrupt_time = clock.now + 10
    with pytest.raises(KeyboardInterrupt):
        wikikg_scale.tune(small_graph, out=tmp_path / "interrupted", minutes=0.7, **FIXED_SETTINGS)
    assert 0 < len(read_trials(tmp_path / "interrupted")) < len(read_trials(tmp_path / "uninterrupted"))
    clock.interrupt_time = None
    wikikg_scale.tune(small_graph, out=tmp_path / "interrupted", minutes=0.7, **FIXED_SETTINGS)
    assert read_trials(tmp_path / "interrupted") == read_trials(tmp_path / "uninterrupted")


def test_no_trial_reads_test_split(small_graph, tmp_path, monkeypatch):
    original_triples, requested_splits = Graph.triples, []
    wikikg_scale.tune(small_graph, out=tmp_path / "first", minutes=0.01, **FIXED_SETTINGS)  # caches the filter index
    monkeypatch.setattr(
        Graph, "triples", lambda graph, split: requested_splits.append(split) or original_triples(graph, split)
    )
    wikikg_scale.tune(small_graph, out=tmp_path / "second", minutes=0.2, **FIXED_SETTINGS)
    assert set(requested_splits) == {"train", "valid"}


def test_recipe_has_default_step_count_when_budget_is_too_small(tmp_path):
    result = wikikg_scale.tune("demo", out=tmp_path, minutes=0.1, model={"width": 16})
    assert result.best_trial.steps < 100 and load_settings(result.recipe)["train.steps"] >= 1000


def test_command_rejects_directory_with_other_search_or_other_files(tmp_path):
    arguments = ["tune", "--minutes", 0.01, "--model.width", 16, "--out"]
    assert "train --config" in run_command(*arguments, tmp_path / "search").out
    assert "a search with another loss.margin" in run_command(*arguments, tmp_path / "search", "--loss.margin", 2).err
    assert "contains no search" in run_command(*arguments, tmp_path).err
