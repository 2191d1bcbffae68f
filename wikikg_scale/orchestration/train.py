"""The phases of a run: resolve settings, validate them, initialise the run directory, train, and evaluate.

Every rank executes each phase. The work inside a phase goes through `World`, so that an error or a stop request on
one rank ends all ranks.
"""

import gc
import logging
from contextlib import nullcontext
from typing import Any, NamedTuple

from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.checkpoint.recovery import recover_checkpoint
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings, settings_to_config
from wikikg_scale.diagnostics.gpu_self_test import run_gpu_self_test
from wikikg_scale.diagnostics.memory_estimate import MemoryEstimate
from wikikg_scale.distributed.stop import StopRequest, listen_for_stop
from wikikg_scale.distributed.world import World
from wikikg_scale.errors import require
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.inference.loaded_run import LoadedRun, needs_only_embeddings
from wikikg_scale.machine.capacity import get_rank_memory_limit
from wikikg_scale.machine.runtime import Runtime, get_peak_memory, open_distributed_runtime
from wikikg_scale.machine.timing import PhaseTimer
from wikikg_scale.orchestration.finalization import (
    check_reranker_registered,
    finalize_run,
    is_reranker_up_to_date,
    refresh_results,
)
from wikikg_scale.orchestration.fit import TrainingJob, fit
from wikikg_scale.runs.directory import RunDirectory, get_identity_settings
from wikikg_scale.runs.holdout import create_holdout, describe_fitting_shortage, validate_holdout_size
from wikikg_scale.runs.leakage_guard import reject_leakage
from wikikg_scale.runs.lineage import load_source_lineage, record_inherited_lineage
from wikikg_scale.runs.locking import lock_run, track_run_status
from wikikg_scale.runs.provenance import collect_provenance
from wikikg_scale.runs.resolution import load_stored_settings, resolve_config_and_graph
from wikikg_scale.runs.task import (
    build_run_task,
    load_candidate_labels,
    require_evaluation_triples,
    save_candidate_labels,
)
from wikikg_scale.storage.checksums import write_json
from wikikg_scale.storage.disk import wrap_write_errors
from wikikg_scale.training.loop import ValidationCallback
from wikikg_scale.training.progress import Progress
from wikikg_scale.warm_start.from_embeddings import validate_embeddings_file
from wikikg_scale.warm_start.from_run import select_training_graph

log = logging.getLogger("wikikg_scale")


class _RunPlan(NamedTuple):
    """What a command resolves to, before anything is written."""

    config: ResolvedConfig
    source_graph: Graph  # before a warm start re-splits it
    directory: RunDirectory
    candidates_run: RunDirectory | None  # the run whose copy of `evaluation.among_file` applies


def train(
    explicit_settings: Settings,
    graph: Graph | None = None,
    stop: StopRequest | None = None,
    on_validation: ValidationCallback | None = None,
) -> RunDirectory:
    """Train a run to completion, resuming from its latest checkpoint if there is one. Return its directory.

    Args:
        explicit_settings: The settings that the user gave explicitly.
        graph: Overrides the setting `data`.
        stop: The stop request of a caller that already handles signals.

    Raises:
        Stopped: On a signal, after saving a checkpoint.
    """
    timer = PhaseTimer()
    with (
        nullcontext(stop) if stop else listen_for_stop() as stop,
        open_distributed_runtime(settings_to_config(explicit_settings).runtime) as runtime,
    ):
        # These phases write nothing to the run directory. So a signal can interrupt them at any point, and after an
        # error the corrected command can use the same directory.
        interruptible_runtime = _make_interruptible(runtime, stop)
        plan = _resolve_plan(explicit_settings, graph, interruptible_runtime.world)
        _validate_ranks(plan, interruptible_runtime)
        candidates = interruptible_runtime.world.run_on_rank_zero(lambda: _validate_input_files(plan))
        job = _create_job(plan, candidates, runtime, stop, on_validation)

        with lock_run(plan.directory, runtime.world):
            runtime.world.run_on_rank_zero(lambda: _initialise_directory(job, plan.source_graph, candidates))
            with track_run_status(plan.directory, runtime.world):
                timer.end_phase("preparation")
                _complete_run(job, timer)
    return plan.directory


def _make_interruptible(runtime: Runtime, stop: StopRequest) -> Runtime:
    return runtime._replace(world=runtime.world.make_interruptible(stop))


def _resolve_plan(explicit_settings: Settings, graph: Graph | None, world: World) -> _RunPlan:
    """Rank 0 reads the stored settings, so that all ranks resolve the same ones. Each rank opens the graph itself."""
    stored = world.run_on_rank_zero(lambda: load_stored_settings(explicit_settings))
    config, source_graph = world.run_on_every_rank(lambda: resolve_config_and_graph(explicit_settings, stored, graph))
    check_reranker_registered(config)
    candidates_run = None if "evaluation.among_file" in explicit_settings else stored.directory
    return _RunPlan(config, source_graph, RunDirectory.from_config(config, source_graph), candidates_run)


