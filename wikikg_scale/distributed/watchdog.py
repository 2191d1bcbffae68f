"""Detect a frozen or deadlocked rank and terminate the job, so that a restart can resume it.

Background threads on each rank write a heartbeat to the rendezvous store and read those of the other ranks. This needs
no collective, so it continues while the rank is blocked in a collective or waits for its GPU.
"""

import json
import logging
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from wikikg_scale.errors import require

log = logging.getLogger("wikikg_scale")

TIMEOUT_VARIABLE = "WIKIKG_SCALE_PATIENCE"
"""The environment variable that sets the heartbeat timeout, in seconds."""
TIMEOUT_TICKS = 40
"""Heartbeat intervals per timeout. Counting ticks and not wall time lets a job survive a suspension of all ranks."""
LONG_TIMEOUT_FACTOR = 3
"""Multiplies the timeout during start-up and long tasks, where a library may hold the GIL."""
MIN_BUSY_FRACTION = 0.05
"""The CPU utilisation above which a CPU rank counts as active."""
PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def get_timeout_seconds() -> float:
    value = os.environ.get(TIMEOUT_VARIABLE) or "120"
    require(
        value.replace(".", "", 1).isdecimal() and float(value) > 0,
        f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {value!r}.",
    )
    return float(value)


class Heartbeat(NamedTuple):
    """The status that a rank publishes at each tick."""

    sequence_number: int = 0
    host: str = "an unknown host"
    collective_count: int = 0  # collectives started; the rank that blocks the others has the lowest count
    stack_frame: str = ""
    active_ticks: int = 0  # the number of ticks in which the rank showed activity
    in_long_task: bool = False
    failure: str = ""  # the diagnosis, once this rank has decided to terminate the job


