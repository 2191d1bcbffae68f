"""Parquet files, and Arrow IPC files and streams."""

from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from wikikg_scale.data.columns.schema import TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.limits import check_compression_ratio, require_memory
from wikikg_scale.data.table import ROWS_PER_BLOCK, Block, Table, make_row_namer
from wikikg_scale.errors import UserError

PARQUET_MAGIC = b"PAR1\x15"
ARROW_FILE_MAGIC = b"ARROW1\0\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"


def matches_format(first_bytes: bytes, extensions: list[str], config: PrepareConfig) -> bool:
    return first_bytes.startswith((PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC))


def read_table(file: SourceFile, stream: BufferedReader, schema: TableSchema) -> Table:
    blocks = _iter_blocks(file, stream)
    if (first := next(blocks, None)) is None:
        return Table(file.source_name, None, iter(()))
    header = None if schema.config.header is False else first.cells.column_names
    return Table(file.source_name, header, chain([first], blocks))


def _iter_blocks(file: SourceFile, stream: BufferedReader) -> Iterator[Block]:
    row_count = decoded_bytes = 0
    try:
        for batch in _open_batches(stream):
            batch.validate(full=True)
            batch_bytes = sum(map(_count_decoded_bytes, batch.columns))
            decoded_bytes += batch_bytes
            check_compression_ratio(decoded_bytes, file.size, file.source_name)
            require_memory(batch_bytes, file.source_name)
            # Ignore the index columns that pandas writes.
            indices = [index for index, name in enumerate(batch.schema.names) if not name.startswith("__index_level_")]
            yield Block(pa.table(batch.select(indices)), make_row_namer(f"{file.source_name}, row", row_count + 1))
            row_count += len(batch)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file.source_name} is corrupt or truncated: {error}") from None


def _open_batches(stream: BufferedReader) -> Iterator[pa.RecordBatch]:
    first_bytes = stream.peek()
    source = stream if stream.seekable() else pa.BufferReader(stream.read())
    if first_bytes.startswith(ARROW_STREAM_MAGIC):
        return pa.ipc.open_stream(source)
    if first_bytes.startswith(ARROW_FILE_MAGIC):
        arrow = pa.ipc.open_file(source)
        return map(arrow.get_batch, range(arrow.num_record_batches))
    # Keep dictionaries encoded, so that their decoded size is known before it is allocated. Arrow cannot do so for a
    # column that has delta-encoded pages.
    metadata = pyarrow.parquet.read_metadata(source)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    encoded = {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
    encoded -= {chunk.path_in_schema for chunk in chunks if "DELTA" in str(chunk.encodings)}
    parquet = pyarrow.parquet.ParquetFile(
        source, read_dictionary=encoded, pre_buffer=False, page_checksum_verification=True
    )
    return parquet.iter_batches(ROWS_PER_BLOCK, use_threads=False)


def _count_decoded_bytes(column: pa.Array) -> int:
    """Return the size that `column` has once the text in its dictionaries is decoded."""
    if pa.types.is_dictionary(column.type):
        with suppress(pa.ArrowNotImplementedError):  # The values are not text.
            return pc.sum(pc.binary_length(column.dictionary).take(column.indices), min_count=0).as_py()
    if pa.types.is_struct(column.type):
        return sum(map(_count_decoded_bytes, column.flatten()))
    return _count_decoded_bytes(column.values) if hasattr(column, "values") else column.nbytes
