"""Keep files open, so that they stay readable after another process deletes or replaces them."""

import os
import resource
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


class OpenFiles:
    """Holds a descriptor for each path. A deleted file's disk space is freed when this object is garbage collected."""

    def __init__(self, paths: Collection[Path] = ()) -> None:
        self._descriptors: dict[Path, int] = {}
        if paths and os.path.isdir("/dev/fd"):
            _increase_open_file_limit(len(paths))
            for path in paths:
                with suppress(OSError):  # the error is reported when the file is read
                    self._descriptors[path] = os.open(path, os.O_RDONLY)
                    weakref.finalize(self, os.close, self._descriptors[path])

    def get_read_path(self, path: Path) -> Path:
        """Return a path to the file that was at `path` when this object was created."""
        return Path(f"/dev/fd/{self._descriptors[path]}") if path in self._descriptors else path


def _increase_open_file_limit(count: int) -> None:
    """Add `count` to the soft RLIMIT_NOFILE, which is usually 1,024. A large table has hundreds of shards."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit != resource.RLIM_INFINITY:
        with suppress(ValueError, OSError):  # it would exceed the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit + count, hard_limit))
