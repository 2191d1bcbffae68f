"""The settings of the loss, the optimiser and the training loop."""

import math
from dataclasses import dataclass, field
from typing import Literal

from wikikg_scale.errors import require


@dataclass(frozen=True)
class LossConfig:
    """The loss and its regularisers.

    Args:
        kind: The loss function: adversarial, softmax, margin-ranking, binary-cross-entropy, or a plugin's. By default
            adversarial for a distance score, and softmax for a dot-product score.
        margin: The margin (gamma) of every loss except softmax. By default 6, or 8 for a dense graph if model.width
            is at least 256.
        temperature: The multiplier of the scores in the softmax loss, or in the softmax that weights the negatives
            of the other losses. With 0, the negatives are weighted uniformly.
        penalty: The coefficient of the mean squared L2 norm of all rows of the entity and relation tables. By default
            0.4 for a distance score, and 0 for a dot-product score.
        l2: The coefficient of the squared L2 norms of a triple's head, relation and tail, averaged over the batch.
        n3: The coefficient of the N3 regulariser: like l2, but it sums the cubed moduli of the real, complex or
            quaternion elements. By default 0, or 0.02 for a dot-product score if no other regulariser is set.
    """

    kind: str | None = None
    margin: float | None = None
    temperature: float = 1.0
    penalty: float | None = None
    l2: float = 0.0
    n3: float | None = None

    def __post_init__(self) -> None:
        for key in ("margin", "temperature", "penalty", "l2", "n3"):
            value = getattr(self, key)
            require(0 <= (value or 0) < math.inf, f"loss.{key} must be finite and at least 0, got {value}.")
        require(
            self.kind != "softmax" or self.temperature > 0,
            f"loss.kind=softmax requires a positive loss.temperature, got {self.temperature}.",
        )


@dataclass(frozen=True)
class OptimiserConfig:
    """The optimiser and its learning-rate schedule.

    Args:
        rule: The optimiser of the sharded entity table: adam, a lazy Adam that follows dense Adam, or row-wise, which
            keeps one second moment for each row and needs a third of the memory. Dense parameters always use Adam.
        rate: The learning rate. By default 0.02 for a dot-product score, and 0.003 for a distance score, or more if
            the run has few steps or a small model.width.
        dense_gain: The learning-rate multiplier of the relations and the other dense parameters.
        schedule: The learning-rate schedule: decay linearly to 0 from `decay_from` (linear), divide by 10 and reset
            the moments at each of `drops` (drops), or stay constant (constant).
        decay_from: The fraction of train.steps at which the linear decay starts.
        drops: The fractions of train.steps at which the learning rate is divided by 10.
        beta1: The decay rate of Adam's first moment.
        beta2: The decay rate of the second moment.
        epsilon: The constant added to the square root of the second moment.
    """

    rule: Literal["row-wise", "adam"] = "row-wise"
    rate: float | None = None
    dense_gain: float = 1.0
    schedule: Literal["linear", "drops", "constant"] = "linear"
    decay_from: float = 0.1
    drops: list[float] = field(default_factory=lambda: [0.5])
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        for key in ("rate", "dense_gain", "epsilon"):
            value = getattr(self, key)
            require(value is None or 0 < value < math.inf, f"optimiser.{key} must be finite and positive, got {value}.")
        require(
            0 <= self.decay_from < 1,
            f"optimiser.decay_from must be a fraction of train.steps in [0, 1), got {self.decay_from}.",
        )
        require(
            all(0 < x < 1 for x in self.drops),
            f"optimiser.drops must be fractions of train.steps in (0, 1), got {self.drops}.",
        )
        require(
            0 <= self.beta1 < 1 and self.beta1**2 < self.beta2 < 1,
            "optimiser.beta1 must be in [0, 1) and optimiser.beta2 in (beta1^2, 1), "
            f"got {self.beta1} and {self.beta2}.",
        )


@dataclass(frozen=True)
class TrainConfig:
    """The length of a run, and its validation and logging intervals.

    Args:
        steps: The number of optimiser steps. The default depends on the graph.
        epochs: The number of passes over the training triples, as an alternative to `steps`.
        validations: The number of evenly spaced validations. The last is at the final step.
        patience: Stop early after this many consecutive validations without a new best MRR. Only validations after
            the learning rate's last drop, or after the midpoint of its decay, count. With 0, never stop early.
        log_every: The number of steps between records in metrics.jsonl. By default 1/100 of the run, at most 1,000.
    """

    steps: int | None = None
    validations: int = 10
    patience: int = 4
    log_every: int | None = None
    epochs: float | None = None

    def __post_init__(self) -> None:
        require(
            self.steps is None or 1 <= self.steps <= 10**8,
            f"train.steps must be from 1 to 100,000,000, got {self.steps}.",
        )
        require(
            self.epochs is None or 0 < self.epochs < math.inf,
            f"train.epochs must be finite and positive, got {self.epochs}.",
        )
        require(self.validations >= 1, f"train.validations must be at least 1, got {self.validations}.")
        require(self.patience >= 0, f"train.patience must be at least 0, got {self.patience}.")
        require(
            self.log_every is None or self.log_every >= 1, f"train.log_every must be at least 1, got {self.log_every}."
        )


@dataclass(frozen=True, kw_only=True)
class ResolvedLossConfig(LossConfig):
    """A `LossConfig` with every default resolved."""

    kind: str = field()
    margin: float = field()
    penalty: float = field()
    n3: float = field()


@dataclass(frozen=True, kw_only=True)
class ResolvedOptimiserConfig(OptimiserConfig):
    """An `OptimiserConfig` with the learning rate resolved."""

    rate: float = field()


@dataclass(frozen=True, kw_only=True)
class ResolvedTrainConfig(TrainConfig):
    """A `TrainConfig` with the number of steps resolved."""

    steps: int = field()
