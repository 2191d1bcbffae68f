"""The pipeline behind fitting, evaluation, `predict`, `score` and `discover`: retrieve, compute features, rerank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from wikikg_scale.distributed.world import World
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.triples import Triples
from wikikg_scale.graph_features.features import compute_graph_features
from wikikg_scale.graph_features.proposals import propose_candidates
from wikikg_scale.graph_features.reasons import FeatureContext
from wikikg_scale.machine.parallel import map_row_chunks
from wikikg_scale.reranking.calibration import UNCALIBRATED, Calibration
from wikikg_scale.reranking.candidates import CandidateLists, RerankedLists, ShortlistSizes
from wikikg_scale.reranking.interface import Reranker, RerankerInputs
from wikikg_scale.reranking.registry import IDENTITY
from wikikg_scale.reranking.scope import RelationScope
from wikikg_scale.retrieval.membership import isin_rowwise
from wikikg_scale.retrieval.scorer import Scorer

NO_FOLD = -1
"""The fold of a query that no reranker was fitted on. It gets the mean logits of all of them."""
DEVICE_BLOCK_SIZE = 1 << 18
"""The number of candidates whose logits a GPU computes in one call."""


def assign_folds(triples: Triples, fold_count: int) -> np.ndarray:
    """Return each triple's cross-validation fold. It is a hash of the unordered entity pair, so inverses share it."""
    ends = np.sort(np.array([triples.head, triples.tail], np.uint64), 0)
    pair_keys = ends[0] << 32 | ends[1]
    return ((pair_keys * np.uint64(0x9E3779B97F4A7C15) >> 40) % fold_count).astype(np.int64)


