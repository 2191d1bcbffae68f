"""The attention encoder's graph-dependent defaults. On a large graph they limit parameter count and step time."""

from typing import Any

from wikikg_scale.graph.prepared import Graph

LARGE_GRAPH_ENTITY_COUNT = 100_000
"""A graph with at least this many entities gets LARGE_GRAPH_DEFAULTS."""
EMBEDDING_DIM = 128
DEFAULT_RESERVED_COUNT = 30_000
"""The number of reserved entities on a large graph, unless that is outside RESERVED_FRACTION_RANGE."""
RESERVED_FRACTION_RANGE = 0.03, 0.2
LARGE_GRAPH_DEFAULTS = {
    "model.width": EMBEDDING_DIM,
    "model.identity": 0.3,
    "attention.similar_by": "edges",
    "attention.hide": 1.0,
    "attention.feed_forward": 2 * EMBEDDING_DIM,
    "attention.matrix_gain": 0.05,
    "sampling.pool": 4096,
    "sampling.frequency_weights": False,
    "loss.margin": 3.0,
    "loss.temperature": 3.0,
    "loss.penalty": 0.0,
    "optimiser.rule": "adam",
    "optimiser.beta2": 0.99,
}
ENTITY_FEATURE_DEFAULTS = {"attention.similar_by": "edges"}
"""The other modes assign reserved rows even to an entity without edges, and those rows would dominate its features."""


def compute_defaults(graph: Graph) -> dict[str, Any]:
    if graph.num_entities < LARGE_GRAPH_ENTITY_COUNT:
        return ENTITY_FEATURE_DEFAULTS if graph.manifest.feature_dim else {}
    reserved_fraction = min(
        max(DEFAULT_RESERVED_COUNT / graph.num_entities, RESERVED_FRACTION_RANGE[0]), RESERVED_FRACTION_RANGE[1]
    )
    return LARGE_GRAPH_DEFAULTS | {"attention.reserved": round(reserved_fraction, 4)}
