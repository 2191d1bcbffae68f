"""Measure the wall-clock time of a command's phases."""

import time


class PhaseTimer:
    """Attributes all time since its creation to consecutive phases.

    Attributes:
        seconds: The total of each phase, in order of first occurrence.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._phase_start = time.perf_counter()

    def end_phase(self, name: str) -> None:
        """Add the time since the previous phase ended to `name`."""
        now = time.perf_counter()
        self.seconds[name] = self.seconds.get(name, 0) + now - self._phase_start
        self._phase_start = now