class HangDetector:
    """Decides from the heartbeats of all ranks, one set per tick, whether the job hangs."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.rank = rank
        self.heartbeats: Sequence[Heartbeat] = [Heartbeat()] * world_size
        self.ticks_since_heartbeat = [0] * world_size  # per rank
        self.ticks_since_activity = 0  # on any rank
        self.ticks_since_collective = 0  # on any rank

    def record_heartbeats(self, heartbeats: Sequence[Heartbeat]) -> None:
        pairs = list(zip(self.heartbeats, heartbeats, strict=True))
        for rank, (old, new) in enumerate(pairs):
            self.ticks_since_heartbeat[rank] = (
                self.ticks_since_heartbeat[rank] + 1 if new.sequence_number == old.sequence_number else 0
            )
        was_active = any(new.active_ticks != old.active_ticks or new.in_long_task for old, new in pairs)
        self.ticks_since_activity = 0 if was_active else self.ticks_since_activity + 1
        started_collective = any(new.collective_count != old.collective_count for old, new in pairs)
        self.ticks_since_collective = 0 if started_collective else self.ticks_since_collective + 1
        self.heartbeats = heartbeats

    def diagnose_failure(self) -> str | None:
        """Return the reason to terminate the job, or None if there is none."""
        for heartbeat in self.heartbeats:
            if heartbeat.failure:
                return heartbeat.failure
        # If this rank cannot read back its own heartbeat, the store is down and the other heartbeats are stale.
        if self.ticks_since_heartbeat[self.rank] > TIMEOUT_TICKS // 2:
            timed_out = self.ticks_since_heartbeat[self.rank] >= TIMEOUT_TICKS
            return (
                f"Store timeout: rank {self.rank} has no response from the node of rank 0, {self.heartbeats[0].host}"
                if timed_out
                else None
            )
        missing_ranks = [
            rank
            for rank, heartbeat in enumerate(self.heartbeats)
            if self.ticks_since_heartbeat[rank]
            >= TIMEOUT_TICKS * (LONG_TIMEOUT_FACTOR if heartbeat.in_long_task else 1)
        ]
        if missing_ranks:
            return f"Heartbeat timeout: no heartbeat from {self.describe_ranks(missing_ranks)}"
        if self.ticks_since_activity < TIMEOUT_TICKS or max(self.ticks_since_heartbeat) > TIMEOUT_TICKS // 2:
            return None
        if self.find_stragglers():
            return f"Progress timeout: no activity on {self.describe_ranks(self.find_stragglers())}"
        stack_frame = self.heartbeats[self.rank].stack_frame
        return (
            f"Progress timeout: every rank is blocked, rank {self.rank} in {stack_frame}, "
            "so a GPU or the network has failed"
        )

    def find_stragglers(self) -> list[int]:
        """Return the ranks that the others wait for: those that have started the fewest collectives."""
        counts = [heartbeat.collective_count for heartbeat in self.heartbeats]
        return [rank for rank, count in enumerate(counts) if count == min(counts) < max(counts)]

    def describe_ranks(self, ranks: list[int]) -> str:
        return "; ".join(
            f"rank {x} on {self.heartbeats[x].host}, last stack frame {self.heartbeats[x].stack_frame}" for x in ranks
        )


class Watchdog:
    """Monitors the thread that creates it. The caller appends the process group to `groups` once it exists."""

    def __init__(
        self, store: dist.Store, rank: int, world_size: int, groups: list[dist.ProcessGroup], on_cpu: bool
    ) -> None:
        # A separate connection, because the monitored thread holds the lock of `store` while it blocks on a key.
        self._store = dist.PrefixStore("heartbeat", store.clone())  # type: ignore[attr-defined]
        self._rank = rank
        self._world_size = world_size
        self._groups = groups
        self._on_cpu = on_cpu
        self._monitored_thread = threading.get_ident()
        self._tick_seconds = get_timeout_seconds() / TIMEOUT_TICKS
        self._long_task_depth = 0
        self._heartbeats = [Heartbeat()] * world_size
        self._failure = ""
        self._done = threading.Event()

    @contextmanager
    def monitor_ranks(self) -> Iterator[None]:
        """Run the watchdog within the block. Detection has its own thread, since a call to a frozen store blocks."""
        threads = [
            threading.Thread(target=loop, daemon=True) for loop in (self._detect_hangs, self._exchange_heartbeats)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._done.set()
            for thread in threads:
                thread.join(TIMEOUT_TICKS * self._tick_seconds)

    @contextmanager
    def allow_long_task(self) -> Iterator[None]:
        """Suspend the progress timeout within the block, which may wait for a disk. Heartbeats are still required."""
        self._long_task_depth += 1
        try:
            yield
        finally:
            self._long_task_depth -= 1

    def _exchange_heartbeats(self) -> None:
        keys = [str(rank) for rank in range(self._world_size)]
        with suppress(dist.DistError):  # the store is down, which the detector observes as missing heartbeats
            for heartbeat in self._generate_heartbeats():
                self._store.set(keys[self._rank], json.dumps(heartbeat))
                if heartbeat.sequence_number == 1:
                    for key in keys:  # so that `multi_get` never blocks on a rank that has not started
                        self._store.compare_set(key, "", json.dumps(Heartbeat()))
                self._heartbeats = [Heartbeat(*json.loads(text)) for text in self._store.multi_get(keys)]
                if self._done.wait(self._tick_seconds):
                    return

    def _generate_heartbeats(self) -> Iterator[Heartbeat]:
        """Yield this rank's heartbeats. Activity is a new collective, a new stack frame, disk I/O or CPU use."""
        heartbeat = Heartbeat(host=socket.gethostname())
        disk_blocks = 0
        cpu_seconds = 0.0
        while True:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            # A private method, because PyTorch has no public count of a group's collectives. Counting at the call
            # sites would miss the all-reduces that DDP starts from C++, and so miss a rank that hangs before backward.
            collective_count = sum(group._get_sequence_number_for_group() for group in self._groups)  # type: ignore[attr-defined]
            stack_frame = _describe_stack_frame(self._monitored_thread)
            # A rank busy-waits for its GPU, so CPU use indicates progress only on a CPU rank.
            used_cpu = (
                self._on_cpu and usage.ru_utime + usage.ru_stime - cpu_seconds > MIN_BUSY_FRACTION * self._tick_seconds
            )
            used_disk = usage.ru_inblock + usage.ru_oublock != disk_blocks
            advanced = (collective_count, stack_frame) != (heartbeat.collective_count, heartbeat.stack_frame)
            heartbeat = heartbeat._replace(
                sequence_number=heartbeat.sequence_number + 1,
                collective_count=collective_count,
                stack_frame=stack_frame,
                active_ticks=heartbeat.active_ticks + (used_cpu or used_disk or advanced),
                in_long_task=self._long_task_depth > 0,
                failure=self._failure,
            )
            disk_blocks = usage.ru_inblock + usage.ru_oublock
            cpu_seconds = usage.ru_utime + usage.ru_stime
            yield heartbeat

    def _detect_hangs(self) -> None:
        detector = HangDetector(self._rank, self._world_size)
        while not self._done.wait(self._tick_seconds):
            detector.record_heartbeats(self._heartbeats)
            if failure := detector.diagnose_failure():
                self._exit_process(failure)
            if self._rank == 0 and detector.ticks_since_collective == 2 * TIMEOUT_TICKS and detector.find_stragglers():
                log.warning("Still waiting for %s.", detector.describe_ranks(detector.find_stragglers()))

    def _exit_process(self, failure: str) -> None:
        """Report `failure` and exit without cleanup.

        The monitored thread cannot be interrupted, and may hold any lock, including that of `sys.stderr`.
        """
        advice = (
            "Terminating the job; run the same command to resume it. "
            f"The timeout, ${TIMEOUT_VARIABLE}, is {TIMEOUT_TICKS * self._tick_seconds:g} s."
        )
        with suppress(OSError):
            os.write(2, f"error: {failure}. {advice}\n".encode())
        self._failure = failure
        time.sleep(1 + 4 * self._tick_seconds)  # lets the peers read the diagnosis before the connection closes
        os._exit(1)


def _describe_stack_frame(thread_id: int) -> str:
    """Describe a thread's current frame and, if that is in another package, the innermost frame in this one."""
    frame = sys._current_frames().get(thread_id)
    descriptions: list[str] = []
    while frame:
        code = frame.f_code
        in_package = code.co_filename.startswith(PACKAGE_DIRECTORY)
        if in_package or not descriptions:
            descriptions.append(f"{code.co_name} ({Path(code.co_filename).name}:{frame.f_lineno})")
        frame = None if in_package else frame.f_back
    return " called from ".join(descriptions)
