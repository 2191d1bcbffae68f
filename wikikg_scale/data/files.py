"""List and open the files of a source: a single file, a directory or an archive, with or without compression.

Archives are streamed and never extracted, so a member's path cannot cause a write outside a directory.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset

from wikikg_scale.data.limits import check_compression_ratio
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.manifest import MANIFEST_FILE
from wikikg_scale.graph.prepared import is_prepared

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.CompressedInputStream, compression="lz4"),
}
"""Maps a regular expression for a format's magic bytes to the function that opens a decompressing stream."""
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, pa.ArrowInvalid)
NON_DATA_NAME = re.compile(
    r"\..*|~\$.*|.*~|__MACOSX|_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini|.*\.(md|ya?ml|html)|"
    r"(readme|licen[cs]e)(\.(txt|rst|rtf|pdf|docx))?",
    re.IGNORECASE,
)
SPREADSHEET_MEMBERS = {"[Content_Types].xml", "mimetype"}
"""Members that identify a zip file as a spreadsheet rather than an archive."""
EXPORT_MANIFEST = "export.json"
PEEK_BYTES = 1 << 16
"""The buffer size of a file's stream, and so the number of leading bytes that `peek` can return."""


class SourceFile(NamedTuple):
    """One file of a source.

    Attributes:
        relative_path: The file's path within the source directory or archive.
        source_name: The file's name in messages.
        open_raw: Opens the file's bytes, before any decompression of the file itself.
        size: The size in bytes of what `open_raw` reads.
        on_disk: False for a member of an archive.
    """

    relative_path: PurePosixPath
    source_name: str
    open_raw: Callable[[], Any]
    size: int
    on_disk: bool = False

    def parse_partitions(self) -> dict[str, str | None]:
        """Return the column values that directories named `key=value` hold, as in Hive's and Spark's output."""
        keys = {unquote(name.partition("=")[0]): pa.string() for name in self.relative_path.parent.parts if "=" in name}
        partitioning = pa.dataset.partitioning(pa.schema(keys), flavor="hive")
        values = pa.dataset.get_partition_keys(partitioning.parse(str(self.relative_path)))
        return {key: values[key] for key in keys}

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """Open the decompressed bytes. The stream is seekable only for an uncompressed file on disk."""
        with translate_read_errors(self.source_name), self.open_raw() as raw:
            first_bytes = raw.peek(16)
            openers = [opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, first_bytes)]
            limited = _RatioLimitedStream(openers[0](raw) if openers else raw, raw, self.source_name)
            yield io.BufferedReader(limited, PEEK_BYTES) if openers or not self.on_disk else raw


class _RatioLimitedStream(io.RawIOBase):
    """Wraps `stream`, which decompresses `compressed`, and raises once the compression ratio exceeds the limit."""

    def __init__(self, stream: Any, compressed: IO[bytes], source_name: str) -> None:
        self.stream = stream
        self.compressed = compressed
        self.source_name = source_name
        self.decompressed_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with translate_read_errors(self.source_name):
            byte_count = self.stream.readinto(buffer)
            self.decompressed_bytes += byte_count
            check_compression_ratio(self.decompressed_bytes, self.compressed.tell(), self.source_name)
        return byte_count


@contextmanager
def translate_read_errors(source_name: str) -> Iterator[None]:
    try:
        yield
    except (*READ_ERRORS, RuntimeError) as error:  # zipfile raises RuntimeError for an encrypted member.
        raise UserError(f"Cannot read {source_name}: {error}") from None


class FileListing(NamedTuple):
    """The files of a source that may hold data, in a deterministic order, and a diagnostic that lists the others."""

    files: list[SourceFile]
    diagnostics: list[str]


def format_file_list(files: Sequence[SourceFile | str]) -> str:
    """Format the first 20 file names and the number of remaining files, for a message."""
    names = [file if isinstance(file, str) else str(file.relative_path) for file in files[:20]]
    return ", ".join(names) + (f" and {len(files) - 20:,} more" if len(files) > 20 else "")


def _make_source_file(path: Path, root: Path) -> SourceFile:
    opener = partial(open, path, "rb", PEEK_BYTES)
    with translate_read_errors(str(path)):
        return SourceFile(PurePosixPath(path.relative_to(root)), str(path), opener, path.stat().st_size, on_disk=True)


