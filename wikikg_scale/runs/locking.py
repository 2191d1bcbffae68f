"""Give one job exclusive access to a run directory, and record the job's state in `status.json`."""

import json
import os
import shutil
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from wikikg_scale.distributed.stop import Stopped
from wikikg_scale.distributed.world import World
from wikikg_scale.errors import UserError
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.storage.disk import exists_uncached, wrap_write_errors, write_text_atomically
from wikikg_scale.storage.locks import hold_lock

FORMAT_VERSION = 1
LOCK_TIMEOUT_SECONDS = 2
"""Long enough for a job that has just been killed to release its lock."""


@contextmanager
def lock_run(run_directory: RunDirectory, world: World) -> Iterator[None]:
    """Create and lock the run directory, and verify that every rank can write to it."""
    with ExitStack() as stack:
        world.run_on_rank_zero(lambda: _create_and_lock(run_directory, stack))
        probe = world.run_on_rank_zero(lambda: _create_probe_directory(run_directory.path))
        try:
            world.run_and_gather(lambda: _write_probe_file(probe, world.rank))
        finally:
            if world.is_rank_zero:
                shutil.rmtree(probe, ignore_errors=True)
        yield


def _create_and_lock(run_directory: RunDirectory, stack: ExitStack) -> None:
    run_directory.create_directory()
    stack.enter_context(lock_directory(run_directory.path))


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Lock the directory `path` within the block. Raise `UserError` if another job holds the lock."""
    with ExitStack() as stack:
        with wrap_write_errors(path):
            try:
                stack.enter_context(hold_lock(path / ".lock", LOCK_TIMEOUT_SECONDS))
            except TimeoutError:
                raise UserError(
                    f"{path} is in use by another job. Wait for that job to end, or choose another --out."
                ) from None
        yield


def _create_probe_directory(run_path: Path) -> Path:
    probe = run_path / f".probe-{uuid.uuid4().hex}"
    with wrap_write_errors(run_path):
        probe.mkdir()
    return probe


def _write_probe_file(probe: Path, rank: int) -> None:
    exists_uncached(probe)  # clears a failed lookup of the run directory from this node's NFS cache
    try:
        (probe / str(rank)).write_text("here")
    except OSError as error:
        raise UserError(
            f"Rank {rank} on {socket.gethostname()} cannot write to the run directory {probe.parent} "
            f"({error.strerror}). Put --out on a file system that all the nodes share."
        ) from None


@contextmanager
def track_run_status(run_directory: RunDirectory, world: World) -> Iterator[None]:
    """Write `status.json` on entry and on exit. It stays at `running` only if the process is killed."""
    world.run_on_rank_zero(lambda: _write_status(run_directory, "running"))
    try:
        yield
    except BaseException as error:
        state = "stopped" if isinstance(error, Stopped) else "failed" if isinstance(error, UserError) else "crashed"
        if world.is_rank_zero:
            with suppress(UserError):  # on a full disk, this must not hide the original error
                _write_status(run_directory, state, str(error))
        raise
    world.run_on_rank_zero(lambda: _write_status(run_directory, "finished"))


def _write_status(run_directory: RunDirectory, state: str, reason: str | None = None) -> None:
    job_id = os.environ.get("SLURM_JOB_ID")
    attempt = job_id and f"{job_id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    status = {"version": FORMAT_VERSION, "state": state, "reason": reason, "job": attempt}
    write_text_atomically(run_directory.status_path, json.dumps(status, indent=2) + "\n")
