"""An example plugin with an encoder, a score and a loss."""

import torch
from torch import nn

from wikikg_scale import LOSSES, SCORES, Part, Score
from wikikg_scale.distributed.sharding import ids_of
from wikikg_scale.encoders.catalogue import ENCODERS
from wikikg_scale.encoders.encoder import Encoder, Lookup
from wikikg_scale.tables.vectors import StoredVectors


class ProjectedEncoder(Encoder):
    """An embedding table followed by a shared linear projection."""

    def __init__(self, graph, settings, context, optimiser):
        super().__init__(graph, settings, context, optimiser)
        self.matrix = nn.Parameter(torch.eye(context.width, dtype=context.dtype, device=context.world.device))

    def forward(self, request):
        entities, slot_rows = request.ids.clamp(min=0).unique(return_inverse=True)
        rows = self.read_rows(entities)
        return Lookup(rows.values @ self.matrix, slot_rows.where(request.ids >= 0, -1), rows)

    @torch.no_grad()
    def vectors(self):
        rows = self.table.vectors().take(ids_of(self.table.owned, self.matrix.device))
        return StoredVectors([self.table.block_of(rows @ self.matrix)])


def score_shifted(head, translation, bias, tail):
    return bias[..., 0] - (head + translation - tail).abs().sum(-1)


def compute_squared_loss(positive, negative, weight, settings):
    return (weight * (settings.margin + negative - positive[..., None]).relu().square()).mean(-1)


ENCODERS["projected"] = ProjectedEncoder
SCORES["shifted"] = Score(["translation", Part("bias", shape=lambda embedding_dim: (1,))], formula=score_shifted)
LOSSES["squared"] = compute_squared_loss
