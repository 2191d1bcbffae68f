"""The number of completed optimiser steps."""

import torch


class StepCounter:
    """Counts completed steps in a device tensor, which `TrainStep` increments and every optimiser reads.

    The optimiser kernels index the learning-rate table by `tensor`. It is only ever updated in place, so a captured
    CUDA graph reads the current count and replays the increment without synchronising with the host.
    """

    def __init__(self, device: torch.device, completed_steps: int = 0) -> None:
        self.tensor = torch.full((1,), completed_steps, dtype=torch.int64, device=device)

    def __int__(self) -> int:
        """Return the count. This synchronises with the device."""
        return int(self.tensor)

    def increment(self) -> None:
        self.tensor.add_(1)

    def set_count(self, completed_steps: int) -> None:
        self.tensor.fill_(completed_steps)
