"""Initialise entity embeddings from a file of labelled embeddings, `init_vectors`."""

import logging

import numpy as np
import torch

from wikikg_scale.data.embedding_files import EmbeddingFile
from wikikg_scale.data.labelled_embeddings import read_labelled_embeddings
from wikikg_scale.encoders.encoder import Encoder
from wikikg_scale.errors import require
from wikikg_scale.graph.prepared import Graph

log = logging.getLogger("wikikg_scale")


def _match_entities(path: str, graph: Graph, embedding_dim: int) -> np.ndarray:
    """Return the entity id of each row of the file, or -1 for an unknown label. Raise if the file is incompatible."""
    file = EmbeddingFile.read(path)
    require(
        file.embedding_dim == embedding_dim,
        f"{path} has embeddings of dimension {file.embedding_dim}. "
        f"Give --model.width {file.embedding_dim}, not {embedding_dim}.",
    )
    return file.match_entities(graph.entity_labels)


def validate_embeddings_file(path: str, graph: Graph, embedding_dim: int) -> None:
    _match_entities(path, graph, embedding_dim)


def initialise_from_embeddings(path: str, encoder: Encoder) -> None:
    """Overwrite the rows of this rank's table shard whose entities are in the file."""
    graph = encoder.graph
    weights = encoder.table.state.weights
    entity_ids = _match_entities(path, graph, weights.shape[1])
    row_by_entity = np.full(graph.num_entities + 1, -1)  # the id -1 of an unknown label indexes the extra element
    row_by_entity[encoder.own_entities()] = np.arange(len(weights))
    offset = 0
    for labels, embeddings in read_labelled_embeddings(path):
        rows = row_by_entity[entity_ids[offset : offset + len(labels)]]
        is_local = rows >= 0
        local_rows = torch.from_numpy(rows[is_local]).to(weights.device)
        weights[local_rows] = torch.from_numpy(embeddings[is_local]).to(weights)
        offset += len(labels)
    match_count = np.count_nonzero(entity_ids >= 0)
    log.info(
        "Initialising from %s, which has %s of the %s entities, and %s labels that are not in the graph",
        path,
        *(f"{count:,}" for count in (match_count, graph.num_entities, len(entity_ids) - match_count)),
    )
