"""Check the format version of a stored file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wikikg_scale.errors import UserError


class FormatVersionError(UserError):
    """A stored file has a format version that this release cannot read."""


def read_format_version(content: Mapping[str, Any], source: str | Path, current: int, remedy: str = "") -> int:
    """Return `content["version"]`. Every version from 1 to `current` is readable, so the caller migrates older ones.

    Args:
        source: The origin of `content`, for the error message.
        remedy: Appended to the error message.
    """
    version = content.get("version")
    if type(version) is not int or not 1 <= version <= current:
        readable = "version 1" if current == 1 else f"versions 1 to {current}"
        raise FormatVersionError(
            f"{source} has format version {version}; this release reads {readable}. {remedy}".rstrip()
        )
    return version
