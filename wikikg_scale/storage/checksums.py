"""Checksums that detect corruption of stored files.

A JSON file contains its own checksum. Those of other files are in a manifest, or in the directory's `checksums.json`.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from wikikg_scale.errors import CorruptFileError, UserError
from wikikg_scale.storage.disk import write_text_atomically
from wikikg_scale.storage.versions import FormatVersionError, read_format_version

FORMAT_VERSION = 1
CHECKSUMS_FILE = "checksums.json"


def compute_sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_file_checksum(path: Path) -> str:
    """Return the XXH3-64 digest of a file. Hashing is as fast as reading it."""
    with open(path, "rb") as file:
        file.seek(0)  # on macOS, a file opened through /dev/fd keeps the offset of its previous reader
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def verify_file(path: Path, checksum: str, read_path: Path | None = None) -> None:
    """Raise `CorruptFileError` if the file is missing or does not match `checksum`.

    Args:
        read_path: If given, the content is read from here, and `path` is used only in error messages.
    """
    try:
        matches = compute_file_checksum(read_path or path) == checksum
    except FileNotFoundError:
        raise CorruptFileError(f"{path} is missing.") from None
    except OSError as error:  # may be transient, so it is not reported as corruption
        raise UserError(f"Cannot read {path}: {error}") from None
    if not matches:
        raise CorruptFileError(f"{path} is corrupt: checksum mismatch.")


def is_file_intact(path: Path, checksum: str) -> bool:
    try:
        verify_file(path, checksum)
    except CorruptFileError:
        return False
    return True


def compute_json_checksum(content: Mapping[str, Any]) -> str:
    """Return a checksum of JSON content that does not depend on key order or whitespace."""
    normalised = json.loads(json.dumps(content))
    return xxhash.xxh3_64_hexdigest(json.dumps(normalised, sort_keys=True).encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` atomically, with an added "checksum" key."""
    with_checksum = {**content, "checksum": compute_json_checksum(content)}
    write_text_atomically(path, json.dumps(with_checksum, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file written by `write_json`, or raise `CorruptFileError`.

    Files from release 0.2 have no checksum, and are returned unverified.
    """
    try:
        content = json.loads(path.read_bytes())
        content = {} if content is None else content
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        if "checksum" in content and content.pop("checksum") != compute_json_checksum(content):
            raise ValueError("checksum mismatch")
    except (FileNotFoundError, NotADirectoryError):
        raise CorruptFileError(f"{path} is missing.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    except ValueError as error:
        raise CorruptFileError(f"{path} is corrupt: {error}.") from None
    return content


def compute_checksums(paths: Iterable[Path]) -> dict[str, str]:
    return {path.name: compute_file_checksum(path) for path in sorted(paths)}


def write_checksums(directory: Path, checksums: Mapping[str, str]) -> None:
    write_json(directory / CHECKSUMS_FILE, {"version": FORMAT_VERSION, "files": checksums})


def read_checksums(directory: Path) -> dict[str, str] | None:
    """Return the checksums by file name, or None if the directory has no valid `checksums.json`."""
    try:
        content = read_json(directory / CHECKSUMS_FILE)
        read_format_version(content, directory / CHECKSUMS_FILE, FORMAT_VERSION)
    except (CorruptFileError, FormatVersionError):
        return None
    return content.get("files")
