"""Decode text files in chunks of whole lines."""

import io
import json
from collections.abc import Iterator
from typing import NamedTuple

from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.limits import MAX_LINE_LENGTH
from wikikg_scale.errors import UserError, require

CHUNK_CHARACTERS = 1 << 22
ENCODING_HINT = "Specify the file's encoding with --prepare.encoding, such as cp1252, or save it as UTF-8."


class TextChunk(NamedTuple):
    """Consecutive whole lines of a file. `start_line` is the 1-based number of the first."""

    text: str
    start_line: int

    def iter_lines(self) -> Iterator[str]:
        """Iterate over the lines, each with its ending: LF, CRLF or CR."""
        return io.StringIO(self.text, newline="")

    def get_line_number(self, offset: int) -> int:
        """Return the number, within the file, of the line that contains `text[offset]`."""
        newline_count = self.text.count("\n", 0, offset)
        if "\r" in self.text:
            newline_count += self.text.count("\r", 0, offset) - self.text.count("\r\n", 0, offset)
        return self.start_line + newline_count


def detect_encoding(first_bytes: bytes, default: str) -> str:
    """Return the encoding that a byte-order mark in `first_bytes` indicates, or else `default`."""
    detected = json.detect_encoding(first_bytes)
    return default if detected == "utf-8" else detected


def decode_preview(first_bytes: bytes) -> str:
    """Decode the start of a file for format detection, ignoring invalid bytes."""
    return first_bytes.decode(detect_encoding(first_bytes, "utf-8"), "ignore")


def read_chunks(stream: io.BufferedReader, source_name: str, encoding: str, skip_lines: int = 0) -> Iterator[TextChunk]:
    """Yield the text after the first `skip_lines` lines. Invalid bytes raise a UserError with their line number."""
    encoding = detect_encoding(stream.peek(), encoding)
    file = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
    chunk = TextChunk("", 1 + skip_lines)
    try:
        for _ in zip(range(skip_lines), file, strict=False):
            pass
        while text := file.read(CHUNK_CHARACTERS):
            rest_of_line = file.readline(MAX_LINE_LENGTH)
            # In concatenated files, each part may start with its own byte-order mark.
            text = (text + rest_of_line).removeprefix("\ufeff").replace("\n\ufeff", "\n")
            chunk = TextChunk(text, chunk.get_line_number(len(chunk.text)))
            if (nul_offset := text.find("\0")) >= 0:
                raise UserError(
                    f"{source_name}, line {chunk.get_line_number(nul_offset)}: a NUL byte is not {encoding} text. "
                    f"{ENCODING_HINT}"
                )
            require(
                len(rest_of_line) < MAX_LINE_LENGTH,
                f"{source_name} has a line of more than {MAX_LINE_LENGTH >> 20} MB.",
            )
            if not text.isascii():
                text.encode()  # Raises at the first surrogate, which stands for a byte that could not be decoded.
            yield chunk
    except UnicodeError as error:
        location = f", line {chunk.get_line_number(error.start)}" if isinstance(error, UnicodeEncodeError) else ""
        raise UserError(f"{source_name}{location}: not {encoding} text. {ENCODING_HINT}") from None
    finally:
        if not stream.closed:
            file.detach()


def reopen_chunks(file: SourceFile, encoding: str, skip_lines: int = 0) -> Iterator[TextChunk]:
    with file.open() as stream:
        yield from read_chunks(stream, file.source_name, encoding, skip_lines)
