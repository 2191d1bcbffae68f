"""Project the graph's entity features, such as text embeddings, into the encoder's input embeddings."""

import numpy as np
import torch
from torch import Tensor, nn

from wikikg_scale.encoders.attention.parameters import ParameterFactory
from wikikg_scale.graph.entity_features import EntityFeatures
from wikikg_scale.kernels.memory import to_read_only_tensor

SCALE_SAMPLE_SIZE = 1 << 14


def compute_feature_scale(features: EntityFeatures) -> float:
    """Compute the factor that gives the first SCALE_SAMPLE_SIZE feature vectors a mean squared norm of 1.

    It makes training invariant to the scale of the features.
    """
    sample = features.vectors[:SCALE_SAMPLE_SIZE].astype(np.float64)
    return float((np.vdot(sample, sample) / len(sample) or 1) ** -0.5)


class FeatureProjection(nn.Module):
    """A linear map of the scaled features. An entity without features is mapped to zeros."""

    def __init__(self, features: EntityFeatures, num_entities: int, scale: float, factory: ParameterFactory) -> None:
        super().__init__()
        device = factory.context.world.device
        feature_row = np.full(num_entities, -1, np.int64)
        feature_row[features.entity_ids] = np.arange(len(features.entity_ids))
        self.feature_row = torch.from_numpy(feature_row).to(device)
        self.feature_matrix = to_read_only_tensor(features.vectors, device)
        self.scale = scale
        self.weight = factory.create_matrix("projection.matrix", features.vectors.shape[1], factory.context.width, 0.3)

    def forward(self, entity_ids: Tensor, matmul_dtype: torch.dtype) -> Tensor:
        row = self.feature_row.index_select(0, entity_ids)
        features = self.feature_matrix.index_select(0, row.clamp(min=0)).to(matmul_dtype)
        return (features @ (self.scale * self.weight).to(matmul_dtype)).masked_fill_(row[:, None] < 0, 0)
