"""In-memory tables: a DataFrame, an object with Arrow's stream interface, a dict of columns, rows, or a DGLGraph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from wikikg_scale.data.columns.schema import TableSchema
from wikikg_scale.data.dgl_graphs import convert_dgl_graph, is_dgl_graph
from wikikg_scale.data.table import Block, Table, make_row_namer
from wikikg_scale.errors import require


def read_table(source: Any, source_name: str, schema: TableSchema) -> Table:
    """Convert `source` to a table of one block. A column that Arrow cannot convert is an error only if selected."""
    header, columns = _get_columns(convert_dgl_graph(source) if is_dgl_graph(source) else source, source_name, schema)
    require(len(set(map(len, columns))) <= 1, f"The columns of {source_name} have different lengths.")
    arrays = []
    errors = {}
    for index, cells in enumerate(columns):
        try:
            arrays.append(_convert_to_arrow(cells))
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            column_name = header[index] if header else index + 1
            errors[index] = f"{source_name}, column {column_name}: labels must be all text or all integers ({error})."
            arrays.append(pa.nulls(len(cells)))
    cells = pa.table(arrays, [str(index) for index in range(len(arrays))])
    block = Block(cells, make_row_namer(f"{source_name}, row"))
    return Table(source_name, None if schema.config.header is False else header, iter([block]), column_errors=errors)


def _get_columns(source: Any, source_name: str, schema: TableSchema) -> tuple[list[str] | None, Sequence[Any]]:
    """Return the header of `source`, or None if it has none, and its columns."""
    if hasattr(source, "iloc") and source.ndim == 2:
        header = None if source.columns.inferred_type == "integer" else [str(name) for name in source.columns]
        return header, [source.iloc[:, index] for index in range(source.shape[1])]
    if isinstance(source, Mapping):
        return [str(name) for name in source], list(source.values())
    if hasattr(source, "__arrow_c_stream__") and not hasattr(source, "iloc"):
        table = pa.table(source)
        return table.column_names, table.columns
    rows = np.array(source, object) if isinstance(source, list | tuple) else np.asarray(source)
    rows = rows.reshape(0, 3) if rows.shape == (0,) else rows
    require(
        rows.ndim == 2,
        f"Cannot read triples from {source_name}, a {type(source).__name__} of shape {rows.shape}. Pass a path, a "
        "DataFrame, an Arrow table, or rows of (head, relation, tail).",
    )
    first_row = [str(cell) for cell in rows[:1].ravel()]
    if schema.config.header:
        return first_row, list(rows[1:].T)
    require(
        not schema.is_header(first_row),
        f"{source_name}, row 1: {first_row} may be a header or a triple. Specify which with prepare.header.",
    )
    return None, list(rows.T)


def _convert_to_arrow(cells: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "UT":
        cells = cells.astype(object)  # Arrow would truncate a fixed-width string at a NUL.
    return cells if isinstance(cells, pa.Array | pa.ChunkedArray) else pa.array(cells, from_pandas=True)
