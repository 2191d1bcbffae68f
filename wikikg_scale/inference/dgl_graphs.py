"""Return entity embeddings as node data of a DGLGraph."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from wikikg_scale.data.dgl_graphs import build_node_labels
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.labels import find_label_indices
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer


def _build_node_data(graph: Graph, scorer: EmbeddingScorer, ids: np.ndarray) -> dict[str, torch.Tensor]:
    """Return the node data for entity `ids`. An unknown (-1) or untrained entity gets a zero embedding."""
    is_trained = (ids >= 0) & graph.is_embeddable[ids]
    embeddings = scorer.entity_embeddings.take(torch.from_numpy(np.where(is_trained, ids, -1)).to(scorer.world.device))
    return {"embedding": embeddings.float(), "trained": torch.from_numpy(is_trained)}


def to_dgl_graph(graph: Graph, scorer: EmbeddingScorer, like: Any = None) -> Any:
    """Return a copy of the DGLGraph `like`, or else the training graph, with node data `embedding` and `trained`."""
    try:
        import dgl
    except ImportError as error:
        raise UserError(f"DGL is required but cannot be imported ({error}). Install the `dgl` extra.") from None
    if like is None:
        head, relation, tail = (torch.tensor(column).long() for column in graph.triples("train"))
        result = dgl.graph((head, tail), num_nodes=graph.num_entities)
        result.edata["etype"] = relation
        ids_by_type = {result.ntypes[0]: np.arange(graph.num_entities)}
    else:
        result = like.clone()
        ids_by_type = {
            node_type: find_label_indices(
                build_node_labels(like, node_type).cast(pa.large_string()), graph.entity_labels
            )
            for node_type in like.ntypes
        }
        has_known_node = any((ids >= 0).any() for ids in ids_by_type.values())
        require(has_known_node, "The model was trained on none of this DGLGraph's nodes.")
    for node_type, ids in ids_by_type.items():
        node_data = _build_node_data(graph, scorer, ids)
        result.nodes[node_type].data.update({key: tensor.to(result.device) for key, tensor in node_data.items()})
    return result
