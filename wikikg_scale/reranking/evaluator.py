"""Rank a held-out split with and without the reranker, in one pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wikikg_scale.evaluation.config import EvaluationProtocol
from wikikg_scale.graph.filter_index import load_filter_index
from wikikg_scale.graph.negatives import load_evaluation_negatives
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, get_side, isin_triples
from wikikg_scale.machine.progress import report_progress
from wikikg_scale.reranking.calibration import ReliabilityHistogram, WeightedLabels
from wikikg_scale.reranking.candidates import RerankedLists
from wikikg_scale.reranking.held_out import HeldOutLists, HeldOutRetriever, compute_negative_weights
from wikikg_scale.reranking.pipeline import NO_FOLD, assign_folds

RerankedChunk = tuple[HeldOutLists, RerankedLists]
MERGED_QUERY_COUNT = 1 << 18
"""Under the ogb protocol, this many queries are sorted by entity at a time. Their lists take about 200 MB."""


class SplitResult(NamedTuple):
    embedding_ranks: Tensor  # float64 [sides, rows]
    reranked_ranks: Tensor  # float64 [sides, rows]
    reliability: ReliabilityHistogram  # empty under the ogb protocol: a probability is relative to all entities


@dataclass(frozen=True)
class RerankerEvaluator:
    """Evaluates the pipeline of `retriever`. Every rank makes each call.

    Attributes:
        graph: Supplies the held-out triples, their negatives and the filter.
        fitted_triples: The triples that fitting may have used. They are ranked out-of-fold.
        cached_validation: The validation lists that fitting has already reranked.
    """

    retriever: HeldOutRetriever
    graph: Graph
    fitted_triples: Triples
    cached_validation: RerankedChunk | None = None

    def evaluate_split(self, protocol: EvaluationProtocol, split: str, rows: np.ndarray) -> SplitResult:
        """Rank the sorted `rows` of `split`."""
        embedding_ranks, reranked_ranks = np.zeros((2, len(Side), len(rows)))
        reliability = ReliabilityHistogram.make_empty()
        rerank = self._rerank_ogb if protocol == "ogb" else self._rerank_filtered
        sides = list(self.retriever.task.sides)
        with report_progress(len(sides) * len(rows), f"{split} queries") as advance:
            for lists, reranked in rerank(split, rows):
                indices = get_side(lists.candidates.directed_relations), np.searchsorted(rows, lists.triple_rows)
                embedding_ranks[indices] = lists.embedding_ranks
                reranked_ranks[indices] = reranked.rank_targets(lists.embedding_ranks)
                if protocol == "filtered":
                    reliability = reliability.merge(self._measure_reliability(reranked, split))
                advance(len(lists.triple_rows))
        embedding_ranks, reranked_ranks = embedding_ranks[sides], reranked_ranks[sides]
        return SplitResult(torch.from_numpy(embedding_ranks), torch.from_numpy(reranked_ranks), reliability)

    def measure_test_reliability(self, rows: np.ndarray) -> ReliabilityHistogram:
        """Return the reliability that the filtered protocol gives for `rows` of the test split, without their ranks."""
        triples, filter_index = self.graph.triples("test"), load_filter_index(self.graph, SPLITS)
        reliability = ReliabilityHistogram.make_empty()
        for lists in self.retriever.retrieve_by_scan(triples, rows, filter_index, None):
            reliability = reliability.merge(self._measure_reliability(self._rerank_lists(lists, triples), "test"))
        return reliability

    def _measure_reliability(self, reranked: RerankedLists, split: str) -> ReliabilityHistogram:
        negative_weights = compute_negative_weights(reranked.candidates, self.graph.triples(split))
        is_counted = reranked.candidates.is_shortlisted & self.retriever.pipeline.mark_calibrated(reranked.candidates)
        labels = WeightedLabels.from_lists(reranked.logits, is_counted, negative_weights)
        return ReliabilityHistogram.from_labels(labels, self.retriever.pipeline.calibration)

    def _rerank_filtered(self, split: str, rows: np.ndarray) -> Iterator[RerankedChunk]:
        """Yield lists from which the known targets of every split are removed."""
        filter_index = load_filter_index(self.graph, SPLITS)
        for lists, reranked in self._rerank_scanned(split, rows):
            directed_relations, query_entities, ids, *_ = lists.candidates
            yield lists, reranked.drop_negatives(filter_index.contains(directed_relations, query_entities, ids))

    def _rerank_scanned(self, split: str, rows: np.ndarray) -> Iterator[RerankedChunk]:
        """Yield lists from a full scan. Those of the validation split ignore the test split, as in fitting."""
        if split == "valid" and self.cached_validation:
            yield self.cached_validation
            rows = np.setdiff1d(rows, self.cached_validation[0].triple_rows)
        triples = self.graph.triples(split)
        rank_filter = load_filter_index(self.graph, SPLITS)
        shortlist_filter = load_filter_index(self.graph, ("train", "valid")) if split == "valid" else rank_filter
        for lists in self.retriever.retrieve_by_scan(triples, rows, shortlist_filter, rank_filter):
            yield lists, self._rerank_lists(lists, triples)

    def _rerank_lists(self, lists: HeldOutLists, triples: Triples) -> RerankedLists:
        folds = self._assign_folds(triples.take(lists.triple_rows))
        return self.retriever.pipeline.rerank(lists.candidates, folds, self.retriever.scorer.world)

    def _rerank_ogb(self, split: str, rows: np.ndarray) -> Iterator[RerankedChunk]:
        pipeline, world, triples = self.retriever.pipeline, self.retriever.scorer.world, self.graph.triples(split)
        read_negatives = partial(load_evaluation_negatives, self.graph, split)
        for lists in _merge_chunks(self.retriever.retrieve_from_negatives(triples, rows, read_negatives)):
            candidates = lists.candidates
            logits = np.zeros(candidates.ids.shape, np.float32)
            # Logits affect a rank only if the target is reranked. Adjacent queries of an entity share a graph search.
            indices = np.flatnonzero(pipeline.attach_logits(candidates, logits).priorities[:, 0] > -np.inf)
            indices = indices[np.lexsort((candidates.directed_relations[indices], candidates.query_entities[indices]))]
            folds = self._assign_folds(triples.take(lists.triple_rows[indices]))
            logits[indices] = pipeline.rerank(candidates.take(indices), folds, world).logits
            yield lists, pipeline.attach_logits(candidates, logits)

    def _assign_folds(self, triples: Triples) -> np.ndarray:
        folds = assign_folds(triples, len(self.retriever.pipeline.rerankers))
        return np.where(isin_triples(triples, self.fitted_triples), folds, NO_FOLD)


def _merge_chunks(chunks: Iterator[HeldOutLists]) -> Iterator[HeldOutLists]:
    """Concatenate consecutive chunks until each result but the last has MERGED_QUERY_COUNT queries."""
    parts = []
    for chunk in chunks:
        parts.append(chunk)
        if sum(part.candidates.query_count for part in parts) >= MERGED_QUERY_COUNT:
            yield HeldOutLists.concatenate(parts)
            parts = []
    if parts:
        yield HeldOutLists.concatenate(parts)
