"""JSON records, one per line or all in one array. Python tuple and dict literals are accepted too."""

import ast
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, dropwhile, islice
from typing import Any

import pyarrow as pa

from wikikg_scale.data.columns.schema import TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.formats import grid
from wikikg_scale.data.formats.text import decode_preview, detect_encoding, reopen_chunks
from wikikg_scale.data.limits import require_memory
from wikikg_scale.data.table import Block, ReadReport, Table
from wikikg_scale.errors import UserError, require

LINE_RECORD = re.compile(r"""\s*[\[{(] *(["'].*|-?\d+ *,[^\t]*)[\]})],? *(\r|$)""", re.MULTILINE)
RECORD_LIST_KEYS = ("triples", "edges", "links", "relationships")
"""The keys under which a top-level object may hold its array of records."""
ARRAY_START = re.compile(r"""\s*\[\s*[\[{(]\s*["'\d]""")
OBJECT_START = re.compile(rf'\s*\{{(\s*\n\s*"|.*"(nodes|{"|".join(RECORD_LIST_KEYS)})": *\[)')
RECORD_CHUNK_SIZE = 1 << 13
MEMORY_PER_INPUT_BYTE = 20
"""The estimated size of a parsed document's Python objects, in bytes per byte of JSON."""

# Numbers are labels, so keep their original text.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str).decode

Records = Iterator[tuple[int, Any]]
"""Parsed records, each with its line number or record number."""


def matches_format(first_bytes: bytes, extensions: list[str], config: PrepareConfig) -> bool:
    text = decode_preview(first_bytes)
    has_json_extension = not {".json", ".jsonl", ".ndjson"}.isdisjoint(extensions)
    is_json = has_json_extension or _has_line_records(text) or ARRAY_START.match(text) or OBJECT_START.match(text)
    return config.delimiter is None and bool(is_json)


def _has_line_records(text: str) -> bool:
    """Return whether the first line of `text` is one complete record, rather than a document that contains records."""
    line = LINE_RECORD.match(text)
    record = line and _parse_literal(line[0].strip().removesuffix(","))
    return isinstance(record, list | tuple) or (isinstance(record, dict) and _find_record_list(record) is None)


def read_table(file: SourceFile, stream: io.BufferedReader, schema: TableSchema) -> Table:
    """Read records that are objects, whose keys become the header, or arrays, of which the first may be a header."""
    config = schema.config
    preview = decode_preview(stream.peek())
    # The first line may be longer than the preview, so the extension is checked too.
    is_jsonl = ".jsonl" in file.relative_path.suffixes and preview.startswith('{"')
    read_records: Callable[[], Records]
    if is_jsonl or _has_line_records(preview) or (config.skip_lines and not ARRAY_START.match(preview)):
        prefix = f"{file.source_name}, line"
        read_records = partial(_read_line_records, file, config)
    else:
        prefix = f"{file.source_name}, record"
        document = _read_document(stream, file.source_name, config)[config.skip_lines :]
        read_records = partial(enumerate, document, config.skip_lines + 1)
    records = read_records()
    leading = list(islice(records, grid.MAX_SAMPLE_LINES))
    if not leading:
        return Table(file.source_name, None, iter(()), hand_editable=True)
    first = leading[0][1]
    records = chain(leading, records)
    errors: dict[int, str] = {}
    if isinstance(first, dict):
        is_neo4j = first.get("type") in ("node", "relationship") and "id" in first
        flatten = _flatten_neo4j_record if is_neo4j else _flatten_record
        # A key may first occur in any record, so the keys need a pass of their own.
        keys = list(dict.fromkeys(chain.from_iterable(flatten(record) for _, record in read_records())))
        require(keys, f"{file.source_name} has only empty records.")
        if flatten(first) != first or any("." in key for key in keys):
            records = ((number, flatten(record)) for number, record in records)
        blocks = _iter_blocks(records, keys, prefix, errors)
        return Table(file.source_name, keys, blocks, hand_editable=True, column_errors=errors)
    require(
        first and isinstance(first, list | tuple),
        f"{prefix} {leading[0][0]} is not an object or a non-empty array: {first!r:.200}",
    )
    report = ReadReport()
    indices = range(len(first))
    sample = _build_block(leading, indices, prefix, errors).cells.to_pylist()
    rows = {number: list(row.values()) for (number, _), row in zip(leading, sample, strict=True)}
    start, has_header = grid.find_table_start(rows, schema, prefix, report)
    blocks = _iter_blocks(dropwhile(lambda pair: pair[0] < start, records), indices, prefix, errors)
    return replace(grid.build_table(file.source_name, blocks, has_header, report), column_errors=errors)


def _parse_literal(text: str) -> Any:
    """Parse `text` as JSON or as a Python literal, without executing code. Return None if it is neither."""
    try:
        return _decode_json(text)
    except (ValueError, RecursionError):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return ast.literal_eval(text)
    return None


