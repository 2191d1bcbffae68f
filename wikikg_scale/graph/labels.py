"""Conversion between string labels and integer ids."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples

RowNamer = Callable[[int], str]
"""Maps a zero-based row index to its location for an error message, such as `queries.tsv, line 7`."""

MAX_LINEAR_SEARCHES = 3
"""Up to this many labels, one linear search each is faster than hashing the whole vocabulary."""


def format_row_prefix(name_row: RowNamer | None, row: int) -> str:
    """Return the location prefix of an error message about `row`, which is empty if `name_row` is None."""
    return f"{name_row(row)}: " if name_row else ""


def to_label_array(labels: Any) -> pa.Array:
    """Convert one label or a sequence to a large_string array. Integers become decimal strings, as on import."""
    labels = [labels] if isinstance(labels, str | int | np.integer) else labels
    try:
        array = labels if isinstance(labels, pa.Array | pa.ChunkedArray) else pa.array(labels, from_pandas=True)
        if pa.types.is_floating(array.type) and array.null_count < len(array):
            raise TypeError(f"got {array.type}")
        array = array.cast(pa.large_string())
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise UserError(f"Labels must be all strings or all integers: {error}.") from None
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def find_label_indices(labels: pa.Array, vocabulary: pa.Array) -> np.ndarray:
    """Return int64 [labels]: each label's index in `vocabulary`, or -1. The hash table holds only `labels`."""
    if len(labels) <= MAX_LINEAR_SEARCHES:
        return np.array([pc.index(vocabulary, label).as_py() for label in labels], np.int64)
    encoded = labels.dictionary_encode()
    codes = pc.index_in(vocabulary, encoded.dictionary)
    index_by_code = np.full(len(encoded.dictionary) + 1, -1, np.int64)  # the extra entry is for null labels
    index_by_code[codes.drop_null().to_numpy()] = pc.indices_nonzero(codes.is_valid()).to_numpy()
    return index_by_code[encoded.indices.fill_null(-1).to_numpy()]


@dataclass(frozen=True)
class Vocabulary:
    """The labels of a graph's entities or of its relations, indexed by id.

    Attributes:
        kind: "entity" or "relation", for messages.
        names: The display names, if there are any.
        trained: bool [ids], false for an id that has neither a training triple nor features.
    """

    kind: str
    labels: pa.Array
    names: pa.Array | None
    is_trained: np.ndarray

    @staticmethod
    def for_entities(graph: Graph) -> "Vocabulary":
        return Vocabulary("entity", graph.entity_labels, graph.entity_names, graph.is_embeddable)

    @staticmethod
    def for_relations(graph: Graph) -> "Vocabulary":
        offsets = graph.triples("train").compute_relation_offsets(graph.num_relations)
        return Vocabulary("relation", graph.relation_labels, graph.relation_names, np.diff(offsets) > 0)

    def __contains__(self, label: object) -> bool:
        return pc.index(self.labels, label).as_py() >= 0

    def find_ids(self, labels: pa.Array, name_row: RowNamer | None = None) -> np.ndarray:
        """Return the int64 ids of `labels`. Raise UserError for an unknown label."""
        ids = find_label_indices(labels, self.labels)
        if len(unknown_rows := np.flatnonzero(ids < 0)):
            row = int(unknown_rows[0])
            raise UserError(format_row_prefix(name_row, row) + self._format_unknown_error(labels[row].as_py()))
        return ids

    def find_trained_ids(self, labels: pa.Array, name_row: RowNamer | None = None) -> np.ndarray:
        """Return the int64 ids of `labels`. Raise UserError for a label that is unknown or unseen in training."""
        ids = self.find_ids(labels, name_row)
        if len(unseen_rows := np.flatnonzero(~self.is_trained[ids])):
            row = int(unseen_rows[0])
            raise UserError(
                f"{format_row_prefix(name_row, row)}The {self.kind} {labels[row].as_py()!r} is in no training triple, "
                "so its embedding is untrained. Train on triples that contain it. With --prepare.train_on_all true, "
                "no triple is held out."
            )
        return ids

    def get_columns(self, column_name: str, ids: np.ndarray) -> dict[str, pa.Array]:
        """Return the labels of `ids` as `column_name`, and any display names as `<column_name>_name`."""
        name_column = {} if self.names is None else {f"{column_name}_name": self.names.take(ids)}
        return {column_name: self.labels.take(ids), **name_column}

    def format_label(self, index: int) -> str:
        """Return `name (label)`, or the label alone if there is no display name."""
        name = None if self.names is None else self.names[index].as_py()
        return f"{name} ({self.labels[index].as_py()})" if name else self.labels[index].as_py()

    def _format_unknown_error(self, label: str | None) -> str:
        if label is None:
            return f"The {self.kind} is missing."
        matches = ", ".join(self._quote_label(index) for index in self._find_close_matches(label))
        examples = ", ".join(self._quote_label(index) for index in range(min(len(self.labels), 3)))
        hint = f"Close matches: {matches}." if matches else f"Examples: {examples}."
        return f"There is no {self.kind} {label!r}. {hint}"

    def _find_close_matches(self, label: str, limit: int = 5) -> list[int]:
        from rapidfuzz import fuzz, process

        matches = []
        for texts in (self.labels, self.names):
            choices = [] if texts is None else pc.utf8_lower(texts).to_numpy(zero_copy_only=False)
            matches += process.extract(label.lower(), choices, scorer=fuzz.ratio, limit=limit, score_cutoff=60)
        return list(dict.fromkeys(index for _, _, index in sorted(matches, key=lambda match: -match[1])))[:limit]

    def _quote_label(self, index: int) -> str:
        name = None if self.names is None else self.names[index].as_py()
        return repr(self.labels[index].as_py()) + (f" ({name!r})" if name else "")


def get_triple_columns(entities: Vocabulary, relations: Vocabulary, triples: Triples) -> dict[str, pa.Array]:
    """Return the label columns `head`, `relation` and `tail` of `triples`, with any display names."""
    return {
        **entities.get_columns("head", triples.head),
        **relations.get_columns("relation", triples.relation),
        **entities.get_columns("tail", triples.tail),
    }


def extend_labels(labels: pa.Array, columns: list[pa.ChunkedArray]) -> pa.Array:
    """Append to `labels` the new labels in `columns`. These are sorted, so their ids do not depend on row order."""
    cells = pa.concat_arrays([column.combine_chunks() for column in columns])
    new_labels = cells.filter(pa.array(find_label_indices(cells, labels) < 0)).unique()
    return pa.concat_arrays([labels, new_labels.take(pc.sort_indices(new_labels))])


def encode_triple_table(table: pa.Table, entity_labels: pa.Array, relation_labels: pa.Array) -> Triples:
    """Convert a table of labelled triples to ids. An unknown label becomes -1."""
    vocabularies = {"head": entity_labels, "relation": relation_labels, "tail": entity_labels}
    return Triples(
        *(
            find_label_indices(table[name].combine_chunks(), labels).astype(np.int32)
            for name, labels in vocabularies.items()
        )
    )
