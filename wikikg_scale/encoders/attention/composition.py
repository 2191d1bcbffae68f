"""Equations 1 to 3: compose an entity's input embedding from its relations and from similar reserved entities.

An entity has one token for each edge type (directed relation) among its edges. All three equations pool linearly, so
their matrices are applied to the token embeddings and the reserved rows, which are few, and never to each entity.

Shapes: P entities with n tokens in total, M distinct reserved rows, and embedding dimension d.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from wikikg_scale.encoders.attention.parameters import ParameterFactory, apply_residual
from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.kernels.autograd import attend_tokens, compose_embeddings
from wikikg_scale.kernels.neighbourhoods import DEGREE_BUCKET_COUNT, CompositionInputs, CompositionTables


class RelationAttention(nn.Module):
    """Equation 1: self-attention over an entity's tokens, biased by their log counts and pooled by count."""

    def __init__(self, num_edge_types: int, config: AttentionConfig, factory: ParameterFactory) -> None:
        super().__init__()
        embedding_dim, self.kernels = factory.context.width, factory.context.kernels
        self.token_embeddings = factory.create_embeddings("connection.tokens", num_edge_types)
        self.value = factory.create_residual_matrix("connection.value")
        self.use_attention, self.log_counts = config.self_attention, config.log_counts
        if self.use_attention:
            self.query, self.key = (
                factory.create_matrix(key, embedding_dim, -(-embedding_dim // 4))
                for key in ("connection.query", "connection.key")
            )

    def forward(self, terms: CompositionInputs) -> Tensor:
        """Compute each token's pooling weight [n].

        Pooling the attention outputs equals pooling the values by the total attention that each token receives.
        """
        weight = terms.frequency
        if self.use_attention:
            queries_and_keys = self.token_embeddings @ torch.cat([self.query / self.key.shape[1] ** 0.5, self.key], 1)
            weight = attend_tokens(self.kernels, terms, queries_and_keys)
        if self.log_counts:
            weight = weight * (
                terms.occurrences.to(weight.dtype).log1p() / terms.frequency.where(terms.frequency > 0, 1)
            )
        return weight


class ReservedPooling(nn.Module):
    """Equation 2: attention pooling of an entity's k reserved rows, with their similarities added to the logits."""

    def __init__(self, num_edge_types: int, config: AttentionConfig, factory: ParameterFactory) -> None:
        super().__init__()
        self.num_edge_types = num_edge_types
        self.kernels = factory.context.kernels
        self.output = factory.create_residual_matrix("pooling.output")
        self.degree_bias = factory.create_embeddings("pooling.bias", DEGREE_BUCKET_COUNT)
        self.attention = (
            factory.create_matrix("pooling.attention", factory.context.width, 1) if config.attention_pooling else None
        )
        self.gates = (
            factory.create_embeddings("pooling.gates", num_edge_types, mean=1) if config.similar_by == "edges" else None
        )

    def compute_logits(self, rows: Tensor) -> Tensor | None:
        """Compute the attention logits [M] of the reserved `rows` [M, d], or None without attention pooling."""
        return None if self.attention is None else (rows @ self.attention).view(-1)

    def pool_with_dropout(
        self, terms: CompositionInputs, rows: Tensor, dropout_mask: Tensor
    ) -> tuple[CompositionInputs, Tensor]:
        """Pool each entity's reserved rows into one row, and multiply it by `dropout_mask` [P, d].

        Dropout precedes the matrices, so they cannot be applied to shared rows. The result replaces the arguments
        `terms` and `rows`: in it, each entity has only its own pooled row.
        """
        # Tokens and biases are zero here. The rows are doubled, because Equation 3 halves them if it has no queries.
        values = pad(2 * rows, (0, 0, self.num_edge_types + DEGREE_BUCKET_COUNT, 0))
        pooled = compose_embeddings(
            self.kernels,
            terms,
            terms.frequency,
            CompositionTables(values, rows, None, self.compute_logits(rows), None, None),
        )
        row_indices = torch.arange(len(pooled), device=rows.device)[:, None]
        terms = terms._replace(rows=row_indices, similarity=torch.zeros_like(row_indices, dtype=torch.float32))
        return terms, pooled * dropout_mask.masked_fill_(terms.degree_bucket[:, None] < 0, 1)


class Fusion(nn.Module):
    """Equation 3: the connection feature (Equation 1) attends to itself and to the similarity feature (Equation 2)."""

    def __init__(self, config: AttentionConfig, factory: ParameterFactory) -> None:
        super().__init__()
        embedding_dim = factory.context.width
        self.use_attention = config.fusion_attention
        self.value = factory.create_residual_matrix("fusion.value")
        if self.use_attention:
            self.query, self.key = (
                factory.create_matrix(key, embedding_dim, -(-embedding_dim // 4))
                for key in ("fusion.query", "fusion.key")
            )


def build_composition_tables(
    relation_attention: RelationAttention,
    pooling: ReservedPooling,
    fusion: Fusion,
    rows: Tensor,
    matmul_dtype: torch.dtype,
) -> CompositionTables:
    """Apply the matrices of Equations 1 to 3 to the tokens, the degree biases and the reserved `rows` [M, d].

    Matrix products with `rows` are computed in `matmul_dtype`. The residual connection keeps full precision.
    """
    tokens = apply_residual(relation_attention.token_embeddings, relation_attention.value)
    tokens_and_biases = torch.cat([tokens, pooling.degree_bias])
    cast_rows = rows.to(matmul_dtype)
    combined_residual = apply_residual(pooling.output, fusion.value) + fusion.value
    values = torch.cat(
        [apply_residual(tokens_and_biases, fusion.value), rows + cast_rows @ combined_residual.to(matmul_dtype)]
    )
    logits = pooling.compute_logits(rows)
    if not fusion.use_attention:
        return CompositionTables(values, rows, pooling.gates, logits, None, None)
    queries = tokens @ (fusion.query / fusion.key.shape[1] ** 0.5)
    row_key_matrix = torch.addmm(fusion.key, pooling.output, fusion.key).to(matmul_dtype)
    keys = torch.cat([tokens_and_biases @ fusion.key, cast_rows @ row_key_matrix])
    return CompositionTables(values, rows, pooling.gates, logits, queries, keys)
