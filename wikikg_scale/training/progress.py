"""The training loop's state. Together with the weights and the optimiser state, it is all that resuming needs."""

from dataclasses import dataclass, field, fields
from typing import Any

from wikikg_scale.training.schedule import ScheduleSegment


@dataclass
class Progress:
    """Counters that are saved in each checkpoint. A field's `key` is its stored name, and must not change.

    Attributes:
        lengths: The segments of the learning-rate schedule.
        step: The number of completed steps.
        best_step: The step with the best validation MRR.
        best_mrr: That MRR.
        lost_best_step: A best step whose checkpoint was found to be corrupt.
        stale_validation_count: Consecutive validations without a new best that count towards early stopping.
        train_seconds: The time spent in steps, except each process's first step, which compiles kernels.
        triple_count: The number of triples in those steps.
        warm_up_seconds: The time of the latest process's first step.
        warm_up_triples: The number of triples in that step.
        loss_sum: The sum of the losses of the steps after `last_logged_step`.
        last_logged_step: The step of the last training record in the metrics file.
        stopped_by_callback: Whether the validation callbackended the run.
    """

    lengths: list[ScheduleSegment] = field(metadata={"key": "lengths"})
    step: int = field(default=0, metadata={"key": "step"})
    best_step: int | None = field(default=None, metadata={"key": "best_step"})
    best_mrr: float | None = field(default=None, metadata={"key": "best_mrr"})
    lost_best_step: int | None = field(default=None, metadata={"key": "lost_best_step"})
    stale_validation_count: int = field(default=0, metadata={"key": "stale"})
    train_seconds: float = field(default=0.0, metadata={"key": "seconds"})
    triple_count: int = field(default=0, metadata={"key": "triples"})
    warm_up_seconds: float = field(default=0.0, metadata={"key": "warm_up_seconds"})
    warm_up_triples: int = field(default=0, metadata={"key": "warm_up_triples"})
    loss_sum: float = field(default=0.0, metadata={"key": "loss"})
    last_logged_step: int = field(default=0, metadata={"key": "recorded_step"})
    stopped_by_callback: bool = field(default=False, metadata={"key": "ended"})

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Progress":
        """Load a checkpoint's `progress`. A key that an older release did not store takes its default."""
        names = {item.metadata["key"]: item.name for item in fields(cls)}
        return cls(**{names[key]: value for key, value in stored.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by their keys in a checkpoint."""
        return {item.metadata["key"]: getattr(self, item.name) for item in fields(self)}

    def set_total_steps(self, total_steps: int) -> None:
        """If `total_steps` differs from the current total, start a new schedule segment and reset early stopping."""
        if self.lengths[-1][1] != total_steps:
            self.lengths = [*self.lengths, (self.step, total_steps)]
            self.stale_validation_count = 0
            self.stopped_by_callback = False

    def get_results(self) -> dict[str, int | None]:
        """Return the entries `steps`, `best_step` and `lost_best_step` of `results.json`."""
        best_step = self.step if self.best_step is None else self.best_step
        return {"steps": self.step, "best_step": best_step, "lost_best_step": self.lost_best_step}

    @property
    def triples_per_second(self) -> float:
        """The throughput without the warm-up step, or that of the warm-up step if there has been no other."""
        if self.triple_count:
            return self.triple_count / self.train_seconds
        return self.warm_up_triples and self.warm_up_triples / self.warm_up_seconds

    def record_steps(self, loss_sum: float, triple_count: int, seconds: float, warmed_up: bool) -> None:
        self.loss_sum += loss_sum
        if warmed_up:
            self.train_seconds, self.triple_count = self.train_seconds + seconds, self.triple_count + triple_count
        else:
            self.warm_up_seconds, self.warm_up_triples = seconds, triple_count

    def pop_mean_loss(self) -> float:
        """Return the mean loss of the steps since the last call, even across a restart, and reset the sum."""
        mean_loss = self.loss_sum / (self.step - self.last_logged_step)
        self.loss_sum = 0.0
        self.last_logged_step = self.step
        return mean_loss

    def record_validation(self, mrr: float, counts_towards_patience: bool) -> None:
        if self.best_mrr is None or mrr > self.best_mrr:
            self.best_step = self.step
            self.best_mrr = mrr
            self.stale_validation_count = 0
        else:
            self.stale_validation_count += counts_towards_patience
