"""Validate the cells of a selected column, and cast them to labels or times."""

from bisect import bisect_left
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.errors import UserError
from wikikg_scale.graph.labels import RowNamer

TIME_TYPES = (pa.int64(), pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC"))
"""The types that a text column of times is parsed as, in order of preference."""


def is_blank(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a mask of the text cells that are null, empty or only whitespace."""
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells)).fill_null(True)


def cast_to_text(cells: pa.ChunkedArray, role: str, name_row: RowNamer) -> pa.ChunkedArray:
    """Cast `cells` to large_string. A column of floats is rejected, unless it holds only nulls and NaNs."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if not pa.types.is_floating(cells.type):  # A float has lost its spelling: it may have been 1, 1.0 or 001.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return cells.cast(pa.large_string())
    is_missing = cells.is_null(nan_is_null=True)
    if pc.all(is_missing).as_py():
        return pa.chunked_array([pa.nulls(len(cells), pa.large_string())])
    row = max(pc.index(is_missing, True).as_py(), 0)  # Report the first NaN: one turns an integer column into floats.
    raise UserError(
        f"{name_row(row)}: the {role} column has type {cells.type}. Labels must be text or integers: "
        "convert the column."
    )


def require_non_empty(cells: pa.ChunkedArray, role: str, name_row: RowNamer) -> None:
    """Raise a UserError with the location of the first cell that is blank, null or NaN."""
    is_empty = is_blank(cells) if cells.type == pa.large_string() else cells.is_null(nan_is_null=True)
    if (row := pc.index(is_empty, True).as_py()) >= 0:
        cause = "cell is empty" if isinstance(cells[row].as_py(), str) else "is missing (null or NaN)"
        raise UserError(f"{name_row(row)}: the {role} {cause}. Fill it in or remove the row.")


def cast_to_times(cells: pa.ChunkedArray, name_row: RowNamer) -> pa.ChunkedArray:
    """Cast `cells` to numbers or timestamps. Dates must be ISO 8601, as other formats are ambiguous in day order."""
    is_typed = pa.types.is_temporal(cells.type) or pa.types.is_floating(cells.type)
    cells = cells if is_typed else pc.utf8_trim_whitespace(cast_to_text(cells, "time", name_row))
    require_non_empty(cells, "time", name_row)
    if data_type := (cells.type if is_typed else _find_time_type(cells)):
        cells = cells.cast(data_type)
        require_non_empty(cells, "time", name_row)  # The text `nan` is parsed as a number.
        return cells
    row = bisect_left(range(len(cells)), True, key=lambda row: _find_time_type(cells[: row + 1]) is None)
    raise UserError(
        f"{name_row(row)}: the time {cells[row].as_py()!r} cannot be parsed. Times must be all numbers, or all "
        "ISO 8601 dates such as 2024-01-31 or 2024-01-31T09:30:00, either all with a time zone or all without."
    )


def _find_time_type(cells: pa.ChunkedArray) -> pa.DataType | None:
    for data_type in TIME_TYPES:
        with suppress(pa.ArrowInvalid):
            cells[:1].cast(data_type)  # A failing cast is slow, so try one cell first.
            return cells.cast(data_type).type
    return None
