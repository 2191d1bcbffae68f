"""The shared reader for tables of labels: training triples, new triples, queries, candidates and display names.

Reading has three steps. A file format parses a file into a `Table`, a `TableSchema` assigns roles to its columns,
and a `TableReader` yields those columns as text, one block of rows at a time.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.cells import cast_to_text, cast_to_times, require_non_empty
from wikikg_scale.data.columns.names import find_entity_columns, infer_role
from wikikg_scale.data.columns.schema import ColumnMapping, TableSample, TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile, open_source
from wikikg_scale.data.formats import TABLE_SETTINGS, detect_format, memory
from wikikg_scale.data.row_filters import filter_triple_rows
from wikikg_scale.data.table import Block, Table
from wikikg_scale.errors import UserError


class TableReader:
    """A single-pass iterator over a table's blocks, each with one column per role of the schema.

    Attributes:
        mapping: The column that the schema selected for each role.
        column_references: How `prepare.columns` would refer to each column.
        row_count: The number of rows yielded so far.
    """

    def __init__(self, table: Table, schema: TableSchema, partitions: Mapping[str, str | None] | None = None) -> None:
        self.table = table
        self.schema = schema
        self._blocks: Iterator[Block] = (block for block in table.blocks if len(block.cells))
        self.mapping = ColumnMapping({})
        self.column_references: list[str] = []
        self.row_count = 0
        if first_block := next(self._blocks, None):
            self._blocks = chain([first_block], self._blocks)
            if constants := _select_partitions(partitions or {}, table, first_block, schema.config):
                header = table.header or [str(index + 1) for index in range(first_block.cells.num_columns)]
                self.table = replace(table, header=[*header, *constants])
                self._blocks = (block.append_constants(constants) for block in self._blocks)
            sample = TableSample(self.table, first_block.append_constants(constants))
            self.mapping = schema.select_columns(sample)
            self.column_references = sample.column_references
            self._report_columns(sample)

    def __iter__(self) -> Iterator[Block]:
        for block in self._blocks:
            for index in set(self.mapping.indices.values()) & set(self.table.column_errors):
                raise UserError(self.table.column_errors[index])
            selected = pa.table({role: block.cells[index] for role, index in self.mapping.indices.items()})
            block = filter_triple_rows(block._replace(cells=selected), self.mapping, self.table.report)
            self.row_count += len(block.cells)
            if len(block.cells):
                yield self._convert_block(block)

    def _convert_block(self, block: Block) -> Block:
        """Validate each column and cast it to text or times, then append the constant columns."""
        columns = {}
        for role, cells in zip(block.cells.column_names, block.cells.columns, strict=True):
            if role == "time":
                columns[role] = cast_to_times(cells, block.name_row)
                continue
            cells = cast_to_text(cells, role, block.name_row)
            if role not in self.schema.nullable_roles:
                require_non_empty(cells, role, block.name_row)
            columns[role] = pc.utf8_trim_whitespace(cells) if self.schema.config.trim else cells
        return block._replace(cells=pa.table(columns)).append_constants(self.mapping.constants)

    def _report_columns(self, sample: TableSample) -> None:
        """Add a diagnostic if some columns are ignored, or if the table is an edge list."""
        diagnostics = self.table.report.diagnostics
        indices = self.mapping.indices
        if sample.column_count > len(indices) and (sample.header or len(sample.find_non_empty()) > len(indices)):
            diagnostics.append("read the columns " + ", ".join(sample.column_references[i] for i in indices.values()))
        if "relation" in self.mapping.constants:
            diagnostics.append(f"read as an edge list, with the single relation {self.mapping.constants['relation']!r}")


def _select_partitions(
    partitions: Mapping[str, str | None], table: Table, block: Block, config: PrepareConfig
) -> dict[str, str | None]:
    """Return the `partitions` that become columns. Triples that are read by position get only those with a role."""
    header = table.header or []
    is_positional = block.cells.num_columns >= 3 and not find_entity_columns(header)
    return {
        key: value
        for key, value in partitions.items()
        if key not in header and key != "split" and (not is_positional or infer_role(key) or key in config.column_names)
    }


def read_files(files: Iterable[SourceFile], schema: TableSchema) -> Iterator[TableReader]:
    """Yield a reader for each file. A reader's file is closed when the next reader is requested."""
    for file in files:
        with file.open() as stream:
            file_format = detect_format(file, stream, schema.config)
            table = replace(file_format.read_table(file, stream, schema), format_name=file_format.name)
            yield TableReader(table, schema, file.parse_partitions())


def read_source(source: Any, source_name: str, schema: TableSchema) -> Iterator[TableReader]:
    """Yield a reader for each file under a path, or one for an in-memory table that messages call `source_name`."""
    if not isinstance(source, str | PathLike):
        yield TableReader(memory.read_table(source, source_name, schema), schema)
        return
    with open_source(Path(source).expanduser()) as (files, listing_diagnostics):
        for reader in read_files(files, schema):
            reader.table.report.diagnostics += listing_diagnostics
            yield reader


def collect_diagnostics(tables: Iterable[Table]) -> list[str]:
    """Merge the diagnostics of fully read `tables`, without duplicates, and total their skipped rows by reason."""
    diagnostics: list[str] = []
    skipped_rows: Counter[str] = Counter()
    for table in tables:
        diagnostics += table.report.diagnostics
        skipped_rows += table.report.skipped_rows
    return [*dict.fromkeys(diagnostics), *(f"skipped {reason}: {count:,}" for reason, count in skipped_rows.items())]


def get_source_settings(source: Any, config: PrepareConfig) -> set[str]:
    """Return the names of the reader settings that apply to `source`, a path or an in-memory table."""
    if not isinstance(source, str | PathLike):
        return set(TABLE_SETTINGS)
    with open_source(Path(source).expanduser()) as listing:
        return get_format_settings(listing.files, config)


def get_format_settings(files: Iterable[SourceFile], config: PrepareConfig) -> set[str]:
    """Return the names of the reader settings that apply to the format of at least one of `files`."""
    settings: set[str] = set()
    for file in files:
        with file.open() as stream:
            settings |= detect_format(file, stream, config).settings
    return settings
