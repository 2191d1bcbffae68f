"""Helpers for rows of text cells, as in a text file or a sheet: find where the table starts, and its header."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from statistics import median_high

import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.columns.schema import Row, TableSchema
from wikikg_scale.data.table import Block, ReadReport, Table
from wikikg_scale.errors import UserError

MAX_SAMPLE_LINES = 1000
MAX_PREAMBLE_LINES = 100
"""The number of leading rows that are searched for a header."""


def has_content(row: Row) -> bool:
    return any(cell.strip() for cell in row)


def find_table_start(rows: Mapping[int, Row], schema: TableSchema, prefix: str, report: ReadReport) -> tuple[int, bool]:
    """Skip any title and comments above a table. A row that could be data is never skipped.

    Args:
        rows: The first non-blank rows, keyed by row number.
        prefix: The start of a location in messages, such as `edges.csv, line`.

    Returns:
        The number of the table's first row, and whether that row is a header.
    """
    cell_counts = {number: sum(bool(cell.strip()) for cell in row) for number, row in rows.items()}
    min_cells = min(3, max(schema.min_columns, median_high(cell_counts.values())))
    leading = list(rows)[:MAX_PREAMBLE_LINES]
    comments = [number for number in leading if _is_comment(number, rows, cell_counts[number] >= min_cells, schema)]
    complete = [number for number in rows if cell_counts[number] >= min_cells and number not in comments]
    header = next((number for number in leading if schema.is_header(rows[number])), None)
    if header is not None and complete and complete[0] < header:
        raise UserError(
            f"{prefix} {header} looks like a header, but {prefix.rpartition(' ')[2]} {complete[0]} above it looks like "
            f"data. If it is the header, pass --prepare.skip_lines {header - 1}. Otherwise pass --prepare.header false."
        )
    start = header or min(complete, default=leading[0])
    has_header = schema.config.header
    if has_header is None:
        next_rows = [row for number, row in rows.items() if number > start]
        has_header = schema.detect_header(rows[start], next_rows, f"{prefix} {start}", report.diagnostics)
    if not has_header:
        start = next((number for number in rows if number not in comments), leading[0])
    for number in range(start):
        if number in rows:
            report.diagnostics.append(f"skipped {' '.join(rows[number]).strip()[:60]!r} above the table")
    return start, has_header


def _is_comment(number: int, rows: Mapping[int, Row], is_complete: bool, schema: TableSchema) -> bool:
    """Return whether row `number` is a comment or Excel's `sep=;` line.

    A label can start with `#` too. A row with enough cells (`is_complete`) is therefore a comment only if its other
    cells occur in no data row.
    """
    row = rows[number]
    if not row[0].startswith(("# ", "% ") if is_complete else ("#", "%", "sep=")) or schema.is_data_row(row):
        return False
    labels = {cell for other in rows.values() if not other[0].startswith(("#", "%")) for cell in other if cell}
    return not is_complete or labels.isdisjoint(row[1:])


def build_block(rows: Sequence[tuple[int, Row]], prefix: str) -> Block:
    """Build a block from (row number, row) pairs. All rows must have the same length."""
    numbers = [number for number, _ in rows]
    columns = [pa.array(cells, pa.large_string()) for cells in zip(*(row for _, row in rows), strict=True)]
    cells = pa.table(columns, [str(index) for index in range(len(columns))])
    return Block(cells, lambda row: f"{prefix} {numbers[row]}")


def build_table(source_name: str, blocks: Iterator[Block], has_header: bool, report: ReadReport) -> Table:
    """Build a table. Its header is the first row, whose copies are dropped: concatenated files repeat their header."""
    if not has_header:
        return Table(source_name, None, blocks, report, hand_editable=True)
    first = next(blocks)
    header = [cells[0].as_py() for cells in first.cells.columns]
    body = chain([Block(first.cells.slice(1), lambda row: first.name_row(row + 1))], blocks)
    return Table(source_name, header, _drop_repeated_headers(body, header, report), report, hand_editable=True)


def _drop_repeated_headers(blocks: Iterable[Block], header: list[str], report: ReadReport) -> Iterator[Block]:
    for block in blocks:
        if pc.index(block.cells[0], header[0]).as_py() >= 0:
            is_header = reduce(pc.and_, map(pc.equal, block.cells.columns, header))
            block = block.drop_rows(is_header, "repeated header rows", report)
        yield block