def _read_line_records(file: SourceFile, config: PrepareConfig) -> Records:
    for chunk in reopen_chunks(file, config.encoding, config.skip_lines):
        lines = {number: line for number, line in enumerate(chunk.iter_lines(), chunk.start_line) if not line.isspace()}
        try:
            records = _decode_json(f"[{','.join(lines.values())}]")  # Much faster than one call per line.
        except (ValueError, RecursionError):
            records = []
        if len(records) != len(lines):
            records = [_parse_literal(line.strip().removesuffix(",")) for line in lines.values()]
            for number in (number for number, record in zip(lines, records, strict=True) if record is None):
                raise UserError(
                    f"{file.source_name}, line {number} is not a complete JSON value: {lines[number]!r:.200}"
                )
        yield from zip(lines, records, strict=True)


def _read_document(stream: io.BufferedReader, source_name: str, config: PrepareConfig) -> list[Any]:
    encoding = detect_encoding(stream.peek(), config.encoding)
    data = bytearray()
    while chunk := stream.read(1 << 24):
        data += chunk
        require_memory(MEMORY_PER_INPUT_BYTE * len(data), source_name)
    try:
        text = data.decode(encoding).strip() or "[]"
        document = _parse_literal(text) or _decode_json(text)  # The second call raises the JSON parser's error.
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source_name} is not {encoding} JSON: {error}") from None
    records = _find_record_list(document) if isinstance(document, dict) else document
    require(
        isinstance(records, list) and all(isinstance(record, dict | list | tuple) for record in records[:1]),
        f"{source_name} must hold an array of records, at the top level or under one of the keys "
        f"{', '.join(RECORD_LIST_KEYS)}.",
    )
    return records or []


def _find_record_list(document: dict[str, Any]) -> list[Any] | None:
    """Return the array under one of `RECORD_LIST_KEYS`, or None unless there is exactly one."""
    lists = [document[key] for key in RECORD_LIST_KEYS if isinstance(document.get(key), list)]
    return lists[0] if len(lists) == 1 else None


def _flatten_record(record: Any) -> dict[str, Any]:
    """Flatten one level of nesting: `{"head": {"id": 7}}` becomes `{"head.id": 7}`."""
    flat: dict[str, Any] = {}
    for key, value in record.items() if isinstance(record, dict) else []:
        if isinstance(value, dict):
            flat |= {f"{key}.{inner_key}": cell for inner_key, cell in value.items()}
        elif key in ("source_id", "target_id") and isinstance(value, list) and {"kind", "direction"} <= set(record):
            flat |= {key: "/".join(map(str, value)), "relation": record["kind"]}  # Hetionet's id is [type, identifier].
        else:
            flat[str(key)] = value
    return flat


def _flatten_neo4j_record(record: Any) -> dict[str, Any]:
    """Convert a record of Neo4j APOC's JSON export to the columns of its CSV export."""
    flat = _flatten_record(record)
    node = {"_id": flat.get("id"), "name": flat.get("properties.name")}
    edge = {"_start": flat.get("start.id"), "_type": flat.get("label"), "_end": flat.get("end.id")}
    return node | dict.fromkeys(edge) if flat.get("type") == "node" else dict.fromkeys(node) | edge


def _iter_blocks(records: Records, keys: list[str] | range, prefix: str, errors: dict[int, str]) -> Iterator[Block]:
    while chunk := list(islice(records, RECORD_CHUNK_SIZE)):
        yield _build_block(chunk, keys, prefix, errors)


def _build_block(chunk: list[tuple[int, Any]], keys: list[str] | range, prefix: str, errors: dict[int, str]) -> Block:
    """Build a block with a column for each of `keys`, object keys or array indices. `errors` receives column errors."""
    numbers, records = zip(*chunk, strict=True)
    are_arrays = isinstance(keys, range)
    for number, record in chunk:
        if not are_arrays and not isinstance(record, dict):
            raise UserError(f"{prefix} {number} is not an object, unlike the first record: {record!r:.200}")
        if are_arrays and not (isinstance(record, list | tuple) and len(record) == len(keys)):
            raise UserError(f"{prefix} {number} is not an array of {len(keys)} values: {record!r:.200}")
    columns = {}
    for index, key in enumerate(keys):
        cells = [record[key] for record in records] if are_arrays else [record.get(key) for record in records]
        for row in (row for row, value in enumerate(cells) if not isinstance(value, str)):
            value = cells[row]
            if isinstance(value, list | tuple) and index not in errors:
                errors[index] = f"{prefix} {numbers[row]}: {value!r:.200} is a list. Labels must be text or numbers."
            cells[row] = json.dumps(value) if isinstance(value, int | float) and value == value else ""  # NaN is empty.
        try:
            columns[str(key)] = pa.array(cells, pa.large_string())
        except UnicodeError as error:
            raise UserError(
                f"{prefix} {numbers[0]} or a later record has an unpaired Unicode surrogate: {error}"
            ) from None
    return Block(pa.table(columns), lambda row: f"{prefix} {numbers[row]}")
