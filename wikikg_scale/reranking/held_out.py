"""Retrieve candidates for held-out triples, for fitting and evaluation.

The target is always listed, in column 0, but it is shortlisted only if retrieval would have found it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from wikikg_scale.evaluation.ranking import (
    ScanResult,
    TopNegativesRequest,
    rank_with_ogb_evaluator,
    scan_candidates,
    score_negative_lists,
)
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.filter_index import FilterIndex
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation
from wikikg_scale.kernels.topk import TopK, TopKAccumulator
from wikikg_scale.reranking.candidates import CandidateLists
from wikikg_scale.reranking.pipeline import RerankingPipeline
from wikikg_scale.retrieval.scorer import Scorer
from wikikg_scale.retrieval.search import SearchRequest, search_exact

SCAN_CHUNK_SIZE = 1 << 15


class HeldOutLists(NamedTuple):
    """The candidate lists of Q held-out queries."""

    candidates: CandidateLists
    triple_rows: np.ndarray  # [Q], the row of each query's triple
    embedding_ranks: np.ndarray  # float64 [Q], the target's rank by score among all of the protocol's candidates

    @staticmethod
    def concatenate(parts: Sequence["HeldOutLists"]) -> "HeldOutLists":
        candidates, triple_rows, ranks = zip(*parts, strict=True)
        return HeldOutLists(CandidateLists.concatenate(candidates), np.concatenate(triple_rows), np.concatenate(ranks))


@dataclass(frozen=True)
class HeldOutRetriever:
    """Yields bounded chunks of lists, for each side of `task`. Every rank makes each call and gets the same lists."""

    pipeline: RerankingPipeline
    scorer: Scorer
    task: Task

    def retrieve_by_scan(
        self, triples: Triples, rows: np.ndarray, shortlist_filter: FilterIndex, rank_filter: FilterIndex | None
    ) -> Iterator[HeldOutLists]:
        """Retrieve from all of the task's candidates, for the given `rows` of `triples`.

        Args:
            shortlist_filter: The known targets to exclude from the shortlists.
            rank_filter: The known targets to exclude from `embedding_ranks`. It must include `shortlist_filter`.
                With None the ranks are NaN, and the scan is faster.
        """
        keep = TopNegativesRequest(self.pipeline.sizes.top_k, shortlist_filter)
        for side in self.task.sides if len(rows) else ():
            for chunk_rows, candidate_ids in self._split_scan(triples, rows, side):
                chunk = triples.take(chunk_rows)
                if rank_filter is None:
                    ranks, scores, negatives = self._search_negatives(chunk, side, candidate_ids, keep)
                else:
                    ranks, scores, negatives = scan_candidates(
                        self.scorer, rank_filter, chunk, side, candidate_ids, keep
                    )
                candidates = self._retrieve(_prepend_targets(chunk, side, scores, negatives), shortlist_filter)
                yield HeldOutLists(candidates, chunk_rows, ranks.cpu().numpy())

    def retrieve_from_negatives(
        self, triples: Triples, rows: np.ndarray, read_negatives: Callable[[Side, np.ndarray], np.ndarray]
    ) -> Iterator[HeldOutLists]:
        """Retrieve as the ogb protocol does, from the negatives [rows, 500] of `read_negatives(side, rows)`."""
        for side in self.task.sides:
            chunks = score_negative_lists(self.scorer, triples, side, rows, partial(read_negatives, side))
            for chunk_rows, negative_ids, scores in chunks:
                target_scores, negative_scores = scores.positive[:, 0], scores.negative[:, 0]
                top = TopKAccumulator(len(chunk_rows), self.pipeline.sizes.ogb_top_k, negative_scores)
                top.add(negative_scores, negative_ids)
                lists = _prepend_targets(triples.take(chunk_rows), side, target_scores.cpu().numpy(), top.get_result())
                candidates = self.pipeline.retrieve(self.scorer, lists, proposal_count=0)
                yield HeldOutLists(
                    candidates, chunk_rows, rank_with_ogb_evaluator(target_scores, negative_scores).cpu().numpy()
                )

    def _search_negatives(
        self, triples: Triples, side: Side, candidate_ids: torch.Tensor | None, request: TopNegativesRequest
    ) -> ScanResult:
        """Like `scan_candidates`, without ranks. So equal queries share one search, which stores no score matrix."""
        directed_relations = get_directed_relation(triples.relation.astype(np.int64), side)
        query_entities, targets = triples.get_query_and_target(side)
        _, rows, inverse = np.unique(directed_relations << 32 | query_entities, return_index=True, return_inverse=True)
        if self.scorer.world.size == 1:
            is_allowed = np.zeros(self.task.graph.num_entities, bool)
            is_allowed[slice(None) if candidate_ids is None else candidate_ids.cpu().numpy()] = True
            queries = directed_relations[rows], query_entities[rows].astype(np.int64)
            top = search_exact(self.scorer, SearchRequest(*queries, is_allowed, request.filter_index, request.k))
        else:  # `search_exact` needs the whole table
            *_, top = scan_candidates(
                self.scorer, request.filter_index, triples.take(rows), side, candidate_ids, request
            )
        target_scores = self.scorer.score_pairs(directed_relations, query_entities, targets[:, None])[:, 0]
        return ScanResult(
            torch.full((triples.size,), torch.nan), target_scores, TopK(top.ids[inverse], top.scores[inverse])
        )

    def _split_scan(
        self, triples: Triples, rows: np.ndarray, side: Side
    ) -> Iterator[tuple[np.ndarray, torch.Tensor | None]]:
        """Yield chunks of `rows` that have the same candidate ids, with those ids. Equal queries are adjacent."""
        query_entities, _ = triples.get_query_and_target(side)
        rows = rows[np.lexsort((query_entities[rows], triples.relation[rows]))]
        for indices, ids in self.task.group_by_candidates(get_directed_relation(triples.relation[rows], side)):
            candidate_ids = None if ids is None else torch.tensor(ids, device=self.scorer.world.device)
            for chunk_rows in np.split(rows[indices], range(SCAN_CHUNK_SIZE, len(indices), SCAN_CHUNK_SIZE)):
                yield chunk_rows, candidate_ids

    def _retrieve(self, lists: CandidateLists, filter_index: FilterIndex) -> CandidateLists:
        def is_allowed(ids: np.ndarray) -> np.ndarray:
            is_known = filter_index.contains(lists.directed_relations, lists.query_entities, ids)
            return self.task.mark_allowed(lists.directed_relations, ids) & ~is_known

        return self.pipeline.retrieve(self.scorer, lists, is_allowed)


def _prepend_targets(triples: Triples, side: Side, target_scores: np.ndarray, negatives: TopK) -> CandidateLists:
    """Return lists of each target and its top negatives. A target that outranks the last negative displaces it."""
    query_entities, targets = triples.get_query_and_target(side)
    last_ids, last_scores = negatives.ids[:, -1], negatives.scores[:, -1]
    is_retrieved = (target_scores > last_scores) | ((target_scores == last_scores) & (targets < last_ids))
    top = TopK(np.column_stack([targets, negatives.ids]), np.column_stack([target_scores, negatives.scores]))
    top.scores[is_retrieved, -1] = -np.inf
    lists = CandidateLists.from_top_k(
        get_directed_relation(triples.relation, side), query_entities, top, top.ids.shape[1]
    )
    lists.is_shortlisted[:, 0] = is_retrieved
    return lists


def compute_negative_weights(lists: CandidateLists, triples: Triples) -> np.ndarray:
    """Return float32 [Q]: 1 / (the number of targets of each query in `triples`).

    A query has one list for each of its targets, so this weight counts each of its negatives once.
    """
    sides = (Side.TAIL, triples.head), (Side.HEAD, triples.tail)
    keys_by_side = [get_directed_relation(triples.relation, side).astype(np.int64) << 32 | ids for side, ids in sides]
    all_keys = np.sort(np.concatenate(keys_by_side))
    keys = lists.directed_relations.astype(np.int64) << 32 | lists.query_entities
    return (1 / (np.searchsorted(all_keys, keys, "right") - np.searchsorted(all_keys, keys))).astype(np.float32)
