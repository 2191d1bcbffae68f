"""The cache and the locks on simulated network file systems."""

import errno
import fcntl
import io
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from wikikg_scale.storage import locks
from wikikg_scale.storage.cache import build_once

LEASE_SECONDS = 0.5
REMOTE_HOLDER_SCRIPT = f"""
import errno, fcntl, pathlib, socket, sys
def flock(*_): raise OSError(errno.ENOSYS, "no flock")
fcntl.flock = flock
socket.gethostname = lambda: "another-node"
from wikikg_scale.storage import locks
locks.LEASE_SECONDS = {LEASE_SECONDS}
with locks.hold_lock(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""


def make_writer(text):
    return lambda directory: (directory / "content").write_text(text)


@contextmanager
def cache_failed_lookup(path, monkeypatch):
    """Simulate an NFS client that has cached a failed lookup of `path`, until its parent directory is listed."""
    listdir = os.listdir
    missing = {path}

    def wrap_lookup(look_up):
        def look_up_cached(name, *arguments, **options):
            if isinstance(name, str | Path) and missing & {Path(name), *Path(name).parents}:
                raise FileNotFoundError(errno.ENOENT, "cached lookup", name)
            return look_up(name, *arguments, **options)

        return look_up_cached

    def list_and_refresh(directory):
        if Path(directory) == path.parent:
            missing.clear()
        return listdir(directory)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", wrap_lookup(os.stat))
        patch.setattr(io, "open", wrap_lookup(io.open))
        patch.setattr(os, "listdir", list_and_refresh)
        yield


def test_waiting_node_sees_entry_built_by_another_node(tmp_path, monkeypatch):
    target = tmp_path / "graph"
    build_once(target, make_writer("other node"))
    with cache_failed_lookup(target, monkeypatch):
        build_once(target, lambda _: pytest.fail("built twice"))


def test_node_that_loses_build_race_uses_other_nodes_entry(tmp_path):
    target = tmp_path / "cache/graph"

    def write_and_lose_race(partial):
        make_writer("this node")(partial)
        build_once(tmp_path / "elsewhere", make_writer("other node"))
        (tmp_path / "elsewhere").rename(target)

    build_once(target, write_and_lose_race)
    assert (target / "content").read_text() == "other node"
    assert not any(target.parent.glob(".partial-*"))


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_lease_without_flock_excludes_others_only_while_holder_is_alive(tmp_path, monkeypatch, error_code):
    def fail_flock(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)
    command_line = [sys.executable, "-c", REMOTE_HOLDER_SCRIPT, tmp_path / "lock"]
    with subprocess.Popen(command_line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(TimeoutError), locks.hold_lock(tmp_path / "lock", timeout=0.3):
            pass
        holder.kill()
    with locks.hold_lock(tmp_path / "lock", timeout=5):
        assert any(tmp_path.glob("*.lease"))
