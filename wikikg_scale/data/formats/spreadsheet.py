"""Spreadsheets: Excel's .xlsx, .xlsb and .xls, and OpenDocument's .ods."""

import io
import zipfile
from dataclasses import replace
from datetime import date, time
from itertools import islice
from shlex import quote
from typing import Any

from wikikg_scale.data.columns.schema import Row, TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.formats import grid
from wikikg_scale.data.limits import check_compression_ratio, require_memory
from wikikg_scale.data.table import ReadReport, Table
from wikikg_scale.errors import UserError, require

ZIP_MAGIC = b"PK\x03\x04"
XLS_MAGIC = b"\xd0\xcf\x11\xe0"
BYTES_PER_CELL = 100
"""The memory estimate for one cell. A sheet is loaded whole, including its empty cells."""

Sheet = list[tuple[int, Row]]
"""The non-blank rows of a sheet, each with its 1-based number."""


class _RoundedNumber(str):
    """The text of an integer that may have lost digits, as a float has only 53 bits."""


def matches_format(first_bytes: bytes, extensions: list[str], config: PrepareConfig) -> bool:
    return first_bytes.startswith((ZIP_MAGIC, XLS_MAGIC))


def read_table(file: SourceFile, stream: io.BufferedReader, schema: TableSchema) -> Table:
    report = ReadReport()
    sheets = _load_sheets(file, stream.read(), schema.config, report)
    if not sheets:
        return Table(file.source_name, None, iter(()), report, hand_editable=True)
    name = _select_sheet(sheets, schema, file.source_name)
    if len(sheets) > 1:
        report.diagnostics.append(f"read the sheet {name!r}; skipped {[other for other in sheets if other != name]}")
    prefix = f"{file.source_name}, sheet {name}, row"
    sample = dict(sheets[name][: grid.MAX_SAMPLE_LINES])
    start, has_header = grid.find_table_start(sample, schema, prefix, report)
    rows = [(number, row) for number, row in sheets[name] if number >= start]
    errors = {
        index: f"{prefix} {number}: the number {cell} is too long to be stored exactly. Enter such ids as text."
        for number, row in reversed(rows)
        for index, cell in enumerate(row)
        if isinstance(cell, _RoundedNumber)
    }
    table = grid.build_table(file.source_name, iter([grid.build_block(rows, prefix)]), has_header, report)
    return replace(table, column_errors=errors)


def _load_sheets(file: SourceFile, data: bytes, config: PrepareConfig, report: ReadReport) -> dict[str, Sheet]:
    """Load the sheet that `prepare.sheet` names, or else all visible sheets. Empty sheets are omitted."""
    import python_calamine

    sheets: dict[str, Sheet] = {}
    try:
        if data.startswith(ZIP_MAGIC):
            decompressed_bytes = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
            check_compression_ratio(decompressed_bytes, file.size, file.source_name)
            require_memory(2 * decompressed_bytes, file.source_name)
        workbook = python_calamine.load_workbook(io.BytesIO(data))
        requested = None if config.sheet is None else str(config.sheet)
        require(
            requested in (None, *workbook.sheet_names),
            f"prepare.sheet: {file.source_name} has no sheet {requested!r}. Its sheets are {workbook.sheet_names}.",
        )
        visible = python_calamine.SheetVisibleEnum.Visible
        hidden = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible != visible and not requested]
        report.diagnostics += [f"skipped a hidden sheet; --prepare.sheet {quote(name)} reads it" for name in hidden]
        for name in [requested] if requested else [name for name in workbook.sheet_names if name not in hidden]:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            last_row, last_column = sheet.end or (0, 0)
            require_memory(BYTES_PER_CELL * (last_row + 1) * (last_column + 1), f"{file.source_name}, sheet {name}")
            rows = ([_format_cell(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False))
            numbered = islice(enumerate(rows, 1), config.skip_lines, None)
            sheets[name] = [(number, row) for number, row in numbered if grid.has_content(row)]
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {file.source_name} as a spreadsheet: {error}.") from None
    return {name: rows for name, rows in sheets.items() if rows}


def _select_sheet(sheets: dict[str, Sheet], schema: TableSchema, source_name: str) -> str:
    """Return the name of the only sheet, or of the only one with a recognised header."""
    leading = {name: [row for _, row in rows[: grid.MAX_PREAMBLE_LINES]] for name, rows in sheets.items()}
    candidates = [name for name in sheets if any(map(schema.is_header, leading[name]))] or list(sheets)
    require(len(candidates) == 1, f"{source_name} has the sheets {list(sheets)}. Choose one with --prepare.sheet.")
    return candidates[0]


def _format_cell(cell: Any) -> str:
    """Convert a cell's value to a label. A sheet stores every number as a float, so 7.0 becomes `7`."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell)) if abs(cell) < 2**53 else _RoundedNumber(cell)
    if isinstance(cell, bool):
        return str(cell).upper()
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)
