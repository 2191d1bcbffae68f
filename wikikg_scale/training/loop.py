"""The training loop: step, log, validate, save."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from wikikg_scale.checkpoint.config import CheckpointConfig
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.distributed.stop import Stopped, StopRequest
from wikikg_scale.errors import DivergedError
from wikikg_scale.tables.vectors import Vectors
from wikikg_scale.training.config import TrainConfig
from wikikg_scale.training.metrics_logger import MetricsLogger
from wikikg_scale.training.progress import Progress
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.state import collect_checkpoint_arrays
from wikikg_scale.training.step import TrainStep
from wikikg_scale.training.sync_scheduler import SyncDecision, SyncScheduler

log = logging.getLogger("wikikg_scale")

ValidationCallback = Callable[[dict[str, float]], object]
"""Called on rank 0 with each validation's `step`, `seconds` and metrics. Returning a true value ends the run."""


@dataclass
class TrainingLoop:
    train_step: TrainStep
    schedule: LearningRateSchedule
    progress: Progress
    validate: Callable[[Vectors], dict[str, float]] | None  # None if the graph has no validation split
    store: CheckpointStore
    metrics_logger: MetricsLogger
    config: TrainConfig
    checkpoint_config: CheckpointConfig
    on_validation: ValidationCallback | None = None
    min_best_step: int = 0  # earlier validations are logged, but neither select weights nor count towards patience

    def validate_initial_weights(self) -> None:
        """Validate and save step 0 as the best so far, so that the run never ends worse than it began."""
        embeddings = self.train_step.model.encoder.vectors()
        self._run_validation(embeddings)
        self._save_checkpoint(embeddings)

    def run(self, stop: StopRequest) -> None:
        """Train until `is_finished`. On a stop request, save at the same step on all ranks, and raise an exception."""
        progress = self.progress
        warmed_up = False  # the first step compiles kernels, so it is timed separately
        scheduler = SyncScheduler(self.store.world, stop, 60 * self.checkpoint_config.every_minutes)
        while not self.is_finished:
            log_step = self._get_next_log_step()
            start_time = time.perf_counter()
            decision = self._run_steps(log_step if warmed_up else progress.step + 1, scheduler)
            self._update_progress(start_time, warmed_up, should_log=progress.step == log_step)
            warmed_up = True
            is_save_step = progress.step % (self.checkpoint_config.every_steps or math.inf) == 0
            if self._validate_and_save(decision.should_save or is_save_step):
                scheduler.reset_save_timer()
            if decision.stop_signal:
                log.info("Saved a checkpoint at step %s.", f"{progress.step:,}")
                raise Stopped(decision.stop_signal)

    @property
    def is_finished(self) -> bool:
        """Whether the callback, the step limit or early stopping has ended the run."""
        progress = self.progress
        return (
            progress.stopped_by_callback
            or progress.step >= self.schedule.total_steps
            or 0 < self.config.patience <= progress.stale_validation_count
        )

    def _get_next_validation_step(self, after_step: int) -> int:
        total_steps = self.schedule.total_steps
        validation_count = self.config.validations
        return -(-(after_step * validation_count // total_steps + 1) * total_steps // validation_count)

    def _get_next_log_step(self) -> int:
        """Return the next step at which a metrics record, a periodic checkpoint or a validation is due."""
        step = self.progress.step
        log_interval = self.config.log_every or min(-(-self.schedule.total_steps // 100), 1000)
        intervals = log_interval, self.checkpoint_config.every_steps
        return min(self._get_next_validation_step(step), *((step // x + 1) * x for x in intervals if x))

    def _run_steps(self, last_step: int, scheduler: SyncScheduler) -> SyncDecision:
        """Train until `last_step`, or until the ranks decide to save. Between syncs nothing waits for the device."""
        progress = self.progress
        while True:
            steps = range(progress.step + 1, min(progress.step + scheduler.interval_steps, last_step) + 1)
            start_time = time.perf_counter()
            for step in steps:
                self.train_step.step(step)
                self.metrics_logger.advance_progress_bar()
            progress.step = steps[-1]
            decision = scheduler.synchronise((time.perf_counter() - start_time) / len(steps))
            if decision.should_save or progress.step == last_step:
                return decision

    def _update_progress(self, start_time: float, warmed_up: bool, should_log: bool) -> None:
        progress = self.progress
        loss_sum, triple_count = self.train_step.pop_totals()
        seconds = time.perf_counter() - start_time
        if not math.isfinite(loss_sum):
            error = DivergedError(
                f"Training diverged: the loss is {loss_sum} by step {progress.step:,}. Lower optimiser.rate. "
                "Earlier checkpoints are unchanged."
            )
            error.on_all_ranks = True  # `loss_sum` is all-reduced
            raise error
        progress.record_steps(loss_sum, triple_count, seconds, warmed_up)
        if should_log:
            mean_loss = progress.pop_mean_loss()
            throughput = triple_count / seconds if warmed_up else progress.triples_per_second
            self.store.world.run_on_rank_zero(
                lambda: self.metrics_logger.log_training(progress.step, progress.train_seconds, mean_loss, throughput)
            )

    def _validate_and_save(self, should_save: bool) -> bool:
        """Validate if due. Save if `should_save`, at the last step, or after a new best. Return whether it saved."""
        progress = self.progress
        should_validate = (
            self.validate is not None and self._get_next_validation_step(progress.step - 1) == progress.step
        )
        if not (should_validate or should_save or self.is_finished):
            return False
        embeddings = self.train_step.model.encoder.vectors()
        if should_validate:
            self._run_validation(embeddings)
        should_save = should_save or self.is_finished or progress.best_step == progress.step
        if should_save:
            self._save_checkpoint(embeddings)
        return should_save

    def _run_validation(self, embeddings: Vectors) -> None:
        assert self.validate is not None
        progress = self.progress
        metrics = self.validate(embeddings)
        if progress.step >= self.min_best_step:
            progress.record_validation(metrics["mrr"], progress.step > self.schedule.early_stopping_start)

        def report_metrics() -> bool:
            self.metrics_logger.log_validation(progress.step, progress.train_seconds, metrics)
            record = {"step": progress.step, "seconds": progress.train_seconds, **metrics}
            return bool(self.on_validation and self.on_validation(record))

        progress.stopped_by_callback = self.store.world.run_on_rank_zero(report_metrics)

    def _save_checkpoint(self, embeddings: Vectors) -> None:
        self.store.save(
            self.progress.step, collect_checkpoint_arrays(self.train_step, embeddings), self.progress.to_dict()
        )
