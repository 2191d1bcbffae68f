"""A trained model as a PyTorch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wikikg_scale.checkpoint.mapped import stream_blocks
from wikikg_scale.graph.labels import Vocabulary, to_label_array
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.scores.catalogue import find_score
from wikikg_scale.scores.fused import score_triples_from_form
from wikikg_scale.scores.layout import RelationLayout


class ScoreModule(nn.Module):
    """A differentiable score function over a copy of a model's weights. Its ids match those of an export.

    Attributes:
        entities: An `nn.Embedding` [entities, embedding_dim].
        relations: An `nn.Embedding` [relations, parameters], with each relation's parts concatenated.
    """

    def __init__(self, graph: Graph, scorer: EmbeddingScorer, score: str) -> None:
        super().__init__()
        layout = scorer.score_backend.layout
        embeddings = scorer.relation_embeddings.new_empty(graph.num_entities, layout.embedding_dim)
        for block in stream_blocks(scorer.entity_embeddings):
            embeddings[block.ids.start : block.ids.stop] = block.rows
        self.entities = nn.Embedding.from_pretrained(embeddings, freeze=False)
        self.relations = nn.Embedding.from_pretrained(scorer.relation_embeddings.flatten(1).clone(), freeze=False)
        self.score = score  # stored by name, because a formula may not be picklable
        self.inverse = layout.inverse
        self._entity_vocabulary = Vocabulary.for_entities(graph)
        self._relation_vocabulary = Vocabulary.for_relations(graph)

    def forward(self, head: Tensor, relation: Tensor, tail: Tensor) -> Tensor:
        """Score triples of ids, with broadcasting. Each triple is scored in the tail-prediction direction."""
        layout = RelationLayout(find_score(self.score), self.entities.embedding_dim, self.inverse)
        if layout.score.formula:
            return layout.score.formula(
                self.entities(head), *self._get_tail_parts(layout, relation), self.entities(tail)
            )
        shape = torch.broadcast_shapes(head.shape, relation.shape, tail.shape)
        head, relation, tail = (ids.expand(shape).flatten() for ids in (head, relation, tail))
        scores = score_triples_from_form(
            layout.score, self.entities(head), self._get_tail_parts(layout, relation), self.entities(tail)
        )
        return scores.view(shape)

    def entity_ids(self, labels: Any) -> Tensor:
        """Return int64 ids [labels], or a scalar for one label. Raise UserError for an unknown or untrained label."""
        return self._look_up_ids(self._entity_vocabulary, labels)

    def relation_ids(self, labels: Any) -> Tensor:
        """Like `entity_ids`, for relation labels."""
        return self._look_up_ids(self._relation_vocabulary, labels)

    def _get_tail_parts(self, layout: RelationLayout, relation: Tensor) -> list[Tensor]:
        """Return the relation's parts for tail prediction, without its inverse parts."""
        rows = self.relations(relation).unflatten(-1, (layout.row_count, layout.column_count))
        return layout.split_parts(rows)[: len(layout.parts)]

    def _look_up_ids(self, vocabulary: Vocabulary, labels: Any) -> Tensor:
        ids = torch.from_numpy(vocabulary.find_trained_ids(to_label_array(labels))).to(self.entities.weight.device)
        return ids[0] if isinstance(labels, str | int | np.integer) else ids
