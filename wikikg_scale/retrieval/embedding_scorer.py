"""The `Scorer` of an embedding model. The entity table stays sharded, and the queries are sent to every rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from wikikg_scale.distributed.sharding import ids_of
from wikikg_scale.distributed.world import World
from wikikg_scale.errors import DivergedError
from wikikg_scale.graph.triples import get_relation_id, get_side
from wikikg_scale.kernels.algebra import multiply, unit_length
from wikikg_scale.kernels.interface import Kernels, QueryGroups, Scores
from wikikg_scale.retrieval.grouping import QUERY_CHUNK_SIZE
from wikikg_scale.retrieval.scorer import SCORE_CHUNK_SIZE, Queries
from wikikg_scale.scores.backends import ScoreBackend
from wikikg_scale.scores.fused import FusedScoreBackend
from wikikg_scale.tables.vectors import RowBlock, Vectors

DIVERGED_MESSAGE = "The model has diverged: a score is not finite. Train with a lower optimiser.rate."


@dataclass(frozen=True)
class EmbeddingScorer:
    """Scores triples from entity and relation embeddings. `Scorer` documents the shapes and the collective calls."""

    score_backend: ScoreBackend
    relation_embeddings: Tensor  # [relations, rows, columns]
    entity_embeddings: Vectors  # this rank's shard of the entity embeddings
    kernels: Kernels
    world: World

    def encode_queries(self, directed_relations: Tensor, query_entities: Tensor, targets: Tensor) -> Queries:
        """Gather the embeddings of `query_entities` and `targets` [G, Q] on every rank."""
        ids = torch.stack([query_entities, targets])
        rows = self.world.all_reduce_sum(self.entity_embeddings.take(ids.flatten()))
        slots = torch.arange(ids.numel(), device=ids.device).view_as(ids).where(ids >= 0, -1)
        sides = get_side(directed_relations)
        operands = self.score_backend.compute_operands(
            self.relation_embeddings, get_relation_id(directed_relations), sides
        )
        return Queries(operands, rows, *slots)

    def score_targets(self, queries: Queries) -> Tensor:
        """Return the scores [G, Q] of the queries' targets."""
        no_candidates = queries.query_entity.new_full((len(queries.query_entity), 1), -1)
        return self._score_block(queries, RowBlock(0, queries.pair_rows), no_candidates).positive

    def score_candidates(self, queries: Queries, candidate_ids: Tensor) -> Scores:
        """Score `candidate_ids` [G, C]. Each rank scores those in its shard, and an all-reduce sums the results."""
        local_scores: list[Scores] = []

        def score_local_shard() -> None:
            for block in self.entity_embeddings.iter_blocks():
                scores = self._score_block(queries, block, candidate_ids)
                if local_scores:
                    scores.negative.add_(local_scores[0].negative)
                local_scores[:] = [scores]
            if not local_scores:  # this rank's shard is empty
                padding = torch.full_like(candidate_ids, -1)
                local_scores.append(self._score_block(queries, RowBlock(0, queries.pair_rows[:1]), padding))

        self.world.run_and_gather(score_local_shard)
        return Scores(local_scores[0].positive, self.world.all_reduce_sum(local_scores[0].negative))

    def score_pairs(
        self, directed_relations: np.ndarray, query_entities: np.ndarray, candidate_ids: np.ndarray
    ) -> np.ndarray:
        """Return the scores [n, C] of n queries' own `candidate_ids` [n, C]. Padding scores 0."""
        scores = np.zeros(candidate_ids.shape)
        for start in range(0, len(query_entities) if candidate_ids.size else 0, QUERY_CHUNK_SIZE):
            chunk = slice(start, start + QUERY_CHUNK_SIZE)
            relations, entities, ids = (
                self._to_id_tensor(array[chunk]) for array in (directed_relations, query_entities, candidate_ids)
            )
            queries = self.encode_queries(relations, entities[:, None], entities[:, None])
            scores[chunk] = self.score_candidates(queries, ids).negative[:, 0].cpu().numpy()
        return scores

    def scan_entities(self, queries: Queries, candidate_ids: Tensor | None = None) -> Iterator[tuple[Tensor, Scores]]:
        """Yield blocks of this rank's entity ids [G, C] with their scores, restricted to the sorted `candidate_ids`."""
        chunk_size = max(SCORE_CHUNK_SIZE[self.world.device.type] // queries.query_entity.numel(), 64)
        for block in self.entity_embeddings.iter_blocks():
            if candidate_ids is None:
                ids = ids_of(block.ids, block.rows.device)
            else:
                bounds = torch.searchsorted(candidate_ids, candidate_ids.new_tensor([block.ids.start, block.ids.stop]))
                ids = candidate_ids[slice(*bounds.tolist())]
                ids = ids if block.stride == 1 else ids[block.find_indices(ids) >= 0]
            for chunk in ids.split(chunk_size) if len(ids) else ():
                chunk_ids = chunk.expand(len(queries.query_entity), -1).contiguous()
                yield chunk_ids, self._score_block(queries, block, chunk_ids)

    def transform_queries(self, directed_relations: np.ndarray, query_entities: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the transformed query embeddings and the candidates' operands, both [queries, d].

        It requires a fused score, and the whole entity table in this process.
        """
        assert isinstance(self.score_backend, FusedScoreBackend)
        spec = self.score_backend.form
        relations = self._to_id_tensor(directed_relations)
        operands = self.score_backend.compute_operands(
            self.relation_embeddings, get_relation_id(relations), get_side(relations)
        )
        rows = self.entity_embeddings.take(self._to_id_tensor(query_entities))
        rows = unit_length(rows) if spec.unit_rows else rows
        return multiply(rows, operands.query, spec.query_operator) + operands.offset, operands.candidate

    def _score_block(self, queries: Queries, block: RowBlock, candidate_ids: Tensor) -> Scores:
        """Score `candidate_ids` [G, C]. Those outside `block` score 0."""
        if block.stride == 1:
            groups = QueryGroups(*queries, block.rows, candidate_ids, block.first_row)
        else:
            groups = QueryGroups(*queries, block.rows, block.find_indices(candidate_ids))
        scores = self.score_backend.compute_scores(groups)
        if not torch.isfinite(scores.positive.sum() + scores.negative.sum()):
            raise DivergedError(DIVERGED_MESSAGE)
        return scores

    def _to_id_tensor(self, ids: np.ndarray) -> Tensor:
        return torch.tensor(ids, dtype=torch.int64, device=self.world.device)
