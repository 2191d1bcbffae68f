"""Select the reader settings of a graph's source that also fit another file.

A setting describes one file, and another file of the same format may differ: it may have a header, no title, or only
two columns. So each setting is checked against the file's first rows and the graph's labels before it is inherited.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, combinations
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from wikikg_scale.data.columns.lookup_schemas import QuerySchema
from wikikg_scale.data.columns.names import normalise_name
from wikikg_scale.data.columns.triple_schema import EDGE_LIST_RELATION
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile, open_source
from wikikg_scale.data.formats import detect_format, memory
from wikikg_scale.data.formats.text import read_chunks
from wikikg_scale.data.layouts.detection import NODE_FILE_NAME
from wikikg_scale.data.layouts.split_names import assign_splits
from wikikg_scale.data.table import MEMORY_FORMAT, Table
from wikikg_scale.errors import UserError
from wikikg_scale.graph.labels import Vocabulary, find_label_indices, to_label_array
from wikikg_scale.graph.manifest import SourceLayout
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples

Content = Literal["triples", "queries", "labels"]
"""What a file holds: triples to add, queries or triples to look up, or a list of candidates or display names."""
ReaderSettings = dict[str, Any]
"""Values by field name of `PrepareConfig`."""
Rows = list[list[str]]

SYNTAX_SETTINGS = ("sheet", "delimiter", "quoted", "trim")
SAMPLE_ROW_COUNT = 200
MIN_DIRECTED_TRIPLES = 50
MAX_DIRECTED_OVERLAP = 0.02
"""A relation shows its direction if it has this many triples, and at most this fraction of its heads are also tails."""


def select_source_settings(
    layout: SourceLayout, graph: Graph, source: Any, given: ReaderSettings, content: Content
) -> ReaderSettings:
    """Return the settings of `layout` that fit `source`, a path or an in-memory table, and that `given` lacks."""
    settings = {name: value for name, value in layout.settings.items() if name not in given}
    if not isinstance(source, str | PathLike):
        is_row_list = isinstance(source, list | tuple | np.ndarray)
        has_named_columns = layout.header is not None and not layout.settings.get("header")
        is_single_pass = isinstance(source, pa.RecordBatchReader)
        if layout.format_name != MEMORY_FORMAT or (is_row_list and has_named_columns) or is_single_pass:
            return {}
        return _TableInspector(source, graph, layout, content).select_settings(settings, given)
    with suppress(UserError), open_first_file(source) as file:  # reading `source` reports the error
        with file.open() as stream:
            file_format = detect_format(file, stream, PrepareConfig(delimiter=given.get("delimiter")))
        if layout.format_name in (file_format.name, None):
            settings = {name: value for name, value in settings.items() if name in file_format.settings}
            encoding = {"encoding": settings["encoding"]} if "encoding" in settings and not _is_utf8(file) else {}
            if content == "labels" or "columns" not in file_format.settings:
                return encoding
            return encoding | _TableInspector(file, graph, layout, content).select_settings(settings, given | encoding)
    return {}


@contextmanager
def open_first_file(source: str | PathLike[str]) -> Iterator[SourceFile]:
    """Yield the file at `source`, or the first file of training triples in that directory or archive."""
    with open_source(Path(source).expanduser()) as listing:
        files = listing.files if len(listing.files) == 1 else assign_splits(listing.files, str(source))["train"]
        yield min(files, key=lambda file: bool(NODE_FILE_NAME.search(file.relative_path.name)))


def _is_utf8(file: SourceFile) -> bool:
    """Text in another encoding is almost never valid UTF-8, unless it is ASCII."""
    with suppress(UserError), file.open() as stream:
        return all(chunk.text for chunk in read_chunks(stream, file.source_name, "utf-8"))
    return False


class _TableInspector:
    """Reads the first rows of `source`, a `SourceFile` or an in-memory table, under different settings."""

    def __init__(self, source: Any, graph: Graph, layout: SourceLayout, content: Content) -> None:
        self.source = source
        self.graph = graph
        self.source_header = layout.header
        self.is_query = content == "queries"
        self.entities = Vocabulary.for_entities(graph)
        self.relations = set(graph.relation_labels.to_pylist())

    def select_settings(self, settings: ReaderSettings, given: ReaderSettings) -> ReaderSettings:
        syntax = {name: settings[name] for name in SYNTAX_SETTINGS if name in settings}
        if self.is_query and syntax.get("trim") is False:  # a lookup trims only the cells that are not labels
            del syntax["trim"]
        selected, rows = self._select_syntax(syntax, given)
        if "skip_lines" in settings:
            skip = {"skip_lines": settings["skip_lines"]}
            selected_with_skip, rows_with_skip = self._select_syntax(syntax, given | skip)
            skips_table_start = (
                rows and rows[:1] != rows_with_skip[:1] and (self._is_header(rows[0]) or self._is_data(rows[0]))
            )
            if rows_with_skip and not skips_table_start:
                selected, rows = selected_with_skip | skip, rows_with_skip
        if not rows:
            return {}
        selected |= self._select_header(settings, rows[0]) | self._select_columns(settings, rows)
        return {name: value for name, value in selected.items() if name not in given}

    def _select_syntax(self, settings: ReaderSettings, given: ReaderSettings) -> tuple[ReaderSettings, Rows]:
        """Return the largest subset of `settings` that yields a table with the most known labels, and its rows."""
        subsets = chain.from_iterable(combinations(settings.items(), size) for size in range(len(settings), -1, -1))
        results = [(dict(subset), self._read_rows(given | dict(subset))) for subset in subsets]
        return max(results, key=lambda result: (bool(result[1]), self._count_known_labels(result[1])))

    def _read_rows(self, settings: ReaderSettings) -> Rows:
        """Return the first rows, starting with any header, or [] if `settings` do not give a table."""
        syntax = {name: settings[name] for name in (*SYNTAX_SETTINGS, "encoding", "skip_lines") if name in settings}
        schema = QuerySchema(PrepareConfig(**syntax, header=True), self.entities, self.relations)
        with suppress(UserError):
            if not isinstance(self.source, SourceFile):
                return _get_first_rows(memory.read_table(self.source, "the table", schema))
            with self.source.open() as stream:
                file_format = detect_format(self.source, stream, schema.config)
                rows = _get_first_rows(file_format.read_table(self.source, stream, schema))
            # A partitioned source has columns in its directory names.
            partitions = self.source.parse_partitions()
            keys = [key for key in self.source_header or [] if key in partitions and rows and key not in rows[0]]
            values = [partitions[key] or "" for key in keys]
            return [row + (values if index else keys) for index, row in enumerate(rows)]
        return []

    def _count_known_labels(self, rows: Rows) -> int:
        cells = to_label_array(list(chain.from_iterable(rows)))
        vocabularies = self.graph.entity_labels, self.graph.relation_labels
        return sum(int(np.count_nonzero(find_label_indices(cells, labels) >= 0)) for labels in vocabularies)

    def _has_known_names(self, row: list[str]) -> bool:
        return QuerySchema(PrepareConfig(), self.entities, self.relations).has_known_names(row)

    def _is_header(self, row: list[str]) -> bool:
        return row == self.source_header or self._has_known_names(row)

    def _is_data(self, row: list[str]) -> bool:
        return not self._is_header(row) and self._count_known_labels([row]) > 0

    def _select_header(self, settings: ReaderSettings, top_row: list[str]) -> ReaderSettings:
        """Select `header`, and `typed_ids`, which depends on the header's type columns."""
        selected: ReaderSettings = {}
        if top_row == self.source_header:
            selected["header"] = True
        elif settings.get("header") is False and not self._has_known_names(top_row):
            selected["header"] = False
        elif settings.get("header") and self.source_header is None and not self._is_data(top_row):
            selected["header"] = True
        type_column_count = sum(normalise_name(cell).endswith("type") for cell in top_row)
        if "typed_ids" in settings and (top_row == self.source_header or type_column_count >= 2):
            selected["typed_ids"] = settings["typed_ids"]
        return selected

    def _select_columns(self, settings: ReaderSettings, rows: Rows) -> ReaderSettings:
        """Select `columns` and `truth`. A name must be in the header, and a position must not contradict it."""
        top_row = rows[0]
        has_other_header = top_row != self.source_header and self._has_known_names(top_row)
        indices = {cell.strip().casefold(): index for index, cell in enumerate(top_row)}
        indices = {name: index for name, index in indices.items() if not name.isdecimal()}
        indices |= {} if has_other_header else {str(index + 1): index for index in range(len(top_row))}
        truth, time = (indices.get(str(settings.get(name)).casefold()) for name in ("truth", "time"))
        columns = PrepareConfig(columns=settings.get("columns")).column_list
        if not columns and time is not None and not self._has_known_names(top_row):
            columns = [str(index + 1) for index in range(len(top_row)) if index not in (truth, time)]
        present = [column for column in columns if column.casefold() in indices]
        if self.is_query:  # two columns are a relation and an entity here, not an edge list
            fits = len(columns) == 3 and (present == columns or (len(present) == 2 and not present[0].isdecimal()))
        else:
            fits = len(columns) in (2, 3) and present == columns
        is_positional = fits and top_row != self.source_header and all(map(str.isdecimal, present))
        if is_positional and self._has_default_order(rows, [indices[column] for column in present]):
            return {}
        selected = {"truth": settings["truth"]} if truth is not None or settings.get("truth") == "none" else {}
        return selected | ({"columns": present} if fits else {})

    def _has_default_order(self, rows: Rows, indices: list[int]) -> bool:
        """Return whether the graph's labels show that `rows` are (head, relation, tail), and not in `indices`."""
        default_indices = list(range(len(rows[0])))
        if len(default_indices) > 3:
            return False
        inherited, default = (self._encode_rows(rows, order) for order in (indices, default_indices))
        inherited_count, default_count = (np.count_nonzero(np.stack(ids) >= 0) for ids in (inherited, default))
        if indices == default_indices[::-1]:
            return _is_reversed(inherited, self.graph)
        return bool(default_count > inherited_count)

    def _encode_rows(self, rows: Rows, indices: list[int]) -> Triples:
        """Return the ids in the head, relation and tail columns `indices`, or -1. An edge list has two indices."""
        head, *relation, tail = (to_label_array([row[index] for row in rows]) for index in indices)
        relation = relation or [to_label_array([EDGE_LIST_RELATION] * len(rows))]
        return Triples(
            find_label_indices(head, self.graph.entity_labels),
            find_label_indices(relation[0], self.graph.relation_labels),
            find_label_indices(tail, self.graph.entity_labels),
        )


