"""Train a run's embeddings to the end of its schedule, from its latest checkpoint or from its initial weights."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.distributed.stop import StopRequest
from wikikg_scale.evaluation.metrics import compute_rank_metrics, compute_split_ranks, sample_validation_rows
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.model import Model
from wikikg_scale.model_builder import build_train_step
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.holdout import exclude_holdout
from wikikg_scale.storage.disk import wrap_write_errors
from wikikg_scale.tables.vectors import Vectors
from wikikg_scale.training.loop import TrainingLoop, ValidationCallback
from wikikg_scale.training.metrics_logger import MetricsLogger
from wikikg_scale.training.progress import Progress
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.state import restore_state
from wikikg_scale.training.step import TrainStep
from wikikg_scale.warm_start.fine_tuning import FineTuningPlan, apply_fine_tuning_plan, plan_fine_tuning
from wikikg_scale.warm_start.from_embeddings import initialise_from_embeddings
from wikikg_scale.warm_start.from_run import initialise_from_run, open_source_run

log = logging.getLogger("wikikg_scale")


@dataclass(frozen=True)
class TrainingJob:
    """The inputs of one launch of a run. The caller holds the lock on the run directory."""

    config: ResolvedConfig
    graph: Graph
    task: Task
    directory: RunDirectory
    runtime: Runtime
    stop: StopRequest
    on_validation: ValidationCallback | None = None


def fit(job: TrainingJob, latest_checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Train, resuming from `latest_checkpoint` if there is one. Return the training entries of `results.json`."""
    config = job.config
    world = job.runtime.world
    progress = (
        Progress.from_dict(latest_checkpoint.progress) if latest_checkpoint else Progress([(0, config.train.steps)])
    )
    progress.set_total_steps(config.train.steps)
    schedule = LearningRateSchedule(config.optimiser, progress.lengths)
    train_step, min_best_step = _initialise_train_step(job, schedule, latest_checkpoint)
    start_step = progress.step
    num_parameters = train_step.model.num_parameters
    log.info(
        "%s %s: %s parameters, %s steps, on %d x %s",
        f"Resuming from step {start_step:,} of" if latest_checkpoint else "Training",
        *(job.directory.path, f"{num_parameters:,}", f"{schedule.total_steps:,}", world.size, world.device.type),
    )
    if not job.task.is_standard:
        log.info("Evaluation task: %s.", job.task.title)
    store = CheckpointStore(job.directory.checkpoint_directory, world)
    validate = _build_validator(job, train_step.model)
    with closing(world.run_on_every_rank(lambda: _open_metrics_logger(job, start_step))) as logger:
        loop = TrainingLoop(
            train_step,
            schedule,
            progress,
            validate,
            store,
            logger,
            config.train,
            config.checkpoint,
            job.on_validation,
            min_best_step,
        )
        if config.init_from and min_best_step == 0 and validate and not latest_checkpoint:
            loop.validate_initial_weights()
        loop.run(job.stop)
    if progress.best_step == 0 and world.is_rank_zero:
        log.warning("No step improved on the validation MRR of the initial weights, so the run keeps those weights.")
    return {
        "parameters": num_parameters,
        **progress.get_results(),
        "planned_steps": schedule.total_steps,
        "lengths": progress.lengths,
        "resumed_from_step": start_step if latest_checkpoint else None,
        "train_seconds": progress.train_seconds or progress.warm_up_seconds,
        "triples_per_second": progress.triples_per_second,
    }


def _initialise_train_step(
    job: TrainingJob, schedule: LearningRateSchedule, latest_checkpoint: Checkpoint | None
) -> tuple[TrainStep, int]:
    """Build the training step, and load its weights from the checkpoint, `init_from` or `init_vectors`, if any.

    Returns:
        The training step, and the first step whose weights may be selected as the best.
    """
    config, graph = job.config, job.graph
    world = job.runtime.world.make_interruptible(job.stop)
    train_graph = (
        world.run_on_every_rank(lambda: exclude_holdout(graph, job.directory)) if config.evidence.hold_back else graph
    )
    train_step = world.run_on_every_rank(lambda: build_train_step(config, train_graph, schedule, job.runtime))
    if latest_checkpoint:
        world.run_and_gather(lambda: restore_state(train_step, latest_checkpoint))
    elif config.init_from:
        source_run = open_source_run(config, graph, job.runtime)
        initialise_from_run(source_run, train_step.model, config, graph)
        world.run_on_rank_zero(lambda: plan_fine_tuning(source_run, config, train_graph).write(job.directory))
    elif embeddings_path := config.init_vectors:
        world.run_and_gather(lambda: initialise_from_embeddings(embeddings_path, train_step.model.encoder))
    plan = world.run_on_every_rank(lambda: FineTuningPlan.read(job.directory)) if config.init_from else None
    if plan is None:
        return train_step, 0
    apply_fine_tuning_plan(plan, train_step, train_graph)
    return train_step, plan.min_best_step


def _build_validator(job: TrainingJob, model: Model) -> Callable[[Vectors], dict[str, float]] | None:
    """Return a function from entity embeddings to validation metrics, or None if there are no validation triples."""
    graph = job.graph
    protocol = job.config.evaluation.protocol
    sample = sample_validation_rows(job.task, protocol, job.config.evaluation.sample, job.config.model.width)

    def validate(embeddings: Vectors) -> dict[str, float]:
        scorer = EmbeddingScorer(
            model.score_backend, model.relations.weights, embeddings, job.runtime.kernels, job.runtime.world
        )
        return compute_rank_metrics(compute_split_ranks(scorer, graph, protocol, "valid", sample, job.task))

    return validate if len(sample) else None


def _open_metrics_logger(job: TrainingJob, start_step: int) -> MetricsLogger:
    path = job.directory.metrics_path
    with wrap_write_errors(path):
        return MetricsLogger(path if job.runtime.world.is_rank_zero else None, start_step, job.config.train.steps)
