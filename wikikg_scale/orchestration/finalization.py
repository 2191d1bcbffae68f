"""The steps after training: fit the reranker and compute the final metrics. `evidence RUN` repeats them."""

from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings, instantiate_config
from wikikg_scale.distributed.stop import StopRequest
from wikikg_scale.errors import UsageError, UserError
from wikikg_scale.evaluation.breakdown import serialise_breakdowns
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.inference.split_evaluation import SplitEvaluation
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.machine.timing import PhaseTimer
from wikikg_scale.reranking.config import MIN_FITTING_TRIPLES
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.holdout import describe_fitting_shortage
from wikikg_scale.runs.locking import lock_run
from wikikg_scale.storage.checksums import write_json
from wikikg_scale.storage.disk import remove_path

TRAINING_PHASES = ("preparation", "training")
"""The keys of `phase_seconds` in `results.json` that refitting the reranker keeps."""


def check_reranker_registered(config: ResolvedConfig) -> None:
    """Raise UserError for an unknown `evidence.reranker`, so that a run fails before training and not after."""
    if config.evidence.enabled:
        from wikikg_scale.reranking.registry import find_reranker

        find_reranker(config.evidence.reranker)


def finalize_run(run: LoadedRun, embedding_parameter_count: int, timer: PhaseTimer) -> dict[str, Any]:
    """Store the reranker, if any, and the breakdown. Return the evaluation keys of `results.json`.

    Every rank calls it.
    """
    world = run.runtime.world
    if _should_fit_reranker(run):
        from wikikg_scale.orchestration.reranker import fit_and_evaluate_reranker

        results, breakdown = fit_and_evaluate_reranker(run, embedding_parameter_count, timer)
    else:
        world.run_on_rank_zero(lambda: remove_path(run.directory.reranker_directory))
        evaluation = SplitEvaluation(run)
        ranks = evaluation.compute_embedding_ranks()
        results, breakdown = evaluation.build_results(ranks), serialise_breakdowns(evaluation.compute_breakdowns(ranks))
    world.run_on_rank_zero(lambda: write_json(run.directory.breakdown_path, breakdown))
    timer.end_phase("evaluation")
    return results


def _should_fit_reranker(run: LoadedRun) -> bool:
    return run.config.evidence.enabled and len(run.select_fitting_triples()[1]) >= MIN_FITTING_TRIPLES


def is_reranker_up_to_date(run: LoadedRun, results: dict[str, Any]) -> bool:
    """Return whether a finished run's stored reranker, or its absence, matches both its settings and `results`."""
    if not _should_fit_reranker(run):
        return "with_evidence" not in results
    with suppress(UserError):  # a corrupt reranker is refitted
        if stored := run.stored_reranker:
            matches_results = stored.checksum == results.get("with_evidence", {}).get("stage")
            return matches_results and stored.description["settings"] == asdict(run.config.evidence)
    return False


def refresh_results(run: LoadedRun, results: dict[str, Any]) -> None:
    """Update a finished run's reranker and `results.json` to match its settings. The caller holds the run's lock."""
    timer = PhaseTimer()
    evaluation_results = finalize_run(run, results["parameters"], timer)
    earlier_phases = {name: x for name, x in results.get("phase_seconds", {}).items() if name in TRAINING_PHASES}
    evaluation_results["phase_seconds"] = earlier_phases | timer.seconds
    results = {key: value for key, value in results.items() if key != "with_evidence"} | evaluation_results
    run.runtime.world.run_on_rank_zero(lambda: write_json(run.directory.results_path, results))


def refit_reranker(path: str | Path, settings: Settings, runtime: Runtime, stop: StopRequest) -> RunDirectory:
    """Fit the reranker of the finished run at `path`. The `evidence.*` keys of `settings` override the run's own."""
    overrides = {key: value for key, value in settings.items() if key.startswith("evidence.")}
    if rejected := overrides.keys() & {"evidence.enabled", "evidence.hold_back"}:
        raise UsageError(f"{min(rejected)} is a setting for training. Omit it.")
    world = runtime.world
    directory = RunDirectory.from_path(path)
    directory.require_plugins()  # this also rejects a path that is not a run, before a lock file is created there
    with lock_run(directory, world):
        run = LoadedRun.open(
            path, runtime._replace(world=world.make_interruptible(stop)), settings.get("prepare.cache")
        )
        results = world.run_on_rank_zero(lambda: directory.read_matching_results(run.config))
        if not results:
            raise UserError(f"{directory.path} is not finished. Train again to resume it.")
        config = instantiate_config(ResolvedConfig, directory.read_settings() | overrides | {"evidence.enabled": True})
        check_reranker_registered(config)
        run = replace(run, config=config)
        if shortage := describe_fitting_shortage(config, run.task, directory):
            raise UserError(f"Cannot fit a reranker for {directory.path}. {shortage}")
        refresh_results(run, results)
        world.run_on_rank_zero(lambda: directory.write_config(config))
    return directory
