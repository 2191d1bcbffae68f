"""Read labelled queries, triples and candidate lists, from Python values or from a file in blocks."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.columns.lookup_schemas import CandidateSchema, QuerySchema
from wikikg_scale.data.columns.schema import TableSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.reader import collect_diagnostics, read_source
from wikikg_scale.data.table import Block
from wikikg_scale.data.typed_ids import prefix_labels_with_type
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.labels import RowNamer, Vocabulary, find_label_indices, format_row_prefix, to_label_array
from wikikg_scale.graph.triples import Triples
from wikikg_scale.queries.unknown_labels import UnknownLabelTracker

log = logging.getLogger("wikikg_scale")

PLACEHOLDER_ID = -1
"""The id that stands for the element of a query that is to be predicted."""
PLACEHOLDER_LABEL = "?"


@dataclass(frozen=True)
class LabelledQueries:
    """A batch of queries or triples as three columns of labels. The element to predict is null.

    Attributes:
        name_row: Gives a row's location in its source, for error messages.
        first_index: The zero-based index of the batch's first row among all rows read.
    """

    head: pa.Array
    relation: pa.Array
    tail: pa.Array
    name_row: RowNamer | None = None
    first_index: int = 0

    @staticmethod
    def from_labels(head: Any, relation: Any, tail: Any) -> "LabelledQueries":
        """Build a batch from a label, a list of labels or None for each column. Single labels are broadcast."""
        columns = [to_label_array([None] if labels is None else labels) for labels in (head, relation, tail)]
        sizes = {len(column) for column in columns} - {1}
        require(len(sizes) <= 1, f"The head, relation and tail lists have different lengths: {sorted(sizes)}.")
        size = max(sizes, default=1)
        return LabelledQueries(*(column if len(column) == size else pa.repeat(column[0], size) for column in columns))

    def encode_triples(
        self, entities: Vocabulary, relations: Vocabulary, tracker: UnknownLabelTracker
    ) -> tuple[np.ndarray, Triples]:
        """Encode rows that have all three labels. Return the indices of the rows not skipped, and their ids."""
        return self._encode(entities, relations, tracker, np.ones((3, len(self.head)), bool))

    def encode_queries(
        self, entities: Vocabulary, relations: Vocabulary, tracker: UnknownLabelTracker
    ) -> tuple[np.ndarray, Triples]:
        """Like `encode_triples`, for rows that lack exactly one label. Its id is `PLACEHOLDER_ID`."""
        is_given = np.stack(
            [column.is_valid().to_numpy(zero_copy_only=False) for column in (self.head, self.relation, self.tail)]
        )
        if len(invalid_rows := np.flatnonzero(is_given.sum(0) != 2)):
            has_head, has_relation, has_tail = is_given[:, invalid_rows[0]]
            hint = " Omit the one to predict, or score the complete triple." if has_head and has_tail else ""
            message = f"A query needs either a head or a tail.{hint}" if has_relation else "The relation is missing."
            raise UserError(format_row_prefix(self.name_row, int(invalid_rows[0])) + message)
        return self._encode(entities, relations, tracker, is_given)

    def _encode(
        self, entities: Vocabulary, relations: Vocabulary, tracker: UnknownLabelTracker, is_given: np.ndarray
    ) -> tuple[np.ndarray, Triples]:
        """Heads and tails share one lookup, because each lookup scans the whole vocabulary."""
        ids = np.full(is_given.shape, PLACEHOLDER_ID)
        for vocabulary, roles, columns in (
            (entities, [0, 2], [self.head, self.tail]),
            (relations, [1], [self.relation]),
        ):
            rows, column_indices = np.nonzero(is_given[roles].T)
            labels = pa.concat_arrays(columns).take(column_indices * len(self.head) + rows)
            ids[np.take(roles, column_indices), rows] = tracker.find_ids(vocabulary, labels, self._make_row_namer(rows))
        rows = np.flatnonzero(tracker.mark_kept_rows((ids >= 0) | ~is_given))
        return rows, Triples(*ids[:, rows])

    def _make_row_namer(self, rows: np.ndarray) -> RowNamer | None:
        name_row = self.name_row
        return name_row and (lambda index: name_row(int(rows[index])))


def read_queries(
    source: Any,
    entities: Vocabulary,
    relations: Vocabulary,
    config: PrepareConfig,
    schema_type: type[QuerySchema] = QuerySchema,
) -> Iterator[LabelledQueries]:
    """Yield at least one batch from `source`. An empty cell becomes null, as does `?` unless it labels an entity."""
    null_markers = pa.array([""] if PLACEHOLDER_LABEL in entities else ["", PLACEHOLDER_LABEL], pa.large_string())
    vocabularies = {"head": entities, "relation": relations, "tail": entities}
    row_count = 0
    for block, should_trim in _read_blocks(source, schema_type(config, entities, set(relations.labels.to_pylist()))):
        columns = {}
        for role, vocabulary in vocabularies.items():
            cells = _get_column(block, role)
            if should_trim:
                cells = _trim_whitespace(cells, vocabulary)
            cells = pc.if_else(pc.is_in(cells, null_markers), None, cells)
            columns[role] = _prefix_types(cells, _get_column(block, f"{role}_type"), vocabulary, config)
        block = Block(pa.table(columns), block.name_row).filter(pc.coalesce(*columns.values()).is_valid())
        head, relation, tail = (_get_column(block, role) for role in vocabularies)
        yield LabelledQueries(head, relation, tail, block.name_row, row_count)
        row_count += len(head)


def read_candidates(source: Any, entities: Vocabulary, config: PrepareConfig, keep_unknown: bool = False) -> list[str]:
    """Read a list of entity labels. An unknown label raises UserError with its line, unless `keep_unknown` is set."""
    candidates = []
    for block, should_trim in _read_blocks(source, CandidateSchema(config, entities)):
        labels = _get_column(block, "entity")
        labels = _trim_whitespace(labels, entities) if should_trim else labels
        if not keep_unknown:
            entities.find_ids(labels, block.name_row)
        candidates += labels.to_pylist()
    return candidates


def _read_blocks(source: Any, schema: TableSchema) -> Iterator[tuple[Block, bool]]:
    """Yield at least one block, and whether whitespace around its labels may be accidental. Dropped rows are logged."""
    is_file = isinstance(source, str | PathLike)
    tables = []
    is_empty = True
    for reader in read_source(source, "the table", schema):
        tables.append(reader.table)
        for block in reader:
            is_empty = False
            yield block, is_file and schema.config.trim is None
    require(not is_empty, f"{source if is_file else 'The table'} is empty.")
    for diagnostic in collect_diagnostics(tables):
        log.info("%s: %s", source if is_file else "The table", diagnostic)


def _get_column(block: Block, role: str) -> pa.Array:
    """Return the column for `role`, or nulls if the table has none."""
    cells = block.cells
    return to_label_array(cells[role] if role in cells.column_names else pa.nulls(len(cells)))


def _trim_whitespace(cells: pa.Array, vocabulary: Vocabulary) -> pa.Array:
    """Trim each cell, unless its untrimmed text is a label in `vocabulary`."""
    trimmed = pc.utf8_trim_whitespace(cells)
    if trimmed.equals(cells):
        return cells
    return pc.if_else(find_label_indices(cells.fill_null(""), vocabulary.labels) >= 0, cells, trimmed)


def _prefix_types(cells: pa.Array, types: pa.Array, vocabulary: Vocabulary, config: PrepareConfig) -> pa.Array:
    """Rewrite cells as `type/id`. If `config.typed_ids` is unset, do so only where `vocabulary` has that label."""
    if types.null_count == len(types) or config.typed_ids is False:
        return cells
    typed = prefix_labels_with_type(types, cells)
    if config.typed_ids:
        return typed
    return pc.if_else(find_label_indices(typed.fill_null(""), vocabulary.labels) >= 0, typed, cells)
