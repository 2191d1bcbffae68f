"""Run a test function in new processes, each a rank with its own simulated GPU."""

import os
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.ranks import RankProcesses
from tests.simulated_gpu import violations

TIMEOUT_SECONDS = 900


def _run_rank(device_count: int, directory: Path, pickled_call: bytes) -> None:
    """Install the simulator, then unpickle and run the call, so that its module is imported after patching."""
    from tests.simulated_gpu.installation import install_simulator
    from tests.simulated_gpu.memory import disable_simulation

    install_simulator(device_count)
    function, arguments = pickle.loads(pickled_call)
    try:
        result = function(*arguments)
    finally:
        (directory / f"violations-{os.environ['RANK']}").write_text("\n".join(violations.reported))
    with disable_simulation():
        (directory / f"result-{os.environ['RANK']}").write_bytes(pickle.dumps(result))


def _wait_for_exit(ranks: RankProcesses) -> list[int | None]:
    """Wait until all ranks have exited or one has failed, since the others might then block forever."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    exit_codes = ranks.wait(0)
    while None in exit_codes and not any(exit_codes) and time.monotonic() < deadline:
        exit_codes = ranks.wait(0.02)
    return exit_codes


def run_on_simulated_gpus(world_size: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call `function(*arguments)` on `world_size` ranks with torchrun's environment, and return each rank's result.

    `function`, `arguments` and the results must be picklable. Raises `Violation` if any rank reported one, even if
    that rank caught the exception.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        with RankProcesses(
            world_size, directory / "log", _run_rank, world_size, directory, pickle.dumps((function, arguments))
        ) as ranks:
            exit_codes = _wait_for_exit(ranks)
        print(log := ranks.log.read_text())
        if messages := [text for file in sorted(directory.glob("violations-*")) if (text := file.read_text())]:
            raise violations.Violation("\n".join(messages))
        if exit_codes != [0] * world_size:
            raise RuntimeError(f"The ranks exited with codes {exit_codes}:\n{log}")
        return [pickle.loads((directory / f"result-{rank}").read_bytes()) for rank in range(world_size)]
