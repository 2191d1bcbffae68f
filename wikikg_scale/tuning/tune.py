"""Run a search in its output directory, and write the best settings there as `recipe.yaml`."""

import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import yaml

from wikikg_scale.config.settings import Settings, merge_settings, nest_settings, settings_to_config
from wikikg_scale.diagnostics.memory_estimate import MemoryEstimate
from wikikg_scale.distributed.stop import StopRequest
from wikikg_scale.errors import UsageError, require
from wikikg_scale.machine.capacity import get_rank_memory_limit
from wikikg_scale.machine.runtime import open_distributed_runtime
from wikikg_scale.runs.locking import lock_directory
from wikikg_scale.runs.resolution import StoredSettings, resolve_config_and_graph
from wikikg_scale.runs.task import build_run_task, load_candidate_labels, require_evaluation_triples
from wikikg_scale.storage.disk import wrap_write_errors, write_text_atomically
from wikikg_scale.tuning.history import HISTORY_FILE_NAME, SearchHistory, Trial
from wikikg_scale.tuning.trials import TrialRunner

TRANSIENT_SETTINGS = ("out", "runtime.", "prepare.cache")
"""Prefixes of the settings that may change when a search resumes, and that are omitted from the recipe."""


class TuningResult(NamedTuple):
    """The result of a search. `recipe` is the path of the config file, and `baseline_trial` used default settings."""

    recipe: Path
    best_trial: Trial
    baseline_trial: Trial
    trial_count: int

    def __str__(self) -> str:
        best, baseline = (
            f"{trial.mrr:.4f} after {trial.steps:,} steps" for trial in (self.best_trial, self.baseline_trial)
        )
        return f"The best of {self.trial_count:,} trials had validation MRR {best}. The defaults had {baseline}."


def tune(explicit_settings: Settings, minutes: float, stop: StopRequest) -> TuningResult:
    """Start or resume the search in the directory `out`, with a total budget of `minutes`."""
    _validate_arguments(explicit_settings, minutes)
    from wikikg_scale.tuning.search import Search  # imports Optuna, which is optional

    directory = Path(explicit_settings["out"]).expanduser()
    fixed_settings = {key: value for key, value in explicit_settings.items() if not key.startswith(TRANSIENT_SETTINGS)}
    with open_distributed_runtime(settings_to_config(explicit_settings).runtime) as runtime:
        with stop.raise_immediately():
            config, graph = resolve_config_and_graph(
                {key: value for key, value in explicit_settings.items() if key != "out"}, StoredSettings({}, None)
            )
        require(graph.triples("valid").size, "Tuning needs validation triples, and this graph has none.")
        task = build_run_task(config, graph, load_candidate_labels(config, graph, None))
        require_evaluation_triples(task)
        MemoryEstimate(config, graph, 1, runtime.world.device.type).check_capacity(
            get_rank_memory_limit(runtime.world.device)
        )
        _create_directory(directory)
        with lock_directory(directory):
            history = SearchHistory.load_or_create(
                directory, graph.checksum, {key: value for key, value in fixed_settings.items() if key != "data"}
            )
            history.save(directory)
            runner = TrialRunner(task, runtime, stop, directory / ".trial")
            search = Search(runner, explicit_settings, history, directory, 60 * minutes)
            search.run()
            best, baseline, recipe_settings = search.get_outcome()
            result = TuningResult(directory / "recipe.yaml", best, baseline, len(history.trials))
            _write_recipe(result, merge_settings(fixed_settings, recipe_settings))
    return result


def _validate_arguments(explicit_settings: Settings, minutes: float) -> None:
    require(find_spec("optuna"), 'Tuning needs Optuna. In the project directory, run: pip install ".[tune]"')
    require(0 < minutes < math.inf, f"--minutes must be a finite number above 0, not {minutes}.")
    require("out" in explicit_settings, "Tuning needs an output directory. Give --out.")
    require(os.environ.get("WORLD_SIZE", "1") == "1", "Tuning runs in one process. Start it without torchrun.")
    if rejected_keys := explicit_settings.keys() & {"init_from", "init_vectors"}:
        raise UsageError(f"Every trial starts from random weights, so {min(rejected_keys)} does not apply.")


def _create_directory(directory: Path) -> None:
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.glob("[!.]*")))
    require(
        is_empty or (directory / HISTORY_FILE_NAME).exists(),
        f"{directory} is not empty and contains no search. Choose another --out.",
    )
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)


def _write_recipe(result: TuningResult, settings: Settings) -> None:
    sections = nest_settings(settings)
    write_text_atomically(
        result.recipe, f"# {result}\n" + yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
    )
