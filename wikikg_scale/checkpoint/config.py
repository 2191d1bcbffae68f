"""Settings for checkpoint frequency."""

import math
from dataclasses import dataclass

from wikikg_scale.errors import require


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoint frequency. A checkpoint is also saved at each new best validation MRR and at the last step.

    Args:
        every_steps: Save a checkpoint at every multiple of this number of steps.
        every_minutes: Save a checkpoint when this many minutes have passed since the previous one.
    """

    every_steps: int | None = None
    every_minutes: float = 10.0

    def __post_init__(self) -> None:
        require(
            self.every_steps is None or self.every_steps >= 1,
            f"checkpoint.every_steps must be at least 1, not {self.every_steps}.",
        )
        require(
            0 < self.every_minutes < math.inf,
            f"checkpoint.every_minutes must be finite and positive, not {self.every_minutes}.",
        )
