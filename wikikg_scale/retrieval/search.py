"""Exact top-k search. A batch of queries of any relations shares one scan of the entity table."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from wikikg_scale.graph.filter_index import FilterIndex
from wikikg_scale.kernels import reference
from wikikg_scale.kernels.interface import Spans
from wikikg_scale.kernels.memory import to_read_only_tensor
from wikikg_scale.kernels.topk import TopK, TopKAccumulator
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.retrieval.grouping import QUERY_CHUNK_SIZE, group_by_relation
from wikikg_scale.retrieval.scorer import Scorer
from wikikg_scale.scores.fused import FusedScoreBackend

MIN_SIMD_QUERIES = 8
"""With fewer queries, transposing the table costs more than the SIMD kernel saves."""
MAX_SIMD_K = 256
"""The SIMD kernel keeps a heap per thread and query, so a larger k would take too much memory."""


class SearchRequest(NamedTuple):
    """A request for the top `k` candidates of each of n queries.

    Attributes:
        directed_relations: [n].
        query_entities: [n].
        is_allowed: bool [entities], the candidate set that all the queries share.
        filter_index: The targets to exclude from each query's candidates.
    """

    directed_relations: np.ndarray
    query_entities: np.ndarray
    is_allowed: np.ndarray
    filter_index: FilterIndex
    k: int

    def take(self, rows: np.ndarray) -> "SearchRequest":
        """Return the request for a subset of the queries."""
        return self._replace(directed_relations=self.directed_relations[rows], query_entities=self.query_entities[rows])

    def mark_eligible(self, ids: np.ndarray) -> np.ndarray:
        """Return bool [n, C]: which of `ids` [n, C] are allowed and not filtered. Padding (-1) is ineligible."""
        return (
            (ids >= 0)
            & self.is_allowed[ids]
            & ~self.filter_index.contains(self.directed_relations, self.query_entities, ids)
        )

    def get_filter_spans(self, rows: np.ndarray, device: torch.device) -> Spans:
        """Return the filtered targets of the queries at `rows`. A row of -1 is padding, and gets an empty span."""
        bounds = self.filter_index.get_spans(self.directed_relations[rows], self.query_entities[rows])
        begin, end = (torch.from_numpy(np.where(rows >= 0, bound, 0)).to(device) for bound in bounds)
        return Spans(to_read_only_tensor(self.filter_index.targets, device), begin, end)


SearchFunction = Callable[[Scorer, SearchRequest], TopK]


def search_exact(scorer: Scorer, request: SearchRequest) -> TopK:
    """Score every allowed entity and return the top k. The table is read once per chunk of thousands of queries."""
    search_chunk = _search_simd if _can_use_simd(scorer, request) else _search_grouped
    candidate_ids = np.flatnonzero(request.is_allowed)
    result = TopK.make_empty(len(request.query_entities), request.k)
    order = np.argsort(request.directed_relations, kind="stable")
    with limit_torch_threads(scorer):
        for start in range(0, len(order), QUERY_CHUNK_SIZE):
            rows = order[start : start + QUERY_CHUNK_SIZE]
            result.ids[rows], result.scores[rows] = search_chunk(scorer, request.take(rows), candidate_ids)
    return result


def _can_use_simd(scorer: Scorer, request: SearchRequest) -> bool:
    uses_cpu_kernels = scorer.world.device.type == "cpu" and scorer.kernels is not reference
    is_fused = isinstance(scorer, EmbeddingScorer) and isinstance(scorer.score_backend, FusedScoreBackend)
    return uses_cpu_kernels and is_fused and len(request.query_entities) >= MIN_SIMD_QUERIES and request.k <= MAX_SIMD_K


def _search_simd(scorer: Scorer, request: SearchRequest, candidate_ids: np.ndarray) -> TopK:
    """Search with the CPU's SIMD top-k kernel.

    That kernel sums in a different order, so the top k are rescored: a triple's score must not depend on its batch.
    """
    from wikikg_scale.retrieval.simd_search import find_topk_ids

    assert isinstance(scorer, EmbeddingScorer)
    filtered = request.get_filter_spans(np.arange(len(request.query_entities)), scorer.world.device)
    ids = find_topk_ids(scorer, request.directed_relations, request.query_entities, candidate_ids, filtered, request.k)
    scores = np.where(ids >= 0, scorer.score_pairs(request.directed_relations, request.query_entities, ids), -np.inf)
    return TopK.from_candidates(ids, scores, request.k)


def _search_grouped(scorer: Scorer, request: SearchRequest, candidate_ids: np.ndarray) -> TopK:
    """Search with any scorer on any device, scanning the table once per batch of relation groups."""
    device = scorer.world.device
    device_candidates = torch.from_numpy(candidate_ids).to(device)
    result = TopK.make_empty(len(request.query_entities), request.k)
    for rows in group_by_relation(request.directed_relations):
        is_query = rows >= 0
        directed_relations = torch.tensor(request.directed_relations[rows[:, 0]], dtype=torch.int64, device=device)
        query_entities = torch.tensor(
            np.where(is_query, request.query_entities[rows], -1), dtype=torch.int64, device=device
        )
        queries = scorer.encode_queries(directed_relations, query_entities, query_entities)
        filtered = request.get_filter_spans(rows, device)
        accumulator = TopKAccumulator(rows.size, request.k, queries.pair_rows)
        for ids, scores in scorer.scan_entities(queries, device_candidates):
            scorer.kernels.mask_known_targets(scores.negative, ids, filtered)
            accumulator.add(scores.negative.flatten(0, 1), ids[0])
        top_ids, top_scores = (array[is_query.ravel()] for array in accumulator.get_result())
        result.ids[rows[is_query]], result.scores[rows[is_query]] = top_ids, top_scores
    return result


def search_excluding_self(search: SearchFunction, scorer: Scorer, request: SearchRequest) -> TopK:
    """Run `search`, excluding each query entity from its own results."""
    ids, scores = search(scorer, request._replace(k=request.k + 1))
    return TopK.from_candidates(ids, np.where(ids == request.query_entities[:, None], -np.inf, scores), request.k)


@contextmanager
def limit_torch_threads(scorer: Scorer) -> Iterator[None]:
    """Restrict PyTorch to one thread, unless `scorer` uses the PyTorch reference kernels.

    numba and PyTorch have separate thread pools, and the idle pool busy-waits on the cores that the other needs.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count if scorer.kernels is reference else 1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
