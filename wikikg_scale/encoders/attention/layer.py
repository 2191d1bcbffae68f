"""Equations 4 to 8: one message-passing layer with edge attention."""

import torch
from torch import Tensor, nn

from wikikg_scale.encoders.attention.parameters import ParameterFactory, apply_residual
from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.kernels.autograd import aggregate_messages
from wikikg_scale.kernels.neighbourhoods import Block, EdgeWeights


class EdgeAttentionLayer(nn.Module):
    """A message-passing layer. Messages are linear, so W_out and W_in are applied after aggregation, once per entity.

    Attributes:
        self_weight: [d, d], W_ent minus the identity.
        neighbour_weight: [2d, d], the neighbour blocks of W_out and W_in, stacked vertically.
        relation_weight: [d, 2d], the relation blocks of W_out and W_in, side by side.
        next_relation_weight: [d, d], W_rel minus the identity. None in the last layer.
        gates: [edge types, d], elementwise factors on the neighbour's embedding. None without gates.
        attention: [d, 3], W_att, with one column each for the head, the tail and the relation. None without edge
            attention.
    """

    def __init__(self, index: int, num_edge_types: int, config: AttentionConfig, factory: ParameterFactory) -> None:
        super().__init__()
        dim = factory.context.width
        self.kernels = factory.context.kernels
        is_last = index == config.layers - 1
        self.use_relu = config.relu and not is_last
        self.self_weight = factory.create_residual_matrix("layers.{}.own", layer=index)
        self.neighbour_weight = factory.create_matrix("layers.{}.neighbour", 2 * dim, dim, 0.1, layer=index)
        self.neighbour_weight.data += torch.eye(dim, device=self.neighbour_weight.device).repeat(2, 1)
        self.relation_weight = factory.create_matrix("layers.{}.relation", dim, 2 * dim, 0.1, layer=index)
        self.next_relation_weight = (
            None if is_last else factory.create_residual_matrix("layers.{}.next_relation", layer=index)
        )
        self.gates = (
            factory.create_embeddings("layers.{}.gates", num_edge_types, mean=config.gate_start, layer=index)
            if config.gate_start is not None
            else None
        )
        self.attention = (
            factory.create_matrix("layers.{}.attention", dim, 3, layer=index) if config.edge_attention else None
        )

    def forward(
        self, embeddings: Tensor, relation_embeddings: Tensor, block: Block, matmul_dtype: torch.dtype
    ) -> Tensor:
        """Compute the embeddings [T, d] of the block's T destination entities.

        Args:
            embeddings: [sources, d], those of the block's source entities, of which the first T are the destinations.
            relation_embeddings: [R, d].
            block: The edges to aggregate.
            matmul_dtype: The dtype of the matrix product after aggregation.
        """
        edge_biases = (relation_embeddings @ self.relation_weight).view(-1, embeddings.shape[1])
        gates = torch.ones_like(edge_biases) if self.gates is None else self.gates
        entity_attention = relation_logits = None
        if self.attention is not None:
            entity_attention, relation_attention = self.attention.T.contiguous().split([2, 1])
            relation_logits = (relation_embeddings @ relation_attention.T).view(-1)
        edge_weights = EdgeWeights(gates, edge_biases, entity_attention, relation_logits)
        residual, aggregated = aggregate_messages(self.kernels, block, embeddings, edge_weights, matmul_dtype)
        out = residual + aggregated @ torch.cat([self.self_weight, self.neighbour_weight]).to(matmul_dtype)
        return out.relu() if self.use_relu else out

    def transform_relations(self, relation_embeddings: Tensor) -> Tensor:
        """Compute the next layer's relation embeddings (Equation 8)."""
        if self.next_relation_weight is None:
            return relation_embeddings
        relation_embeddings = apply_residual(relation_embeddings, self.next_relation_weight)
        return relation_embeddings.relu() if self.use_relu else relation_embeddings
