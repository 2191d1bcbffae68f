"""Atomic, crash-safe writes of files and directories: write under a temporary name, fsync, then rename."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wikikg_scale.errors import UserError

PARTIAL_PREFIX = ".partial-"
"""The name prefix of a file or directory that is still being written."""


@contextmanager
def wrap_write_errors(target: object) -> Iterator[None]:
    """Convert an `OSError` (a full disk, a quota, a missing permission) into a `UserError` that names `target`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error}") from None


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exists_uncached(path: Path) -> bool:
    """Return whether `path` exists, even if another node has only just created it.

    An NFS client caches a failed lookup for up to a minute, unless the parent directory is opened again.
    """
    if os.path.exists(path):
        return True
    if path.parent != path and exists_uncached(path.parent):
        with suppress(OSError):
            os.listdir(path.parent)
    return os.path.exists(path)


def make_partial_path(target: Path) -> Path:
    """Return a unique, hidden path in the directory of `target`, to write to before renaming."""
    return target.with_name(f"{PARTIAL_PREFIX}{target.name}.{uuid.uuid4().hex}")


def remove_partial_files(target: Path) -> None:
    """Delete the partial files left by killed writers of `target`. The caller must be its only writer."""
    for partial in target.parent.glob(f"{PARTIAL_PREFIX}{glob.escape(target.name)}.{'?' * 32}"):
        remove_path(partial)


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, ignoring errors."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def commit_path(partial: Path, target: Path) -> None:
    """Durably rename `partial` to `target`. Replaces a file; raises `OSError` for a non-empty directory."""
    fsync_path(partial)
    partial.replace(target)
    fsync_path(target.parent)


@contextmanager
def write_file_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` on exit. A crash leaves the old file or the complete new one."""
    partial = make_partial_path(target)
    try:
        yield partial
        commit_path(partial, target)
    finally:
        remove_path(partial)


@contextmanager
def write_directory_atomically(target: Path, manifest: str = "") -> Iterator[Path]:
    """Yield a temporary directory that is flushed to disk and renamed to `target` on exit.

    The rename raises `OSError` if `target` is not empty, so nothing is overwritten. If `target` is the working
    directory, replacing it would leave the user's shell in a deleted directory. The files are then moved into it one by
    one, with the file named `manifest` last.
    """
    partial = make_partial_path(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        if target.is_dir() and target.samefile(".") and not any(target.iterdir()):
            for path in sorted(partial.iterdir(), key=lambda path: path.name == manifest):
                commit_path(path, target / path.name)
        else:
            for path in partial.iterdir():
                fsync_path(path)
            commit_path(partial, target)
    finally:
        remove_path(partial)


def write_text_atomically(path: Path, text: str) -> None:
    """Write a small text file atomically."""
    with wrap_write_errors(path), write_file_atomically(path) as partial:
        partial.write_text(text)
