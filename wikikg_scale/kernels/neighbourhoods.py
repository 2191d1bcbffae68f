"""The `EncoderKernels` protocol for the attention encoder, and the types of its arguments and results.

Equation numbers refer to Chen et al. (2025). An entity's input embedding is composed (Equations 1 to 3) from its
tokens, which are the directed relations of its edges, and from k similar reserved entities. Layers of message passing
(Equations 4 to 6) then update it.

Shapes: the graph has N entities and K directed relations. A layer has T destination nodes and E edges. Input embeddings
are composed for P entities, which have n tokens in total and refer to M unique reserved rows. d is the embedding
dimension and q is the attention key dimension.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

MAX_TOKENS = 24
"""Equation 1 is quadratic in an entity's token count, so only its most frequent directed relations are used."""
LOGIT_BOUND = 20.0
"""Equation 1's logits are clamped to this magnitude, so that the softmax need not subtract their maximum."""
DEGREE_BUCKET_COUNT = 16
"""Equation 2 has a bias for each value of `ceil(2 log(1 + degree))`, as relation frequencies do not give the degree."""
MASKED_SIMILARITY = -24.0
"""The similarity of a reserved entity that is reached by a masked edge. It is far below any real similarity."""


class AdjacencyLists(NamedTuple):
    """The feature store's adjacency lists in CSR format, as arrays or tensors.

    The edges of entity e are `starts[e] : starts[e + 1]`, sorted by directed relation.
    """

    starts: Any  # [N + 1]
    neighbour: Any  # int32
    directed_relation: Any  # int32: the directed relation for which the neighbour is a target of e
    triple: Any  # int32: index of the triple in the training split


class NodeFeatures(NamedTuple):
    """The feature store's per-entity inputs to Equations 1 to 3, as arrays or tensors."""

    reserved_row: Any  # [N] int32: the entity's row in the embedding table, or -1 if it is not reserved
    starts: Any  # [N + 1] offsets into `token` and `occurrences`
    token: Any  # int32: a directed relation
    occurrences: Any  # float32
    similar_rows: Any  # [N, k] int32: table rows of similar reserved entities, padded with -1
    similarity: Any  # [N, k] float32, added to Equation 2's logits
    path_relation: Any  # [N, k] int32: directed relation of the edge to each; [N, 0] unless they are neighbours


class RaggedLayout(NamedTuple):
    """The layout of a ragged output: the elements of `entities[i]` go to `starts[i] : starts[i + 1]`."""

    entities: Tensor
    starts: Tensor
    size: int  # `starts[-1]`, kept on the host to avoid a device synchronisation


class Block(NamedTuple):
    """The incoming edges of a layer's destination nodes, in CSR format."""

    starts: Tensor  # [T + 1]
    source: Tensor  # [E]: the neighbour, or -1 if the edge is masked
    directed_relation: Tensor  # [E]


class TripleMask(NamedTuple):
    """The training triples that are masked out of the encoder's inputs in one step."""

    is_masked: Tensor  # bool, one element per training triple
    lowers_similarity: bool  # without path relations: whether a masked edge to a reserved entity lowers its similarity


class CompositionInputs(NamedTuple):
    """The inputs from which the input embeddings of P entities are composed.

    A reserved entity uses only its own row, so it has no tokens.
    """

    starts: Tensor  # [P + 1] offsets into the per-token tensors
    token: Tensor  # [n]
    occurrences: Tensor  # [n] float32: the token's count of unmasked edges, which may be 0
    frequency: Tensor  # [n]: `occurrences` divided by the entity's total, in the embedding dtype
    degree_bucket: Tensor  # [P]: bucket of that total, or -1 for a reserved entity
    rows: Tensor  # [P, k]: rows of the similar reserved entities, or a reserved entity's own row; padded with -1
    similarity: Tensor  # [P, k] float32
    path_relation: Tensor  # [P, k] or [P, 0], int32

    @staticmethod
    def allocate(layout: RaggedLayout, features: NodeFeatures, dtype: torch.dtype) -> "CompositionInputs":
        """Allocate uninitialised inputs for the entities of `layout`."""
        allocate = layout.starts.new_empty
        entity_count = len(layout.entities)
        k = features.similar_rows.shape[1]
        tokens = allocate(layout.size), allocate(layout.size, dtype=torch.float32), allocate(layout.size, dtype=dtype)
        rows = (
            allocate(entity_count, k),
            allocate(entity_count, k, dtype=torch.float32),
            allocate(entity_count, features.path_relation.shape[1], dtype=torch.int32),
        )
        return CompositionInputs(layout.starts, *tokens, allocate(entity_count), *rows)


