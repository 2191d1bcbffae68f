"""Detect the delimiter and quoting of a text file, by testing which ones let the `csv` module parse it as a table."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, dropwhile
from statistics import median_low
from typing import Any, NamedTuple

import pyarrow.compute as pc

from wikikg_scale.data.columns.schema import TableSchema
from wikikg_scale.data.formats.text import TextChunk
from wikikg_scale.data.limits import MAX_LINE_LENGTH
from wikikg_scale.errors import UserError, require

DELIMITERS = "\t,;|"
NO_DELIMITER = "\0"
"""The delimiter of a file with one cell per line. It never matches, because text with a NUL is rejected."""
QUOTED_CELL = re.compile(r'(?<![^,;|])"(?:[^"]|"")*"(?![^,;|])')
"""A quoted cell in a line whose delimiter is a comma, semicolon or vertical bar."""


class Dialect(NamedTuple):
    """The syntax of a delimited text file.

    Attributes:
        quoted: Whether double quotes are CSV quoting rather than part of the labels.
        padded: Whether delimiters are followed by a space, as in `a, r, b`.
        terminator: The punctuation at the end of every line, as in `a r b .`, if there is any.
    """

    delimiter: str
    quoted: bool = True
    padded: bool = False
    terminator: str = ""

    def make_reader(self, lines: Iterable[str]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.padded, strict=True)

    def split_line(self, line: str) -> list[str]:
        """Split `line` into cells, ignoring quotes if it is not valid CSV. For use before quoting is detected."""
        try:
            return next(self.make_reader([line]))
        except csv.Error:
            return line.split(self.delimiter)

    def compile_opening_quote(self, suffix: str = "") -> re.Pattern[str]:
        """Compile a pattern for a quote at the start of a cell, followed by the pattern `suffix`.

        `BOUNDARY` in `suffix` is replaced by the characters that can separate two cells.
        """
        boundary = f"\\x{ord(self.delimiter):02x}\r\n" + (" " if self.padded else "")
        return re.compile(f'"(?<![^{boundary}]")' + suffix.replace("BOUNDARY", boundary))

    def compile_quoted_cell(self) -> re.Pattern[str]:
        """Compile a pattern for a complete quoted cell within one line."""
        return self.compile_opening_quote('(?:[^"\r\n]|"")*"(?![^BOUNDARY])')

    def has_simple_quoting(self, chunk: TextChunk) -> bool:
        """Return whether every quoted cell closes properly on its line. Five times as fast as parsing `chunk`."""
        boundary = f"\\x{ord(self.delimiter):02x}\r\n"
        cell = f'(?:"(?:[^"\r\n]|"")*"|[^"{boundary}][^{boundary}]*)?'
        return not self.padded and pc.match_substring_regex(chunk.text, f"^(?:{cell}[{boundary}])*{cell}$").as_py()


def detect_delimiter(lines: Sequence[str], schema: TableSchema, source_name: str) -> str:
    """Return the delimiter that yields a header or known labels, or else the most rows of equal length."""
    lines = [line for line in lines if line.strip(' \t",;|')] or lines
    is_list = schema.min_columns == 1
    delimiters = (NO_DELIMITER if is_list else "") + DELIMITERS
    tables = {delimiter: [_split_sample_line(line, delimiter) for line in lines] for delimiter in delimiters}
    has_matching_header = any(
        len(row) == median_low(map(len, rows)) > 1 for rows in tables.values() for row in filter(schema.is_header, rows)
    )
    scores = {}
    for delimiter, rows in tables.items():
        split_rows = [row for row in rows if len(row) > 1 or delimiter == NO_DELIMITER]
        if any(map(schema.is_data_row, split_rows[:3])) or any(map(schema.is_header, split_rows)):
            return delimiter
        row_lengths = Counter(len(row) for row in split_rows)
        if delimiter == "\t" and 2 * row_lengths.total() > len(rows) and not (is_list or has_matching_header):
            return delimiter  # Labels rarely contain tabs.
        for length, count in row_lengths.most_common(1):
            scores[delimiter] = (2 * count > len(rows), length >= 3, count)
    if is_list:
        return NO_DELIMITER
    best = [delimiter for delimiter in scores if scores[delimiter] == max(scores.values())]
    if not best or not scores[best[0]][0]:  # No delimiter fits most lines, so consider a space.
        data_lines = [line for line in lines if not line.startswith(("#", "%"))]
        lines_with_spaces = [line for line in data_lines if " " in line.strip()]
        lacks_delimiter = not best or all(best[0] not in line for line in data_lines[-1:])
        return " " if lacks_delimiter and 2 * len(lines_with_spaces) > len(data_lines) else (best or ["\t"])[0]
    require(
        len(best) == 1,
        f"{source_name}: the delimiter could be {' or '.join(map(repr, best))}. Specify it with --prepare.delimiter.",
    )
    return best[0]


def _split_sample_line(line: str, delimiter: str) -> list[str]:
    """Split `line`, but not at tabs if it uses another delimiter and has no tab outside quoted cells."""
    unquoted = QUOTED_CELL.sub("", line)
    return [line] if delimiter == "\t" and unquoted and "\t" not in unquoted else Dialect(delimiter).split_line(line)


def detect_quoting(
    reread_chunks: Callable[[], Iterator[TextChunk]],
    dialect: Dialect,
    column_count: int,
    mostly_quoted: bool,
    quoted_setting: bool | None,
    source_name: str,
) -> tuple[bool, set[int]]:
    """Treat quotes as CSV quoting if the whole file parses that way.

    Args:
        reread_chunks: Returns a new iterator over the file's text.
        mostly_quoted: Whether most of the first rows have a quoted cell.
        quoted_setting: The value of `prepare.quoted`.

    Returns:
        Whether quotes are CSV quoting, and the numbers of the lines that start inside a multi-line quoted cell.
    """

    def contains_pattern(pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(chunk.text) for chunk in reread_chunks())

    # Writers of TSV files and lists quote either every row or only the cells that need it. Any other quotes in such
    # a file are part of the labels.
    rarely_quoted = dialect.delimiter in ("\t", NO_DELIMITER)
    continuations, error_line = _parse_strictly(reread_chunks(), dialect, None if quoted_setting else column_count)
    if error_line is None:
        needs_quotes = dialect.compile_opening_quote('[^"\r\n]*(?:""|[\t,;])')
        quoted = quoted_setting or mostly_quoted or not rarely_quoted or continuations or contains_pattern(needs_quotes)
        return bool(quoted), continuations
    if quoted_setting or mostly_quoted or (not rarely_quoted and contains_pattern(dialect.compile_quoted_cell())):
        raise UserError(
            f"{source_name}, line {error_line}: a quote is not closed at the end of its cell, although other cells "
            'are quoted. Escape a quote inside a quoted cell as "", or pass --prepare.quoted false to keep all quotes '
            "in the labels."
        )
    return False, set()


def _parse_strictly(
    chunks: Iterator[TextChunk], dialect: Dialect, column_count: int | None
) -> tuple[set[int], int | None]:
    """Parse `chunks` as strict CSV.

    Returns:
        The numbers of the lines that start inside a quoted cell, and the number of the first invalid line or None.
        A line is also invalid if its quoted cell spans what look like rows of `column_count` cells.
    """
    first = next(dropwhile(dialect.has_simple_quoting, chunks), TextChunk("", 1))
    reader = dialect.make_reader(chain.from_iterable(chunk.iter_lines() for chunk in chain([first], chunks)))
    continuations: set[int] = set()
    lines_read = 0
    try:
        for row in reader:
            if reader.line_num > lines_read + 1:
                if _spans_complete_rows(row, dialect.delimiter, column_count):
                    return continuations, first.start_line + lines_read
                continuations.update(range(first.start_line + lines_read + 1, first.start_line + reader.line_num))
            lines_read = reader.line_num
    except csv.Error:
        return continuations, first.start_line + lines_read
    return continuations, None


def _spans_complete_rows(row: list[str], delimiter: str, column_count: int | None) -> bool:
    """Return whether most lines of a multi-line `row` have `column_count` cells, as when unmatched quotes pair up."""
    masked_text = delimiter.join(cell if re.search("[\r\n]", cell) else "cell" for cell in row)
    cell_counts = [line.count(delimiter) + 1 for line in re.findall("[^\r\n]+", masked_text)]
    return column_count is not None and len(cell_counts) > 1 and 2 * cell_counts.count(column_count) > len(cell_counts)
