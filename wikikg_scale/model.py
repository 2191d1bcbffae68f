"""The model: an entity encoder, a relation table and a score backend."""

from dataclasses import dataclass

from wikikg_scale.encoders.encoder import Encoder
from wikikg_scale.scores.backends import ScoreBackend
from wikikg_scale.tables.replicated import ReplicatedTable


@dataclass(frozen=True)
class Model:
    encoder: Encoder
    relations: ReplicatedTable
    score_backend: ScoreBackend

    @property
    def num_parameters(self) -> int:
        """The number of trainable parameters, including the table shards of all ranks."""
        table = self.encoder.table
        dense_count = sum(parameter.numel() for parameter in self.encoder.parameters())
        return table.sharding.row_count * table.state.weights.shape[1] + dense_count + self.relations.weights.numel()
