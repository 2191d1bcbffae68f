"""Scheduling policy for gloo's socket threads. Affects Linux only."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def configure_gloo_threads() -> None:
    """Set gloo's socket threads to SCHED_BATCH, so that they do not preempt another thread on wake-up.

    They spin on a lock. After preempting the lock's holder, they would spin on its core for a whole time slice.
    """
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):  # the thread has exited, or a sandbox forbids the call
                if (thread / "comm").read_bytes().startswith(b"gloo_tcp"):
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