def _validate_ranks(plan: _RunPlan, runtime: Runtime) -> None:
    """Check that all ranks resolved the same run, that each has enough memory, and that each GPU passes its test."""
    config, graph, world = plan.config, plan.source_graph, runtime.world
    fingerprint = graph.checksum, config.train.steps, get_identity_settings(config)
    rank_reports = world.run_and_gather(lambda: (fingerprint, get_rank_memory_limit(world.device)))

    def validate_reports() -> None:
        require(
            all(other == fingerprint for other, _ in rank_reports),
            "The ranks differ in graph or settings. Give all nodes the same files.",
        )
        if not plan.directory.read_matching_results(config):  # a finished run allocates no training state
            min_capacity = min(capacity for _, capacity in rank_reports)
            MemoryEstimate(config, graph, world.size, world.device.type).check_capacity(min_capacity)

    world.run_on_rank_zero(validate_reports)
    run_gpu_self_test(config, runtime, graph)


def _validate_input_files(plan: _RunPlan) -> list[str] | None:
    """Check the files `init_vectors` and `evaluation.among_file`, and return the candidate labels of the latter."""
    config = plan.config
    if config.init_vectors and not plan.directory.metadata_path.exists():
        validate_embeddings_file(config.init_vectors, plan.source_graph, config.model.width)
    return load_candidate_labels(config, plan.source_graph, plan.candidates_run)


def _create_job(
    plan: _RunPlan,
    candidates: list[str] | None,
    runtime: Runtime,
    stop: StopRequest,
    on_validation: ValidationCallback | None,
) -> TrainingJob:
    """Select the training graph and the evaluation task, and check that their splits are large enough."""
    graph = select_training_graph(plan.config, plan.source_graph, plan.directory, runtime)
    task = build_run_task(plan.config, graph, candidates)
    require_evaluation_triples(task)
    validate_holdout_size(plan.config, graph)
    return TrainingJob(plan.config, graph, task, plan.directory, runtime, stop, on_validation)


def _initialise_directory(job: TrainingJob, source_graph: Graph, candidates: list[str] | None) -> None:
    """Write the files that define the run, or check that the existing ones define the same run."""
    job.directory.initialise_run(job.config, job.graph, source_graph)
    save_candidate_labels(candidates, job.config, job.directory)
    create_holdout(job.config, job.task, job.directory)
    if job.config.evidence.enabled and (shortage := describe_fitting_shortage(job.config, job.task, job.directory)):
        log.info("This run gets no reranker. %s", shortage)


def _complete_run(job: TrainingJob, timer: PhaseTimer) -> None:
    world = job.runtime.world
    latest = recover_checkpoint(CheckpointStore(job.directory.checkpoint_directory, world))
    if results := world.run_on_rank_zero(lambda: _load_or_archive_results(job, latest)):
        log.info("%s is finished already.", job.directory.path)
        if latest:
            _apply_reranker_settings(job, results)
        return
    if latest is None:
        world.run_on_rank_zero(lambda: _record_source_lineage(job))
    results = fit(job, latest)
    timer.end_phase("training")
    _evaluate_and_save(job, results, timer)


def _record_source_lineage(job: TrainingJob) -> None:
    """Store what the initial weights were trained on, so that the run does not depend on their source."""
    if lineage := load_source_lineage(job.config, job.graph):
        # A restarted run without a checkpoint keeps its split, but the source may have been replaced in the meantime.
        reject_leakage(lineage, job.graph)
        record_inherited_lineage(lineage, job.graph, job.directory)


def _load_or_archive_results(job: TrainingJob, latest: Checkpoint | None) -> dict[str, Any] | None:
    """Return the stored results if they match `train.steps` and the latest checkpoint. Archive stale ones."""
    directory = job.directory
    results = directory.read_matching_results(job.config)
    expected = Progress.from_dict(latest.progress).get_results() if latest else {}
    if results and all(results.get(key) == value for key, value in expected.items()):
        return results
    if directory.results_path.exists():
        with wrap_write_errors(directory.path):
            directory.results_path.replace(directory.path / "results.previous.json")
    return None


def _open_best_weights(job: TrainingJob) -> LoadedRun:
    return LoadedRun.open(job.directory.path, _make_interruptible(job.runtime, job.stop), job.graph.cache_directory)


def _apply_reranker_settings(job: TrainingJob, results: dict[str, Any]) -> None:
    """Refit or remove a finished run's reranker if the settings `evidence.*`, which may change, no longer match it."""
    run = _open_best_weights(job)
    if not run.runtime.world.run_on_rank_zero(lambda: is_reranker_up_to_date(run, results)):
        refresh_results(run, results)


def _evaluate_and_save(job: TrainingJob, results: dict[str, Any], timer: PhaseTimer) -> None:
    """Add the final metrics and the provenance to the `results` of training, and write `results.json`."""
    world = job.runtime.world
    gc.collect()  # frees the training table before the best checkpoint is loaded
    results |= finalize_run(_open_best_weights(job), results["parameters"], timer)
    results |= {
        "phase_seconds": timer.seconds,
        "peak_memory_bytes": get_peak_memory(world),
        **collect_provenance(job.config, job.graph, world),
    }

    def save_results() -> None:
        CheckpointStore(job.directory.checkpoint_directory, world).prune_finished_run(needs_only_embeddings(job.config))
        write_json(job.directory.results_path, results)

    world.run_on_rank_zero(save_results)
