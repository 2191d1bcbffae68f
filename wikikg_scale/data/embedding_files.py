"""Match a file of labelled embeddings, such as entity features, to the entities of a graph."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.data.labelled_embeddings import read_labelled_embeddings
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.entity_features import EntityFeatures
from wikikg_scale.graph.prepared import Graph

MAX_EXAMPLE_LABELS = 3
"""The number of unknown labels that a diagnostic lists."""


class EmbeddingFile(NamedTuple):
    """A validated file of labelled embeddings. Only its labels are kept in memory."""

    source: str
    labels: pa.ChunkedArray
    embedding_dim: int

    @staticmethod
    def read(source: str) -> "EmbeddingFile":
        """Read the whole file once, to validate it and to collect its labels."""
        labels = []
        embedding_dim = 0
        for chunk in read_labelled_embeddings(source):
            labels.append(chunk.labels)
            embedding_dim = chunk.embeddings.shape[1]
        return EmbeddingFile(source, pa.chunked_array(labels), embedding_dim)

    @staticmethod
    def read_extra_features(source: str, graph: Graph) -> "EmbeddingFile":
        """Read additional features for a run on `graph`, which must already have features of the same dimension."""
        feature_dim = graph.manifest.feature_dim
        require(feature_dim, "prepare.features would have no effect, because the run was trained with no features.")
        file = EmbeddingFile.read(source)
        require(
            file.embedding_dim == feature_dim,
            f"{source} has vectors of dimension {file.embedding_dim}, but the run's features have {feature_dim}.",
        )
        return file

    def match_entities(self, entity_labels: pa.Array) -> np.ndarray:
        """Return int32 [rows]: the index in `entity_labels` of each row's label, or -1 if it is unknown.

        Raises a UserError if no row matches, or if two rows match the same entity.
        """
        entity_ids = pc.index_in(self.labels, entity_labels).fill_null(-1).to_numpy()
        counts = np.bincount(entity_ids[entity_ids >= 0], minlength=1)
        first_label = self.labels[0].as_py()
        require(counts.any(), f"{self.source} has none of this graph's entities. Its first label is {first_label!r}.")
        if counts.max() > 1:
            raise UserError(f"{self.source} has several vectors for {entity_labels[int(counts.argmax())].as_py()!r}.")
        return entity_ids

    def iter_features(self, entity_ids: np.ndarray) -> Iterator[EntityFeatures]:
        """Yield the file's rows in chunks, with their `entity_ids` [rows]. Rows whose id is -1 are skipped."""
        offset = 0
        for labels, embeddings in read_labelled_embeddings(self.source):
            chunk_ids = entity_ids[offset : offset + len(labels)]
            yield EntityFeatures(chunk_ids[chunk_ids >= 0], embeddings[chunk_ids >= 0])
            offset += len(labels)

    def get_diagnostics(self, entity_ids: np.ndarray, num_entities: int) -> list[str]:
        """Return diagnostics on how many entities have features, and how many rows match no entity."""
        unknown = np.flatnonzero(entity_ids < 0)
        diagnostics = [
            f"{len(entity_ids) - len(unknown):,} of {num_entities:,} entities have features, "
            f"of dimension {self.embedding_dim}"
        ]
        if len(unknown):
            examples = ", ".join(map(repr, self.labels.take(unknown[:MAX_EXAMPLE_LABELS]).to_pylist()))
            diagnostics.append(f"skipped features whose labels are in no triple: {len(unknown):,}, such as {examples}")
        return diagnostics


def merge_features(graph: Graph, file: EmbeddingFile, entity_ids: np.ndarray) -> Iterator[EntityFeatures]:
    """Yield the features of `graph`, then those of `file`, which override the graph's for its `entity_ids` [rows]."""
    assert graph.features is not None
    ids = np.arange(graph.num_entities)
    yield from graph.features.iterate_remapped(np.where(np.isin(ids, entity_ids), -1, ids))
    yield from file.iter_features(entity_ids)
