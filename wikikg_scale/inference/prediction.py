"""Predict and score by id: the top entities for one side of a triple, or the top relations between two entities."""

from typing import NamedTuple

import numpy as np

from wikikg_scale.graph.triples import Triples
from wikikg_scale.reranking.candidates import CandidateLists
from wikikg_scale.reranking.pipeline import RerankingPipeline
from wikikg_scale.reranking.shortlists import EMPTY_CONTEXT, ShortlistContext, search_shortlists
from wikikg_scale.retrieval.scorer import Scorer
from wikikg_scale.retrieval.search import SearchFunction, SearchRequest, search_excluding_self


class Predictions(NamedTuple):
    """Arrays [queries, k], best first. If a query has fewer than k predictions, the rest have a score of -inf."""

    ids: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray  # 1 without a reranker; NaN outside what the reranker was fitted on

    @staticmethod
    def make_empty(query_count: int, k: int) -> "Predictions":
        shape = query_count, k
        return Predictions(np.full(shape, -1), np.full(shape, -np.inf), np.ones(shape))

    def assign_rows(self, rows: np.ndarray, source: "Predictions") -> None:
        """Copy the first k columns of `source` into `rows`."""
        k = min(self.ids.shape[1], source.ids.shape[1])
        for destination, values in zip(self, source, strict=True):
            destination[rows, :k] = values[:, :k]

    def take_columns(self, columns: np.ndarray) -> "Predictions":
        return Predictions(*(np.take_along_axis(values, columns, 1) for values in self))


def predict_entities(
    scorer: Scorer,
    pipeline: RerankingPipeline | None,
    search: SearchRequest,
    find_top_k: SearchFunction,
    keep_self: bool,
    context: ShortlistContext = EMPTY_CONTEXT,
) -> Predictions:
    """Return at least the top `search.k` entities of each query, in the order that evaluation ranks them.

    The shortlist does not depend on `search.k`, so a shorter result is a prefix of a longer one.
    """
    if pipeline is None:
        top = find_top_k(scorer, search) if keep_self else search_excluding_self(find_top_k, scorer, search)
        return Predictions(top.ids, top.scores, np.ones_like(top.scores))
    # The query entity competes for the shortlist, as in evaluation, and is removed only from the result.
    search = search._replace(k=search.k + 1)
    candidates = search_shortlists(scorer, search, find_top_k, pipeline.sizes.top_k, context)
    candidates = pipeline.retrieve(scorer, candidates, search.mark_eligible)
    if not keep_self:
        candidates = candidates._replace(
            ids=np.where(candidates.ids == search.query_entities[:, None], -1, candidates.ids)
        )
    reranked = pipeline.rerank(candidates)
    scores = np.where(candidates.ids >= 0, candidates.scores, -np.inf)
    probabilities = pipeline.compute_probabilities(reranked)
    return Predictions(candidates.ids, scores, probabilities).take_columns(reranked.sort_columns())


def predict_relations(
    scorer: Scorer, triples: Triples, probabilities: np.ndarray, is_filtered: np.ndarray, rerank: bool
) -> Predictions:
    """Sort the candidate relations of each query by score.

    Args:
        triples: The queries * relations candidate triples, grouped by query.
        probabilities: The unconditional probability of each triple, or NaN.
        is_filtered: bool [queries, relations], the candidates to exclude.
        rerank: Sort the relations that have a probability by it. The others keep their ranks.
    """
    shape = is_filtered.shape
    scores, probabilities = score_triples(scorer, triples).reshape(shape), probabilities.reshape(shape)
    predictions = Predictions(triples.relation.reshape(shape), np.where(is_filtered, -np.inf, scores), probabilities)
    is_reranked = rerank & ~np.isnan(probabilities) & ~is_filtered
    order, reranked_order = np.lexsort((-scores, is_filtered)), np.lexsort((-scores, -probabilities, ~is_reranked))
    order[np.take_along_axis(is_reranked, order, 1)] = reranked_order[
        np.take_along_axis(is_reranked, reranked_order, 1)
    ]
    return predictions.take_columns(order)


def score_triples(scorer: Scorer, triples: Triples) -> np.ndarray:
    """Return the embedding score of each triple, as a tail query."""
    return CandidateLists.from_triples(triples, scorer).scores[:, 0]
