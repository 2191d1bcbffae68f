"""Schedule the points at which the ranks synchronise to decide whether to save or stop.

The schedule depends on wall-clock time, so nothing that it decides may affect the trained weights.
"""

import time
from typing import NamedTuple

from wikikg_scale.distributed.stop import StopRequest
from wikikg_scale.distributed.world import World

SYNC_INTERVAL_SECONDS = 0.5
MAX_INTERVAL_GROWTH = 4
"""A GPU's first steps are enqueued faster than they run, so their timing must not be extrapolated far."""


class SyncDecision(NamedTuple):
    stop_signal: int  # the number of the signal that requested a stop, or 0
    should_save: bool


class SyncScheduler:
    """Adapts `interval_steps`, the maximum number of steps until the next sync, to about SYNC_INTERVAL_SECONDS."""

    def __init__(self, world: World, stop: StopRequest, save_interval_seconds: float) -> None:
        self.world, self.stop, self.save_interval_seconds = world, stop, save_interval_seconds
        self.interval_steps = 1
        self.last_save_time = time.monotonic()

    def synchronise(self, seconds_per_step: float) -> SyncDecision:
        """Return the same decision on every rank. In a single process this does not wait for the device."""
        interval = max(int(min(SYNC_INTERVAL_SECONDS / seconds_per_step, MAX_INTERVAL_GROWTH * self.interval_steps)), 1)
        is_save_due = time.monotonic() - self.last_save_time > self.save_interval_seconds
        signals, saves_due, intervals = zip(
            *self.world.all_gather_object((self.stop.signal_number, is_save_due, interval)), strict=True
        )
        self.interval_steps = min(intervals)
        return SyncDecision(max(signals), any(signals) or any(saves_due))

    def reset_save_timer(self) -> None:
        self.last_save_time = time.monotonic()
