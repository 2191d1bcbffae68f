"""The unconditional probability that a triple is missing from the graph, for `discover` and for a given triple.

The reranker's probability is conditional on a query having a missing target, which most queries do not. This one comes
from a classifier that also sees how likely each of the triple's two queries is to miss a target. It depends only on the
triple and the training split, and a training triple is treated as if the graph lacked it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from wikikg_scale.curation.classifier import TripleClassifier
from wikikg_scale.curation.missing_link_prior import MIN_MISSING_RATE, MissingLinkPrior
from wikikg_scale.curation.ranking import QUERY_CHUNK_SIZE, DirectedTriples
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.triples import Triples, get_relation_id
from wikikg_scale.graph_features.proposals import propose_candidates
from wikikg_scale.machine.parallel import map_row_chunks
from wikikg_scale.reranking.candidates import CandidateLists
from wikikg_scale.reranking.interface import RerankerInputs
from wikikg_scale.reranking.pipeline import RerankingPipeline, assign_folds
from wikikg_scale.retrieval.scorer import Scorer

PROPOSALS_PER_QUERY = 8


class ScoredTriples(NamedTuple):
    """Candidate triples [n], with the classifier's inputs."""

    triples: DirectedTriples
    scores: np.ndarray  # from the embedding model
    logits: np.ndarray  # from the reranker
    inputs: np.ndarray  # [n, input_dim]


@dataclass(frozen=True)
class TripleFeaturiser:
    """Computes the classifier's inputs over the training graph of `pipeline`.

    Attributes:
        prior: The missing rates given that graph.
        directions: [relations], the directed relation in which each relation's triples are classified.
    """

    pipeline: RerankingPipeline
    scorer: Scorer
    task: Task
    prior: MissingLinkPrior
    directions: np.ndarray

    @property
    def relation_ids(self) -> np.ndarray:
        """The sorted relations whose triples have a probability."""
        return np.flatnonzero(self.pipeline.is_fitted_relation[self.directions])

    def mark_supported(self, triples: Triples) -> np.ndarray:
        """Return bool [triples]: whether each is in the population that the classifier is fitted on."""
        is_supported = self.pipeline.is_fitted_relation[self.directions[triples.relation]]
        for entities in (triples.head, triples.tail):
            is_supported &= self.pipeline.degrees[entities] > 0
            if self.pipeline.is_new_entity is not None:
                is_supported &= ~self.pipeline.is_new_entity[entities]
        return is_supported & self.task.mark_included(triples)

    def orient_triples(self, triples: Triples) -> DirectedTriples:
        return DirectedTriples.from_triples(triples, self.directions[triples.relation])

    def propose_targets(self, directed_relations: np.ndarray, query_entities: np.ndarray) -> np.ndarray:
        """Return ids [Q, PROPOSALS_PER_QUERY] from graph search, padded with -1."""

        def propose_rows(rows: np.ndarray) -> np.ndarray:
            context = self.pipeline.feature_context
            return propose_candidates(context, query_entities[rows], directed_relations[rows], PROPOSALS_PER_QUERY).ids

        return map_row_chunks(propose_rows, len(query_entities), None)

    def featurise(self, directed_relations: np.ndarray, query_entities: np.ndarray, ids: np.ndarray) -> ScoredTriples:
        """Return the supported triples among the candidate `ids` [Q, C], in row-major order. Padding is -1."""
        mask = ids >= 0
        rows, _ = np.nonzero(mask)
        triples = DirectedTriples(directed_relations[rows], query_entities[rows], ids[mask])
        mask[mask] = is_supported = self.mark_supported(triples.to_triples())
        triples, ids = triples.take(is_supported), np.where(mask, ids, -1)
        scores = self.scorer.score_pairs(directed_relations, query_entities, ids)
        lists = CandidateLists(directed_relations, query_entities, ids, scores, mask)
        features, scores = self.pipeline.compute_features(lists).features[mask], scores[mask]
        # Each triple is judged by the reranker that was not fitted on its fold.
        folds = assign_folds(triples.to_triples(), len(self.pipeline.rerankers))
        reranker_inputs = RerankerInputs(features[:, None], scores[:, None], triples.directed_relations)
        logits = self.pipeline.compute_logits(reranker_inputs, folds)[:, 0]
        inputs = np.column_stack([features, logits, scores, np.log(MIN_MISSING_RATE + self._compute_rates(triples))])
        return ScoredTriples(triples, scores, logits, inputs.astype(np.float32))

    def _compute_rates(self, triples: DirectedTriples) -> np.ndarray:
        """Return [n, 2], the missing rates of each triple's query and of its opposite query, without that triple."""
        relations, query_entities, targets = triples
        is_stored = self.prior.filter_index.contains(relations, query_entities, targets[:, None])[:, 0]
        queries = (relations, query_entities), (relations ^ 1, targets)
        return np.column_stack([self.prior.compute_query_rates(r, ids, is_stored) for r, ids in queries])


@dataclass(frozen=True)
class ProbabilityModel:
    """A fitted classifier with the featuriser of the run's graph."""

    featuriser: TripleFeaturiser
    classifier: TripleClassifier

    def compute_logits(self, scored: ScoredTriples) -> np.ndarray:
        return self.classifier.compute_logits(scored.inputs, get_relation_id(scored.triples.directed_relations))

    def compute_probabilities(self, triples: Triples) -> np.ndarray:
        """Return float64 [triples], with NaN for a triple that is not supported."""
        probabilities = np.full(triples.size, np.nan)
        directed_triples = self.featuriser.orient_triples(triples)
        order = directed_triples.argsort_by_query()
        order = order[self.featuriser.mark_supported(triples)[order]]
        for start in range(0, len(order), QUERY_CHUNK_SIZE):
            rows = order[start : start + QUERY_CHUNK_SIZE]
            relations, query_entities, targets = directed_triples.take(rows)
            scored = self.featuriser.featurise(relations, query_entities, targets[:, None])
            probabilities[rows] = expit(self.compute_logits(scored).astype(np.float64))
        return probabilities
