"""Fit and calibrate a reranker by cross-validation, on triples held out from the embedding model and the features."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from wikikg_scale.evaluation.config import EvaluationProtocol
from wikikg_scale.graph.filter_index import FilterIndex
from wikikg_scale.graph.negatives import draw_negatives
from wikikg_scale.graph.triples import Triples, get_relation_id
from wikikg_scale.machine.parallel import map_on_ranks
from wikikg_scale.reranking.calibration import Calibration, WeightedLabels
from wikikg_scale.reranking.candidates import RerankedLists
from wikikg_scale.reranking.config import RerankerConfig
from wikikg_scale.reranking.held_out import HeldOutLists, HeldOutRetriever, compute_negative_weights
from wikikg_scale.reranking.interface import RerankerInputs, TrainingSet
from wikikg_scale.reranking.pipeline import RerankingPipeline, assign_folds
from wikikg_scale.reranking.registry import IDENTITY, find_reranker

log = logging.getLogger("wikikg_scale")

UNOBSERVED_RATIO = 1.0
"""Fitting must not read the test split, so calibration assumes that it is as large as the fitting set."""
SAMPLED_NEGATIVES_STRIDE = 4
"""Under the filtered protocol, every n-th triple also gets random negatives, so that training covers low scores."""


class FittingData(NamedTuple):
    """The held-out triples that a reranker is fitted on."""

    triples: Triples
    rows: np.ndarray  # the rows to use, shuffled
    scan_count: int  # the number of those rows to rank against all entities
    shortlist_filter: FilterIndex  # `triples` and the training split, but never the test split
    rank_filter: FilterIndex | None  # the filter of the embedding model's ranks, if evaluation reuses them


class MrrGain(NamedTuple):
    """The out-of-fold gain in MRR over the embedding model's order."""

    mean: float
    standard_error: float

    @staticmethod
    def from_queries(gains: np.ndarray) -> "MrrGain":
        return MrrGain(float(gains.mean()), float(gains.std() / math.sqrt(len(gains)))) if len(gains) else MrrGain(0, 0)

    @property
    def is_significant(self) -> bool:
        return self.mean > self.standard_error


class FitResult(NamedTuple):
    pipeline: RerankingPipeline
    gain: MrrGain  # of the configured reranker, even if the identity replaced it
    scan_results: tuple[HeldOutLists, RerankedLists]  # out-of-fold, so that evaluation can reuse them


class _Examples(NamedTuple):
    lists: HeldOutLists
    inputs: RerankerInputs
    folds: np.ndarray
    negative_weights: np.ndarray | None

    def exclude_fold(self, fold: int) -> TrainingSet:
        rows = np.flatnonzero(self.folds != fold)
        return TrainingSet(self.inputs, self.lists.candidates.is_shortlisted, self.negative_weights, rows)


@dataclass(frozen=True)
class CrossValidator:
    """Fits the pipeline of `retriever`. Every rank calls `fit` and gets the same result."""

    retriever: HeldOutRetriever
    data: FittingData
    config: RerankerConfig
    protocol: EvaluationProtocol
    seed: int

    def fit(self) -> FitResult:
        """Fit the configured reranker, or the identity if that one's gain is within one standard error of zero."""
        scanned, sampled = self._build_scanned_examples(), self._build_sampled_examples()
        log.info("Training the reranker's %d folds.", self.config.networks)
        pipeline = self._fit_folds(self.retriever.pipeline, [scanned, sampled])
        reranked = self._rerank_out_of_fold(pipeline, scanned)
        judged = self._rerank_out_of_fold(pipeline, sampled) if self.protocol == "ogb" else reranked
        gains = _compute_gains(judged)
        gain = MrrGain.from_queries(gains)
        triple_counts = np.bincount(self.data.triples.relation[self.data.rows])
        is_single = triple_counts[get_relation_id(judged.candidates.directed_relations)] == 1
        if not MrrGain.from_queries(gains[is_single]).is_significant:  # see `reranking.scope`
            pipeline = replace(pipeline, scope=pipeline.scope._replace(missed=[]))
        if not gain.is_significant:
            pipeline = replace(pipeline, reranker_name=IDENTITY, sizes=pipeline.sizes._replace(proposal_count=0))
            pipeline = self._fit_folds(pipeline, [scanned, sampled])
            reranked = self._rerank_out_of_fold(pipeline, scanned)
        assert scanned.negative_weights is not None
        is_shortlisted = reranked.candidates.is_shortlisted
        labels = WeightedLabels.from_lists(reranked.logits, is_shortlisted, scanned.negative_weights, UNOBSERVED_RATIO)
        return FitResult(replace(pipeline, calibration=Calibration.fit(labels)), gain, (scanned.lists, reranked))

    def _build_scanned_examples(self) -> _Examples:
        triples, rows, scan_count, shortlist_filter, rank_filter = self.data
        log.info("Retrieving the candidates of %s triples.", f"{len(rows[:scan_count]):,}")
        chunks = self.retriever.retrieve_by_scan(triples, rows[:scan_count], shortlist_filter, rank_filter)
        examples = self._build_examples(chunks)
        return examples._replace(negative_weights=compute_negative_weights(examples.lists.candidates, triples))

    def _build_sampled_examples(self) -> _Examples:
        data = self.data
        rows = np.sort(data.rows if self.protocol == "ogb" else data.rows[::SAMPLED_NEGATIVES_STRIDE])
        read_negatives = partial(draw_negatives, data.shortlist_filter, data.triples, self.seed, "train")
        return self._build_examples(self.retriever.retrieve_from_negatives(data.triples, rows, read_negatives))

    def _build_examples(self, chunks: Iterable[HeldOutLists]) -> _Examples:
        lists = HeldOutLists.concatenate(list(chunks))
        inputs = self.retriever.pipeline.compute_features(lists.candidates, self.retriever.scorer.world)
        folds = assign_folds(self.data.triples.take(lists.triple_rows), self.config.networks)
        return _Examples(lists, inputs, folds, None)

    def _fit_folds(self, pipeline: RerankingPipeline, example_sets: list[_Examples]) -> RerankingPipeline:
        """Return `pipeline` with a reranker for each fold. Each is fitted on one thread, so it is reproducible."""
        reranker_class = find_reranker(pipeline.reranker_name)
        directed_relation_count = 2 * self.retriever.task.graph.num_relations

        def fit_fold(fold: int) -> dict[str, np.ndarray]:
            training_sets = [examples.exclude_fold(fold) for examples in example_sets]
            rng = np.random.default_rng([self.seed, fold])
            return reranker_class.fit(training_sets, self.config, directed_relation_count, rng).to_arrays()

        states = map_on_ranks(fit_fold, range(self.config.networks), self.retriever.scorer.world)
        return replace(pipeline, rerankers=[reranker_class.from_arrays(x, directed_relation_count) for x in states])

    def _rerank_out_of_fold(self, pipeline: RerankingPipeline, examples: _Examples) -> RerankedLists:
        return pipeline.rerank(examples.lists.candidates, examples.folds, self.retriever.scorer.world, examples.inputs)


def _compute_gains(reranked: RerankedLists) -> np.ndarray:
    """Return [Q] gains in reciprocal rank. A rank outside the shortlist depends on the test split, so its gain is 0."""
    candidates = reranked.candidates
    by_score = reranked._replace(priorities=np.where(candidates.is_shortlisted, candidates.scores, -np.inf))
    score_ranks = by_score.rank_targets(np.ones(candidates.query_count))
    return np.where(reranked.priorities[:, 0] > -np.inf, 1 / reranked.rank_targets(score_ranks) - 1 / score_ranks, 0)