def _get_first_rows(table: Table) -> Rows:
    """Return the header and the first rows as text, or [] for fewer than two columns."""
    rows = [table.header] if table.header else []
    if block := next((block for block in table.blocks if len(block.cells)), None):
        columns = (_format_cells(column) for column in block.cells.slice(0, SAMPLE_ROW_COUNT).columns)
        rows += map(list, zip(*columns, strict=True))
    return rows if rows and len(rows[0]) >= 2 else []


def _format_cells(column: pa.ChunkedArray) -> list[str]:
    with suppress(pa.ArrowException):  # a nested column holds no labels
        return column.cast(pa.large_string()).fill_null("").to_pylist()
    return [""] * len(column)


def _is_reversed(triples: Triples, graph: Graph) -> bool:
    """Return whether the heads of `triples` are their relations' tails in `graph`, and the tails their heads."""
    train = graph.triples("train")
    offsets = train.compute_relation_offsets(graph.num_relations)
    balance = 0
    votes: list[bool] = []
    for relation in np.unique(triples.relation[triples.relation >= 0]):
        known = train.take(slice(*offsets[relation : relation + 2]))
        head, _, tail = triples.take(triples.relation == relation)
        is_head, is_tail = np.zeros((2, graph.num_entities + 1), bool)  # the id -1 indexes the extra element
        is_head[known.head] = is_tail[known.tail] = True
        fits_reversed, fits = is_tail[head] | is_head[tail], is_head[head] | is_tail[tail]
        balance += int(fits_reversed.sum() - fits.sum())
        if known.size >= MIN_DIRECTED_TRIPLES and (
            max(is_tail[known.head].mean(), is_head[known.tail].mean()) <= MAX_DIRECTED_OVERLAP
        ):
            votes += (fits_reversed & ~fits).tolist()
    return balance > 0 and 2 * sum(votes) > len(votes)
