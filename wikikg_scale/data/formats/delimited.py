"""Delimited text. Arrow parses it, with a fallback to `csv` for dialects that Arrow lacks and for error locations."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from io import BufferedReader
from itertools import chain, dropwhile, islice
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from wikikg_scale.data.cells import is_blank
from wikikg_scale.data.columns.names import is_kgtk_header
from wikikg_scale.data.columns.schema import Row, TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.formats import grid
from wikikg_scale.data.formats.dialect import NO_DELIMITER, Dialect, detect_delimiter, detect_quoting
from wikikg_scale.data.formats.text import TextChunk, read_chunks, reopen_chunks
from wikikg_scale.data.table import Block, ReadReport, Table
from wikikg_scale.errors import UserError


def matches_format(first_bytes: bytes, extensions: list[str], config: PrepareConfig) -> bool:
    return {".graphml", ".pkl", ".pt", ".npy", ".npz", ".xml"}.isdisjoint(extensions)


def read_table(file: SourceFile, stream: BufferedReader, schema: TableSchema) -> Table:
    """Detect the dialect and the header from the first lines of `file`, and return a lazily parsed table."""
    config = schema.config
    report = ReadReport()
    chunks = read_chunks(stream, file.source_name, config.encoding, config.skip_lines)
    first = next(dropwhile(lambda chunk: chunk.text.isspace(), chunks), TextChunk("", 1))
    numbered = ((number, line.rstrip("\r\n")) for number, line in enumerate(first.iter_lines(), first.start_line))
    lines = dict(islice((pair for pair in numbered if pair[1].strip()), grid.MAX_SAMPLE_LINES))
    dialect = Dialect(
        config.delimiter_character or detect_delimiter(list(lines.values())[:100], schema, file.source_name)
    )
    rows = {number: row for number, line in lines.items() if grid.has_content(row := dialect.split_line(line))}
    if not rows:
        return Table(file.source_name, None, iter(()), hand_editable=True)

    prefix = f"{file.source_name}, line"
    start, has_header = grid.find_table_start(rows, schema, prefix, report)
    padded = bool(config.trim and dialect.delimiter != " ")
    if config.trim is None and (padded := _has_padded_cells([row for number, row in rows.items() if number >= start])):
        report.diagnostics.append("stripped whitespace around labels")
    body = [row for number, row in rows.items() if number >= start + has_header]
    if terminator := config.trim is not False and _detect_terminator(body):
        report.diagnostics.append(f"removed the final {terminator!r} of each line; --prepare.trim false keeps it")
        dialect = dialect._replace(terminator=terminator)
    first_lines = [lines[number] for number in rows if number >= start][:100]
    parser = _ChunkParser(file, schema, dialect._replace(quoted=False, padded=padded), first_lines, prefix, report)
    if start > first.start_line:
        first = TextChunk("".join(islice(first.iter_lines(), start - first.start_line, None)), start)
    return grid.build_table(file.source_name, parser.parse_chunks(chain([first], chunks)), has_header, report)


def _detect_terminator(rows: list[list[str]]) -> str | None:
    """Return the punctuation that ends all `rows`, if it follows a space or if the tails match heads without it."""
    tails = {row[-1].rstrip() for row in rows}
    heads = {row[0] for row in rows}
    stems, endings = {tail[:-1] for tail in tails}, {tail[-1:] for tail in tails}
    is_separate = not any(stem[-1:].strip() for stem in stems) or (stems & heads and heads.isdisjoint(tails))
    return endings.pop() if is_separate and endings in ({"."}, {";"}, {","}) else None


def _has_padded_cells(rows: list[Row]) -> bool:
    """Return whether most delimiters in every column are followed by a space, as in `a, r, b`."""
    later_columns = list(zip(*(rows[1:100] or rows), strict=False))[1:]
    padded_fractions = [sum(cell.startswith(" ") for cell in cells) / len(cells) for cells in later_columns]
    return min(padded_fractions, default=0) > 0.5


@dataclass
class _ChunkParser:
    """Parses text chunks into blocks. Quoting detection needs a pass over the file, so it waits for the first quote.

    Attributes:
        first_lines: The first lines of the table, from its header if it has one.
        prefix: The start of a location in messages, to be followed by a line number.
    """

    file: SourceFile
    schema: TableSchema
    dialect: Dialect
    first_lines: list[str]
    prefix: str
    report: ReadReport
    column_count: int = 0

    def parse_chunks(self, chunks: Iterator[TextChunk]) -> Iterator[Block]:
        continuations = None
        for chunk in chunks:
            if continuations is None and '"' in chunk.text and self.dialect.compile_opening_quote().search(chunk.text):
                continuations = self._detect_quoting(chunk.start_line)
            # Extend a chunk that ends inside a multi-line quoted cell.
            while continuations and chunk.get_line_number(len(chunk.text)) in continuations:
                chunk = TextChunk(chunk.text + next(chunks).text, chunk.start_line)
            self.column_count = self.column_count or mode(
                len(row) for _, row in islice(_iter_rows(chunk, self.dialect), 100)
            )
            block = self._parse_with_arrow(chunk) or self._parse_with_csv(chunk)
            columns = block.cells.columns
            if self.dialect.padded:
                columns = [pc.utf8_trim_whitespace(cells) for cells in columns]
            if self.dialect.terminator and columns:
                columns[-1] = pc.replace_substring_regex(columns[-1], rf"\s*[{self.dialect.terminator}]\s*$", "")
            yield block._replace(cells=pa.table(columns, block.cells.column_names))

    def _detect_quoting(self, start_line: int) -> set[int]:
        """Set `dialect.quoted` by scanning the file from `start_line`. Return the lines that continue a quoted cell."""
        config = self.schema.config
        delimiter = self.dialect.delimiter
        raw_cells = self.first_lines[0].split(delimiter)
        if config.quoted is False or (config.quoted is None and delimiter == "\t" and is_kgtk_header(raw_cells)):
            return set()  # In KGTK, quotes mark string literals.
        reread_chunks = partial(reopen_chunks, self.file, config.encoding, start_line - 1)
        dialect = self.dialect._replace(quoted=True)
        quoted_count = sum(bool(dialect.compile_quoted_cell().search(line)) for line in self.first_lines)
        mostly_quoted = 2 * quoted_count > len(self.first_lines) and not self.schema.is_data_row(raw_cells)
        column_count = len(dialect.split_line(self.first_lines[0]))
        quoted, continuations = detect_quoting(
            reread_chunks, dialect, column_count, mostly_quoted, config.quoted, self.file.source_name
        )
        self.dialect = dialect._replace(quoted=quoted)
        self.report.quoted = quoted
        if config.quoted is None:
            self.report.diagnostics.append("quotes read as CSV quoting" if quoted else "quotes kept in the labels")
        return continuations

    def _parse_with_arrow(self, chunk: TextChunk) -> Block | None:
        """Parse `chunk`, or return None if its rows differ in length or Arrow does not support the dialect."""
        dialect = self.dialect
        if dialect.delimiter == NO_DELIMITER or (dialect.quoted and dialect.padded):
            return None
        data = chunk.text.encode()
        names = [str(index) for index in range(self.column_count)]
        with suppress(pa.ArrowInvalid):
            cells = pa.csv.read_csv(
                pa.BufferReader(data),
                pa.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
                pa.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char='"' if dialect.quoted else False,
                    newlines_in_values=dialect.quoted,
                ),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
            )
            if pc.any(is_blank(cells[0])).as_py():
                cells = cells.filter(pc.invert(reduce(pc.and_, map(is_blank, cells.columns))))
            return Block(cells, lambda row: f"{self.prefix} {next(islice(_iter_rows(chunk, dialect), row, None))[0]}")
        return None

    def _parse_with_csv(self, chunk: TextChunk) -> Block:
        rows = list(_iter_rows(chunk, self.dialect))
        for line_number, row in (pair for pair in rows if len(pair[1]) != self.column_count):
            length, advice = "long", "If a label contains the delimiter, enclose it in double quotes."
            if len(row) < self.column_count:
                length, advice = "short", "Complete the row or remove it. To skip a title, pass --prepare.skip_lines."
            if self.dialect.quoted:
                advice += " If quotes are part of the labels, pass --prepare.quoted false."
            raise UserError(
                f"{self.prefix} {line_number}: a {length} row, with {len(row)} cell(s) instead of {self.column_count} "
                f"(delimiter {self.dialect.delimiter!r}): {row!r:.200}. {advice}"
            )
        return grid.build_block(rows, self.prefix)


def _iter_rows(chunk: TextChunk, dialect: Dialect) -> Iterator[tuple[int, Row]]:
    """Yield each non-blank row of `chunk` with the number of the line on which it starts."""
    reader = dialect.make_reader(chunk.iter_lines())
    line_number = chunk.start_line
    for row in reader:
        if grid.has_content(row):
            yield line_number, row
        line_number = chunk.start_line + reader.line_num
