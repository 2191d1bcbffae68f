"""Run a trial: train a model only to measure its validation MRR. No file is kept and the test split is not used."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.diagnostics.gpu_self_test import run_gpu_self_test
from wikikg_scale.diagnostics.memory_estimate import MemoryEstimate
from wikikg_scale.distributed.stop import StopRequest
from wikikg_scale.errors import DivergedError
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.capacity import get_rank_memory_limit
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.orchestration.fit import TrainingJob, fit
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.storage.disk import remove_path

log = logging.getLogger("wikikg_scale")


@dataclass(frozen=True)
class TrialRunner:
    task: Task
    runtime: Runtime
    stop: StopRequest
    scratch_directory: Path

    @property
    def graph(self) -> Graph:
        return self.task.graph

    def train(
        self, config: ResolvedConfig, should_prune: Callable[[list[float]], bool] = lambda _: False
    ) -> list[float]:
        """Train and return the MRR of each validation. Stop early on divergence, or if `should_prune(mrrs)` is true."""
        mrrs: list[float] = []

        def on_validation(record: dict[str, float]) -> bool:
            mrrs.append(record["mrr"])
            return should_prune(mrrs)

        with suppress(DivergedError), self._create_job(config, on_validation) as job:
            fit(job, None)
        return mrrs

    def has_memory_for(self, config: ResolvedConfig) -> bool:
        device = self.runtime.world.device
        return MemoryEstimate(config, self.graph, 1, device.type).peak_bytes <= get_rank_memory_limit(device)

    def measure_seconds_per_step(self, config: ResolvedConfig) -> float:
        with self._create_job(config, None) as job:
            return fit(job, None)["train_seconds"] / max(config.train.steps - 1, 1)

    @contextmanager
    def _create_job(
        self, config: ResolvedConfig, on_validation: Callable[[dict[str, float]], bool] | None
    ) -> Iterator[TrainingJob]:
        run_gpu_self_test(config, self.runtime, self.graph)
        remove_path(self.scratch_directory)
        directory = RunDirectory(self.scratch_directory)
        directory.create_directory()
        previous_level = log.level
        log.setLevel(logging.WARNING)
        try:
            yield TrainingJob(config, self.graph, self.task, directory, self.runtime, self.stop, on_validation)
        finally:
            log.setLevel(previous_level)
            remove_path(self.scratch_directory)
            gc.collect()  # frees this trial's table before the next one is allocated
