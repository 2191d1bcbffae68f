"""A residual feed-forward block after the last layer, as in a transformer."""

import torch
from torch import Tensor, nn

from wikikg_scale.encoders.attention.parameters import ParameterFactory


class FeedForward(nn.Module):
    """A two-layer MLP. The earlier layers are nearly additive, so only here can an entity's edges interact."""

    def __init__(self, hidden_dim: int, factory: ParameterFactory) -> None:
        super().__init__()
        self.input_weight = factory.create_matrix("feed_forward.inner", factory.context.width, hidden_dim)
        self.output_weight = factory.create_matrix("feed_forward.outer", hidden_dim, factory.context.width, 0.1)

    def forward(self, embeddings: Tensor, matmul_dtype: torch.dtype) -> Tensor:
        hidden = (embeddings.to(matmul_dtype) @ self.input_weight.to(matmul_dtype)).relu_()
        return embeddings + hidden @ self.output_weight.to(matmul_dtype)
