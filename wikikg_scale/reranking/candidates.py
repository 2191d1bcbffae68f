"""Candidate lists, before and after reranking. Shapes: Q queries, each with C candidates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wikikg_scale.graph.triples import Side, Triples, get_directed_relation
from wikikg_scale.kernels.topk import TopK
from wikikg_scale.reranking.config import RerankerConfig
from wikikg_scale.retrieval.scorer import Scorer


class ShortlistSizes(NamedTuple):
    """The sizes of the parts of a shortlist: the candidates of one query that are reranked."""

    top_k: int  # the highest-scoring of all entities
    proposal_count: int  # further candidates from graph search
    ogb_top_k: int  # the highest-scoring of the ogb protocol's candidates, which get no proposals

    @staticmethod
    def from_config(config: RerankerConfig) -> "ShortlistSizes":
        return ShortlistSizes(config.candidates, config.candidates // 2, config.candidates // 2)


class CandidateLists(NamedTuple):
    """Each query's candidates, with the embedding scores. Adjacent queries of one entity share a graph search."""

    directed_relations: np.ndarray  # [Q]
    query_entities: np.ndarray  # [Q]
    ids: np.ndarray  # [Q, C]; -1 is padding
    scores: np.ndarray  # [Q, C]; 0 for padding
    is_shortlisted: np.ndarray  # bool [Q, C]; the other candidates are not reranked

    @staticmethod
    def make_empty(directed_relations: np.ndarray, query_entities: np.ndarray) -> "CandidateLists":
        return CandidateLists.from_top_k(directed_relations, query_entities, TopK.make_empty(len(query_entities), 0), 0)

    @staticmethod
    def from_top_k(
        directed_relations: np.ndarray, query_entities: np.ndarray, top: TopK, shortlist_size: int
    ) -> "CandidateLists":
        """Wrap a search result, and shortlist its first `shortlist_size` candidates."""
        is_candidate = top.scores > -np.inf
        ids, scores = np.where(is_candidate, top.ids, -1), np.where(is_candidate, top.scores, 0)
        is_shortlisted = is_candidate & (np.arange(ids.shape[1]) < shortlist_size)
        return CandidateLists(directed_relations, query_entities, ids, scores, is_shortlisted)

    @staticmethod
    def from_triples(triples: Triples, scorer: Scorer) -> "CandidateLists":
        """Score each triple as a tail query with one candidate."""
        directed_relations, ids = get_directed_relation(triples.relation, Side.TAIL), triples.tail[:, None]
        scores = scorer.score_pairs(directed_relations, triples.head, ids)
        return CandidateLists(directed_relations, triples.head, ids, scores, np.ones(ids.shape, bool))

    @staticmethod
    def concatenate(parts: Sequence["CandidateLists"]) -> "CandidateLists":
        return CandidateLists(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def query_count(self) -> int:
        return len(self.ids)

    def take(self, rows: np.ndarray | slice) -> "CandidateLists":
        return CandidateLists(*(column[rows] for column in self))


class RerankedLists(NamedTuple):
    """Candidate lists with a reranker's output.

    The final order is by descending priority, and then by descending score. So the reranked candidates come first,
    and all other entities follow in the embedding model's order.
    """

    candidates: CandidateLists
    logits: np.ndarray  # [Q, C], uncalibrated
    priorities: np.ndarray  # [Q, C]; -inf for a candidate that is not reranked

    def sort_columns(self) -> np.ndarray:
        """Return the column indices [Q, C] in the final order. Padding comes last, and ties are broken by id."""
        ids = self.candidates.ids
        return np.lexsort((ids, -self.candidates.scores, -self.priorities, ids < 0))

    def rank_targets(self, embedding_ranks: np.ndarray) -> np.ndarray:
        """Return the float64 rank [Q] of column 0 in the final order. Ties get their mean rank.

        Args:
            embedding_ranks: [Q], the rank of column 0 by score among all candidates, including those not listed.
        """
        is_reranked = self.priorities > -np.inf

        def count_reranked_above(keys: np.ndarray) -> np.ndarray:
            target, negatives, mask = keys[:, :1], keys[:, 1:], is_reranked[:, 1:]
            return (((negatives > target) & mask).sum(1) + ((negatives >= target) & mask).sum(1)) / 2

        # A target that is not reranked is overtaken by the reranked negatives with lower scores.
        overtaken_ranks = embedding_ranks + count_reranked_above(-self.candidates.scores)
        return np.where(is_reranked[:, 0], 1 + count_reranked_above(self.priorities), overtaken_ranks)

    def drop_negatives(self, is_dropped: np.ndarray) -> "RerankedLists":
        """Remove the candidates where `is_dropped` [Q, C] is true from the shortlists, except for column 0."""
        is_kept = ~is_dropped
        is_kept[:, 0] = True
        candidates = self.candidates._replace(is_shortlisted=self.candidates.is_shortlisted & is_kept)
        return RerankedLists(candidates, self.logits, np.where(is_kept, self.priorities, -np.inf))
