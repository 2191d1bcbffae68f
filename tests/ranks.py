"""Start distributed ranks with torchrun's environment, but faster: forked from a server with PyTorch preloaded."""

import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from typing import Any
from unittest.mock import patch

from wikikg_scale.cli import main

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(
    ["wikikg_scale.orchestration.train", "wikikg_scale.kernels.cpu", "torch._dynamo"]
)


def _get_rank_environment() -> dict[str, str]:
    """Return this process's environment without TRITON_INTERPRET, which the fork server would apply to every rank."""
    with patch.dict(os.environ):
        os.environ.pop("TRITON_INTERPRET", None)
        forkserver.ensure_running()
        return dict(os.environ)


def run_command_and_exit(*arguments: object) -> None:
    """Run a `wikikg-scale` command line as a rank's function, and exit with its exit code."""
    sys.exit(main([str(x) for x in arguments]))


def _run_rank(
    environment: dict[str, str], log: Path, function: Callable[..., object], arguments: tuple[Any, ...]
) -> None:
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)


class RankProcesses:
    """`world_size` processes that call `function(*arguments)` and write to `log`. Leaving a `with` block kills them.

    A forked process is limited to one compute thread, so multithreaded ranks need `spawned=True`, which is slower.
    """

    def __init__(
        self, world_size: int, log: Path, function: Callable[..., object], *arguments: Any, spawned: bool = False
    ) -> None:
        context = SPAWN_CONTEXT if spawned else FORKSERVER_CONTEXT
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        environment = {**_get_rank_environment(), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        environment |= {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
        self.log = log
        self.processes = [
            context.Process(
                target=_run_rank, args=(environment | {"RANK": rank, "LOCAL_RANK": rank}, log, function, arguments)
            )
            for rank in map(str, range(world_size))
        ]
        log.write_text("")
        for process in self.processes:
            process.start()

    def __enter__(self) -> "RankProcesses":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
        self.wait()

    @property
    def all_alive(self) -> bool:
        return all(process.is_alive() for process in self.processes)

    def send_signal(self, signal_number: int, rank: int | None = None) -> None:
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.pid and process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal_number)

    def wait(self, timeout: float = 600) -> list[int | None]:
        """Wait for all ranks, and return their exit codes: negative for a signal, None if still running."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in self.processes]

    def wait_until(self, condition: Callable[[], object], timeout: float = 600) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline or not (self.all_alive or condition()):
                raise RuntimeError(
                    f"The ranks exited or timed out before the condition was met:\n{self.log.read_text()}"
                )
            time.sleep(0.002)


def run_ranks(
    world_size: int, log: Path, function: Callable[..., object], *arguments: Any, spawned: bool = False
) -> None:
    """Run the ranks to completion. Raises RuntimeError unless all exit with code 0."""
    with RankProcesses(world_size, log, function, *arguments, spawned=spawned) as ranks:
        if ranks.wait() != [0] * world_size:
            raise RuntimeError(f"The ranks exited with codes {ranks.wait(0)}:\n{log.read_text()}")