class CompositionTables(NamedTuple):
    """The tables whose weighted sums are the input embeddings, or their gradients.

    The weight matrices of Equations 1 to 3 have already been applied. `values` and `keys` have an entry for each of the
    K tokens, then for each of the B degree buckets, then for each of the M reserved rows.
    """

    values: Tensor  # [K + B + M, d]
    reserved_values: Tensor  # [M, d]: the input embeddings of the reserved entities themselves
    gates: Tensor | None  # [K, d]: elementwise multiplier of a pooled row, indexed by its path relation
    scores: Tensor | None  # [M]: Equation 2's logits; None to pool by similarity alone
    queries: Tensor | None  # [K, q]: Equation 3's queries; None to average its two inputs
    keys: Tensor | None  # [K + B + M, q]

    @property
    def directed_relation_count(self) -> int:
        return len(self.values) - len(self.reserved_values) - DEGREE_BUCKET_COUNT


class EdgeWeights(NamedTuple):
    """The parameters of one message-passing layer, in the form that is applied to each edge."""

    gates: Tensor  # [K, d]: elementwise multiplier of the neighbour's embedding
    shifts: Tensor  # [K, d]: the relation's additive term in the message
    endpoint_attention: Tensor | None  # [2, d]: W_att for the head and for the tail; None to weight edges uniformly
    logits: Tensor | None  # [K / 2]: each relation's term in the attention logit


class Messages(NamedTuple):
    """The aggregated messages of a layer's destination nodes, or their gradients.

    `residual` is each node's own embedding plus the attention-weighted mean of its edges' shifts. `concatenated` is its
    own embedding, followed by the outgoing and the incoming part of the attention-weighted mean of its gated
    neighbours.
    """

    residual: Tensor  # [T, d]
    concatenated: Tensor  # [T, 3d]


class EncoderKernels(Protocol):
    """The attention encoder's functions in a backend. `reference_encoder.py` specifies their results."""

    def find_unique_ids(self, ids: Tensor, prefix_ids: Tensor, id_count: int) -> tuple[Tensor, Tensor]:
        """Deduplicate `ids`, which are less than `id_count`.

        Returns `prefix_ids` followed by the other unique ids in ascending order, and the index of each of `ids` in that
        list, or -1 for padding. A backend that must not synchronise with its device pads the list with -1.
        """

    def sample_edges(
        self, edges: AdjacencyLists, layout: RaggedLayout, key: int, triple_mask: TripleMask | None
    ) -> Block:
        """Sample as many edges of each entity as `layout` has capacity for.

        Sampling is systematic: the edges are evenly spaced from a random start that depends on `key`. So every edge has
        the same probability, each directed relation is represented proportionally, and the cost does not depend on the
        degree.
        """

    def gather_composition_inputs(
        self,
        features: NodeFeatures,
        edges: AdjacencyLists,
        layout: RaggedLayout,
        triple_mask: TripleMask | None,
        dtype: torch.dtype,
    ) -> CompositionInputs:
        """Gather the composition inputs of `layout.entities`, with the triples of `triple_mask` removed.

        `layout` must have capacity for the tokens of each entity that is not reserved.
        """

    def attend_tokens(self, inputs: CompositionInputs, keys: Tensor) -> Tensor:
        """Compute the attention [n] that each token receives in Equation 1. `keys` [K, 2q] is `[queries | keys]`."""

    def attend_tokens_backward(self, inputs: CompositionInputs, keys: Tensor, gradient: Tensor) -> Tensor:
        """Compute the gradient with respect to `keys`."""

    def compose_embeddings(self, inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables) -> Tensor:
        """Compose the input embeddings [P, d]. `inputs.rows` indexes the M reserved rows of `tables`."""

    def compose_embeddings_backward(
        self, inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables, gradient: Tensor
    ) -> tuple[Tensor, CompositionTables]:
        """Compute the gradients with respect to `token_weights` and `tables`."""

    def aggregate_messages(
        self, block: Block, embeddings: Tensor, weights: EdgeWeights, concatenated_dtype: torch.dtype
    ) -> Messages:
        """Aggregate the messages of each destination node of `block`.

        `block.source` indexes `embeddings`, whose first T rows belong to the destination nodes. `concatenated_dtype` is
        either the dtype of `embeddings` or bfloat16.
        """

    def aggregate_messages_backward(
        self, block: Block, embeddings: Tensor, weights: EdgeWeights, gradient: Messages
    ) -> tuple[Tensor, EdgeWeights]:
        """Compute the gradients with respect to `embeddings` and `weights`."""
