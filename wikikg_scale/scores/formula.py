"""The backend for scores without fused kernels: evaluates the PyTorch formula in chunks of bounded memory.

Shapes: G groups of Q queries and C candidates, R relations, and embedding dimension d. A chunk has g groups of q
queries and c candidates.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding

from wikikg_scale.errors import require
from wikikg_scale.graph.triples import Side
from wikikg_scale.kernels.interface import QueryGroups, Scores
from wikikg_scale.scores.compiled_formula import CompiledFormula
from wikikg_scale.scores.layout import RelationLayout

MAX_CHUNK_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 26}
"""The size limit of a chunk's [queries, candidates, d] tensor, by device type. A formula allocates a few of them."""
COMPILED_CHUNK_FACTOR = 4
"""A compiled formula stores few such tensors, so its chunks are this many times as large."""
MIN_COMPILED_ELEMENTS = {"cpu": 10**10, "cuda": 2 * 10**11}
"""The work, in scores times d, that takes about as long uncompiled as compiling does. By device type."""
TIE_TOLERANCE = 1e-5
"""The absolute and relative distance within which a candidate's score may be the target's, rounded differently."""


class FormulaOperands(NamedTuple):
    """The formula backend's counterpart of `Operands`: the relation table, and each group's relation and side."""

    relation_weights: Tensor  # [R, row_count, column_count]
    relation: Tensor  # [G]
    side: Tensor  # [G]


class QueryChunk(NamedTuple):
    """A slice of the queries of some groups that all predict the same side."""

    side: Side
    group_indices: Tensor
    query_slice: slice