def list_data_files(directory: Path) -> tuple[list[SourceFile], list[str]]:
    """Walk `directory`. Return the files that may hold data, and the relative paths of what was skipped."""
    paths, skipped = [], set()
    for parent, subdirectories, files in os.walk(directory, followlinks=True, onerror=_raise_listing_error):
        excluded = [name for name in subdirectories if is_output_directory(Path(parent, name))]
        excluded += filter(NON_DATA_NAME.fullmatch, subdirectories + files)
        subdirectories[:] = [name for name in subdirectories if name not in excluded]
        paths += [Path(parent, name) for name in files if name not in excluded]
        skipped |= {Path(parent, name).relative_to(directory).as_posix() for name in excluded}
    return [_make_source_file(path, directory) for path in sorted(paths)], sorted(skipped)


def is_output_directory(directory: Path) -> bool:
    """Return whether `directory` is a prepared graph, run, cache or export. Users often keep those with their data."""
    manifests = chain.from_iterable(directory.glob(prefix + MANIFEST_FILE) for prefix in ("", "graph/", "graphs/*/"))
    return any(is_prepared(manifest.parent) for manifest in manifests) or _is_export(directory)


def _is_export(directory: Path) -> bool:
    try:
        return {"version", "weights", "files"} <= set(json.loads((directory / EXPORT_MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


def _raise_listing_error(error: OSError) -> None:
    raise UserError(f"Cannot read {error.filename}: {error.strerror}")


@contextmanager
def open_source(path: Path) -> Iterator[FileListing]:
    """List the files of a directory or archive, or the single file at `path`. Read them inside the `with` block."""
    with ExitStack() as stack:
        if path.is_dir():
            files, skipped = list_data_files(path)
        else:
            require(path.is_file(), f"{path} is not a file or a directory.")
            try:
                members = _list_archive_members(path, stack)
            except READ_ERRORS as error:
                raise UserError(f"Cannot read {path}: {error}. It may be corrupt or truncated.") from None
            files = [_make_source_file(path, path.parent)] if members is None else list(filter(_is_data_file, members))
            skipped = [str(file.relative_path) for file in members or [] if not _is_data_file(file)]
        diagnostics = [f"skipped non-data files: {format_file_list(skipped)}"] if skipped else []
        require(files, f"{path} holds no files of triples. {''.join(diagnostics)}".strip())
        yield FileListing(files, diagnostics)


def _is_data_file(member: SourceFile) -> bool:
    return not any(part != ".." and NON_DATA_NAME.fullmatch(part) for part in member.relative_path.parts)


def _list_archive_members(path: Path, stack: ExitStack) -> list[SourceFile] | None:
    """Open a zip or tar archive on `stack` and return its files, sorted by name. Return None for any other file."""
    with open(path, "rb") as file:
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    entries: Iterable[tuple[str, Callable[[], Any], int]]
    if is_zip:
        archive = stack.enter_context(zipfile.ZipFile(path))
        if SPREADSHEET_MEMBERS.intersection(archive.namelist()):
            return None
        infos = archive.infolist()
        if min((info.header_offset for info in infos), default=0):
            raise zipfile.BadZipFile("its central directory belongs to a nested zip file")
        entries = ((info.filename, partial(archive.open, info), info.file_size) for info in infos if not info.is_dir())
    elif tarfile.is_tarfile(path):
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
        entries = ((info.name, partial(tar.extractfile, info), info.size) for info in tar if info.isfile())
    else:
        return None
    members = {}
    decompressed_bytes = 0
    archive_bytes = path.stat().st_size
    for name, opener, size in entries:
        decompressed_bytes += size
        # Check inside the loop, because finding a tar's next member decompresses the current one.
        check_compression_ratio(decompressed_bytes, archive_bytes, path)
        members[name] = SourceFile(PurePosixPath(name), f"{name} in {path}", opener, size)
    require(
        not {MANIFEST_FILE, "entities.arrow"} <= {file.relative_path.name for file in members.values()},
        f"{path} is an archive of a prepared graph. Extract it, and pass the directory.",
    )
    return [members[name] for name in sorted(members)]
