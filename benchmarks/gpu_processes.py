"""Run functions in separate processes with timeouts, so that one failure does not lose the other results."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, cast

from tests.ranks import FORKSERVER_CONTEXT

LOG_TAIL_CHARACTERS = 4000


class Part(NamedTuple):
    """A named unit of the GPU check, selectable with `--only`."""

    name: str
    timeout: float  # in seconds
    function: Callable[[], dict[str, Any]]
    reserves_time: bool = False  # if set, it gets its full timeout even when the shared budget is exhausted


class PartResult(NamedTuple):
    name: str
    elapsed_seconds: float
    metrics: dict[str, Any]
    failure: str | None  # the cause, followed by the tail of the process's output


def _run_in_subprocess(directory: Path, function: Callable[[], dict[str, Any]]) -> None:
    os.setpgid(0, 0)  # a new process group, so that its children can be killed with it
    with open(directory / "log", "a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    (directory / "metrics").write_text(json.dumps(function(), allow_nan=False))


class _PartProcess:
    def __init__(self, part: Part, directory: Path, deadline: float) -> None:
        self.part = part
        self.directory = directory
        self.start_time = time.monotonic()
        (directory / "log").touch()
        self.process = FORKSERVER_CONTEXT.Process(target=_run_in_subprocess, args=(directory, part.function))
        self.process.start()
        self.deadline = min(time.monotonic() + part.timeout, deadline)

    def terminate(self) -> PartResult:
        """Kill the process group, if it is still running, and collect the result."""
        elapsed = time.monotonic() - self.start_time
        timed_out = self.process.is_alive()
        with suppress(ProcessLookupError):
            os.killpg(cast(int, self.process.pid), signal.SIGKILL)
        self.process.kill()  # it may not have called setpgid yet
        if self.process.exitcode == 0 and not timed_out:
            return PartResult(self.part.name, elapsed, json.loads((self.directory / "metrics").read_text()), None)
        cause = f"timed out after {elapsed:.0f} s" if timed_out else f"exited with code {self.process.exitcode}"
        log_tail = (self.directory / "log").read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
        return PartResult(self.part.name, elapsed, {}, f"{cause}\n{log_tail}")


def _run_concurrently(parts: Sequence[Part], deadline: float) -> Iterator[PartResult]:
    """Yield each part's result as it finishes. Parts still running at `deadline` (`time.monotonic`) are killed."""
    if time.monotonic() >= deadline:
        yield from (PartResult(part.name, 0, {}, "not started: time budget exhausted") for part in parts)
        return
    with tempfile.TemporaryDirectory() as directory:
        running = [_PartProcess(part, Path(tempfile.mkdtemp(dir=directory)), deadline) for part in parts]
        try:
            while running:
                wait([x.process.sentinel for x in running], min(x.deadline for x in running) - time.monotonic())
                for finished in [x for x in running if not x.process.is_alive() or time.monotonic() >= x.deadline]:
                    running.remove(finished)
                    yield finished.terminate()
        finally:
            for interrupted in running:
                interrupted.terminate()


def run_stages(stages: Sequence[Sequence[Part]], budget_seconds: float) -> Iterator[PartResult]:
    """Run the stages in order. Parts without `reserves_time` share `budget_seconds` and any unused reserved time."""
    deadline = time.monotonic() + budget_seconds
    for stage in stages:
        if reserved_seconds := max((part.timeout for part in stage if part.reserves_time), default=0):
            deadline = max(deadline, time.monotonic()) + reserved_seconds
        yield from _run_concurrently(stage, deadline)
