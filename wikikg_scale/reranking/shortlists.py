"""Select the shortlists of a prediction so that they equal those of evaluation."""

from typing import NamedTuple

import numpy as np

from wikikg_scale.graph.filter_index import FilterIndex
from wikikg_scale.kernels.topk import TopK
from wikikg_scale.reranking.candidates import CandidateLists
from wikikg_scale.retrieval.membership import isin_rowwise
from wikikg_scale.retrieval.scorer import Scorer
from wikikg_scale.retrieval.search import SearchFunction, SearchRequest, search_exact

MAX_TEST_TARGETS = 192
"""The number of a query's test targets that can be shortlisted in addition to its unknown candidates."""


class ShortlistContext(NamedTuple):
    """The candidates that evaluation treats differently from a search.

    Attributes:
        is_untrained: bool [entities], candidates that take shortlist slots in evaluation but are never predicted.
        kept_targets: If the search keeps known triples, the index of the training and validation splits, and the
            index of the test split.
    """

    is_untrained: np.ndarray | None = None
    kept_targets: tuple[FilterIndex, FilterIndex] | None = None


EMPTY_CONTEXT = ShortlistContext()


def search_shortlists(
    scorer: Scorer, search: SearchRequest, find_top_k: SearchFunction, size: int, context: ShortlistContext
) -> CandidateLists:
    """Return each query's top `search.k` candidates by score, and its shortlist of `size`, which ignores `search.k`."""
    queries = search.directed_relations, search.query_entities
    top = find_top_k(scorer, search._replace(k=max(search.k, size)))
    if context.is_untrained is not None and context.is_untrained.any():
        top = _merge_results(top, search_exact(scorer, search._replace(is_allowed=context.is_untrained, k=size)))
    if context.kept_targets:
        seen_targets, test_targets = context.kept_targets
        begin, end = test_targets.get_spans(*queries)
        k = size + min(int((end - begin).max()), MAX_TEST_TARGETS)
        top = _merge_results(top, find_top_k(scorer, search._replace(filter_index=seen_targets, k=k)))
    candidates = CandidateLists.from_top_k(*queries, top, size)
    is_shortlisted = candidates.is_shortlisted
    if context.kept_targets:
        is_shortlisted = _mark_shortlist_with_known(candidates, size, *context.kept_targets)
    is_predictable = (candidates.ids >= 0) & search.is_allowed[candidates.ids]
    is_kept = is_predictable & (is_shortlisted | (is_predictable.cumsum(1) <= search.k))
    return candidates._replace(ids=np.where(is_kept, candidates.ids, -1), is_shortlisted=is_shortlisted & is_kept)


def _merge_results(first: TopK, second: TopK) -> TopK:
    """Return the union of two results for the same queries, sorted by score."""
    is_duplicate = isin_rowwise(second.ids, np.where(first.scores > -np.inf, first.ids, -1))
    scores = np.hstack([first.scores, np.where(is_duplicate, -np.inf, second.scores)])
    return TopK.from_candidates(np.hstack([first.ids, second.ids]), scores, scores.shape[1])


def _mark_shortlist_with_known(
    candidates: CandidateLists, size: int, seen_targets: FilterIndex, test_targets: FilterIndex
) -> np.ndarray:
    """Return bool [Q, C] for `candidates` that are sorted by score, and include known triples.

    Evaluation filters all known triples but the target. So the test targets share one slot, and the training and
    validation targets take none: they are shortlisted if they are among the top `size` of all candidates.
    """
    queries = candidates.directed_relations, candidates.query_entities, candidates.ids
    is_seen, is_test = seen_targets.contains(*queries), test_targets.contains(*queries)
    is_searched = ~is_seen & (candidates.ids >= 0) & ((~is_seen).cumsum(1) <= size + MAX_TEST_TARGETS)
    is_unknown = is_searched & ~is_test
    unknown_counts = is_unknown.cumsum(1)
    is_retrieved_target = is_searched & is_test & (unknown_counts < size)
    is_retrieved_unknown = is_unknown & (unknown_counts <= size - is_retrieved_target.any(1, keepdims=True))
    return is_retrieved_target | is_retrieved_unknown | (is_seen & candidates.is_shortlisted)
