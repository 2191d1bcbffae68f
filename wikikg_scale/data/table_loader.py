"""Load the triples of several tables as integer ids, and check that the tables are consistent."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.cells import is_blank
from wikikg_scale.data.columns.column_inference import TRIPLE_ROLES
from wikikg_scale.data.columns.lookup_schemas import DisplayNameSchema
from wikikg_scale.data.columns.triple_schema import TripleSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.consistency import check_relation_column, check_table_consistency
from wikikg_scale.data.files import SourceFile, format_file_list
from wikikg_scale.data.label_encoding import EncodedColumn, LabelEncoder, concat_encoded
from wikikg_scale.data.limits import require_memory, translate_memory_error
from wikikg_scale.data.reader import TableReader, collect_diagnostics, read_files, read_source
from wikikg_scale.data.table import Table
from wikikg_scale.data.typed_ids import apply_entity_types
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.manifest import SourceLayout
from wikikg_scale.graph.triples import Triples

log = logging.getLogger("wikikg_scale")

BYTES_PER_TRIPLE = 40
"""Working memory for deduplicating, splitting and writing a graph, in addition to its ids."""
DISPLAY_NAME_SETTINGS = {"encoding", "quoted", "trim"}
"""The reader settings that also apply to a file of display names. The others describe only the files of triples."""


@dataclass(frozen=True)
class LoadedTriples:
    """All the triples of a source in input order, including duplicates.

    Attributes:
        entities: The entity labels, indexed by id.
        relations: The relation labels, indexed by id.
        split_sizes: The row count of each split, in the order of `triples`. A split that consists of empty text
            files is omitted.
        times: Each row's timestamp, if `prepare.time` is set.
        display_names: The display names found in the tables, with the columns `id` and `name`.
        diagnostics: Lines for the graph's summary.
    """

    entities: pa.Array
    relations: pa.Array
    triples: Triples
    split_sizes: dict[str, int]
    times: pa.ChunkedArray | None
    display_names: pa.Table | None
    diagnostics: list[str]
    layout: SourceLayout


def load_tables(
    splits: Mapping[str, Iterable[TableReader]], config: PrepareConfig, known_entities: pa.Array | None = None
) -> LoadedTriples:
    """Read every table of every split, and encode the labels as ids.

    Args:
        splits: The readers of each split's tables, which use a `TripleSchema`.
        known_entities: The entity labels of an existing graph, if the triples will be added to one.
    """
    parts, columns, times = _encode_tables(splits)
    tables = [part.table for part in chain(*parts.values())]
    diagnostics = collect_diagnostics(tables)
    sizes = {split: sum(part.row_count for part in split_parts) for split, split_parts in parts.items()}
    require(sizes["train"], " ".join([f"{tables[0].source_name} is empty: there are no triples.", *diagnostics]))
    if empty_files := [Path(part.table.source_name).name for part in chain(*parts.values()) if not part.row_count]:
        diagnostics.append(f"skipped empty files: {format_file_list(empty_files)}")
    check_table_consistency(parts, config)

    if known_entities is None and "truth" in config.auxiliary_columns:
        has_truth = any("truth" in part.mapping.indices for part in chain(*parts.values()))
        require(
            has_truth, f"prepare.truth: {tables[0].source_name} has no column {config.truth!r}. Remove the setting."
        )
    if known_entities is None and config.columns is None:
        check_relation_column(columns, next(part for part in parts["train"] if part.row_count))
    entities = concat_encoded(columns["head"], columns["tail"])
    relations = columns["relation"]
    if config.trim is None and any(table.hand_editable for table in tables):
        diagnostics += _check_whitespace(entities.labels, tables) + _check_whitespace(relations.labels, tables)
    entities = apply_entity_types(entities, columns, config, known_entities, diagnostics)
    head, tail = np.split(entities.ids, 2)
    for split, split_parts in parts.items():
        if not sizes[split] and all(part.table.hand_editable for part in split_parts):
            del sizes[split]
    names = concat_display_names(names for table in tables for names in table.report.display_names)
    triples = Triples(head, relations.ids, tail)
    layout = SourceLayout(tables[0].format_name, tables[0].header, {})
    return LoadedTriples(entities.labels, relations.labels, triples, sizes, times, names, diagnostics, layout)


def load_files(splits: Mapping[str, list[SourceFile]], config: PrepareConfig) -> LoadedTriples:
    schema = TripleSchema(config)
    return load_tables({split: read_files(files, schema) for split, files in splits.items()}, config)


def _encode_tables(
    splits: Mapping[str, Iterable[TableReader]],
) -> tuple[dict[str, list[TableReader]], dict[str, EncodedColumn], pa.ChunkedArray | None]:
    """Return the exhausted readers of each split, the encoded column of each role, and the times if there are any."""
    parts: dict[str, list[TableReader]] = {split: [] for split in splits}
    times = []
    row_count = 0
    with ThreadPoolExecutor(2) as pool:  # One thread each for heads and tails. Arrow releases the GIL.
        encoders: dict[str, LabelEncoder] = defaultdict(lambda: LabelEncoder(pool))
        for split, reader in ((name, reader) for name in splits for reader in splits[name]):
            parts[split].append(reader)
            for cells, _ in reader:
                row_count += len(cells)
                text_bytes = sum(encoder.nbytes for encoder in encoders.values())
                require_memory(text_bytes + BYTES_PER_TRIPLE * row_count, reader.table.source_name)
                for role in cells.column_names:
                    if role == "time":
                        times.append(cells.select([role]))
                    else:
                        encoders[role].add_cells(cells[role].fill_null(""))
        for encoder in encoders.values():
            encoder.submit_batch()
        return parts, {role: encoders.pop(role).finish_encoding() for role in list(encoders)}, _concat_times(times)


def read_triples(source: Any, config: PrepareConfig | None = None, known_entities: pa.Array | None = None) -> pa.Table:
    """Read all the triples of a file, archive, directory or in-memory table, in input order and with duplicates.

    Args:
        known_entities: The entity labels of an existing graph, if the triples will be added to one.

    Returns:
        A table of labels with the large_string columns `head`, `relation` and `tail`.
    """
    config = config or PrepareConfig()
    schema = TripleSchema(config)
    if known_entities is not None:
        schema.blank_nodes.update(known_entities.filter(pc.starts_with(known_entities, "_:")).to_pylist())
    with translate_memory_error(source if isinstance(source, str | Path) else "the table"):
        loaded = load_tables({"train": read_source(source, "the table", schema)}, config, known_entities)
        head, relation, tail = loaded.triples
        table = pa.table(
            [loaded.entities.take(head), loaded.relations.take(relation), loaded.entities.take(tail)], TRIPLE_ROLES
        )
    for diagnostic in loaded.diagnostics:
        log.info("%s", diagnostic)
    return table


def read_display_names(path: Path, config: PrepareConfig) -> pa.Table:
    """Read a file of display names into a table with the columns `id` and `name`."""
    schema = DisplayNameSchema(PrepareConfig(**{name: getattr(config, name) for name in DISPLAY_NAME_SETTINGS}))
    tables = [block.cells for reader in read_source(path, "the names", schema) for block in reader]
    require(tables, f"prepare.names: {path} is empty.")
    return pa.concat_tables(tables)


def concat_display_names(tables: Iterable[pa.Table | None]) -> pa.Table | None:
    """Concatenate tables of display names, or return None if they hold none. An id's first name takes precedence."""
    filtered = [table.filter(pc.invert(is_blank(table["name"]))) for table in tables if table is not None]
    return pa.concat_tables(filtered) if any(map(len, filtered)) else None


def _concat_times(times: list[pa.Table]) -> pa.ChunkedArray | None:
    try:
        return pa.concat_tables(times, promote_options="permissive")["time"] if times else None
    except pa.ArrowException as error:
        raise UserError(f"prepare.time: the column mixes incompatible time types ({error}).") from None


def _check_whitespace(labels: pa.Array, tables: list[Table]) -> list[str]:
    """Return a diagnostic for labels with surrounding whitespace. Raise if stripping it would merge two labels."""
    trimmed = pc.utf8_trim_whitespace(labels)
    is_padded = pc.not_equal(labels, trimmed)
    padded = labels.filter(is_padded)
    if len(padded) == 0:
        return []
    colliding = padded.filter(pc.is_in(trimmed.filter(is_padded), labels))
    if len(colliding) == 0:
        return [f"labels kept with leading or trailing whitespace, such as {padded[0].as_py()!r}: {len(padded):,}"]
    label = colliding[0].as_py()
    raise UserError(
        f"{', '.join(table.source_name for table in tables[:3])}: the label {label!r} differs from "
        f"{label.strip()!r} only by whitespace. Pass --prepare.trim true to merge them, or --prepare.trim false to "
        "keep both."
    )