@dataclass(frozen=True)
class RerankingPipeline:
    """Reranks candidates over one training graph. `retrieve` and `compute_features` also work before fitting.

    The features of a training triple are computed as if the graph lacked that triple. Its score is still optimistic,
    because the embedding model was trained on it. A method that is given a `world` must be called by all its ranks,
    which share the work and get the same result.

    Attributes:
        degrees: [entities], each entity's degree in the training split.
        scope: The relations that are reordered. Any other keeps the embedding model's order, and gets no probability.
        reranker_name: The key of the rerankers' class in the registry.
        rerankers: `rerankers[i]` was fitted on every fold but i.
        is_new_entity: bool [entities], those outside the graph that the calibration was fitted on, if there are any.
            They are reranked, but get no probability.
        fitted_task: The task of the fitting set. An entity that is not one of its candidates gets no probability.
        is_on_gpu: Whether `to_device` has moved the rerankers to a GPU.
    """

    feature_context: FeatureContext
    degrees: np.ndarray
    sizes: ShortlistSizes
    scope: RelationScope
    reranker_name: str
    rerankers: Sequence[Reranker] = ()
    calibration: Calibration = UNCALIBRATED
    is_new_entity: np.ndarray | None = None
    fitted_task: Task | None = None
    is_on_gpu: bool = False

    @property
    def is_identity(self) -> bool:
        """Whether the reranker keeps the embedding model's order. For reporting: callers need not branch on it."""
        return self.reranker_name.lower() == IDENTITY

    @cached_property
    def is_fitted_relation(self) -> np.ndarray:
        """bool [directed relations]: those that have a query in the fitting set."""
        return np.isin(np.arange(len(self.feature_context.store.type_counts)), self.scope.fitted)

    def to_device(self, device: torch.device) -> "RerankingPipeline":
        """Return a pipeline that computes its logits on `device`. Graph features are always computed on the CPU."""
        rerankers = [reranker.to_device(device) for reranker in self.rerankers]
        return replace(self, rerankers=rerankers, is_on_gpu=device.type != "cpu")

    def retrieve(
        self,
        scorer: Scorer,
        top_candidates: CandidateLists,
        is_allowed: Callable[[np.ndarray], np.ndarray] = lambda ids: ids >= 0,
        proposal_count: int | None = None,
    ) -> CandidateLists:
        """Complete the shortlists of `top_candidates`, the result of a search by score, with graph search.

        Every rank of `scorer.world` must call it.

        Args:
            is_allowed: Maps ids [Q, n] to a mask of those that may be added. It must reject the padding id, -1.
            proposal_count: The number of proposals per query. The default is `sizes.proposal_count`.
        """
        proposal_count = self.sizes.proposal_count if proposal_count is None else proposal_count
        directed_relations, query_entities, ids, scores, is_shortlisted = top_candidates

        def propose_rows(rows: np.ndarray) -> np.ndarray:
            return propose_candidates(
                self.feature_context, query_entities[rows], directed_relations[rows], proposal_count
            ).ids

        if proposal_count:
            proposed_ids = map_row_chunks(propose_rows, len(ids), scorer.world)
            is_new = is_allowed(proposed_ids) & ~isin_rowwise(proposed_ids, ids)
            new_ids = np.where(is_new, proposed_ids, -1)
            is_shortlisted = np.hstack([is_shortlisted | isin_rowwise(ids, proposed_ids), is_new])
            scores = np.hstack([scores, scorer.score_pairs(directed_relations, query_entities, new_ids)])
            ids = np.hstack([ids, new_ids])
        # An entity of degree 0 occurs only in held-out triples, so a reranker would learn to favour it.
        is_shortlisted = is_shortlisted & (ids >= 0) & (self.degrees[ids] > 0)
        return CandidateLists(directed_relations, query_entities, ids, scores, is_shortlisted)

    def compute_features(self, candidates: CandidateLists, world: World | None = None) -> RerankerInputs:
        """Return the rerankers' inputs for all of `candidates`."""
        features = map_row_chunks(
            lambda rows: self._compute_inputs(candidates, rows).features, candidates.query_count, world
        )
        return RerankerInputs(features, candidates.scores, candidates.directed_relations)

    def rerank(
        self,
        candidates: CandidateLists,
        folds: np.ndarray | None = None,
        world: World | None = None,
        inputs: RerankerInputs | None = None,
    ) -> RerankedLists:
        """Compute the logits and priorities of `candidates`.

        Args:
            folds: [Q], the fold of each query, or NO_FOLD. A query in a fold is scored only by the reranker that was
                not fitted on it.
            inputs: The result of `compute_features`. By default features are computed one chunk at a time, which
                bounds the memory.
        """

        def compute_chunk(rows: np.ndarray) -> np.ndarray:
            chunk = self._compute_inputs(candidates, rows) if inputs is None else inputs.take(rows)
            return self.compute_logits(chunk, None if folds is None else folds[rows])

        if not self.is_on_gpu:
            return self.attach_logits(candidates, map_row_chunks(compute_chunk, candidates.query_count, world))
        # The threads' chunks are too small to repay a kernel launch, so their features are first gathered into blocks.
        logits = np.zeros(candidates.ids.shape, np.float32)
        block_size = max(DEVICE_BLOCK_SIZE // candidates.ids.shape[1], 1)
        for rows in (slice(start, start + block_size) for start in range(0, len(logits), block_size)):
            block = self.compute_features(candidates.take(rows), world) if inputs is None else inputs.take(rows)
            logits[rows] = self.compute_logits(block, None if folds is None else folds[rows])
        return self.attach_logits(candidates, logits)

    def compute_logits(self, inputs: RerankerInputs, folds: np.ndarray | None = None) -> np.ndarray:
        """Return the logits [Q, C] of the ensemble, or of one reranker for a query with a fold in `folds` [Q]."""
        logits = np.stack([reranker.compute_logits(inputs) for reranker in self.rerankers])
        if folds is None:
            return logits.mean(0)
        return np.where(folds[:, None] == NO_FOLD, logits.mean(0), logits[folds, np.arange(len(folds))])

    def compute_priorities(self, logits: np.ndarray, directed_relations: np.ndarray) -> np.ndarray:
        """Return the sort keys for `logits` [Q, C]: `Reranker.compute_priorities`, or -inf outside `scope`."""
        is_reordered = self.is_fitted_relation[directed_relations] | np.isin(directed_relations, self.scope.missed)
        return np.where(is_reordered[:, None], self.rerankers[0].compute_priorities(logits), -np.inf)

    def mark_calibrated(self, candidates: CandidateLists) -> np.ndarray:
        """Return bool [Q, C]: the candidates that have a probability."""
        is_calibrated = self.is_fitted_relation[candidates.directed_relations, None] & (candidates.ids >= 0)
        if self.fitted_task:
            is_calibrated &= self.fitted_task.mark_allowed(candidates.directed_relations, candidates.ids)
        if self.is_new_entity is None:
            return is_calibrated
        return (
            is_calibrated & ~self.is_new_entity[candidates.query_entities, None] & ~self.is_new_entity[candidates.ids]
        )

    def compute_probabilities(self, reranked: RerankedLists) -> np.ndarray:
        """Return the calibrated probabilities [Q, C], with NaN for a candidate that has none."""
        probabilities = self.calibration.compute_probabilities(reranked.logits)
        return np.where(self.mark_calibrated(reranked.candidates), probabilities, np.nan)

    def attach_logits(self, candidates: CandidateLists, logits: np.ndarray) -> RerankedLists:
        """Return `candidates` with their `logits` [Q, C], and with priorities for those that are shortlisted."""
        priorities = self.compute_priorities(logits, candidates.directed_relations)
        return RerankedLists(candidates, logits, np.where(candidates.is_shortlisted, priorities, -np.inf))

    def _compute_inputs(self, candidates: CandidateLists, rows: np.ndarray) -> RerankerInputs:
        directed_relations, query_entities, ids, scores, _ = candidates.take(rows)
        features = compute_graph_features(self.feature_context, query_entities, directed_relations, ids)
        return RerankerInputs(features, scores, directed_relations)