class FormulaScoreBackend:
    """Scores groups of queries with `Score.formula`. It has the same inference methods as `FusedScoreBackend`.

    The formula is compiled if the work reaches MIN_COMPILED_ELEMENTS. Training passes its total `score_count`, which
    fixes the choice, so that a resumed run rounds as an uninterrupted one does. Otherwise, the work so far counts.
    """

    def __init__(self, layout: RelationLayout, device: torch.device, score_count: int | None = None) -> None:
        assert layout.score.formula is not None
        self.layout = layout
        self._device = device
        self._formula = layout.score.formula
        self._compiled_formula = CompiledFormula(self._formula)
        self._counts_scores = score_count is None
        self._score_count = score_count or 0

    @property
    def is_compiled(self) -> bool:
        """Whether candidates are scored by the compiled formula."""
        repays_compiling = self._score_count * self.layout.embedding_dim >= MIN_COMPILED_ELEMENTS[self._device.type]
        return repays_compiling and not self._compiled_formula.has_failed

    def compute_operands(self, relation_weights: Tensor, relation: Tensor, side: Tensor) -> FormulaOperands:
        return FormulaOperands(relation_weights, relation, side)

    def compute_scores(self, groups: QueryGroups) -> Scores:
        """Score targets and candidates as the kernels do. `groups.operands` must be `FormulaOperands`."""
        assert isinstance(groups.operands, FormulaOperands)
        relation_weights, relation, side = groups.operands
        rows = groups.candidate_ids - groups.first_row
        is_present = (rows >= 0) & (rows < len(groups.candidate_embeddings))
        rows = rows * is_present
        query_count = groups.query_entity.shape[1]
        positive = groups.candidate_embeddings.new_empty(groups.query_entity.shape)
        negative = groups.candidate_embeddings.new_empty(*groups.query_entity.shape, rows.shape[1])
        if self._counts_scores:
            self._score_count += negative.numel()
        chunk_candidates = max(self._get_max_chunk_vectors() // query_count, 1)
        for chunk in self.iter_chunks(side, query_count, min(chunk_candidates, rows.shape[1])):
            relations = relation_weights[relation[chunk.group_indices]]
            index = chunk.group_indices, chunk.query_slice
            query_entities = groups.pair_embeddings[groups.query_entity[index]]
            targets = groups.pair_embeddings[groups.target[index]]
            positive[index] = self.apply_formula(relations, chunk.side, query_entities, targets[:, :, None])[..., 0]
            for start in range(0, rows.shape[1], chunk_candidates):
                columns = slice(start, start + chunk_candidates)
                candidates = embedding(rows[chunk.group_indices, columns], groups.candidate_embeddings)
                scores = self.score_shared_candidates(relations, chunk.side, query_entities, candidates)
                negative[chunk.group_indices, chunk.query_slice, columns] = scores
        is_valid = groups.query_entity >= 0
        self._restore_ties(groups, positive.where(is_valid, torch.nan), negative, rows)
        if not is_present.all():
            negative.masked_fill_(~is_present[:, None], 0)
        negative[(~is_valid).nonzero(as_tuple=True)] = 0
        return Scores(positive.where(is_valid, 0), negative)

    def score_shared_candidates(
        self, relations: Tensor, side: Side, query_entities: Tensor, candidates: Tensor
    ) -> Tensor:
        """Like `apply_formula`, for `candidates` [g, c, d] that a group's queries share. It may run compiled."""
        if not self.is_compiled:
            return self.apply_formula(relations, side, query_entities, candidates[:, None])
        parts = self._select_parts(relations, side)
        if self._has_candidate_tails(side):
            return self._compiled_formula(query_entities, candidates, *parts)
        return self._compiled_formula(candidates, query_entities, *parts).mT

    def apply_formula(self, relations: Tensor, side: Side, query_entities: Tensor, candidates: Tensor) -> Tensor:
        """Compute the scores [g, q, c] of one chunk, uncompiled.

        Args:
            relations: [g, row_count, column_count], the parameters of each group's relation.
            side: The side that the candidates take.
            query_entities: [g, q, d].
            candidates: [g, 1, c, d] if a group's queries share them, else [g, q, c, d].
        """
        parts = self._select_parts(relations[:, None, None], side)
        query_entities = query_entities[:, :, None]
        head, tail = (query_entities, candidates) if self._has_candidate_tails(side) else (candidates, query_entities)
        scores = self._formula(head, *parts, tail)
        expected_shape = (*query_entities.shape[:2], candidates.shape[2])
        require(
            scores.shape == expected_shape,
            f"Score.formula returned shape {tuple(scores.shape)}, expected {expected_shape}. It must broadcast the "
            "leading axes of its arguments, and sum over the last axis.",
        )
        return scores

    def iter_chunks(self, side: Tensor, query_count: int, candidate_count: int) -> Iterator[QueryChunk]:
        """Yield chunks that cover every query once and fit MAX_CHUNK_ELEMENTS. `side` [G] is each group's side."""
        max_vectors = self._get_max_chunk_vectors()
        chunk_queries = min(max(max_vectors // max(candidate_count, 1), 1), query_count)
        relation_vectors = self.layout.parameter_count // self.layout.embedding_dim
        chunk_groups = max(max_vectors // (chunk_queries * (candidate_count + 2) + relation_vectors), 1)
        for chunk_side in Side:
            group_indices = (side == chunk_side).nonzero()[:, 0]
            for group_start in range(0, len(group_indices), chunk_groups):
                for query_start in range(0, query_count, chunk_queries):
                    yield QueryChunk(
                        chunk_side,
                        group_indices[group_start : group_start + chunk_groups],
                        slice(query_start, query_start + chunk_queries),
                    )

    def _get_max_chunk_vectors(self) -> int:
        factor = COMPILED_CHUNK_FACTOR if self.is_compiled else 1
        return factor * MAX_CHUNK_ELEMENTS[self._device.type] // self.layout.embedding_dim

    def _has_candidate_tails(self, side: Side) -> bool:
        """With inverse relations, a head is predicted as the tail of the inverse relation."""
        return side == Side.TAIL or self.layout.inverse

    def _select_parts(self, relations: Tensor, side: Side) -> list[Tensor]:
        parts, part_count = self.layout.split_parts(relations), len(self.layout.parts)
        return parts[:part_count] if side == Side.TAIL else parts[-part_count:]

    def _restore_ties(self, groups: QueryGroups, positive: Tensor, negative: Tensor, rows: Tensor) -> None:
        """Give the target's score to each candidate that ties with the target, in place.

        Targets and candidates are scored by different code, which may round differently. A close candidate ties if it
        has the target's embedding, or the target's score when the formula scores both in one tensor.
        """
        assert isinstance(groups.operands, FormulaOperands)
        relation_weights, relation, side = groups.operands
        tolerance = TIE_TOLERANCE * (1 + positive.abs())
        close_indices = ((negative - positive[..., None]).abs_() <= tolerance[..., None]).nonzero()
        for chunk in self.iter_chunks(side[close_indices[:, 0]], 1, 2):
            group, query, column = close_indices[chunk.group_indices].unbind(1)
            targets = groups.pair_embeddings[groups.target[group, query]]
            candidates = groups.candidate_embeddings[rows[group, column]]
            query_entities = groups.pair_embeddings[groups.query_entity[group, query]][:, None]
            pairs = torch.stack([targets, candidates], 1)[:, None]
            scores = self.apply_formula(relation_weights[relation[group]], chunk.side, query_entities, pairs)[:, 0]
            is_tie = (targets == candidates).all(1) | (scores[:, 0] == scores[:, 1])
            negative[group[is_tie], query[is_tie], column[is_tie]] = positive[group[is_tie], query[is_tie]]
