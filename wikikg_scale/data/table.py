"""The output of every file format: a table that is streamed in blocks of rows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.graph.labels import RowNamer

MEMORY_FORMAT = "memory"
ROWS_PER_BLOCK = 1 << 16
"""The block size of formats that are read by row count rather than by byte count."""


class Block(NamedTuple):
    """Consecutive rows of a table. `name_row` maps a row index to its location in the source, for error messages."""

    cells: pa.Table
    name_row: RowNamer

    def filter(self, mask: pa.ChunkedArray) -> "Block":
        """Return the rows where `mask` is true. They keep their original locations."""
        return Block(self.cells.filter(mask), lambda row: self.name_row(pc.indices_nonzero(mask)[row].as_py()))

    def drop_rows(self, mask: pa.ChunkedArray, reason: str, report: "ReadReport") -> "Block":
        report.skipped_rows[reason] += pc.sum(mask, min_count=0).as_py()
        return self.filter(pc.invert(mask))

    def append_constants(self, constants: Mapping[str, str | None]) -> "Block":
        """Return the block with one more column for each of `constants`."""
        cells = self.cells
        for name, value in constants.items():
            cells = cells.append_column(name, pa.repeat(pa.scalar(value, pa.large_string()), len(cells)))
        return Block(cells, self.name_row)


def make_row_namer(prefix: str, first_number: int = 1) -> RowNamer:
    """Return a function that formats locations such as `edges.parquet, row 7`, counting from `first_number`."""
    return lambda row: f"{prefix} {first_number + row}"


@dataclass
class ReadReport:
    """Information about a table that accumulates while its blocks are read.

    Attributes:
        diagnostics: Lines for the graph's summary.
        skipped_rows: The number of rows that were not triples, by reason.
        display_names: Display names found in the table, as tables with the columns `id` and `name`.
        quoted: True if quotes at the start of a cell were read as CSV quoting, False if as part of the label, and
            None if no cell starts with a quote.
    """

    diagnostics: list[str] = field(default_factory=list)
    skipped_rows: Counter[str] = field(default_factory=Counter)
    display_names: list[pa.Table] = field(default_factory=list)
    quoted: bool | None = None


@dataclass(frozen=True)
class Table:
    """The content of one file or in-memory table.

    Attributes:
        source_name: The table's name in messages.
        header: The column names, or None if the table has no header.
        blocks: A single-pass iterator over the rows below the header.
        hand_editable: Whether the format is one that people edit by hand, so that a missing header or an extra
            space may be a mistake.
        column_errors: An error message for each column index that cannot hold labels. It is raised only if that
            column is selected.
    """

    source_name: str
    header: list[str] | None
    blocks: Iterator[Block]
    report: ReadReport = field(default_factory=ReadReport)
    hand_editable: bool = False
    column_errors: Mapping[int, str] = field(default_factory=dict)
    format_name: str = MEMORY_FORMAT
