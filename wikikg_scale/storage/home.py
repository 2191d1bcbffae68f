"""Fallbacks for an account with no user name or no writable home directory, as in containers and on compute nodes.

This module imports only the standard library, because it must run before numba selects a cache for the kernels.
"""

import getpass
import os
import stat
import sys
import tempfile
from pathlib import Path


def can_write(directory: Path) -> bool:
    """Return whether `directory` is writable or, if it does not exist, can be created."""
    existing_ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.exists(path))
    return existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)


def get_private_temporary_directory() -> Path:
    """Return a temporary directory that only this user can access. Its path is stable unless another user owns it."""
    directory = Path(tempfile.gettempdir()) / f"wikikg-scale-{os.getuid()}"
    try:
        directory.mkdir(mode=0o700)
    except FileExistsError:
        info = directory.lstat()
        is_private = stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077
        if not is_private:  # numba executes code from its cache, so other users must not have access
            return Path(tempfile.mkdtemp(prefix="wikikg-scale-"))
    return directory


def ensure_user_name() -> None:
    """Set LOGNAME if the uid is not in /etc/passwd. PyTorch 2.11 needs a user name for a cache directory."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["LOGNAME"] = f"uid{os.getuid()}"


def configure_numba_cache() -> None:
    """Set NUMBA_CACHE_DIR if neither default location, the package or the user's cache directory, is writable."""
    package = Path(__file__).parents[1]
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if os.environ.get("NUMBA_CACHE_DIR") or can_write(package) or can_write(user_cache / "numba"):
        return
    os.environ["NUMBA_CACHE_DIR"] = str(get_private_temporary_directory() / "numba")
    if "numba" in sys.modules:  # numba reads the environment on import
        sys.modules["numba"].config.reload_config()
