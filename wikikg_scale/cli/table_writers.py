"""Stream Arrow tables that share a schema as a text table, JSON, CSV, TSV or Parquet."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from wikikg_scale.cli.console import align_columns
from wikikg_scale.errors import escape_control_characters, require
from wikikg_scale.storage.disk import wrap_write_errors, write_file_atomically

FORMULA_PREFIX_PATTERN = r"^(\s*[=+\-@＝＋－＠]|[\t\r\n])"  # noqa: RUF001
"""Matches the start of a cell that a spreadsheet may evaluate as a formula."""
ROW_CHUNK_SIZE = 1 << 14


def write_tables(tables: Iterable[pa.Table], output_format: str, out: str | None) -> None:
    """Write `tables`, which must not be empty, atomically to the new file `out`, or to stdout if `out` is None."""
    if out is None:
        if sys.stdout.isatty() and output_format != "table":
            tables = map(_escape_control_characters, tables)
        _WRITERS[output_format](_open_batch_reader(tables), sys.stdout.buffer)
        return
    path = Path(out).expanduser()
    require(not path.exists(), f"{path} exists. Choose another --out, or delete it.")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_file_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
            _WRITERS[output_format](_open_batch_reader(tables), file)


def _open_batch_reader(tables: Iterable[pa.Table]) -> pa.RecordBatchReader:
    """Compute the first table eagerly, so that an invalid query raises before any output is written."""
    remaining_tables = iter(tables)
    first = next(remaining_tables)
    batches = (
        batch for table in chain([first], remaining_tables) for batch in table.to_batches(ROW_CHUNK_SIZE) if len(batch)
    )
    return pa.RecordBatchReader.from_batches(first.schema, batches)


def _is_string_type(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type)


def _escape_control_characters(table: pa.Table) -> pa.Table:
    """Machine-readable formats keep labels exact, except on a terminal, which would interpret control characters."""
    for index, field in enumerate(table.schema):
        if _is_string_type(field.type):
            cells = [cell and escape_control_characters(cell) for cell in table[index].to_pylist()]
            table = table.set_column(index, field, pa.array(cells, field.type))
    return table


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    text = "" if value is None else str(value)
    return text if text.isprintable() else repr(text)  # escapes terminal control characters


def _write_text_table(batches: pa.RecordBatchReader, file: IO[bytes]) -> None:
    is_numeric = [
        pa.types.is_integer(data_type) or pa.types.is_floating(data_type) for data_type in batches.schema.types
    ]
    header = [batches.schema.names]
    for batch in batches:
        rows = [list(map(format_cell, row.values())) for row in batch.to_pylist()]
        file.write(f"{align_columns([*header, *rows], is_numeric)}\n".encode())
        header = []
    if header:
        file.write(b"No predictions: every candidate is a known triple or is excluded by an option.\n")


def _encode_json_lines(batches: pa.RecordBatchReader) -> Iterator[list[str]]:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    return (list(map(encode, batch.to_pylist())) for batch in batches)


def _write_jsonl(batches: pa.RecordBatchReader, file: IO[bytes]) -> None:
    for lines in _encode_json_lines(batches):
        file.write(("\n".join(lines) + "\n").encode())


def _write_json(batches: pa.RecordBatchReader, file: IO[bytes]) -> None:
    file.write(b"[")
    for batch_index, lines in enumerate(_encode_json_lines(batches)):
        file.write(((",\n" if batch_index else "\n") + ",\n".join(lines)).encode())
    file.write(b"\n]\n")


def _escape_formulas(column: pa.Array) -> pa.Array:
    if not _is_string_type(column.type):
        return column
    return pc.replace_substring_regex(column, FORMULA_PREFIX_PATTERN, r"'\1", max_replacements=1)


def _write_csv(batches: pa.RecordBatchReader, file: IO[bytes], exact: bool = False) -> None:
    with pa.csv.CSVWriter(file, batches.schema) as writer:
        for batch in batches:
            writer.write(
                batch if exact else pa.record_batch(list(map(_escape_formulas, batch.columns)), batches.schema)
            )


def _quote_tsv_cells(column: pa.Array) -> pa.Array:
    """Quote only the cells that start with a quote or contain a tab or line break."""
    cells = column.cast(pa.string()).fill_null("")
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, r'^"|[\t\r\n]'), quoted, cells)


def _write_tsv(batches: pa.RecordBatchReader, file: IO[bytes], exact: bool = False) -> None:
    file.write(("\t".join(batches.schema.names) + "\n").encode())
    for batch in batches:
        columns = batch.columns if exact else map(_escape_formulas, batch.columns)
        lines = pc.binary_join_element_wise(*map(_quote_tsv_cells, columns), "\t")
        file.write(("\n".join(lines.to_pylist()) + "\n").encode())


def _write_parquet(batches: pa.RecordBatchReader, file: IO[bytes]) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(file, batches.schema) as writer:
        for batch in batches:
            writer.write(batch)


_WRITERS: dict[str, Callable[[pa.RecordBatchReader, IO[bytes]], None]] = {
    "table": _write_text_table,
    "json": _write_json,
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "csv-exact": partial(_write_csv, exact=True),
    "tsv": _write_tsv,
    "tsv-exact": partial(_write_tsv, exact=True),
    "parquet": _write_parquet,
}
