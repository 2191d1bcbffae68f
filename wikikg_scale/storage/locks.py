"""File locks that are released when their holder dies."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease

FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""The errors from Lustre without `-o flock`, NFS without its lock service, and some FUSE file systems."""
LEASE_SECONDS = 60


@contextmanager
def hold_lock(path: Path, timeout: float | None = None) -> Iterator[None]:
    """Hold the lock file `path`. Raise `TimeoutError` after `timeout` seconds; if it is None, wait indefinitely.

    The kernel releases a dead holder's `flock`. On a file system without `flock`, the lock is a lease that its holder
    renews periodically, and that a waiter takes over after LEASE_SECONDS without a renewal.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=timeout)
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED_ERRNOS:
            raise
        lease = path.with_name(f"{path.name}.lease")
        lock = SoftFileLease(lease, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 12)
        lock.acquire(timeout=None if timeout is None else timeout + LEASE_SECONDS)
    try:
        yield
    finally:
        lock.release()
