"""The content-addressed cache. Each entry is a directory that is built once and created atomically."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from wikikg_scale.errors import UserError
from wikikg_scale.storage.checksums import (
    compute_checksums,
    compute_sha256,
    is_file_intact,
    read_checksums,
    read_json,
    write_checksums,
    write_json,
)
from wikikg_scale.storage.disk import (
    exists_uncached,
    make_partial_path,
    remove_partial_files,
    write_directory_atomically,
)
from wikikg_scale.storage.home import can_write, get_private_temporary_directory
from wikikg_scale.storage.locks import hold_lock

log = logging.getLogger("wikikg_scale")

DIGEST_CACHE_MIN_BYTES = 64 << 20
DIGEST_CACHE_MIN_AGE_SECONDS = 2.0


def get_cache_directory(setting: str | Path | None = None) -> Path:
    """Return `setting`, else $WIKIKG_SCALE_CACHE, else the user's cache directory if usable, else a temporary one."""
    if configured := setting or os.environ.get("WIKIKG_SCALE_CACHE"):
        return Path(configured).expanduser().absolute()
    default = Path(platformdirs.user_cache_dir("wikikg-scale"))
    return default if os.path.isdir(default) or can_write(default) else get_private_temporary_directory() / "cache"


@contextmanager
def lock_cache_entry(target: Path) -> Iterator[None]:
    """Hold the exclusive lock of the cache entry `target`. Waits until the current holder releases it or dies."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock_path = target.with_name(f".{target.name}.lock")
        with ExitStack() as stack:
            try:
                stack.enter_context(hold_lock(lock_path, timeout=5))
            except TimeoutError:
                log.info("Waiting for another process to finish writing %s", target)
                stack.enter_context(hold_lock(lock_path))
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error}. Free disk space, or choose another cache directory with "
            "--prepare.cache or $WIKIKG_SCALE_CACHE."
        ) from None


def is_built(target: Path) -> bool:
    """Return whether all files of the cache entry `target` exist and match their checksums."""
    checksums = read_checksums(target)
    return checksums is not None and all(is_file_intact(target / name, x) for name, x in checksums.items())


def build_once(target: Path, write: Callable[[Path], None]) -> None:
    """Build the cache entry `target` unless it is intact. One process calls `write(directory)`; the others wait."""
    if is_built(target):
        return
    with lock_cache_entry(target):
        if exists_uncached(target):
            if is_built(target):
                return
            log.info("%s is corrupt or has no checksums. Rebuilding it.", target)
            target.rename(make_partial_path(target))  # not repaired in place: runs may hard-link its files
        remove_partial_files(target)
        try:
            with write_directory_atomically(target) as partial:
                write(partial)
                write_checksums(partial, compute_checksums(partial.iterdir()))
        except OSError:
            # If locks are not shared between nodes, another node may have built an identical entry first.
            if not exists_uncached(target):
                raise


def get_file_digest(path: Path, cache: Path) -> str:
    """Return the SHA-256 of a file. A large file's digest is stored in `cache` until the file changes.

    The key includes ctime, which every write updates and no program can reset. The digest of a recently changed file
    is not cached, because a second write within the timestamp resolution would go undetected.
    """
    stat = path.stat()
    cache_key = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    digest_path = cache / ".digests" / hashlib.sha256(repr(cache_key).encode()).hexdigest()
    with suppress(UserError, KeyError):
        return read_json(digest_path)["sha256"]
    is_stable = time.time() - stat.st_ctime > DIGEST_CACHE_MIN_AGE_SECONDS
    digest = compute_sha256(path)
    if is_stable and stat.st_size >= DIGEST_CACHE_MIN_BYTES:
        with suppress(OSError, UserError):  # a read-only cache must remain usable
            digest_path.parent.mkdir(parents=True, exist_ok=True)
            write_json(digest_path, {"sha256": digest})
    return digest
