"""Store arrays as uncompressed Arrow IPC files with one record batch, which can be memory-mapped without a copy."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from wikikg_scale.errors import CorruptFileError


def write_columns(
    path: Path, columns: Mapping[str, np.ndarray | pa.Array], metadata: Mapping[str, str] | None = None
) -> None:
    """Write columns of equal length. A [rows, d] array is stored as fixed-size lists.

    Contiguous arrays are written without a copy. The write is not atomic.
    """
    batch = pa.record_batch({name: as_arrow(column) for name, column in columns.items()}, metadata=metadata)
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)  # a table may have more than 2^31 elements
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, batch.schema, options=options) as writer:
        writer.write_batch(batch)


def as_arrow(column: np.ndarray | pa.Array) -> pa.Array:
    """View a [rows] or [rows, d] array as an Arrow array."""
    if isinstance(column, pa.Array):
        return column
    values = pa.array(np.ascontiguousarray(column).reshape(-1))
    return pa.FixedSizeListArray.from_arrays(values, column.shape[1]) if column.ndim == 2 else values


def map_batch(path: Path) -> pa.RecordBatch:
    """Memory-map a file as a record batch, including string columns. The file's metadata is `.schema.metadata`."""
    return _map_file(path)[0]


def map_columns(path: Path) -> dict[str, np.ndarray]:
    """Memory-map a file of numeric columns as read-only arrays of shape [rows] or [rows, d]."""
    batch = map_batch(path)
    return {name: as_numpy(batch[name]) for name in batch.schema.names}


def as_numpy(column: pa.Array) -> np.ndarray:
    """View a numeric Arrow array, or one of fixed-size numeric lists, as a read-only NumPy array."""
    if pa.types.is_fixed_size_list(column.type):
        return as_numpy(column.flatten()).reshape(len(column), column.type.list_size)
    return column.to_numpy()


def read_rows(path: Path, name: str, rows: np.ndarray) -> np.ndarray:
    """Copy the `rows` of the column `name`, with one `read` call per range of consecutive rows.

    Pages accessed through a memory map count as the process's resident memory; pages accessed by `read` do not.
    """
    batch, file_address = _map_file(path)
    column = as_numpy(batch[name])
    rows = np.asarray(rows, np.int64)
    result = np.empty((len(rows), *column.shape[1:]), column.dtype)
    if len(rows) == 0:
        return result
    if rows.min() < 0 or rows.max() >= len(column):
        raise IndexError(f"Rows {rows.min()} to {rows.max()} are out of range: {path} has {len(column)} rows")
    offset = column.ctypes.data - file_address
    boundaries = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    with open(path, "rb") as file:
        for begin, end in pairwise(boundaries):
            file.seek(offset + int(rows[begin]) * column.strides[0])
            file.readinto(result[begin:end].data)
    return result


def _map_file(path: Path) -> tuple[pa.RecordBatch, int]:
    """Return the file's record batch and the base address of its memory map."""
    try:
        with pa.memory_map(str(path)) as file:
            buffer = file.read_buffer()
        return pa.ipc.open_file(buffer).get_batch(0), buffer.address
    except (pa.ArrowException, OSError, ValueError) as error:
        raise CorruptFileError(f"{path} is missing or corrupt: {error}.") from None
