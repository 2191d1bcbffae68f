"""The registry of file formats. Each format is a module with `matches_format` and `read_table`, listed in FORMATS.

A format only parses a file into a `Table`; `data/columns/` assigns roles to its columns. A format imports its
third-party library inside `read_table`, so that commands that read no such file start faster.
"""

from collections.abc import Callable
from io import BufferedReader
from typing import NamedTuple

from wikikg_scale.data.columns.schema import TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.formats import columnar, delimited, json_records, rdf, spreadsheet
from wikikg_scale.data.table import Table
from wikikg_scale.errors import UserError

TABLE_SETTINGS = frozenset({"columns", "header", "time", "trim", "truth", "typed_ids"})
"""The reader settings that apply to every tabular format."""
TEXT_SETTINGS = TABLE_SETTINGS | {"encoding", "skip_lines"}


class Format(NamedTuple):
    """A file format.

    Attributes:
        matches_format: Returns whether a file is in this format, given its first bytes and its extensions.
        read_table: Parses a file, given the open stream of its decompressed bytes.
        settings: The fields of `PrepareConfig` that apply to this format.
    """

    name: str
    matches_format: Callable[[bytes, list[str], PrepareConfig], bool]
    read_table: Callable[[SourceFile, BufferedReader, TableSchema], Table]
    settings: frozenset[str]


FORMATS = (
    Format("Parquet or Arrow", columnar.matches_format, columnar.read_table, TABLE_SETTINGS),
    Format("spreadsheet", spreadsheet.matches_format, spreadsheet.read_table, TABLE_SETTINGS | {"sheet", "skip_lines"}),
    Format("RDF", rdf.matches_format, rdf.read_table, frozenset({"encoding"})),
    Format("JSON", json_records.matches_format, json_records.read_table, TEXT_SETTINGS),
    Format("delimited text", delimited.matches_format, delimited.read_table, TEXT_SETTINGS | {"delimiter", "quoted"}),
)


def detect_format(file: SourceFile, stream: BufferedReader, config: PrepareConfig) -> Format:
    """Return the first of FORMATS that matches `file`. Does not advance `stream`."""
    extensions = [extension.lower() for extension in file.relative_path.suffixes[-2:]]
    for file_format in FORMATS:
        if file_format.matches_format(stream.peek(), extensions, config):
            return file_format
    raise UserError(f"{file.source_name}: this file type is not supported. Save the table as CSV, TSV or Parquet.")
