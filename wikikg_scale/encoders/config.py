"""The attention encoder's settings."""

import math
from dataclasses import dataclass
from typing import Literal

from wikikg_scale.errors import require


@dataclass(frozen=True)
class AttentionConfig:
    """The hierarchical attention encoder, for model.encoder=attention. Equations are those of Chen et al. (2025).

    Args:
        reserved: The fraction of entities that are reserved, which means that they have a trainable embedding.
        reserve_by: Reserve the entities of highest degree (degree), or a random sample (random).
        k: The number of reserved entities from which each other entity's embedding is composed.
        similar_by: How those k are selected: by cosine similarity of relation counts (features); by short random
            walks, with cosine similarity filling the remainder (graph); or from the entity's neighbours, each scaled
            by a gate vector for its edge type (edges).
        layers: The number of message-passing layers.
        neighbours: The number of edges sampled for each entity and layer in training. With null, all edges.
            Inference always uses all edges.
        hide: The fraction of a batch's triples that are masked out of the features and edges in that step.
        self_attention: Use self-attention over an entity's relations (Equation 1). If false, pool them by count.
        attention_pooling: Use attention over the k reserved entities (Equation 2). If false, pool them by similarity.
        fusion_attention: Use attention to fuse those two results (Equation 3). If false, take their mean.
        edge_attention: Use attention over edges (Equations 5 and 6). If false, all edges have the same weight.
        gate_start: The mean initial value of the gate vectors, which scale messages by relation and direction.
            From 0 a gate can learn either sign, which symmetric relations need. With null, there are no gates.
        log_counts: In Equation 1, sum an entity's relations with weights log(1 + count) instead of averaging them.
            This encodes the entity's degree where no reserved embedding does, as in a graph of unseen entities.
        relu: Apply a ReLU between layers.
        fingerprint: Add to each entity a fixed random vector, seeded by its id and uniform within plus or minus this
            value. It has no parameters, and distinguishes entities that have identical features.
        fresh_fingerprints: Resample those vectors in each training step, so that the encoder learns to match them
            and cannot memorise them. Use it for graphs of unseen entities.
        dropout: The dropout probability on the result of Equation 2.
        matrix_gain: The learning-rate multiplier of weight matrices, relative to embedding vectors.
        feed_forward: The hidden dimension of a feed-forward block after the last layer. With 0, there is no block.
        precision: The precision of matrix products in training. By default bfloat16 if the hardware supports it.
    """

    reserved: float = 0.2
    reserve_by: Literal["degree", "random"] = "degree"
    k: int = 10
    similar_by: Literal["features", "graph", "edges"] = "graph"
    layers: int = 1
    neighbours: int | None = 16
    hide: float = 0.7
    self_attention: bool = True
    attention_pooling: bool = True
    fusion_attention: bool = True
    edge_attention: bool = True
    gate_start: float | None = 1.0
    log_counts: bool = False
    relu: bool = False
    fingerprint: float = 0.0
    fresh_fingerprints: bool = False
    dropout: float = 0.0
    matrix_gain: float = 0.1
    feed_forward: int = 0
    precision: Literal["auto", "bfloat16", "full"] = "auto"

    def __post_init__(self) -> None:
        require(0 < self.reserved <= 1, f"attention.reserved must be a fraction in (0, 1], got {self.reserved}.")
        require(1 <= self.k <= 256, f"attention.k must be from 1 to 256, got {self.k}.")
        require(0 <= self.layers <= 8, f"attention.layers must be from 0 to 8, got {self.layers}.")
        require(
            self.neighbours is None or self.neighbours >= 1,
            f"attention.neighbours must be null or at least 1, got {self.neighbours}.",
        )
        require(self.feed_forward >= 0, f"attention.feed_forward must be at least 0, got {self.feed_forward}.")
        require(0 <= self.hide <= 1, f"attention.hide must be in [0, 1], got {self.hide}.")
        require(0 <= self.dropout < 1, f"attention.dropout must be in [0, 1), got {self.dropout}.")
        require(
            not self.dropout or self.similar_by != "edges",
            f"attention.dropout={self.dropout} requires attention.similar_by=graph or features, got edges.",
        )
        require(
            0 <= self.fingerprint < math.inf,
            f"attention.fingerprint must be finite and at least 0, got {self.fingerprint}.",
        )
        require(
            0 < self.matrix_gain < math.inf,
            f"attention.matrix_gain must be finite and positive, got {self.matrix_gain}.",
        )
        require(
            math.isfinite(self.gate_start or 0), f"attention.gate_start must be null or finite, got {self.gate_start}."
        )
