"""Convert the edges of a DGLGraph to labelled triples, without importing DGL."""

import sys
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wikikg_scale.errors import require

RELATION_KEYS = ("etype", "rel_type", "_TYPE")
"""The `edata` keys under which DGL's datasets and `dgl.to_homogeneous` store an edge's relation."""


def is_dgl_graph(source: object) -> bool:
    return "dgl" in sys.modules and isinstance(source, sys.modules["dgl"].DGLGraph)


def build_node_labels(graph: Any, node_type: str) -> pa.Array:
    """Return the label of each node of `node_type`: its id, prefixed by `type/` if `graph` has several node types."""
    ids = pa.array(np.arange(graph.num_nodes(node_type))).cast(pa.string())
    return ids if len(graph.ntypes) == 1 else pc.binary_join_element_wise(node_type, ids, "/")


def convert_dgl_graph(graph: Any) -> pa.Table:
    """Return the edges of `graph` as a table with the columns `head`, `relation` and `tail`.

    An edge's relation is its edge type. If `graph` has only one edge type, it is read from `edata` where present.
    """
    require(graph.num_edges(), "The DGLGraph has no edges.")
    tables = []
    for etype in graph.canonical_etypes:  # (head type, edge type, tail type)
        head, tail = (ids.cpu().numpy() for ids in graph.edges(etype=etype))
        keys = [key for key in RELATION_KEYS if len(graph.etypes) == 1 and key in graph.edata]
        name = etype[1] if graph.etypes.count(etype[1]) == 1 else "/".join(etype)
        relation = pa.array(graph.edata[keys[0]].cpu().numpy().ravel()) if keys else pa.repeat(name, len(head))
        labels = build_node_labels(graph, etype[0]).take(head), build_node_labels(graph, etype[2]).take(tail)
        tables.append(pa.table({"head": labels[0], "relation": relation.cast(pa.string()), "tail": labels[1]}))
    return pa.concat_tables(tables)
