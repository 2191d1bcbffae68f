"""The learning-rate schedule."""

from dataclasses import dataclass

import numpy as np

from wikikg_scale.kernels.interface import OptimiserParams
from wikikg_scale.kernels.schedule_table import build_schedule_table
from wikikg_scale.training.config import ResolvedOptimiserConfig
from wikikg_scale.training.step_counter import StepCounter

ScheduleSegment = tuple[int, int]
"""`(start_step, total_steps)`: after `start_step` completed steps, follow the schedule of a run of `total_steps`."""


@dataclass(frozen=True)
class LearningRateSchedule:
    """The learning rate of every step. A run has one segment, plus one for each resume that changed `train.steps`."""

    config: ResolvedOptimiserConfig
    segments: list[ScheduleSegment]

    @property
    def total_steps(self) -> int:
        return self.segments[-1][1]

    @property
    def early_stopping_start(self) -> int:
        """The step of the learning rate's last drop, or at which it has halved. Earlier plateaus are uninformative."""
        config = self.config
        fraction = {"linear": (1 + config.decay_from) / 2, "drops": max(config.drops, default=0), "constant": 0}
        return int(fraction[config.schedule] * self.total_steps)

    def compute_learning_rates(self) -> np.ndarray:
        """Return the learning rates [total_steps]. A later segment leaves those of the completed steps unchanged."""
        learning_rates = np.empty(0)
        for start_step, total_steps in self.segments:
            segment_rates = self._compute_single_segment(total_steps)
            learning_rates = np.concatenate([learning_rates[:start_step], segment_rates[start_step:]])
        return learning_rates

    def _compute_single_segment(self, total_steps: int) -> np.ndarray:
        config = self.config
        step_index = np.arange(total_steps)
        if config.schedule == "linear":
            return config.rate * np.minimum(1, (1 - step_index / total_steps) / (1 - config.decay_from))
        drop_steps = sorted(int(x * total_steps) for x in config.drops) if config.schedule == "drops" else []
        return config.rate * 0.1 ** np.searchsorted(drop_steps, step_index, side="right")

    def build_optimiser_params(self, step_counter: StepCounter) -> OptimiserParams:
        """Tabulate the schedule for the optimiser kernels, on the device of `step_counter`, which indexes the table."""
        config = self.config
        learning_rates = self.compute_learning_rates()
        reset_steps = (np.flatnonzero(np.diff(learning_rates)) + 1).tolist() if config.schedule == "drops" else []
        table = build_schedule_table(learning_rates, reset_steps, config.beta1, config.beta2)
        return OptimiserParams(table.to(step_counter.tensor.device), step_counter.tensor, config.epsilon)
